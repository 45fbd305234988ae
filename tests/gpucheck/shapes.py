"""The self-check of a start, for the published models' shapes."""

import tempfile
from pathlib import Path

from gpucheck.kernels import report
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda.opening import open_device
from kvrelay.kernels.cuda.selfcheck import probes_for
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from support.shapes import SHAPES, save_shape

SMALL = {"hidden_size": 64, "intermediate_size": 320, "num_attention_heads": 2, "head_dim": 32}
SMALL |= {"num_key_value_heads": 1, "vocab_size": 300, "num_hidden_layers": 1}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2}


def shaped(name, **changes):
    with tempfile.TemporaryDirectory() as folder:
        return describe_model(save_shape(Path(folder), name, **changes))


def check_shapes(gpu):
    device = open_device("float16" if gpu is None else "bfloat16", gpu)
    models = {"qwen3-0.6b": SMALL} if gpu is None else {n: {"num_hidden_layers": 4} for n in SHAPES}
    failed = []
    for name, changes in models.items():
        model, dtype = shaped(name, **changes), device.dtype_name
        settings = Settings(dtype, dtype, (), 0, 0, 1)
        program = Program(model.graph, model.layout, open_weights(model, dummy=True), settings)
        probes = [(f"{name}, {type(t.node).__name__}", t, {}) for t in probes_for(program)]
        failed += report(probes, device)
    assert not failed, failed
