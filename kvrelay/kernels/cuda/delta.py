"""The Gated DeltaNet layer: a causal convolution, the delta rule, and a gated norm.

Replies run the rule a token at a time, and prompts run it in chunks. The kernels read the layer's
input x in place, and X_STRIDE lies between its rows.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PROMPT_CHUNK_TOKENS, padded
from kvrelay.kernels.cuda.batch import DeviceBatch, Prefill
from kvrelay.kernels.cuda.delta_chunks import pass_states, read_chunks, solve_chunks
from kvrelay.kernels.cuda.delta_conv import QUERY_AND_KEY, convolve
from kvrelay.kernels.cuda.delta_rule import run_recurrence
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.tiles import MIN_DOT_SIZE, TileConfig, cdiv, next_power_of_2
from kvrelay.kernels.cuda.weights import DeviceWeights

_HOPPER = 90
_BLACKWELL = range(100, 120)  # From sm_120 on, GPUs have Ampere's kind of tensor core instruction.


class _ConvTile(NamedTuple):
    """How `convolve` divides its tokens."""

    span_tokens: int | None
    runs: int
    run_tokens: int
    warps: int


# A kernel's warps decide the order of its sums, so none of these is tuned.
_PROMPT_CONV_TILE = _ConvTile(span_tokens=PROMPT_CHUNK_TOKENS, runs=8, run_tokens=8, warps=4)
# Every token of a reply takes the same instructions, wherever it lies in its segment.
_REPLY_CONV_TILE = _ConvTile(span_tokens=None, runs=1, run_tokens=1, warps=1)
_RECURRENCE_WARPS = 8
# Two programs then share an SM, so that one moves its state while the other computes.
_RECURRENCE_REGISTERS = 128


class _ChunkWarps(NamedTuple):
    solve: int
    read: int


def _chunk_warps(arch: int, dtype: str) -> _ChunkWarps:
    """A kernel needs more warps where its matmuls keep all their operands in registers."""
    if dtype == "float32":
        return _ChunkWarps(solve=16, read=16)
    multiplies_from_shared_memory = arch == _HOPPER or arch in _BLACKWELL
    return _ChunkWarps(solve=4, read=4 if multiplies_from_shared_memory else 8)


def _state_tiles(arch: int, dtype: str) -> list[TileConfig]:
    """Returns the candidates for `pass_states`. Their rows are value dimensions."""
    if dtype == "float32":
        return [TileConfig(rows=16, columns=PROMPT_CHUNK_TOKENS, warps=8, stages=1)]
    if arch == _HOPPER:  # wgmma needs 64 rows.
        tile = TileConfig(rows=64, columns=PROMPT_CHUNK_TOKENS, warps=4, stages=3)
    else:
        # With 32 rows, Blackwell uses Ampere's instructions. With its own, Triton 3.6 and 3.7
        # compile a race into such a loop: https://github.com/triton-lang/triton/issues/10590
        tile = TileConfig(rows=32, columns=PROMPT_CHUNK_TOKENS, warps=8, stages=3)
    return [tile, replace(tile, stages=2), replace(tile, stages=4)]


class _ChunkTable(NamedTuple):
    """A step's prompt segments, cut into chunks."""

    chunks: Tensor  # [chunk, first row | tokens from there to the segment's end]
    first_chunks: Tensor  # [segment]: the index of its first chunk


@functools.lru_cache(maxsize=1)  # All layers of a step share one upload.
def _chunk_table(device: Device, prefills: tuple[Prefill, ...]) -> _ChunkTable:
    chunks: list[tuple[int, int]] = []
    first_chunks = []
    for prefill in prefills:
        first_chunks.append(len(chunks))
        for offset in range(0, prefill.num_tokens, PROMPT_CHUNK_TOKENS):
            chunks.append((prefill.first_row + offset, prefill.num_tokens - offset))
    return _ChunkTable(
        chunks=device.upload(np.array(chunks, np.int32)),
        first_chunks=device.upload(np.array(first_chunks, np.int32)),
    )


