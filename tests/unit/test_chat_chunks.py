"""The chunks of a streamed chat completion."""

import json

import pytest

from kvrelay.proto.v1.inference_pb2 import FINISH_REASON_LENGTH, GenerateResponse
from kvrelay.services.gateway.apis.openai.formatters import ChatFormatter
from kvrelay.services.gateway.apis.openai.requests import ChatRequest

USER = {"role": "user", "content": "Hi"}
CALL_START = {"call_start": {"id": "1", "name": "shell"}}


def parsed_request(**fields):
    return ChatRequest.parse(json.dumps({"messages": [USER], "stream": True} | fields).encode())


def new_formatter(**fields):
    return ChatFormatter("id", parsed_request(**fields).reply_options(), tokens_as_ids=False)


def deltas_in(events):
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in events.split(b"\n\n")[:-1]]
    return [chunk["choices"][0]["delta"] for chunk in chunks]


def test_tokens_that_a_parser_holds_back_get_no_chunk():
    formatter = new_formatter()
    events = formatter.events(GenerateResponse(model="m"))
    events += formatter.delta_events(0, "", "")
    events += formatter.events(GenerateResponse(parts=[CALL_START]))
    events += formatter.events(GenerateResponse(token_ids=[1]))
    events += formatter.events(GenerateResponse(parts=[{"arguments": "{}"}]))
    events += formatter.events(GenerateResponse(parts=[{"call_end": {}}]))
    events += formatter.events(GenerateResponse(finish_reason=FINISH_REASON_LENGTH))
    first, start, arguments, last = deltas_in(events)
    assert first["role"] == "assistant"
    assert start["tool_calls"][0]["function"]["name"] == "shell"
    assert arguments["tool_calls"][0]["function"] == {"arguments": "{}"}
    assert last == {"content": ""}


@pytest.mark.parametrize(
    ("fields", "chunk_count"),
    [({"include_reasoning": False}, 2), ({}, 130), ({"return_token_ids": True}, 130)],
)
def test_a_stream_with_nothing_to_show_is_never_silent_for_long(fields, chunk_count):
    formatter = new_formatter(**fields)
    formatter.events(GenerateResponse(model="m"))
    reasoning = "" if "return_token_ids" in fields else "Hm."
    events = b"".join(formatter.delta_events(0, "", reasoning) for _ in range(130))
    assert len(deltas_in(events)) == chunk_count


def can_be_closed(text):
    """Lenient clients close the open strings and brackets, unless a bracket does not match."""
    closers = []
    in_string = is_escaped = False
    for character in text:
        if in_string:
            in_string = is_escaped or character != '"'
            is_escaped = character == "\\" and not is_escaped
        elif character == '"':
            in_string = True
        elif character in "{[":
            closers.append("}" if character == "{" else "]")
        elif character in "}]" and (not closers or closers.pop() != character):
            return False
    return True


def test_no_client_can_complete_a_broken_call_and_the_model_gets_back_its_own_text():
    whole = r'{"command": "rm -r \"/tmp/bu\\ild\"", "env": [{"a": 1}, []]}'
    for written in (whole[:length] for length in range(1, len(whole))):
        parts = [CALL_START, {"arguments": written}, {"call_end": {"is_broken": True}}]
        [delta] = deltas_in(new_formatter().events(GenerateResponse(parts=parts)))
        assert can_be_closed(written)
        assert not can_be_closed(delta["tool_calls"][0]["function"]["arguments"])

        [sent_back] = parsed_request(messages=[delta]).to_proto().chat.messages
        assert sent_back.tool_calls[0].arguments == written
