"""The delta net: a causal convolution, the delta rule, and a gated norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import padded
from kvrelay.kernels.cuda.batch import DeviceBatch
from kvrelay.kernels.cuda.delta_rule import delta_rule
from kvrelay.kernels.cuda.rowwise import ELEMENTS, elements, sigmoid
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2
from kvrelay.kernels.cuda.weights import WeightLoader

_CHUNK_LEVELS = 4
_VALUE_BLOCK = 32


@triton.jit
def _input_at(x, earlier, offset, back, position, mask, X_STRIDE, CHANNELS, CONV_KERNEL_SIZE):
    """The input `back` tokens before the one at x, which is `offset` tokens into its segment.
    `earlier` holds the TAPS - 1 inputs before the segment.
    """
    new = tl.load(x - back * X_STRIDE, mask & (back <= offset), 0.0).to(tl.float32)
    kept = earlier + (CONV_KERNEL_SIZE - 1 + offset - back) * CHANNELS
    return new + tl.load(kept, mask & (back > offset) & (back <= position), 0.0)


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    out,
    earlier,
    x,
    positions,
    table_starts,
    tables,
    offsets,
    conv_weight,
    rows,
    KEY_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_KERNEL_SIZE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, column, inside = elements(rows, KEY_HEADS * CHANNELS, BLOCK)
    head, channel = column // CHANNELS, column % CHANNELS
    position, offset = tl.load(positions + row, inside, 0), tl.load(offsets + row, inside, 0)
    source = tl.load(tables + tl.load(table_starts + row, inside, 0)).to(tl.int64)
    x += row * X_STRIDE + head * X_HEAD_STRIDE + channel
    earlier += source * PAGE_STRIDE + head * HEAD_STRIDE + channel
    total = tl.full([BLOCK], 0.0, tl.float32)
    for tap in tl.static_range(CONV_KERNEL_SIZE):
        back = CONV_KERNEL_SIZE - 1 - tap
        value = _input_at(
            x, earlier, offset, back, position, inside, X_STRIDE, CHANNELS, CONV_KERNEL_SIZE
        )
        total += value * tl.load(conv_weight + tap * (KEY_HEADS * CHANNELS) + column)
    tl.store(out + row * (KEY_HEADS * CHANNELS) + column, total * sigmoid(total), inside)


@triton.jit
def _keep_inputs(
    earlier,
    x,
    positions,
    table_starts,
    tables,
    segments,
    KEY_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_KERNEL_SIZE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Leaves each segment's last TAPS - 1 inputs in its state."""
    offset = tl.load(segments + 2 * tl.program_id(0) + 1) - 1
    row = (tl.load(segments + 2 * tl.program_id(0)) + offset).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    head, channel = column // CHANNELS, column % CHANNELS
    back = tl.arange(0, TAP_BLOCK)[:, None]
    inside = (back < CONV_KERNEL_SIZE - 1) & (head < KEY_HEADS)
    table, position = tables + tl.load(table_starts + row), tl.load(positions + row)
    x += row * X_STRIDE + head * X_HEAD_STRIDE + channel
    earlier += head * HEAD_STRIDE + channel
    source = earlier + tl.load(table).to(tl.int64) * PAGE_STRIDE
    target = earlier + tl.load(table + 1).to(tl.int64) * PAGE_STRIDE
    values = _input_at(
        x, source, offset, back, position, inside, X_STRIDE, CHANNELS, CONV_KERNEL_SIZE
    )
    tl.debug_barrier()  # the target is mostly the source, shifted
    tl.store(target + (CONV_KERNEL_SIZE - 2 - back) * CHANNELS, values, inside)


