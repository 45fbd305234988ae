"""The Gated DeltaNet layer: a causal convolution, the delta rule, and a gated norm.

The kernels read the layer's input x in place. X_STRIDE lies between its rows, and X_HEAD_STRIDE
between a row's key heads. The first CHANNELS of a key head are convolved, and its output gates
follow them. The conv state is a sequence's last CONV_SIZE - 1 inputs, oldest first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import padded
from kvrelay.kernels.cuda.batch import DeviceBatch
from kvrelay.kernels.cuda.delta_rule import delta_rule
from kvrelay.kernels.cuda.rowwise import (
    PROGRAM_ELEMENTS,
    elementwise_grid,
    program_elements,
    sigmoid,
    vectors_per_program,
)
from kvrelay.kernels.cuda.tiles import MIN_DOT_SIZE, cdiv, next_power_of_2
from kvrelay.kernels.cuda.weights import DeviceWeights

_LOG2_PREFILL_CHUNK = 4
_VALUE_BLOCK = 32
_CONV_STATE_CHANNEL_BLOCK = 256


@triton.jit
def _load_earlier_input(
    x, conv_state, segment_offset, distance, position, mask, X_STRIDE, CHANNELS, CONV_SIZE
):
    """Loads the input that lies `distance` tokens before the one at x.

    It is in x if it belongs to this segment, and else in the conv state. Before position 0 it is 0.
    """
    from_x = tl.load(x - distance * X_STRIDE, mask & (distance <= segment_offset), 0.0)
    from_x = from_x.to(tl.float32)
    state_pointers = conv_state + (CONV_SIZE - 1 + segment_offset - distance) * CHANNELS
    in_state = mask & (distance > segment_offset) & (distance <= position)
    return from_x + tl.load(state_pointers, in_state, 0.0)


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    out,
    conv_states,
    x,
    positions,
    table_starts,
    tables,
    segment_offsets,
    conv_weight,
    rows,
    KEY_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Applies the causal convolution, and then SiLU.

    Grid: (blocks of `out`,)
    out: [rows, KEY_HEADS, CHANNELS]
    conv_states: [page, KEY_HEADS, CONV_SIZE - 1, CHANNELS], strided
    x: [rows, KEY_HEADS, CHANNELS], strided
    conv_weight: [CONV_SIZE, KEY_HEADS, CHANNELS]
    """
    WIDTH: tl.constexpr = KEY_HEADS * CHANNELS
    row, column, mask = program_elements(rows, WIDTH, BLOCK)
    head = column // CHANNELS
    channel = column % CHANNELS
    position = tl.load(positions + row, mask, 0)
    segment_offset = tl.load(segment_offsets + row, mask, 0)
    source_page = tl.load(tables + tl.load(table_starts + row, mask, 0)).to(tl.int64)
    x += row * X_STRIDE + head * X_HEAD_STRIDE + channel
    conv_state = conv_states + (source_page * PAGE_STRIDE + head * HEAD_STRIDE + channel)
    total = tl.full([BLOCK], 0.0, tl.float32)
    for index in tl.static_range(CONV_SIZE):
        distance = CONV_SIZE - 1 - index
        value = _load_earlier_input(
            x, conv_state, segment_offset, distance, position, mask, X_STRIDE, CHANNELS, CONV_SIZE
        )
        total += value * tl.load(conv_weight + index * WIDTH + column)
    tl.store(out + row * WIDTH + column, total * sigmoid(total), mask)


