"""The router's outputs as a response and its events, however they are cut."""

import json
import random
import tracemalloc

import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.proto.v1 import inference_pb2
from kvrelay.proto.v1.inference_pb2 import CallEnd, CallStart, GenerateResponse, ReplyPart
from kvrelay.services.gateway import encoding
from kvrelay.services.gateway.apis.responses import formatter as formatter_module
from kvrelay.services.gateway.apis.responses.custom_input import InputDecoder
from kvrelay.services.gateway.apis.responses.formatter import ResponsesFormatter
from kvrelay.services.gateway.apis.responses.requests import ResponsesRequest
from kvrelay.services.gateway.buffered import BufferedChoice
from kvrelay.services.gateway.http_errors import HttpError
from support.responses import checked_events, checked_response, text_of, without_ids

STOP = inference_pb2.FINISH_REASON_STOP
LENGTH = inference_pb2.FINISH_REASON_LENGTH
TOOLS = [
    {"type": "function", "name": "weather", "parameters": {"type": "object"}},
    {"type": "custom", "name": "shell"},
    {"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "find"}]},
]
LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 1}


def new_formatter(stream, **fields):
    body = {"input": "Hi", "tools": TOOLS, "stream": stream, **fields}
    options = ResponsesRequest.parse(json.dumps(body).encode()).reply_options()
    return ResponsesFormatter("id", options)


def call(name, arguments, **end):
    return [
        ReplyPart(call_start=CallStart(id="call_1", name=name)),
        ReplyPart(arguments=arguments),
        ReplyPart(call_end=CallEnd(**end)),
    ]


def outputs_of(parts, finish_reason=STOP, seed=0):
    """Cuts the parts' texts at random, and deals the pieces out to outputs."""
    rng = random.Random(seed)
    outputs = [GenerateResponse(model="m")]
    for part in parts:
        kind = part.WhichOneof("kind")
        text = getattr(part, kind)
        pieces = [] if isinstance(text, str) else [part]
        while isinstance(text, str) and text:
            length = rng.randint(1, 6)
            pieces.append(ReplyPart(**{kind: text[:length]}))
            text = text[length:]
        for piece in pieces:
            if rng.random() < 0.7:
                outputs.append(GenerateResponse())
            outputs[-1].parts.append(piece)
    outputs[-1].finish_reason = finish_reason
    outputs[-1].usage.MergeFrom(
        inference_pb2.Usage(
            prompt_tokens=9, completion_tokens=7, cached_tokens=4, reasoning_tokens=2
        )
    )
    return outputs


def streamed(outputs, **fields):
    """Returns the events. Plain text and reasoning take the quick path, as they do in a gateway."""
    formatter = new_formatter(stream=True, **fields)
    body = b""
    for output in outputs:
        kinds = [part.WhichOneof("kind") for part in output.parts]
        is_plain = kinds in (["text"], ["reasoning"]) and not (output.model or output.finish_reason)
        if formatter.takes_deltas and is_plain:
            body += formatter.delta_events(0, output.parts[0].text, output.parts[0].reasoning)
        else:
            body += formatter.events(output)
    return checked_events(body + formatter.closing_events({0: outputs[-1].usage}))


def whole(outputs, encode=encoding.at_once, **fields):
    choice = BufferedChoice()
    for output in outputs:
        choice.add(output)
    formatter = new_formatter(stream=False, **fields)
    return checked_response(b"".join(formatter.whole_reply({0: choice}, encode)))


def response_to(outputs, **fields):
    """Returns the response, which must be the same whether or not it is streamed."""
    response = whole(outputs, **fields)
    assert without_ids(whole(outputs, encoding.in_parts, **fields)) == without_ids(response)
    assert without_ids(streamed(outputs, **fields)[-1]["response"]) == without_ids(response)
    return response


def summary_of(response):
    return [(item["type"], item["status"], text_of(item)) for item in response["output"]]


