"""The less common forms of a chat's fields, and vLLM's fields in replies."""

import openai
import pytest

USER = {"role": "user", "content": "Rain?"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]


def prompt_of(cluster, messages, **fields):
    ids = cluster.http.post("/tokenize", json={"messages": messages, **fields}).json()["tokens"]
    return cluster.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize("thinking", ["Hm.", [{"type": "text", "text": "Hm."}]])
def test_a_thinking_part_is_past_reasoning_and_ipython_is_a_tool(agent, thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "Wait."}]
    history = [
        USER,
        {"role": "assistant", "content": parts},
        {"role": "ipython", "content": "Dry."},
    ]
    expected = "<|start|>assistant\n<think>Hm.</think>Wait.<|end|><|start|>tool\nDry.<|end|>"
    assert expected in prompt_of(agent, history)


def test_only_the_allowed_tools_are_offered_and_forced(scripted):
    prompt = prompt_of(scripted, [USER], tools=TOOLS, tool_choice=allowing("auto", TOOLS[1]))
    assert prompt == prompt_of(scripted, [USER], tools=TOOLS[1:])

    ask = {"model": "m", "messages": [USER], "seed": 0, "parallel_tool_calls": False}
    create = scripted.sdk.chat.completions.create
    reply = create(**ask, tools=TOOLS, tool_choice=allowing("required", TOOLS[1]))
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["clock"]
    with pytest.raises(openai.BadRequestError, match="'clock', which is not in tools"):
        create(**ask, tools=TOOLS[:1], tool_choice=allowing("auto", TOOLS[1]))


def test_vllms_fields_are_null_unless_they_are_asked_for(scripted):
    (choice,) = scripted.sdk.completions.create(model="m", prompt="a", max_tokens=1).choices
    assert choice.prompt_logprobs is choice.prompt_token_ids is choice.token_ids is None
    chat = scripted.sdk.chat.completions.create(model="m", messages=[USER], max_tokens=1)
    assert chat.prompt_logprobs is chat.prompt_token_ids is chat.choices[0].token_ids is None


def test_the_sampled_token_leads_a_completions_top_logprobs(scripted):
    reply = scripted.sdk.completions.create(model="m", prompt="a", logprobs=2, seed=0)
    logprobs = reply.choices[0].logprobs
    assert [next(iter(top)) for top in logprobs.top_logprobs] == logprobs.tokens
    assert any(len(top) == 3 for top in logprobs.top_logprobs)  # It was not always among the best.


def test_stream_options_need_a_stream(scripted):
    with pytest.raises(openai.BadRequestError, match="stream_options needs stream"):
        scripted.sdk.completions.create(
            model="m", prompt="a", stream_options={"include_usage": True}
        )
