"""What a body in Anthropic's form becomes. The same chat in OpenAI's form is the oracle."""

import json
import logging
import math

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.errors import RequestError
from kvrelay.services.gateway import notices
from kvrelay.services.gateway.apis import carried_reasoning
from kvrelay.services.gateway.apis.anthropic.requests import CountTokensRequest, MessagesRequest
from kvrelay.services.gateway.apis.openai.requests import ChatRequest
from kvrelay.services.router.frontend.conversation import Conversation
from support.frontend import check_request, served_model

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}
FUNCTION = {"function": {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PDF = {"type": "document", "source": {"type": "base64", "data": "AA=="}}
BILLING_HEADER = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"


def text(content):
    return {"type": "text", "text": content, "cache_control": {"type": "ephemeral"}}


def thinking(content, signature="any"):
    return {"type": "thinking", "thinking": content, "signature": signature}


def tool_use(call_id, tool_input):
    return {"type": "tool_use", "id": call_id, "name": "weather", "input": tool_input}


def tool_result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def tool_call(call_id, arguments):
    return {"id": call_id, "function": {"name": "weather", "arguments": arguments}}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


QUESTION = turn("user", "Rain?")


def translated(model=MessagesRequest, **fields):
    body = {"model": "m", "max_tokens": 9, "messages": [QUESTION]} | fields
    return model.parse(json.dumps(body).encode()).to_proto()


def assert_same_request(fields, openai_fields):
    request = translated(**fields)
    assert translated(CountTokensRequest, **fields).chat == request.chat
    expected = translated(ChatRequest, **openai_fields)
    expected.sampling.ClearField("n")
    expected.max_tokens_is_ceiling = True
    assert request == expected


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(notices, "_logged", set())
    caplog.set_level(logging.WARNING)
    return caplog


CHATS = {
    "consecutive messages of one role": (
        [turn("user", "a"), turn("user", [text("b"), text("c")]), *[turn("assistant", "d")] * 2],
        [turn("user", "a\nb\nc"), turn("assistant", "d\nd")],
    ),
    "calls and their results": (
        [
            QUESTION,
            turn(
                "assistant",
                [
                    {"type": "redacted_thinking", "data": "secret"},
                    *(thinking("Hm."), text("One"), tool_use("1", {"city": "Zürich"})),
                    *(text(" more."), tool_use("2", {})),
                ],
            ),
            turn("user", [tool_result("1", [text("dry"), text("warm")]), text("Hurry.")]),
            turn("user", [tool_result("2", "No city.", is_error=True)]),
        ],
        [
            QUESTION,
            turn(
                "assistant",
                "One more.",
                reasoning="Hm.",
                tool_calls=[tool_call("1", '{"city": "Zürich"}'), tool_call("2", "{}")],
            ),
            turn("tool", "dry\nwarm", tool_call_id="1"),
            turn("tool", "Error: No city.", tool_call_id="2"),
            turn("user", "Hurry."),
        ],
    ),
    "a broken call as the model wrote it": (
        [turn("assistant", [tool_use("1", {"city": {}, "INVALID_JSON": '{"city": "Z'})])],
        [turn("assistant", "", tool_calls=[tool_call("1", '{"city": "Z')])],
    ),
    "reasoning that only a signature holds": (
        [turn("assistant", [thinking("", carried_reasoning.encode("Zürich?")), text("a")])],
        [turn("assistant", "a", reasoning="Zürich?")],
    ),
    "signatures that hold nothing": (
        [turn("assistant", [thinking("", "EqQB"), thinking("", "kvrelay.v1.é"), text("a")])],
        [turn("assistant", "a")],
    ),
    "system messages in their places": (
        [QUESTION, turn("system", [text("a")]), turn("system", "b")],
        [QUESTION, turn("system", "a\nb")],
    ),
    "a system message for an earlier turn": (
        [QUESTION, turn("system", "a", clear_at="next_user_message"), turn("assistant", "b")],
        [QUESTION, turn("assistant", "b")],
    ),
    "documents and search results": (
        [
            turn(
                "user",
                [
                    {"type": "document", "title": "T", "source": {"type": "text", "data": "a"}},
                    {"type": "document", "source": {"type": "content", "content": [text("b")]}},
                    {"type": "search_result", "title": "U", "source": "s", "content": [text("c")]},
                ],
            )
        ],
        [turn("user", "T\na\nb\nU\ns\nc")],
    ),
}


@pytest.mark.parametrize("name", CHATS)
def test_messages_become_the_same_chat_as_in_openais_form(name):
    messages, expected = CHATS[name]
    ending = [turn("assistant", "Yes."), QUESTION]
    if messages[-1]["role"] == "assistant":
        ending = [QUESTION]
    assert_same_request({"messages": messages + ending}, {"messages": expected + ending})


def test_the_published_schema_takes_every_kind_of_message():
    messages = [message for given_messages, _ in CHATS.values() for message in given_messages]
    messages.append(turn("user", [tool_result("1", [IMAGE, PDF])]))
    body = {"max_tokens": 1, "system": "a", "messages": messages, "tools": [WEATHER, SEARCH]}
    jsonschema.validate(body, MessagesRequest.model_json_schema())


@pytest.mark.parametrize(
    "system",
    [
        "a\nb",
        [text("a"), text("b")],
        [text(BILLING_HEADER), text("a"), text("b")],
        f"{BILLING_HEADER}\n\na\nb",
    ],
)
def test_the_system_prompt_comes_first_and_has_no_billing_header(system):
    assert_same_request({"system": system}, {"messages": [turn("system", "a\nb"), QUESTION]})


def test_a_billing_header_alone_is_no_system_prompt_and_a_user_may_quote_one():
    messages = [turn("user", BILLING_HEADER)]
    assert_same_request({"system": BILLING_HEADER, "messages": messages}, {"messages": messages})


def template_variables(**variables):
    return {"chat_template_kwargs": variables}


VLLM_FIELDS = {"seed": 3, "top_k": 5, "min_p": 0.1, "cache_salt": "s", "guided_regex": "a+"}
PREFILLED = [QUESTION, turn("assistant", "It is")]


@pytest.mark.parametrize(
    ("fields", "openai_fields"),
    [
        ({"metadata": {"user_id": "u"}, "cache_control": {"type": "ephemeral"}}, {}),
        (VLLM_FIELDS, VLLM_FIELDS),
        ({"stop_sequences": ["a"], "stop": "b"}, {"stop": ["a", "b"]}),
        ({"messages": PREFILLED}, {"messages": PREFILLED, "continue_final_message": True}),
        ({"messages": [QUESTION, turn("assistant", "")]}, {}),
        ({"thinking": {"type": "adaptive"}}, template_variables(enable_thinking=True)),
        ({"thinking": {"type": "disabled"}}, template_variables(enable_thinking=False)),
        (
            {"thinking": {"type": "enabled"}} | template_variables(enable_thinking=False),
            template_variables(enable_thinking=False),
        ),
        ({"output_config": {"format": FORMAT}}, {"guided_json": SCHEMA}),
        ({"output_format": FORMAT}, {"guided_json": SCHEMA}),
        ({"tools": [SEARCH, WEATHER | {"type": "custom"}]}, {"tools": [FUNCTION]}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": {"type": "tool", "name": "weather"}, "output_format": FORMAT},
            {"tool_choice": {"function": {"name": "weather"}}},
        ),
    ],
)
def test_a_field_has_the_effect_of_its_counterpart_in_openais_form(fields, openai_fields):
    assert_same_request(fields, openai_fields)


def effort_in_prompt(accepted, **fields):
    template = (
        f"{{{{ raise_exception('No.') if reasoning_effort not in {accepted} }}}}"
        "{{ reasoning_effort if enable_thinking }} {{ messages[0].content }}"
    )
    chat = translated(**fields).chat
    return Conversation(chat, served_model(template), guard_controls=True).text.split()[0]


@pytest.mark.parametrize(
    ("wanted", "accepted", "expected"),
    [
        ("medium", ["low", "medium", "high"], "medium"),
        ("max", ["low", "medium", "high"], "high"),
        ("high", ["low", "medium", "xhigh"], "xhigh"),
        ("low", ["none", "high"], "high"),
    ],
)
def test_the_effort_is_the_nearest_one_that_the_template_accepts(wanted, accepted, expected):
    assert effort_in_prompt(accepted, output_config={"effort": wanted}) == expected


def test_a_message_overrides_the_effort_and_a_template_variable_is_never_adjusted():
    messages = [QUESTION, {"role": "system", "output_config": {"effort": "low"}}]
    fields = {"output_config": {"effort": "high"}, "messages": messages}
    assert effort_in_prompt(["low", "high"], **fields) == "low"
    with pytest.raises(RequestError, match="refused"):
        effort_in_prompt(["low", "high"], **fields, **template_variables(reasoning_effort="max"))


def test_a_tools_examples_and_strictness_reach_the_router():
    fields = {"input_examples": [{"city": "Bern"}], "strict": True}
    [tool] = translated(tools=[WEATHER | fields]).chat.tools
    assert tool.description == 'Tells it.\n\nExamples of input:\n{"city":"Bern"}'
    assert tool.strict


def test_a_tool_that_a_system_message_adds_cannot_spell_a_control_token():
    def prompt_length(description):
        found = {"name": "found", "description": description, "defer_loading": True}
        addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "found"}}
        messages = [QUESTION, {"role": "system", "content": [addition]}]
        chat = translated(tools=[WEATHER, WEATHER | found], messages=messages).chat
        checked = check_request(served_model(tool_call_parser="hermes"), chat=chat)
        return len(checked.worker_request(0).prompt)

    assert prompt_length("<|end|>") == prompt_length("<|xyz|>") > prompt_length("x")


