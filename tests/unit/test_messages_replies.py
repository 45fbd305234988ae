"""Anthropic's events and whole messages, for every kind of reply that a router may give."""

import json
import sys

import anthropic.types
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.proto.v1 import inference_pb2
from kvrelay.proto.v1.inference_pb2 import GenerateResponse
from kvrelay.services.gateway import encoding
from kvrelay.services.gateway.apis import carried_reasoning
from kvrelay.services.gateway.apis.anthropic.errors import error_body
from kvrelay.services.gateway.apis.anthropic.formatter import MessageFormatter
from kvrelay.services.gateway.apis.anthropic.tool_input import ToolInput
from kvrelay.services.gateway.buffered import BufferedChoice
from kvrelay.services.gateway.http_errors import HttpError, overloaded
from support.anthropic_events import accumulated, checked, events_in

USAGE = {"prompt_tokens": 20, "cached_tokens": 16, "completion_tokens": 7, "reasoning_tokens": 2}
INVALID = {"INVALID_JSON": True}

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300)
TEXTS = st.text('a é😀\u2028"\\\n{}[],:u', max_size=6)
VALUES = st.recursive(
    SCALARS | TEXTS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(TEXTS, values, max_size=3),
    max_leaves=6,
)
ARGUMENTS = st.builds(
    json.dumps,
    st.dictionaries(TEXTS, VALUES, max_size=3),
    ensure_ascii=st.booleans(),
    indent=st.sampled_from([None, 1]),
)


def call(*arguments, **ending):
    start = {"call_start": {"id": "call_1", "name": "f"}}
    return [start, *({"arguments": piece} for piece in arguments), {"call_end": ending}]


def outputs_of(parts, finish_reason=inference_pb2.FINISH_REASON_STOP, **ending):
    outputs = [GenerateResponse(model="m", usage=USAGE)]
    outputs += [GenerateResponse(parts=[part]) for part in parts]
    return [*outputs, GenerateResponse(finish_reason=finish_reason, usage=USAGE, **ending)]


def new_formatter(*, stream=True, max_tokens=7, omit_thinking=False):
    return MessageFormatter("1", stream=stream, max_tokens=max_tokens, omit_thinking=omit_thinking)


def streamed(outputs, **options):
    formatter = new_formatter(**options)
    events = b"".join(map(formatter.events, outputs))
    return (events + formatter.closing_events({0: outputs[-1].usage})).decode("ascii")


def whole(outputs, **options):
    choice = BufferedChoice()
    for output in outputs:
        choice.add(output)
    parts = new_formatter(stream=False, **options).whole_reply({0: choice}, encoding.in_parts)
    return checked(anthropic.types.Message, json.loads(b"".join(parts)))


def message_of(outputs, **options):
    """Returns the whole message, which the SDK must also make of the stream."""
    message = whole(outputs, **options)
    assert accumulated(streamed(outputs, **options)) == message
    return message


def inputs_of(parts):
    return [block["input"] for block in message_of(outputs_of(parts))["content"]]


