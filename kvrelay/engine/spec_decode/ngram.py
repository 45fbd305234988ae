"""Prompt lookup: proposes the tokens that followed an earlier occurrence of the last n-gram."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kvrelay.engine.spec_decode.proposer import History


@dataclass(frozen=True)
class NgramConfig:
    num_speculative_tokens: int
    prompt_lookup_max: int
    prompt_lookup_min: int


class NgramProposer:
    def __init__(self, config: NgramConfig) -> None:
        self.max_draft_tokens = config.num_speculative_tokens
        self._config = config
        # Each sequence is kept as a string with a character a token, which is quick to search.
        self._texts = WeakKeyDictionary[History, str]()

    def propose(self, history: History, count: int) -> Sequence[int]:
        text = self._texts.get(history, "")
        text += "".join(map(chr, history.tokens[len(text) :]))
        self._texts[history] = text

        config = self._config
        for length in range(config.prompt_lookup_max, config.prompt_lookup_min - 1, -1):
            match_start = text.rfind(text[-length:], 0, -1)
            if match_start >= 0:
                return _continuation(text, match_start + length, count)
        return ()


def _continuation(text: str, start: int, count: int) -> list[int]:
    """Wraps around at the end of the text, because a match so near the end is a loop."""
    period = len(text) - start
    return [ord(text[start + offset % period]) for offset in range(count)]
