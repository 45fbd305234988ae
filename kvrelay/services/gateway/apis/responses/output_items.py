"""The items of a response's `output`, each with the events that stream it.

An item is opened, is given pieces of its text, and is closed. The formatter sends the events
`output_item.added` and `output_item.done` around the item's own.
"""

from abc import ABC, abstractmethod
from io import StringIO
from typing import ClassVar, Literal, NamedTuple

from kvrelay.services.gateway.apis import carried_reasoning
from kvrelay.services.gateway.apis.responses.custom_input import InputDecoder
from kvrelay.services.gateway.apis.responses.logprobs import ReplyTokens
from kvrelay.services.gateway.apis.responses.tools import ToolIdentity
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.parts import BROKEN_CALL_ENDING

Status = Literal["in_progress", "completed", "incomplete"]


class Event(NamedTuple):
    type: str
    fields: Json


class OutputItem(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, response_id: str, index: int) -> None:
        self.id = f"{self.id_prefix}_{response_id.removeprefix('resp_')}_{index}"
        self.index = index
        self.status: Status = "in_progress"
        self._text = StringIO()

    @property
    def text(self) -> str:
        return self._text.getvalue()

    @abstractmethod
    def to_json(self) -> Json: ...

    def opening_events(self) -> list[Event]:
        return []

    def append(self, piece: str) -> str:
        """Adds what the model wrote, and returns the delta for the client, which may be empty."""
        self._text.write(piece)
        return piece

    @abstractmethod
    def delta_events(self, delta: str) -> list[Event]: ...

    @abstractmethod
    def close(self, status: Status) -> list[Event]:
        """Settles the item, and returns its last events."""

    def _event(self, name: str, **fields: object) -> Event:
        return Event(f"response.{name}", {"item_id": self.id, "output_index": self.index, **fields})


class Message(OutputItem):
    id_prefix = "msg"

    def __init__(self, response_id: str, index: int, reply_tokens: ReplyTokens) -> None:
        super().__init__(response_id, index)
        self.tokens = range(0)  # those that spell the text, if logprobs were asked for
        self._reply_tokens = reply_tokens

    def to_json(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "status": self.status,
            "role": "assistant",
            "content": [] if self.status == "in_progress" else [self._part()],
        }

    def opening_events(self) -> list[Event]:
        return [self._event("content_part.added", content_index=0, part=self._part())]

    def delta_events(self, delta: str, tokens: range = range(0)) -> list[Event]:
        logprobs = self._reply_tokens.to_json(tokens, with_bytes=False)
        return [self._event("output_text.delta", content_index=0, delta=delta, logprobs=logprobs)]

    def close(self, status: Status) -> list[Event]:
        self.status = status
        logprobs = self._reply_tokens.to_json(self.tokens, with_bytes=False)
        return [
            self._event("output_text.done", content_index=0, text=self.text, logprobs=logprobs),
            self._event("content_part.done", content_index=0, part=self._part()),
        ]

    def _part(self) -> Json:
        logprobs = self._reply_tokens.to_json(self.tokens, with_bytes=True)
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": logprobs}


class Reasoning(OutputItem):
    """The summary, if one is asked for, is the reasoning itself. Many clients show only that."""

    id_prefix = "rs"

    def __init__(self, response_id: str, index: int, *, has_summary: bool) -> None:
        super().__init__(response_id, index)
        self._has_summary = has_summary

    def to_json(self) -> Json:
        item: Json = {
            "id": self.id,
            "type": "reasoning",
            "status": self.status,
            "summary": [],
            "content": [],
        }
        if self.status != "in_progress":
            item["content"].append(self._content_part())
            if self._has_summary:
                item["summary"].append(self._summary_part())
            item["encrypted_content"] = carried_reasoning.encode(self.text)
        return item

    def opening_events(self) -> list[Event]:
        events = [self._event("content_part.added", content_index=0, part=self._content_part())]
        if self._has_summary:
            events.append(self._summary_event("part.added", part=self._summary_part()))
        return events

    def delta_events(self, delta: str) -> list[Event]:
        events = [self._event("reasoning_text.delta", content_index=0, delta=delta)]
        if self._has_summary:
            events.append(self._summary_event("text.delta", delta=delta))
        return events

    def close(self, status: Status) -> list[Event]:
        self.status = status
        events = [
            self._event("reasoning_text.done", content_index=0, text=self.text),
            self._event("content_part.done", content_index=0, part=self._content_part()),
        ]
        if self._has_summary:
            events.append(self._summary_event("text.done", text=self.text))
            events.append(self._summary_event("part.done", part=self._summary_part()))
        return events

    def _content_part(self) -> Json:
        return {"type": "reasoning_text", "text": self.text}

    def _summary_part(self) -> Json:
        return {"type": "summary_text", "text": self.text}

    def _summary_event(self, name: str, **fields: object) -> Event:
        return self._event(f"reasoning_summary_{name}", summary_index=0, **fields)


class Call(OutputItem):
    """A call of either kind of tool. Its text is the arguments that the model wrote."""

    def __init__(self, response_id: str, index: int, call_id: str, tool: ToolIdentity) -> None:
        super().__init__(response_id, index)
        self._call_id = call_id
        self._tool = tool

    @abstractmethod
    def append_malformed(self, piece: str) -> str:
        """Is like `append`, for the last piece of a broken call, which may be empty."""

    def _call_json(self, item_type: str) -> Json:
        item = {
            "id": self.id,
            "type": item_type,
            "status": self.status,
            "call_id": self._call_id,
            "name": self._tool.name,
        }
        if self._tool.namespace:
            item["namespace"] = self._tool.namespace
        return item


class FunctionCall(Call):
    id_prefix = "fc"

    def to_json(self) -> Json:
        return self._call_json("function_call") | {"arguments": self.text}

    def append_malformed(self, piece: str) -> str:
        return self.append(piece + BROKEN_CALL_ENDING)

    def delta_events(self, delta: str) -> list[Event]:
        return [self._event("function_call_arguments.delta", delta=delta)]

    def close(self, status: Status) -> list[Event]:
        self.status = status
        return [self._event("function_call_arguments.done", arguments=self.text)]


class CustomToolCall(Call):
    """If the call breaks, its input is the model's unfinished JSON, and not the text inside that.

    Clients run a custom call without looking at its status, and the first half of a command or of
    a patch may well be a valid one.
    """

    id_prefix = "ctc"

    def __init__(self, response_id: str, index: int, call_id: str, tool: ToolIdentity) -> None:
        super().__init__(response_id, index, call_id, tool)
        self._decoder = InputDecoder()
        self._decoded = StringIO()

    def to_json(self) -> Json:
        return self._call_json("custom_tool_call") | {"input": self._input}

    def append(self, piece: str) -> str:
        delta = self._decoder.push(super().append(piece))
        self._decoded.write(delta)
        return delta

    def append_malformed(self, piece: str) -> str:
        super().append(piece)
        return ""

    def delta_events(self, delta: str) -> list[Event]:
        return [self._event("custom_tool_call_input.delta", delta=delta)]

    def close(self, status: Status) -> list[Event]:
        rest = self._decoder.finish(self.text) if status == "completed" else None
        self.status = "incomplete" if rest is None else "completed"
        events = []
        if rest:
            self._decoded.write(rest)
            events = self.delta_events(rest)
        return [*events, self._event("custom_tool_call_input.done", input=self._input)]

    @property
    def _input(self) -> str:
        return self.text if self.status == "incomplete" else self._decoded.getvalue()
