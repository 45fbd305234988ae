"""The router's outputs as a response, and as the events that stream it.

A reply that is not streamed goes through the same steps without sending their events, so both end
in the same response.
"""

import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from http import HTTPStatus

from pydantic_core import to_json

from kvrelay.proto.v1 import inference_pb2
from kvrelay.proto.v1.inference_pb2 import CallEnd, CallStart, GenerateResponse, Usage
from kvrelay.services.gateway.apis.responses.errors import error_body
from kvrelay.services.gateway.apis.responses.logprobs import ReplyTokens, TokenCursor
from kvrelay.services.gateway.apis.responses.output_items import (
    Call,
    CustomToolCall,
    Event,
    FunctionCall,
    Message,
    OutputItem,
    Reasoning,
    Status,
)
from kvrelay.services.gateway.apis.responses.requests import ReplyOptions
from kvrelay.services.gateway.apis.responses.tools import ToolIdentity
from kvrelay.services.gateway.buffered import BufferedChoice
from kvrelay.services.gateway.encoding import Json, JsonEncoder
from kvrelay.services.gateway.http_errors import HttpError
from kvrelay.services.gateway.parts import parts_of
from kvrelay.services.gateway.protocol import ResponseFormatter

# A stream's last events repeat all of its logprobs four times, and are made in one go.
MAX_STREAMED_LOGPROBS = 1 << 16

_SOCKET_BUFFER_BYTES = 64 << 10
_BYTES_PER_TOOL = 256  # about what a tool's identity takes
_SAMPLE_DELTA = "sample delta"
# The finish reasons that leave a response incomplete, each with the API's name for it.
_INCOMPLETE_REASONS = {
    inference_pb2.FINISH_REASON_LENGTH: "max_output_tokens",
    inference_pb2.FINISH_REASON_ABORT: None,
}


class _EventWriter:
    """Numbers and encodes a stream's events. They are ASCII: some clients split lines at U+2028."""

    def __init__(self) -> None:
        self._sequence_number = 0
        self._unsent: list[bytes] = []

    def write(self, events: Iterable[Event]) -> None:
        for event in events:
            self.write_encoded(self.encode(event))

    def encode(self, event: Event) -> bytes:
        """Returns an event up to its sequence number, which is its last field."""
        members = to_json({"type": event.type, **event.fields}, ensure_ascii=True)[:-1]
        return b"event: %b\ndata: %b" % (event.type.encode(), members)

    def write_encoded(self, encoded: bytes) -> None:
        self._unsent.append(b'%b,"sequence_number":%d}\n\n' % (encoded, self._sequence_number))
        self._sequence_number += 1

    def take(self) -> bytes:
        unsent = b"".join(self._unsent)
        self._unsent.clear()
        return unsent


