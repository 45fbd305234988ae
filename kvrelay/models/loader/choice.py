"""The weights that the flags ask for."""

from kvrelay.models.loader.checkpoint import Checkpoint
from kvrelay.models.loader.dummy import DummyWeights
from kvrelay.models.loader.scheme import scheme_while_loading
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.registry import Model


def open_weights(
    model: Model, quantization: str | None = None, *, dummy: bool = False
) -> WeightLoader:
    """Reads headers at most. Dummy weights need no files, and are encoded as the config says."""
    rounding = scheme_while_loading(model.scheme, quantization)
    return DummyWeights(model, rounding) if dummy else Checkpoint(model, rounding)
