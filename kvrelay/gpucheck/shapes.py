"""The start's self-check, for the shapes of published models."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvrelay.gpucheck.kernels import Comparisons
from kvrelay.gpucheck.published import save_shape
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.selfcheck import probes_for
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import Model, describe_model

_LAYERS = 6  # They have every kind: Gemma's first layer of full attention is its sixth.
# These changes to a config make a model small enough for the interpreter.
TINY_CONFIG = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 320,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 300,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def model_of_shape(name: str, **config_changes: Any) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        return describe_model(save_shape(Path(folder), name, **config_changes))


def check_shapes(device: Device, *, small: bool, names: Sequence[str]) -> str:
    """Checks these of the published shapes. The interpreter takes a tiny one in their place."""
    if small:
        changes_by_shape = {"qwen3-0.6b": TINY_CONFIG}
    else:
        changes_by_shape = {name: {"num_hidden_layers": _LAYERS} for name in names}
    dtype = device.dtype_name
    # Probes have sizes of their own, and take only the dtypes from these settings.
    settings = Settings(dtype, kv_dtype=dtype, pages=(), max_positions=0, max_tokens=0, threads=1)
    comparisons = Comparisons()
    for shape, config_changes in changes_by_shape.items():
        model = model_of_shape(shape, **config_changes)
        program = Program(model.graph, model.layout, open_weights(model, dummy=True), settings)
        for probe in probes_for(program):
            comparisons.run(f"{shape}, {type(probe.node).__name__}", probe, device)
    return comparisons.summary()
