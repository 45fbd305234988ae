"""Logprobs in OpenAI's two shapes and in vLLM's.

The long arrays are iterators, so their items exist only while they are being written.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, Protocol

from kvrelay.proto.v1 import inference_pb2

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Entries(Protocol):
    """One a token. They can be gone through more than once."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[inference_pb2.TokenLogprobs]: ...


class Logprobs:
    """For one choice."""

    def __init__(self, *, as_ids: bool) -> None:
        self._as_ids = as_ids
        self._offset = 0

    def for_completion(self, prompt: Entries, reply: Entries, echoed_chars: int) -> Json:
        # Nothing comes before the prompt's first token, so that has no logprob.
        unscored = [None] if prompt else []

        def scored() -> Iterable[inference_pb2.TokenLogprobs]:
            return chain(islice(prompt, 1, None), reply)

        top = (
            {self._spelling(option): _value(option) for option in (*entry.top, entry.sampled)}
            for entry in scored()
        )
        return {
            "tokens": (self._spelling(entry.sampled) for entry in chain(prompt, reply)),
            "token_logprobs": chain(unscored, (_value(entry.sampled) for entry in scored())),
            "top_logprobs": chain(unscored, top),
            "text_offset": self._offsets(prompt, reply, echoed_chars),
        }

    def for_chat(self, reply: Entries) -> Json:
        def describe(option: inference_pb2.Logprob) -> Json:
            spelled = list(option.token_bytes)
            return {"token": self._spelling(option), "logprob": _value(option), "bytes": spelled}

        content = (
            describe(e.sampled) | {"top_logprobs": list(map(describe, e.top))} for e in reply
        )
        return {"content": content, "refusal": None}

    def for_prompt(self, prompt: Entries) -> Iterator[Json | None]:
        def describe(option: inference_pb2.Logprob) -> Json:
            rank, spelling = option.rank or None, self._spelling(option)
            return {"logprob": _value(option), "rank": rank, "decoded_token": spelling}

        yield None
        for entry in islice(prompt, 1, None):
            yield {str(option.token_id): describe(option) for option in (entry.sampled, *entry.top)}

    def _offsets(self, prompt: Entries, reply: Entries, echoed_chars: int) -> Iterator[int]:
        if prompt:  # a start token is spelled here, and is not in the text
            self._offset = echoed_chars - sum(map(_characters, prompt))
        for entry in chain(prompt, reply):
            yield max(0, self._offset)
            self._offset += _characters(entry)

    def _spelling(self, option: inference_pb2.Logprob) -> str:
        if self._as_ids:
            return f"token_id:{option.token_id}"
        return option.token_bytes.decode(errors="backslashreplace")


def _characters(entry: inference_pb2.TokenLogprobs) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in entry.sampled.token_bytes)


def _value(option: inference_pb2.Logprob) -> float:
    return max(option.logprob, _LEAST_LOGPROB)