@pytest.mark.parametrize("seed", range(8))
def test_items_keep_the_models_order_however_the_reply_is_cut(seed):
    command = 'echo "Zürich 😀"\n\\ \u2028'
    parts = [
        ReplyPart(reasoning="Let me look.\r\n"),
        ReplyPart(text='A "sample delta" \u2028😀'),
        *call("weather", '{"city": "Bern"}'),
        *call("shell", json.dumps({"input": command})),
        ReplyPart(reasoning="And then?"),
        *call("crm__find", "{}"),
        ReplyPart(text="Done."),
    ]
    fields = {"reasoning": {"summary": "auto"}} if seed % 2 else {}
    response = response_to(outputs_of(parts, seed=seed), **fields)

    assert summary_of(response) == [
        ("reasoning", "completed", "Let me look.\r\n"),
        ("message", "completed", 'A "sample delta" \u2028😀'),
        ("function_call", "completed", '{"city": "Bern"}'),
        ("custom_tool_call", "completed", command),
        ("reasoning", "completed", "And then?"),
        ("function_call", "completed", "{}"),
        ("message", "completed", "Done."),
    ]
    output = response["output"]
    assert len({item["id"] for item in output}) == len(output)
    assert (output[5]["namespace"], output[5]["name"]) == ("crm", "find")
    assert [part["text"] for part in output[4]["summary"]] == (["And then?"] if fields else [])
    assert response["usage"] == {
        "input_tokens": 9,
        "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0},
        "output_tokens": 7,
        "output_tokens_details": {"reasoning_tokens": 2},
        "total_tokens": 16,
    }


def test_a_call_is_announced_before_its_arguments_and_they_follow_as_they_come():
    formatter = new_formatter(stream=True)
    start, _, _ = call("shell", "")
    assert b'"name":"shell"' in formatter.events(GenerateResponse(model="m", parts=[start]))
    events = formatter.events(GenerateResponse(parts=[ReplyPart(arguments='{"input": "ls')]))
    assert b'"delta":"ls"' in events


def test_a_broken_call_is_incomplete_and_its_neighbour_is_not():
    broken = call("weather", '{"city": ', is_broken=True, malformed_text="Bern}")
    response = response_to(outputs_of([*broken, *call("weather", "{}")]))
    assert response["status"] == "completed"
    assert summary_of(response) == [
        ("function_call", "incomplete", '{"city": Bern} {]"{]'),
        ("function_call", "completed", "{}"),
    ]


@pytest.mark.parametrize(
    ("arguments", "end", "expected"),
    [
        ('{"input": "rm -r old', {"is_broken": True}, '{"input": "rm -r old'),
        ('{"input": "ls"', {"is_broken": True, "malformed_text": " x}"}, '{"input": "ls" x}'),
        ('{"input": 5}', {}, '{"input": 5}'),
        ('{"a": "b", "c": "d"}', {}, '{"a": "b", "c": "d"}'),
        ("{}", {}, "{}"),
    ],
)
def test_a_custom_call_without_a_whole_input_cannot_pass_for_a_good_one(arguments, end, expected):
    response = response_to(outputs_of(call("shell", arguments, **end)))
    assert summary_of(response) == [("custom_tool_call", "incomplete", expected)]


@pytest.mark.parametrize(
    "arguments",
    [
        '{"command": "ls"}',
        '{"why": "to see", "input": "ls"}',
        '{"input":"ls","why":"to see"}',
        '{%s"input": "ls"}' % (" " * 100),
    ],
)
def test_a_custom_calls_input_is_found_in_other_arguments(arguments):
    response = response_to(outputs_of(call("shell", arguments)))
    assert summary_of(response) == [("custom_tool_call", "completed", "ls")]


@given(
    st.text(st.sampled_from('a"\\u/\nd8é😀\ud83d\ude00') | st.characters(), max_size=12),
    st.randoms(use_true_random=False),
)
def test_a_custom_calls_input_is_decoded_as_json_does_wherever_it_is_cut(text, rng):
    arguments = json.dumps({"input": text})
    as_utf16 = json.loads(arguments)["input"].encode("utf-16", "surrogatepass")
    expected = as_utf16.decode("utf-16", "replace")
    cuts = [0, *sorted(rng.choices(range(len(arguments)), k=20)), len(arguments)]
    decoder = InputDecoder()
    pieces = [decoder.push(arguments[cuts[i] : cuts[i + 1]]) for i in range(len(cuts) - 1)]
    assert "".join(pieces) + decoder.finish(arguments) == expected


