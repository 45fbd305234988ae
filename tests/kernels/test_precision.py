"""What is not rounded to the model's dtype, and how an FP8 cache is scaled."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kvrelay.config.engine import EngineOptions
from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.graph.graph import Graph
from kvrelay.kernels.choice import INTERPRETER, REFERENCE
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.models.shard import UNSHARDED, Shard
from kvrelay.services.worker.devices import open_runner
from support.forward import NATIVE_HERE, logits_at, program_for
from support.interpreter import interpreted

# What needs transformers is imported inside the tests. The interpreter's process imports this
# module too, and would spend seconds on it.

TOKENS = list(range(40, 60))
CUTS = [19, 20]  # a prefill, and one decode
INTERPRETED = pytest.param(INTERPRETER, marks=[pytest.mark.triton, pytest.mark.slow])
BACK_ENDS = [REFERENCE, *NATIVE_HERE, INTERPRETED]


def on_back_end(function, kernels, *arguments):
    """Calls function(kernels, ...). Triton's interpreter needs a process of its own for that."""
    if kernels == INTERPRETER:
        return interpreted(function, kernels, *arguments)
    return function(kernels, *arguments)


def run(kernels, program):
    """Returns the graph's result for the last two of TOKENS."""
    program = replace(program, settings=replace(program.settings, max_tokens=32))
    backend = open_runner(kernels, program, EngineOptions(max_num_seqs=1), None).backend
    backend.groups = program.layout.groups
    return np.stack(list(logits_at(backend, [TOKENS], [CUTS]).values()))


def router_logits(kernels, folder):
    """Returns what the model's first router makes of the tokens' embeddings."""
    model = describe_model(folder)
    embed = next(node for node in model.graph.nodes if isinstance(node, ops.Embed))
    experts = next(node for node in model.graph.nodes if isinstance(node, ops.Experts))
    rows = ops.SampledRows(embed)
    graph = Graph(replace(experts.logits, x=rows))
    program = program_for(model, "float16" if kernels == INTERPRETER else "bfloat16", threads=1)
    return run(kernels, replace(program, graph=graph))


@pytest.mark.parametrize("variant", ["deepseek-v2", "deepseek-v3", "glm4-moe"])
@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_router_logits_are_float32_in_a_16_bit_model(tiny, variant, kernels):
    from support.tiny import load_oracle

    dtype = torch.float16 if kernels == INTERPRETER else torch.bfloat16
    oracle = load_oracle(tiny(variant), dtype).model
    expected = oracle.layers[1].mlp.gate(oracle.embed_tokens(torch.tensor(TOKENS[-2:])))[0]
    assert expected.dtype == torch.float32
    got = on_back_end(router_logits, kernels, tiny(variant))
    np.testing.assert_allclose(got, expected, atol=2e-6)


def logits_with_fp8_kv(kernels, folder):
    return run(kernels, program_for(describe_model(folder), "float32", "fp8", threads=1))


def oracle_with_fp8_kv(folder, key_scale, value_scale):
    """Returns the logits of transformers, with a cache that rounds what it is given to FP8."""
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
    # The variant, the checkpoint's scale tensors, and what they mean for keys and for values.
    "by head": (
        "llama",
        {"k_scale": [[[7.3]], [[11.9]]], "v_scale": [[[41.0]], [[23.5]]]},
        ([7.3, 11.9], [41.0, 23.5]),
    ),
    "latent": ("deepseek-v3", {"k_proj.k_scale": 9.7, "v_proj.v_scale": 1.0}, (9.7, 9.7)),
}


@pytest.fixture(scope="module", params=SCALED)
def scaled(request, tmp_path_factory):
    """A checkpoint with KV scales, and its logits, which would be far off without them."""
    from support.kv_scales import with_kv_scales
    from support.tiny import save_model

    variant, tensors, scales = SCALED[request.param]
    root = tmp_path_factory.mktemp("scaled")
    plain = save_model(root / "plain", variant, num_hidden_layers=1)
    folder = with_kv_scales(plain, root / "scaled", tensors)
    expected = oracle_with_fp8_kv(folder, *scales)
    assert (oracle_with_fp8_kv(folder, 1.0, 1.0) - expected).abs().max() > 0.5
    return folder, expected


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_an_fp8_cache_uses_the_checkpoints_scales(scaled, kernels):
    folder, expected = scaled
    got = on_back_end(logits_with_fp8_kv, kernels, folder)
    np.testing.assert_allclose(got, expected, atol=1e-3)


def scales_found(plain, folder, tensors, shard=UNSHARDED):
    from support.kv_scales import with_kv_scales

    model = describe_model(with_kv_scales(plain, folder, tensors))
    first_attention = next(iter(model.on_rank(shard).layout.places))
    return open_weights(model).kv_scales(first_attention.kv_scales).tolist()


@pytest.mark.parametrize(
    ("tensors", "shard", "expected"),
    [
        ({}, UNSHARDED, [[1, 1]] * 2),
        ({"kv_scale": 2.0}, UNSHARDED, [[2, 2]] * 2),
        ({"attn.k_scale": [2.0], "attn.v_scale": [3.0]}, UNSHARDED, [[2, 3]] * 2),
        ({"k_scale": [2.0, 4.0], "v_scale": [3.0, 5.0]}, Shard(rank=3, size=6), [[4, 5]]),
    ],
)
def test_scales_are_found_by_each_name_and_for_each_rank(tiny, tmp_path, tensors, shard, expected):
    assert scales_found(tiny("llama"), tmp_path / "model", tensors, shard) == expected


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"k_scale": 0.0}, "k_scale is not a positive number"),
        ({"k_scale": 1.0, "v_scale": [1.0] * 3}, "v_scale has 3 values"),
        ({"k_scale": 1.0, "k_zero_point": 5}, "k_zero_point is not zero"),
    ],
)
def test_bad_scales_are_refused(tiny, tmp_path, tensors, message):
    with pytest.raises(StartError, match=message):
        scales_found(tiny("llama"), tmp_path / "model", tensors)
