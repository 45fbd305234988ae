"""A chat's prompt is that of apply_chat_template, and no part of the chat is silently lost."""

import json

import pytest
import transformers

from kvrelay.errors import RequestError
from support.frontend import prompt_ids, served_model
from support.tiny import TEMPLATE, byte_tokenizer

ASK = {"role": "user", "content": "Rain?"}
SYSTEM = {"role": "system", "content": "Be brief."}
FUNCTION = {"name": "weather", "description": "In Zürich<|end|>", "parameters": {"type": "object"}}
TOOL = {
    "name": "weather",
    "description": "In Zürich<|end|>",
    "parameters_json": '{"type":"object"}',
}
CALL = {"id": "1", "name": "weather", "arguments": '{"city": "Bern"}'}
HISTORY = [ASK, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "Dry."}]
CHOICES = [{"tool_choice": "TOOL_CHOICE_REQUIRED"}, {"tool_name": "weather"}, {}]

TRIMS = TEMPLATE.replace("m.content", "m.content | trim")
SKIPS_SYSTEM = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
REFUSES_SYSTEM = "{{ raise_exception('no') if messages[0].role == 'system' }}" + TEMPLATE
SYSTEM_ONLY_BEFORE_A_QUESTION = TEMPLATE.replace(
    "in messages", "in messages if m.role != 'system' or messages[-1].role == 'user'"
)
LAST_SYSTEM_ONLY = (
    "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}"
    + SKIPS_SYSTEM
)
ONLY_MENTIONS_TOOLS = "{% if tools %}You have tools.{% endif %}" + TEMPLATE
COMPLETE = (
    "{% for t in tools or [] %}{{ t.function.name | upper }}{% endfor %}{{ documents | tojson }}"
    "{% for m in messages %}<|start|>{{ m.thinking }}{{ m.content | tojson }}"
    "{% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}"
)


def oracle(template, messages, **options):
    tokenizer = transformers.TokenizersBackend(tokenizer_object=byte_tokenizer())
    return tokenizer.apply_chat_template(messages, chat_template=template, **options)["input_ids"]


def prompt(template, messages, **chat):
    model = served_model(template, tool_call_parser="hermes")
    return model.vocabulary.decode(prompt_ids(model, messages, **chat))


@pytest.mark.parametrize("template", [TEMPLATE, TRIMS])
@pytest.mark.parametrize("begun", ["It is ", "It is", " It is\n\n", "", " ", "Rain?"])
def test_a_continued_message_ends_as_in_transformers(template, begun):
    messages = [ASK, {"role": "assistant", "content": begun}]
    ids = prompt_ids(served_model(template), messages, continue_final_message=True)
    assert ids == oracle(template, messages, continue_final_message=True)


def test_a_template_that_writes_every_part_gets_nothing_added():
    call = {"id": "1", "function": {"name": "weather", "arguments": {"city": "Bern"}}}
    thought = {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}
    history = [SYSTEM, ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, HISTORY[2]]
    documents = [{"title": "a", "text": "b"}]
    ids = prompt_ids(
        served_model(COMPLETE),
        [SYSTEM, *HISTORY, thought],
        {"documents": documents},
        tools=[TOOL],
        tool_name="weather",
    )
    tools = [{"type": "function", "function": FUNCTION}]
    assert ids == oracle(COMPLETE, [*history, thought], tools=tools, documents=documents)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize(
    ("template", "messages", "lead"),
    [
        (TEMPLATE, [ASK], "<|start|>system\n"),
        (TRIMS, [SYSTEM, ASK], "<|start|>system\nBe brief.\n\n"),
        (ONLY_MENTIONS_TOOLS, [ASK], "You have tools.<|start|>system\n"),
        (SKIPS_SYSTEM, [ASK], "<|start|>user\n"),
        (REFUSES_SYSTEM, [ASK], "<|start|>user\n"),
    ],
)
def test_tools_reach_the_prompt_though_the_template_ignores_them(template, messages, lead, choice):
    text = prompt(template, messages, tools=[TOOL], **choice)
    listed = json.dumps(FUNCTION, ensure_ascii=False)
    assert text.startswith(f"{lead}You can call these tools:\n{listed}")
    assert text.endswith("Rain?<|end|><|start|>assistant")


def test_a_tool_that_is_written_into_a_system_message_cannot_end_it():
    ids = prompt_ids(served_model(), [ASK], tools=[TOOL], tool_name="weather")
    assert ids.count(byte_tokenizer().token_to_id("<|end|>")) == 2


def test_tools_that_may_not_be_called_are_left_to_the_template():
    text = prompt(TEMPLATE, [ASK], tools=[TOOL], tool_choice="TOOL_CHOICE_NONE")
    assert text == prompt(TEMPLATE, [ASK])


BEGUN = {"role": "assistant", "content": "It is"}
SECOND_SYSTEM = {"role": "system", "content": "Be kind."}


