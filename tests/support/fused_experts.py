"""Tiny models whose experts are quantized in tensors that hold a whole layer's, as published.

A packer takes a layer's matrices as [expert, output, input]. It returns their tensors by what
follows the projection's name, and the values that those stand for.
"""

import re
from functools import partial

import torch

from support.quantize import (
    FORMATS,
    GROUP,
    GROUPED_SIZES,
    block_fp8_with_e8m0_scales,
    load_tensors,
    modelopt_fp8,
    modelopt_nvfp4,
    mxfp4,
    save_both,
)
from support.tiny import save_model

_FUSED_MATRICES = re.compile(r".*\.experts\.(gate_up|down)_proj")
_INPUTS_FIRST = ("gpt-oss", "llama4-scout")  # the variants that transformers saves transposed
_TWO_LAYERS = GROUPED_SIZES | {"num_hidden_layers": 2}
# gpt-oss's down_proj is square, as the published one is. So is Gemma's gate_up_proj here.
_SIZES = {
    "gpt-oss": _TWO_LAYERS | {"intermediate_size": 96},
    "llama4-scout": _TWO_LAYERS | {"intermediate_size": 64},
    "gemma4-moe": GROUPED_SIZES | {"hidden_size": 128, "moe_intermediate_size": 64},
}


def _gpt_oss(matrices):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, _ = mxfp4(matrices.flatten(0, 1))
    blocks = packed["weight_packed"].view(*matrices.shape[:2], -1, 16)
    scales = packed["weight_scale"].view(*matrices.shape[:2], -1)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    return {"_blocks": blocks, "_scales": scales}, values


def _modelopt(matrices, pack):
    """All the experts share the scales of one number. The rest is [expert, input, output]."""
    packed, values = pack(matrices.flatten(0, 1))
    tensors = {}
    for suffix, tensor in packed.items():
        by_expert = tensor.unflatten(0, matrices.shape[:2]).mT if tensor.dim() else tensor
        tensors["" if suffix == "weight" else f"_{suffix}"] = by_expert
    return tensors, values.view(matrices.shape)


def _stacked(matrices, pack, suffixes, transposed=False):
    packed, values = zip(*map(pack, matrices), strict=True)
    tensors = {}
    for suffix in packed[0]:
        stack = torch.stack([expert[suffix] for expert in packed])
        tensors[suffixes.get(suffix, f".{suffix}")] = stack.mT if transposed else stack
    return tensors, torch.stack(values)


def _plain(matrices, transposed):
    return {"": matrices.mT if transposed else matrices}, matrices


def _by_modelopt(algorithm, pack):
    config = {"quant_method": "modelopt", "quant_algo": algorithm}
    return "llama4-scout", config, partial(_modelopt, pack=pack)


def _by_expert(name, suffixes=None, transposed=False):
    config, pack = FORMATS[name]
    stack = partial(_stacked, pack=pack, suffixes=suffixes or {}, transposed=transposed)
    return "gemma4-moe", config, stack


_FP8_SUFFIXES = {"weight": "", "weight_scale_inv": "_scale_inv"}
# Each layout has its tiny variant, its quantization_config and its packer.
LAYOUTS = {
    "gpt-oss-plain": ("gpt-oss", None, partial(_plain, transposed=True)),
    "gpt-oss-mxfp4": ("gpt-oss", {"quant_method": "mxfp4"}, _gpt_oss),
    "modelopt-nvfp4": _by_modelopt("NVFP4", modelopt_nvfp4),
    "modelopt-fp8": _by_modelopt("FP8", modelopt_fp8),
    # One of these blocks has rows of both the gate and the up projection.
    "fp8-block": _by_expert("fp8-block", _FP8_SUFFIXES),
    "fp8-block-transposed": _by_expert("fp8-block", _FP8_SUFFIXES, transposed=True),
    "fp8-block-e8m0": (
        "gemma4-moe",
        {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP], "scale_fmt": "ue8m0"},
        partial(_stacked, pack=block_fp8_with_e8m0_scales, suffixes=_FP8_SUFFIXES),
    ),
    "int4": _by_expert("w4a16-asymmetric"),
    # Each of these is the other way round from what its family usually has.
    "plain-transposed": ("gemma4-moe", None, partial(_plain, transposed=True)),
    "plain-outputs-first": ("gpt-oss", None, partial(_plain, transposed=False)),
}


def save_fused(folder, layout):
    """Returns a model in this layout, and one with its values as transformers saves them."""
    variant, config, pack = LAYOUTS[layout]
    plain = save_model(folder / "plain", variant, **_SIZES[variant])
    tensors = {}
    values = load_tensors(plain)
    for name, stored in values.items():
        if not _FUSED_MATRICES.fullmatch(name):
            tensors[name] = stored
            continue
        inputs_first = variant in _INPUTS_FIRST
        packed, matrices = pack(stored.mT.contiguous() if inputs_first else stored)
        values[name] = matrices.mT if inputs_first else matrices
        tensors |= {name + suffix: tensor for suffix, tensor in packed.items()}
    return save_both(plain, folder, config, tensors, values)
