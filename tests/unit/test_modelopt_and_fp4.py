"""ModelOpt's checkpoints, what a config says of each matrix, and damaged FP4 checkpoints."""

import json
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.graph.weights import Codec
from kvrelay.kernels.choice import REFERENCE
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from support.forward import NATIVE_HERE, logits_at, open_model
from support.quantize import (
    FORMATS,
    GROUPED_SIZES,
    MXFP4,
    NVFP4,
    load_tensors,
    modelopt_fp8,
    modelopt_mxfp4,
    modelopt_nvfp4,
    quantize,
    quantize_by_module,
    save_tensors,
)
from support.shapes import INT4_BY_32, compressed
from support.tiny import edit_json, load_oracle, random_ids, save_model

TOKENS = random_ids(30, 0)
MODULE = "model.layers.1.mlp.experts.3.down_proj"
PRODUCER = {"name": "modelopt", "version": "0.49.0"}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A tiny model with a dense layer and a layer of experts, whose LM head can be packed."""
    sizes = GROUPED_SIZES | {"moe_intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 304}
    return save_model(tmp_path_factory.mktemp("plain"), "qwen3-moe", mlp_only_layers=[0], **sizes)


def by_modelopt(plain, folder, quantization, packer_for):
    """Returns a checkpoint whose scheme is only in hf_quant_config.json, and its values."""
    quantized, dequantized = quantize_by_module(plain, folder, None, packer_for)
    content = {"producer": PRODUCER, "quantization": quantization}
    (quantized / "hf_quant_config.json").write_text(json.dumps(content))
    return quantized, dequantized


def uniformly(plain, folder, algorithm, pack, **fields):
    quantization = {"quant_algo": algorithm, "exclude_modules": ["lm_head"], **fields}
    return by_modelopt(plain, folder, quantization, lambda module: "_proj" in module and pack)


@pytest.fixture(scope="module")
def checkpoints(plain, tmp_path_factory):
    """FP4 checkpoints, by their format's name."""
    folder = tmp_path_factory.mktemp("fp4")
    folders = {name: quantize(plain, folder / name, name)[0] for name in ("nvfp4", "mxfp4")}
    folders["modelopt"], _ = uniformly(plain, folder / "modelopt", "NVFP4", modelopt_nvfp4)
    return folders


def codecs(model, **loading):
    weights = open_weights(model, **loading)
    matrices = (matrix for node in model.graph.nodes for matrix in node.matrices)
    return {
        matrix.name.removesuffix(".weight"): weights.encoding(matrix).codec for matrix in matrices
    }


def assert_loads_as_planned(folder, dequantized):
    """Checks the logits, and that the config alone says what the tensors do. Returns the codecs."""
    expected = load_oracle(dequantized)(torch.tensor([TOKENS])).logits[0, -1].numpy()
    for kernels in (NATIVE_HERE[0], REFERENCE):
        logits = logits_at(open_model(folder, kernels, "float32"), [TOKENS], [[len(TOKENS)]])
        np.testing.assert_allclose(logits[0, len(TOKENS)], expected, atol=1e-3)
    model = describe_model(folder)
    assert codecs(model) == codecs(model, dummy=True)
    return codecs(model)


@pytest.mark.parametrize(
    ("algorithm", "pack", "group_size", "codec"),
    [
        ("NVFP4", modelopt_nvfp4, 16, Codec.NVFP4),
        ("W4A8_MXFP4_FP8", modelopt_mxfp4, 32, Codec.MXFP4),
        ("FP8", modelopt_fp8, None, Codec.FP8),
        ("FP8_PER_CHANNEL_PER_TOKEN", partial(modelopt_fp8, strategy="channel"), None, Codec.FP8),
        ("FP8_PER_CHANNEL_PER_TOKEN", modelopt_fp8, None, Codec.FP8),
        ("fp8_pb_wo", partial(modelopt_fp8, strategy="block"), 32, Codec.FP8),
    ],
)
def test_an_algorithm_gives_the_values_that_were_packed(
    plain, tmp_path, algorithm, pack, group_size, codec
):
    folders = uniformly(plain, tmp_path, algorithm, pack, group_size=group_size)
    for module, found in assert_loads_as_planned(*folders).items():
        assert found == (codec if "_proj" in module else Codec.DENSE)


def test_a_mixed_checkpoint_with_a_quantized_head_loads_under_a_multimodal_prefix(plain, tmp_path):
    def packer_for(module):
        if re.search(r"[qo]_proj", module):
            return modelopt_fp8
        return modelopt_nvfp4 if ".experts." in module or module == "lm_head" else None

    prefix = "model.language_model.layers"
    fp4 = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    layers = {"lm_head": fp4, f"{prefix}.1.mlp.experts": fp4} | {
        f"{prefix}.{layer}.self_attn.{projection}": {"quant_algo": "FP8"}
        for layer in (0, 1)
        for projection in ("q_proj", "o_proj")
    }
    quantization = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    folder, dequantized = by_modelopt(plain, tmp_path, quantization, packer_for)
    tensors = {
        name.replace("model.", "model.language_model."): tensor
        for name, tensor in load_tensors(folder).items()
    }
    tensors["model.visual.blocks.0.attn.qkv.weight"] = torch.ones(4, 4)
    tensors["mtp.layers.0.mlp.experts.gate_up_proj"] = torch.ones(2, 4, 4)
    found = assert_loads_as_planned(save_tensors(tmp_path / "model", tensors, folder), dequantized)
    assert found["lm_head"] == found[MODULE] == Codec.NVFP4
    assert found["model.layers.0.self_attn.o_proj"] == Codec.FP8
    assert found["model.layers.0.self_attn.k_proj"] == Codec.DENSE


