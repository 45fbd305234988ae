"""How matrices are laid out on the device for the matmul kernels.

The tensor cores read dense and W8A8 matrices as they are, so those are stored row by row.

All other codes are dequantized in registers. They are packed in 32-bit words, a block of 128 inputs
at a time, so that each thread loads the very codes that it must hand to the tensor cores. Four
threads share a row: they take turns, each with a span of 2 or 4 inputs. A thread's codes fill its
words in order, and a run is 4 words of each thread, which are stored thread by thread.

8-bit codes fill a word from its lowest byte. 4-bit codes fill it in pairs, so that one shift and
one mask make two 16-bit numbers: code i starts at bit 4 * (i // 2) + 16 * (i % 2).

An asynchronous copy moves at least 4 bytes. So INT4's scales and zero points are in group words: a
16-bit scale, its zero point, and an unused byte. Groups of 32 are too many to waste that byte, so
the four groups of a block share three words: two of scales and one of zero points.

FP4's words are then shuffled, and its scales recoded, as `fp4` describes. Four scales share a word.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.graph.weights import (
    FP4_CODECS,
    NF4_LEVELS,
    Codec,
    Encoding,
    InputScaling,
    WeightSource,
)
from kvrelay.kernels.cuda import fp4, fp4_sizes, sizes
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.matmul_tiles import ARCHS_WITH_WIDE_MMA
from kvrelay.kernels.cuda.tiles import cdiv

_MIN_FP8_BLOCK = 32  # The tensor cores take FP8 inputs this many at a time.

# Matrices of one encoding and input order, stored one below the other as if they were one matrix.
FusedMatrices = tuple[ops.Weight, ...]


@dataclass(frozen=True)
class StackedWeights:
    """Matrices of one shape and encoding: some of a layer's experts, or just one matrix."""

    encoding: Encoding
    model_dtype: torch.dtype
    outputs: int
    inputs: int
    codes: Tensor  # [matrix, output, input], or [matrix, block, output, word] if they are packed
    scales: Tensor | None  # [matrix, group, output], or [matrix, group word, output]
    output_scales: Tensor | None  # [matrix, output]: FP4's factors on the sums
    zeros: Tensor | None  # [matrix, group, output]
    input_scales: Tensor | None  # [matrix]: the static scales of W8A8
    orders: Tensor | None  # [matrix, input]: the input that each column multiplies
    levels: Tensor | None  # [code]: NF4's values
    span: int  # how many neighbouring inputs a thread has, if the codes are packed
    offloaded: bool  # whether the codes, scales and zeros are in host memory

    def copied_to(self, device: Device) -> "StackedWeights":
        """Returns a temporary copy of offloaded weights on the device."""

        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(device.torch_device, non_blocking=True, copy=True)

        return replace(
            self,
            codes=copy(self.codes),
            scales=None if self.scales is None else copy(self.scales),
            output_scales=None if self.output_scales is None else copy(self.output_scales),
            zeros=None if self.zeros is None else copy(self.zeros),
            offloaded=False,
        )


def fp8_input_block(device: Device, encoding: Encoding, inputs: int) -> int | None:
    """Returns how many inputs an FP8 matmul sums at a time, or None for a matmul in 16 bits."""
    if not device.has_fp8 or encoding.input_scaling is InputScaling.NONE:
        return None
    if encoding.group >= inputs:
        return sizes.CODE_BLOCK
    block = math.gcd(encoding.group, sizes.CODE_BLOCK)
    return block if block >= _MIN_FP8_BLOCK else None


