"""The Responses API through OpenAI's SDK, against a real cluster."""

import json

import httpx
import openai
import pydantic
import pytest

from support.responses import checked_events, checked_response, text_of, without_ids

WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
CHAT_WEATHER = {"function": {name: value for name, value in WEATHER.items() if name != "type"}}


class Verdict(pydantic.BaseModel):
    is_dry: bool


@pytest.fixture
def sdk(agent):
    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def respond(sdk, stream, **fields):
    if not stream:
        return sdk.responses.create(model="m", **fields)
    with sdk.responses.stream(model="m", **fields) as events:
        return events.get_final_response()


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_finishes_a_tool_loop(sdk, stream):
    items = [{"role": "user", "content": "Where is it dry?"}]
    cities = []
    for _ in range(3):
        response = respond(sdk, stream, input=items, tools=[WEATHER, {"type": "web_search"}])
        assert response.status == "completed"
        items += response.output
        for call in response.output:
            if call.type == "function_call":
                cities.append(json.loads(call.arguments)["city"])
                result = {"type": "function_call_output", "call_id": call.call_id, "output": "dry"}
                items.append(result)
    assert cities == ["Zürich", "Bern", "Basel"]
    assert response.output_text == "It is dry everywhere."
    assert response.output[0].content[0].text == "That is all."


def post(agent, path="/v1/responses", **fields):
    return httpx.post(agent.url + path, json={"model": "m", **fields}, timeout=60)


def response_to(agent, **fields):
    """Returns the response, which must be the same whether or not it is streamed."""
    response = checked_response(post(agent, **fields).content)
    events = checked_events(post(agent, stream=True, **fields).content)
    assert without_ids(events[-1]["response"]) == without_ids(response)
    return response


def texts_of(response, item_type):
    return [text_of(item) for item in response["output"] if item["type"] == item_type]


