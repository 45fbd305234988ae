"""The kernels as a GPU would get them: compiled for it, and launched so that they can be captured.

KVRELAY_COMPILE_ALL=1 compiles every shape for every architecture, with every tile that a tuner
could choose. That takes many minutes.
"""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from kvrelay.errors import StartError
from kvrelay.gpucheck.cases import ELEMENTWISE_CASES
from kvrelay.graph import ops
from kvrelay.kernels.cuda import sizes
from kvrelay.kernels.cuda.backend import DummySegment
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.layers import LAYER_BUILDERS
from kvrelay.kernels.cuda.probe import Probe, random_input
from kvrelay.kernels.cuda.selfcheck import MINIATURE_BUILDERS, probes_for
from kvrelay.kernels.cuda.supported_ops import SUPPORTED_OPS
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.models.shard import Shard
from support.cubins import (
    COMPILE_ALL,
    CompilingDevice,
    assert_fit,
    compile_model,
    compile_probe,
    hollow_backend,
)
from support.shapes import SHAPES, save_shape

pytestmark = pytest.mark.triton

FP8_KV = {"kv_dtype": "fp8"}
# Each is a shape, an architecture, a dtype, a number of ranks, and options.
BUILDS = [
    ("qwen3-next-80b-awq", 90, "float16", 4, {}),
    ("deepseek-v2-lite", 80, "bfloat16", 1, {}),
    ("llama-3.1-8b", 100, "bfloat16", 1, FP8_KV | {"quantization": "fp8"}),
]
if COMPILE_ALL:
    BUILDS += [(name, arch, "bfloat16", 1, {}) for name in SHAPES for arch in (80, 90, 100)]
    BUILDS += [
        (name, arch, dtype, ranks, options)
        for arch in (80, 89, 90, 100)
        for name, dtype, ranks, options in [
            ("kimi-k2-thinking-int4", "bfloat16", 8, FP8_KV),
            ("qwen3-next-80b-awq", "float16", 4, FP8_KV),
            ("llama-4-maverick-fp8", "bfloat16", 8, FP8_KV),
            ("deepseek-v3.2", "bfloat16", 8, FP8_KV),
            ("qwen3-0.6b", "bfloat16", 1, {"quantization": "bitsandbytes"}),
            ("qwen3-0.6b", "float16", 1, {"quantization": "int8"}),
        ]
    ]


def first_layers_of(folder, name, ranks=1):
    """Returns rank 0's part of a model, with enough layers to have one of each kind."""
    layers = 6 if name.startswith("gemma") else 4
    model = describe_model(save_shape(folder, name, num_hidden_layers=layers))
    return model.on_rank(Shard(0, ranks))


def test_every_declared_op_has_a_layer_and_a_place_in_the_self_check():
    assert set(LAYER_BUILDERS) == SUPPORTED_OPS
    assert set(MINIATURE_BUILDERS) == SUPPORTED_OPS


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arch", "dtype", "ranks", "options"), BUILDS, ids=str)
def test_the_kernels_fit_the_gpu(tmp_path, name, arch, dtype, ranks, options):
    model = first_layers_of(tmp_path, name, ranks)
    cubins = compile_model(model, arch, dtype, every_candidate=COMPILE_ALL, **options)
    assert_fit(cubins, arch)

    prefill_kernels = ("_attend_prefills", "_attend_expanded")
    prefill_attention = [cubin for cubin in cubins if cubin.name in prefill_kernels]
    matmuls = [cubin for cubin in cubins if cubin.name == "tiled_matmul"]
    is_hopper = arch == 90
    assert prefill_attention
    assert matmuls
    assert all(cubin.uses_wgmma == is_hopper for cubin in prefill_attention + matmuls)


@pytest.mark.slow
def test_the_elementwise_kernels_compile():
    device = CompilingDevice("bfloat16", arch=90)
    for probe in ELEMENTWISE_CASES.values():
        compile_probe(probe, device)
    cubins = device.cubins()
    assert_fit(cubins, arch=90)
    assert {"_binary", "_gate", "_scale"} <= {cubin.name for cubin in cubins}
    kinds = {cubin.constants["KIND"] for cubin in cubins if cubin.name == "_activation"}
    assert kinds == set(ops.ACTIVATION_KINDS)


