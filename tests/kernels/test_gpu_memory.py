"""What steps allocate on a GPU, against what the memory plan allows them."""

import weakref
from dataclasses import replace
from unittest import mock

import pytest

from kvrelay.graph import ops
from kvrelay.kernels.cuda import attention_sizes, sizes
from kvrelay.kernels.cuda.backend import TritonBackend
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.probe import Probe, random_input
from kvrelay.kernels.cuda.selfcheck import layer_kinds
from kvrelay.kernels.cuda.weights import DeviceWeights
from kvrelay.models.registry import describe_model
from support.cubins import hollow_backend, hollow_program
from support.shapes import save_shape

pytestmark = pytest.mark.triton


class MeteredDevice(Device):
    """Launches nothing, and notes the most bytes that its tensors have held at once."""

    def __init__(self):
        super().__init__("bfloat16", torch_device="meta", sm_count=132)
        self.live_bytes = 0
        self.peak_bytes = 0

    def launch(self, kernel, grid, **arguments):
        pass

    def empty(self, *shape, dtype=None):
        tensor = super().empty(*shape, dtype=dtype)
        self.live_bytes += tensor.nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        weakref.finalize(tensor.untyped_storage(), self._free, tensor.nbytes)
        return tensor

    def _free(self, size):
        self.live_bytes -= size


def one_layer_of(folder, name):
    """Returns a back end for one attention layer of a model, and that layer's node."""
    model = describe_model(save_shape(folder, name, num_hidden_layers=1))
    [node] = [node for node in model.graph.nodes if isinstance(node, ops.Cached)]
    inputs = {
        field: random_input(field, model.graph.widths[getattr(node, field)])
        for field in ("x", "latent")
        if hasattr(node, field)
    }
    node = replace(node, **inputs)
    program = Probe(node).program("bfloat16")
    settings = replace(program.settings, max_tokens=4096, max_positions=1 << 15)
    return TritonBackend(replace(program, settings=settings), MeteredDevice(), 256), node


@pytest.mark.parametrize("name", ["llama-3.1-8b", "kimi-k2-thinking-int4"])
@pytest.mark.parametrize("is_reply", [False, True])
def test_thousands_of_rows_after_a_long_context_take_the_planned_scratch(tmp_path, name, is_reply):
    backend, node = one_layer_of(tmp_path, name)
    rows = 4096
    segment = backend.dummy_segment(1 << 15)
    segment = replace(segment, start=(1 << 15) - rows, tokens=[0] * rows, is_reply=is_reply)
    device = backend.device
    resident_bytes = device.peak_bytes = device.live_bytes

    result = backend.run(backend.inputs.write([segment]))

    input_bytes = sum(rows * source.table.shape[1] * 2 for source in node.inputs)
    scratch_bytes = device.peak_bytes - resident_bytes - input_bytes - result.nbytes
    planned_bytes = attention_sizes.scratch_bytes(node, 2, rows=rows, has_prompts=not is_reply)
    assert 0 < scratch_bytes <= planned_bytes < 1 << 30
    if is_reply:
        assert scratch_bytes == planned_bytes


@pytest.mark.parametrize("is_reply", [False, True])
def test_sparse_attention_after_a_million_tokens_takes_the_planned_bytes(tmp_path, is_reply):
    rows = 4096
    length = 1 << 20
    model = describe_model(save_shape(tmp_path, "glm-5.2-fp8", num_hidden_layers=1))
    [kind] = [
        kind
        for kind in layer_kinds(hollow_program(model, "bfloat16"))
        if isinstance(kind.probe.node, ops.Cached)
    ]
    program = kind.probe.program("bfloat16")
    settings = replace(program.settings, max_tokens=rows, max_positions=length)
    device = MeteredDevice()
    with mock.patch.object(DeviceWeights, "rope_table"):  # It takes seconds to compute.
        backend = TritonBackend(replace(program, settings=settings), device, max_sequences=1)
    segment = backend.dummy_segment(length)
    resident_bytes = device.peak_bytes = device.live_bytes

    backend.launch([replace(segment, start=length - rows, tokens=[0] * rows, is_reply=is_reply)])

    planned_bytes = sizes.step_bytes(program.graph, 2, rows=rows, sampled_rows=0, prompts=1)
    assert planned_bytes / 2 < device.peak_bytes - resident_bytes <= planned_bytes < 1 << 30


FEW_EXPERTS = {
    "llama-3.1-8b": {},
    "deepseek-v2-lite": {"n_routed_experts": 8},
    "qwen3-next-80b-awq": {"num_experts": 16},
    "glm-4.7-fp8": {"n_routed_experts": 8},
    "deepseek-v3.2": {"n_routed_experts": 16},
    "gemma-4-26b-a4b": {"num_experts": 16},
    "gpt-oss-120b": {"num_local_experts": 8},
    "minimax-m2.7": {"num_local_experts": 8},
}


@pytest.mark.parametrize("name", FEW_EXPERTS)
def test_a_models_largest_step_takes_no_more_than_is_planned(tmp_path, name):
    model = describe_model(save_shape(tmp_path, name, num_hidden_layers=4, **FEW_EXPERTS[name]))
    rows = 8192
    device = MeteredDevice()
    backend = hollow_backend(model, device, max_tokens=rows)
    resident_bytes = device.peak_bytes = device.live_bytes

    prompts = [backend.dummy_segment(255)] * 32
    replies = [backend.dummy_segment(1)] * 32
    backend.launch([*prompts, *replies])

    planned_bytes = sizes.step_bytes(model.graph, 2, rows=rows, sampled_rows=64, prompts=32)
    assert planned_bytes / 2 < device.peak_bytes - resident_bytes <= planned_bytes
