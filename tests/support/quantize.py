"""Quantized copies of tiny models, packed by each format's own library where it can be installed.

A packer takes a matrix, and returns its tensors and the values that the library reads from them.
"""

import json
import shutil
import sys
from functools import partial

import numpy as np
import pytest
import torch
from compressed_tensors import compressors
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from support.shapes import FP8_BY_ROW, INT4_BY_32, compressed
from support.tiny import edit_json

with pytest.MonkeyPatch.context() as _patch:
    _patch.setitem(sys.modules, "kernels", None)  # Or it would ask the hub for a kernel.
    import bitsandbytes

# These sizes are whole quantization groups, which the packers insist on. They are still not a whole
# number of the CPU kernels' panels, so that the ragged edges are tested.
GROUPED_SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32}
GROUP = 32
_FP4 = {"num_bits": 4, "type": "float", "symmetric": True}
NVFP4 = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
MXFP4 = _FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}


def _compressed(weight, fields, compressor):
    args = QuantizationArgs(**fields)
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
    if args.strategy == "tensor":
        rows = len(weight)
    blocks = [band.split(columns, 1) for band in weight.split(rows)]
    low = torch.tensor([[block.min() for block in band] for band in blocks])
    high = torch.tensor([[block.max() for block in band] for band in blocks])
    scale, zero = calculate_qparams(low, high, args)
    scale = scale.bfloat16().float()
    if args.strategy == "tensor":
        scale = scale[0]
        zero = zero[0]
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    packed = compressor.compress(state, scheme)
    values = compressor.decompress(packed, scheme)["weight"].float()
    return packed | {"weight_scale": scale.bfloat16()}, values


def _by_compressed_tensors(fields, compressor=compressors.PackedQuantizationCompressor):
    config = compressed(fields, "lm_head")
    if compressor is compressors.IntQuantizationCompressor:
        config["format"] = "int-quantized"
    return config, partial(_compressed, fields=fields, compressor=compressor)


def _block_fp8(weight):
    fields = FP8_BY_ROW | {"strategy": "block", "block_structure": [48, 64]}
    packed, values = _compressed(weight, fields, compressors.FloatQuantizationCompressor)
    return {"weight": packed["weight"], "weight_scale_inv": packed["weight_scale"]}, values


def block_fp8_with_e8m0_scales(weight):
    """Is what `scale_fmt: ue8m0` stands for. It has blocks of GROUP by GROUP."""
    blocks = weight.view(-1, GROUP, weight.shape[1] // GROUP, GROUP)
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {
        "weight": codes.view(weight.shape),
        "weight_scale_inv": scales[:, 0, :, 0].to(torch.float8_e8m0fnu),
    }
    return tensors, (codes.float() * scales).view(weight.shape)


def _compressed_fp4(weight, fields, compressor):
    args = QuantizationArgs(**fields)
    groups = weight.unflatten(1, (-1, args.group_size))
    state = {"weight": weight}
    global_scale = None
    if args.strategy == "tensor_group":
        global_scale = state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), args, global_scale)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    packed = compressor.compress(state | {"weight_scale": scale}, scheme)
    # These are the steps of `decompress`, which would round the values to bfloat16.
    levels = unpack_fp4_from_uint8(packed["weight_packed"], *weight.shape, dtype=torch.float32)
    scale = compressor.decompress(packed, scheme)["weight_scale"].float()
    return packed, dequantize(levels, scale, args=args, global_scale=global_scale)


def nvfp4(weight):
    return _compressed_fp4(weight, NVFP4, compressors.NVFP4PackedCompressor)


def mxfp4(weight):
    return _compressed_fp4(weight, MXFP4, compressors.MXFP4PackedCompressor)


# ModelOpt is slow to import and brings SciPy, so its names and shapes are written out here.
def modelopt_nvfp4(weight):
    packed, values = nvfp4(weight)
    tensors = {
        "weight": packed["weight_packed"],
        "weight_scale": packed["weight_scale"],
        "weight_scale_2": 1 / packed["weight_global_scale"].reshape(()),
        "input_scale": torch.tensor(0.002),
    }
    return tensors, values


def modelopt_mxfp4(weight):
    packed, values = mxfp4(weight)
    return {"weight": packed["weight_packed"], "weight_scale": packed["weight_scale"]}, values


def modelopt_fp8(weight, strategy="tensor"):
    fields = FP8_BY_ROW | {"strategy": strategy}
    if strategy == "block":
        fields["block_structure"] = [GROUP, GROUP]
    packed, values = _compressed(weight, fields, compressors.FloatQuantizationCompressor)
    scale = packed["weight_scale"].float()
    scale = scale[:, None, :, None] if strategy == "block" else scale.squeeze()
    tensors = {"weight": packed["weight"], "weight_scale": scale}
    if strategy == "tensor":
        tensors["input_scale"] = torch.tensor(0.02)
    return tensors, values


def _bnb_8bit(weight):
    codes, largest, _ = bitsandbytes.functional.int8_vectorwise_quant(weight.half())
    tensors = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return tensors, bitsandbytes.functional.int8_vectorwise_dequant(codes, largest).float()


