"""What is not rounded to the model's dtype, and how an FP8 cache is scaled."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import grpc
import numpy as np
import pytest
import torch

from kvrelay.config.engine import EngineOptions
from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.graph.graph import Graph
from kvrelay.kernels.choice import INTERPRETER, REFERENCE, use_interpreter
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.models.shard import Shard
from kvrelay.proto.v1 import worker_pb2, worker_pb2_grpc
from kvrelay.services.worker.devices import open_runner
from support.forward import NATIVE_HERE, logits_at, program_for
from support.processes import KVRELAY, Process

# transformers is imported inside the tests, since the interpreter's process does not need it.
TOKENS = list(range(40, 60))
CUTS = [19, 20]  # a prompt, and one token
BACK_ENDS = [REFERENCE, *NATIVE_HERE, pytest.param(INTERPRETER, marks=pytest.mark.triton)]


@pytest.fixture(scope="module")
def on_back_end():
    """Calls a function, and for the interpreter in another process, where Triton interprets."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=use_interpreter) as process:

        def call(function, kernels, *arguments):
            if kernels == INTERPRETER:
                return process.submit(function, kernels, *arguments).result()
            return function(kernels, *arguments)

        yield call


def run(kernels, program, cuts):
    program = replace(program, settings=replace(program.settings, max_tokens=32))
    backend = open_runner(kernels, program, EngineOptions(max_num_seqs=1), None).backend
    backend.groups = program.layout.groups
    return np.stack(list(logits_at(backend, [TOKENS], [cuts]).values()))


def router_logits(kernels, folder):
    """Of the model's first router, for rows of the embedding."""
    model = describe_model(folder)
    embed = next(node for node in model.graph.nodes if isinstance(node, ops.Embed))
    experts = next(node for node in model.graph.nodes if isinstance(node, ops.Experts))
    rows = ops.SampledRows(embed)
    graph = Graph(replace(experts.logits, x=rows))
    program = program_for(model, "float16" if kernels == INTERPRETER else "bfloat16", threads=1)
    return run(kernels, replace(program, graph=graph), CUTS)


@pytest.mark.parametrize("variant", ["deepseek-v2", "deepseek-v3", "glm4-moe"])
@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_router_logits_are_float32_in_a_16_bit_model(on_back_end, tiny, variant, kernels):
    from support.tiny import load_oracle

    dtype = torch.float16 if kernels == INTERPRETER else torch.bfloat16
    oracle = load_oracle(tiny(variant), dtype).model
    expected = oracle.layers[1].mlp.gate(oracle.embed_tokens(torch.tensor(TOKENS[-2:])))[0]
    assert expected.dtype == torch.float32
    got = on_back_end(router_logits, kernels, tiny(variant))
    np.testing.assert_allclose(got, expected, atol=2e-6)


def with_kv_scales(plain, folder, names):
    """Keys and values grow far past 448, and the weights that read them shrink to match.

    `names` are the scales to add, by the ends of their names.
    """
    from support.quantize import load_tensors, save_tensors

    tensors = load_tensors(plain)
    layer = "model.layers.0.self_attn"
    if f"{layer}.kv_b_proj.weight" in tensors:
        factors = {"kv_a_layernorm": 1000, "kv_b_proj": 1 / 1000}
    else:
        factors = {"k_proj": 1000, "q_proj": 1 / 1000, "v_proj": 3000, "o_proj": 1 / 3000}
    for module, factor in factors.items():
        tensors[f"{layer}.{module}.weight"] *= factor
    tensors |= {f"{layer}.{name}": torch.tensor(value) for name, value in names.items()}
    return save_tensors(folder, tensors, plain)


def logits_with_fp8_kv(kernels, folder):
    return run(kernels, program_for(describe_model(folder), "float32", "fp8", threads=1), CUTS)