def test_static_fp8_loads_under_the_names_that_ministral_3_has(plain, tmp_path):
    def pack(weight):
        packed, values = modelopt_fp8(weight)
        tensors = {
            "weight": packed["weight"],
            "weight_scale_inv": packed["weight_scale"].bfloat16(),
            "activation_scale": torch.tensor(0.25, dtype=torch.bfloat16),
        }
        return tensors, values

    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    folders = quantize_by_module(plain, tmp_path, config, lambda module: "_proj" in module and pack)
    assert assert_loads_as_planned(*folders)[MODULE] == Codec.FP8
    weights = open_weights(describe_model(folders[0]))
    assert weights.input_scale(ops.Weight(f"{MODULE}.weight", (96, 64))) == 0.25


def _nvfp4_without(*excluded):
    return {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": excluded}


_ATTENTION = r".*\.self_attn\."
_FP8 = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("variant", "config", "quantized"),
    [
        ("llama", _nvfp4_without("lm_head", "model.layers.*.mlp"), _ATTENTION),
        ("llama", _nvfp4_without("model.layers.*"), "lm_head"),
        ("llama", _nvfp4_without(), r".*_proj"),
        (
            "llama",
            _nvfp4_without(
                "language_model.lm_head",
                "language_model.model.layers.0*",
                "model.language_model.layers.1.self_attn*",
                "language_model.layers.2.*",
            ),
            r".*\.1\.mlp\.",
        ),
        ("gpt-oss", {"quant_method": "mxfp4"}, r".*\.experts\."),
        ("minimax-m2", _FP8 | {"modules_to_not_convert": ["gate", "lm_head"]}, r".*_proj"),
        ("mixtral", compressed(INT4_BY_32, r"re:.*block_sparse_moe.*\.w[13]$"), r".*(attn|down)"),
        ("gemma4-moe", _FP8, r".*_proj"),
        ("deepseek-v3.2", _FP8 | {"scale_fmt": "ue8m0"}, r"(?!.*weights_proj).*(_proj|wq_b|wk)"),
    ],
)
def test_the_config_alone_says_which_matrices_are_quantized(tiny, variant, config, quantized):
    model = describe_model(tiny(variant), {"quantization_config": config})
    found = codecs(model, dummy=True)
    expected = {module for module in found if re.match(quantized, module)}
    assert expected
    assert {module for module, codec in found.items() if codec != Codec.DENSE} == expected


@pytest.mark.parametrize("variant", ["gemma4-small", "gemma4-moe", "glm5", "qwen3.5-moe"])
def test_only_matrices_are_taken_for_quantized(tiny, variant):
    model = describe_model(tiny(variant), {"quantization_config": _FP8})
    for weight in model.graph.tensors:
        assert len(weight.shape) == 2 or not model.scheme.rule_for(weight.name), weight.name


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"},
        {"quant_algo": "NVFP4", "producer": PRODUCER},
        {"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4", "group_size": 16}},
    ],
)
def test_each_form_of_modelopts_section_in_config_json_is_read(plain, config):
    model = describe_model(plain, {"quantization_config": config})
    assert codecs(model, dummy=True)[MODULE] == Codec.NVFP4


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_dummy_fp4_weights_have_scales_that_fit_a_byte_and_keep_activations_near_one(plain, name):
    model = describe_model(plain, {"quantization_config": FORMATS[name][0]})
    weights = open_weights(model, dummy=True)
    matrix = ops.Weight(f"{MODULE}.weight", (96, 64))
    (chunk,) = weights.row_chunks(matrix)
    dtype = torch.float8_e4m3fn if name == "nvfp4" else torch.float8_e8m0fnu
    assert np.array_equal(torch.tensor(chunk.scales).to(dtype).float(), chunk.scales)
    assert 0.6 < np.linalg.norm(chunk.values(), axis=1).mean() < 1.5


def test_dummy_factors_lie_around_one_and_other_vectors_around_zero(tiny):
    factors = r"norm\.weight|norm_\d\.weight|layer_scalar|router\.scale|per_expert_scale"
    for variant in ("gemma4-moe", "gpt-oss", "deepseek-v3.2"):
        model = describe_model(tiny(variant))
        weights = open_weights(model, dummy=True)
        for vector in (weight for weight in model.graph.tensors if len(weight.shape) == 1):
            expected = 1 if re.search(factors, vector.name) else 0
            assert weights.floats(vector).mean() == pytest.approx(expected, abs=0.4), vector.name


