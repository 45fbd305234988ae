"""Schemas and grammars as clients write them, judged by llguidance and by jsonschema."""

import json
import random
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from support.frontend import check_request, served_model

BYTES = LLTokenizer("byte")
MODEL = served_model()
NUMBER = {"type": "integer"}
A = {"type": "object", "properties": {"a": NUMBER}}
B = {"type": "object", "properties": {"b": NUMBER}}
ASK = [{"role": "user", "content": "Go."}]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    pups: list["Dog"] = []


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


class Price(pydantic.BaseModel):
    amount: str = pydantic.Field(json_schema_extra={"pattern": r"^(?![.]*$)\d*[.]?\d*$"})
    currency: str = pydantic.Field(pattern="^[A-Z]{3}$")


def grammar_of(**fields):
    return check_request(MODEL, **fields).worker_request(0).constraint.grammar


def output_grammar(**structured_output):
    return grammar_of(text="Go.", sampling={"structured_output": structured_output})


def accepts(grammar, text):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def sample(grammar, rng):
    """Returns a random text of the grammar, and prefers the bytes that bring JSON to an end."""
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    text = b""
    while not matcher.is_accepting():
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little")[:128]).tolist()
        weights = [30 if chr(byte) in '"]},' else 1 for byte in allowed]
        (byte,) = rng.choices(allowed, weights)
        assert matcher.consume_token(byte)
        text += bytes([byte])
    return text