@triton.jit(do_not_specialize=["rows"])
def _gated_norm(
    out,
    y,
    gates,
    weight,
    rows,
    eps,
    KEY_HEADS: tl.constexpr,
    FAN: tl.constexpr,
    DIM: tl.constexpr,
    X_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    row, head, dim = (
        line // (KEY_HEADS * FAN),
        line % (KEY_HEADS * FAN),
        tl.arange(0, BLOCK)[None, :],
    )
    inside = (row < rows) & (dim < DIM)
    values = tl.load(y + line * DIM + dim, inside, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
    gates += row * X_STRIDE + head // FAN * X_HEAD_STRIDE + head % FAN * DIM
    gate = tl.load(gates + dim, inside, 0.0).to(tl.float32)
    values *= tl.load(weight + dim, dim < DIM, 0.0) * gate * sigmoid(gate)
    tl.store(out + line * DIM + dim, values.to(out.dtype.element_ty), inside)


class DeltaNet:
    def __init__(
        self, node: ops.DeltaNet, states: Tensor, group: int, weights: WeightLoader
    ) -> None:
        """`states` is this layer's [page, key head, state]."""
        self._node, self._states, self._group, self._device = node, states, group, weights.device
        self._earlier = states[:, :, node.fan * node.key_dim * padded(node.value_dim) :]
        self._conv_weight = (
            weights.floats(node.convolution).view(-1, node.conv_kernel_size).T.contiguous()
        )
        self._rates = (weights.floats(node.log_rate), weights.floats(node.decay_bias))
        self._norm_weight = weights.norm_weight(node.norm, node.value_dim)
        self._head_width = node.channels + node.fan * node.value_dim  # in x

    def __call__(self, batch: DeviceBatch, x: Tensor) -> Tensor:
        node, device = self._node, self._device
        tables = (batch.positions, batch.table_starts[self._group], batch.tables)
        y = self._recur(batch, x, self._convolve(batch, x, tables), tables)
        out, lines = device.empty(*y.shape), max(1, ELEMENTS // next_power_of_2(node.value_dim))
        device.launch(
            _gated_norm,
            (cdiv(len(x) * node.key_heads * node.fan, lines),),
            *(out, y, x[:, node.channels :], self._norm_weight, len(x), float(node.norm.eps)),
            *(node.key_heads, node.fan, node.value_dim, x.shape[1], self._head_width),
            *(lines, next_power_of_2(node.value_dim)),
        )
        return out

    def _convolve(self, batch: DeviceBatch, x: Tensor, tables: tuple[Tensor, ...]) -> Tensor:
        node, device, width = self._node, self._device, self._node.key_heads * self._node.channels
        mixed = device.empty(len(x), width, dtype=torch.float32)
        inputs = (self._earlier, x, *tables)
        shape = (node.key_heads, node.channels, node.conv_kernel_size, x.shape[1], self._head_width)
        strides = self._states.stride()[:2]
        arguments = (
            mixed,
            *inputs,
            batch.offsets,
            self._conv_weight,
            len(x),
            *shape,
            *strides,
            ELEMENTS,
        )
        device.launch(_convolve, (cdiv(mixed.numel(), ELEMENTS),), *arguments)
        tile = (next_power_of_2(node.conv_kernel_size - 1), 256)
        for segments in (batch.decodes, batch.prefills):
            if len(segments):
                grid = (len(segments) // 2, cdiv(width, tile[1]))
                device.launch(_keep_inputs, grid, *inputs, segments, *shape, *strides, *tile)
        return mixed

    def _recur(
        self, batch: DeviceBatch, x: Tensor, mixed: Tensor, tables: tuple[Tensor, ...]
    ) -> Tensor:
        node, device, heads = self._node, self._device, self._node.key_heads * self._node.fan
        y = device.empty(len(x), heads * node.value_dim, dtype=torch.float32)
        rates = x[:, node.key_heads * self._head_width :]
        for segments, levels in ((batch.decodes, 0), (batch.prefills, _CHUNK_LEVELS)):
            if len(segments):
                device.launch(
                    delta_rule,
                    (len(segments) // 2, heads, cdiv(node.value_dim, _VALUE_BLOCK)),
                    *(y, self._states, mixed, rates, *self._rates, segments, *tables),
                    *(node.key_heads, node.fan, node.key_dim, node.value_dim, x.shape[1]),
                    *(*self._states.stride()[:2], padded(node.value_dim)),
                    *(next_power_of_2(node.key_dim, 16), _VALUE_BLOCK, levels, device.precision),
                    num_warps=8 if levels else 4,
                    num_stages=2,
                )
        return y