def test_each_turn_has_the_prompt_and_the_reply_of_the_same_chat_completion(agent):
    items = [{"role": "user", "content": "Where is it dry?"}]
    messages = [{"role": "system", "content": "Help."}, *items]
    for _ in range(3):
        # The response finds the chat's prompt in the cache only if their tokens are the same.
        salt = {"cache_salt": f"same prompt {len(items)}", "seed": 1}
        chat_fields = {"messages": messages, "tools": [CHAT_WEATHER], **salt}
        chat = post(agent, "/v1/chat/completions", **chat_fields).json()
        fields = {"instructions": "Help.", "input": items, "tools": [WEATHER]}
        response = response_to(agent, **fields, **salt)
        chat_again = post(agent, "/v1/chat/completions", **chat_fields).json()

        usage = response["usage"]
        cached_tokens = chat_again["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert usage["input_tokens_details"]["cached_tokens"] == cached_tokens > 0
        assert usage["input_tokens"] == chat["usage"]["prompt_tokens"]
        assert usage["output_tokens"] == chat["usage"]["completion_tokens"]
        assert usage["output_tokens_details"] == chat["usage"]["completion_tokens_details"]
        count = post(agent, "/v1/responses/input_tokens", **fields).json()
        assert count == {"object": "response.input_tokens", "input_tokens": usage["input_tokens"]}

        message = chat["choices"][0]["message"]
        calls = message.get("tool_calls", [])
        assert texts_of(response, "reasoning") == [message["reasoning"]]
        assert "".join(texts_of(response, "message")) == (message["content"] or "")
        assert texts_of(response, "function_call") == [c["function"]["arguments"] for c in calls]

        messages = [*messages, message]
        messages += [{"role": "tool", "tool_call_id": c["id"], "content": "dry"} for c in calls]
        for item in response["output"]:
            # Some clients keep nothing of the reasoning but its encrypted_content.
            items.append(item | {"content": None} if item["type"] == "reasoning" else item)
        call_ids = [item["call_id"] for item in response["output"] if "call_id" in item]
        items += [{"type": "function_call_output", "call_id": c, "output": "dry"} for c in call_ids]


def test_a_custom_tool_gets_free_text(agent):
    response = response_to(agent, input="Hi", tools=[{"type": "custom", "name": "weather"}])
    assert texts_of(response, "custom_tool_call") == ["Zürich"]


def test_a_response_repeats_its_request_without_the_hosted_tools(agent):
    repeated = {
        "instructions": "Sei höflich.",
        "metadata": {"run": "1"},
        "reasoning": {"effort": "low", "summary": "auto"},
        "temperature": 0.5,
        "tool_choice": {"type": "function", "name": "weather"},
        "max_output_tokens": 30,
    }
    tools = [{"type": "web_search"}, WEATHER]
    response = response_to(agent, input="Hi", tools=tools, store=True, seed=1, **repeated)
    assert {name: response[name] for name in repeated} == repeated
    assert [tool["type"] for tool in response["tools"]] == ["function"]
    assert (response["model"], response["store"]) == ("m", False)


def test_the_sdk_parses_a_reply_in_a_given_format(sdk):
    fields = {"model": "m", "input": "Is it dry?", "text_format": Verdict}
    fields["extra_body"] = {"seed": 1}
    with sdk.responses.stream(**fields) as events:
        streamed = events.get_final_response().output_parsed
    assert isinstance(streamed, Verdict)
    assert sdk.responses.parse(**fields).output_parsed == streamed


def test_max_output_tokens_leaves_the_response_incomplete(agent):
    response = response_to(agent, input="Hi", max_output_tokens=3)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert response["usage"]["output_tokens"] == 3


def test_a_messages_logprobs_are_those_of_the_chat_completion_for_its_text(agent):
    said = {"role": "assistant", "content": "Hm."}
    turns = [{"role": "user", "content": "Hi"}, said] * 2 + [{"role": "user", "content": "Well?"}]
    part = response_to(agent, input=turns, top_logprobs=2)["output"][-1]["content"][0]
    chat = post(agent, "/v1/chat/completions", messages=turns, logprobs=True, top_logprobs=2).json()
    *entries, _end_of_turn = chat["choices"][0]["logprobs"]["content"]

    assert part["logprobs"] == entries[-len(part["logprobs"]) :]
    assert "".join(entry["token"] for entry in part["logprobs"]).endswith(part["text"])
    assert part["text"] not in "".join(entry["token"] for entry in part["logprobs"][1:])


def test_a_prompt_that_is_too_long_is_refused_unless_truncation_is_auto(agent):
    newest = [{"role": "user", "content": "Hi"}]
    oldest = [{"role": "user", "content": "?" * 5000}, {"role": "assistant", "content": "Hm."}]
    fields = {"instructions": "Help.", "tools": [WEATHER]}
    error = post(agent, stream=True, input=oldest + newest, **fields).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")

    fields["truncation"] = "auto"
    truncated = response_to(agent, input=oldest + newest, **fields)
    assert without_ids(truncated) == without_ids(response_to(agent, input=newest, **fields))
    assert truncated["status"] == "completed"


def with_parameters(parameters):
    return '{"input": "Hi", "tools": [{"name": "f", "parameters": {"a": ' + parameters + "}}]}"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('{"input": "\\ud800"}', "not valid JSON"),
        ("[]", "should be an object"),
        ('{"input": "Hi", "temperature": NaN}', "temperature"),
        ('{"input": "Hi", "max_output_tokens": 0}', "max_output_tokens must be"),
        ('{"input": "Hi", "top_logprobs": -1}', "top_logprobs must be"),
        ('{"input": "Hi", "previous_response_id": "resp_1"}', "--response-store-ttl"),
        ('{"input": "Hi", "background": true}', "--response-store-ttl"),
        (with_parameters("NaN"), "tools"),
        (with_parameters("[" * 5000 + "]" * 5000), "not valid JSON"),
    ],
    ids=lambda value: value[:50],
)
def test_a_malformed_body_gets_a_400(agent, body, words):
    reply = httpx.post(f"{agent.url}/v1/responses", content=body)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize("depth", [90, 190, 196])
def test_deep_nesting_that_the_parser_allows_is_no_server_error(agent, depth):
    body = with_parameters("[" * depth + "]" * depth)
    assert httpx.post(f"{agent.url}/v1/responses", content=body).status_code in (200, 400)


@pytest.mark.parametrize("tool", [WEATHER, {"type": "custom", "name": "weather"}])
def test_a_call_that_is_cut_off_is_incomplete_and_can_be_sent_back(agent, tool):
    fields = {"input": [{"role": "user", "content": "Hi"}], "tools": [tool]}
    whole_tokens = post(agent, **fields).json()["usage"]["output_tokens"]
    response = response_to(agent, max_output_tokens=whole_tokens - 6, **fields)
    call = response["output"][-1]
    assert (response["status"], call["status"], call["name"]) == (*["incomplete"] * 2, "weather")
    assert text_of(call).startswith('{"city"')
    with pytest.raises(json.JSONDecodeError):
        json.loads(text_of(call))

    result = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Bad call."}
    fields["input"] += [*response["output"], result]
    assert response_to(agent, **fields)["status"] == "completed"
