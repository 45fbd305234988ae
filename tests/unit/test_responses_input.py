"""A Responses request asks the router for the same as the chat completion that it stands for."""

import json
import logging

import pytest

from kvrelay.errors import RequestError
from kvrelay.services.gateway import notices
from kvrelay.services.gateway.apis import carried_reasoning
from kvrelay.services.gateway.apis.openai.requests import ChatRequest
from kvrelay.services.gateway.apis.responses.requests import ResponsesRequest
from kvrelay.services.gateway.apis.responses.tools import AllowedToolsChoice, NamespaceTool, Toolbox
from support.frontend import check_request, served_model

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", **WEATHER}, {"type": "function", "name": "clock"}]
CHAT_TOOLS = [{"function": WEATHER}, {"function": {"name": "clock"}}]
USER = {"role": "user", "content": "Hi"}


def translated(**fields):
    return ResponsesRequest.parse(json.dumps({"input": "Hi"} | fields).encode()).to_proto()


def as_chat(**fields):
    request = ChatRequest.parse(json.dumps({"messages": [USER]} | fields).encode()).to_proto()
    request.sampling.ClearField("n")  # It is 1, which is also the router's default.
    return request


def parts(part_type, *texts):
    return [{"type": part_type, "text": text} for text in texts]


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def function_call(call_id, name="weather", arguments="{}", **fields):
    call = {"call_id": call_id, "name": name, "arguments": arguments}
    return {"type": "function_call", **call, **fields}


def chat_call(call_id, name="weather", arguments="{}"):
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def test_the_items_of_one_reply_become_one_message():
    sent_back = {"type": "message", "id": "msg_1", "status": "completed", "phase": "commentary"}
    items = [
        {"role": "developer", "content": parts("input_text", "Be", "brief.")},
        {"type": "message", "role": "user", "content": "Hi"},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": parts("reasoning_text", "A")},
        assistant([{"type": "output_text", "text": "One", "annotations": []}], **sent_back),
        function_call("a", id="fc_1", status="completed"),
        {"type": "reasoning", "summary": parts("summary_text", "B")},
        assistant(" moment."),
        function_call("b", "find", namespace="crm"),
        {"type": "custom_tool_call", "call_id": "c", "name": "shell", "input": 'echo "é"'},
        {"type": "function_call_output", "call_id": "a", "output": "dry"},
        {"type": "function_call_output", "call_id": "b", "output": parts("input_text", "1", "2")},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "é"},
        assistant("Done."),
        assistant([{"type": "refusal", "refusal": "No more."}]),
        {"type": "reasoning", "id": "rs_2", "summary": [], "encrypted_content": "gAAAAforeign"},
        USER,
    ]
    calls = [
        chat_call("a"),
        chat_call("b", "crm__find"),
        chat_call("c", "shell", '{"input": "echo \\"é\\""}'),
    ]
    messages = [
        {"role": "system", "content": "Help."},
        {"role": "developer", "content": parts("text", "Be", "brief.")},
        USER,
        assistant("One moment.", reasoning="AB", tool_calls=calls),
        {"role": "tool", "tool_call_id": "a", "content": "dry"},
        {"role": "tool", "tool_call_id": "b", "content": parts("text", "1", "2")},
        {"role": "tool", "tool_call_id": "c", "content": "é"},
        assistant("Done."),
        assistant("No more."),
        USER,
    ]
    assert translated(instructions="Help.", input=items) == as_chat(messages=messages)