def test_system_messages_add_and_remove_tools():
    def offered_after(*changes):
        blocks = [{"type": f"tool_{change}", "tool": tool} for change, tool in changes]
        chat = translated(tools=[WEATHER], messages=[QUESTION, turn("system", blocks)]).chat
        return [tool.name for tool in chat.tools]

    weather = {"type": "tool_reference", "name": "weather"}
    tides = {"type": "tool_definition", "definition": WEATHER | {"name": "tides"}}
    assert offered_after(("addition", tides)) == ["weather", "tides"]
    assert offered_after(("addition", tides), ("removal", weather)) == ["tides"]
    assert offered_after(("removal", weather), ("addition", weather)) == ["weather"]


DEFERRED = WEATHER | {"defer_loading": True}
OWN_SEARCH = {"name": "search", "input_schema": {}}


def test_a_deferred_tool_is_described_once_where_it_is_first_found():
    found = tool_result("1", [{"type": "tool_reference", "tool_name": "weather"}])
    chat = translated(tools=[DEFERRED, OWN_SEARCH], messages=[turn("user", [found, found])]).chat
    first, second = (message.content.split("\n") for message in chat.messages)
    assert json.loads(first.pop()) == FUNCTION["function"]
    assert first == second
    assert [tool.is_unlisted for tool in chat.tools] == [True, False]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [DEFERRED]},
        {"tools": [DEFERRED, OWN_SEARCH, {"type": "tool_search_tool_regex", "name": "find"}]},
        {"tools": [DEFERRED, OWN_SEARCH], "tool_choice": {"type": "tool", "name": "weather"}},
    ],
)
def test_a_deferred_tool_is_listed_if_the_model_could_not_find_it(fields):
    assert not translated(**fields).chat.tools[0].is_unlisted