@triton.jit
def _update_conv_state(
    conv_states,
    x,
    positions,
    table_starts,
    tables,
    segments,
    KEY_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
):
    """Writes the conv state that follows a segment's last token to the segment's target page.

    Grid: (segments, blocks of CHANNEL_BLOCK of all heads' channels)
    conv_states: [page, KEY_HEADS, CONV_SIZE - 1, CHANNELS], strided
    x: [row, KEY_HEADS, CHANNELS], strided
    segments: [segment, first row | token count]
    """
    last_offset = tl.load(segments + 2 * tl.program_id(0) + 1) - 1
    last_row = (tl.load(segments + 2 * tl.program_id(0)) + last_offset).to(tl.int64)
    column = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[None, :]
    head = column // CHANNELS
    channel = column % CHANNELS
    distance = tl.arange(0, TOKEN_BLOCK)[:, None]
    mask = (distance < CONV_SIZE - 1) & (head < KEY_HEADS)
    table = tables + tl.load(table_starts + last_row)
    position = tl.load(positions + last_row)
    x += last_row * X_STRIDE + head * X_HEAD_STRIDE + channel
    conv_states += head * HEAD_STRIDE + channel
    source = conv_states + tl.load(table).to(tl.int64) * PAGE_STRIDE
    target = conv_states + tl.load(table + 1).to(tl.int64) * PAGE_STRIDE
    values = _load_earlier_input(
        x, source, last_offset, distance, position, mask, X_STRIDE, CHANNELS, CONV_SIZE
    )
    # The target is usually the source's own page, so all loads must end before any store.
    tl.debug_barrier()
    tl.store(target + (CONV_SIZE - 2 - distance) * CHANNELS, values, mask)