VLLM_FIELDS = {
    "seed": 7,
    "temperature": 0.5,
    "top_k": 3,
    "stop": "x",
    "logit_bias": {"5": 1},
    "cache_salt": "salt",
    "chat_template_kwargs": {"enable_thinking": False},
    "structured_outputs": {"regex": "a+"},
}
JSON_SCHEMA = {"name": "city", "schema": SCHEMA}
ENCRYPTED = {"type": "reasoning", "encrypted_content": carried_reasoning.encode("Hm é")}
BROKEN = {"type": "custom_tool_call", "call_id": "c", "name": "shell", "status": "incomplete"}
SAME_REQUESTS = {
    "vLLM's fields": (VLLM_FIELDS, VLLM_FIELDS),
    "the limit": ({"max_output_tokens": 5}, {"max_tokens": 5}),
    "logprobs": ({"include": ["message.output_text.logprobs"]}, {"logprobs": True}),
    "top logprobs": ({"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
    "fields without effect": ({"store": True, "metadata": {"a": "b"}, "tools": None}, {}),
    "a schema": (
        {"text": {"format": {"type": "json_schema", **JSON_SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": JSON_SCHEMA}},
    ),
    "any object": (
        {"text": {"format": {"type": "json_object"}}},
        {"response_format": {"type": "json_object"}},
    ),
    "one call at most": (
        {"tools": TOOLS, "parallel_tool_calls": False},
        {"tools": CHAT_TOOLS, "parallel_tool_calls": False},
    ),
    "no call": (
        {"tools": TOOLS, "tool_choice": "none"},
        {"tools": CHAT_TOOLS, "tool_choice": "none"},
    ),
    "a forced call, which has no text to format": (
        {"tools": TOOLS, "tool_choice": "required", "text": {"format": {"type": "json_object"}}},
        {"tools": CHAT_TOOLS, "tool_choice": "required"},
    ),
    "a named tool": (
        {"tools": TOOLS, "tool_choice": {"type": "function", "name": "clock"}},
        {"tools": CHAT_TOOLS, "tool_choice": {"function": {"name": "clock"}}},
    ),
    "allowed tools": (
        {
            "tools": TOOLS,
            "tool_choice": {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "clock"}, {"type": "web_search"}],
            },
        },
        {"tools": CHAT_TOOLS[1:], "tool_choice": "required"},
    ),
    "tools in the input": (
        {"input": [{"type": "additional_tools", "role": "developer", "tools": TOOLS}, USER]},
        {"tools": CHAT_TOOLS},
    ),
    "encrypted reasoning": (
        {"input": [USER, ENCRYPTED, assistant("Yes"), USER]},
        {"messages": [USER, assistant("Yes", reasoning="Hm é"), USER]},
    ),
    "the reasoning of the current turn alone": (
        {
            "input": [USER, ENCRYPTED, assistant("Yes"), USER, ENCRYPTED, assistant("No")],
            "reasoning": {"context": "current_turn"},
        },
        {"messages": [USER, assistant("Yes"), USER, assistant("No", reasoning="Hm é")]},
    ),
    "an unfinished message": (
        {"input": [USER, assistant("Once", status="incomplete")]},
        {"messages": [USER, assistant("Once")], "continue_final_message": True},
    ),
    "a broken function call": (
        {"input": [USER, function_call("c", arguments='{"city": "Be {]"{]')]},
        {"messages": [USER, assistant("", tool_calls=[chat_call("c", arguments='{"city": "Be')])]},
    ),
    "a broken custom call": (
        {"input": [USER, BROKEN | {"input": '{"input": "l'}]},
        {"messages": [USER, assistant("", tool_calls=[chat_call("c", "shell", '{"input": "l')])]},
    ),
}


@pytest.mark.parametrize(("fields", "chat_fields"), SAME_REQUESTS.values(), ids=SAME_REQUESTS)
def test_a_field_does_what_its_counterpart_does_in_a_chat(fields, chat_fields):
    assert translated(**fields) == as_chat(**chat_fields)


def test_a_custom_tool_is_offered_as_a_function_that_shows_its_grammar():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "ls"'}
    shell = {"type": "custom", "name": "shell", "description": "Runs it.", "format": grammar}
    chat = translated(tools=[shell], tool_choice={"type": "custom", "name": "shell"}).chat
    (tool,) = chat.tools
    schema = json.loads(tool.parameters_json)
    assert (chat.tool_name, tool.name, tool.description) == ("shell", "shell", "Runs it.")
    assert schema["required"] == ["input"]
    assert schema["properties"]["input"]["description"].endswith('Lark grammar:\nstart: "ls"')


def test_the_tools_of_a_namespace_get_its_name_and_its_description_appears_once():
    namespaces = [
        {"type": "namespace", "name": "sky", "description": "All above.", "tools": TOOLS},
        {"type": "namespace", "name": "functions", "description": "", "tools": TOOLS[1:]},
    ]
    tools = translated(tools=namespaces).chat.tools
    assert [tool.name for tool in tools] == ["sky__weather", "sky__clock", "clock"]
    assert ["All above." in tool.description for tool in tools] == [True, False, False]

    choice = {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "sky"}]}
    assert list(translated(tools=namespaces, tool_choice=choice).chat.tools) == tools[:2]


def test_a_hosted_tool_is_left_out_with_one_warning(caplog, monkeypatch):
    monkeypatch.setattr(notices, "_logged", set())
    tools = [{"type": "web_search", "external_web_access": False}, *TOOLS]
    with caplog.at_level(logging.WARNING):
        assert translated(tools=tools) == translated(tools=tools) == as_chat(tools=CHAT_TOOLS)
    assert ["web_search" in message for message in caplog.messages] == [True]


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
FILE = {"type": "input_file", "file_id": "file_1"}
HOSTED = [{"type": "web_search"}]
DAMAGED = ENCRYPTED | {"encrypted_content": ENCRYPTED["encrypted_content"] + "!"}
RESULT = {"type": "function_call_output", "call_id": "a"}


def test_a_tools_image_or_file_becomes_a_note_so_that_the_session_goes_on():
    [message] = translated(input=[RESULT | {"output": [IMAGE, "A map.", FILE]}]).chat.messages
    assert message.content.splitlines() == [
        "[The image was left out, because this model reads only text.]",
        "A map.",
        "[The file was left out, because this model reads only text.]",
    ]


def test_a_namespace_that_is_allowed_many_times_is_listed_once():
    """Listing it for each entry would cost the product of two lengths that the client chooses."""
    entries = [{"type": "namespace", "name": "sky", "namespace": str(n)} for n in range(3)]
    toolbox = Toolbox([NamespaceTool(type="namespace", name="sky", tools=TOOLS)])
    choice = AllowedToolsChoice(type="allowed_tools", tools=entries)
    assert list(toolbox._allowed_names(choice)) == ["sky__weather", "sky__clock"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": 5}, "input", "a string or an array"),
        ({"input": []}, "input", "empty"),
        ({"input": ["Hi"]}, "input.0", "object"),
        ({"input": [{"type": ["message"]}]}, "input.0", "string"),
        ({"input": [{"role": "tool", "content": ""}]}, "input.0.role", "'assistant'"),
        ({"input": [USER | {"content": [IMAGE]}]}, "input.0.content", "input_image"),
        ({"input": [USER | {"content": [{"text": 1}]}]}, "input.0.content", "needs a string"),
        ({"input": [USER | {"content": [FILE]}]}, "input.0.content", "input_file"),
        ({"input": [RESULT | {"output": [{"type": []}]}]}, "input.0.output", "a part must be"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id", "required"),
        ({"input": [{"type": "web_search_call"}]}, "input.0", "web_search_call"),
        ({"input": [assistant("", tool_calls=[chat_call("a")])]}, "input.0", "function_call"),
        ({"input": [DAMAGED]}, "input.0.encrypted_content", "damaged"),
        ({"tools": [{"type": "function"}]}, "tools.0.name", "required"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools.0", "beside"),
        ({"tools": [{"type": "fuction", **WEATHER}]}, "tools.0", '"function"'),
        ({"tools": [*TOOLS, {"type": "custom", "name": "clock"}]}, "tools", "'clock'"),
        ({"tools": HOSTED, "tool_choice": HOSTED[0]}, "tool_choice", "web_search"),
        ({"tools": HOSTED, "tool_choice": "required"}, "tool_choice", "needs a function"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not in tools"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice", "must be"),
        ({"tool_choice": "any"}, "tool_choice", "must be"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", '"schema"'),
        ({"text": {"format": {"type": "text", "schema": {}}}}, "text.format", "has a schema"),
        (
            {"text": {"format": {"type": "json_object"}}, "structured_outputs": {"regex": "a"}},
            "structured_outputs",
            "text.format",
        ),
        ({"include": ["everything"]}, "include.0", "should be"),
        ({"metadata": {"a": 1}}, "metadata.a", "string"),
        ({"metadata": dict.fromkeys(range(2000), 1)}, None, "metadata has more than 1024"),
        ({"tools": [{"name": f"t{n}"} for n in range(4097)]}, "tools", "at most 4096"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
        ({"max_tokens": 5}, "max_output_tokens", "no field max_tokens"),
        ({"documents": [{"text": "Rain."}]}, "documents", "not supported"),
        ({"use_beam_search": True}, "use_beam_search", "not supported"),
        ({"instruction": "Help."}, "instruction", "Did you mean instructions?"),
    ],
)
def test_a_bad_request_is_refused_by_the_name_of_its_field(fields, param, words):
    with pytest.raises(RequestError) as raised:
        translated(**fields)
    assert raised.value.param == param
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("effort", "lowest", "prompt"),
    [("none", "none", "none False"), ("medium", "none", "high True"), ("none", "low", "low False")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(effort, lowest, prompt):
    model = served_model(
        f"{{{{ raise_exception('No.') if reasoning_effort not in ('{lowest}', 'high') }}}}"
        "{{ reasoning_effort }} {{ enable_thinking }}"
    )
    checked = check_request(model, chat=translated(reasoning={"effort": effort}).chat)
    assert model.vocabulary.decode_long(checked.worker_request(0).prompt) == prompt