class DeltaNet:
    """One layer. `states` is its part of cache group `group_index`: [page, key head, state]."""

    def __init__(
        self, node: ops.DeltaNet, states: Tensor, group_index: int, loader: DeviceWeights
    ) -> None:
        self._node = node
        self._device = loader.device
        self._group_index = group_index
        self._value_heads = node.key_heads * node.value_heads_per_key
        self._key_block = next_power_of_2(node.key_dim, at_least=MIN_DOT_SIZE)
        self._value_block = next_power_of_2(node.value_dim, at_least=MIN_DOT_SIZE)
        self._head_shape = {
            "KEY_HEADS": node.key_heads,
            "GROUP_HEADS": node.value_heads_per_key,
            "KEY_DIM": node.key_dim,
            "VALUE_DIM": node.value_dim,
        }
        self._chunk_warps = _chunk_warps(self._device.arch, self._device.dtype_name)
        self._state_tiles = _state_tiles(self._device.arch, self._device.dtype_name)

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
        out = self._device.empty(len(x), self._value_heads * self._node.value_dim)
        if len(batch.replies):
            self._run_replies(out, batch, x)
        if batch.host_prefills:
            self._run_prompts(out, batch, x)
        return out

    def _run_replies(self, out: Tensor, batch: DeviceBatch, x: Tensor) -> None:
        node = self._node
        qkv = self._device.empty(len(x), node.key_heads, node.channels, dtype=torch.float32)
        self._convolve(qkv, batch, x, batch.replies, _REPLY_CONV_TILE)
        self._device.launch(
            run_recurrence,
            (len(batch.replies) // 2, self._value_heads),
            out=out,
            states=self._states,
            qkv=qkv,
            gates=self._gates(x),
            beta_and_decay=self._beta_and_decay(x),
            log_rates=self._log_rates,
            decay_biases=self._decay_biases,
            norm_weight=self._norm_weight,
            segments=batch.replies,
            positions=batch.positions,
            table_starts=batch.table_starts[self._group_index],
            tables=batch.tables,
            eps=float(node.norm.eps),
            **self._head_shape,
            X_STRIDE=x.stride(0),
            PAGE_STRIDE=self._page_stride,
            HEAD_STRIDE=self._head_stride,
            STATE_STRIDE=padded(node.value_dim),
            KEY_BLOCK=self._key_block,
            VALUE_BLOCK=self._value_block,
            num_warps=_RECURRENCE_WARPS,
            maxnreg=_RECURRENCE_REGISTERS,
        )

    def _run_prompts(self, out: Tensor, batch: DeviceBatch, x: Tensor) -> None:
        """delta_chunks.py describes the tensors, and delta_sizes.py adds up their memory."""
        node = self._node
        device = self._device
        heads = self._value_heads
        rows = len(x)
        chunks, first_chunks = _chunk_table(device, batch.host_prefills)
        chunk_count = len(chunks)
        operand_dtype = torch.float32 if device.dtype == torch.float32 else torch.float16

        qkv = device.empty(rows, node.key_heads, node.channels, dtype=operand_dtype)
        self._convolve(qkv, batch, x, chunks, _PROMPT_CONV_TILE)

        transforms = device.empty(
            chunk_count, heads, PROMPT_CHUNK_TOKENS, PROMPT_CHUNK_TOKENS, dtype=operand_dtype
        )
        decays = device.empty(chunk_count, heads, 2, PROMPT_CHUNK_TOKENS, dtype=torch.float32)
        log2_decays = device.empty(chunk_count, heads, PROMPT_CHUNK_TOKENS, dtype=torch.float32)
        device.launch(
            solve_chunks,
            (chunk_count, heads),
            transforms=transforms,
            log2_decays=log2_decays,
            decays=decays,
            qkv=qkv,
            beta_and_decay=self._beta_and_decay(x),
            log_rates=self._log_rates,
            decay_biases=self._decay_biases,
            chunks=chunks,
            **self._head_shape,
            X_STRIDE=x.stride(0),
            KEY_BLOCK=self._key_block,
            num_warps=self._chunk_warps.solve,
        )

        chunk_states = device.empty(
            chunk_count, heads, node.value_dim, node.key_dim, dtype=operand_dtype
        )
        updates = device.empty(rows, heads, node.value_dim, dtype=operand_dtype)
        kind = f"delta rule, {heads} heads of {node.key_dim} x {node.value_dim}"
        tile = device.tile(kind, self._state_tiles)
        device.launch(
            pass_states,
            (len(first_chunks), heads, cdiv(node.value_dim, tile.rows)),
            chunk_states=chunk_states,
            updates=updates,
            states=self._states,
            transforms=transforms,
            decays=decays,
            qkv=qkv,
            chunks=chunks,
            first_chunks=first_chunks,
            positions=batch.positions,
            table_starts=batch.table_starts[self._group_index],
            tables=batch.tables,
            **self._head_shape,
            PAGE_STRIDE=self._page_stride,
            HEAD_STRIDE=self._head_stride,
            STATE_STRIDE=padded(node.value_dim),
            KEY_BLOCK=self._key_block,
            VALUE_BLOCK=tile.rows,
            STAGES=tile.stages,
            num_warps=tile.warps,
        )

        device.launch(
            read_chunks,
            (chunk_count, heads),
            out=out,
            chunk_states=chunk_states,
            updates=updates,
            log2_decays=log2_decays,
            qkv=qkv,
            gates=self._gates(x),
            norm_weight=self._norm_weight,
            chunks=chunks,
            eps=float(node.norm.eps),
            **self._head_shape,
            X_STRIDE=x.stride(0),
            KEY_BLOCK=self._key_block,
            VALUE_BLOCK=self._value_block,
            num_warps=self._chunk_warps.read,
        )

    def _convolve(
        self, qkv: Tensor, batch: DeviceBatch, x: Tensor, spans: Tensor, tile: _ConvTile
    ) -> None:
        node = self._node
        parts = QUERY_AND_KEY.value + node.value_heads_per_key
        self._device.launch(
            convolve,
            (spans.numel() // 2, node.key_heads, parts),
            qkv=qkv,
            conv_states=self._conv_states,
            x=x,
            conv_weight=self._conv_weight,
            spans=spans,
            segment_offsets=batch.segment_offsets,
            positions=batch.positions,
            table_starts=batch.table_starts[self._group_index],
            tables=batch.tables,
            **self._head_shape,
            CONV_SIZE=node.conv_kernel_size,
            X_STRIDE=x.stride(0),
            PAGE_STRIDE=self._page_stride,
            HEAD_STRIDE=self._head_stride,
            SPAN_TOKENS=tile.span_tokens,
            RUNS=tile.runs,
            RUN_TOKENS=tile.run_tokens,
            HISTORY_BLOCK=next_power_of_2(node.conv_kernel_size - 1),
            DIM_BLOCK=max(self._key_block, self._value_block),
            num_warps=tile.warps,
        )

    def _gates(self, x: Tensor) -> Tensor:
        """Returns x from the output gates on. They follow the channels of all key heads."""
        return x[:, self._node.key_heads * self._node.channels :]

    def _beta_and_decay(self, x: Tensor) -> Tensor:
        return x[:, -2 * self._value_heads :]
