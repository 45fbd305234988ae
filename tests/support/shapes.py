"""The dimensions of published models, which the tests share with `kvrelay doctor --gpu`."""

from kvrelay.gpucheck.published import FP8_BY_ROW, INT4_BY_32, SHAPES, compressed, save_shape

__all__ = ["FP8_BY_ROW", "INT4_BY_32", "SHAPES", "compressed", "save_shape"]
