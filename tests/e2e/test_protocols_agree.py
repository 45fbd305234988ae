"""With one seed, Chat, Responses and Messages give the same text, reasoning and calls."""

import json
from typing import NamedTuple

import anthropic
import openai
import pytest

SYSTEM = "Be brief."
USER = {"role": "user", "content": "Rain?"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 8}}}
CITY |= {"required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks it up."}
MAX_TOKENS = 200


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list
    prompt_tokens: int
    completion_tokens: int


def through_chat(cluster, extra, *, stream, forced):
    chat = cluster.sdk.chat.completions
    fields = {
        "model": "m",
        "messages": [{"role": "system", "content": SYSTEM}, USER],
        "tools": [{"type": "function", "function": WEATHER | {"parameters": CITY}}],
        "tool_choice": "required" if forced else "auto",
        "parallel_tool_calls": False,
        "max_tokens": MAX_TOKENS,
        "extra_body": extra,
    }
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chat.create(**fields, stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        reply = state.current_completion_snapshot
    else:
        reply = chat.create(**fields)
    message = reply.choices[0].message
    functions = [call.function for call in message.tool_calls or []]
    return Said(
        reasoning=getattr(message, "reasoning", None) or "",
        text=message.content or "",
        calls=[(function.name, json.loads(function.arguments)) for function in functions],
        prompt_tokens=reply.usage.prompt_tokens,
        completion_tokens=reply.usage.completion_tokens,
    )


def through_responses(cluster, extra, *, stream, forced):
    reply = cluster.sdk.responses.create(
        model="m",
        instructions=SYSTEM,
        input=[USER],
        tools=[{"type": "function", **WEATHER, "parameters": CITY}],
        tool_choice="required" if forced else "auto",
        parallel_tool_calls=False,
        max_output_tokens=MAX_TOKENS,
        stream=stream,
        extra_body=extra,
    )
    if stream:
        *_, last_event = reply
        reply = last_event.response
    thoughts = [item for item in reply.output if item.type == "reasoning"]
    calls = [item for item in reply.output if item.type == "function_call"]
    return Said(
        reasoning="".join(part.text for item in thoughts for part in item.content),
        text=reply.output_text,
        calls=[(call.name, json.loads(call.arguments)) for call in calls],
        prompt_tokens=reply.usage.input_tokens,
        completion_tokens=reply.usage.output_tokens,
    )


def through_messages(cluster, extra, *, stream, forced):
    fields = {
        "model": "m",
        "system": SYSTEM,
        "messages": [USER],
        "tools": [WEATHER | {"input_schema": CITY}],
        "tool_choice": {"type": "any" if forced else "auto", "disable_parallel_tool_use": True},
        "max_tokens": MAX_TOKENS,
        "extra_body": extra,
    }
    with anthropic.Anthropic(base_url=cluster.url, api_key="none", max_retries=0) as client:
        if stream:
            with client.messages.stream(**fields) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**fields)
    blocks = reply.content
    return Said(
        reasoning="".join(block.thinking for block in blocks if block.type == "thinking"),
        text="".join(block.text for block in blocks if block.type == "text"),
        calls=[(block.name, block.input) for block in blocks if block.type == "tool_use"],
        prompt_tokens=reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
        completion_tokens=reply.usage.output_tokens,
    )


def said_by_all(cluster, extra, *, forced=False):
    first, *others = [
        through(cluster, extra, stream=stream, forced=forced)
        for through in (through_chat, through_responses, through_messages)
        for stream in (False, True)
    ]
    assert others == [first] * 5
    return first


def test_a_chosen_call_is_the_same(scripted):
    said = said_by_all(scripted, {"seed": 0})
    assert said.reasoning and said.text
    assert said.calls == [("weather", {"city": "Zürich"})]


@pytest.mark.parametrize("forced", [False, True], ids=["text", "a forced call"])
def test_what_the_seed_decides_is_the_same(scripted, forced):
    # Without the tokens of its script, the model writes random bytes.
    extra = {"logit_bias": dict.fromkeys(range(258, 288), -100)}
    replies = [said_by_all(scripted, extra | {"seed": seed}, forced=forced) for seed in range(3)]
    assert len({repr(said) for said in replies}) == 3
    assert all(said.calls if forced else said.text for said in replies)