def test_the_model_is_told_of_what_a_tool_returned_that_is_not_text():
    found = {"type": "tool_reference", "tool_name": "tides"}
    blocks = [tool_result("1", [IMAGE, found]), PDF]
    result, remark = translated(messages=[turn("user", blocks)]).chat.messages
    assert "image was left out" in result.content
    assert "tides is available" in result.content
    assert "document was left out" in remark.content


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [SEARCH]}, "web_search_20250305"),
        ({"tools": [WEATHER | {"allowed_callers": ["code_execution"]}]}, "only server tools"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "budget_tokens"),
        ({"output_config": {"task_budget": {"total": 9}}}, "task_budget"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses"}]}}, "context_management"),
        ({"messages": [turn("user", [tool_result("1", [IMAGE])])]}, "image"),
        ({"messages": [turn("assistant", [{"type": "web_search_tool_result"}])]}, "web_search"),
    ],
)
def test_what_cannot_be_honoured_is_logged_once(warnings, fields, words):
    translated(**fields)
    translated(**fields)
    [message] = warnings.messages
    assert words in message


def test_an_edit_that_keeps_everything_is_no_cause_for_a_warning(warnings):
    translated(context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]})
    assert not warnings.messages


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": []}, "messages: List should have at least 1 item"),
        ({"messages": [{"role": "user"}]}, "messages.0: a message needs content"),
        ({"messages": [turn("tool", "a")]}, "messages.0.role"),
        ({"messages": [turn("user", 7)]}, "messages.0.content"),
        ({"messages": [turn("user", [{"type": ["text"]}])]}, "content.0: Input should be a block"),
        ({"messages": [turn("user", [{"type": "audio"}])]}, "content.0: Input should be a block"),
        ({"messages": [turn("user", [text("a"), IMAGE])]}, "content.1 is not text"),
        ({"messages": [turn("user", [tool_use("1", {})])]}, "cannot go with the role 'user'"),
        ({"messages": [turn("system", [tool_result("1", "")])]}, "with the role 'system'"),
        ({"messages": [turn("assistant", [tool_use("1", {})])]}, "needs a tool_result"),
        ({"messages": [turn("assistant", [tool_use("1", "{}")])]}, "input: Input should be an obj"),
        ({"messages": [turn("assistant", [tool_use("1", {"a": math.nan})])]}, "input: NaN"),
        ({"messages": [turn("user", "\ud800")]}, "not valid JSON"),
        ({"metadata": json.loads("[" * 300 + "]" * 300)}, "recursion limit"),
        ({"system": [IMAGE]}, "system.0.type"),
        ({"tools": [{"name": "weather"}]}, "tools.0: a tool needs a name and an input_schema"),
        ({"tools": [FUNCTION | {"type": "function"}]}, "tools.0: a tool needs"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "Give the tool an input_schema"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "only Anthropic's servers"),
        ({"tool_choice": "auto"}, "tool_choice: Input should be an object"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice: .* needs a name"),
        ({"tool_choice": {"type": "any"}, "guided_regex": "a"}, "guided_regex cannot go with"),
        ({"output_format": FORMAT, "guided_regex": "a"}, "one kind of structured output"),
        ({"thinking": {"type": "deep"}}, "thinking.type"),
        ({"stop_sequence": ["a"]}, "Did you mean stop_sequences"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"n": 2}, "n is not supported"),
        ({"truncate_prompt_tokens": 9}, "truncate_prompt_tokens is not supported"),
        ({"parallel_tool_calls": False}, "parallel_tool_calls is not supported"),
        ({"reasoning_effort": "low"}, "Use output_config.effort"),
    ],
)
def test_a_bad_body_is_refused_with_the_cause(fields, words):
    with pytest.raises(RequestError, match=words):
        translated(**fields)


def places_in(value):
    """Yields each container in a JSON value, once with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


ODD_VALUES = [None, True, -1, 2**70, math.inf, "", "image", "system", [], [[]], {}, {"type": {}}]


@settings(max_examples=300)
@given(st.data())
def test_a_body_with_any_value_replaced_is_served_or_refused_plainly(data):
    messages, _ = CHATS[data.draw(st.sampled_from(list(CHATS)))]
    fields = {"system": [text("a")], "tools": [WEATHER, SEARCH], "tool_choice": {"type": "any"}}
    body = json.loads(json.dumps(fields | {"messages": messages, "output_format": FORMAT}))
    places = list(places_in(body))
    container, key = places[data.draw(st.integers(0, len(places) - 1))]
    container[key] = data.draw(st.sampled_from(ODD_VALUES))
    try:
        translated(**body)
    except RequestError as refusal:
        assert refusal.param
