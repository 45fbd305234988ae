"""Reads the calibrated scales that a W8A8 checkpoint may have for its matrices' inputs."""

import math
from collections.abc import Mapping

from kvrelay.errors import StartError
from kvrelay.graph.floats import widen
from kvrelay.graph.ops import Weight
from kvrelay.models.loader.tensors import FLOAT_DTYPES, Tensor

_SUFFIXES = ("input_scale", "activation_scale")  # The second is transformers' name.


def find_input_scale(tensors: Mapping[str, Tensor], weight: Weight) -> str | None:
    """Returns the name of the float tensor that holds a matrix's input scale, if there is one."""
    for suffix in _SUFFIXES:
        name = f"{_module(weight)}.{suffix}"
        if name in tensors and tensors[name].dtype in FLOAT_DTYPES:
            return name
    return None


def read_input_scale(tensors: Mapping[str, Tensor], weight: Weight) -> float:
    name = find_input_scale(tensors, weight)
    if name is None:
        raise _refusal(f"{_module(weight)}.{_SUFFIXES[0]} is missing, or is not a float")
    values = widen(tensors[name].open().reshape(-1))
    if len(values) != 1:
        raise _refusal(f"{name} has {len(values)} values, not one")
    scale = float(values[0])
    if not (math.isfinite(scale) and scale > 0):
        raise _refusal(f"{name} is {scale}, not a positive number")
    return scale


def _module(weight: Weight) -> str:
    return weight.name.removesuffix(".weight")


def _refusal(cause: str) -> StartError:
    return StartError(
        f"The checkpoint's config says that its FP8 activations have static scales, but {cause}. "
        "Download the model again, or use a checkpoint with dynamic scales."
    )
