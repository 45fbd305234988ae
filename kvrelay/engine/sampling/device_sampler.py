"""The rule of sampler.py, for many rows at once, on the device that holds the logits.

What to launch is decided from the requests alone, so nothing here waits for the device.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kvrelay.engine.batch import SamplingMetadata
from kvrelay.engine.request import Sampling, Token
from kvrelay.engine.sampling.rows import Mask, MaskSource, PromptRow, Row
from kvrelay.engine.sampling.sampler import GREEDY_BELOW, bias_arrays, stop_token_array, uniform
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.sizes import SAMPLER_BATCH_ROWS

_Indices = npt.NDArray[np.integer]
_Amounts = npt.NDArray[np.floating]


class DeviceSampler:
    """Launches the sampling of every row at once, before any of a step's tokens is known."""

    is_lazy = False

    def __init__(self, device: Device, masks: MaskSource | None) -> None:
        self._device = device
        self._masks = masks

    def launch(self, logits: Tensor, rows: Sequence[Row]) -> "DeviceTokens":
        # The rows are taken a few at a time, which bounds the memory of their float64 copies.
        chunks = []
        for start in range(0, len(rows), SAMPLER_BATCH_ROWS):
            span = slice(start, start + SAMPLER_BATCH_ROWS)
            chunks.append(_RowChunk(self._device, logits[span], rows[span], self._masks))
        return DeviceTokens(chunks)


class DeviceTokens:
    """A step's tokens. Their ids can feed the next step before the host has seen them."""

    def __init__(self, chunks: Sequence["_RowChunk"]) -> None:
        self._chunks = chunks

    def ids_on_device(self) -> Tensor:
        """Each id is a real token, even for a row whose logits are not finite."""
        return torch.cat([chunk.ids for chunk in self._chunks])

    def token(self, index: int) -> Token | None:
        chunk, row = divmod(index, SAMPLER_BATCH_ROWS)
        return self._chunks[chunk].tokens[row]


class _Logprobs(NamedTuple):
    """Each tensor has an entry for every row."""

    sampled: Tensor
    ranks: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


class _Penalties:
    """The changes to all rows' logits, as indices into those rows laid end to end.

    No index appears twice in one kind of change, so each kind is one indexed assignment.
    """

    def __init__(self) -> None:
        self.biases: list[tuple[_Indices, _Amounts]] = []
        self.repetition: list[tuple[_Indices, _Amounts]] = []
        self.presence_and_frequency: list[tuple[_Indices, _Amounts]] = []
        self.banned: list[_Indices] = []

    def __bool__(self) -> bool:
        return bool(self.biases or self.repetition or self.banned)

    def add_row(self, metadata: SamplingMetadata, offset: int) -> None:
        sampling = metadata.sampling
        if sampling.logit_bias:
            tokens, biases = bias_arrays(sampling)
            self.biases.append((tokens + offset, biases))
        if sampling.has_penalties:
            history = np.array(metadata.history) + offset
            seen = np.unique(history)
            self.repetition.append((seen, np.full(len(seen), sampling.repetition_penalty)))
            generated, counts = np.unique(history[metadata.prompt_length :], return_counts=True)
            costs = sampling.frequency_penalty * counts + sampling.presence_penalty
            self.presence_and_frequency.append((generated, costs))
        if metadata.must_not_stop and sampling.stop_token_ids:
            self.banned.append(stop_token_array(sampling) + offset)