@triton.jit(do_not_specialize=["rows"])
def _gated_norm(
    out,
    head_outputs,
    gates,
    norm_weight,
    rows,
    eps,
    KEY_HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    X_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    VECTOR_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """Norms each vector, which is one value head of one row, and multiplies it by silu(gate).

    Grid: (blocks of VECTOR_BLOCK vectors,)
    out, head_outputs: [rows, KEY_HEADS * GROUP_HEADS, DIM]
    gates: [rows, KEY_HEADS, GROUP_HEADS, DIM], with the strides of x
    norm_weight: [DIM]
    """
    VALUE_HEADS: tl.constexpr = KEY_HEADS * GROUP_HEADS
    vector = tl.program_id(0).to(tl.int64) * VECTOR_BLOCK + tl.arange(0, VECTOR_BLOCK)[:, None]
    row = vector // VALUE_HEADS
    head = vector % VALUE_HEADS
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    mask = (row < rows) & (dim < DIM)
    values = tl.load(head_outputs + vector * DIM + dim, mask, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
    gates += row * X_STRIDE + head // GROUP_HEADS * X_HEAD_STRIDE + head % GROUP_HEADS * DIM
    gate = tl.load(gates + dim, mask, 0.0).to(tl.float32)
    values *= tl.load(norm_weight + dim, dim < DIM, 0.0) * gate * sigmoid(gate)
    tl.store(out + vector * DIM + dim, values.to(out.dtype.element_ty), mask)


class DeltaNet:
    """One layer. `states` is its part of cache group `group_index`: [page, key head, state]."""

    def __init__(
        self, node: ops.DeltaNet, states: Tensor, group_index: int, loader: DeviceWeights
    ) -> None:
        self._node = node
        self._device = loader.device
        self._group_index = group_index
        self._value_heads = node.key_heads * node.value_heads_per_key
        self._conv_channels = node.key_heads * node.channels
        self._x_head_stride = node.channels + node.value_heads_per_key * node.value_dim

        # A key head's state has the delta rule's matrices, and then the conv state.
        self._states = states
        self._conv_states = states[:, :, node.recurrent_state_floats :]
        self._page_stride, self._head_stride, _ = states.stride()

        conv_weight = loader.floats(node.convolution).view(-1, node.conv_kernel_size)
        self._conv_weight = conv_weight.T.contiguous()
        self._log_rates = loader.floats(node.log_rate)
        self._decay_biases = loader.floats(node.decay_bias)
        self._norm_weight = loader.norm_weight(node.norm, node.value_dim)

    def __call__(self, batch: DeviceBatch, x: Tensor) -> Tensor:
        qkv = self._convolve(batch, x)
        for segments in (batch.replies, batch.prefills):
            if len(segments):
                self._update_conv_state(batch, segments, x)
        head_outputs = self._delta_rule(batch, x, qkv)
        del qkv  # The norm's result can then take its memory.
        return self._gated_norm(head_outputs, x)

    def _convolve(self, batch: DeviceBatch, x: Tensor) -> Tensor:
        node = self._node
        rows, x_stride = x.shape
        out = self._device.empty(rows, self._conv_channels, dtype=torch.float32)
        self._device.launch(
            _convolve,
            elementwise_grid(out),
            out=out,
            conv_states=self._conv_states,
            x=x,
            positions=batch.positions,
            table_starts=batch.table_starts[self._group_index],
            tables=batch.tables,
            segment_offsets=batch.segment_offsets,
            conv_weight=self._conv_weight,
            rows=rows,
            KEY_HEADS=node.key_heads,
            CHANNELS=node.channels,
            CONV_SIZE=node.conv_kernel_size,
            X_STRIDE=x_stride,
            X_HEAD_STRIDE=self._x_head_stride,
            PAGE_STRIDE=self._page_stride,
            HEAD_STRIDE=self._head_stride,
            BLOCK=PROGRAM_ELEMENTS,
        )
        return out

    def _update_conv_state(self, batch: DeviceBatch, segments: Tensor, x: Tensor) -> None:
        node = self._node
        self._device.launch(
            _update_conv_state,
            (len(segments) // 2, cdiv(self._conv_channels, _CONV_STATE_CHANNEL_BLOCK)),
            conv_states=self._conv_states,
            x=x,
            positions=batch.positions,
            table_starts=batch.table_starts[self._group_index],
            tables=batch.tables,
            segments=segments,
            KEY_HEADS=node.key_heads,
            CHANNELS=node.channels,
            CONV_SIZE=node.conv_kernel_size,
            X_STRIDE=x.shape[1],
            X_HEAD_STRIDE=self._x_head_stride,
            PAGE_STRIDE=self._page_stride,
            HEAD_STRIDE=self._head_stride,
            TOKEN_BLOCK=next_power_of_2(node.conv_kernel_size - 1),
            CHANNEL_BLOCK=_CONV_STATE_CHANNEL_BLOCK,
        )

    def _delta_rule(self, batch: DeviceBatch, x: Tensor, qkv: Tensor) -> Tensor:
        node = self._node
        rows, x_stride = x.shape
        out = self._device.empty(rows, self._value_heads * node.value_dim, dtype=torch.float32)
        beta_and_decay = x[:, node.key_heads * self._x_head_stride :]

        def launch(segments: Tensor, *, log2_chunk: int, warps: int) -> None:
            self._device.launch(
                delta_rule,
                (len(segments) // 2, self._value_heads, cdiv(node.value_dim, _VALUE_BLOCK)),
                out=out,
                states=self._states,
                qkv=qkv,
                beta_and_decay=beta_and_decay,
                log_rates=self._log_rates,
                decay_biases=self._decay_biases,
                segments=segments,
                positions=batch.positions,
                table_starts=batch.table_starts[self._group_index],
                tables=batch.tables,
                KEY_HEADS=node.key_heads,
                GROUP_HEADS=node.value_heads_per_key,
                KEY_DIM=node.key_dim,
                VALUE_DIM=node.value_dim,
                X_STRIDE=x_stride,
                PAGE_STRIDE=self._page_stride,
                HEAD_STRIDE=self._head_stride,
                STATE_STRIDE=padded(node.value_dim),
                KEY_BLOCK=next_power_of_2(node.key_dim, at_least=MIN_DOT_SIZE),
                VALUE_BLOCK=_VALUE_BLOCK,
                LOG2_CHUNK=log2_chunk,
                PRECISION=self._device.dot_precision,
                num_warps=warps,
                num_stages=2,
            )

        if len(batch.replies):
            launch(batch.replies, log2_chunk=0, warps=4)
        if len(batch.prefills):
            launch(batch.prefills, log2_chunk=_LOG2_PREFILL_CHUNK, warps=8)
        return out

    def _gated_norm(self, head_outputs: Tensor, x: Tensor) -> Tensor:
        node = self._node
        rows, x_stride = x.shape
        out = self._device.empty(*head_outputs.shape)
        vector_block = vectors_per_program(node.value_dim)
        self._device.launch(
            _gated_norm,
            (cdiv(rows * self._value_heads, vector_block),),
            out=out,
            head_outputs=head_outputs,
            gates=x[:, node.channels :],
            norm_weight=self._norm_weight,
            rows=rows,
            eps=float(node.norm.eps),
            KEY_HEADS=node.key_heads,
            GROUP_HEADS=node.value_heads_per_key,
            DIM=node.value_dim,
            X_STRIDE=x_stride,
            X_HEAD_STRIDE=self._x_head_stride,
            VECTOR_BLOCK=vector_block,
            DIM_BLOCK=next_power_of_2(node.value_dim),
        )
        return out
