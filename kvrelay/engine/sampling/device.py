"""The rule of sampler.py, for all of a step's rows at once, on the device that holds the logits.

The host knows neither the rows' positions nor their latest tokens when it launches a step. So all
that depends on those is decided on the device, and nothing here waits for it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kvrelay.engine.request import Sampling, Token
from kvrelay.engine.sampling.sampler import GREEDY_BELOW, bias_arrays, stop_token_array
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.sampling.logprobs import logprobs
from kvrelay.kernels.cuda.sampling.pick import pick
from kvrelay.kernels.cuda.sampling.sizes import mask_bytes
from kvrelay.kernels.cuda.sampling.state import SlotStates
from kvrelay.kernels.cuda.sampling.summarize import summarize
from kvrelay.kernels.cuda.sampling.tasks import TASK

Ints = npt.NDArray[np.int32]
_Tasks = npt.NDArray[np.void]

_LOG2_E = math.log2(math.e)
_MAX_INT32 = (1 << 31) - 1
_MASK_32 = (1 << 32) - 1
_NO_LOGPROBS = -1
# A logit of each type has this many bits of 0 at its low end, once it is a float32.
_SPARE_BITS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}


@dataclass(frozen=True)
class LogitRows:
    """Each array has an entry for each row of the logits. A sequence's rows are neighbours."""

    slots: Ints
    # This is 0 for a sequence's first sampled row, and j for the row after its j-th draft token.
    # It is -1 for a row that gives only prompt logprobs.
    depths: Ints
    # This is the prompt token or the draft token that follows. A last sampled row has -1.
    next_tokens: Ints


@dataclass(frozen=True)
class _Logprobs:
    """Each field has an entry for each row that reports logprobs."""

    rows: list[int]
    num_top: list[int]
    pairs: Tensor  # as the `logprobs` kernel returns them


class DeviceTokens:
    """A step's tokens. They may be read only after a later device event has been waited for."""

    def __init__(self, ids: Tensor, reported: _Logprobs | None) -> None:
        self._ids = ids
        self._reported = reported

    def ids(self) -> Ints:
        """Returns each row's token, or -1 if its logits were not finite or no token was allowed."""
        return self._ids.numpy()

    def with_logprobs(self) -> dict[int, Token]:
        """Returns, by row, the tokens of the valid rows that report logprobs."""
        reported = self._reported
        if reported is None:
            return {}
        ids = self.ids().tolist()
        all_pairs = reported.pairs.numpy()
        return {
            row: _token_with_logprobs(ids[row], pairs[: 1 + num_top].tolist())
            for row, num_top, pairs in zip(reported.rows, reported.num_top, all_pairs, strict=True)
            if ids[row] >= 0
        }