@pytest.mark.parametrize("module", ["{}_proj", "qkv_proj"])
def test_kv_scales_are_found_under_modelopts_names(checkpoints, tmp_path, module):
    folder = checkpoints["modelopt"]
    scales = {
        f"model.layers.1.self_attn.{module.format(part)}.{part}_scale": torch.tensor(scale)
        for part, scale in (("k", 0.25), ("v", 0.5))
    }
    scaled = save_tensors(tmp_path / "model", load_tensors(folder) | scales, folder)
    found = open_weights(describe_model(scaled)).all_kv_scales()
    assert found.tolist() == [[1, 1], [1, 1], [0.25, 0.5], [0.25, 0.5]]


def test_only_layers_that_write_a_cache_have_kv_scales(tiny):
    for variant, heads in (("gemma4-small", 3 * 2), ("deepseek-v3.2", 3)):
        assert open_weights(describe_model(tiny(variant))).all_kv_scales().shape == (heads, 2)


def test_the_flag_may_name_the_checkpoints_method_as_vllm_does(checkpoints):
    model = describe_model(checkpoints["modelopt"])
    for name in ("modelopt", "modelopt_fp4", "modelopt_mixed"):
        assert codecs(model, quantization=name)[MODULE] == Codec.NVFP4
    with pytest.raises(StartError, match="already quantized with modelopt"):
        open_weights(model, "mxfp4")


def _with_code(code):
    def change(scales):
        changed = scales.clone()
        changed.view(torch.uint8)[-1, -1] = code
        return changed

    return change


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("nvfp4", "weight_global_scale", None, "weight_global_scale is missing"),
        ("modelopt", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("modelopt", "weight_scale_2", lambda scale: scale.repeat(2), r"has shape \[2\]"),
        ("modelopt", "weight_scale_2", lambda scale: scale * torch.nan, "is nan, not a positive"),
        ("nvfp4", "weight_global_scale", torch.zeros_like, "is 0.0, not a positive"),
        ("nvfp4", "weight_global_scale", lambda scale: scale * torch.inf, "is inf, not a positive"),
        ("nvfp4", "weight_scale", _with_code(0x7F), "weight_scale in .* NaN"),
        ("modelopt", "weight_scale", _with_code(0xB8), "weight_scale in .* negative"),
        ("mxfp4", "weight_scale", _with_code(0xFF), "weight_scale in .* NaN"),
        ("modelopt", "weight_scale", lambda scales: scales[:, ::2], "group size of 16, and the"),
        ("mxfp4", "weight_scale", lambda scales: scales.float(), "stored as F32, not as U8"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(64), "calibrated without AWQ"),
    ],
)
@pytest.mark.parametrize("read", ["floats", "packed"])
def test_a_damaged_fp4_matrix_is_named(checkpoints, tmp_path, name, suffix, change, message, read):
    tensors = load_tensors(checkpoints[name])
    stored = tensors.pop(f"{MODULE}.{suffix}", None)
    if change:
        tensors[f"{MODULE}.{suffix}"] = change(stored)
    model = describe_model(save_tensors(tmp_path / "model", tensors, checkpoints[name]))
    with pytest.raises(StartError, match=message) as raised:
        getattr(open_weights(model), read)(ops.Weight(f"{MODULE}.weight", (96, 64)))
    assert MODULE in str(raised.value)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("nvfp4", compressed(MXFP4), "stored as F8_E4M3, not as U8"),
        ("mxfp4", compressed(NVFP4), "weight_global_scale is missing"),
        ("nvfp4", compressed(INT4_BY_32), "stored as U8, not as I32"),
        ("nvfp4", _nvfp4_without(), r"compressed-tensors \(weight_packed\), but .* says modelopt"),
        ("modelopt", compressed(NVFP4), r"modelopt \(weight_scale_2\)"),
        ("modelopt", ..., "is absent. Use the config.json and hf_quant_config.json"),
        ("nvfp4", compressed(NVFP4 | {"group_size": 64}), "group_size of 64"),
        ("nvfp4", compressed(NVFP4 | {"symmetric": False}), "zero points"),
        ("modelopt", _nvfp4_without() | {"group_size": 32}, "NVFP4 has groups of 16"),
        ("modelopt", _nvfp4_without() | {"pre_quant_scale": True}, "pre_quant_scale"),
        ("modelopt", _nvfp4_without() | {"quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        ("modelopt", _nvfp4_without() | {"quant_algo": "MIXED_PRECISION"}, "quantized_layers is"),
        ("modelopt", {"quant_method": "modelopt", "quantization": {}}, "stored as U8"),
    ],
)
def test_a_config_that_is_wrong_for_fp4_tensors_is_refused(
    checkpoints, tmp_path, name, config, message
):
    ignore = shutil.ignore_patterns("hf_quant_config.json")
    folder = shutil.copytree(checkpoints[name], tmp_path / "model", ignore=ignore)
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(StartError, match=message):
        open_weights(describe_model(folder))
