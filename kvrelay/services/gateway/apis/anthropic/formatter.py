"""The router's outputs as Anthropic's events and whole messages."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Literal

from pydantic_core import from_json, to_json

from kvrelay.proto.v1 import inference_pb2
from kvrelay.proto.v1.inference_pb2 import GenerateResponse, ReplyPart, Usage
from kvrelay.services.gateway.apis import carried_reasoning
from kvrelay.services.gateway.apis.anthropic.errors import error_body
from kvrelay.services.gateway.apis.anthropic.tool_input import ToolInput
from kvrelay.services.gateway.buffered import BufferedChoice
from kvrelay.services.gateway.encoding import Json, JsonEncoder
from kvrelay.services.gateway.http_errors import HttpError
from kvrelay.services.gateway.parts import parts_of
from kvrelay.services.gateway.protocol import ResponseFormatter

BlockType = Literal["text", "thinking", "tool_use"]

_PLAIN_SIGNATURE = "kvrelay"  # Clients send a thinking block back only if it has a signature.
# Nearly every token becomes one of these events, so all but its index and text is encoded here.
_DELTA_EVENT = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%s","%s":%s}}\n\n'
)
_DELTA_FIELDS = {
    b"text_delta": b"text",
    b"thinking_delta": b"thinking",
    b"signature_delta": b"signature",
    b"input_json_delta": b"partial_json",
}
_PING_EVENT = b'event: ping\ndata: {"type":"ping"}\n\n'
_OMITTED_CHARS_PER_PING = 256  # Clients and proxies give up on a stream that stays silent.


class MessageFormatter(ResponseFormatter):
    def __init__(
        self, request_id: str, *, stream: bool, max_tokens: int, omit_thinking: bool
    ) -> None:
        super().__init__(f"msg_{request_id}", stream=stream)
        self.takes_deltas = stream
        self._request_id = request_id
        self._max_tokens = max_tokens
        self._omit_thinking = omit_thinking
        self._has_started = False
        self._has_call = False
        self._has_whole_call = False
        self._stop: Json = {}
        self._index = -1  # of the last block that has begun
        self._open_block: BlockType | None = None
        self._tool_input = ToolInput()
        self._omitted_reasoning: list[str] = []
        self._omitted_chars = 0

    def events(self, output: GenerateResponse) -> bytes:
        events = []
        if not self._has_started:
            self._has_started = True
            usage = Usage(
                prompt_tokens=output.usage.prompt_tokens, cached_tokens=output.usage.cached_tokens
            )
            message = self._message(output.model, [], usage)
            events.append(_event("message_start", message=message))
        events += map(self._part_events, parts_of(output))
        if output.finish_reason:
            self._stop = self._stop_fields(output)
            events.append(self._end_block())
        return b"".join(events)

    def delta_events(self, index: int, text: str, reasoning: str) -> bytes:
        events = self._reasoning_events(reasoning) if reasoning else b""
        return events + self._text_events(text) if text else events

    def closing_events(self, usages: Mapping[int, Usage]) -> bytes:
        ending = _event("message_delta", delta=self._stop, usage=_usage(usages[0]))
        return ending + _event("message_stop")

    def error_events(self, error: HttpError) -> bytes:
        return _event("error", error=error_body(error)["error"], request_id=self._request_id)

    def whole_reply(
        self, choices: Mapping[int, BufferedChoice], encode: JsonEncoder
    ) -> Iterator[bytes]:
        output = choices[0].merged()
        content = list(self._whole_blocks(parts_of(output)))
        message = self._message(output.model, content, output.usage)
        return encode(message | self._stop_fields(output))

    def _message(self, model: str, content: list[Json], usage: Usage) -> Json:
        return {
            "id": self.reply_id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _stop_fields(self, last_output: GenerateResponse) -> Json:
        stop_reason = self._stop_reason(last_output)
        stop_sequence = last_output.stop_string if stop_reason == "stop_sequence" else None
        return {"stop_reason": stop_reason, "stop_sequence": stop_sequence}

    def _stop_reason(self, last_output: GenerateResponse) -> str:
        if last_output.finish_reason == inference_pb2.FINISH_REASON_ABORT:
            # Any stop_reason would pass the reply off as finished.
            raise HttpError(409, "The request was aborted before its reply ended.")
        if last_output.finish_reason == inference_pb2.FINISH_REASON_LENGTH:
            reached_max_tokens = last_output.usage.completion_tokens >= self._max_tokens
            return "max_tokens" if reached_max_tokens else "model_context_window_exceeded"
        # Clients run calls only at "tool_use", so a whole call outranks a stop sequence.
        if last_output.stop_string and not self._has_whole_call:
            return "stop_sequence"
        return "tool_use" if self._has_call else "end_turn"

    def _end_call(self, call_end: inference_pb2.CallEnd) -> str:
        """Returns the rest of the call's input."""
        self._has_call = True
        self._has_whole_call |= not call_end.is_broken
        tool_input = self._tool_input
        self._tool_input = ToolInput()
        return tool_input.finish(
            is_broken=call_end.is_broken, malformed_text=call_end.malformed_text
        )

    def _whole_blocks(self, parts: Sequence[ReplyPart]) -> Iterator[Json]:
        call: Json = {}
        input_json = ""
        for kind, run in groupby(parts, key=lambda part: part.WhichOneof("kind")):
            match kind:
                case "text":
                    if text := "".join(part.text for part in run):
                        yield {"type": "text", "text": text}
                case "reasoning":
                    if reasoning := "".join(part.reasoning for part in run):
                        yield self._thinking_block(reasoning)
                case "call_start":
                    call = _tool_use_block(next(run).call_start)
                    input_json = ""
                case "arguments":
                    input_json = self._tool_input.push("".join(part.arguments for part in run))
                case "call_end":
                    input_json += self._end_call(next(run).call_end)
                    yield call | {"input": from_json(input_json)}

    def _thinking_block(self, reasoning: str) -> Json:
        if self._omit_thinking:
            signature = carried_reasoning.encode(reasoning)
            return {"type": "thinking", "thinking": "", "signature": signature}
        return {"type": "thinking", "thinking": reasoning, "signature": _PLAIN_SIGNATURE}

    def _part_events(self, part: ReplyPart) -> bytes:
        match part.WhichOneof("kind"):
            case "text" if part.text:
                return self._text_events(part.text)
            case "reasoning" if part.reasoning:
                return self._reasoning_events(part.reasoning)
            case "call_start":
                return self._begin_block(_tool_use_block(part.call_start))
            case "arguments":
                self.held_bytes += len(part.arguments)  # They are repeated if the call breaks.
                return self._delta(b"input_json_delta", self._tool_input.push(part.arguments))
            case "call_end":
                rest = self._end_call(part.call_end)
                return self._delta(b"input_json_delta", rest) + self._end_block()
            case _:
                return b""

    def _text_events(self, text: str) -> bytes:
        opening = b""
        if self._open_block != "text":
            opening = self._begin_block({"type": "text", "text": ""})
        return opening + self._delta(b"text_delta", text)

    def _reasoning_events(self, reasoning: str) -> bytes:
        opening = b""
        if self._open_block != "thinking":
            opening = self._begin_block({"type": "thinking", "thinking": "", "signature": ""})
        if not self._omit_thinking:
            return opening + self._delta(b"thinking_delta", reasoning)
        self._omitted_reasoning.append(reasoning)
        self.held_bytes += len(reasoning)
        ping_count, self._omitted_chars = divmod(
            self._omitted_chars + len(reasoning), _OMITTED_CHARS_PER_PING
        )
        return opening + ping_count * _PING_EVENT

    def _begin_block(self, block: Json) -> bytes:
        ending = self._end_block()
        self._index += 1
        self._open_block = block["type"]
        return ending + _event("content_block_start", index=self._index, content_block=block)

    def _end_block(self) -> bytes:
        if self._open_block is None:
            return b""
        signature = b""
        if self._open_block == "thinking":
            block = self._thinking_block("".join(self._omitted_reasoning))
            self._omitted_reasoning.clear()
            signature = self._delta(b"signature_delta", block["signature"])
        self._open_block = None
        return signature + _event("content_block_stop", index=self._index)

    def _delta(self, delta_type: bytes, text: str) -> bytes:
        if not text:
            return b""
        quoted = to_json(text, ensure_ascii=True)
        return _DELTA_EVENT % (self._index, delta_type, _DELTA_FIELDS[delta_type], quoted)


def _event(event_type: str, **fields: object) -> bytes:
    # An event is ASCII, because some clients split lines at U+2028 and the like.
    data = to_json({"type": event_type, **fields}, ensure_ascii=True)
    return b"event: %s\ndata: %s\n\n" % (event_type.encode(), data)


def _tool_use_block(start: inference_pb2.CallStart) -> Json:
    return {"type": "tool_use", "id": start.id, "name": start.name, "input": {}}


def _usage(usage: Usage) -> Json:
    """The three counts of input add up to the prompt. Filling the cache costs nothing extra."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
