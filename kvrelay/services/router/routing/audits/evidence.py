"""What one run of a request leaves for an audit, and where two runs first differ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class PagePlace(NamedTuple):
    """Names a page in a way that holds on every worker."""

    group: int
    end: int  # Its content follows from this many of the sequence's tokens.


@dataclass(frozen=True)
class Evidence:
    """The bits of one run. It has a token and a logprob for each position that the run sampled."""

    tokens: Sequence[int]
    logprob_bits: Sequence[int]
    checksums: Mapping[PagePlace, int]  # of the full pages that it held at its end


def first_difference(one: Evidence, other: Evidence, start: int) -> str:
    """Says in words where two runs first differ, or returns an empty string if they do not.

    Both runs began to sample after `start` tokens. Only what both of them have is compared. The
    words give positions, and never a token.
    """
    differences = _differences(one, other, start)
    _, words = min(differences, key=lambda difference: difference[0], default=(0, ""))
    return words


def _differences(one: Evidence, other: Evidence, start: int) -> Iterator[tuple[int, str]]:
    """Yields each difference after the number of tokens that it follows from, causes first."""
    for place in sorted(one.checksums.keys() & other.checksums.keys()):
        if one.checksums[place] != other.checksums[place]:
            yield place.end, f"the page of cache group {place.group} that ends at token {place.end}"
    for index in range(min(len(one.tokens), len(other.tokens))):
        position = start + index
        if one.tokens[index] != other.tokens[index]:
            yield position, f"the token that was sampled after {position} tokens"
            return
        if one.logprob_bits[index] != other.logprob_bits[index]:
            yield position, f"the logprob of the token that was sampled after {position} tokens"
            return
