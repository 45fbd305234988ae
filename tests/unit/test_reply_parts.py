"""What a router sends for a reply with tool calls, with `return_parts` and without."""

import json

import pytest

from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.frontend.output_processor import OutputProcessor
from kvrelay.text import reasoning
from support.frontend import check_request, served_model
from support.replies import write_hermes, write_kimi
from support.tiny import TEMPLATE

STOP = inference_pb2.FINISH_REASON_STOP
LENGTH = inference_pb2.FINISH_REASON_LENGTH
TOOL_CALLS = inference_pb2.FINISH_REASON_TOOL_CALLS
TOOLS = [{"name": "save", "parameters_json": '{"properties": {"text": {"type": "string"}}}'}]
QUESTION = {"role": "user", "content": "Save it."}
GOOD = write_hermes([("save", {"text": "hi"})])
BROKEN = GOOD.replace("hi", 'a 5" nail')
GOOD_PARTS = [("call_start", "save"), ("arguments", '{"text": "hi"}'), ("call_end", False)]
BROKEN_PARTS = [("call_start", "save"), ("arguments", '{"text": "a 5"'), ("call_end", True)]


def play(text, end=STOP, *, model=None, tokens_a_response=1, chat=(), **fields):
    """Returns the responses to a model that writes the text, with a token for each byte."""
    if model is None:
        model = served_model(tool_call_parser="hermes")
        model.reasoning_format = reasoning.FORMATS["qwen3"]
    chat = {"messages": [QUESTION], "tools": TOOLS, **dict(chat)}
    processor = OutputProcessor(check_request(model, chat=chat, **fields), 0)
    responses = []
    token_ids = model.vocabulary.encode(text, add_special_tokens=False)
    for count, token_id in enumerate(token_ids, start=1):
        processor.add_plain_token(token_id)
        if processor.finish_reason:
            return [*responses, processor.take_response()]
        if count % tokens_a_response == 0:
            responses.append(processor.take_response())
    if end == STOP:
        processor.add_output(generation_pb2.Output(token={"id": 257}, finish_reason=STOP))
    else:
        processor.finish(end)
    return [*responses, processor.take_response()]


def merged_parts(responses):
    merged = []
    for part in (part for response in responses for part in response.parts):
        kind = part.WhichOneof("kind")
        if kind == "call_start":
            merged.append((kind, part.call_start.name))
        elif kind == "call_end":
            merged.append((kind, part.call_end.is_broken))
        elif merged and merged[-1][0] == kind:
            merged[-1] = (kind, merged[-1][1] + getattr(part, kind))
        else:
            merged.append((kind, getattr(part, kind)))
    return merged


def whole_calls(responses):
    return [call for response in responses for call in response.tool_calls]


@pytest.mark.parametrize("tokens_a_response", [1, 7, 1000])
def test_parts_come_in_order_however_often_they_are_sent(tokens_a_response):
    text = f"<think>Hm.</think>So.{BROKEN}Again.{GOOD}Done."
    responses = play(text, tokens_a_response=tokens_a_response, return_parts=True)
    assert merged_parts(responses) == [
        ("reasoning", "Hm."),
        ("text", "So."),
        *BROKEN_PARTS,
        ("text", "Again."),
        *GOOD_PARTS,
        ("text", "Done."),
    ]
    assert responses[-1].finish_reason == TOOL_CALLS
    assert not any(each.text or each.reasoning or each.tool_calls for each in responses)


def test_without_parts_only_whole_calls_are_calls_and_a_broken_one_is_text():
    responses = play(f"So.\n{BROKEN}\n{GOOD}")
    assert "".join(response.text for response in responses) == f"So.\n{BROKEN}"
    assert [(call.name, call.arguments) for call in whole_calls(responses)] == [
        ("save", '{"text": "hi"}')
    ]
    assert not any(response.parts for response in responses)


@pytest.mark.parametrize(
    ("text", "end", "stop", "with_parts", "without_parts"),
    [
        (BROKEN, STOP, [], TOOL_CALLS, STOP),
        (GOOD.partition("hi")[0], LENGTH, [], LENGTH, LENGTH),
        (GOOD + GOOD.partition("hi")[0], LENGTH, [], LENGTH, LENGTH),
        (GOOD, STOP, ["hi"], STOP, STOP),
    ],
)
def test_the_finish_reason_says_who_has_broken_a_call(text, end, stop, with_parts, without_parts):
    responses = play(text, end, sampling={"stop": stop}, return_parts=True)
    assert merged_parts(responses)[-1] == ("call_end", True)
    assert responses[-1].finish_reason == with_parts
    assert play(text, end, sampling={"stop": stop})[-1].finish_reason == without_parts


def test_without_parallel_calls_a_client_gets_at_most_one():
    chat = {"parallel_tool_calls": False}
    assert merged_parts(play(GOOD + GOOD + BROKEN, chat=chat, return_parts=True)) == GOOD_PARTS
    assert merged_parts(play(BROKEN + GOOD, chat=chat, return_parts=True)) == BROKEN_PARTS
    assert len(whole_calls(play(BROKEN + GOOD + GOOD, chat=chat))) == 1


def test_a_stop_string_in_the_reasoning_does_not_end_the_reply():
    text = "<think>No END yet.</think>\n\nYes.END No."
    responses = play(text, sampling={"stop": ["END", "\n"]}, return_parts=True)
    assert merged_parts(responses) == [("reasoning", "No END yet."), ("text", "Yes.")]
    assert (responses[-1].finish_reason, responses[-1].stop_string) == (STOP, "END")


def test_under_kimis_template_ids_name_the_tool_and_count_on_from_the_history():
    template = "{# <|tool_calls_section_begin|> #}" + TEMPLATE
    model = served_model(template, tool_call_parser="kimi_k2")
    history = [
        QUESTION,
        {"role": "assistant", "tool_calls": [{"id": "x", "name": "save", "arguments": "{}"}]},
        {"role": "tool", "tool_call_id": "x", "content": "Saved."},
    ]

    def ids(text, **chat):
        responses = play(text, model=model, chat={"messages": history, **chat})
        return [call.id for call in whole_calls(responses)]

    assert ids(json.dumps({"text": "hi"}), tool_name="save") == ["functions.save:1"]
    written = write_kimi([("save", {})] * 3)
    for given, instead in [(".save:1", "save"), (":0", ":2")]:
        written = written.replace(given, instead)
    assert ids(written) == ["functions.save:2", "functions.save:3", "functions.save:4"]
