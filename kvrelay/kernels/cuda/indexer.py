"""The indexer of sparse attention: it caches its keys, scores them, and picks each row's best.

Its result is int32 [row, top_k], with a row's positions in ascending order. A token at a position
below top_k sees all positions. In a reply it picks those, and the rest of its row is not written.
In a prompt it picks nothing, because attention takes its dense kernel for such a token.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.kernels.cuda import attention_sizes
from kvrelay.kernels.cuda.attention_tiles import indexer_tile
from kvrelay.kernels.cuda.batch import SPAN_TOKENS, DeviceBatch, Prefill
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.flash import PagedKv
from kvrelay.kernels.cuda.index_picks import pick_best
from kvrelay.kernels.cuda.index_scores import score_prompts, score_replies
from kvrelay.kernels.cuda.rope import rope_and_cache_index_keys
from kvrelay.kernels.cuda.rowwise import vectors_per_program
from kvrelay.kernels.cuda.tiles import MIN_DOT_SIZE, cdiv, next_power_of_2
from kvrelay.kernels.cuda.weights import DeviceWeights

_PROGRAMS_PER_SM = 8
# A step's rows may all be short but one. That one still gets this many programs.
_MIN_PROGRAMS_PER_REPLY_ROW = 32


@dataclass(frozen=True)
class PromptParts:
    """A step's prefills, cut where their tokens come to have more than top_k positions."""

    dense: tuple[Prefill, ...]
    sparse: tuple[Prefill, ...]
    sparse_rows: Tensor | None  # a flat list of (row, 1) pairs, as a batch's `decodes` is


@functools.lru_cache(maxsize=1)  # All layers of a step share one upload.
def cut_prompts(device: Device, prefills: tuple[Prefill, ...], top_k: int) -> PromptParts:
    dense = []
    sparse = []
    for first_row, num_tokens, start in prefills:
        dense_tokens = min(max(top_k - start, 0), num_tokens)
        if dense_tokens:
            dense.append(Prefill(first_row, dense_tokens, start))
        if sparse_tokens := num_tokens - dense_tokens:
            sparse.append(Prefill(first_row + dense_tokens, sparse_tokens, start + dense_tokens))
    if not sparse:
        return PromptParts(tuple(dense), (), None)
    rows = np.concatenate([part.first_row + np.arange(part.num_tokens) for part in sparse])
    pairs = np.stack([rows, np.ones_like(rows)], axis=1).astype(np.int32)
    return PromptParts(tuple(dense), tuple(sparse), device.upload(pairs.ravel()))


@functools.lru_cache(maxsize=1)
def _plan_runs(device: Device, prefills: tuple[Prefill, ...], slice_rows: int) -> list[Tensor]:
    """Cuts the prefills' rows into slices, and returns each slice's runs for `score_prompts`."""
    runs_by_slice = defaultdict(list)
    listed = 0
    for first_row, num_tokens, _ in prefills:
        row = first_row
        while rows_left := first_row + num_tokens - row:
            slice_index, index_in_slice = divmod(listed, slice_rows)
            row_count = min(rows_left, SPAN_TOKENS, slice_rows - index_in_slice)
            runs_by_slice[slice_index].append((row, row_count, index_in_slice))
            row += row_count
            listed += row_count
    run_lists = list(runs_by_slice.values())
    runs = device.upload(np.concatenate(run_lists, dtype=np.int32))
    return list(torch.split(runs, [len(run_list) for run_list in run_lists]))


