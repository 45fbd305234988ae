"""Compares the device's sampler with the host's, over steps of random requests."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from kvrelay.engine.request import Sampling, Token
from kvrelay.engine.sampling.device import DeviceSampler, LogitRows
from kvrelay.engine.sampling.metadata import SamplingMetadata
from kvrelay.engine.sampling.sampler import GREEDY_BELOW, sample, with_logprobs
from kvrelay.errors import StartError
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.sampling.sizes import mask_bytes

_OPTIONS: dict[str, list[Any]] = {
    "temperature": [1e-5, 0.3, 0.7, 1.0, 1.0, 2.0],
    "top_k": [1, 3, 7, 200, 10**9],
    "top_p": [0.0, 0.31, 0.59, 0.83, 0.97],
    "min_p": [1e-4, 0.05, 0.2, 1.0],
    "presence_penalty": [-1.0, 2.0],
    "frequency_penalty": [-0.25, 0.75],
    "repetition_penalty": [0.5, 1.37],
    "min_tokens": [2, 4, 50],
    "logprobs": [0, 1, 20],
    "prompt_logprobs": [0, 3],
}
_FAVOURITES = 8
_LOGPROB_TOLERANCE = 1e-4
_SMALL_VOCABULARY = 301
_LARGE_VOCABULARY = 151_936
# The host weighs tokens in float64 and the device in float32. A large vocabulary has so many narrow
# intervals that a random point sometimes falls within rounding of one's end.
_LARGE_VOCABULARY_MISS_SHARE = 0.02


def check_sampler(device: Device, *, small: bool) -> str:
    """Returns a summary, or raises StartError. A small check leaves out a real vocabulary."""
    comparison = Comparison(device, _SMALL_VOCABULARY, device.dtype, slots=12 if small else 32)
    comparison.run(steps=2 if small else 12)
    summary = f"{comparison.rows} rows of {_SMALL_VOCABULARY} logits got the host's tokens"
    if small:
        return summary

    comparison = Comparison(device, _LARGE_VOCABULARY, device.dtype, slots=16)
    comparison.run(steps=8, miss_share=_LARGE_VOCABULARY_MISS_SHARE)
    matched = comparison.rows - len(comparison.misses)
    return f"{summary}, and so did {matched} of {comparison.rows} rows of {_LARGE_VOCABULARY}"


@dataclass
class _Sequence:
    slot: int
    sampling: Sampling
    prompt_length: int
    tokens: list[int]
    # These tokens get high logits. They are also the ones that are penalized, biased and barred.
    favourites: list[int]


@dataclass
class _Row:
    """One row of a step, and the host's token for it."""

    sequence: _Sequence
    logits: npt.NDArray[np.float32]
    position: int
    depth: int
    expected: Token | None
    next_token: int = -1
    allowed: npt.NDArray[np.bool_] | None = None


