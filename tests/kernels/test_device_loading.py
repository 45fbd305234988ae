"""Weights that the device unpacks from a checkpoint's bytes, against those from row chunks."""

import os
import shutil
import threading
import tracemalloc
from dataclasses import fields
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda import weights as device_weights
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.file_reader import BUFFERS, FileReader, Read
from kvrelay.kernels.cuda.unpacking import Unpacker
from kvrelay.kernels.cuda.weights import DeviceWeights, fuse_matrices
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.models.shard import Shard
from support.fused_experts import save_fused
from support.quantize import FORMATS, GROUPED_SIZES, load_tensors, quantize, save_tensors
from support.tiny import edit_json, save_model

# With the first, most matrices take several batches. With the second, a batch has several experts.
BUFFER_SIZES = (4096, 32768)
# The first has whole experts and halves of the rest. The second cuts through groups.
SHARDS = (Shard(1, 2, expert_parallel=True), Shard(4, 6))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A tiny model with a dense layer and a layer of experts."""
    sizes = GROUPED_SIZES | {"moe_intermediate_size": 64, "num_hidden_layers": 2}
    return save_model(tmp_path_factory.mktemp("plain"), "qwen3-moe", mlp_only_layers=[0], **sizes)


class ZeroedDevice(Device):
    """Makes the bytes comparable that a layout leaves unused."""

    def empty(self, *shape, dtype=None):
        return self.zeros(*shape, dtype=dtype or self.dtype)


def open_loader(model, source, buffer_bytes, offload_bytes=0):
    settings = Settings("bfloat16", "bfloat16", (1,), max_positions=16, max_tokens=1, threads=1)
    program = Program(model.graph, model.layout, source, settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_weights, "Unpacker", partial(Unpacker, buffer_bytes=buffer_bytes))
        return DeviceWeights(program, ZeroedDevice("bfloat16"), offload_bytes)


def load_matrices(model, loader):
    """Loads every matrix in the stacks that the layers would ask for, and returns all tensors."""
    tensors = []
    stacks = []
    for node in model.graph.nodes:
        if isinstance(node, ops.Embed):
            tensors.append(loader.embedding(node.table))
        elif isinstance(node, ops.Experts):
            alike = {}
            for expert in node.experts:
                for matrices in ((expert.gate, expert.up), (expert.down,)):
                    for columns, fused in fuse_matrices(loader.source, matrices):
                        storage = (fused[0].shape, loader.source.encoding(fused[0]))
                        alike.setdefault((columns, storage), []).append(fused)
            stacks += map(loader.experts, alike.values())
        else:
            runs = fuse_matrices(loader.source, node.matrices)
            stacks += (loader.linear(fused) for _, fused in runs)
    values = [getattr(stack, field.name) for stack in stacks for field in fields(stack)]
    return tensors + [value for value in values if isinstance(value, torch.Tensor)]


def compare_paths(folder, shard, buffer_sizes=BUFFER_SIZES, offload_bytes=0):
    """Asserts that both paths load the same. Returns the matrices that still took row chunks."""
    model = describe_model(folder).on_rank(shard)

    def load(buffer_bytes, **replaced_methods):
        source = open_weights(model)
        progress = []
        vars(source).update(replaced_methods, progress=progress.append)
        chunked = set()
        row_chunks = source.row_chunks
        source.row_chunks = lambda weight: chunked.add(weight) or row_chunks(weight)
        loader = open_loader(model, source, buffer_bytes, offload_bytes)
        return load_matrices(model, loader), progress, chunked

    expected, expected_progress, _ = load(0, packed=lambda weight: None)
    for buffer_bytes in buffer_sizes:
        tensors, progress, chunked = load(buffer_bytes)
        for tensor, expected_tensor in zip(tensors, expected, strict=True):
            assert torch.equal(tensor.view(torch.uint8), expected_tensor.view(torch.uint8))
        assert len(progress) == len(expected_progress)
        assert progress[-1] == expected_progress[-1]
    return chunked


@pytest.mark.parametrize("name", FORMATS)
def test_the_device_unpacks_a_format_as_the_host_does_on_every_rank(plain, tmp_path, name):
    folder, _ = quantize(plain, tmp_path, name)
    for shard in SHARDS:
        chunked = compare_paths(folder, shard)
        if name == "gptq-reordered":  # Its column shards are dequantized.
            assert all(weight.columns for weight in chunked)
        else:
            assert bool(chunked) == name.startswith("bnb")


@pytest.mark.parametrize(
    "variant", ["deepseek-v3", "qwen3-next", "llama4-scout", "llama-biased-tied"]
)
def test_reordered_rows_and_fused_experts_are_unpacked(tiny, variant):
    for shard in (Shard(), Shard(1, 2)):
        assert not compare_paths(tiny(variant), shard)


@pytest.mark.parametrize("name", ["awq", "w4a16-asymmetric", "fp8-block"])
def test_reordered_rows_are_unpacked_from_words_and_blocks(tmp_path, name):
    sizes = {"moe_intermediate_size": 64, "kv_lora_rank": 32, "q_lora_rank": 64, "head_dim": 8}
    plain = save_model(tmp_path / "plain", "deepseek-v3", **GROUPED_SIZES | sizes)
    folder, _ = quantize(plain, tmp_path, name)
    assert not compare_paths(folder, Shard(1, 2))


@pytest.mark.parametrize(
    "layout",
    [
        "gpt-oss-mxfp4",
        "gpt-oss-plain",
        "modelopt-nvfp4",
        "fp8-block-transposed",
        "fp8-block-e8m0",
    ],
)
def test_quantized_and_interleaved_experts_are_unpacked_from_fused_tensors(tmp_path, layout):
    folder, _ = save_fused(tmp_path, layout)
    for shard in SHARDS:
        assert not compare_paths(folder, shard)


@pytest.mark.parametrize("name", ["fp8-block", "nvfp4"])
def test_projections_are_unpacked_from_rows_of_one_tensor(tmp_path, name):
    plain = save_model(tmp_path / "plain", "phi3", **GROUPED_SIZES, num_hidden_layers=1)
    folder, _ = quantize(plain, tmp_path, name)
    assert not compare_paths(folder, Shard(1, 2))


def test_experts_of_mixed_types_are_unpacked_and_offloaded(plain, tmp_path):
    folder, _ = quantize(plain, tmp_path, "w4a16", keep=lambda module: "experts.3.up" in module)
    tensors = load_tensors(folder)
    for name, dtype in {
        "model.layers.1.mlp.experts.2.down_proj.weight_scale": torch.float32,
        "model.layers.1.mlp.experts.3.up_proj.weight": torch.float16,
        "model.embed_tokens.weight": torch.bfloat16,
        "lm_head.weight": torch.float64,
    }.items():
        tensors[name] = tensors[name].to(dtype)
    mixed = save_tensors(tmp_path / "mixed", tensors, folder)
    assert not compare_paths(mixed, Shard(1, 2), offload_bytes=1 << 30)


class LargestTensor(TorchDispatchMode):
    """Finds the most memory that an operation's result takes, apart from what is kept."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.storages.append(result.untyped_storage())
        return result

    def size_bytes(self, kept):
        addresses = {tensor.untyped_storage().data_ptr() for tensor in kept}
        return max(each.nbytes() for each in self.storages if each.data_ptr() not in addresses)