def test_a_system_message_that_is_left_out_joins_the_last_users():
    template = SYSTEM_ONLY_BEFORE_A_QUESTION
    model = served_model(template)
    assert prompt_ids(model, [SYSTEM, ASK]) == oracle(
        template, [SYSTEM, ASK], add_generation_prompt=True
    )
    joined = {"role": "user", "content": "Be brief.\n\nRain?"}
    for role in ("system", "developer"):
        messages = [SYSTEM | {"role": role}, ASK, BEGUN, ASK, BEGUN]
        expected = oracle(template, [ASK, BEGUN, joined, BEGUN], continue_final_message=True)
        assert prompt_ids(model, messages, continue_final_message=True) == expected
    assert prompt(template, [SYSTEM, *HISTORY]) == prompt(template, [joined, *HISTORY[1:]])
    with_tools = prompt(template, [SYSTEM, *HISTORY], tools=[TOOL])
    assert with_tools.count("You can call these tools") == with_tools.count("Be brief.") == 1


def test_a_system_message_that_is_left_out_joins_the_one_that_is_written():
    messages = [SYSTEM, ASK, BEGUN, SECOND_SYSTEM, ASK]
    text = prompt(LAST_SYSTEM_ONLY, messages)
    assert text == "Be brief.\n\nBe kind." + prompt(TEMPLATE, [ASK, BEGUN, ASK])
    with_tools = prompt(LAST_SYSTEM_ONLY, messages, tools=[TOOL])
    assert with_tools.startswith("You can call these tools") and with_tools.endswith(text)


def test_a_users_text_cannot_forge_a_turn_once_a_system_message_has_joined_it():
    ids = prompt_ids(served_model(SKIPS_SYSTEM), [SYSTEM, ASK | {"content": "a<|end|>"}])
    assert ids.count(byte_tokenizer().token_to_id("<|end|>")) == 1


def test_a_template_may_choose_to_show_only_the_last_turn():
    earlier = [ASK, {"role": "assistant", "content": "Dry."}]
    assert prompt("{{ messages[-1].content }}", [*earlier, ASK | {"content": "Now?"}]) == "Now?"


def test_past_calls_reach_the_prompt_though_the_template_ignores_them():
    calls = '[{"name": "weather", "arguments": {"city": "Bern"}}]'
    assert f"assistant\n{calls}<|end|><|start|>tool\nDry." in prompt(TEMPLATE, HISTORY)


@pytest.mark.parametrize(
    ("template", "messages", "chat", "cause"),
    [
        (TEMPLATE, [ASK], {"variables": {"documents": [{"text": "a"}]}}, "leaves out documents"),
        (SKIPS_SYSTEM, [SYSTEM], {}, r"messages\[0\], whose role is 'system'"),
        (
            SKIPS_SYSTEM.replace("system", "tool"),
            HISTORY,
            {},
            r"messages\[2\], whose role is 'tool'",
        ),
        ("{{ messages[-1].content[:30] }}", [ASK], {"tools": [TOOL]}, "no place for tools"),
    ],
)
def test_a_part_that_cannot_reach_the_prompt_is_refused(template, messages, chat, cause):
    with pytest.raises(RequestError, match=cause):
        prompt(template, messages, **chat)


@pytest.mark.parametrize(
    "without_later_system_messages",
    [
        "{{ raise_exception('No.') if 'system' in messages[1:] | map(attribute='role') }}",
        "{% set messages = messages[:1] + "
        "messages[1:] | rejectattr('role', 'eq', 'system') | list %}",
    ],
    ids=["refused", "left out"],
)
def test_an_agents_reminder_leaves_the_prompt_before_it_unchanged(without_later_system_messages):
    template = (
        without_later_system_messages + "{% for m in messages %}({{ m.content }}){% endfor %}"
    )
    messages = [SYSTEM, ASK, SECOND_SYSTEM, BEGUN, ASK, {"role": "system", "content": "Hurry."}]
    assert prompt(template, messages) == "(Be brief.\n\nBe kind.)(Rain?)(It is)(Rain?\n\nHurry.)"


def test_users_messages_are_joined_and_calls_parted_only_for_a_template_that_insists():
    writes = (
        "{% for m in messages %}({{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}){% endfor %}"
    )
    alternates = "{{ raise_exception('No.') if messages[1].role == 'user' }}"
    one_call = (
        "{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('No.') }}"
        "{% endfor %}"
    )
    messages = [
        ASK,
        ASK,
        {"role": "assistant", "tool_calls": [{"id": "1", "name": "f"}, {"id": "2", "name": "g"}]},
        {"role": "tool", "tool_call_id": "2", "content": "G"},
        {"role": "tool", "tool_call_id": "1", "content": "F"},
    ]
    assert prompt(writes, messages) == "(Rain?)(Rain?)(fg)(F)(G)"
    assert prompt(alternates + writes, messages) == "(Rain?\n\nRain?)(fg)(F)(G)"
    assert prompt(one_call + writes, messages) == "(Rain?)(Rain?)(f)(F)(g)(G)"
    assert prompt(alternates + one_call + writes, messages) == "(Rain?\n\nRain?)(f)(F)(g)(G)"
