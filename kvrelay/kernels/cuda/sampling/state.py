"""What the device remembers of each slot's sequence, and the kernels that keep it up to date."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.sampling.tasks import DEPTH, HAS_PENALTIES, NEXT_TOKEN, SLOT, TASK_WORDS
from kvrelay.kernels.cuda.tiles import cdiv

# A token's entry in `counts` has two flags, and above them how often the reply has the token.
IS_STOP_TOKEN = tl.constexpr(1)
IS_IN_PROMPT = tl.constexpr(2)
COUNT_SHIFT = tl.constexpr(2)
ONE_USE = tl.constexpr(1 << COUNT_SHIFT.value)

_BLOCK = 1024


@triton.jit(do_not_specialize=["slot"])
def _clear_slot(counts, biases, slot, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: (blocks of the vocabulary,)"""
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = slot.to(tl.int64) * VOCAB + token
    tl.store(counts + index, 0, token < VOCAB)
    tl.store(biases + index, 0.0, token < VOCAB)


@triton.jit(do_not_specialize=["slot", "prompt_end", "reply_end", "stops_end", "biased_end"])
def _fill_slot(
    counts,
    biases,
    entries,
    slot,
    prompt_end,
    reply_end,
    stops_end,
    biased_end,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Enters a sequence's tokens into a cleared slot.

    Grid: (blocks of the entries up to `biased_end`,)
    entries: the prompt, the reply, the stop tokens, the biased tokens, and those tokens' biases
    """
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(entries + entry, entry < biased_end, -1)
    is_token = (token >= 0) & (token < VOCAB)
    index = slot.to(tl.int64) * VOCAB + token

    is_in_reply = (entry >= prompt_end) & (entry < reply_end)
    is_biased = entry >= stops_end
    flag = tl.where(entry < prompt_end, IS_IN_PROMPT, IS_STOP_TOKEN)
    tl.atomic_or(counts + index, flag, is_token & ~is_in_reply & ~is_biased, sem="relaxed")
    tl.atomic_add(counts + index, ONE_USE, is_token & is_in_reply, sem="relaxed")

    bias = tl.load(entries + entry + (biased_end - stops_end), is_token & is_biased, 0)
    tl.store(biases + index, bias.to(tl.float32, bitcast=True), is_token & is_biased)


@triton.jit(do_not_specialize_on_alignment=["last_sampled", "num_rejected"])
def _accept(last_sampled, num_rejected, counts, ids, tasks, VOCAB: tl.constexpr):
    """Walks each sequence's sampled rows, and takes their tokens up to the first wrong draft.

    Grid: (rows,). Only the program of a sequence's first sampled row works.
    """
    row = tl.program_id(0)
    task = tasks + row * TASK_WORDS
    if tl.load(task + DEPTH) == 0:
        slot = tl.load(task + SLOT)
        has_penalties = tl.load(task + HAS_PENALTIES) != 0
        slot_counts = counts + slot.to(tl.int64) * VOCAB

        token = tl.load(ids + row)
        draft = tl.load(task + NEXT_TOKEN)
        while (draft >= 0) & (token == draft):
            tl.atomic_add(slot_counts + token, ONE_USE, has_penalties, sem="relaxed")
            row += 1
            token = tl.load(ids + row)
            draft = tl.load(tasks + row * TASK_WORDS + NEXT_TOKEN)

        token = tl.maximum(token, 0)  # The next step embeds this, even after an invalid row.
        tl.atomic_add(slot_counts + token, ONE_USE, has_penalties, sem="relaxed")
        tl.store(last_sampled + slot, token)

        last_accepted_row = row
        while draft >= 0:
            row += 1
            draft = tl.load(tasks + row * TASK_WORDS + NEXT_TOKEN)
        tl.store(num_rejected + slot, row - last_accepted_row)


class SlotStates:
    """Each slot's token counts and biases, and the outcome of its last step.

    A slot's counts and biases are read only if its task says so. So a sequence that needs neither
    leaves them as they are.
    """

    def __init__(
        self, device: Device, vocab_size: int, last_sampled: Tensor, num_rejected: Tensor
    ) -> None:
        self._device = device
        self._vocab_size = vocab_size
        self._last_sampled = last_sampled
        self._num_rejected = num_rejected
        self.counts = device.empty(len(last_sampled), vocab_size, dtype=torch.int32)
        self.biases = device.empty(len(last_sampled), vocab_size, dtype=torch.float32)

    def overwrite(
        self,
        slot: int,
        *,
        prompt: Sequence[int],
        reply: Sequence[int],
        stop_tokens: npt.NDArray[np.integer],
        biased_tokens: npt.NDArray[np.integer],
        biases: npt.NDArray[np.floating],
    ) -> None:
        self._device.launch(
            _clear_slot,
            (cdiv(self._vocab_size, _BLOCK),),
            counts=self.counts,
            biases=self.biases,
            slot=slot,
            VOCAB=self._vocab_size,
            BLOCK=_BLOCK,
        )
        parts = [np.asarray(part, np.int32) for part in (prompt, reply, stop_tokens, biased_tokens)]
        prompt_end, reply_end, stops_end, biased_end = np.cumsum(list(map(len, parts))).tolist()
        if not biased_end:
            return
        entries = np.concatenate([*parts, biases.astype(np.float32).view(np.int32)])
        self._device.launch(
            _fill_slot,
            (cdiv(biased_end, _BLOCK),),
            counts=self.counts,
            biases=self.biases,
            entries=self._device.upload(entries),
            slot=slot,
            prompt_end=prompt_end,
            reply_end=reply_end,
            stops_end=stops_end,
            biased_end=biased_end,
            VOCAB=self._vocab_size,
            BLOCK=_BLOCK,
        )

    def accept(self, ids: Tensor, tasks: Tensor) -> None:
        """Verifies the drafts, and records the tokens that each sequence has gained."""
        self._device.launch(
            _accept,
            (ids.shape[0],),
            last_sampled=self._last_sampled,
            num_rejected=self._num_rejected,
            counts=self.counts,
            ids=ids,
            tasks=tasks,
            VOCAB=self._vocab_size,
            num_warps=1,
        )
