"""The one pass over all logits: it turns them into scores, and summarizes each group of tokens."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.sampling import sizes
from kvrelay.kernels.cuda.sampling.state import COUNT_SHIFT, IS_STOP_TOKEN, ONE_USE, SlotStates
from kvrelay.kernels.cuda.sampling.tasks import (
    DEPTH,
    FREQUENCY_PENALTY,
    HAS_BIAS,
    HAS_PENALTIES,
    LOGIT_ROW,
    MASK_ROW,
    MAY_STOP_FROM,
    NEXT_TOKEN,
    PRESENCE_PENALTY,
    REPETITION_PENALTY,
    SCALE,
    SCORE_ROW,
    SLOT,
    TASK_WORDS,
    load_float,
)
from kvrelay.kernels.cuda.tiles import cdiv

INFINITY = tl.constexpr(float("inf"))
GROUP_TOKENS = tl.constexpr(sizes.GROUP_TOKENS)

# A task's summary is [field, group], in float32, which holds small integers exactly.
SUMMARY_FIELDS = tl.constexpr(sizes.SUMMARY_FIELDS)
MAXIMUM = tl.constexpr(0)  # the best score; infinite if a logit is NaN or +inf
MASS = tl.constexpr(1)  # the mass, with the group's own maximum as the peak; not if greedy
BEST_OFFSET = tl.constexpr(2)  # where in the group the first best score is; only if greedy
IS_LAST_RESORT = tl.constexpr(3)  # 1 if min_tokens bars all that the mask allows in the group
LISTED = tl.constexpr(4)  # room for a list of groups, for the kernels that read the summary

_PROGRAM_GROUPS = 32


@triton.jit
def weigh(scores, peak, scale):
    return tl.exp2((scores - peak) * scale)


@triton.jit
def _penalize(scores, entries, token, task):
    """Applies the three penalties. `entries` are the tokens' entries in the slot's counts."""
    # The rows before this one hold the draft tokens that it takes to be right.
    for rows_back in range(1, tl.load(task + DEPTH) + 1):
        draft = tl.load(task - rows_back * TASK_WORDS + NEXT_TOKEN)
        entries += tl.where(token == draft, ONE_USE, 0)

    # The repetition penalty covers the prompt too. The other two cover only the reply.
    repetition = load_float(task + REPETITION_PENALTY)
    is_seen = entries > IS_STOP_TOKEN
    scores = tl.where(
        is_seen, tl.where(scores > 0, scores / repetition, scores * repetition), scores
    )
    count = (entries >> COUNT_SHIFT).to(tl.float32)
    cost = load_float(task + FREQUENCY_PENALTY) * count + load_float(task + PRESENCE_PENALTY)
    return tl.where(count > 0, scores - cost, scores)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _summarize(
    summaries,
    kept_scores,
    logits,
    positions,
    tasks,
    masks,
    counts,
    biases,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    PROGRAM_GROUPS: tl.constexpr,
):
    """Grid: (tasks, blocks of groups)

    summaries: [task, field, GROUPS]
    kept_scores: [score row, VOCAB]
    masks: [mask row, word], with a bit for each token, from the lowest bit on
    counts, biases: [slot, VOCAB]
    """
    task = tasks + tl.program_id(0) * TASK_WORDS
    summary = summaries + tl.program_id(0).to(tl.int64) * (SUMMARY_FIELDS * GROUPS)
    group = tl.program_id(1) * PROGRAM_GROUPS + tl.arange(0, PROGRAM_GROUPS)
    offset = tl.arange(0, GROUP_TOKENS)[None, :]
    token = group[:, None] * GROUP_TOKENS + offset
    in_vocab = token < VOCAB

    row = tl.load(task + LOGIT_ROW).to(tl.int64)
    values = tl.load(logits + row * VOCAB + token, in_vocab, -INFINITY).to(tl.float32)
    is_sound = values < INFINITY  # This is false for NaN too.
    allowed_values = tl.where(is_sound, values, -INFINITY)
    mask_row = tl.load(task + MASK_ROW)
    if mask_row >= 0:
        words = tl.load(masks + mask_row * ((VOCAB + 31) // 32) + (token >> 5), in_vocab, 0)
        allowed_values = tl.where(((words >> (token & 31)) & 1) != 0, allowed_values, -INFINITY)

    scores = allowed_values
    slot_start = tl.load(task + SLOT).to(tl.int64) * VOCAB
    if tl.load(task + HAS_BIAS) != 0:
        scores += tl.load(biases + slot_start + token, in_vocab, 0.0)
    if tl.load(task + HAS_PENALTIES) != 0:
        scores = _penalize(scores, tl.load(counts + slot_start + token, in_vocab, 0), token, task)

    is_last_resort = tl.zeros([PROGRAM_GROUPS], tl.float32)
    if tl.load(positions + row) + 1 < tl.load(task + MAY_STOP_FROM):
        is_stop_token = (tl.load(counts + slot_start + token, in_vocab, 0) & IS_STOP_TOKEN) != 0
        scores = tl.where(is_stop_token, -INFINITY, scores)
        if mask_row >= 0:
            # A finished grammar allows only EOS, and that outranks min_tokens. Whether another
            # group has a token is not known here, so an emptied group offers its plain logits.
            is_last_resort = (tl.max(scores, 1) == -INFINITY).to(tl.float32)
            scores = tl.where(is_last_resort[:, None] > 0, allowed_values, scores)
    tl.store(summary + IS_LAST_RESORT * GROUPS + group, is_last_resort)

    scores = tl.where(is_sound, scores, INFINITY)
    maxima = tl.max(scores, 1)
    tl.store(summary + MAXIMUM * GROUPS + group, maxima)

    scale = load_float(task + SCALE)
    if scale > 0:
        masses = tl.sum(weigh(scores, maxima[:, None], scale), 1)
        tl.store(summary + MASS * GROUPS + group, tl.where(maxima > -INFINITY, masses, 0.0))
    else:
        best_offset = tl.min(tl.where(scores == maxima[:, None], offset, GROUP_TOKENS), 1)
        tl.store(summary + BEST_OFFSET * GROUPS + group, best_offset.to(tl.float32))

    score_row = tl.load(task + SCORE_ROW)
    if score_row >= 0:
        tl.store(kept_scores + score_row.to(tl.int64) * VOCAB + token, scores, in_vocab)


@triton.jit
def load_field(summary, FIELD: tl.constexpr, other, VOCAB: tl.constexpr, GROUPS: tl.constexpr):
    """Loads one field of every group. Groups beyond the vocabulary get `other`."""
    group = tl.arange(0, GROUPS)
    return tl.load(summary + FIELD * GROUPS + group, group * GROUP_TOKENS < VOCAB, other)


def summarize(
    device: Device,
    logits: Tensor,
    *,
    positions: Tensor,
    tasks: Tensor,
    masks: Tensor,
    states: SlotStates,
    kept_scores: Tensor,
) -> Tensor:
    """Returns each task's summary, and fills in the scores of the tasks that keep theirs."""
    vocab_size = logits.shape[1]
    num_tasks = tasks.shape[0]
    groups = sizes.num_groups(vocab_size)
    program_groups = min(groups, _PROGRAM_GROUPS)
    summaries = device.empty(num_tasks, sizes.SUMMARY_FIELDS, groups, dtype=torch.float32)
    device.launch(
        _summarize,
        (num_tasks, cdiv(vocab_size, program_groups * sizes.GROUP_TOKENS)),
        summaries=summaries,
        kept_scores=kept_scores,
        logits=logits,
        positions=positions,
        tasks=tasks,
        masks=masks,
        counts=states.counts,
        biases=states.biases,
        VOCAB=vocab_size,
        GROUPS=groups,
        PROGRAM_GROUPS=program_groups,
        num_warps=8,
    )
    return summaries
