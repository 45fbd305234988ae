"""Finds a token's logprob and rank, and the top logprobs, from the model's own logits."""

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
    GROUP_TOKENS,
    INFINITY,
    LISTED,
    MASS,
    MAXIMUM,
    SUMMARY_FIELDS,
    load_field,
    weigh,
)
from kvrelay.kernels.cuda.sampling.tasks import (
    LOGIT_ROW,
    SCALE,
    SPARE_BITS,
    TASK_WORDS,
    TOP_K,
    load_float,
)

_TILE_GROUPS = 64  # how many listed groups a program reads at once


@triton.jit
def _count_above(value, row_logits, listed, num_listed, VOCAB: tl.constexpr, TILE: tl.constexpr):
    counts = tl.zeros([TILE, GROUP_TOKENS], tl.int32)
    for first in range(0, num_listed, TILE):
        _, values = load_tile(row_logits, listed, first, num_listed, VOCAB, TILE)
        counts += (values > value).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _count_before(is_counted):
    """Returns, for each token of a tile, how many counted tokens come before it."""
    ones = is_counted.to(tl.int32)
    in_group = tl.sum(ones, 1)
    return (tl.cumsum(in_group, 0) - in_group)[:, None] + tl.cumsum(ones, 1) - ones


@triton.jit
def _store_top(
    pairs,
    num_top,
    row_logits,
    listed,
    maxima,
    peak,
    log_sum,
    spare_bits,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Stores the id and the logprob of the likeliest tokens. The lowest ids win a tie."""
    wanted = num_top.to(tl.float32)
    floor = find_floor(maxima, None, wanted, peak, None)
    num_listed = list_groups(listed, maxima >= floor, GROUPS)
    cutoff = find_cutoff(
        row_logits, listed, num_listed, wanted, floor, peak, None, spare_bits, VOCAB, TILE
    )

    # The tokens above the cut-off come first. Those at the cut-off fill the places that are left.
    next_above = tl.zeros([], tl.int32)
    next_tied = _count_above(cutoff, row_logits, listed, num_listed, VOCAB, TILE)
    for first in range(0, num_listed, TILE):
        group, values = load_tile(row_logits, listed, first, num_listed, VOCAB, TILE)
        token = group[:, None] * GROUP_TOKENS + tl.arange(0, GROUP_TOKENS)[None, :]
        is_above = values > cutoff
        is_tied = values == cutoff
        place = tl.where(
            is_above, next_above + _count_before(is_above), next_tied + _count_before(is_tied)
        )
        is_top = (is_above | is_tied) & (place < num_top)
        tl.store(pairs + 2 * place, token.to(tl.float32), is_top)
        tl.store(pairs + 2 * place + 1, values - peak - log_sum, is_top)
        next_above += tl.sum(is_above.to(tl.int32))
        next_tied += tl.sum(is_tied.to(tl.int32))


@triton.jit(do_not_specialize=["first_task", "out_stride"])
def _logprobs(
    out,
    logits,
    ids,
    summaries,
    tasks,
    first_task,
    out_stride,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Grid: (logprob tasks,)"""
    task_index = first_task + tl.program_id(0)
    task = tasks + task_index * TASK_WORDS
    row = tl.load(task + LOGIT_ROW)
    token = tl.load(ids + row)
    if token >= 0:
        pairs = out + tl.program_id(0) * out_stride
        row_logits = logits + row.to(tl.int64) * VOCAB
        summary = summaries + task_index.to(tl.int64) * (SUMMARY_FIELDS * GROUPS)
        listed = summary + LISTED * GROUPS

        maxima = load_field(summary, MAXIMUM, -INFINITY, VOCAB, GROUPS)
        peak = tl.max(maxima, 0)
        masses = load_field(summary, MASS, 0.0, VOCAB, GROUPS)
        log_sum = tl.log(tl.sum(masses * weigh(maxima, peak, load_float(task + SCALE)), 0))

        value = tl.load(row_logits + token).to(tl.float32)
        num_listed = list_groups(listed, maxima > value, GROUPS)
        rank = 1 + _count_above(value, row_logits, listed, num_listed, VOCAB, TILE)
        tl.store(pairs, rank.to(tl.float32))
        tl.store(pairs + 1, value - peak - log_sum)

        num_top = tl.load(task + TOP_K)
        if num_top > 0:
            spare_bits = tl.load(task + SPARE_BITS)
            _store_top(
                pairs + 2,
                num_top,
                row_logits,
                listed,
                maxima,
                peak,
                log_sum,
                spare_bits,
                VOCAB,
                GROUPS,
                TILE,
            )


def logprobs(
    device: Device, logits: Tensor, *, ids: Tensor, summaries: Tensor, tasks: Tensor, max_top: int
) -> Tensor:
    """Returns [logprob task, 1 + max_top, 2], in float32. An invalid row's part is not written.

    A task's first pair is its token's rank and logprob. The others are the ids and logprobs of
    its top tokens, which are not in order.
    """
    num_rows, vocab_size = logits.shape
    num_tasks, _, groups = summaries.shape
    out = device.empty(num_tasks - num_rows, 1 + max_top, 2, dtype=torch.float32)
    device.launch(
        _logprobs,
        (num_tasks - num_rows,),
        out=out,
        logits=logits,
        ids=ids,
        summaries=summaries,
        tasks=tasks,
        first_task=num_rows,
        out_stride=out.stride(0),
        VOCAB=vocab_size,
        GROUPS=groups,
        TILE=min(groups, _TILE_GROUPS),
        num_warps=ROW_WARPS,
    )
    return out
