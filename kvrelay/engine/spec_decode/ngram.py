"""Guesses a reply's next tokens from an earlier place where it read the same.

A guess is kept only if it is the very token that the sampler draws, so the reply does not change.
"""

from collections.abc import Sequence
from dataclasses import dataclass

_MEMORY = 0.8  # of the record, at each guess
_FREE_ROWS = 8  # a step costs about as much as this many more rows would


@dataclass(frozen=True)
class NgramConfig:
    most_tokens: int
    longest_match: int
    shortest_match: int


class Drafter:
    """It guesses at every step, and so keeps a record, but drafts only what is likely to pay."""

    def __init__(self, lookup: NgramConfig) -> None:
        self._lookup = lookup
        self._text = ""  # a character a token, so that searching it is quick
        self._guess: Sequence[int] = ()
        self._right, self._judged = 0.5, 1.0

    def draft(self, tokens: Sequence[int], streams: int) -> Sequence[int]:
        new = tokens[len(self._text) :]
        self._text += "".join(map(chr, new))
        for guessed, drawn in zip(self._guess, new, strict=False):
            self._right = self._right * _MEMORY + (guessed == drawn)
            self._judged = self._judged * _MEMORY + 1
            if guessed != drawn:
                break
        self._guess = self._following(tokens)
        # A further row must be likelier to give a token than it is costly, beside the usual token.
        chance, cost = self._right / self._judged, max(0.2, streams / (streams + _FREE_ROWS))
        return [token for n, token in enumerate(self._guess, start=1) if chance**n > cost]

    def _following(self, tokens: Sequence[int]) -> Sequence[int]:
        text, lookup = self._text, self._lookup
        for length in range(lookup.longest_match, lookup.shortest_match - 1, -1):
            if (found := text.rfind(text[-length:], 0, -1)) >= 0:
                # A match near the end is a loop, which may well go on.
                start, period = found + length, len(text) - found - length
                return [tokens[start + i % period] for i in range(lookup.most_tokens)]
        return ()
