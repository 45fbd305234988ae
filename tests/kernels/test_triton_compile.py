"""The kernels as a card would get them: compiled for it, and launched so as to be captured.

KVRELAY_COMPILE_ALL=1 compiles every shape for every architecture, which takes many minutes.
"""

import os

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from kvrelay.errors import StartError
from kvrelay.kernels.cuda import sizes
from kvrelay.kernels.cuda.backend import DummySegment
from kvrelay.kernels.cuda.device import Device
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.models.shard import Shard
from support.cubins import SHARED_KIB, TENSOR_MEMORY_COLUMNS, compile_model, hollow_backend
from support.shapes import SHAPES, save_shape

pytestmark = pytest.mark.triton

FP8_KV = {"kv_dtype": "fp8"}
# (shape, architecture, dtype, ranks, options)
BUILDS = [
    ("qwen3-next-80b-awq", 90, "float16", 4, {}),
    ("deepseek-v2-lite", 80, "bfloat16", 1, {}),
    ("llama-3.1-8b", 100, "bfloat16", 1, FP8_KV | {"quantization": "fp8"}),
]
if os.environ.get("KVRELAY_COMPILE_ALL"):
    BUILDS += [(name, arch, "bfloat16", 1, {}) for name in SHAPES for arch in (80, 90, 100)]
    BUILDS += [
        (name, arch, dtype, ranks, options)
        for arch in (80, 89, 90, 100)
        for name, dtype, ranks, options in [
            ("kimi-k2-thinking-int4", "bfloat16", 8, FP8_KV),
            ("qwen3-next-80b-awq", "float16", 4, FP8_KV),
            ("llama-4-maverick-fp8", "bfloat16", 8, FP8_KV),
            ("qwen3-0.6b", "bfloat16", 1, {"quantization": "bitsandbytes"}),
            ("qwen3-0.6b", "float16", 1, {"quantization": "int8"}),
        ]
    ]


def shaped(folder, name, ranks=1):
    """Four layers have every kind that these models have."""
    return describe_model(save_shape(folder, name, num_hidden_layers=4)).on_rank(Shard(0, ranks))


@pytest.mark.parametrize(("name", "arch", "dtype", "ranks", "options"), BUILDS, ids=str)
def test_the_kernels_fit_the_gpu(tmp_path, name, arch, dtype, ranks, options):
    cubins = compile_model(shaped(tmp_path, name, ranks), arch, dtype, **options)
    assert not [c for c in cubins if c.shared_bytes > SHARED_KIB[arch] * 1024]
    assert not [c for c in cubins if c.tensor_memory_columns > TENSOR_MEMORY_COLUMNS]
    assert not [c for c in cubins if c.spilled_bytes]
    prefill = [c for c in cubins if c.name == "_attend" and "log_sums" not in c.settings]
    matmuls = [c for c in cubins if c.name == "_matmul"]
    assert prefill and all(c.wgmma == (arch == 90) for c in prefill + matmuls)


class Traced(Device):
    """Notes each launch's grid, its numbers, and the shapes of its tensors."""

    def __init__(self):
        super().__init__("bfloat16", "meta")
        self.launches = []

    def launch(self, kernel, grid, *arguments, **settings):
        shapes = [a.shape if isinstance(a, torch.Tensor) else a for a in arguments]
        self.launches.append((kernel.__name__, grid, shapes, settings))


class OnTheDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [x for x in (*args, result) if isinstance(x, torch.Tensor)]
        assert all(x.device.type != "cpu" for x in tensors), f"{function} touches the host"
        return result


@pytest.mark.parametrize("name", SHAPES)
def test_a_decode_step_depends_on_nothing_but_its_size(tmp_path, name):
    """A fake tensor raises if its values are read, or if a shape depends on them."""
    backend, traces = hollow_backend(shaped(tmp_path, name), Traced()), []
    long = [DummySegment(700, [9], [[3] * 50] * len(backend.pools), 1)] * 3
    for segments in ([], long):
        batch = backend.inputs.write(segments, padding=4 - len(segments))
        with FakeTensorMode(allow_non_fake_inputs=True), OnTheDevice():
            assert len(backend.run(batch)) == 4
        traces.append(backend.device.launches[:])
        backend.device.launches.clear()
    assert traces[0] and traces[0] == traces[1]


class Counting(Traced):
    on_gpu = on_host = 0

    def empty(self, *shape, dtype=None):
        self.on_gpu += (tensor := super().empty(*shape, dtype=dtype)).nbytes
        return tensor

    def constant(self, values, dtype=None):
        self.on_gpu += (tensor := super().constant(values, dtype)).nbytes
        return tensor

    def mapped(self, *shape, dtype):
        self.on_host += (tensor := super().empty(*shape, dtype=dtype)).nbytes
        return tensor


@pytest.mark.parametrize("name", ["qwen3-0.6b", "glm-4.7-fp8", "kimi-k2-thinking-int4"])
def test_weights_take_the_planned_bytes_and_offloading_takes_its_share(tmp_path, name):
    model = describe_model(save_shape(tmp_path, name, num_hidden_layers=4, n_routed_experts=16))
    stored = (model.graph, open_weights(model, dummy=True).encoding, "bfloat16")
    most = sizes.offloadable_bytes(*stored)
    for asked in (0, most // 2, 2 * most):
        device = hollow_backend(model, Counting(), offload_bytes=asked).device
        total = device.on_gpu + device.on_host
        assert total == pytest.approx(sizes.weight_bytes(*stored), abs=5 << 20)  # a RoPE table
        assert min(asked, most) <= device.on_host <= min(2 * asked, most)


class Full(Traced):
    def __init__(self, free_gib):
        super().__init__()
        self.free_and_total_bytes = lambda: (free_gib << 30, 80 << 30)

    def launch(self, *arguments, **settings):
        raise torch.OutOfMemoryError


def test_a_lack_of_memory_is_told_with_what_was_needed_and_what_was_free(tmp_path):
    model = describe_model(save_shape(tmp_path, "llama-3.1-8b"))
    with pytest.raises(StartError, match=r"pools need about 15.0 GiB, and 9.0 of the card's 80.0"):
        hollow_backend(model, Full(9))
    with pytest.raises(StartError, match=r"activations need about \d.\d GiB, and 16.0 of"):
        hollow_backend(model, Full(16)).warm_up()