class Indexer:
    """Rows are scored a slice at a time, so that their grades take bounded memory."""

    def __init__(
        self, node: ops.Indexer, kv: PagedKv, loader: DeviceWeights, max_positions: int
    ) -> None:
        self._node = node
        self._kv = kv
        self._device = loader.device
        self._max_positions = max_positions
        self._cos_sin = loader.rope_table(node.rope)
        self._norm_weight = loader.floats(node.key_norm.weight)
        self._norm_bias = loader.floats(node.key_norm.bias)
        self._tile = indexer_tile(self._device.dtype_name)

    def __call__(
        self, batch: DeviceBatch, queries: Tensor, keys: Tensor, head_weights: Tensor
    ) -> Tensor:
        top_k = self._node.top_k
        queries = self._rope_and_cache(batch, queries, keys)
        picks = self._device.empty(len(queries), top_k, dtype=torch.int32)
        scoring_arguments = self._scoring_arguments(batch, queries, head_weights)
        if batch.host_prefills:
            self._pick_for_prompts(picks, batch, scoring_arguments)
        if len(batch.decodes):
            self._pick_for_replies(picks, batch, scoring_arguments)
        return picks

    def _pick_for_prompts(
        self, picks: Tensor, batch: DeviceBatch, scoring_arguments: dict[str, Any]
    ) -> None:
        device = self._device
        parts = cut_prompts(device, batch.host_prefills, self._node.top_k)
        if parts.sparse_rows is None:
            return
        count = len(parts.sparse_rows) // 2
        longest = max(part.start + part.num_tokens for part in parts.sparse)
        grades, candidates = self._scratch(count, longest)
        slice_rows, width = grades.shape
        for index, runs in enumerate(_plan_runs(device, parts.sparse, slice_rows)):
            device.launch(
                score_prompts,
                (cdiv(longest, self._tile.columns), len(runs)),
                grades=grades,
                runs=runs,
                width=width,
                **scoring_arguments,
            )
            listed = range(index * slice_rows, min((index + 1) * slice_rows, count))
            pick_best(
                device,
                picks,
                grades=grades,
                candidates=candidates,
                positions=batch.positions,
                listed_rows=parts.sparse_rows,
                listed=listed,
            )

    def _pick_for_replies(
        self, picks: Tensor, batch: DeviceBatch, scoring_arguments: dict[str, Any]
    ) -> None:
        """A CUDA graph serves any positions, so each row has room for the longest sequence."""
        device = self._device
        count = len(batch.decodes) // 2
        grades, candidates = self._scratch(count, self._max_positions)
        slice_rows, width = grades.shape
        for first in range(0, count, slice_rows):
            listed = range(first, min(first + slice_rows, count))
            programs_per_row = max(
                cdiv(_PROGRAMS_PER_SM * device.sm_count, len(listed)), _MIN_PROGRAMS_PER_REPLY_ROW
            )
            device.launch(
                score_replies,
                (len(listed), min(programs_per_row, cdiv(width, self._tile.columns))),
                grades=grades,
                listed_rows=batch.decodes,
                first_listed=first,
                width=width,
                top_k=self._node.top_k,
                **scoring_arguments,
            )
            pick_best(
                device,
                picks,
                grades=grades,
                candidates=candidates,
                positions=batch.positions,
                listed_rows=batch.decodes,
                listed=listed,
            )

    def _scratch(self, rows: int, positions: int) -> tuple[Tensor, Tensor]:
        """Returns room for the grades and the candidates of one slice of these rows."""
        shape = attention_sizes.index_slice_shape(rows, positions)
        grades, candidates = self._device.empty(2, *shape, dtype=torch.int32)
        return grades, candidates

    def _scoring_arguments(
        self, batch: DeviceBatch, queries: Tensor, head_weights: Tensor
    ) -> dict[str, Any]:
        """Returns what the kernels for prompts and for replies both take."""
        node = self._node
        kv = self._kv
        page_stride, _, _, slot_stride, _ = kv.cache.stride()
        return {
            "queries": queries,
            "head_weights": head_weights,
            "cache": kv.cache,
            "positions": batch.positions,
            "table_starts": batch.table_starts[kv.group_index],
            "tables": batch.tables,
            "HEADS": node.heads,
            "DIM": node.head_dim,
            "PAGE_STRIDE": page_stride,
            "SLOT_STRIDE": slot_stride,
            "NATIVE_FP8": self._device.has_fp8,
            "PRECISION": self._device.dot_precision,
            "HEAD_BLOCK": next_power_of_2(node.heads, at_least=MIN_DOT_SIZE),
            "DIM_BLOCK": next_power_of_2(node.head_dim, at_least=MIN_DOT_SIZE),
            "KEY_BLOCK": self._tile.columns,
            "num_warps": self._tile.warps,
            "num_stages": self._tile.stages,
        }

    def _rope_and_cache(self, batch: DeviceBatch, queries: Tensor, keys: Tensor) -> Tensor:
        """Caches the keys, and returns the rotated queries as [row, head, dim]."""
        node = self._node
        kv = self._kv
        rows = len(queries)
        out = self._device.empty(rows, node.heads, node.head_dim)
        vector_block = vectors_per_program(node.head_dim)
        page_stride, _, _, slot_stride, _ = kv.cache.stride()
        self._device.launch(
            rope_and_cache_index_keys,
            (cdiv(rows * (node.heads + 1), vector_block),),
            out=out,
            cache=kv.cache,
            queries=queries,
            keys=keys,
            norm_weight=self._norm_weight,
            norm_bias=self._norm_bias,
            cos_sin=self._cos_sin,
            positions=batch.positions,
            table_starts=batch.table_starts[kv.group_index],
            tables=batch.tables,
            rows=rows,
            eps=float(node.key_norm.eps),
            HEADS=node.heads,
            DIM=node.head_dim,
            ROPE_PAIRS=len(node.rope.frequencies),
            PAGE_STRIDE=page_stride,
            SLOT_STRIDE=slot_stride,
            VECTOR_BLOCK=vector_block,
            DIM_BLOCK=next_power_of_2(node.head_dim),
        )
        return out