def oracle_with_fp8_kv(folder, key_scale, value_scale):
    """transformers, with a cache that rounds what it is given."""
    from transformers import DynamicCache

    from support.tiny import load_oracle

    def rounded(states, scale):
        scale = torch.tensor(scale).view(-1, 1, 1)
        return (states / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    class Fp8Cache(DynamicCache):
        def update(self, keys, values, *arguments, **options):
            stored = rounded(keys, key_scale), rounded(values, value_scale)
            return super().update(*stored, *arguments, **options)

    return load_oracle(folder)(torch.tensor([TOKENS]), cache=Fp8Cache()).logits[0, -2:]


SCALED = {
    # The model, the tensors, and the scales that they mean for keys and for values.
    "by head": (
        "llama",
        {"k_scale": [[[7.3]], [[11.9]]], "v_scale": [[[41.0]], [[23.5]]]},
        ([7.3, 11.9], [41.0, 23.5]),
    ),
    "latent": ("deepseek-v3", {"k_proj.k_scale": 9.7, "v_proj.v_scale": 1.0}, (9.7, 9.7)),
}


@pytest.fixture(scope="module", params=SCALED)
def scaled(request, tmp_path_factory):
    from support.tiny import save_model

    variant, names, scales = SCALED[request.param]
    root = tmp_path_factory.mktemp("scaled")
    plain = save_model(root / "plain", variant, num_hidden_layers=1)
    folder = with_kv_scales(plain, root / "scaled", names)
    expected = oracle_with_fp8_kv(folder, *scales)
    assert (oracle_with_fp8_kv(folder, 1.0, 1.0) - expected).abs().max() > 0.5
    return folder, expected


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_an_fp8_cache_uses_the_checkpoints_scales(on_back_end, scaled, kernels):
    folder, expected = scaled
    got = on_back_end(logits_with_fp8_kv, kernels, folder)
    np.testing.assert_allclose(got, expected, atol=1e-3)


def test_scales_are_found_by_each_name_and_for_each_rank_and_bad_ones_are_refused(tiny, tmp_path):
    folders = (tmp_path / str(number) for number in range(100))

    def scales(names, shard=Shard()):  # noqa: B008
        model = describe_model(with_kv_scales(tiny("llama"), next(folders), names))
        node = next(iter(model.on_rank(shard).layout.places))
        return open_weights(model).kv_scales(node.kv_scales).tolist()

    assert scales({}) == [[1, 1]] * 2
    assert scales({"kv_scale": 2.0}) == [[2, 2]] * 2
    assert scales({"attn.k_scale": [2.0], "attn.v_scale": [3.0]}) == [[2, 3]] * 2
    assert scales({"k_scale": [2.0, 4.0], "v_scale": [3.0, 5.0]}, Shard(3, 6)) == [[4, 5]]
    for names, message in (
        ({"k_scale": 0.0}, "k_scale is not a positive number"),
        ({"k_scale": 1.0, "v_scale": [1.0] * 3}, "v_scale has 3 values"),
        ({"k_scale": 1.0, "k_zero_point": 5}, "k_zero_point is not zero"),
    ):
        with pytest.raises(StartError, match=message):
            scales(names)


def fingerprint_of(folder, *flags):
    command = [*KVRELAY, "decode", folder, "--colocated", "--kv-cache-tokens", 64, *flags]
    with Process(command) as worker, grpc.insecure_channel(worker.address) as channel:
        return dict(worker_pb2_grpc.WorkerStub(channel).Describe(worker_pb2.Empty()).fingerprint)


def test_workers_with_other_kv_scales_have_another_fingerprint(tiny, tmp_path):
    folders = [with_kv_scales(tiny("llama"), tmp_path / str(s), {"v_scale": s}) for s in (2.0, 3.0)]
    one, other = (fingerprint_of(folder, "--kv-cache-dtype", "fp8") for folder in folders)
    assert {key for key in one if one[key] != other[key]} == {"kv_scales"}


@pytest.mark.triton
def test_a_worker_that_has_float16_follows_a_float16_checkpoint(llama_copy):
    from support.tiny import edit_json

    edit_json(llama_copy / "config.json", dtype="float16")
    fingerprint = fingerprint_of(llama_copy, "--kernels", INTERPRETER)
    assert fingerprint["dtype"] == fingerprint["kv_cache_dtype"] == "float16"