@pytest.mark.parametrize("kind", ["reasoning", "text"])
def test_a_reply_that_reaches_max_output_tokens_is_incomplete(kind):
    response = response_to(outputs_of([ReplyPart(**{kind: "Once upon"})], LENGTH))
    assert response["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["incomplete"]


def test_an_empty_reply_has_an_empty_message():
    assert summary_of(response_to(outputs_of([]))) == [("message", "completed", "")]


def test_include_reasoning_false_leaves_the_reasoning_out():
    outputs = outputs_of([ReplyPart(reasoning="Hm."), ReplyPart(text="Yes.")])
    response = response_to(outputs, include_reasoning=False)
    assert summary_of(response) == [("message", "completed", "Yes.")]


def test_a_stream_that_fails_ends_with_an_error_and_never_announces_its_open_call_as_done():
    formatter = new_formatter(stream=True)
    parts = [ReplyPart(text="Well."), *call("shell", '{"input": "rm -r old')[:2]]
    body = formatter.events(GenerateResponse(model="m", parts=parts))
    *events, error, failed = checked_events(body + formatter.error_events(HttpError(503, "Gone.")))

    assert events[-1]["type"] == "response.custom_tool_call_input.delta"
    assert (error["type"], error["message"], error["error"]["message"]) == ("error", *["Gone."] * 2)
    assert failed["response"]["error"] == {"code": "server_error", "message": "Gone."}
    assert [item["status"] for item in failed["response"]["output"]] == ["completed", "incomplete"]


def test_the_sdk_raises_the_error_that_ends_a_stream():
    formatter = new_formatter(stream=True)
    body = formatter.events(GenerateResponse(model="m", parts=[ReplyPart(text="Well")]))
    body += formatter.error_events(HttpError(503, "Gone."))
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=body))
    http_client = httpx2.Client(transport=transport)
    with (
        openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="k", http_client=http_client) as sdk,
        sdk.responses.stream(model="m", input="Hi") as events,
        pytest.raises(openai.APIError, match="Gone"),
    ):
        events.until_done()


def token_output(spelling, *parts, **fields):
    logprob = inference_pb2.Logprob(token_bytes=spelling, logprob=-len(spelling))
    entry = inference_pb2.TokenLogprobs(sampled=logprob, top=[logprob])
    return GenerateResponse(logprobs=[entry], parts=parts, **fields)


@pytest.mark.parametrize("include_reasoning", [True, False])
def test_a_message_has_the_logprobs_of_its_own_tokens(include_reasoning):
    outputs = [
        token_output(b"<think>", model="m"),
        token_output(b"hi", ReplyPart(reasoning="hi")),
        token_output(b" \xc3\xa9", ReplyPart(reasoning=" é")),
        token_output(b"</think>"),
        token_output(b"\nhi", ReplyPart(text="hi")),
        token_output(b" \xc3", ReplyPart(text=" ")),
        token_output(b"\xa9", ReplyPart(text="é")),
        token_output(b"<tool_call>"),
        token_output(b"weather()", *call("weather", "{}")),
        token_output(b"<|end|>", finish_reason=STOP),
    ]
    fields = LOGPROBS | {"include_reasoning": include_reasoning}
    logprobs = response_to(outputs, **fields)["output"][-2]["content"][0]["logprobs"]
    assert [bytes(entry["bytes"]) for entry in logprobs] == [b"\nhi", b" \xc3", b"\xa9"]
    assert [entry["top_logprobs"][0]["logprob"] for entry in logprobs] == [-3, -2, -1]

    deltas = [e for e in streamed(outputs, **fields) if e["type"] == "response.output_text.delta"]
    assert [[entry["logprob"] for entry in e["logprobs"]] for e in deltas] == [[-3], [-2], [-1]]


def test_a_stream_stops_before_its_logprobs_take_too_much_memory(monkeypatch):
    monkeypatch.setattr(formatter_module, "MAX_STREAMED_LOGPROBS", 4)
    formatter = new_formatter(stream=True, **LOGPROBS)
    output = token_output(b"a", ReplyPart(text="a"), model="m")
    body = formatter.events(output) + formatter.events(output)
    with pytest.raises(HttpError, match="top_logprobs") as raised:
        formatter.events(output)
    assert (
        checked_events(body + formatter.error_events(raised.value))[-2]["param"] == "top_logprobs"
    )


@pytest.mark.parametrize("tool", ["weather", "shell"])
def test_a_late_piece_of_a_long_call_costs_no_more_memory_than_an_early_one(tool):
    """Copying or decoding the arguments again for each piece would allocate their whole length."""
    formatter = new_formatter(stream=True)
    formatter.events(GenerateResponse(model="m", parts=call(tool, '{"input": "')[:2]))
    piece = GenerateResponse(parts=[ReplyPart(arguments="a line\\n")])
    for _ in range(15_000):
        formatter.events(piece)
    peaks = []
    tracemalloc.start()
    for _ in range(10):  # A buffer may have to grow for one of them.
        tracemalloc.clear_traces()
        formatter.events(piece)
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert sorted(peaks)[-2] < 10_000
