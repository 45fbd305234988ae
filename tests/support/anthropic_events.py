"""Checks Anthropic's events and messages against its SDK's types, and joins them as it does."""

import json
import re

from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

_EVENT = TypeAdapter(RawMessageStreamEvent)
_EVENT_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )+content_block_stop )*"
    r"message_delta message_stop"
)
_DELTA_TYPES = {
    "text": {"text_delta"},
    "thinking": {"thinking_delta", "signature_delta"},
    "tool_use": {"input_json_delta"},
}


def _assert_no_unknown_fields(value):
    """The SDK's types keep unknown fields, which would hide a misspelled optional one."""
    if isinstance(value, BaseModel):
        assert not value.model_extra
        value = list(vars(value).values())
    if isinstance(value, list):
        for item in value:
            _assert_no_unknown_fields(item)


def checked(sdk_type, raw):
    """Returns the JSON as it is, if it is exactly of the SDK's type."""
    _assert_no_unknown_fields(TypeAdapter(sdk_type).validate_json(json.dumps(raw), strict=True))
    return raw


def events_in(stream):
    events = []
    for event in stream.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def accumulated(stream):
    """Returns the message that the SDK makes of a stream, after checking each event."""
    events = [event for event in events_in(stream) if event != {"type": "ping"}]
    assert _EVENT_ORDER.fullmatch(" ".join(event["type"] for event in events))
    message = None
    inputs = {}
    for raw in events:
        event = _EVENT.validate_python(raw, strict=True)
        _assert_no_unknown_fields(event)
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=inputs)
        if event.type.startswith("content_block"):
            assert event.index == len(message.content) - 1
        if event.type == "content_block_delta":
            assert event.delta.type in _DELTA_TYPES[message.content[-1].type]
    for index, text in inputs.items():  # The SDK would also take JSON that is not complete.
        assert json.loads(text) == message.content[index].input
    # The SDK itself sets stop_details.
    as_json = message.model_dump(exclude_unset=True, exclude={"stop_details"}, warnings=False)
    return checked(Message, as_json)
