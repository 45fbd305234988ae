"""Tensors that hold all of a layer's experts, plain or quantized, in each published layout."""

import functools
import re

import numpy as np
import pytest
import torch

from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.graph.weights import DENSE
from kvrelay.kernels.choice import REFERENCE
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.models.shard import Shard
from support.forward import NATIVE_HERE, logits_at, open_model
from support.fused_experts import LAYOUTS, save_fused
from support.quantize import load_tensors, save_tensors
from support.tiny import load_oracle, random_ids

TOKENS = random_ids(30, 0)


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    """Gives a function from a layout's name to its checkpoint and its dequantized copy."""
    return functools.cache(lambda layout: save_fused(tmp_path_factory.mktemp(layout), layout))


def experts_of(model):
    layers = [node for node in model.graph.nodes if isinstance(node, ops.Experts)]
    return [expert for layer in layers for expert in layer.experts]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_transformers_logits_and_stays_quantized_on_every_rank(fused, layout):
    folder, dequantized = fused(layout)
    expected = load_oracle(dequantized)(torch.tensor([TOKENS])).logits[0, -1].numpy()
    for kernels in (NATIVE_HERE[0], REFERENCE):
        logits = logits_at(open_model(folder, kernels, "float32"), [TOKENS], [[len(TOKENS)]])
        np.testing.assert_allclose(logits[0, len(TOKENS)], expected, atol=1e-3)

    model = describe_model(folder)
    weights = open_weights(model)
    values = open_weights(describe_model(dequantized))
    for shard in (Shard(1, 2), Shard(1, 2, expert_parallel=True), Shard(4, 6)):
        for expert in experts_of(model.on_rank(shard)):
            for matrix in expert.matrices:
                assert (weights.encoding(matrix) != DENSE) == bool(model.scheme)
                found = weights.floats(matrix)
                np.testing.assert_allclose(found, values.floats(matrix), rtol=1e-5, atol=1e-8)


def test_the_experts_share_one_static_input_scale(fused):
    model = describe_model(fused("modelopt-fp8")[0])
    weights = open_weights(model)
    for matrix in experts_of(model)[-1].matrices:
        assert weights.input_scale(matrix) == pytest.approx(0.02)


def test_every_byte_of_a_fused_tensor_counts_in_the_fingerprint(fused, tmp_path):
    folder, _ = fused("gpt-oss-mxfp4")
    tensors = load_tensors(folder)
    digests = {open_weights(describe_model(folder)).digest_share()}
    for suffix in ("blocks", "scales", "bias"):
        name = f"model.layers.1.mlp.experts.gate_up_proj_{suffix}"
        changed = tensors[name].clone()
        changed.view(-1)[-1] += 1
        copy = save_tensors(tmp_path / suffix, tensors | {name: changed}, folder)
        digests.add(open_weights(describe_model(copy)).digest_share())
    assert len(digests) == 4


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("down_proj_scales", None, "experts.*.down_proj.weight_scale is missing"),
        ("down_proj_blocks", None, "experts.*.down_proj.weight is missing"),
        ("gate_up_proj_bias", None, "experts.*.gate_up_proj.bias is missing"),
        ("down_proj_scales", lambda scales: scales[:-1], "down_proj.weight_scale is missing"),
        ("down_proj_scales", lambda scales: scales.repeat(1, 1, 2), "[96, 6], not [96, 3]"),
        ("gate_up_proj_blocks", lambda blocks: blocks[:, 2:], "[190, 48], not [192, 48]"),
        ("down_proj_blocks", lambda blocks: blocks.view(torch.int8), "stored as I8, not as U8"),
    ],
)
def test_a_fused_tensor_that_is_missing_or_misshapen_is_named(
    fused, tmp_path, name, change, message
):
    folder, _ = fused("gpt-oss-mxfp4")
    tensors = load_tensors(folder)
    name = f"model.layers.1.mlp.experts.{name}"
    stored = tensors.pop(name)
    if change:
        tensors[name] = change(stored)
    with pytest.raises(StartError, match=re.escape(message)):
        open_weights(describe_model(save_tensors(tmp_path / "model", tensors, folder)))