def allocate_stack(
    device: Device,
    source: WeightSource,
    stack: Sequence[FusedMatrices],
    encoding: Encoding,
    *,
    offloaded: bool,
) -> StackedWeights:
    """Returns room for these matrices, which `write_dense` or `write_quantized` then fills."""
    codec = encoding.codec
    first_weight = stack[0][0]
    inputs = first_weight.shape[1]
    outputs = sum(weight.shape[0] for weight in stack[0])
    allocate = device.mapped if offloaded else device.empty

    scales = None
    output_scales = None
    zeros = None
    input_scales = None
    if codec is Codec.DENSE:
        dtype = getattr(torch, first_weight.dtype(device.dtype_name))
        codes = allocate(len(stack), outputs, inputs, dtype=dtype)
    else:
        blocks = cdiv(inputs, sizes.CODE_BLOCK)
        if fp8_input_block(device, encoding, inputs):
            padded_inputs = blocks * sizes.CODE_BLOCK
            codes = allocate(len(stack), outputs, padded_inputs, dtype=torch.float8_e4m3fn)
            if encoding.input_scaling is InputScaling.STATIC:
                input_scales = _static_input_scales(device, source, stack)
        else:
            block_words = sizes.CODE_BLOCK * codec.bits // 32
            codes = allocate(len(stack), blocks, outputs, block_words, dtype=torch.int32)
        if codec in FP4_CODECS:
            groups = blocks * sizes.CODE_BLOCK // fp4_sizes.stored_group(encoding, inputs)
            words = groups // fp4_sizes.SCALES_PER_WORD
            scales = allocate(len(stack), words, outputs, dtype=torch.int32)
            output_scales = allocate(len(stack), outputs, dtype=torch.float32)
        elif group_words := sizes.group_words(encoding, inputs, device.dtype_name):
            scales = allocate(len(stack), group_words, outputs, dtype=torch.int32)
        else:
            scales_shape = (len(stack), encoding.groups(inputs), outputs)
            scale_dtype = getattr(torch, sizes.scale_dtype(codec, device.dtype_name))
            scales = allocate(*scales_shape, dtype=scale_dtype)
            if sizes.has_zeros(codec):
                zeros = allocate(*scales_shape, dtype=torch.uint8)
    return StackedWeights(
        encoding=encoding,
        model_dtype=device.dtype,
        outputs=outputs,
        inputs=inputs,
        codes=codes,
        scales=scales,
        output_scales=output_scales,
        zeros=zeros,
        input_scales=input_scales,
        orders=_input_orders(device, source, stack),
        levels=device.constant(NF4_LEVELS) if codec is Codec.NF4 else None,
        span=_span(device, codec),
        offloaded=offloaded,
    )


def _span(device: Device, codec: Codec) -> int:
    """Returns the span that Triton's layout has. Any other is as right, but may be slower.

    With mma.sync, Triton 3.9 takes 2 for INT4 in groups of 64 or more, and 3.6 takes 4. Under 3.9,
    4 costs a decode step 14% more instructions, and saves a prompt about 20%.
    """
    uses_mma_sync = device.arch not in ARCHS_WITH_WIDE_MMA
    return 4 if uses_mma_sync and codec is not Codec.FP8 else 2


def _static_input_scales(
    device: Device, source: WeightSource, stack: Sequence[FusedMatrices]
) -> Tensor:
    """Fused matrices read the same inputs. They take their largest scale, which clips least."""
    scales = [max(map(source.input_scale, fused)) for fused in stack]
    return device.constant(np.array(scales, np.float32))


def _input_orders(
    device: Device, source: WeightSource, stack: Sequence[FusedMatrices]
) -> Tensor | None:
    """Loads each matrix's input order. Either all matrices of a stack have one, or none has."""
    orders = [source.order(fused[0]) for fused in stack]
    given = [order for order in orders if order is not None]
    return device.constant(np.stack(given), torch.int32) if given else None


def write_dense(stacked: StackedWeights, matrices: slice, rows: slice, values: Tensor) -> None:
    """Stores some rows of some matrices. `values` is [matrix, row, input], on the device."""
    stacked.codes[matrices, rows].copy_(values)


