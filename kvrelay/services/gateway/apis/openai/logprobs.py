"""Logprobs in OpenAI's two shapes, and prompt logprobs in vLLM's.

The long arrays are iterators, so their items exist only while they are being written.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Protocol

from kvrelay.proto.v1.inference_pb2 import Logprob, TokenLogprobs
from kvrelay.services.gateway.encoding import Json

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class LogprobEntries(Protocol):
    """An entry for each token. Unlike an iterator, it can be read more than once."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[TokenLogprobs]: ...


class LogprobsFormatter:
    """Formats the logprobs of one choice, and keeps its text offset from chunk to chunk."""

    def __init__(self, *, tokens_as_ids: bool) -> None:
        self._tokens_as_ids = tokens_as_ids
        self._text_offset = 0

    def for_completion(
        self, prompt: LogprobEntries, reply: LogprobEntries, echoed_chars: int
    ) -> Json:
        # Nothing comes before the prompt's first token, so that token has no logprob.
        first_token = [None] if prompt else []

        def later_tokens() -> Iterable[TokenLogprobs]:
            return chain(islice(prompt, 1, None), reply)

        sampled_logprobs = (_finite(entry.sampled) for entry in later_tokens())
        return {
            "tokens": (self._token(entry.sampled) for entry in chain(prompt, reply)),
            "token_logprobs": chain(first_token, sampled_logprobs),
            "top_logprobs": chain(first_token, map(self._completion_top, later_tokens())),
            "text_offset": self._text_offsets(prompt, reply, echoed_chars),
        }

    def for_chat(self, reply: LogprobEntries) -> Json:
        return {"content": map(self._chat_entry, reply), "refusal": None}

    def for_prompt(self, prompt: LogprobEntries) -> Iterator[Json | None]:
        yield None  # The first token has no logprob.
        for entry in islice(prompt, 1, None):
            candidates = (entry.sampled, *entry.top)
            yield {str(logprob.token_id): self._prompt_logprob(logprob) for logprob in candidates}

    def _completion_top(self, entry: TokenLogprobs) -> Json:
        return {self._token(logprob): _finite(logprob) for logprob in (entry.sampled, *entry.top)}

    def _chat_entry(self, entry: TokenLogprobs) -> Json:
        formatted = self._chat_logprob(entry.sampled)
        formatted["top_logprobs"] = list(map(self._chat_logprob, entry.top))
        return formatted

    def _chat_logprob(self, logprob: Logprob) -> Json:
        return {
            "token": self._token(logprob),
            "logprob": _finite(logprob),
            "bytes": list(logprob.token_bytes),
        }

    def _prompt_logprob(self, logprob: Logprob) -> Json:
        return {
            "logprob": _finite(logprob),
            "rank": logprob.rank or None,
            "decoded_token": self._token(logprob),
        }

    def _text_offsets(
        self, prompt: LogprobEntries, reply: LogprobEntries, echoed_chars: int
    ) -> Iterator[int]:
        if prompt:
            # A start token has an entry but is not in the echoed text, so count back from its end.
            self._text_offset = echoed_chars - sum(map(_character_count, prompt))
        for entry in chain(prompt, reply):
            yield max(0, self._text_offset)
            self._text_offset += _character_count(entry)

    def _token(self, logprob: Logprob) -> str:
        if self._tokens_as_ids:
            return f"token_id:{logprob.token_id}"
        return logprob.token_bytes.decode(errors="backslashreplace")


def _character_count(entry: TokenLogprobs) -> int:
    """Counts the characters that begin in a token, which may hold only a part of one."""
    return len(entry.sampled.token_bytes.translate(None, delete=_UTF8_CONTINUATION_BYTES))


def _finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _MIN_LOGPROB)
