"""Anthropic's Messages API on real clusters, through its SDK and as plain HTTP."""

import json
import secrets

import anthropic
import httpx
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, ModelInfo

from kvrelay.services.gateway.parts import BROKEN_CALL_ENDING
from support.anthropic_events import accumulated, checked
from support.instant_router import InstantGateway

MESSAGES = "/v1/messages"
COUNT = "/v1/messages/count_tokens"
CONTEXT_TOKENS = 4096
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Bern", "Chur"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Tells the weather.", "input_schema": SCHEMA}
FUNCTION = {"name": "weather", "description": "Tells the weather.", "parameters": SCHEMA}
QUESTION = {"role": "user", "content": "Is it dry?"}
BODY = {"model": "m", "max_tokens": 200, "messages": [QUESTION], "tools": [WEATHER], "seed": 1}
SECOND_TURN = [QUESTION, {"role": "assistant", "content": "Where?"}, QUESTION]
LAST_TURN = [*SECOND_TURN, *SECOND_TURN[1:]]

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def sdk_for(cluster, **options):
    options = {"api_key": "none"} | options
    return anthropic.Anthropic(base_url=cluster.url, max_retries=0, **options)


def create(cluster, **fields):
    response = cluster.http.post(MESSAGES, json=BODY | fields)
    assert response.status_code == 200, response.text
    if fields.get("stream"):
        return accumulated(response.text)
    return checked(Message, response.json())


def joined(message, block_type):
    """Joins a message's blocks of the type "text" or "thinking"."""
    return "".join(block.get(block_type, "") for block in message["content"])


def calls_in(message):
    return [block for block in message["content"] if block["type"] == "tool_use"]


def prompt_tokens(message):
    usage = message["usage"]
    cache_tokens = usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]
    return usage["input_tokens"] + cache_tokens


def problem_in(response, status):
    assert response.status_code == status
    assert response.headers["request-id"] == response.headers["x-request-id"]
    assert response.json()["request_id"] == response.headers["request-id"]
    return checked(ErrorResponse, response.json())["error"]


@both_ways
def test_the_sdk_finishes_a_tool_loop(agent, stream):
    messages = [QUESTION]
    replies = []
    with sdk_for(agent) as sdk:
        for _ in range(3):
            request = {"model": "m", "max_tokens": 200, "messages": messages, "tools": [WEATHER]}
            if stream:
                with sdk.messages.stream(**request) as events:
                    reply = events.get_final_message()
            else:
                reply = sdk.messages.create(**request)
            replies.append(reply)
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": "dry"}
                for block in reply.content
                if block.type == "tool_use"
            ]
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})

    first, second, last = replies
    assert [reply.stop_reason for reply in replies] == ["tool_use", "tool_use", "end_turn"]
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use"]
    assert first.content[0].thinking == "I need the weather."
    assert first.content[2].input == {"city": "Zürich"}
    assert [block.input for block in second.content[1:]] == [{"city": "Bern"}, {"city": "Basel"}]
    assert last.content[-1].text == "It is dry everywhere."


@both_ways
@pytest.mark.parametrize("messages", [[QUESTION], SECOND_TURN, LAST_TURN])
@pytest.mark.parametrize("ignore_eos", [False, True])  # Past its script, the model is random.
def test_a_seed_gives_the_same_reply_as_in_chat_completions(agent, messages, ignore_eos, stream):
    shared = {"messages": messages, "ignore_eos": ignore_eos, "max_tokens": 60}
    tools = [{"type": "function", "function": FUNCTION}]
    chat = agent.http.post("/v1/chat/completions", json=BODY | shared | {"tools": tools}).json()
    expected = chat["choices"][0]["message"]

    message = create(agent, stream=stream, **shared)
    assert joined(message, "text") == (expected["content"] or "")
    assert joined(message, "thinking") == (expected["reasoning"] or "")
    expected_calls = [call["function"] for call in expected.get("tool_calls", [])]
    for call, function in zip(calls_in(message), expected_calls, strict=True):
        assert call["name"] == function["name"]
        if "INVALID_JSON" in call["input"]:
            assert call["input"]["INVALID_JSON"] + BROKEN_CALL_ENDING == function["arguments"]
        else:
            assert call["input"] == json.loads(function["arguments"])
    assert prompt_tokens(message) == chat["usage"]["prompt_tokens"]
    assert message["usage"]["output_tokens"] == chat["usage"]["completion_tokens"]