class DeviceSampler:
    """Samples the sequences that hold the batch's slots, and verifies their draft tokens.

    After each step, `last_sampled` has each sampled sequence's last token, and `num_rejected` has
    how many of its drafts were not accepted. Both are int32, with an entry for each slot.
    """

    def __init__(
        self, device: Device, vocab_size: int, last_sampled: Tensor, num_rejected: Tensor
    ) -> None:
        self._device = device
        self._vocab_size = vocab_size
        self._states = SlotStates(device, vocab_size, last_sampled, num_rejected)
        num_slots = len(last_sampled)
        self._plain_task = _plain_task()
        self._slot_tasks = np.repeat(self._plain_task, num_slots)
        self._num_top_logprobs = np.full(num_slots, _NO_LOGPROBS, np.int32)
        self._num_top_prompt_logprobs = np.zeros(num_slots, np.int32)
        # A step that needs no masks or no scores passes these, so that it needs no other kernel.
        self._no_masks = device.empty(1, dtype=torch.int32)
        self._no_scores = device.empty(1, vocab_size, dtype=torch.float32)

    def admit(
        self, slot: int, sampling: Sampling, prompt_length: int, tokens: Sequence[int]
    ) -> None:
        """Gives a slot to a sequence. `tokens` are its prompt and its reply so far."""
        task = self._plain_task.copy()
        if sampling.temperature >= GREEDY_BELOW:
            _set_random_sampling(task[0], sampling, self._vocab_size)
        is_too_short_to_stop = len(tokens) - prompt_length < sampling.min_tokens
        bars_stop_tokens = is_too_short_to_stop and bool(sampling.stop_token_ids)
        if bars_stop_tokens:
            task["may_stop_from"] = min(prompt_length + sampling.min_tokens, _MAX_INT32)
        if sampling.has_penalties or sampling.logit_bias or bars_stop_tokens:
            _set_adjustments(task[0], sampling)
            biased_tokens, biases = bias_arrays(sampling)
            self._states.overwrite(
                slot,
                prompt=tokens[:prompt_length] if sampling.repetition_penalty != 1 else (),
                reply=tokens[prompt_length:] if sampling.has_penalties else (),
                stop_tokens=stop_token_array(sampling),
                biased_tokens=biased_tokens,
                biases=biases,
            )
        self._slot_tasks[slot] = task[0]

        num_top = _NO_LOGPROBS if sampling.logprobs is None else sampling.logprobs
        self._num_top_logprobs[slot] = min(num_top, self._vocab_size)
        self._num_top_prompt_logprobs[slot] = min(sampling.prompt_logprobs or 0, self._vocab_size)

    def launch(
        self,
        logits: Tensor,
        positions: Tensor,
        rows: LogitRows,
        masks: Mapping[int, npt.NDArray[np.uint8]],
    ) -> DeviceTokens:
        """Starts to sample. A row's token will stand one place after its entry in `positions`.

        `masks` is by row. A mask has a bit for each token, from the lowest bit of each byte on.
        """
        device = self._device
        num_rows = len(rows.slots)
        shape = (num_rows, self._vocab_size)
        if logits.shape != shape:
            raise ValueError(f"The logits have the shape {tuple(logits.shape)}, and not {shape}.")
        if not num_rows:
            return DeviceTokens(torch.empty(0, dtype=torch.int32), None)
        logits = logits.contiguous()
        spare_bits = _SPARE_BITS[logits.dtype]

        host_tasks = self._row_tasks(rows, spare_bits)
        kept_scores = self._allocate_scores(host_tasks)
        device_masks = self._upload_masks(host_tasks, masks)
        num_top = np.where(
            rows.depths < 0,
            self._num_top_prompt_logprobs.take(rows.slots),
            self._num_top_logprobs.take(rows.slots),
        )
        (logprob_rows,) = (num_top != _NO_LOGPROBS).nonzero()
        words = _as_words(host_tasks)
        if len(logprob_rows):
            num_top = num_top[logprob_rows]
            logprob_tasks = self._logprob_tasks(logprob_rows, num_top, spare_bits)
            words = np.concatenate([words, _as_words(logprob_tasks)])
        tasks = device.upload(words)

        summaries = summarize(
            device,
            logits,
            positions=positions,
            tasks=tasks,
            masks=device_masks,
            states=self._states,
            kept_scores=kept_scores,
        )
        ids = pick(
            device,
            num_rows,
            summaries=summaries,
            kept_scores=kept_scores,
            positions=positions,
            tasks=tasks,
        )
        self._states.accept(ids, tasks)

        reported = None
        if len(logprob_rows):
            pairs = logprobs(
                device,
                logits,
                ids=ids,
                summaries=summaries,
                tasks=tasks,
                max_top=int(num_top.max()),
            )
            reported = _Logprobs(logprob_rows.tolist(), num_top.tolist(), device.download(pairs))
        return DeviceTokens(device.download(ids), reported)

    def warm_up(self, dtype: torch.dtype | None = None) -> None:
        """Compiles every kernel, for logits of this type or else of the device's.

        It uses slot 0, so call it before any sequence is admitted.
        """
        sampling = Sampling(max_tokens=1, repetition_penalty=2.0, logprobs=0)
        self.admit(0, sampling, prompt_length=1, tokens=(0,))
        logits = self._device.zeros(1, self._vocab_size, dtype=dtype or self._device.dtype)
        zero = np.zeros(1, np.int32)
        rows = LogitRows(slots=zero, depths=zero, next_tokens=zero - 1)
        self.launch(logits, self._device.upload(zero), rows, masks={})

    def _row_tasks(self, rows: LogitRows, spare_bits: int) -> _Tasks:
        tasks = self._slot_tasks.take(rows.slots)
        is_prompt_row = rows.depths < 0
        if is_prompt_row.any():
            tasks[is_prompt_row] = self._plain_task
        tasks["logit_row"] = np.arange(len(tasks))
        tasks["slot"] = rows.slots
        tasks["depth"] = rows.depths
        tasks["next_token"] = rows.next_tokens
        tasks["spare_bits"] = np.where(tasks["has_bias"] | tasks["has_penalties"], 0, spare_bits)
        return tasks

    def _logprob_tasks(self, rows: npt.NDArray[np.intp], num_top: Ints, spare_bits: int) -> _Tasks:
        tasks = np.repeat(self._plain_task, len(rows))
        tasks["logit_row"] = rows
        tasks["spare_bits"] = spare_bits
        tasks["scale"] = _LOG2_E
        tasks["top_k"] = num_top
        return tasks

    def _allocate_scores(self, tasks: _Tasks) -> Tensor:
        """Gives a row of scores to each task that samples at random."""
        (random_rows,) = tasks["scale"].nonzero()
        if not len(random_rows):
            return self._no_scores
        tasks["score_row"][random_rows] = np.arange(len(random_rows))
        return self._device.empty(len(random_rows), self._vocab_size, dtype=torch.float32)

    def _upload_masks(self, tasks: _Tasks, masks: Mapping[int, npt.NDArray[np.uint8]]) -> Tensor:
        """Tells each masked task which of the uploaded masks is its own."""
        if not masks:
            return self._no_masks
        tasks["mask_row"][list(masks)] = np.arange(len(masks))
        # The reshape refuses masks of a wrong size, which the kernel would read beyond.
        stacked = np.array(list(masks.values())).reshape(len(masks), mask_bytes(self._vocab_size))
        return self._device.upload(stacked.view(np.int32))


