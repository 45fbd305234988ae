"""Picks each row's token from its summary: greedily, or at random under min-p, top-k and top-p."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.sampling.cutoff import (
    ROW_WARPS,
    find_cutoff,
    find_floor,
    list_groups,
    load_tile,
)
from kvrelay.kernels.cuda.sampling.summarize import (
    BEST_OFFSET,
    GROUP_TOKENS,
    INFINITY,
    IS_LAST_RESORT,
    LISTED,
    MASS,
    MAXIMUM,
    SUMMARY_FIELDS,
    load_field,
    weigh,
)
from kvrelay.kernels.cuda.sampling.tasks import (
    DEPTH,
    MIN_P_GAP,
    NEXT_TOKEN,
    SCALE,
    SCORE_ROW,
    SEED_HIGH,
    SEED_LOW,
    SPARE_BITS,
    TASK_WORDS,
    TOP_K,
    TOP_P,
    load_float,
)

_TILE_GROUPS = 128  # how many listed groups a program reads at once
_LOWEST_FINITE = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _split_mix_64(state):
    state += 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit
def _uniform(task, position):
    """Returns the host sampler's `uniform(seed, position)`, bit for bit."""
    seed_low = tl.load(task + SEED_LOW).to(tl.uint32, bitcast=True).to(tl.uint64)
    seed_high = tl.load(task + SEED_HIGH).to(tl.uint32, bitcast=True).to(tl.uint64)
    bits = _split_mix_64(_split_mix_64((seed_high << 32) | seed_low) + position.to(tl.uint64))
    return (bits >> 12).to(tl.float64) * 2.0**-52


@triton.jit
def _first_past(weights, point, SIZE: tl.constexpr):
    """Returns the first index at which the weights' running sum is past the point."""
    index = tl.arange(0, SIZE)
    # A parallel sum may step up where a weight is 0, and rounding may leave no sum past the point.
    has_weight = weights > 0
    first = tl.min(tl.where(has_weight & (tl.cumsum(weights, 0) > point), index, SIZE), 0)
    last = tl.max(tl.where(has_weight, index, 0), 0)
    return tl.minimum(first, last)