def write_quantized(
    stacked: StackedWeights,
    matrices: slice,
    rows: slice,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor,
    tensor_scales: Tensor,
) -> None:
    """Packs and stores some rows of some matrices. The arguments are on the device.

    `codes` is [matrix, row, input], a byte each. `scales` and `zeros` are [matrix, row, group].
    `tensor_scales` is [matrix], and all ones unless the codec is NVFP4.
    """
    assert stacked.scales is not None
    if padding := -stacked.inputs % sizes.CODE_BLOCK:
        codes = functional.pad(codes, (0, padding))
    stored_bytes = stacked.codes.view(torch.uint8)
    if stacked.codes.dtype is not torch.int32:
        stored_bytes[matrices, rows].copy_(codes)
    elif stacked.output_scales is None:
        packed = _in_word_order(codes, stacked.encoding.codec.bits, stacked.span)
        stored_bytes[matrices, :, rows].view(packed.shape).copy_(packed)
    else:
        words = _in_word_order(codes, 4, stacked.span).flatten(3).contiguous().view(torch.int32)
        stacked.codes[matrices, :, rows].copy_(fp4.shuffle_codes(words, stacked.model_dtype))

    stored_scales = stacked.scales[matrices, :, rows]
    if stacked.output_scales is not None:
        scale_bytes, output_scales = fp4.recode_scales(
            _by_fp4_group(stacked, scales), tensor_scales
        )
        stored_scales.copy_(scale_bytes.view(torch.int32).transpose(1, 2))
        stacked.output_scales[matrices, rows].copy_(output_scales)
    elif stored_scales.dtype is torch.int32:
        _write_group_words(stacked, stored_scales, scales, zeros)
    else:
        stored_scales.copy_(scales.transpose(1, 2))
    if stacked.zeros is not None:
        stacked.zeros[matrices, :, rows].copy_(zeros.transpose(1, 2))


def _by_fp4_group(stacked: StackedWeights, scales: Tensor) -> Tensor:
    """Returns a scale for each stored group. The groups of a row's padding repeat its last one."""
    group = fp4_sizes.stored_group(stacked.encoding, stacked.inputs)
    padded_inputs = cdiv(stacked.inputs, sizes.CODE_BLOCK) * sizes.CODE_BLOCK
    first_inputs = torch.arange(0, padded_inputs, group, device=scales.device)
    given_groups = first_inputs.clamp(max=stacked.inputs - 1) // stacked.encoding.group
    return scales.index_select(2, given_groups)


def _write_group_words(
    stacked: StackedWeights, words: Tensor, scales: Tensor, zeros: Tensor
) -> None:
    """Fills [matrix, group word, row] from scales and zero points of [matrix, row, group]."""
    as_halves = words.unsqueeze(3).view(stacked.model_dtype)
    as_bytes = words.unsqueeze(3).view(torch.uint8)
    groups_share_words = stacked.encoding.group == sizes.WORD_INPUTS < stacked.inputs
    if not groups_share_words:
        as_halves[..., 0].copy_(scales.transpose(1, 2))
        as_bytes[..., 2].copy_(zeros.transpose(1, 2))
        return
    if padding := -scales.shape[2] % 4:
        scales = functional.pad(scales, (0, padding))
        zeros = functional.pad(zeros, (0, padding))
    scale_pairs = torch.unflatten(scales, 2, (-1, 2, 2)).permute(0, 2, 3, 1, 4)
    torch.unflatten(as_halves, 1, (-1, 3))[:, :, :2].copy_(scale_pairs)
    as_bytes[:, 2::3].copy_(torch.unflatten(zeros, 2, (-1, 4)).transpose(1, 2))


def _in_word_order(codes: Tensor, bits: int, span: int) -> Tensor:
    """Returns the bytes of [matrix, block, row, word], with the words spread over several axes."""
    # These are [matrix, row, block, run, word, span, thread, input of the span].
    by_thread = torch.unflatten(codes, 2, (-1, bits // 4, 4, 32 // bits // span, 4, span))
    by_word = by_thread.permute(0, 2, 1, 3, 6, 4, 5, 7)
    if bits == 8:
        return by_word
    # A byte has an even pair's code and the next pair's. They are one span of 4, or two of 2.
    pair_axis = 6 if span == 2 else 7
    even_pairs, odd_pairs = torch.unflatten(by_word, pair_axis, (2, 2)).unbind(7)
    return torch.add(even_pairs, odd_pairs, alpha=16).transpose(6, 7)
