"""Tool-call and reasoning parsers: what they read, and that no split of the text changes it."""

import json
import sys
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.text import reasoning
from kvrelay.text.reader import ReplyReader
from kvrelay.text.reasoning import ReasoningSplitter
from kvrelay.text.tools import forced, registry
from kvrelay.text.tools.finder import CallFinder

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
}
SCHEMAS = {"get-weather": {"properties": PROPERTIES}, "now": None}
FORMATS = registry.FORMATS | {"required": forced.LIST_FORMAT, "named": forced.single_format("now")}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


def glm(calls, gap):
    def argument(key, value):
        spelled = value if isinstance(value, str) else dumps(value)
        return f"<arg_key>{key}</arg_key>{gap}<arg_value>{spelled}</arg_value>{gap}"

    return gap.join(
        f"<tool_call>{name}{gap}{''.join(argument(*item) for item in args.items())}</tool_call>"
        for name, args in calls
    )


def section(opener, parts, closer):
    return opener + "\n".join(parts) + closer


BEGIN, SEP, END = map(deepseek, ("<|tool_call_begin|>", "<|tool_sep|>", "<|tool_call_end|>"))
ALL_BEGIN, ALL_END = map(deepseek, ("<|tool_calls_begin|>", "<|tool_calls_end|>"))
# How each model's own chat template writes a list of (name, arguments).
WRITERS = {
    "hermes": lambda calls: "\n".join(
        f"<tool_call>\n{dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls
    ),
    "kimi_k2": lambda calls: section(
        "<|tool_calls_section_begin|>",
        (
            f"<|tool_call_begin|>functions.{n}:{i}<|tool_call_argument_begin|>{dumps(a)}"
            "<|tool_call_end|>"
            for i, (n, a) in enumerate(calls)
        ),
        "<|tool_calls_section_end|>",
    ),
    "glm45": lambda calls: glm(calls, "\n"),
    "glm47": lambda calls: glm(calls, ""),
    "deepseek_v3": lambda calls: section(
        ALL_BEGIN,
        (f"{BEGIN}function{SEP}{n}\n```json\n{dumps(a)}\n```{END}" for n, a in calls),
        ALL_END,
    ),
    "deepseek_v31": lambda calls: section(
        ALL_BEGIN, (f"{BEGIN}{n}{SEP}{dumps(a)}{END}" for n, a in calls), ALL_END
    ),
    "llama3_json": lambda calls: "; ".join(dumps({"name": n, "parameters": a}) for n, a in calls),
    "llama4_pythonic": lambda calls: "[{}]".format(
        ", ".join(f"{n}({', '.join(f'{k}={v!r}' for k, v in a.items())})" for n, a in calls)
    ),
    "required": lambda calls: dumps([{"name": n, "arguments": a} for n, a in calls]),
}
CALLS = [("get-weather", {"city": "12", "days": 3, "from": [1.5, {"a": None}]}), ("now", {})]


def read(pieces, tools=None, thought=None, *, opened=False, cut_off=False, **options):
    reader = ReplyReader(
        thought and ReasoningSplitter(reasoning.FORMATS[thought], opened=opened),
        tools and CallFinder(FORMATS[tools], SCHEMAS, **options),
    )
    parts = [*map(reader.push, [pieces] if isinstance(pieces, str) else pieces)]
    parts.append(reader.finish(cut_off=cut_off))
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


def split(text, cuts):
    ends = sorted(cut % (len(text) + 1) for cut in cuts)
    return [text[a:b] for a, b in pairwise([0, *ends, len(text)])]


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
def test_calls_are_read_whatever_their_arguments_hold(name, city, extra, cuts):
    calls = [("get-weather", {"city": city, "extra": extra}), *CALLS]
    if name.startswith("glm") and "</arg_value>" in dumps(calls):
        return  # the format has no escape for it
    text = WRITERS[name](calls)
    for pieces in (text, list(text), split(text, cuts)):
        assert read(pieces, name) == ("", "", calls)


