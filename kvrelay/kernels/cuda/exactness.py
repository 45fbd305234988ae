"""Tries whether a layer gives a token the same bits, however the token is scheduled."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.graph.cache_specs import PAGE_TOKENS, PROMPT_CHUNK_TOKENS
from kvrelay.kernels.cuda.backend import DummySegment
from kvrelay.kernels.cuda.lone_layer import LoneLayer, doubling, have_same_bits
from kvrelay.kernels.cuda.probe import VOCABULARY, worst_row_error
from kvrelay.kernels.cuda.tiles import cdiv

_REPLY_TOKENS = 6
_SHORT_PROMPT_TOKENS = 3  # With its reply, such a sequence fits in a page.


@dataclass(frozen=True)
class Difference:
    """A case in which a layer's bits changed."""

    layer: str
    case: str
    error: float  # of the worst row, as a share of its norm

    def __str__(self) -> str:
        return f"{self.layer} differs {self.case}, by {self.error:.1e}"


def find_differences(layer: LoneLayer) -> list[Difference]:
    """Returns each case in which the bits change. A result that is not a number counts too."""
    cases = _cases_with_a_cache(layer) if layer.group else _cases_of_row_counts(layer)
    differences = []
    for case, got, expected in cases:
        if not expected.isfinite().all():
            return [Difference(layer.probe.name, "from any finite number", math.inf)]
        if not have_same_bits(got, expected):
            error = worst_row_error(got.float().cpu().numpy(), expected.float().cpu().numpy())
            differences.append(Difference(layer.probe.name, case, error))
    return differences


def _cases_of_row_counts(layer: LoneLayer) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Without a cache, a row depends on its token alone, in any place of a step of any size."""
    rng = random.Random(0)

    def run(tokens: Sequence[int]) -> Tensor:
        return layer.run([layer.segment(0, tokens, pages=(), is_reply=False)])

    by_token = run(range(VOCABULARY)).clone()
    # Kernels and tiles change at powers of two, so this takes counts on both sides of each.
    powers = list(doubling(1, layer.sizes.max_rows))
    for rows in sorted({*powers, *(power + 1 for power in powers[:-1])}):
        tokens = rng.choices(range(VOCABULARY), k=rows)
        yield f"between steps of {rows} and of {VOCABULARY} rows", run(tokens), by_token[tokens]


def _cases_with_a_cache(layer: LoneLayer) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Runs one sequence in several ways. Each other chunking has a chunk of one token."""
    round_length = layer.sizes.prompt_tokens
    if layer.has_state:  # Such a prompt is cut only at multiples of a prompt chunk.
        length = round_length + 1
        cuts = [PROMPT_CHUNK_TOKENS, round_length]
    else:  # The reply crosses a round position, where key blocks and splits end.
        length = round_length - _REPLY_TOKENS // 2
        cuts = [1, length // 3, length - 1]
    chunks = [end - start for start, end in itertools.pairwise(sorted({0, *cuts, length}))]
    row_by_row = [1] * _REPLY_TOKENS

    alone = _run_sequence(layer, [length], row_by_row)
    yield "in a batch", _run_sequence(layer, [length], row_by_row, in_batch=True), alone
    yield "under another chunking of the prompt", _run_sequence(layer, chunks, row_by_row), alone
    reply_segments = [1, _REPLY_TOKENS - 1]
    yield "with many reply rows in a segment", _run_sequence(layer, [length], reply_segments), alone


class _Sequence:
    """Gives the segments of a sequence of random tokens, one after the other."""

    def __init__(self, layer: LoneLayer, length: int, free_pages: list[int], seed: int) -> None:
        self._layer = layer
        self._tokens = random.Random(seed).choices(range(VOCABULARY), k=length)
        self._computed = 0
        if layer.has_state:
            self._pages = [free_pages.pop()] * 2
        else:
            self._pages = [free_pages.pop() for _ in range(cdiv(length, PAGE_TOKENS))]

    def advance(self, count: int, *, is_reply: bool) -> DummySegment:
        start = self._computed
        self._computed += count
        tokens = self._tokens[start : self._computed]
        return self._layer.segment(start, tokens, self._pages, is_reply=is_reply)


class _Neighbours:
    """The other sequences of a batch: short ones that decode, and a prompt in every second step."""

    def __init__(self, layer: LoneLayer, steps: int, free_pages: list[int]) -> None:
        self._short = [
            _Sequence(layer, _SHORT_PROMPT_TOKENS + steps, free_pages, seed=2 + index)
            for index in range(layer.sizes.max_sequences)
        ]
        self._long = _Sequence(layer, cdiv(steps, 2) * PROMPT_CHUNK_TOKENS, free_pages, seed=1)

    def segments(self, step: int) -> list[DummySegment]:
        is_reply = step > 0
        count = 1 if is_reply else _SHORT_PROMPT_TOKENS
        segments = [sequence.advance(count, is_reply=is_reply) for sequence in self._short]
        if step % 2 == 0:
            segments.append(self._long.advance(PROMPT_CHUNK_TOKENS, is_reply=False))
        return segments


def _run_sequence(
    layer: LoneLayer,
    prompt_chunks: Sequence[int],
    reply_segments: Sequence[int],
    *,
    in_batch: bool = False,
) -> Tensor:
    """Runs a step for each of these numbers of tokens, and returns the sequence's rows."""
    layer.forget()
    counts = [*prompt_chunks, *reply_segments]
    free_pages = list(layer.pages)
    random.Random(len(counts)).shuffle(free_pages)
    neighbours = _Neighbours(layer, len(counts), free_pages) if in_batch else None
    sequence = _Sequence(layer, sum(counts), free_pages, seed=0)

    rows = []
    for step, count in enumerate(counts):
        own = sequence.advance(count, is_reply=step >= len(prompt_chunks))
        others = neighbours.segments(step) if neighbours else []
        place = cdiv(len(others), 2)
        first_row = sum(len(segment.tokens) for segment in others[:place])
        result = layer.run([*others[:place], own, *others[place:]])
        rows.append(result[first_row : first_row + count].clone())
    return torch.cat(rows)
