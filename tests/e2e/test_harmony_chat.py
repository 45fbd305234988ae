"""A model that speaks Harmony and has no chat template, through a real cluster."""

import json

import openai
import pytest

from support.forked_children import WITH_FORKED_CHILDREN
from support.forks import forked
from support.processes import Served
from support.scripted import ARGUMENTS, THOUGHT, save_harmony_model

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
ASK = {"model": "m", "messages": [{"role": "user", "content": "Rain?"}], "seed": 0}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = save_harmony_model(tmp_path_factory.mktemp("harmony"))
    flags = ["--served-model-name", "m", "--kv-cache-tokens", 4096]
    flags += ["--default-chat-template-kwargs", '{"reasoning_effort": "low"}']
    with (
        Served(folder, *flags, command=WITH_FORKED_CHILDREN, launch=forked) as served,
        openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as served.sdk,
    ):
        yield served


def prompt_of(cluster, **fields):
    reply = cluster.sdk.chat.completions.create(
        **ASK | fields, max_tokens=1, extra_body={"return_token_ids": True}
    )
    return cluster.http.post("/detokenize", json={"tokens": reply.prompt_token_ids}).json()[
        "prompt"
    ]


def test_a_tool_is_called_after_the_analysis_and_its_result_goes_back(cluster):
    (choice,) = cluster.sdk.chat.completions.create(**ASK, tools=TOOLS).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", ARGUMENTS)
    assert (choice.message.reasoning, choice.message.content) == (THOUGHT, None)
    assert choice.finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": "Dry."}
    prompt = prompt_of(cluster, messages=[*ASK["messages"], choice.message, result], tools=TOOLS)
    assert prompt.endswith(
        f"<|start|>assistant<|channel|>analysis<|message|>{THOUGHT}<|end|>"
        "<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>"
        '{"city":"Zürich"}<|call|>'
        "<|start|>functions.weather to=assistant<|channel|>commentary<|message|>Dry.<|end|>"
        "<|start|>assistant"
    )


def test_a_stream_says_the_same(cluster):
    with cluster.sdk.chat.completions.stream(**ASK, tools=TOOLS) as stream:
        (choice,) = stream.get_final_completion().choices
    assert [call.function.arguments for call in choice.message.tool_calls] == [ARGUMENTS]
    assert choice.message.reasoning == THOUGHT
    assert not choice.message.content


def test_a_grammar_leads_the_model_to_the_final_channel(cluster):
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    (choice,) = cluster.sdk.chat.completions.create(**ASK, response_format=response_format).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({"city": "Oslo"}, "stop")


def test_a_request_overrides_the_default_effort(cluster):
    assert "\nReasoning: low\n" in prompt_of(cluster)
    assert "\nReasoning: high\n" in prompt_of(cluster, reasoning_effort="high")
    with pytest.raises(openai.BadRequestError, match="low, medium or high"):
        prompt_of(cluster, reasoning_effort="none")


def test_an_image_is_refused(cluster):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(openai.BadRequestError, match=r"only text parts .* 'image_url'"):
        prompt_of(cluster, messages=[{"role": "user", "content": [image]}])
