"""Latent attention of prompt rows, in the expanded form.

Every key and value is expanded from its latent as the cache holds it, also those of the step's own
tokens. So it makes no difference which tokens were cached before the step.

The keys of all prefills are laid end to end, and a pass expands as many as fit a workspace. A tile
of queries whose keys go on in the next pass saves its softmax in float32, and resumes it there.
That rounds nothing, so it makes no difference where a pass ends either.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import functools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.kernels.cuda import attention_sizes
from kvrelay.kernels.cuda.attention_sizes import EXPANSION_BLOCK
from kvrelay.kernels.cuda.attention_tiles import expanded_tiles, expansion_tiles
from kvrelay.kernels.cuda.batch import DeviceBatch, Prefill
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.flash import (
    LOWEST_SCORE,
    PagedKv,
    base_2_scale,
    round_down,
    slot_offsets,
    softmax_step,
)
from kvrelay.kernels.cuda.fp8 import load_kv
from kvrelay.kernels.cuda.head_matmul import HeadMatmul
from kvrelay.kernels.cuda.tiles import MIN_DOT_SIZE, cdiv, next_power_of_2

_GATHER_DIM_BLOCK = 64

# A tile's keys fall into two stretches. Before the diagonal, every query sees every key.
_DIAGONAL = tl.constexpr(1)
_STRETCHES = tl.constexpr(2)


@triton.jit(do_not_specialize_on_alignment=["blocks"])
def _gather_latents(
    latents,
    cache,
    kv_scales,
    blocks,
    table_starts,
    tables,
    WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """Copies a block of keys from their pages. Those beyond their prefill's end become zeros.

    Grid: (blocks, blocks of DIM_BLOCK dimensions)
    latents: [blocks * KEY_BLOCK, WIDTH]
    cache: [page, slot, WIDTH], strided
    kv_scales: for an FP8 cache, a tensor whose first value is the scale, and else None
    blocks: [block, a row of its prefill | its first position | its prefill's end position]
    """
    dtype: tl.constexpr = latents.dtype.element_ty
    block = blocks + 3 * tl.program_id(0)
    table = tables + tl.load(table_starts + tl.load(block))
    key = tl.arange(0, KEY_BLOCK)[:, None]
    position = tl.load(block + 1) + key
    is_cached = position < tl.load(block + 2)
    dim = tl.program_id(1) * DIM_BLOCK + tl.arange(0, DIM_BLOCK)[None, :]
    slots = cache + slot_offsets(table, position, is_cached, PAGE_STRIDE, SLOT_STRIDE)
    values = load_kv(slots + dim, is_cached & (dim < WIDTH), dtype, NATIVE_FP8)
    if kv_scales is not None:
        values = (values.to(tl.float32) * tl.load(kv_scales)).to(dtype)
    tl.store(latents + (tl.program_id(0) * KEY_BLOCK + key) * WIDTH + dim, values, dim < WIDTH)


@triton.jit
def _tile_vectors(tile, head, HEADS: tl.constexpr, QUERY_BLOCK: tl.constexpr):
    """Returns the index of each of a tile's queries in [row, head], and whether the tile has it.

    The loads are volatile so that a second call computes this again, which saves registers.
    """
    first_row = tl.load(tile, volatile=True)
    row_count = tl.load(tile + 1, volatile=True)
    query = tl.arange(0, QUERY_BLOCK)
    return (first_row + query).to(tl.int64) * HEADS + head, query < row_count


@triton.jit(do_not_specialize_on_alignment=["tiles"])
def _attend_expanded(
    out,
    saved_values,
    saved_softmax,
    queries,
    rope_queries,
    expanded,
    latents,
    tiles,
    pass_keys,
    scale,
    HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    NOPE_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Attends with a tile of one head's queries to those of its keys that are in this pass.

    Grid: (tiles, HEADS)
    out, saved_values: [row, HEADS, VALUE_DIM]
    saved_softmax: [row, HEADS, largest score | sum of the weights]
    queries: [row, HEADS, NOPE_DIM | ROPE_DIM], of which the second part is not read
    rope_queries: [row, HEADS, ROPE_DIM]
    expanded: [HEADS, pass_keys, NOPE_DIM | VALUE_DIM]
    latents: [pass_keys, LATENT_DIM | ROPE_DIM]
    tiles: [tile, first row | row count | first position | origin]. The origin is the index that
        position 0 would have in this pass. It is negative if an earlier pass had that key.
    """
    EXPANDED_DIM: tl.constexpr = NOPE_DIM + VALUE_DIM
    SLOT_DIM: tl.constexpr = LATENT_DIM + ROPE_DIM
    dtype: tl.constexpr = queries.dtype.element_ty

    head = tl.program_id(1)
    tile = tiles + 4 * tl.program_id(0)
    row_count = tl.load(tile + 1)
    first_position = tl.load(tile + 2)
    origin = tl.load(tile + 3)

    query = tl.arange(0, QUERY_BLOCK)
    vector, row_mask = _tile_vectors(tile, head, HEADS, QUERY_BLOCK)
    nope_dim = tl.arange(0, NOPE_BLOCK)[None, :]
    rope_dim = tl.arange(0, ROPE_BLOCK)[None, :]
    value_dim = tl.arange(0, VALUE_BLOCK)[None, :]
    q_pointers = queries + vector[:, None] * (NOPE_DIM + ROPE_DIM) + nope_dim
    q = tl.load(q_pointers, row_mask[:, None] & (nope_dim < NOPE_DIM), 0.0)
    q_rope_pointers = rope_queries + vector[:, None] * ROPE_DIM + rope_dim
    q_rope = tl.load(q_rope_pointers, row_mask[:, None] & (rope_dim < ROPE_DIM), 0.0)

    resumes = query < tl.where(origin < 0, row_count, 0)
    max_score = tl.load(saved_softmax + 2 * vector, resumes, LOWEST_SCORE)
    weight_sum = tl.load(saved_softmax + 2 * vector + 1, resumes, 0.0)
    saved_pointers = saved_values + vector[:, None] * VALUE_DIM + value_dim
    value_sum = tl.load(saved_pointers, resumes[:, None] & (value_dim < VALUE_DIM), 0.0)

    # From here on, keys and queries are known by their indices in this pass.
    first_query = origin + first_position
    key_start = tl.maximum(origin, 0)
    key_end = tl.minimum(first_query + row_count, pass_keys)
    diagonal = round_down(tl.minimum(tl.maximum(first_query + 1, 0), pass_keys), KEY_BLOCK)
    bounds = (key_start, diagonal, key_end)
    key = tl.arange(0, KEY_BLOCK)
    keys = expanded + head * pass_keys * EXPANDED_DIM + key[:, None] * EXPANDED_DIM
    rope_keys = latents + LATENT_DIM + key[:, None] * SLOT_DIM
    for stretch in tl.static_range(_STRETCHES):
        for block_start in range(bounds[stretch], bounds[stretch + 1], KEY_BLOCK):
            block = keys + block_start * EXPANDED_DIM
            k = tl.load(block + nope_dim, nope_dim < NOPE_DIM, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
            k_rope_pointers = rope_keys + block_start * SLOT_DIM + rope_dim
            k_rope = tl.load(k_rope_pointers, rope_dim < ROPE_DIM, 0.0)
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision=PRECISION)
            if stretch == _DIAGONAL:
                is_visible = block_start + key[None, :] <= first_query + query[:, None]
                scores = tl.where(is_visible, scores, -float("inf"))
            weights, max_score, weight_sum, value_sum = softmax_step(
                scores, scale, max_score, weight_sum, value_sum
            )
            v = tl.load(block + NOPE_DIM + value_dim, value_dim < VALUE_DIM, 0.0)
            value_sum = tl.dot(weights.to(dtype), v, value_sum, input_precision=PRECISION)

    vector, row_mask = _tile_vectors(tile, head, HEADS, QUERY_BLOCK)
    value_offsets = vector[:, None] * VALUE_DIM + value_dim
    value_mask = row_mask[:, None] & (value_dim < VALUE_DIM)
    if first_query + row_count <= pass_keys:
        tl.store(out + value_offsets, (value_sum / weight_sum[:, None]).to(dtype), value_mask)
    else:
        # Several threads read each saved number, and all must have done so before one writes it.
        tl.debug_barrier()
        tl.store(saved_softmax + 2 * vector, max_score, row_mask)
        tl.store(saved_softmax + 2 * vector + 1, weight_sum, row_mask)
        tl.store(saved_values + value_offsets, value_sum, value_mask)


@dataclass(frozen=True)
class _Pass:
    """The lists that `_gather_latents` and `_attend_expanded` take, on the device."""

    blocks: Tensor
    tiles: Tensor


@functools.lru_cache(maxsize=1)  # All layers of a step have the same passes.
def _plan_passes(
    device: Device, prefills: tuple[Prefill, ...], *, pass_keys: int, tile_rows: int
) -> list[_Pass]:
    blocks: list[tuple[int, int, int]] = []
    tiles_by_pass = defaultdict(list)
    for first_row, num_tokens, start in prefills:
        origin = len(blocks) * EXPANSION_BLOCK
        end = start + num_tokens
        blocks += [(first_row, position, end) for position in range(0, end, EXPANSION_BLOCK)]
        # The last tiles go first, because they have the most keys to read.
        for offset in reversed(range(0, num_tokens, tile_rows)):
            row_count = min(tile_rows, num_tokens - offset)
            key_end = origin + start + offset + row_count
            for index in range(origin // pass_keys, cdiv(key_end, pass_keys)):
                tile = (first_row + offset, row_count, start + offset, origin - index * pass_keys)
                tiles_by_pass[index].append(tile)

    tile_lists = [tiles_by_pass[index] for index in sorted(tiles_by_pass)]
    device_blocks = device.upload(np.array(blocks, np.int32))
    device_tiles = device.upload(np.concatenate(tile_lists, dtype=np.int32))
    return [
        _Pass(pass_blocks, pass_tiles)
        for pass_blocks, pass_tiles in zip(
            torch.split(device_blocks, pass_keys // EXPANSION_BLOCK),
            torch.split(device_tiles, [len(tiles) for tiles in tile_lists]),
            strict=True,
        )
    ]


class LatentPrefill:
    """Launches one layer's latent attention for the prompt rows of a step."""

    def __init__(
        self, device: Device, node: ops.LatentAttention, kv: PagedKv, kv_b_proj: Tensor
    ) -> None:
        """`kv_b_proj` is [head, key | value, latent]."""
        self._device = device
        self._node = node
        self._kv = kv
        self._pass_keys = attention_sizes.pass_keys(node, device.dtype.itemsize)
        self._expand = HeadMatmul(
            device, kv_b_proj.transpose(1, 2), expansion_tiles(device.dtype_name)
        )
        dim = max(node.qk_nope_head_dim, node.value_dim)
        self._tiles = expanded_tiles(device.arch, device.dtype_name, dim)
        self._kind = f"expanded latent attention, {node.heads} heads of {dim}"

    def __call__(
        self,
        out: Tensor,
        batch: DeviceBatch,
        prefills: tuple[Prefill, ...],
        queries: Tensor,
        rope_queries: Tensor,
    ) -> None:
        """Fills these prefills' rows of `out`. Their latents must be in their pages already."""
        device = self._device
        node = self._node
        tile = device.tile(self._kind, self._tiles)
        passes = _plan_passes(device, prefills, pass_keys=self._pass_keys, tile_rows=tile.rows)
        saved_rows = len(out) if len(passes) > 1 else 1
        saved_values = device.empty(saved_rows, node.heads, node.value_dim, dtype=torch.float32)
        saved_softmax = device.empty(saved_rows, node.heads, 2, dtype=torch.float32)
        pass_keys = len(passes[0].blocks) * EXPANSION_BLOCK
        latents = device.empty(pass_keys, node.latent_dim + node.rotary_dim)
        expanded = device.empty(node.heads, pass_keys, node.qk_nope_head_dim + node.value_dim)
        latents_by_head = latents[:, None].expand(-1, node.heads, -1)

        for current in passes:
            self._gather(latents, batch, current.blocks)
            keys = len(current.blocks) * EXPANSION_BLOCK
            self._expand(expanded.transpose(0, 1), latents_by_head[:keys])
            device.launch(
                _attend_expanded,
                (len(current.tiles), node.heads),
                out=out,
                saved_values=saved_values,
                saved_softmax=saved_softmax,
                queries=queries,
                rope_queries=rope_queries,
                expanded=expanded,
                latents=latents,
                tiles=current.tiles,
                pass_keys=pass_keys,
                scale=base_2_scale(node.scale),
                HEADS=node.heads,
                NOPE_DIM=node.qk_nope_head_dim,
                ROPE_DIM=node.rotary_dim,
                VALUE_DIM=node.value_dim,
                LATENT_DIM=node.latent_dim,
                PRECISION=device.dot_precision,
                NOPE_BLOCK=next_power_of_2(node.qk_nope_head_dim, at_least=MIN_DOT_SIZE),
                ROPE_BLOCK=next_power_of_2(node.rotary_dim, at_least=MIN_DOT_SIZE),
                VALUE_BLOCK=next_power_of_2(node.value_dim, at_least=MIN_DOT_SIZE),
                QUERY_BLOCK=tile.rows,
                KEY_BLOCK=tile.columns,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )

    def _gather(self, latents: Tensor, batch: DeviceBatch, blocks: Tensor) -> None:
        kv = self._kv
        page_stride, _, _, slot_stride, _ = kv.cache.stride()
        self._device.launch(
            _gather_latents,
            (len(blocks), cdiv(kv.group.head_dim, _GATHER_DIM_BLOCK)),
            latents=latents,
            cache=kv.cache,
            kv_scales=kv.scales,
            blocks=blocks,
            table_starts=batch.table_starts[kv.group_index],
            tables=batch.tables,
            WIDTH=kv.group.head_dim,
            PAGE_STRIDE=page_stride,
            SLOT_STRIDE=slot_stride,
            NATIVE_FP8=self._device.has_fp8,
            KEY_BLOCK=EXPANSION_BLOCK,
            DIM_BLOCK=_GATHER_DIM_BLOCK,
        )