def test_count_tokens_gives_the_prompt_tokens_of_the_same_body(agent):
    fields = {"system": "Be brief.", "messages": SECOND_TURN, "thinking": {"type": "adaptive"}}
    count = checked(MessageTokensCount, agent.http.post(COUNT, json=BODY | fields).json())
    assert count["input_tokens"] == prompt_tokens(create(agent, **fields))


@both_ways
def test_claude_codes_billing_header_leaves_the_prefix_cache_intact(agent, stream):
    instructions = {"type": "text", "text": secrets.token_hex(200)}
    instructions["cache_control"] = {"type": "ephemeral"}

    def usage_with_header():
        header = f"x-anthropic-billing-header: cc_version=2.1; cch={secrets.token_hex(3)};"
        system = [{"type": "text", "text": header}, instructions]
        return create(agent, system=system, tools=[], stream=stream)["usage"]

    cold = usage_with_header()
    warm = usage_with_header()
    assert cold["cache_read_input_tokens"] == 0
    assert warm["cache_read_input_tokens"] > 300
    assert warm["input_tokens"] + warm["cache_read_input_tokens"] == cold["input_tokens"]


def test_a_tool_that_a_search_has_found_can_be_called_and_leaves_the_prefix_cache_intact(agent):
    search = {"name": "search", "input_schema": {"type": "object"}}
    question = {"role": "user", "content": secrets.token_hex(200)}
    before = create(agent, messages=[question], tools=[search])

    call = {"type": "tool_use", "id": "1", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    messages = [
        question,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    after = create(agent, messages=messages, tools=[WEATHER | {"defer_loading": True}, search])
    assert [call["name"] for call in calls_in(after)] == ["weather", "weather"]
    assert after["usage"]["cache_read_input_tokens"] > 0.9 * prompt_tokens(before)


def test_a_request_with_claude_codes_defaults_is_served(agent):
    with sdk_for(agent) as sdk:
        events = sdk.beta.messages.create(
            model="m",
            max_tokens=32_000,
            stream=True,
            messages=[QUESTION, {"role": "system", "content": "It is Monday."}],
            tools=[WEATHER, {"type": "web_search_20250305", "name": "web_search"}],
            betas=["claude-code-20250219", "interleaved-thinking-2025-05-14"],
            extra_query={"beta": "true"},
            metadata={"user_id": "someone"},
            thinking={"type": "enabled", "budget_tokens": 31_999},
            output_config={"effort": "xhigh"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )
        *_, ending, _ = events
    assert ending.delta.stop_reason == "tool_use"


@both_ways
def test_a_stop_sequence_is_reported(agent, stream):
    message = create(agent, messages=LAST_TURN, stop_sequences=["wet", " dry"], stream=stream)
    assert joined(message, "text") == "It is"
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", " dry")


@both_ways
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_max_tokens_ends_a_reply(agent, max_tokens, stream):
    message = create(agent, max_tokens=max_tokens, stream=stream)
    assert message["stop_reason"] == "max_tokens"
    assert message["usage"]["output_tokens"] == max_tokens


def test_a_reply_may_fill_the_context_and_a_longer_prompt_gets_anthropics_wording(agent):
    def body_with_prompt_of(tokens):
        body = BODY | {"messages": [{"role": "user", "content": ""}], "max_tokens": 10**9}
        padding = tokens - agent.http.post(COUNT, json=body).json()["input_tokens"]
        return body | {"messages": [{"role": "user", "content": "#" * padding}]}

    message = create(agent, **body_with_prompt_of(CONTEXT_TOKENS - 2))
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert message["usage"]["output_tokens"] == 2

    response = agent.http.post(MESSAGES, json=body_with_prompt_of(CONTEXT_TOKENS))
    assert problem_in(response, 400)["message"] == "prompt is too long: 4096 tokens > 4095 maximum"
    # The router stops counting the tokens of a prompt that is far too long.
    for tokens in (20_000, 1_000_000):
        response = agent.http.post(MESSAGES, json=body_with_prompt_of(tokens))
        assert "prompt is too long" in problem_in(response, 400)["message"]


@both_ways
@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_call_follows_the_schema(agent, choice, stream):
    choice = choice | {"disable_parallel_tool_use": True}
    message = create(agent, messages=LAST_TURN, tool_choice=choice, stream=stream)
    [call] = calls_in(message)
    assert call["input"] in ({"city": "Bern"}, {"city": "Chur"})
    assert message["stop_reason"] == "tool_use"


def test_tool_choice_can_allow_one_call_or_none(agent):
    only_one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(calls_in(create(agent, messages=SECOND_TURN, tool_choice=only_one))) == 1
    assert not calls_in(create(agent, messages=SECOND_TURN, tool_choice={"type": "none"}))


@both_ways
def test_a_call_that_is_cut_off_cannot_be_run_and_the_chat_goes_on(agent, stream):
    length = create(agent, messages=SECOND_TURN)["usage"]["output_tokens"]
    broken_inputs = []
    for max_tokens in range(length - 8, length):  # These all end within the second call.
        message = create(agent, messages=SECOND_TURN, max_tokens=max_tokens, stream=stream)
        first, *others = [call["input"] for call in calls_in(message)]
        assert first == {"city": "Bern"}
        if others and others != [{"city": "Basel"}]:
            broken_inputs += others
            broken_message = message
    assert broken_inputs
    for tool_input in broken_inputs:
        assert tool_input["INVALID_JSON"].startswith("{")
        assert not isinstance(tool_input.get("city"), str)

    results = [
        {"type": "tool_result", "tool_use_id": call["id"], "is_error": True}
        for call in calls_in(broken_message)
    ]
    reply = {"role": "assistant", "content": broken_message["content"]}
    messages = [*SECOND_TURN, reply, {"role": "user", "content": results}]
    assert joined(create(agent, messages=messages), "text") == "It is dry everywhere."


def test_output_config_enforces_a_schema(agent):
    output_config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    message = create(agent, messages=LAST_TURN, tools=[], output_config=output_config)
    assert json.loads(joined(message, "text")) in ({"city": "Bern"}, {"city": "Chur"})


def test_a_final_assistant_message_is_continued(scripted):
    prefill = {"role": "assistant", "content": "<think>I need"}
    message = create(scripted, messages=[QUESTION, prefill])
    assert joined(message, "thinking").strip() == "the weather."
    assert joined(message, "text") == "One moment."


def test_the_sdk_lists_the_models_and_openais_list_keeps_its_form(scripted):
    with sdk_for(scripted) as sdk:
        assert [model.id for model in sdk.models.list()] == ["m", "alias"]
        card = checked(ModelInfo, sdk.models.with_raw_response.retrieve("alias").json())
        assert card["max_input_tokens"] == CONTEXT_TOKENS
        with pytest.raises(anthropic.NotFoundError) as refusal:
            sdk.models.retrieve("other")
    assert problem_in(refusal.value.response, 404)["type"] == "not_found_error"
    assert scripted.http.get("/v1/models").json()["object"] == "list"


def test_refusals_have_anthropics_form(agent):
    def problem_type(status, method="POST", path=MESSAGES, **options):
        return problem_in(agent.http.request(method, path, **options), status)["type"]

    assert problem_type(400, content="{") == "invalid_request_error"
    assert problem_type(400, json=BODY | {"temperature": -1}) == "invalid_request_error"
    assert problem_type(400, json=BODY | {"max_tokens": -1}) == "invalid_request_error"
    assert problem_type(403, headers={"origin": "https://other.test"}) == "permission_error"
    assert problem_type(404, json=BODY | {"model": "other"}) == "not_found_error"
    assert problem_type(404, path=COUNT, json=BODY | {"model": "other"}) == "not_found_error"
    assert problem_type(404, path=f"{MESSAGES}/batches") == "not_found_error"
    assert problem_type(405, method="GET") == "invalid_request_error"
    # The SDK's types lack this one, which Anthropic's documentation lists.
    too_large = agent.http.post(MESSAGES, content=b" " * (17 << 20))
    assert (too_large.status_code, too_large.json()["error"]["type"]) == (413, "request_too_large")


def test_a_prompt_that_is_refused_by_its_length_alone_has_anthropics_wording(agent):
    messages = [{"role": "user", "content": "a" * 1_000_000}]
    response = agent.http.post(MESSAGES, json=BODY | {"messages": messages})
    assert problem_in(response, 400)["message"].startswith("prompt is too long: ")


def test_the_openapi_document_describes_both_routes(agent):
    document = agent.http.get("/openapi.json").json()

    def schema_of(holder):
        reference = holder["content"]["application/json"]["schema"]["$ref"]
        return document["components"]["schemas"][reference.rpartition("/")[2]]

    create_operation = document["paths"][MESSAGES]["post"]
    count_operation = document["paths"][COUNT]["post"]
    assert set(schema_of(create_operation["requestBody"])["required"]) == {"messages", "max_tokens"}
    assert schema_of(count_operation["requestBody"])["required"] == ["messages"]
    assert schema_of(create_operation["responses"]["4XX"])["required"] == ["type", "error"]
    assert "text/event-stream" in create_operation["responses"]["200"]["content"]


@pytest.fixture(scope="module")
def gateway():
    with InstantGateway("--api-key", "first", "second", "--root-path=/llm") as gateway:
        yield gateway
        assert "Traceback" not in gateway.process.output


@pytest.mark.parametrize(
    "headers",
    [
        {"x-api-key": "second"},
        {"authorization": "Bearer second"},
        {"x-api-key": "second", "authorization": "Bearer wrong"},
        {"x-api-key": "wrong", "authorization": "Bearer second"},
    ],
)
def test_either_header_may_carry_the_key_by_which_the_router_keeps_tenants_apart(gateway, headers):
    gateway.router.last_authorization = None
    gateway.http.post(MESSAGES, json=BODY, headers=headers).raise_for_status()
    assert gateway.router.last_authorization == "Bearer second"


def test_a_wrong_key_is_refused_in_anthropics_form(gateway):
    for path in (MESSAGES, COUNT, f"/llm{MESSAGES}", "/v1/models"):
        problem = problem_in(gateway.http.post(path, headers={"x-api-key": "wrong"}), 401)
        assert problem["type"] == "authentication_error"
        assert "x-api-key" in problem["message"]
    assert gateway.http.get("/cluster", headers={"x-api-key": "second"}).status_code == 401


def test_the_sdk_raises_for_overload_and_for_a_failure_within_a_stream(gateway):
    request = {"max_tokens": 1000, "messages": [QUESTION], "stream": True}
    with sdk_for(gateway, api_key="first") as sdk:
        with pytest.raises(anthropic.RateLimitError) as refusal:
            sdk.messages.create(model="overloaded", **request)
        events = sdk.messages.create(model="failing", **request)
        assert next(events).type == "message_start"
        with pytest.raises(anthropic.APIStatusError, match="worker was lost") as failure:
            list(events)
    assert failure.value.body["error"]["type"] == "overloaded_error"
    assert problem_in(refusal.value.response, 429)["type"] == "rate_limit_error"
    assert refusal.value.response.headers["retry-after"] == "1"


def test_x_api_key_opens_the_model_list(keyed):
    with sdk_for(keyed, api_key="sesame") as sdk:
        assert [model.id for model in sdk.models.list()] == ["<b>tiny</b>"]
    assert httpx.get(f"{keyed.url}/v1/models", headers={"x-api-key": "sesame"}).status_code == 200
