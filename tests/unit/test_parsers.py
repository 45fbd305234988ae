"""Tool-call and reasoning parsers: what they find, and that no split of the text changes it."""

import json
import sys
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.text import reasoning
from kvrelay.text.reasoning import ReasoningParser
from kvrelay.text.reply_parser import ReplyParser
from kvrelay.text.tools import forced, registry
from kvrelay.text.tools.parser import ToolParser

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
}
SCHEMAS = {"get-weather": {"properties": PROPERTIES}, "now": None}
FORMATS = registry.FORMATS | {"required": forced.LIST_FORMAT, "named": forced.single_format("now")}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def section(opener, calls, closer):
    return opener + "\n".join(calls) + closer


def deepseek_marker(name):
    return f"<\uff5c{name}\uff5c>".replace("_", "\u2581")


DEEPSEEK_OPENER = deepseek_marker("tool_calls_begin")
DEEPSEEK_CLOSER = deepseek_marker("tool_calls_end")
DEEPSEEK_SEPARATOR = deepseek_marker("tool_sep")


def write_deepseek(bodies):
    begin = deepseek_marker("tool_call_begin")
    end = deepseek_marker("tool_call_end")
    return section(DEEPSEEK_OPENER, (begin + body + end for body in bodies), DEEPSEEK_CLOSER)


def write_deepseek_v3(calls):
    return write_deepseek(
        f"function{DEEPSEEK_SEPARATOR}{name}\n```json\n{dumps(arguments)}\n```"
        for name, arguments in calls
    )


def write_deepseek_v31(calls):
    return write_deepseek(name + DEEPSEEK_SEPARATOR + dumps(arguments) for name, arguments in calls)


def write_glm(calls, gap):
    def write_argument(key, value):
        spelled = value if isinstance(value, str) else dumps(value)
        return f"<arg_key>{key}</arg_key>{gap}<arg_value>{spelled}</arg_value>{gap}"

    def write_call(name, arguments):
        written = "".join(write_argument(key, value) for key, value in arguments.items())
        return f"<tool_call>{name}{gap}{written}</tool_call>"

    return gap.join(write_call(name, arguments) for name, arguments in calls)


def write_hermes(calls):
    objects = (dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


def write_kimi(calls):
    written = (
        f"<|tool_call_begin|>functions.{name}:{index}"
        f"<|tool_call_argument_begin|>{dumps(arguments)}<|tool_call_end|>"
        for index, (name, arguments) in enumerate(calls)
    )
    return section("<|tool_calls_section_begin|>", written, "<|tool_calls_section_end|>")


def write_llama3(calls):
    return "; ".join(dumps({"name": name, "parameters": arguments}) for name, arguments in calls)


def write_pythonic(calls):
    def write_call(name, arguments):
        written = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        return f"{name}({written})"

    return "[" + ", ".join(write_call(name, arguments) for name, arguments in calls) + "]"


def write_required(calls):
    return dumps([{"name": name, "arguments": arguments} for name, arguments in calls])


# Each writes a list of (name, arguments) as the model's own chat template does.
WRITERS = {
    "hermes": write_hermes,
    "kimi_k2": write_kimi,
    "glm45": partial(write_glm, gap="\n"),
    "glm47": partial(write_glm, gap=""),
    "deepseek_v3": write_deepseek_v3,
    "deepseek_v31": write_deepseek_v31,
    "llama3_json": write_llama3,
    "llama4_pythonic": write_pythonic,
    "required": write_required,
}
CALLS = [("get-weather", {"city": "12", "days": 3, "from": [1.5, {"a": None}]}), ("now", {})]


class Message(NamedTuple):
    reasoning: str
    content: str
    calls: list


def parse(
    deltas, tool_format=None, reasoning_format=None, *, opened=False, cut_off=False, **options
):
    """Streams one text, or a list of its deltas, through the parsers of the named formats."""
    parser = ReplyParser(
        reasoning_format and ReasoningParser(reasoning.FORMATS[reasoning_format], opened=opened),
        tool_format and ToolParser(FORMATS[tool_format], SCHEMAS, **options),
    )
    outputs = [parser.push(delta) for delta in ([deltas] if isinstance(deltas, str) else deltas)]
    outputs.append(parser.finish(cut_off=cut_off))
    calls = [call for output in outputs for call in output.tool_calls]
    return Message(
        reasoning="".join(output.reasoning for output in outputs),
        content="".join(output.content for output in outputs),
        calls=[(call.name, json.loads(call.arguments)) for call in calls],
    )


def split(text, cuts):
    ends = sorted(cut % (len(text) + 1) for cut in cuts)
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]


MARKERS = sorted({marker for format in FORMATS.values() for marker in format.markers})
AWKWARD = [*" \n\"'\\{}[](),;=é世🙂", "<think>", "</think>", "```", *MARKERS]
WORDS = st.lists(st.sampled_from(AWKWARD), max_size=6).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9),
    lambda inner: st.lists(inner | WORDS, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)
