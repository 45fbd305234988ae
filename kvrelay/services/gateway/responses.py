"""The router's stream in OpenAI's shapes. A whole reply is one large piece of the stream."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

from kvrelay.proto.v1 import inference_pb2

Json = dict[str, Any]
_FINISH_REASONS = {
    inference_pb2.FINISH_REASON_STOP: "stop",
    inference_pb2.FINISH_REASON_LENGTH: "length",
    inference_pb2.FINISH_REASON_ABORT: "abort",
}
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Shape(ABC):
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, *, token_ids: bool) -> None:
        self.id = f"{self.prefix}-{secrets.token_hex(16)}"
        self.model = ""
        self._created = int(time.time())
        self._token_ids = token_ids

    def whole(self, piece: inference_pb2.GenerateResponse) -> Json:
        return self._body(self.whole_object, piece, streamed=False) | {"usage": _usage(piece)}

    def chunk(self, piece: inference_pb2.GenerateResponse) -> Json:
        return self._body(self.chunk_object, piece, streamed=True)

    def usage_chunk(self, last: inference_pb2.GenerateResponse) -> Json:
        return self._envelope(self.chunk_object) | {"choices": [], "usage": _usage(last)}

    def _envelope(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self._created, "model": self.model}

    def _body(self, kind: str, piece: inference_pb2.GenerateResponse, *, streamed: bool) -> Json:
        choice: Json = {
            "index": 0,
            "logprobs": self._logprobs(piece) if piece.logprobs else None,
            "finish_reason": _FINISH_REASONS.get(piece.finish_reason),
        }
        if self._token_ids:
            choice["token_ids"] = list(piece.token_ids)
        body = self._envelope(kind) | {"choices": [choice]}
        self._add_content(body, choice, piece, streamed)
        return body

    @abstractmethod
    def _add_content(
        self, body: Json, choice: Json, piece: inference_pb2.GenerateResponse, streamed: bool
    ) -> None: ...

    @abstractmethod
    def _logprobs(self, piece: inference_pb2.GenerateResponse) -> Json: ...


class CompletionShape(Shape):
    prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _offset = 0

    def _add_content(
        self, body: Json, choice: Json, piece: inference_pb2.GenerateResponse, streamed: bool
    ) -> None:
        choice["text"] = piece.text
        if piece.prompt_token_ids:
            choice["prompt_token_ids"] = list(piece.prompt_token_ids)

    def _logprobs(self, piece: inference_pb2.GenerateResponse) -> Json:
        tokens = [_spelling(entry.sampled) for entry in piece.logprobs]
        offsets = []
        for entry in piece.logprobs:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in entry.sampled.token_bytes)
        return {
            "tokens": tokens,
            "token_logprobs": [_value(entry.sampled) for entry in piece.logprobs],
            "top_logprobs": [
                {_spelling(option): _value(option) for option in (*entry.top, entry.sampled)}
                for entry in piece.logprobs
            ],
            "text_offset": offsets,
        }


class ChatShape(Shape):
    prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _role_sent = False

    def _add_content(
        self, body: Json, choice: Json, piece: inference_pb2.GenerateResponse, streamed: bool
    ) -> None:
        role = {} if self._role_sent else {"role": "assistant"}
        self._role_sent = True
        choice["delta" if streamed else "message"] = role | {"content": piece.text}
        if piece.prompt_token_ids:
            body["prompt_token_ids"] = list(piece.prompt_token_ids)

    def _logprobs(self, piece: inference_pb2.GenerateResponse) -> Json:
        def describe(option: inference_pb2.Logprob) -> Json:
            spelled = list(option.token_bytes)
            return {"token": _spelling(option), "logprob": _value(option), "bytes": spelled}

        return {
            "content": [
                describe(entry.sampled) | {"top_logprobs": list(map(describe, entry.top))}
                for entry in piece.logprobs
            ]
        }


def _spelling(option: inference_pb2.Logprob) -> str:
    return option.token_bytes.decode(errors="backslashreplace")


def _value(option: inference_pb2.Logprob) -> float:
    return max(option.logprob, _LEAST_LOGPROB)


def _usage(piece: inference_pb2.GenerateResponse) -> Json:
    usage = piece.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