def cut(data, text):
    places = sorted(data.draw(st.sets(st.integers(0, len(text)))))
    return [text[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]


def test_blocks_come_in_the_order_in_which_the_model_wrote_them():
    parts = [{"reasoning": "H"}, {"reasoning": "m"}, {"text": "a\u2028"}, *call('{"x"', ": 1}")]
    parts += [*call(), {"reasoning": "So"}, {"text": "b"}, {"text": "c"}]
    message = message_of(outputs_of(parts))
    assert message["content"] == [
        {"type": "thinking", "thinking": "Hm", "signature": "kvrelay"},
        {"type": "text", "text": "a\u2028"},
        {"type": "tool_use", "id": "call_1", "name": "f", "input": {"x": 1}},
        {"type": "tool_use", "id": "call_1", "name": "f", "input": {}},
        {"type": "thinking", "thinking": "So", "signature": "kvrelay"},
        {"type": "text", "text": "bc"},
    ]
    assert message["usage"] == {
        "input_tokens": 4,
        "cache_read_input_tokens": 16,
        "cache_creation_input_tokens": 0,
        "output_tokens": 7,
        "output_tokens_details": {"thinking_tokens": 2},
    }


def test_the_quick_path_gives_the_same_bytes():
    quick = new_formatter()
    slow = new_formatter()
    for formatter in (quick, slow):
        formatter.events(GenerateResponse(model="m"))
    for text, reasoning in [("", "a"), ("", ""), ('"%s', "b"), ("é", ""), ("", "c")]:
        expected = slow.events(GenerateResponse(text=text, reasoning=reasoning))
        assert quick.delta_events(0, text, reasoning) == expected


def test_a_calls_name_and_a_long_value_are_sent_as_they_come():
    formatter = new_formatter()
    _, start, first, second, *_ = map(formatter.events, outputs_of(call('{"a": "b', "c", '"}')))
    assert events_in(start.decode())[0]["content_block"]["name"] == "f"
    assert events_in(first.decode())[0]["delta"]["partial_json"] == '{"a": "b'
    assert events_in(second.decode())[0]["delta"]["partial_json"] == "c"


@settings(max_examples=100)
@given(ARGUMENTS, st.data())
def test_a_whole_call_keeps_its_arguments_however_they_are_cut(arguments, data):
    assert inputs_of(call(*cut(data, arguments))) == [json.loads(arguments)]


@settings(max_examples=200)
@given(ARGUMENTS, TEXTS, st.data())
def test_a_broken_call_has_no_usable_argument_and_spares_its_neighbours(whole_text, garbage, data):
    beginning = whole_text[: data.draw(st.integers(0, len(whole_text) - 1))]
    broken = call(*cut(data, beginning), is_broken=True, malformed_text=garbage)
    before, tool_input, after = inputs_of([*call('{"a": 1}'), *broken, *call('{"b": 2}')])
    assert (before, after) == ({"a": 1}, {"b": 2})
    assert tool_input.pop("INVALID_JSON") == beginning + garbage
    assert tool_input == dict.fromkeys(tool_input, INVALID)
    assert tool_input.keys() <= json.loads(whole_text).keys()


@pytest.mark.parametrize(
    "value", [r'"\ud800"', r'"\udc00 and then more"', "1e999", "9" * 5000, "[" * 300 + "]" * 300]
)
def test_valid_json_that_the_sdk_could_not_parse_counts_as_broken(value):
    arguments = f'{{"a": 1, "b": {value}}}'
    pieces = [arguments[start : start + 7] for start in range(0, len(arguments), 7)]
    [tool_input] = inputs_of(call(*pieces))
    assert tool_input.pop("INVALID_JSON") == arguments
    assert tool_input["a"] == tool_input.get("b", INVALID) == INVALID


@pytest.mark.parametrize("opening", ['{"a": "', '{"', '{"a": 1', '{"a": "\\ud800'])
def test_a_long_call_is_scanned_once(opening):
    tool_input = ToolInput()
    scanned_chars = 0

    def count_scanned(frame, event, _):
        nonlocal scanned_chars
        if event == "call" and frame.f_code.co_name.startswith("_scan"):
            scanned_chars += len(frame.f_locals["text"])

    tool_input.push(opening)
    sys.setprofile(count_scanned)
    try:
        for _ in range(10_000):
            tool_input.push("1234567890")
    finally:
        sys.setprofile(None)
    assert 0 < scanned_chars <= 100_000


def test_omitted_thinking_travels_in_the_signature_and_pings_fill_the_silence():
    outputs = outputs_of([*[{"reasoning": "Zürich? "}] * 100, {"text": "a"}, {"reasoning": "b"}])
    first, _, second = message_of(outputs, omit_thinking=True)["content"]
    assert first["thinking"] == second["thinking"] == ""
    assert carried_reasoning.decode(first["signature"]) == "Zürich? " * 100
    assert carried_reasoning.decode(second["signature"]) == "b"
    assert events_in(streamed(outputs, omit_thinking=True)).count({"type": "ping"}) == 3


BROKEN_CALL = call("{", is_broken=True)
AT_LENGTH = {"finish_reason": inference_pb2.FINISH_REASON_LENGTH}


@pytest.mark.parametrize(
    ("parts", "ending", "stop_reason"),
    [
        ([], {}, "end_turn"),
        ([], {"stop_token_id": 5}, "end_turn"),
        (call("{}"), {}, "tool_use"),
        (call("{}"), {"stop_string": "x"}, "tool_use"),
        (BROKEN_CALL, {}, "tool_use"),
        (BROKEN_CALL, {"stop_string": "x"}, "stop_sequence"),
        (call("{}") + BROKEN_CALL, AT_LENGTH, "max_tokens"),
    ],
)
def test_the_stop_reason_tells_the_client_what_to_do_next(parts, ending, stop_reason):
    message = message_of(outputs_of(parts, **ending))
    assert message["stop_reason"] == stop_reason
    assert message["stop_sequence"] == ("x" if stop_reason == "stop_sequence" else None)


@pytest.mark.parametrize("format_reply", [streamed, whole])
def test_an_aborted_reply_is_not_passed_off_as_finished(format_reply):
    with pytest.raises(HttpError, match="aborted"):
        format_reply(outputs_of([{"text": "a"}], inference_pb2.FINISH_REASON_ABORT))


@pytest.mark.parametrize(
    ("error", "error_type"),
    [
        (overloaded("Full."), "rate_limit_error"),
        (HttpError(503, "No worker."), "overloaded_error"),
        (HttpError(500, "A bug."), "api_error"),
    ],
)
def test_a_failure_has_one_form_before_and_within_a_stream(error, error_type):
    [event] = events_in(new_formatter().error_events(error).decode())
    assert checked(anthropic.types.ErrorResponse, event) == error_body(error) | {"request_id": "1"}
    assert event["error"] == {"type": error_type, "message": error.message}