class ResponsesFormatter(ResponseFormatter):
    def __init__(self, request_id: str, options: ReplyOptions) -> None:
        super().__init__(f"resp_{request_id}", stream=options.stream)
        self.takes_deltas = options.stream and not options.logprobs
        # A client may reuse its request ids, and the ids of responses and items must be unique.
        self.response_id = f"resp_{secrets.token_hex(16)}"
        self.status = "in_progress"
        self.is_stored = False
        self.model = ""  # The first output names it.
        self.held_bytes = _bytes_held_for(options)
        self._options = options
        self._created_at = int(time.time())
        self._ending: Json = {}  # the fields that only a finished response has
        self._items: list[OutputItem] = []
        self._open_item: OutputItem | None = None
        self._has_begun = False
        self._writer = _EventWriter()
        # The open item's delta events differ only in the delta, so the rest is encoded once.
        self._around_delta: list[tuple[bytes, bytes]] = []
        self._tokens = ReplyTokens()
        self._item_cursor = TokenCursor(self._tokens)
        self._delta_cursor = TokenCursor(self._tokens)

    def events(self, output: GenerateResponse) -> bytes:
        self.held_bytes += sum(kept.ByteSize() for kept in (*parts_of(output), *output.logprobs))
        self._tokens.extend(output.logprobs)
        self._add_output(output)
        if self._tokens.logprob_count > MAX_STREAMED_LOGPROBS and not output.finish_reason:
            raise HttpError(
                HTTPStatus.BAD_REQUEST,
                f"A streamed response holds at most {MAX_STREAMED_LOGPROBS} logprobs. "
                "Lower top_logprobs, or do not stream.",
                param="top_logprobs",
            )
        return self._writer.take()

    def delta_events(self, index: int, text: str, reasoning: str) -> bytes:
        self.held_bytes += len(text) + len(reasoning)
        self._begin()
        self._add_reasoning(reasoning)
        self._add_text(text)
        return self._writer.take()

    def closing_events(self, usages: Mapping[int, Usage]) -> bytes:
        self._send_response(f"response.{self.status}")
        return self._writer.take()

    def error_events(self, error: HttpError) -> bytes:
        self._begin()
        self.fail(error)
        # OpenAI's SDKs raise an exception for the nested error, and ignore the fields beside it.
        nested = error_body(error)["error"]
        nested["code"] = nested["code"] or nested["type"]
        fields = {name: nested[name] for name in ("code", "message", "param")}
        self._send([Event("error", fields | {"error": nested})])
        self._send_response("response.failed")
        return self._writer.take()

    def whole_reply(
        self, choices: Mapping[int, BufferedChoice], encode: JsonEncoder
    ) -> Iterator[bytes]:
        self._tokens.extend(choices[0].logprobs)
        self._add_output(choices[0].merged())
        return self._response_in_parts(encode)

    def fail(self, error: HttpError) -> None:
        """Ends the response as failed. An open item is not announced as done: none may run it."""
        if self._open_item:
            self._settle_open_item("incomplete")
        self.status = "failed"
        self._ending = {"error": {"code": _error_code(error), "message": error.message}}

    def response_json(self) -> bytes:
        """Returns the response as it stands. An item's text is in it once the item is closed."""
        return b"".join(self._response_in_parts(_encode_as_ascii))

    def _response_in_parts(self, encode: JsonEncoder) -> Iterator[bytes]:
        response = {
            "id": self.response_id,
            "object": "response",
            "created_at": self._created_at,
            "completed_at": None,
            "status": self.status,
            "model": self.model,
            "output": [item.to_json() for item in self._items],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": self.is_stored,
        }
        parts = encode(response | self._ending)
        last_part = next(parts)
        for part in parts:
            yield last_part
            last_part = part
        yield last_part.removesuffix(b"}") + b","
        yield self._options.echoed_json.removeprefix(b"{")

    def _add_output(self, output: GenerateResponse) -> None:
        self.model = output.model or self.model
        self._begin()
        for part in parts_of(output):
            match part.WhichOneof("kind"):
                case "reasoning":
                    self._add_reasoning(part.reasoning)
                case "text":
                    self._add_text(part.text)
                case "call_start":
                    self._start_call(part.call_start)
                case "arguments":
                    self._send_delta(self._open_call.append(part.arguments))
                case "call_end":
                    self._end_call(part.call_end)
        if output.finish_reason:
            self._finish(output)

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._send_response("response.created")
            self._send_response("response.in_progress")

    def _add_reasoning(self, piece: str) -> None:
        options = self._options
        if not piece:
            return
        if options.logprobs:
            self._delta_cursor.take(piece)
        if not options.reasoning:
            if options.logprobs and self._open_item is None:
                self._item_cursor.take(piece)
            return
        item = self._open_item
        if not isinstance(item, Reasoning):
            index = len(self._items)
            item = Reasoning(self.response_id, index, has_summary=options.reasoning_summary)
            self._open(item)
        self._send_delta(item.append(piece))

    def _add_text(self, piece: str) -> None:
        if not piece:
            return
        message = self._open_item if isinstance(self._open_item, Message) else self._open_message()
        message.append(piece)
        if self._options.logprobs:
            self._send(message.delta_events(piece, self._delta_cursor.take(piece)))
        else:
            self._send_delta(piece)

    def _open_message(self) -> Message:
        message = Message(self.response_id, len(self._items), self._tokens)
        self._open(message)
        return message

    def _start_call(self, start: CallStart) -> None:
        tool = self._options.tools.get(start.name) or ToolIdentity(start.name)
        call_class = CustomToolCall if tool.is_custom else FunctionCall
        self._open(call_class(self.response_id, len(self._items), start.id, tool))

    def _end_call(self, end: CallEnd) -> None:
        if end.is_broken:
            self._send_delta(self._open_call.append_malformed(end.malformed_text))
        self._close("incomplete" if end.is_broken else "completed")

    @property
    def _open_call(self) -> Call:
        assert isinstance(self._open_item, Call)  # The router puts no other part inside a call.
        return self._open_item

    def _finish(self, output: GenerateResponse) -> None:
        is_incomplete = output.finish_reason in _INCOMPLETE_REASONS
        status: Status = "incomplete" if is_incomplete else "completed"
        if not self._items:
            self._open_message()  # Clients take a response without items for a failure.
        self._close(status)
        self.status = status
        self._ending = {"usage": _usage(output.usage)}
        if is_incomplete:
            reason = _INCOMPLETE_REASONS[output.finish_reason]
            self._ending["incomplete_details"] = {"reason": reason}
        else:
            self._ending["completed_at"] = int(time.time())

    def _open(self, item: OutputItem) -> None:
        self._close("completed")
        self._items.append(item)
        self._open_item = item
        if self.stream:
            self._send([_item_event("added", item), *item.opening_events()])
            samples = map(self._writer.encode, item.delta_events(_SAMPLE_DELTA))
            splits = (sample.rpartition(to_json(_SAMPLE_DELTA)) for sample in samples)
            self._around_delta = [(before, after) for before, _, after in splits]

    def _close(self, status: Status) -> None:
        if item := self._open_item:
            self._send(self._settle_open_item(status))
            self._send([_item_event("done", item)])

    def _settle_open_item(self, status: Status) -> list[Event]:
        """Closes the open item, and returns its last events."""
        item = self._open_item
        assert item
        self._open_item = None
        if self._options.logprobs and not isinstance(item, Call):
            tokens = self._item_cursor.take(item.text)
            if isinstance(item, Message):
                item.tokens = tokens
        return item.close(status)

    def _send(self, events: Iterable[Event]) -> None:
        if self.stream:
            self._writer.write(events)

    def _send_delta(self, delta: str) -> None:
        if self.stream and delta:
            encoded = to_json(delta, ensure_ascii=True)
            for before, after in self._around_delta:
                self._writer.write_encoded(before + encoded + after)

    def _send_response(self, event_type: str) -> None:
        if self.stream:
            opening = self._writer.encode(Event(event_type, {}))
            self._writer.write_encoded(b'%b,"response":%b' % (opening, self.response_json()))


def _bytes_held_for(options: ReplyOptions) -> int:
    """The two opening events repeat the request, and wait in memory if the socket is full."""
    echoed_bytes = len(options.echoed_json)
    unsent_bytes = max(0, 2 * echoed_bytes - _SOCKET_BUFFER_BYTES) if options.stream else 0
    return echoed_bytes + unsent_bytes + _BYTES_PER_TOOL * len(options.tools)


def _encode_as_ascii(value: Json) -> Iterator[bytes]:
    yield to_json(value, ensure_ascii=True)


def _item_event(stage: str, item: OutputItem) -> Event:
    fields = {"output_index": item.index, "item": item.to_json()}
    return Event(f"response.output_item.{stage}", fields)


def _error_code(error: HttpError) -> str:
    """Returns one of the few codes that a failed response may have."""
    if error.status == HTTPStatus.TOO_MANY_REQUESTS:
        return "rate_limit_exceeded"
    return "invalid_prompt" if error.status < HTTPStatus.INTERNAL_SERVER_ERROR else "server_error"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
