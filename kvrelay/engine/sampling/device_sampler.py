"""The rule of `sampler.py`, for many rows at once, on the device that holds the logits.

What to do is decided from the requests alone, so nothing here waits for a value of the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kvrelay.engine.batch import SamplingMetadata
from kvrelay.engine.request import Token
from kvrelay.engine.sampling.sampler import GREEDY_BELOW, bias_arrays, stop_token_array, uniform
from kvrelay.kernels.cuda.device import Device


@dataclass(frozen=True)
class Row:
    """What is wanted of one row of logits: a draw, or the score of a known token."""

    choice: SamplingMetadata | int
    alternatives: int | None  # None: no logprobs
    allowed: npt.NDArray[np.bool_] | None = None


class Sampled:
    """Launches the work for some rows."""

    def __init__(self, device: Device, logits: Tensor, rows: Sequence[Row]) -> None:
        self._device, self._rows = device, rows
        draws = {
            i: row.choice for i, row in enumerate(rows) if isinstance(row.choice, SamplingMetadata)
        }
        peaks, ids = logits.max(1)
        scores, valid = self._adjust(logits, draws), peaks.isfinite()
        if scores is not logits:
            peaks, ids = scores.max(1)
            valid &= peaks.isfinite()
        if hot := {i: d for i, d in draws.items() if d.sampling.temperature >= GREEDY_BELOW}:
            at = self._indices(list(hot))
            ids[at] = self._draw(scores[at].double() - peaks[at, None], list(hot.values()))
        if known := {i: row.choice for i, row in enumerate(rows) if isinstance(row.choice, int)}:
            ids[self._indices(list(known))] = self._indices(list(known.values()))
        self.ids = ids  # on the device. Each is a real token, even for a row that is not numbers
        self._results = [device.download(part) for part in (ids, valid, *self._score(logits))]

    def tokens(self) -> list[Token | None]:
        """Once the device has got there."""
        ids, valid, *scores = (part.tolist() for part in self._results)
        tokens: list[Token | None] = []
        for i, row in enumerate(self._rows):
            if not valid[i] or row.alternatives is None:
                tokens.append(Token(ids[i]) if valid[i] else None)
                continue
            logprob, rank, top_ids, top_logprobs = (part[i] for part in scores)
            top = tuple(zip(top_ids, top_logprobs, strict=True))[: row.alternatives]
            tokens.append(Token(ids[i], logprob, top, rank=rank))
        return tokens

    def _indices(self, values: npt.ArrayLike) -> Tensor:
        return self._device.upload(np.array(values, np.int64))

    def _floats(self, values: npt.ArrayLike) -> Tensor:
        return self._device.upload(np.array(values, np.float64))

    def _adjust(self, logits: Tensor, draws: dict[int, SamplingMetadata]) -> Tensor:
        """Each kind of change is one list of places in all the rows, with none twice."""
        width = logits.shape[1]
        biases = []
        seen = []
        generated = []
        banned = []
        for i, draw in draws.items():
            sampling, first = draw.sampling, i * width
            if sampling.logit_bias:
                tokens, amounts = bias_arrays(sampling)
                biases.append((tokens + first, amounts))
            if sampling.penalizes:
                history = np.array(draw.history) + first
                places = np.unique(history)
                seen.append((places, np.full(len(places), sampling.repetition_penalty)))
                places, counts = np.unique(history[draw.prompt_length :], return_counts=True)
                cost = sampling.frequency_penalty * counts + sampling.presence_penalty
                generated.append((places, cost))
            too_early = draw.position - draw.prompt_length < sampling.min_tokens
            if too_early and sampling.stop_token_ids:
                banned.append(stop_token_array(sampling) + first)
        masks = {i: row.allowed for i, row in enumerate(self._rows) if row.allowed is not None}
        if not (biases or seen or banned or masks):
            return logits

        scores = logits.to(torch.float64, copy=True)
        flat = scores.view(-1)
        if biases:
            places, amounts = map(np.concatenate, zip(*biases, strict=True))
            flat[self._indices(places)] += self._floats(amounts)
        if seen:
            places, penalties = map(np.concatenate, zip(*seen, strict=True))
            at, penalty = self._indices(places), self._floats(penalties)
            before = flat[at]
            flat[at] = torch.where(before > 0, before / penalty, before * penalty)
            places, costs = map(np.concatenate, zip(*generated, strict=True))
            flat[self._indices(places)] -= self._floats(costs)
        if banned:
            flat.index_fill_(0, self._indices(np.concatenate(banned)), -torch.inf)
        if masks:
            at, allowed = self._indices(list(masks)), np.stack(list(masks.values()))
            barred = ~self._device.upload(allowed)
            left = scores[at].masked_fill_(barred, -torch.inf)
            # A finished grammar outranks min_tokens.
            unadjusted = logits[at].double().masked_fill_(barred, -torch.inf)
            scores[at] = torch.where(left.amax(1, keepdim=True) > -torch.inf, left, unadjusted)
        return scores

    def _draw(self, shifted: Tensor, draws: list[SamplingMetadata]) -> Tensor:
        """`shifted` are scores whose best is 0."""
        width, samplings = shifted.shape[1], [draw.sampling for draw in draws]
        settings = [
            (
                s.temperature,
                s.min_p,
                s.top_k if 0 < s.top_k < width else width,
                s.top_p,
                uniform(s.seed, at),
            )
            for s, at in zip(samplings, (draw.position for draw in draws), strict=True)
        ]
        temperature, floor, top_k, top_p, point = self._floats(settings).split(1, dim=1)  # type: ignore[no-untyped-call]
        weights = shifted.div_(temperature).exp_()
        if any(0 < s.top_k < width or s.top_p < 1 for s in samplings):
            ranked = weights.sort(1, descending=True).values
            floor = torch.maximum(floor, ranked.gather(1, top_k.long() - 1))
            mass = (ranked * (ranked >= floor)).cumsum(1)
            last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp_(max=width - 1)
            floor = torch.where(top_p < 1, torch.maximum(floor, ranked.gather(1, last)), floor)
        weights *= weights >= floor
        cumulative = weights.cumsum(1)
        # A parallel sum may step up where a weight is 0. Such a token must still not be drawn.
        past = (cumulative > point * cumulative[:, -1:]) & (weights > 0)
        return torch.argmax(past.to(torch.uint8), 1)

    def _score(self, logits: Tensor) -> tuple[Tensor, ...]:
        wanted = [row.alternatives for row in self._rows if row.alternatives is not None]
        if not wanted:
            return ()
        logprobs = logits.float().log_softmax(1)
        own = logprobs.gather(1, self.ids[:, None])
        # A stable sort and not topk, so that the lowest index comes first among equals.
        ranked = (
            logits.argsort(dim=1, descending=True, stable=True)
            if max(wanted)
            else self.ids[:, None]
        )
        top = ranked[:, : max(wanted)].contiguous()
        return own[:, 0], (logprobs > own).sum(1) + 1, top, logprobs.gather(1, top)