def _bnb_nf4(weight, nested):
    codes, state = bitsandbytes.functional.quantize_4bit(
        weight, blocksize=64, compress_statistics=nested, quant_type="nf4"
    )
    tensors = {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    # Its CPU kernel wants whole blocks in a row, and the format does not.
    state.shape = torch.Size([weight.numel() // 64, 64])
    values = bitsandbytes.functional.dequantize_4bit(codes, state).float().view(weight.shape)
    return {"weight": codes, **tensors}, values


def round_to_groups(weight, groups, bits=4):
    """Returns codes, each group's float16 scale and zero point, and the values they stand for."""
    by_group = weight[:, groups.argsort(stable=True)].view(len(weight), -1, GROUP)
    low = by_group.amin(-1)
    high = by_group.amax(-1)
    max_code = 2**bits - 1
    scales = ((high - low) / max_code).half()
    zeros = (-low / scales).round().clamp(1, max_code).int()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, max_code).int()
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def _pack_words(codes, order):
    """Packs neighbouring columns into 32-bit words, the first of `order` in the lowest bits."""
    parts = codes.numpy().astype(np.uint32).reshape(len(codes), -1, len(order))[..., list(order)]
    shifts = np.arange(0, 32, 32 // len(order), dtype=np.uint32)
    return torch.from_numpy((parts << shifts).sum(-1, dtype=np.uint32).view(np.int32))


# AutoAWQ and AutoGPTQ are no longer maintained, so their layouts are written out here.
def _awq(weight):
    codes, scales, zeros, values = round_to_groups(weight, torch.arange(weight.shape[1]) // GROUP)
    qweight, qzeros = (_pack_words(part.T, [0, 2, 4, 6, 1, 3, 5, 7]) for part in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def _gptq(weight, reordered=False, bits=4, zero_offset=1):
    inputs = weight.shape[1]
    order = range(32 // bits)
    groups = (torch.randperm(inputs) if reordered else torch.arange(inputs)) // GROUP
    codes, scales, zeros, values = round_to_groups(weight, groups, bits)
    tensors = {
        "qweight": _pack_words(codes, order).T,
        "qzeros": _pack_words(zeros.T - zero_offset, order),
    }
    return tensors | {"scales": scales.T, "g_idx": groups.int()}, values


_INT8 = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
_NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
# Each format has its quantization_config and its packer.
FORMATS = {
    "w4a16": _by_compressed_tensors(INT4_BY_32),
    "w4a16-asymmetric": _by_compressed_tensors(INT4_BY_32 | {"symmetric": False}),
    "w8a16": _by_compressed_tensors(_INT8),
    "w8a16-asymmetric-groups": _by_compressed_tensors(
        INT4_BY_32 | {"num_bits": 8, "symmetric": False}
    ),
    "w8a8": _by_compressed_tensors(_INT8, compressors.IntQuantizationCompressor),
    "fp8-channel": _by_compressed_tensors(FP8_BY_ROW, compressors.FloatQuantizationCompressor),
    "fp8-tensor": _by_compressed_tensors(
        FP8_BY_ROW | {"strategy": "tensor"}, compressors.FloatQuantizationCompressor
    ),
    "fp8-block": ({"quant_method": "fp8", "weight_block_size": [48, 64]}, _block_fp8),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}, _awq),
    "gptq": (_GPTQ, _gptq),
    "gptq-v2-8bit": (
        _GPTQ | {"checkpoint_format": "gptq_v2", "dynamic": {r"+:.*layers\..*": {"bits": 8}}},
        partial(_gptq, bits=8, zero_offset=0),
    ),
    "gptq-reordered": (_GPTQ | {"desc_act": True}, partial(_gptq, reordered=True)),
    "bnb-8bit": ({"quant_method": "bitsandbytes", "load_in_8bit": True}, _bnb_8bit),
    "bnb-nf4": (_NF4, partial(_bnb_nf4, nested=False)),
    "bnb-nf4-nested": (_NF4, partial(_bnb_nf4, nested=True)),
    "nvfp4": (compressed(NVFP4, "lm_head") | {"format": "nvfp4-pack-quantized"}, nvfp4),
    "mxfp4": (compressed(MXFP4, "lm_head") | {"format": "mxfp4-pack-quantized"}, mxfp4),
}


def load_tensors(folder):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    return tensors


def save_tensors(folder, tensors, like):
    """Copies the model in the folder `like`, with these tensors in place of its own."""
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    copies = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def quantize(plain, folder, name, keep=lambda module: False):
    """Returns a quantized copy of a model, and a plain one with the values that it stands for.

    Matrices without whole groups stay plain, as do those that `keep` picks. The config does not
    say so, like many published ones.
    """
    config, pack = FORMATS[name]

    def packer_for(module):
        return pack if "_proj" in module and not keep(module) else None

    return quantize_by_module(plain, folder, config, packer_for)


def quantize_by_module(plain, folder, config, packer_for):
    """Is like `quantize`, with a function from a module's name to its packer, or to None."""
    torch.manual_seed(0)
    tensors = {}
    values = load_tensors(plain)
    for key, weight in values.items():
        module = key.removesuffix(".weight")
        can_pack = weight.dim() == 2 and weight.shape[1] % GROUP == 0 and len(weight) % 8 == 0
        if can_pack and key.endswith(".weight") and (pack := packer_for(module)):
            packed, values[key] = pack(weight.float())
            tensors |= {f"{module}.{part}": tensor for part, tensor in packed.items()}
        else:
            tensors[key] = weight
    return save_both(plain, folder, config, tensors, values)


def save_both(plain, folder, config, tensors, values):
    """Saves a model's quantized tensors, and beside them the values that they stand for."""
    quantized = save_tensors(folder / "quantized", tensors, plain)
    edit_json(quantized / "config.json", quantization_config=json.loads(json.dumps(config)))
    return quantized, save_tensors(folder / "dequantized", values, plain)