CUTS = st.lists(st.integers(0, 10_000), max_size=12)


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=40)
@given(city=WORDS, extra=VALUES, cuts=CUTS)
def test_calls_are_parsed_whatever_their_arguments_hold(name, city, extra, cuts):
    calls = [("get-weather", {"city": city, "extra": extra}), *CALLS]
    if name.startswith("glm") and "</arg_value>" in dumps(calls):
        return  # The format has no escape for it.
    text = WRITERS[name](calls)
    for deltas in (text, list(text), split(text, cuts)):
        assert parse(deltas, name) == ("", "", calls)


@pytest.mark.parametrize("name", [*WRITERS, "named"])
@settings(max_examples=60)
@given(data=st.data(), cuts=CUTS, flags=st.tuples(*[st.booleans()] * 3))
def test_any_split_of_any_text_parses_as_no_split(name, data, cuts, flags):
    valid = WRITERS.get(name, lambda calls: "{}")(CALLS[1:])
    fragments = st.sampled_from([valid, "<think>", "</think>"]) | st.sampled_from(AWKWARD)
    clipped = st.tuples(fragments, st.integers(0, 99)).map(lambda pair: pair[0][: pair[1]])
    text = "".join(data.draw(st.lists(fragments | clipped, max_size=8)))
    reasoning_format = data.draw(
        st.sampled_from([None, "qwen3", "kimi_k2", "minimax_m2_append_think"])
    )
    options = dict(zip(("opened", "cut_off", "only_at_start"), flags, strict=True))
    whole = parse(text, name, reasoning_format, **options)
    assert parse(list(text), name, reasoning_format, **options) == whole
    assert parse(split(text, cuts), name, reasoning_format, **options) == whole
    if not (reasoning_format or whole.calls):
        assert whole.content == text


@pytest.mark.parametrize("name", WRITERS)
def test_a_call_that_is_cut_off_anywhere_comes_back_as_content(name):
    text = WRITERS[name](CALLS[:1])
    for end in range(len(text)):
        assert parse(text[:end], name, cut_off=True) == ("", text[:end], [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": }}</tool_call> Done. '),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": 5}</tool_call><tool_call></tool_call>'),
        ("hermes", '<tool_call>{"name": "\\ud800"}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 5000 + "</tool_call>"),
        ("kimi_k2", WRITERS["kimi_k2"](CALLS).replace(":1", "")),
        ("glm45", "<tool_call>now<arg_key>a</arg_key></tool_call>"),
        ("glm45", "<tool_call>I would call it, but no</tool_call>"),
        ("deepseek_v3", WRITERS["deepseek_v3"](CALLS).replace(DEEPSEEK_SEPARATOR, "")),
        ("llama3_json", '{"name": "Ada", "age": 36}'),
        ("llama4_pythonic", "[1, 2] is a list."),
        ("llama4_pythonic", "[print(a=1)]"),
        ("llama4_pythonic", "[now(5)]"),
        ("llama4_pythonic", "[now(a=open('x'))]"),
        ("llama4_pythonic", "[now(a=1e999)]"),
        ("llama4_pythonic", "[now(a='\\ud800')]"),
        ("llama4_pythonic", "[now(a={[]: 1})]"),
        ("llama4_pythonic", "[now(a=" + "-" * 50_000 + "1)]"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_comes_back_as_content(name, text):
    assert parse(text, name) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text", "content", "arguments"),
    [
        ("hermes", 'So:\n<tool_call>{"name": "now"}</tool_call>\nDone.', "So:\nDone.", {}),
        ("hermes", '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "now"}', "", {"a": 1}),
        ("llama3_json", 'So <|python_tag|>{"name": "now", "parameters": {}}', "So", {}),
        ("llama4_pythonic", "<|python_start|>[now(a=true,)]<|python_end|>", "", {"a": True}),
        ("llama4_pythonic", '[now(a="""x"y""", b=(1, -2))]', "", {"a": 'x"y', "b": [1, -2]}),
    ],
)
def test_the_liberties_that_models_take_are_understood(name, text, content, arguments):
    assert parse(list(text), name) == ("", content, [("now", arguments)])


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("\n<think>a</think>\n\nb\n", False, ("a", "b\n")),
        ("a</think>b<think>c</think>", True, ("a", "b<think>c</think>")),
        ("<think>a</think>b", True, ("a", "b")),
        (" b <think>a</think>", False, ("", " b <think>a</think>")),
        ("<think>a</thi", False, ("a</thi", "")),
        ("<thi", False, ("", "<thi")),
    ],
)
@pytest.mark.parametrize(
    "name", ["deepseek_r1", "deepseek_v3", "qwen3", "glm45", "kimi_k2", "minimax_m2"]
)
def test_reasoning_is_told_from_the_answer(name, text, opened, expected):
    assert parse(list(text), None, name, opened=opened)[:2] == expected


