"""Checks the Responses API's objects and streams against the types of OpenAI's SDK."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
# OpenAI's API sends these fields, which the SDK's types lack.
_UNTYPED_FIELDS = {
    "Response": {"store"},
    "ResponseCustomToolCall": {"status"},
    "ResponseErrorEvent": {"error"},
}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# The events of each type of item, between output_item.added and output_item.done, without deltas.
_ITEM_EVENTS = {
    "message": ["content_part.added", "output_text.done", "content_part.done"],
    "reasoning": ["content_part.added", "reasoning_text.done", "content_part.done"],
    "function_call": ["function_call_arguments.done"],
    "custom_tool_call": ["custom_tool_call_input.done"],
}
_SUMMARY_EVENTS = [
    "reasoning_summary_part.added",
    "reasoning_summary_text.done",
    "reasoning_summary_part.done",
]


def checked_response(body):
    """Returns the parsed JSON of a response, once it is known to fit the SDK's type."""
    _refuse_unknown_fields(Response.model_validate_json(body, strict=True))
    return json.loads(body)


def checked_events(body):
    """Returns a stream's events, once their types, numbers and order are known to be right."""
    assert body.isascii()
    *frames, rest = body.decode().split("\n\n")
    assert rest == ""
    events = []
    for number, frame in enumerate(frames):
        name, data = frame.split("\n")
        data = data.removeprefix("data: ")
        _refuse_unknown_fields(_EVENT.validate_json(data, strict=True))
        events.append(json.loads(data))
        assert name == f"event: {events[-1]['type']}"
        assert events[-1]["sequence_number"] == number

    created, in_progress, *item_events, last = events
    assert [created["type"], in_progress["type"]] == ["response.created", "response.in_progress"]
    assert created["response"]["output"] == []
    assert last["type"] in _LAST_EVENTS
    assert last["type"] == f"response.{last['response']['status']}"
    assert last["response"]["id"] == created["response"]["id"]
    if last["type"] != "response.failed":
        indices = [event["output_index"] for event in item_events]
        output = last["response"]["output"]
        assert indices == sorted(indices)
        assert set(indices) == set(range(len(output)))
        for index, item in enumerate(output):
            _check_item(item, [event for event in item_events if event["output_index"] == index])
    return events


def text_of(item):
    if item["type"] in ("message", "reasoning"):
        return item["content"][0]["text"]
    return item["arguments" if item["type"] == "function_call" else "input"]


def without_ids(response):
    """Returns a response without what differs between two runs of one request."""
    output = [item | {"id": None, "call_id": None} for item in response["output"]]
    usage = response["usage"] | {"input_tokens_details": None}
    times = {"created_at": None, "completed_at": None}
    return response | times | {"id": None, "output": output, "usage": usage}


def _check_item(item, events):
    added, *inner, done = events
    assert added["type"] == "response.output_item.added"
    assert (added["item"]["id"], added["item"]["status"]) == (item["id"], "in_progress")
    assert done["type"] == "response.output_item.done"
    assert done["item"] == item
    assert {event["item_id"] for event in inner} == {item["id"]}

    summary = [event for event in inner if "summary_index" in event]
    own = [event for event in inner if "summary_index" not in event]
    is_broken_custom_call = item["type"] == "custom_tool_call" and item["status"] == "incomplete"
    deltas = _check_order(own, _ITEM_EVENTS[item["type"]], text_of(item))
    assert deltas == text_of(item) or is_broken_custom_call
    if item.get("summary"):
        text = item["summary"][0]["text"]
        assert _check_order(summary, _SUMMARY_EVENTS, text) == text
    else:
        assert not summary


def _check_order(events, expected_names, text):
    """Returns the joined deltas, which must come just before the event that has the whole text."""
    deltas = [event["delta"] for event in events if "delta" in event]
    assert all(deltas)
    at = 1 if expected_names[0].endswith(".added") else 0
    delta_names = [expected_names[at].replace(".done", ".delta")] * len(deltas)
    names = [event["type"].removeprefix("response.") for event in events]
    assert names == [*expected_names[:at], *delta_names, *expected_names[at:]]
    assert text in events[at + len(deltas)].values()
    return "".join(deltas)


def _refuse_unknown_fields(value):
    if isinstance(value, BaseModel):
        name = type(value).__name__
        assert set(value.model_extra or ()) <= _UNTYPED_FIELDS.get(name, set()), name
        value = [getattr(value, field) for field in type(value).model_fields]
    if isinstance(value, list):
        for member in value:
            _refuse_unknown_fields(member)
