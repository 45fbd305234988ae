"""What the loader tells a back end about the FP8 activations of a W8A8 checkpoint."""

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme

from kvrelay.errors import StartError
from kvrelay.graph.weights import InputScaling
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.models.shard import Shard
from support.quantize import GROUPED_SIZES, load_tensors, quantize, save_tensors
from support.shapes import save_shape
from support.tiny import edit_json, save_model

DOWN = "model.layers.0.mlp.down_proj"
STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
BLOCKS = {"weight_block_size": [128, 128]}


def preset(name, **input_changes):
    """Returns the config that compressed-tensors writes for one of its named schemes."""
    group = preset_name_to_scheme(name, ["Linear"]).model_dump(mode="json")
    if input_changes:
        group["input_activations"] |= input_changes
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def down_projection(model):
    return next(weight for weight in model.graph.weights if weight.name == f"{DOWN}.weight")


@pytest.mark.parametrize(
    ("config", "scaling"),
    [
        (STATIC, InputScaling.STATIC),
        (STATIC | BLOCKS, InputScaling.STATIC),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, InputScaling.PER_TOKEN),
        ({"quant_method": "fp8"} | BLOCKS, InputScaling.PER_GROUP),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, InputScaling.STATIC),
        (
            {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
            InputScaling.PER_TOKEN,
        ),
        (preset("FP8"), InputScaling.STATIC),
        (preset("FP8", dynamic=True), InputScaling.PER_TOKEN),
        (preset("FP8", symmetric=False), InputScaling.NONE),
        (preset("FP8_DYNAMIC"), InputScaling.PER_TOKEN),
        (preset("FP8_BLOCK"), InputScaling.PER_GROUP),
        (preset("FP8_BLOCK", group_size=64), InputScaling.NONE),
        (preset("W8A8"), InputScaling.NONE),
        (preset("W4A16"), InputScaling.NONE),
    ],
)
def test_a_config_says_how_inputs_are_scaled_on_every_rank(tmp_path, config, scaling):
    save_shape(tmp_path, "qwen3-0.6b", quantization_config=config)
    for shard in (Shard(), Shard(1, 2)):
        model = describe_model(tmp_path).on_rank(shard)
        weights = open_weights(model, dummy=True)
        assert weights.encoding(down_projection(model)).input_scaling is scaling


@pytest.fixture(scope="module")
def static_checkpoint(tmp_path_factory):
    """Returns a function that opens a checkpoint with these further tensors for one matrix."""
    root = tmp_path_factory.mktemp("static")
    plain = save_model(root / "plain", "qwen3", **GROUPED_SIZES, num_hidden_layers=1)
    quantized, _ = quantize(plain, root, "fp8-tensor")
    edit_json(quantized / "config.json", quantization_config=STATIC)

    def open_with(**scales):
        tensors = {f"{DOWN}.{suffix}": torch.tensor(value) for suffix, value in scales.items()}
        folder = tmp_path_factory.mktemp("scaled") / "model"
        model = describe_model(save_tensors(folder, load_tensors(quantized) | tensors, quantized))
        return open_weights(model), down_projection(model)

    return open_with


@pytest.mark.parametrize("suffix", ["input_scale", "activation_scale"])
def test_a_static_scale_is_read_and_counts_in_the_digest(static_checkpoint, suffix):
    weights, down = static_checkpoint(**{suffix: 0.25})
    assert weights.encoding(down).input_scaling is InputScaling.STATIC
    assert weights.input_scale(down) == 0.25
    assert weights.digest_share() == static_checkpoint(**{suffix: 0.25})[0].digest_share()
    assert weights.digest_share() != static_checkpoint(**{suffix: 0.5})[0].digest_share()


@pytest.mark.parametrize(
    ("scales", "problem"),
    [
        ({}, "is missing"),
        ({"input_scale": 0.0}, "is 0.0"),
        ({"input_scale": float("inf")}, "is inf"),
        ({"input_scale": float("nan")}, "is nan"),
        ({"input_scale": [1.0, 2.0]}, "has 2 values"),
    ],
)
def test_a_bad_static_scale_is_refused_only_where_it_is_used(static_checkpoint, scales, problem):
    weights, down = static_checkpoint(**scales)
    assert weights.floats(down).any()
    with pytest.raises(StartError, match=f"{DOWN}.input_scale {problem}"):
        weights.input_scale(down)