@triton.jit
def _masses_from(
    cutoff,
    row_scores,
    summary,
    num_listed,
    maxima,
    peak,
    scale,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Returns each group's mass at or above the cut-off. This overwrites the summary's masses."""
    masses = summary + MASS * GROUPS
    tl.debug_barrier()  # Other warps may still be reading the masses.
    for first in range(0, num_listed, TILE):
        group, scores = load_tile(
            row_scores, summary + LISTED * GROUPS, first, num_listed, VOCAB, TILE
        )
        weights = tl.where(scores >= cutoff, weigh(scores, peak, scale), 0.0)
        tl.store(masses + group, tl.sum(weights, 1), group * GROUP_TOKENS < VOCAB)
    tl.debug_barrier()
    return tl.load(masses + tl.arange(0, GROUPS), maxima >= cutoff, 0.0)


@triton.jit
def _draw(
    row_scores,
    summary,
    task,
    position,
    maxima,
    peak,
    scale,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Returns the token at which the running sum of the kept weights passes the random point."""
    masses = load_field(summary, MASS, 0.0, VOCAB, GROUPS) * weigh(maxima, peak, scale)
    min_p_gap = load_float(task + MIN_P_GAP)
    top_k = tl.load(task + TOP_K).to(tl.float32)
    top_p = load_float(task + TOP_P)
    cutoff = tl.maximum(peak - min_p_gap, _LOWEST_FINITE)

    cuts_before_top_p = (min_p_gap < INFINITY) | (top_k > 0)
    if cuts_before_top_p | (top_p < 1):
        spare_bits = tl.load(task + SPARE_BITS)
        listed = summary + LISTED * GROUPS
        if top_k > 0:
            cutoff = tl.maximum(cutoff, find_floor(maxima, None, top_k, peak, scale))
        nucleus_mass = top_p * tl.sum(masses, 0)
        if not cuts_before_top_p:
            cutoff = tl.maximum(cutoff, find_floor(maxima, masses, nucleus_mass, peak, scale))
        num_listed = list_groups(listed, maxima >= cutoff, GROUPS)

        if top_k > 0:
            cutoff = find_cutoff(
                row_scores, listed, num_listed, top_k, cutoff, peak, None, spare_bits, VOCAB, TILE
            )
        if top_p < 1:
            if cuts_before_top_p:
                masses = _masses_from(
                    cutoff,
                    row_scores,
                    summary,
                    num_listed,
                    maxima,
                    peak,
                    scale,
                    VOCAB,
                    GROUPS,
                    TILE,
                )
                nucleus_mass = top_p * tl.sum(masses, 0)
            cutoff = find_cutoff(
                row_scores,
                listed,
                num_listed,
                nucleus_mass,
                cutoff,
                peak,
                scale,
                spare_bits,
                VOCAB,
                TILE,
            )
        masses = _masses_from(
            cutoff, row_scores, summary, num_listed, maxima, peak, scale, VOCAB, GROUPS, TILE
        )

    # In float32, a running sum would lose the unlikely tokens that come after a likely one.
    group_masses = masses.to(tl.float64)
    point = _uniform(task, position) * tl.sum(group_masses, 0)
    group = _first_past(group_masses, point, GROUPS)
    point -= tl.sum(tl.where(tl.arange(0, GROUPS) < group, group_masses, 0.0), 0)

    token = group * GROUP_TOKENS + tl.arange(0, GROUP_TOKENS)
    scores = tl.load(row_scores + token, token < VOCAB, -INFINITY)
    weights = tl.where(scores >= cutoff, weigh(scores, peak, scale), 0.0)
    return group * GROUP_TOKENS + _first_past(weights.to(tl.float64), point, GROUP_TOKENS)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _pick(
    ids,
    summaries,
    kept_scores,
    positions,
    tasks,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Grid: (rows,)"""
    row = tl.program_id(0)
    task = tasks + row * TASK_WORDS
    summary = summaries + row.to(tl.int64) * (SUMMARY_FIELDS * GROUPS)

    maxima = load_field(summary, MAXIMUM, -INFINITY, VOCAB, GROUPS)
    peak = tl.max(maxima, 0)
    is_valid = tl.abs(peak) < INFINITY
    is_last_resort = load_field(summary, IS_LAST_RESORT, 0.0, VOCAB, GROUPS) > 0
    preferred_maxima = tl.where(is_last_resort, -INFINITY, maxima)
    preferred_peak = tl.max(preferred_maxima, 0)
    if preferred_peak > -INFINITY:
        maxima = preferred_maxima
        peak = preferred_peak

    scale = load_float(task + SCALE)
    if not is_valid:
        token = tl.full([], -1, tl.int32)
    elif tl.load(task + DEPTH) < 0:
        token = tl.load(task + NEXT_TOKEN)
    elif scale > 0:
        row_scores = kept_scores + tl.load(task + SCORE_ROW).to(tl.int64) * VOCAB
        position = tl.load(positions + row) + 1
        token = _draw(row_scores, summary, task, position, maxima, peak, scale, VOCAB, GROUPS, TILE)
    else:
        group = tl.min(tl.where(maxima == peak, tl.arange(0, GROUPS), GROUPS), 0)
        token = group * GROUP_TOKENS + tl.load(summary + BEST_OFFSET * GROUPS + group).to(tl.int32)
    tl.store(ids + row, token)


def pick(
    device: Device,
    num_rows: int,
    *,
    summaries: Tensor,
    kept_scores: Tensor,
    positions: Tensor,
    tasks: Tensor,
) -> Tensor:
    """Returns each row's token, or -1 if its logits are not finite or no token is allowed."""
    groups = summaries.shape[2]
    ids = device.empty(num_rows, dtype=torch.int32)
    device.launch(
        _pick,
        (num_rows,),
        ids=ids,
        summaries=summaries,
        kept_scores=kept_scores,
        positions=positions,
        tasks=tasks,
        VOCAB=kept_scores.shape[1],
        GROUPS=groups,
        TILE=min(groups, _TILE_GROUPS),
        num_warps=ROW_WARPS,
    )
    return ids
