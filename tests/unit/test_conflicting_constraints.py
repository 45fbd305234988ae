"""A request with two output constraints is refused, so that neither is dropped."""

import json
from itertools import combinations

import pytest

from kvrelay.errors import RequestError
from kvrelay.services.gateway.apis.openai.requests import ChatRequest

SCHEMA = {"type": "array"}
VLLM = [
    {"structured_outputs": {"json_object": True}},
    {"structured_outputs": {"json": SCHEMA}},
    {"structured_outputs": {"regex": "a"}},
    {"structured_outputs": {"choice": ["a"]}},
    {"structured_outputs": {"grammar": 'root ::= "a"'}},
    {"guided_json": SCHEMA},
    {"guided_regex": "a"},
    {"guided_choice": ["a"]},
    {"guided_grammar": 'root ::= "a"'},
]
OPENAI = [
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]


def translate(*parts):
    """Returns the sampling parameters of a chat with the fields of all `parts`."""
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    for part in parts:
        for name, value in part.items():
            body[name] = body[name] | value if name in body else value
    return ChatRequest.parse(json.dumps(body).encode()).to_proto().sampling


def test_every_pair_is_refused_unless_both_ask_for_any_object():
    for constraint in VLLM + OPENAI:
        assert translate(constraint).structured_output.WhichOneof("kind")
    for pair in combinations(VLLM + OPENAI, 2):
        if pair == (VLLM[0], OPENAI[0]):
            assert translate(*pair).structured_output.json_object
        elif pair != tuple(OPENAI):  # These two are values of one field.
            with pytest.raises(
                RequestError, match=r"one kind of structured output, not for .+ and"
            ):
                translate(*pair)


@pytest.mark.parametrize("kind", ["text", "json_object"])
def test_a_schema_under_another_type_is_refused(kind):
    with pytest.raises(RequestError, match="has a json_schema"):
        translate(OPENAI[1], {"response_format": {"type": kind}})


@pytest.mark.parametrize("choice", ["required", {"function": {"name": "f"}}])
def test_a_forced_call_goes_only_with_a_format_for_the_text(choice):
    forced = {"tools": [{"function": {"name": "f"}}], "tool_choice": choice}
    for constraint in VLLM:
        with pytest.raises(RequestError, match="forces a call"):
            translate(forced, constraint)
    for text_format in OPENAI:
        assert not translate(forced, text_format).HasField("structured_output")


def test_the_whitespace_pattern_may_be_set_in_only_one_way():
    settings = [
        {"structured_outputs": {"whitespace_pattern": " ?"}},
        {"structured_outputs": {"disable_any_whitespace": True}},
        {"guided_whitespace_pattern": " *"},
    ]
    for pair in combinations(settings, 2):
        with pytest.raises(RequestError, match="only one of whitespace_pattern"):
            translate(OPENAI[0], *pair)
    sampling = translate(OPENAI[0], {"structured_outputs": {"whitespace_pattern": ""}})
    assert sampling.structured_output.HasField("whitespace_pattern")
