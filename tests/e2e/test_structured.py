"""Structured output, through real clusters."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from support.forks import forked
from support.processes import REAL_MODEL, Services
from support.scripted import THOUGHT

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Go"}], "seed": 0}
SHORT = {"type": "string", "maxLength": 12}
NODE = {"type": "array", "items": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]}}
SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "naïve 世界": SHORT,
            "age": {"type": "integer", "minimum": 3, "maximum": 99},
        },
        "required": ["naïve 世界", "age"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"type": "string", "pattern": r"^[A-F]{2}-\d{1,3}$"}, "minItems": 2},
    {"$defs": {"node": NODE | {"maxItems": 2}}, "$ref": "#/$defs/node"},
    {"enum": ["<|end|>", "</think>", "<tool_call>", 1.5, None]},
    {"prefixItems": [{"type": "string", "format": "date"}, {"type": "boolean"}], "items": False}
    | {"type": "array"},
]
CHAIN = {"$ref": "#/$defs/0", "$defs": {i: {"$ref": f"#/$defs/{i + 1}"} for i in range(20_000)}}
LONG = r"([a-z]{3}-[0-9]{2};){100}"


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


@pytest.mark.parametrize("schema", SCHEMAS)
def test_sampled_replies_all_validate(scripted, schema):
    """Forty for each of five schemas, from tokens that are mostly single random bytes."""
    reply = scripted.sdk.chat.completions.create(**CHAT, n=40, response_format=as_format(schema))
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
        assert (choice.message.reasoning, choice.finish_reason) == (THOUGHT, "stop")
    assert len({choice.message.content for choice in reply.choices}) > 3


def test_the_sdk_parses_a_real_models_reply(served):
    class Capital(pydantic.BaseModel):
        capital: Literal["Rome", "Paris"]
        coastal: bool

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": REAL_MODEL, "messages": messages, "temperature": 0}
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none") as sdk:
        whole = sdk.chat.completions.parse(**request, response_format=Capital).choices[0]
        with sdk.chat.completions.stream(**request, response_format=Capital) as stream:
            assert stream.get_final_completion().choices[0].message.parsed == whole.message.parsed
    assert whole.message.parsed.capital == "Paris"


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"^\d{2}/é\n[x-z]$"}}, r"[0-9]{2}/é\n[x-z]"),
        ({"guided_regex": "a|b", "ignore_eos": True, "min_tokens": 5}, "a|b"),
        ({"structured_outputs": {"choice": ["a", "ab", '🙂"\x7f', ""]}}, 'a|ab|🙂"\x7f|'),
        ({"guided_choice": ["yes"]}, "yes"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9] | "y"'}}, "x[0-9]|y"),
        ({"guided_json": '{"const": [1]}'}, r"\[\s*1\s*\]"),
        (
            {"structured_outputs": {"json": {"const": [1, 2]}, "disable_any_whitespace": True}},
            r"\[1, 2\]",
        ),
        ({"response_format": {"type": "json_object"}, "max_tokens": 2000}, r"(?s)\{.*\}"),
    ],
)
def test_each_kind_holds_from_the_first_token_which_prefill_samples(scripted, fields, pattern):
    before = scripted.worker("decode")["transfer"]["bytes_received"]
    reply = scripted.sdk.completions.create(model="m", prompt="Go", n=6, seed=0, extra_body=fields)
    for choice in reply.choices:
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == "stop"
    assert scripted.worker("decode")["transfer"]["bytes_received"] > before


@pytest.mark.parametrize(
    ("variables", "thought"), [({"prefix": "<think>"}, THOUGHT), ({"enable_thinking": False}, None)]
)
def test_the_grammar_starts_where_the_prompts_reasoning_ends(scripted, variables, thought):
    fields = {"guided_choice": ["yes"], "chat_template_kwargs": variables}
    message = scripted.sdk.chat.completions.create(**CHAT, extra_body=fields).choices[0].message
    assert (message.reasoning, message.content) == (thought, "yes")


def long_replies(front, on_token=lambda count: None):
    texts = [""] * 8
    responses = front.client.generate("Go", n=8, seed=1, structured_output={"regex": LONG})
    for response in responses:
        texts[response.index] += response.text
        on_token(response.usage.completion_tokens)
    assert all(re.fullmatch(LONG, text) for text in texts)
    return texts


def test_a_grammar_survives_preemption_and_migration(scripted, scripted_folder):
    before = scripted.worker("decode")["preemptions"]
    preempted = long_replies(scripted)  # 5,600 tokens, in a pool of 4,096
    assert scripted.worker("decode")["preemptions"] > before

    with Services(launch=forked) as services:
        decode = ["decode", scripted_folder, "--colocated", "--kv-cache-tokens", 8192]
        workers = services.start_workers(decode, decode)
        front = services.start_front()

        def kill_one(count):
            if count >= 10 and len(workers) == 2:
                os.kill(workers.pop().popen.pid, signal.SIGKILL)

        assert long_replies(front, kill_one) == preempted
        assert front.counts()["migrations"] > 0


def test_allowed_ids_and_bad_words_rule_out_tokens(scripted):
    def text(**fields):
        request = {"prompt": "Go", "max_tokens": 200, "seed": 0, "allowed_token_ids": [64, 65]}
        reply = scripted.http.post("/v1/completions", json=request | fields).json()
        return reply["choices"][0]["text"]

    assert set(text()) == {"a", "b"}
    assert "aab" in text()
    assert "aab" not in text(bad_words=["aab"])


def test_a_constraint_that_runs_into_a_dead_end_is_an_error_streamed_or_not(scripted):
    request = {"prompt": "Go", "guided_regex": "abc", "bad_words": ["c"]}
    whole = scripted.http.post("/v1/completions", json=request)
    assert whole.status_code == 400
    texts = []
    with pytest.raises(openai.APIError, match="No token could be drawn"):
        for chunk in scripted.sdk.completions.create(
            model="m", prompt="Go", stream=True, extra_body=request
        ):
            texts.append(chunk.choices[0].text)
    assert "".join(texts) == "ab"
    scripted.settle()


def test_others_are_served_while_a_huge_schema_compiles(scripted):
    """Another request begins and ends while this one waits at a worker for its first token."""
    fields = {f"p{i}": {"enum": [f"v{i}", i]} for i in range(5000)}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    request = {"prompt": "Go", "max_tokens": 1, "guided_json": schema}
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(scripted.http.post, "/v1/completions", json=request)
        served_meanwhile = False
        while not served_meanwhile and not huge.done():
            open_before = scripted.counts()["open"]
            scripted.generate("Hi", max_tokens=4)
            served_meanwhile = open_before and scripted.counts()["queued"]
    assert huge.result().json()["choices"][0]["text"] == "{"
    assert served_meanwhile


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"type": "string", "minLength": 2, "maxLength": 1}}, "minLength (2)"),
        ({"guided_json": {"$ref": "#"}}, "nothing satisfies it"),
        ({"guided_json": {"$ref": "#/$defs/none"}}, "/$defs/none"),
        ({"guided_json": {"type": "colour"}}, "colour"),
        ({"guided_json": "{"}, "not valid JSON"),
        ({"guided_json": {"description": "x" * (1 << 20)}}, "the limit is 1048576"),
        ({"guided_json": '{"items":' * 150 + "{}" + "}" * 150}, "recursion limit"),
        ({"guided_json": CHAIN}, "too deep"),
        ({"guided_regex": r"\w*" * 5000}, "more than 3 s to compile"),
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_regex": "(?=a)"}, "look-around"),
        ({"guided_choice": []}, "choice"),
        ({"guided_grammar": "root ::= ("}, "grammar"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "one kind"),
        ({"response_format": {"type": "json_schema"}}, "lacks its json_schema"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ],
)
def test_a_bad_constraint_names_its_cause(scripted, fields, cause):
    response = scripted.http.post("/v1/completions", json={"prompt": "Go"} | fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