def member(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


# Each case is a schema, values that may be written, and values that may not.
CASES = {
    "listed keys": (A, [{}, {"a": 1}], [{"a": 1, "x": 1}]),
    "nested objects": (member({"type": "array", "items": B}), [], [{"a": [{"x": 1}]}]),
    "more are allowed": (A | {"additionalProperties": True}, [{"a": 1, "x": 1}], []),
    "more have a type": (A | {"additionalProperties": NUMBER}, [{"x": 1}], [{"x": ""}]),
    "more are unevaluated": (A | {"unevaluatedProperties": True}, [{"x": 1}], []),
    "none is listed": ({"type": "object", "properties": {}}, [{"x": 1}], []),
    "a key is only required": (A | {"required": ["r"]}, [{"r": 1}], [{"r": 1, "x": 1}]),
    "keys have a pattern": (A | {"patternProperties": {"^p": NUMBER}}, [{"p1": 1}], [{"x": 1}]),
    "a property has a keyword's name": (
        {"type": "object", "properties": {"not": {}, "properties": A, "uniqueItems": NUMBER}},
        [{"not": 1, "properties": {"a": 1}, "uniqueItems": 1}],
        [{"properties": {"x": 1}}],
    ),
    "a constant looks like a schema": (member({"const": A}), [{"a": A}], []),
    "allOf": ({"allOf": [A, B]}, [{"a": 1, "b": 2}], [{"a": 1, "x": 1}, {"b": ""}]),
    "a base is extended": (
        {"$defs": {"base": A}, "$ref": "#/$defs/base", "properties": {"b": NUMBER}},
        [{"a": 1, "b": 2}],
        [{"x": 1}],
    ),
    "two parts describe one member": (
        {"allOf": [member(A), member(B)]},
        [{"a": {"a": 1, "b": 2}}],
        [{"a": {}, "x": 1}],
    ),
    "anyOf": ({"anyOf": [A, B]}, [{"a": 1}, {"b": 1}], [{"x": 1}]),
    "anyOf only requires": (
        A | {"anyOf": [{"required": ["a"]}, {"required": ["r"]}]},
        [{"a": 1}, {"r": 1}],
        [{}, {"a": 1, "x": 1}],
    ),
    "many branches share a key": (
        A | {"anyOf": [{"required": [f"p{index}"]} for index in range(150)]},
        [{"a": 1, "p3": 1}],
        [{"a": ""}],
    ),
    "each branch keeps its order": (
        {
            "properties": {"k": NUMBER},
            "anyOf": [A, {"properties": {"b": NUMBER, "a": NUMBER}}],
            "type": "object",
        },
        [{"k": 1, "a": 1}, {"k": 1, "b": 1, "a": 1}],
        [{"x": 1}],
    ),
    "a base is found by its anchor": (
        {"$defs": {"base": member(NUMBER) | {"$anchor": "base"}}, "allOf": [{"$ref": "#base"}, B]},
        [{"a": 1, "b": 2}],
        [{"b": 2}],
    ),
    "OpenAPI's components": (
        {
            "$ref": "#/components/schemas/Id",
            "components": {"schemas": {"Id": member(NUMBER | {"maximum": 2**64 - 1})}},
        },
        [{"a": 1}],
        [{"a": 1, "x": 1}],
    ),
    "an enum has other keys": (member(B) | {"enum": [{"a": {"x": 1}}]}, [{"a": {"x": 1}}], []),
    "a recursive union with tags": (
        Home.model_json_schema(),
        [{"pet": {"kind": "dog", "pups": [{"kind": "dog"}]}}],
        [{"pet": {"kind": "dog", "lives": 1}}],
    ),
    "zod's record": (
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": NUMBER},
        [{"x": 1}],
        [{"x": ""}],
    ),
    "zod's optional": (member({"anyOf": [{"not": {}}, NUMBER]}), [{"a": 1}], [{"a": ""}]),
    "items may repeat": (member({"type": "array", "uniqueItems": False}), [{"a": [1, 1]}], []),
    "int64": (
        member(NUMBER | {"minimum": -(2**63), "maximum": 2**63 - 1}),
        [{"a": 9 * 10**18}, {"a": -9 * 10**18}],
        [{"a": 2**63}],
    ),
    "uint64": (member(NUMBER | {"minimum": 0, "maximum": 2**64 - 1}), [{"a": 7}], [{"a": -1}]),
    "double": (
        member({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.79e308}),
        [{"a": -0.25}, {"a": 123456789012.5}],
        [],
    ),
    "any length": (member({"type": "string", "maxLength": 2**63 - 1}), [{"a": "text"}], []),
}


@pytest.mark.parametrize(("schema", "allowed", "ruled_out"), CASES.values(), ids=CASES)
def test_a_schema_allows_what_its_author_means(schema, allowed, ruled_out):
    grammar = output_grammar(json_schema=json.dumps(schema))
    assert [value for value in allowed if not accepts(grammar, json.dumps(value))] == []
    assert [value for value in ruled_out if accepts(grammar, json.dumps(value))] == []
    rng = random.Random(0)
    for _ in range(5):
        jsonschema.validate(json.loads(sample(grammar, rng)), schema)


@pytest.mark.parametrize("tag", [{}, {"k": {"const": 1}}])
def test_closing_does_not_hide_that_the_branches_of_a_one_of_overlap(tag):
    first = {"type": "object", "properties": {**tag, "a": NUMBER}, "required": [*tag, "a"]}
    second = {"type": "object", "properties": {**tag, "b": NUMBER}, "required": [*tag]}
    schema = {"oneOf": [first, second]}  # {"k": 1, "a": 1} fits both.
    with pytest.raises(RequestError, match="oneOf"):
        output_grammar(json_schema=json.dumps(schema))


@pytest.mark.parametrize(
    "keywords",
    [
        {"if": {"required": ["a"]}, "then": B},
        {"allOf": [{"if": {"required": ["a"]}, "else": {"required": ["b"]}}]},
        {"dependencies": {"a": B}},
        {"dependentRequired": {"a": ["b"]}},
        {"allOf": [B], "unevaluatedProperties": False},
    ],
)
def test_a_keyword_that_is_left_to_the_model_keeps_its_keys_possible(keywords):
    tools = [{"name": "f", "parameters_json": json.dumps(A | keywords)}]
    grammar = grammar_of(chat={"messages": ASK, "tools": tools, "tool_name": "f"})
    assert accepts(grammar, '{"a": 1, "b": 2}')
    assert not accepts(grammar, '{"a": 1, "x": 2}')


def tool(name, *, strict):
    return {
        "name": name,
        "parameters_json": json.dumps(Price.model_json_schema()),
        "strict": strict,
    }


@pytest.mark.parametrize(
    ("choice", "call"),
    [
        ({"tool_name": "pay"}, "%s"),
        ({"tool_choice": inference_pb2.TOOL_CHOICE_REQUIRED}, '[{"name": "pay", "arguments": %s}]'),
    ],
)
def test_a_look_ahead_is_left_to_the_model_unless_the_tool_is_strict(choice, call):
    grammar = grammar_of(chat={"messages": ASK, "tools": [tool("pay", strict=False)], **choice})
    assert accepts(grammar, call % '{"amount": "1.50", "currency": "CHF"}')
    assert not accepts(grammar, call % '{"amount": "1.50", "currency": "francs"}')

    tools = [tool("other", strict=False), tool("pay", strict=True)]
    with pytest.raises(RequestError, match=r"'pay'.*look-ahead"):
        grammar_of(chat={"messages": ASK, "tools": tools, **choice})


@pytest.mark.parametrize(
    "text",
    [
        '?start: a | "b|"\n?a: "a"',
        '%import common.INT\n!start: "a"\n  | "b|"',
        'root ::= "a"\n  | "b|"',
        '\N{BYTE ORDER MARK}root ::= "a"\r\n  | "b|"\r\n',
        'root ::=\n  | "a"\n  | "b|"',
        'root ::= "a"  # one " | [\n\n# two\n  | b\nb ::= "b" [|]',
        'root ::= "a" |\n  "b|"',
    ],
)
def test_a_grammar_is_read_as_people_lay_it_out(text):
    grammar = output_grammar(grammar=text)
    assert [accepts(grammar, reply) for reply in ("a", "b|", "", "b")] == [True, True, False, False]