@pytest.mark.parametrize("name", [*WRITERS, "named"])
@settings(max_examples=60)
@given(data=st.data(), cuts=CUTS, flags=st.tuples(*[st.booleans()] * 3))
def test_any_split_of_any_text_reads_as_no_split(name, data, cuts, flags):
    sound = WRITERS.get(name, lambda calls: "{}")(CALLS[1:])
    fragments = st.sampled_from([sound, "<think>", "</think>"]) | st.sampled_from(AWKWARD)
    clipped = st.tuples(fragments, st.integers(0, 99)).map(lambda x: x[0][: x[1]])
    text = "".join(data.draw(st.lists(fragments | clipped, max_size=8)))
    thought = data.draw(st.sampled_from([None, *reasoning.FORMATS]))
    options = dict(zip(("opened", "cut_off", "only_first"), flags, strict=True))
    whole = read(text, name, thought, **options)
    assert read(list(text), name, thought, **options) == whole
    assert read(split(text, cuts), name, thought, **options) == whole
    if not (thought or whole[2]):
        assert whole[1] == text


@pytest.mark.parametrize("name", WRITERS)
def test_a_call_that_is_cut_off_anywhere_comes_back_as_content(name):
    text = WRITERS[name](CALLS[:1])
    for end in range(len(text)):
        assert read(text[:end], name, cut_off=True) == ("", text[:end], [])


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
        ("deepseek_v3", WRITERS["deepseek_v3"](CALLS).replace(SEP, "")),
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
    assert read(text, name) == ("", text, [])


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
    assert read(list(text), name) == ("", content, [("now", arguments)])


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
@pytest.mark.parametrize("name", reasoning.FORMATS)
def test_reasoning_is_told_from_the_answer(name, text, opened, expected):
    assert read(list(text), None, name, opened=opened)[:2] == expected


def test_only_kimi_calls_tools_from_inside_its_reasoning():
    text = WRITERS["kimi_k2"](CALLS)
    assert read(f"<think>a{text}", "kimi_k2", "kimi_k2") == ("a", "", CALLS)
    text = WRITERS["hermes"](CALLS)
    assert read(f"<think>{text}</think>", "hermes", "qwen3") == (text, "", [])


def test_text_streams_as_it_comes():
    reader = ReplyReader(None, CallFinder(FORMATS["hermes"], SCHEMAS))
    pieces = ["a", " b <", "c", "<tool"]
    assert [reader.push(piece).content for piece in pieces] == ["a", " b", " <c", ""]


def work(function):
    """Counts calls, with the length of the string of each string method: a clock would waver."""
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
    def cost(n):
        long_call = [("get-weather", {"city": '</tool_call> \\" <' * n})]
        text = "<think>" + "</thin " * n + "</think>" + " " * n
        text += WRITERS[name](long_call + CALLS[1:] * n)
        pieces = [text[at : at + size] for at in range(0, len(text), size)]
        return work(lambda: read(pieces, name, "kimi_k2"))

    assert cost(160) < 4.6 * cost(40)


@pytest.mark.parametrize(
    ("model_type", "template", "tools", "thoughts"),
    [
        ("llama", "{{ messages }}", "", ""),
        ("qwen2", "tools <tool_call>", "hermes", ""),
        ("qwen3_next", "tools <tool_call> <think>", "hermes", "qwen3"),
        ("qwen3_moe", "tools <tool_call><function=", "", ""),
        ("qwen2", "</think>", "", "deepseek_r1"),
        ("glm4_moe", "tools <tool_call></arg_key>\n<arg_key></think>", "glm45", "glm45"),
        ("glm4_moe", "tools <arg_key></arg_key><arg_value></think>", "glm47", "glm45"),
        ("kimi_k2", "tools <|tool_calls_section_begin|><think>", "kimi_k2", "kimi_k2"),
        ("deepseek_v3", f"tools {ALL_BEGIN}", "deepseek_v3", ""),
        ("llama", "tools ipython '\"parameters\": '", "llama3_json", ""),
        ("llama4", "tools ipython [func_name1(", "llama4_pythonic", ""),
    ],
)
def test_parsers_are_picked_from_the_model(model_type, template, tools, thoughts):
    assert registry.pick_format(model_type, template) == tools
    assert reasoning.pick_format(model_type, template) == thoughts