class Comparison:
    """Runs sequences through both samplers, with drafts, masks, ties and logits that are broken."""

    def __init__(
        self, device: Device, vocab_size: int, dtype: torch.dtype, *, slots: int, seed: int = 0
    ) -> None:
        self.rows = 0
        self.misses: list[str] = []  # Each describes a random row that got another token.
        self._device = device
        self._vocab_size = vocab_size
        self._dtype = dtype
        self._random = random.Random(seed)
        self._generator = np.random.default_rng(seed)
        self._last_sampled = device.zeros(slots, dtype=torch.int32)
        self._num_rejected = device.zeros(slots, dtype=torch.int32)
        self._sampler = DeviceSampler(device, vocab_size, self._last_sampled, self._num_rejected)
        self._sequences = [self._admit(slot) for slot in range(slots)]

    def run(self, steps: int, miss_share: float = 0.0) -> None:
        """Raises StartError on any difference, but for this share of rows in a random token."""
        for _ in range(steps):
            self._step()
            for slot in range(len(self._sequences)):
                if self._random.random() < 0.3:
                    self._sequences[slot] = self._admit(slot)
        if len(self.misses) > miss_share * self.rows:
            raise _mismatch(f"{len(self.misses)} of {self.rows} rows, such as {self.misses[0]}")

    def _admit(self, slot: int) -> _Sequence:
        rng = self._random
        favourites = rng.sample(range(self._vocab_size), _FAVOURITES)
        options = {
            name: rng.choice(values)
            for name, values in _OPTIONS.items()
            if rng.random() < (0.75 if name == "temperature" else 0.35)
        }
        if rng.random() < 0.25:
            options["logit_bias"] = ((favourites[2], 3.5), (favourites[3], -100.0))
        stop_tokens = frozenset(favourites[:2])
        sampling = Sampling(99, stop_token_ids=stop_tokens, seed=rng.getrandbits(64), **options)
        prompt_length = rng.randint(3, 6)
        tokens = rng.choices(favourites, k=prompt_length + rng.choice([0, 0, 3]))
        self._sampler.admit(slot, sampling, prompt_length, tokens)
        return _Sequence(slot, sampling, prompt_length, tokens, favourites)

    def _logits(self, sequence: _Sequence) -> npt.NDArray[np.float32]:
        rng = self._random
        logits = self._generator.normal(
            rng.choice([-9, 0, 9]), rng.choice([0.5, 3]), self._vocab_size
        )
        logits[sequence.favourites] = logits.max() + self._generator.normal(0.5, 1, _FAVOURITES)
        if rng.random() < 0.4:
            logits = np.round(logits * 2) / 2  # This makes ties.
        if rng.random() < 0.2:
            is_impossible = self._generator.random(self._vocab_size) < rng.choice([0.5, 0.99])
            is_impossible[sequence.favourites] = False
            logits[is_impossible] = -np.inf
        if rng.random() < 0.06:
            logits[rng.randrange(self._vocab_size)] = rng.choice([np.nan, np.inf])
        return torch.from_numpy(logits).to(self._dtype).float().numpy()

    def _allowed(self, sequence: _Sequence) -> npt.NDArray[np.bool_] | None:
        if self._random.random() < 0.7:
            return None
        favourites = sequence.favourites
        # The second and third allow only stop tokens, as a finished grammar does.
        choices = [
            favourites[1::2],
            favourites[:1],
            favourites[:2],
            range(0, self._vocab_size, 3),
            [],
        ]
        allowed = np.zeros(self._vocab_size, np.bool_)
        allowed[list(self._random.choice(choices))] = True
        return allowed

    def _prompt_rows(self, sequence: _Sequence) -> list[_Row]:
        num_top = sequence.sampling.prompt_logprobs
        if num_top is None or len(sequence.tokens) > sequence.prompt_length:
            return []
        rows = []
        for position, token in enumerate([sequence.tokens[1], self._vocab_size - 1]):
            logits = self._logits(sequence)
            expected = with_logprobs(logits, token, num_top)
            rows.append(_Row(sequence, logits, position, -1, expected, next_token=token))
        return rows

    def _sampled_rows(self, sequence: _Sequence) -> list[_Row]:
        rng = self._random
        history = tuple(sequence.tokens)
        num_drafts = rng.choice([0, 0, 1, 3])
        rows = []
        for depth in range(num_drafts + 1):
            logits = self._logits(sequence)
            allowed = self._allowed(sequence)
            metadata = SamplingMetadata(
                sequence.sampling, sequence.prompt_length, len(history), history
            )
            expected = sample(logits, metadata, allowed)
            row = _Row(sequence, logits, len(history) - 1, depth, expected, allowed=allowed)
            if depth < num_drafts:
                row.next_token = rng.choice(sequence.favourites)
                if expected and rng.random() < 0.7:
                    row.next_token = expected.id
                history += (row.next_token,)
            rows.append(row)
        return rows

    def _step(self) -> None:
        device = self._device
        sequences = self._random.sample(self._sequences, len(self._sequences))
        rows = [
            row
            for sequence in sequences
            for row in self._prompt_rows(sequence) + self._sampled_rows(sequence)
        ]
        logits = device.upload(np.stack([row.logits for row in rows])).to(self._dtype)
        positions = device.upload(np.array([row.position for row in rows], np.int32))
        logit_rows = LogitRows(
            slots=np.array([row.sequence.slot for row in rows], np.int32),
            depths=np.array([row.depth for row in rows], np.int32),
            next_tokens=np.array([row.next_token for row in rows], np.int32),
        )
        masks = {i: pack_mask(row.allowed) for i, row in enumerate(rows) if row.allowed is not None}
        tokens = self._sampler.launch(logits, positions, logit_rows, masks)
        device.synchronize()

        ids = tokens.ids().tolist()
        detailed = tokens.with_logprobs()
        for index, row in enumerate(rows):
            self._compare(row, ids[index], detailed.get(index))
        self._compare_acceptance(rows, ids)
        self.rows += len(rows)

    def _compare(self, row: _Row, token: int, detailed: Token | None) -> None:
        sampling = row.sequence.sampling
        expected_id = row.expected.id if row.expected else -1
        if token != expected_id:
            difference = f"token {token} for {expected_id}, under {sampling}"
            is_drawn = sampling.temperature >= GREEDY_BELOW and row.depth >= 0
            if not is_drawn or min(token, expected_id) < 0:
                raise _mismatch(difference)
            self.misses.append(difference)

        num_top = sampling.prompt_logprobs if row.depth < 0 else sampling.logprobs
        expected = None
        if num_top is not None and token >= 0:
            expected = with_logprobs(row.logits, token, num_top)
        if not _have_same_logprobs(detailed, expected):
            raise _mismatch(f"{detailed} for {expected}")

    def _compare_acceptance(self, rows: list[_Row], ids: list[int]) -> None:
        """Gives each sequence its accepted tokens, and compares what the device made of them."""
        reported = list(zip(self._last_sampled.tolist(), self._num_rejected.tolist(), strict=True))
        for sequence in self._sequences:
            sampled = [
                i for i, row in enumerate(rows) if row.sequence is sequence and row.depth >= 0
            ]
            while sampled:
                index = sampled.pop(0)
                sequence.tokens.append(max(ids[index], 0))
                if ids[index] != rows[index].next_token:
                    break
            expected = (sequence.tokens[-1], len(sampled))
            if reported[sequence.slot] != expected:
                raise _mismatch(
                    f"a last token and rejected drafts of {reported[sequence.slot]} for {expected}"
                )


def pack_mask(allowed: npt.NDArray[np.bool_]) -> npt.NDArray[np.uint8]:
    bits = np.packbits(allowed, bitorder="little")
    return np.pad(bits, (0, mask_bytes(len(allowed)) - len(bits)))


def _have_same_logprobs(token: Token | None, expected: Token | None) -> bool:
    if token is None or expected is None:
        return token is expected
    # Far down a large vocabulary, the host's rounded logprobs make neighbours equal.
    if abs(token.rank - expected.rank) > expected.rank // 1000:
        return False
    if [top_id for top_id, _ in token.top] != [top_id for top_id, _ in expected.top]:
        return False
    logprobs = [[each.logprob, *dict(each.top).values()] for each in (token, expected)]
    return bool(np.allclose(logprobs[0], logprobs[1], rtol=0, atol=_LOGPROB_TOLERANCE))


def _mismatch(difference: str) -> StartError:
    return StartError(f"The GPU's sampler differs from the host's: {difference}.")
