"""A chat with `drop_old_turns` loses its oldest turns until a reply has room."""

import pytest

from kvrelay.errors import RequestError
from support.frontend import check_request, served_model

CONTEXT = 1000  # A token is a byte.
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{% endfor %};{% endfor %}"
)
MODEL = served_model(TEMPLATE, tool_call_parser="hermes")
SYSTEM = {"role": "system", "content": "Help."}
OPENING = ["weather", "system:Help."]


def user(text):
    return {"role": "user", "content": text}


def exchanges(count):
    answer = {"role": "assistant", "content": "a" * 30}
    return [message for n in range(count) for message in (user(f"q{n}"), answer)]


def tool_rounds(count):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "name": "weather"}]}
    results = [{"role": "tool", "content": f"r{n:030}"} for n in range(count)]
    return [message for result in results for message in (call, result, result)]


def served(messages, **sampling):
    """Returns the prompt's entries, and the reply's limit."""
    chat = {"messages": [SYSTEM, *messages], "tools": [{"name": "weather"}]}
    checked = check_request(MODEL, CONTEXT, chat=chat, sampling=sampling, drop_old_turns=True)
    request = checked.worker_request(0)
    entries = MODEL.vocabulary.decode(list(request.prompt)).split(";")[:-1]
    return entries, request.sampling.max_tokens


def entries_of(messages):
    return [f"{message['role']}:{message.get('content', 'weather')}" for message in messages]


def test_a_chat_that_leaves_room_is_kept_whole():
    messages = [*exchanges(12), user("Well?")]
    assert served(messages)[0] == OPENING + entries_of(messages)


@pytest.mark.parametrize(("sampling", "room"), [({}, 250), ({"max_tokens": 32_000}, 500)])
def test_the_tools_the_instructions_and_the_newest_turns_stay(sampling, room):
    messages = [*exchanges(100), user("Well?")]
    entries, max_tokens = served(messages, **sampling)
    turns = entries[len(OPENING) :]
    assert entries == OPENING + entries_of(messages[-len(turns) :])
    assert turns[0].startswith("user:")
    assert max_tokens >= room


def test_an_agent_keeps_its_task_and_each_call_with_its_results():
    rounds = tool_rounds(48)
    entries, max_tokens = served([*exchanges(2), user("The task."), *rounds])
    kept = entries[len(OPENING) + 1 :]
    assert entries == [*OPENING, "user:The task.", *entries_of(rounds[-len(kept) :])]
    assert kept[0] == "assistant:weather"
    assert max_tokens >= 250


def test_a_growing_chat_mostly_keeps_its_beginning_for_the_prefix_cache():
    first_turns = {served([*exchanges(n), user("Well?")])[0][2] for n in range(30, 60)}
    assert 1 < len(first_turns) <= 5


def test_the_last_question_is_never_cut():
    entries, max_tokens = served([*exchanges(3), user("?" * 900)], max_tokens=400)
    assert entries == [*OPENING, "user:" + "?" * 900]
    assert max_tokens == CONTEXT - len(";".join(entries)) - 1
    with pytest.raises(RequestError, match="too long"):
        served([*exchanges(3), user("?" * CONTEXT)])
