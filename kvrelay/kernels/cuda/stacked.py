"""How matrices are laid out on the device for the matmul kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.graph.weights import NF4_LEVELS, Codec, Encoding, WeightSource
from kvrelay.kernels.cuda import sizes
from kvrelay.kernels.cuda.device import Device

# Matrices of one encoding and input order, stored one below the other as if they were one matrix.
FusedMatrices = tuple[ops.Weight, ...]


@dataclass(frozen=True)
class StackedWeights:
    """Matrices of one shape and encoding: some of a layer's experts, or just one matrix."""

    encoding: Encoding
    inputs: int
    codes: Tensor  # [matrix, output, input or byte]; the values themselves, if they are dense
    scales: Tensor | None  # [matrix, group, output]
    zeros: Tensor | None  # [matrix, group, output]
    orders: Tensor | None  # [matrix, input]: the input that each column multiplies
    levels: Tensor | None  # [code]: NF4's values
    offloaded: bool  # whether the codes, scales and zeros are in host memory

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]

    def copied_to(self, device: Device) -> "StackedWeights":
        """Returns a temporary copy of offloaded weights on the device."""

        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(device.torch_device, non_blocking=True, copy=True)

        return replace(
            self,
            codes=copy(self.codes),
            scales=None if self.scales is None else copy(self.scales),
            zeros=None if self.zeros is None else copy(self.zeros),
            offloaded=False,
        )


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
    zeros = None
    if codec is Codec.DENSE:
        dtype = getattr(torch, first_weight.dtype(device.dtype_name))
        codes = allocate(len(stack), outputs, inputs, dtype=dtype)
    else:
        row_bytes = sizes.code_bytes(codec, inputs)
        codes = allocate(len(stack), outputs, row_bytes, dtype=torch.uint8)
        scales_shape = (len(stack), encoding.groups(inputs), outputs)
        scale_dtype = getattr(torch, sizes.scale_dtype(codec, device.dtype_name))
        scales = allocate(*scales_shape, dtype=scale_dtype)
        if sizes.has_zeros(codec):
            zeros = allocate(*scales_shape, dtype=torch.uint8)
    return StackedWeights(
        encoding=encoding,
        inputs=inputs,
        codes=codes,
        scales=scales,
        zeros=zeros,
        orders=_input_orders(device, source, stack),
        levels=device.constant(NF4_LEVELS) if codec is Codec.NF4 else None,
        offloaded=offloaded,
    )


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
) -> None:
    """Packs and stores some rows of some matrices. The arguments are on the device.

    `codes` is [matrix, row, input], a byte each. `scales` and `zeros` are [matrix, row, group].
    """
    assert stacked.scales is not None
    if stacked.encoding.codec.bits == 4:
        codes = functional.pad(codes, (0, -stacked.inputs % sizes.NIBBLE_RUN))
        # These are [matrix, row, run, half, input].
        runs = codes.view(*codes.shape[:2], -1, 2, sizes.NIBBLE_RUN // 2)
        codes = (runs[:, :, :, 0] | (runs[:, :, :, 1] << 4)).flatten(2)
    stacked.codes[matrices, rows].copy_(codes)
    stacked.scales[matrices, :, rows].copy_(scales.transpose(1, 2))
    if stacked.zeros is not None:
        stacked.zeros[matrices, :, rows].copy_(zeros.transpose(1, 2))