def test_the_reasoning_can_stay_in_the_content():
    answer = "a</think>\n\nb"
    for deltas in (answer, list(answer)):
        message = parse(deltas, None, "minimax_m2_append_think", opened=True)
        assert message == ("", "<think>" + answer, [])
    assert parse("", None, "minimax_m2_append_think", opened=True).content == "<think>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("gemma4", "<|channel>thought\na\n<channel|>b", ("a\n", "b")),
        ("gemma4", "<|channel>thought<channel|>b", ("", "b")),
        ("gemma4", "<|channel>though a<channel|>b", ("though a", "b")),
        ("gemma4", "thought\nb", ("", "thought\nb")),
        ("mistral", "[THINK]a[/THINK]b", ("a", "b")),
        ("mistral", "[1] is <think>", ("", "[1] is <think>")),
    ],
)
def test_other_markers_of_reasoning_are_known(name, text, expected):
    for cut in range(len(text)):
        assert parse([text[:cut], text[cut:]], None, name)[:2] == expected
    assert parse(list(text), None, name)[:2] == expected


def test_only_kimi_ends_its_reasoning_with_a_call():
    text = WRITERS["kimi_k2"](CALLS)
    assert parse(f"<think>a{text}", "kimi_k2", "kimi_k2") == ("a", "", CALLS)
    text = WRITERS["hermes"](CALLS)
    assert parse(f"<think>{text}</think>", "hermes", "qwen3") == (text, "", [])


def test_text_streams_as_it_comes():
    parser = ReplyParser(None, ToolParser(FORMATS["hermes"], SCHEMAS))
    deltas = ["a", " b <", "c", "<tool"]
    assert [parser.push(delta).content for delta in deltas] == ["a", " b", " <c", ""]


def work(function):
    """Counts C calls, and the characters that those within `push` may scan. A clock would vary."""
    total = 0

    def count(frame, event, method):
        nonlocal total
        if event == "c_call":
            subject = getattr(method, "__self__", None)
            text = subject if isinstance(subject, str) else frame.f_locals.get("text")
            streaming = frame.f_code.co_name == "push"
            total += 1 + (len(text) if streaming and isinstance(text, str) else 0)

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return total


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("size", [3, 10**9])
def test_work_grows_in_line_with_the_text(name, size):
    def cost(repeats):
        long_call = [("get-weather", {"city": '</tool_call> \\" <' * repeats})]
        text = "<think>" + "</thin " * repeats + "</think>" + " " * repeats
        text += WRITERS[name](long_call + CALLS[1:] * repeats)
        deltas = [text[start : start + size] for start in range(0, len(text), size)]
        return work(lambda: parse(deltas, name, "kimi_k2"))

    assert cost(160) < 4.6 * cost(40)


@pytest.mark.parametrize(
    ("model_type", "template", "tool_parser", "reasoning_parser"),
    [
        ("llama", "{{ messages }}", "", ""),
        ("qwen2", "tools <tool_call>", "hermes", ""),
        ("qwen3_next", "tools <tool_call> <think>", "hermes", "qwen3"),
        ("qwen3_moe", "tools <tool_call><function=", "qwen3_coder", ""),
        ("qwen3_5", "tools <tool_call><function=<think>", "qwen3_coder", "qwen3"),
        ("gpt_oss", "tools <|start|><|channel|><|message|>", "openai", "openai_gptoss"),
        ("gemma4", "tools <|tool_call><|channel><channel|>", "gemma4", "gemma4"),
        ("gemma3_text", "tools <start_function_call>", "functiongemma", ""),
        ("gemma3", "<start_of_turn>", "", ""),
        ("minimax_m2", "tools <minimax:tool_call><think>", "minimax_m2", "minimax_m2"),
        (
            "deepseek_v32",
            "tools \uff5cDSML\uff5c function_calls <think>",
            "deepseek_v32",
            "deepseek_v3",
        ),
        ("mistral3", "tools [TOOL_CALLS][THINK]", "mistral", "mistral"),
        ("phi3", "message['tools'] <|/tool|>", "phi4_mini_json", ""),
        ("qwen2", "</think>", "", "deepseek_r1"),
        ("glm4_moe", "tools <tool_call></arg_key>\n<arg_key></think>", "glm45", "glm45"),
        ("glm4_moe", "tools <arg_key></arg_key><arg_value></think>", "glm47", "glm45"),
        ("kimi_k2", "tools <|tool_calls_section_begin|><think>", "kimi_k2", "kimi_k2"),
        ("deepseek_v3", f"tools {DEEPSEEK_OPENER}", "deepseek_v3", ""),
        ("llama", "tools ipython '\"parameters\": '", "llama3_json", ""),
        ("llama4", "tools ipython [func_name1(", "llama4_pythonic", ""),
    ],
)
def test_parsers_are_picked_from_the_model(model_type, template, tool_parser, reasoning_parser):
    assert registry.pick_format(model_type, template) == tool_parser
    assert reasoning.pick_format(model_type, template) == reasoning_parser
