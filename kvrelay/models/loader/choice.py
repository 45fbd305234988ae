"""Chooses the loader that --load-format and --quantization ask for."""

from kvrelay.models.loader.checkpoint import Checkpoint
from kvrelay.models.loader.dummy import DummyWeights
from kvrelay.models.loader.scheme import scheme_while_loading
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.registry import Model


def open_weights(
    model: Model, quantization: str | None = None, *, dummy: bool = False
) -> WeightLoader:
    """Checks the checkpoint's headers, and loads no weight yet. Dummy weights need no files."""
    ignore = model.family.unquantized_modules
    load_scheme = scheme_while_loading(model.scheme, quantization, ignore)
    return DummyWeights(model, load_scheme) if dummy else Checkpoint(model, load_scheme)