class _RowChunk:
    """Launches the sampling of some rows, and the download of the results."""

    def __init__(
        self, device: Device, logits: Tensor, rows: Sequence[Row], masks: MaskSource | None
    ) -> None:
        self._device = device
        self._num_top_logprobs = [_num_top_logprobs(row) for row in rows]
        sampled_rows = {i: row for i, row in enumerate(rows) if isinstance(row, SamplingMetadata)}
        prompt_tokens = {i: row.token for i, row in enumerate(rows) if isinstance(row, PromptRow)}

        best_scores, self.ids = logits.max(1)
        is_valid = best_scores.isfinite()
        scores = self._adjust(logits, sampled_rows, masks)
        if scores is not logits:
            best_scores, self.ids = scores.max(1)
            is_valid &= best_scores.isfinite()

        random_rows = {
            index: row
            for index, row in sampled_rows.items()
            if row.sampling.temperature >= GREEDY_BELOW
        }
        if random_rows:
            indices = self._integers(list(random_rows))
            shifted = scores[indices].double() - best_scores[indices, None]
            self.ids[indices] = self._sample_randomly(shifted, list(random_rows.values()))
        if prompt_tokens:
            indices = self._integers(list(prompt_tokens))
            self.ids[indices] = self._integers(list(prompt_tokens.values()))

        self._host_ids = device.download(self.ids)
        self._host_is_valid = device.download(is_valid)
        logprobs = self._logprobs(logits)
        self._host_logprobs = [device.download(tensor) for tensor in logprobs or ()]

    @cached_property
    def tokens(self) -> list[Token | None]:
        """This may be read only once the device has finished the downloads."""
        ids = self._host_ids.tolist()
        is_valid = self._host_is_valid.tolist()
        logprob_columns = [tensor.tolist() for tensor in self._host_logprobs]
        tokens: list[Token | None] = []
        for row, num_top in enumerate(self._num_top_logprobs):
            if not is_valid[row]:
                tokens.append(None)
            elif num_top is None:
                tokens.append(Token(ids[row]))
            else:
                logprob, rank, top_ids, top_logprobs = (column[row] for column in logprob_columns)
                top = tuple(zip(top_ids, top_logprobs, strict=True))[:num_top]
                tokens.append(Token(ids[row], logprob, top, rank=rank))
        return tokens

    def _integers(self, values: npt.ArrayLike) -> Tensor:
        return self._device.upload(np.array(values, np.int64))

    def _floats(self, values: npt.ArrayLike) -> Tensor:
        return self._device.upload(np.array(values, np.float64))

    def _joined(self, changes: list[tuple[_Indices, _Amounts]]) -> tuple[Tensor, Tensor]:
        indices, amounts = zip(*changes, strict=True)
        return self._integers(np.concatenate(indices)), self._floats(np.concatenate(amounts))

    def _adjust(
        self, logits: Tensor, rows: dict[int, SamplingMetadata], masks: MaskSource | None
    ) -> Tensor:
        """Applies biases, penalties and masks. Without any, returns `logits` itself."""
        vocab_size = logits.shape[1]
        penalties = _Penalties()
        allowed: dict[int, Mask] = {}
        for index, row in rows.items():
            penalties.add_row(row, offset=index * vocab_size)
            mask = masks.allowed(row) if masks else None
            if mask is not None:
                allowed[index] = mask
        if not penalties and not allowed:
            return logits

        scores = logits.to(torch.float64, copy=True)
        self._apply_penalties(scores.view(-1), penalties)
        if allowed:
            self._apply_masks(scores, logits, allowed)
        return scores

    def _apply_penalties(self, flat_scores: Tensor, penalties: _Penalties) -> None:
        if penalties.biases:
            indices, biases = self._joined(penalties.biases)
            flat_scores[indices] += biases
        if penalties.repetition:
            indices, penalty = self._joined(penalties.repetition)
            seen = flat_scores[indices]
            flat_scores[indices] = torch.where(seen > 0, seen / penalty, seen * penalty)
            indices, costs = self._joined(penalties.presence_and_frequency)
            flat_scores[indices] -= costs
        if penalties.banned:
            flat_scores.index_fill_(0, self._integers(np.concatenate(penalties.banned)), -torch.inf)

    def _apply_masks(self, scores: Tensor, logits: Tensor, allowed: dict[int, Mask]) -> None:
        rows = self._integers(list(allowed))
        is_barred = ~self._device.upload(np.stack(list(allowed.values())))
        masked_scores = scores[rows].masked_fill_(is_barred, -torch.inf)
        # A finished grammar allows only EOS, and that outranks min_tokens.
        masked_logits = logits[rows].double().masked_fill_(is_barred, -torch.inf)
        has_token = masked_scores.amax(1, keepdim=True) > -torch.inf
        scores[rows] = torch.where(has_token, masked_scores, masked_logits)

    def _sample_randomly(self, shifted: Tensor, rows: list[SamplingMetadata]) -> Tensor:
        """`shifted` holds the rows' scores, less the best score of each."""
        vocab_size = shifted.shape[1]
        parameters = [
            (
                row.sampling.temperature,
                row.sampling.min_p,
                _top_k(row.sampling, vocab_size),
                row.sampling.top_p,
                uniform(row.sampling.seed, row.position),
            )
            for row in rows
        ]
        temperature, min_p, top_k, top_p, point = self._floats(parameters)[:, :, None].unbind(1)

        weights = shifted.div_(temperature).exp_()
        cutoff = min_p  # The best token weighs 1, so min-p is a weight too.
        needs_sort = any(
            _top_k(row.sampling, vocab_size) < vocab_size or row.sampling.top_p < 1 for row in rows
        )
        if needs_sort:
            descending = weights.sort(1, descending=True).values
            cutoff = torch.maximum(cutoff, descending.gather(1, top_k.long() - 1))
            mass = (descending * (descending >= cutoff)).cumsum(1)
            is_below_top_p = mass < top_p * mass[:, -1:]
            last_kept = is_below_top_p.sum(1, keepdim=True).clamp_(max=vocab_size - 1)
            top_p_cutoff = torch.maximum(cutoff, descending.gather(1, last_kept))
            cutoff = torch.where(top_p < 1, top_p_cutoff, cutoff)
        weights *= weights >= cutoff

        cumulative = weights.cumsum(1)
        # A parallel sum may step up where a weight is 0. Such a token must still not be picked.
        is_past_point = (cumulative > point * cumulative[:, -1:]) & (weights > 0)
        return torch.argmax(is_past_point.to(torch.uint8), 1)

    def _logprobs(self, logits: Tensor) -> _Logprobs | None:
        counts = [count for count in self._num_top_logprobs if count is not None]
        if not counts:
            return None
        logprobs = logits.float().log_softmax(1)
        sampled = logprobs.gather(1, self.ids[:, None])
        if max(counts):
            # Unlike topk, a stable sort puts the lowest index first among equals.
            descending_ids = logits.argsort(dim=1, descending=True, stable=True)
        else:
            descending_ids = self.ids[:, None]
        top_ids = descending_ids[:, : max(counts)].contiguous()
        return _Logprobs(
            sampled=sampled[:, 0],
            ranks=(logprobs > sampled).sum(1) + 1,
            top_ids=top_ids,
            top_logprobs=logprobs.gather(1, top_ids),
        )


def _num_top_logprobs(row: Row) -> int | None:
    """Returns None for a row that reports no logprobs at all."""
    return row.num_top_logprobs if isinstance(row, PromptRow) else row.sampling.logprobs


def _top_k(sampling: Sampling, vocab_size: int) -> int:
    return sampling.top_k if 0 < sampling.top_k < vocab_size else vocab_size