def test_a_huge_embedding_needs_no_more_scratch_memory_than_the_buffers(plain, tmp_path):
    buffer_bytes = 1 << 18
    table = torch.randn(40_000, GROUPED_SIZES["hidden_size"])
    tensors = load_tensors(plain) | {"model.embed_tokens.weight": table, "lm_head.weight": table}
    folder = save_tensors(tmp_path / "huge", tensors, plain)
    edit_json(folder / "config.json", vocab_size=len(table))
    model = describe_model(folder)
    embed = next(node for node in model.graph.nodes if isinstance(node, ops.Embed))
    loader = open_loader(model, open_weights(model), buffer_bytes)

    with LargestTensor() as largest:
        loaded = loader.embedding(embed.table)
    assert torch.equal(loaded, table.bfloat16())
    assert largest.size_bytes(kept=[loaded]) <= buffer_bytes
    assert len({storage.data_ptr() for storage in largest.storages}) <= BUFFERS + 1

    tracemalloc.start()
    loader.embedding(embed.table)
    _, host_peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert host_peak_bytes < table.nbytes / 8


def test_a_buffer_is_not_filled_again_before_its_copy_has_ended(tmp_path):
    path = tmp_path / "numbers"
    lines = np.arange(5 * BUFFERS, dtype=np.uint8).repeat(64).reshape(-1, 64)
    lines.tofile(path)
    batches = [
        SimpleNamespace(reads=[Read(path, 64 * line, 1, 64, 64, target=0)], size_bytes=64)
        for line in range(len(lines))
    ]
    sources = []  # Here the "device's" bytes are the buffer itself.
    copies = {}

    class LateDevice(Device):
        """Makes each copy only when it is waited for."""

        def record_event(self):
            number = len(sources)
            return lambda: copies.setdefault(number, sources[number].clone())

    reader = FileReader(LateDevice("bfloat16"), buffer_bytes=64)
    for some_batches in (batches[:7], batches[7:]):
        for _, stored in reader.stream(some_batches):
            sources.append(stored)
    arrived = [copies.get(number, source) for number, source in enumerate(sources)]
    assert np.array_equal(torch.stack(arrived), lines)


@pytest.mark.parametrize("shard", [Shard(), Shard(1, 2)], ids=["a run", "strided lines"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [(partial(os.truncate, length=100), "was truncated"), (os.remove, "No such file")],
)
def test_a_file_that_changes_during_the_start_is_named(plain, tmp_path, shard, damage, message):
    folder = shutil.copytree(plain, tmp_path / "copy")
    model = describe_model(folder).on_rank(shard)
    source = open_weights(model)
    loader = open_loader(model, source, BUFFER_SIZES[0])
    down = next(weight for weight in model.graph.weights if "down_proj" in weight.name)
    for path in folder.glob("*.safetensors"):
        damage(path)
    for read in (
        partial(loader.linear, (down,)),
        partial(source.floats, down),
        source.digest_share,
    ):
        with pytest.raises(StartError, match=rf"\.safetensors.*{message}"):
            read()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("weight-")]