def test_the_self_check_probes_each_different_elementwise_op_once():
    x = random_input("x", 4096)
    gelu = ops.Activation(ops.Activation(x, "gelu"), "gelu")
    logits = ops.Scale(ops.Add(ops.Multiply(gelu, x), ops.Activation(x, "tanh")), factor=3.0)
    nodes = [probe.node for probe in probes_for(Probe(logits).program("float16"))]
    names = sorted(type(node).__name__ for node in nodes)
    assert names == ["Activation", "Activation", "Add", "Multiply", "Scale"]
    assert {node.kind for node in nodes if isinstance(node, ops.Activation)} == {"gelu", "tanh"}
    assert [node.factor for node in nodes if isinstance(node, ops.Scale)] == [3.0]


class TracingDevice(Device):
    """Notes each launch's grid, its numbers, and the shapes of its tensors."""

    def __init__(self):
        super().__init__("bfloat16", torch_device="meta")
        self.launches = []

    def launch(self, kernel, grid, **arguments):
        noted = {
            name: value.shape if torch.is_tensor(value) else value
            for name, value in arguments.items()
        }
        self.launches.append((kernel.__name__, grid, noted))


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        devices = {value.device.type for value in (*args, result) if torch.is_tensor(value)}
        assert "cpu" not in devices, f"{function} touches the host"
        return result


@pytest.mark.parametrize("name", SHAPES)
def test_a_decode_step_depends_on_nothing_but_its_size(tmp_path, name):
    backend = hollow_backend(first_layers_of(tmp_path, name), TracingDevice())

    def launches_of(segments):
        backend.device.launches = []
        batch = backend.inputs.write(segments, padding=4 - len(segments))
        # A fake tensor raises if its values are read, or if a shape depends on them.
        with FakeTensorMode(allow_non_fake_inputs=True), NoHostTensors():
            assert len(backend.run(batch)) == 4
        return backend.device.launches

    tables = [[3] * 50] * len(backend.pools)
    late_decode = DummySegment(start=700, tokens=[9], tables=tables, wanted_rows=1, is_reply=True)
    only_padding = launches_of([])
    assert only_padding
    assert launches_of([late_decode] * 3) == only_padding


class CountingDevice(TracingDevice):
    """Adds up the bytes that weights take."""

    gpu_bytes = 0
    host_bytes = 0

    def empty(self, *shape, dtype=None):
        tensor = super().empty(*shape, dtype=dtype)
        self.gpu_bytes += tensor.nbytes
        return tensor

    def constant(self, values, dtype=None):
        tensor = super().constant(values, dtype)
        self.gpu_bytes += tensor.nbytes
        return tensor

    def mapped(self, *shape, dtype):
        tensor = super().empty(*shape, dtype=dtype)
        self.host_bytes += tensor.nbytes
        return tensor


@pytest.mark.parametrize("name", ["qwen3-0.6b", "glm-4.7-fp8", "kimi-k2-thinking-int4"])
def test_weights_take_the_planned_bytes_and_offloading_takes_its_share(tmp_path, name):
    model = describe_model(save_shape(tmp_path, name, num_hidden_layers=4, n_routed_experts=16))
    encoding_of = open_weights(model, dummy=True).encoding
    planned = sizes.weight_bytes(model.graph, encoding_of, "bfloat16")
    offloadable = sizes.offloadable_bytes(model.graph, encoding_of, "bfloat16")
    rope_table_bytes = 5 << 20  # The device counts it, but it is no weight.
    for asked in (0, offloadable // 2, 2 * offloadable):
        device = hollow_backend(model, CountingDevice(), offload_bytes=asked).device
        assert device.gpu_bytes + device.host_bytes == pytest.approx(planned, abs=rope_table_bytes)
        assert min(asked, offloadable) <= device.host_bytes <= min(2 * asked, offloadable)


class FullDevice(TracingDevice):
    """Has this much of its 80 GiB free, and runs out of memory in any step."""

    def __init__(self, free_gib):
        super().__init__()
        self.free_gib = free_gib

    def free_and_total_bytes(self):
        return self.free_gib << 30, 80 << 30

    def launch(self, kernel, grid, **arguments):
        raise torch.OutOfMemoryError


def test_a_lack_of_memory_is_told_with_what_was_needed_and_what_was_free(tmp_path):
    model = describe_model(save_shape(tmp_path, "llama-3.1-8b"))
    with pytest.raises(StartError, match=r"pools need about 15.0 GiB, and 9.0 of the GPU's 80.0"):
        hollow_backend(model, FullDevice(free_gib=9))
    with pytest.raises(StartError, match=r"activations need about \d.\d GiB, and 16.0 of"):
        hollow_backend(model, FullDevice(free_gib=16)).warm_up()