def _plain_task() -> _Tasks:
    """Returns a table of one task, which takes the best of the logits as they are."""
    task = np.zeros(1, TASK)
    task["mask_row"] = -1
    task["score_row"] = -1
    return task


def _set_random_sampling(task: np.void, sampling: Sampling, vocab_size: int) -> None:
    log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
    task["scale"] = _LOG2_E / sampling.temperature
    task["min_p_gap"] = -log_min_p * sampling.temperature
    task["top_k"] = sampling.top_k if 0 < sampling.top_k < vocab_size else 0
    task["top_p"] = sampling.top_p
    task["seed_low"] = sampling.seed & _MASK_32
    task["seed_high"] = (sampling.seed >> 32) & _MASK_32


def _set_adjustments(task: np.void, sampling: Sampling) -> None:
    task["has_bias"] = bool(sampling.logit_bias)
    task["has_penalties"] = sampling.has_penalties
    task["repetition_penalty"] = sampling.repetition_penalty
    task["presence_penalty"] = sampling.presence_penalty
    task["frequency_penalty"] = sampling.frequency_penalty


def _as_words(tasks: _Tasks) -> Ints:
    return tasks.view(np.int32).reshape(len(tasks), -1)


def _token_with_logprobs(token: int, pairs: list[list[float]]) -> Token:
    (rank, logprob), *top_pairs = pairs
    top_pairs.sort(key=lambda pair: (-pair[1], pair[0]))
    top = tuple((int(top_id), top_logprob) for top_id, top_logprob in top_pairs)
    return Token(token, logprob, top, rank=int(rank))
