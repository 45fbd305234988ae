"""The logprobs of a message's text.

The router reports every token of a reply, including reasoning, markers and tool calls. A message
gets those of the tokens that spell its text, which are found by their bytes.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from kvrelay.proto.v1.inference_pb2 import Logprob, TokenLogprobs
from kvrelay.services.gateway.encoding import Json

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ReplyTokens:
    """The tokens of a reply so far, with their logprobs."""

    def __init__(self) -> None:
        self.spelling = bytearray()
        self.starts: list[int] = []  # each token's offset in `spelling`
        self.logprob_count = 0  # top logprobs included
        self._entries: list[bytes] = []  # serialized, which takes the least memory

    def extend(self, entries: Iterable[TokenLogprobs]) -> None:
        for entry in entries:
            self.starts.append(len(self.spelling))
            self.spelling += entry.sampled.token_bytes
            self.logprob_count += 1 + len(entry.top)
            self._entries.append(entry.SerializeToString())

    def to_json(self, tokens: range, *, with_bytes: bool) -> Iterator[Json]:
        for index in tokens:
            entry = TokenLogprobs.FromString(self._entries[index])
            top = [_logprob(logprob, with_bytes=with_bytes) for logprob in entry.top]
            yield _logprob(entry.sampled, with_bytes=with_bytes) | {"top_logprobs": top}


class TokenCursor:
    """Finds the tokens of a reply's texts, which it is given in order."""

    def __init__(self, tokens: ReplyTokens) -> None:
        self._tokens = tokens
        self._offset = 0  # where the last text ended
        self._next_token = 0

    def take(self, text: str) -> range:
        """Returns the tokens that spell `text`, except any that an earlier text has taken.

        A text that the tokens do not spell exactly, as with invalid UTF-8, takes all that are left.
        """
        starts = self._tokens.starts
        wanted = text.encode()
        offset = self._find(wanted)
        if offset is None:
            first = self._next_token
            self._offset = len(self._tokens.spelling)
        else:
            first = max(self._next_token, bisect_right(starts, offset) - 1)
            self._offset = offset + len(wanted)
        self._next_token = max(first, bisect_left(starts, self._offset))
        return range(first, self._next_token)

    def _find(self, wanted: bytes) -> int | None:
        """Prefers a match at a token's start, so that "hi" is not found inside "</think>"."""
        spelling = self._tokens.spelling
        starts = self._tokens.starts
        if spelling.startswith(wanted, self._offset):
            return self._offset
        for index in range(self._next_token, len(starts)):
            start = starts[index]
            end = starts[index + 1] if index + 1 < len(starts) else len(spelling)
            # A parser may have stripped the space with which the text's first token begins.
            after_space = end - len(spelling[start:end].lstrip())
            for offset in (start, after_space):
                if spelling.startswith(wanted, offset):
                    return offset
        offset = spelling.find(wanted, self._offset)
        return None if offset < 0 else offset


def _logprob(logprob: Logprob, *, with_bytes: bool) -> Json:
    formatted: Json = {
        "token": logprob.token_bytes.decode(errors="backslashreplace"),
        "logprob": max(logprob.logprob, _MIN_LOGPROB),
    }
    if with_bytes:
        formatted["bytes"] = list(logprob.token_bytes)
    return formatted
