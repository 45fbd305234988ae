"""Formats whose calls are read one by one: a broken call spoils no other, and prose is prose."""

import json
import random
import string
from dataclasses import replace
from functools import partial

import pytest
from test_parsers import CALLS, FORMATS, SCHEMAS, dumps, parse, split, work

from kvrelay.text.reply_parser import ReplyParser
from kvrelay.text.tools.parser import ToolParser

DSML = "\uff5cDSML\uff5c"


def unquoted(value):
    return value if isinstance(value, str) else dumps(value)


def write_qwen(calls):
    def write_call(name, arguments):
        lines = ["<tool_call>", f"<function={name}>"]
        for key, value in arguments.items():
            spelled = dumps(value) if isinstance(value, dict | list) else str(value)
            lines += [f"<parameter={key}>", spelled, "</parameter>"]
        return "\n".join([*lines, "</function>", "</tool_call>"])

    return "\n".join(write_call(*call) for call in calls)


def write_invokes(calls, section, prefix):
    lines = [f"<{section}>"]
    for name, arguments in calls:
        lines.append(f'<{prefix}invoke name="{name}">')
        for key, value in arguments.items():
            flag = f' string="{dumps(isinstance(value, str))}"' if prefix else ""
            tag = f"{prefix}parameter"
            lines.append(f'<{tag} name="{key}"{flag}>{unquoted(value)}</{tag}>')
        lines.append(f"</{prefix}invoke>")
    return "\n".join([*lines, f"</{section}>"])


def write_gemma(calls, opener, closer, quote):
    def write(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{write(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(write, value)) + "]"
        return quote + value + quote if isinstance(value, str) else dumps(value)

    return "".join(f"{opener}call:{name}{write(arguments)}{closer}" for name, arguments in calls)


def write_mistral(calls, call_id=""):
    return "".join(f"[TOOL_CALLS]{name}{call_id}[ARGS]{dumps(value)}" for name, value in calls)


def write_list(calls, opener, closer="", **more):
    objects = [{"name": name, "arguments": arguments, **more} for name, arguments in calls]
    return opener + dumps(objects) + closer


# Each is a parser's name, and a function that writes calls as the model's chat template does.
WRITERS = {
    "qwen": ("qwen3_coder", write_qwen),
    "minimax": ("minimax_m2", partial(write_invokes, section="minimax:tool_call", prefix="")),
    "dsml": ("deepseek_v32", partial(write_invokes, section=f"{DSML}function_calls", prefix=DSML)),
    "gemma4": (
        "gemma4",
        partial(write_gemma, opener="<|tool_call>", closer="<tool_call|>", quote='<|"|>'),
    ),
    "functiongemma": (
        "functiongemma",
        partial(
            write_gemma,
            opener="<start_function_call>",
            closer="<end_function_call>",
            quote="<escape>",
        ),
    ),
    "mistral-v3": ("mistral", partial(write_list, opener="[TOOL_CALLS]", id="a1b2c3d4e")),
    "mistral-v11": ("mistral", partial(write_mistral, call_id="[CALL_ID]a1b2c3d4e")),
    "mistral-v13": ("mistral", write_mistral),
    "functools": ("phi4_mini_json", partial(write_list, opener="functools")),
    "phi": ("phi4_mini_json", partial(write_list, opener="<|tool_call|>", closer="<|/tool_call|>")),
}
each_format = pytest.mark.parametrize(("name", "write"), WRITERS.values(), ids=WRITERS)
AWKWARD = [*" \n\"'\\{}[]<>,:=é世🙂", "null", "True", "12", "<think>", "</think>"]
WEATHER = ("get-weather", {"city": "Oslo", "days": 2})
OTHER_WEATHER = ("get-weather", {"city": "Rome"})


def random_cuts(rng):
    return [rng.randrange(10_000) for _ in range(rng.randrange(12))]


@each_format
def test_calls_are_parsed_whatever_their_strings_hold(name, write):
    # Gemma's formats have no escape for their quote token.
    markers = [each for each in FORMATS[name].markers if each not in ('<|"|>', "<escape>")]
    for seed in range(40):
        rng = random.Random(seed)
        city = "".join(rng.choices(AWKWARD + markers, k=rng.randrange(6)))
        extra = rng.choice([None, True, -1.5e-7, 10**30, [], {}, [city, {"a": [False]}]])
        calls = [("get-weather", {"city": city, "extra": extra}), *CALLS]
        text = "Let me see.\n" + write(calls)
        for deltas in (text, list(text), split(text, random_cuts(rng))):
            assert parse(deltas, name) == ("", "Let me see.", calls), seed


@each_format
def test_any_split_of_any_text_parses_as_no_split(name, write):
    fragments = [write(CALLS), write(CALLS[1:]), *FORMATS[name].markers, "<think>", "</think>"]
    for seed in range(150):
        rng = random.Random(seed)
        chosen = [rng.choice(rng.choice([fragments, AWKWARD])) for _ in range(rng.randrange(8))]
        text = "".join(each[: rng.choice([None, rng.randrange(99)])] for each in chosen)
        reasoning_format = rng.choice([None, "qwen3", "minimax_m2_append_think"])
        options = {key: rng.random() < 0.3 for key in ("opened", "cut_off", "only_at_start")}
        whole = parse(text, name, reasoning_format, **options)
        for deltas in (list(text), split(text, random_cuts(rng))):
            assert parse(deltas, name, reasoning_format, **options) == whole, seed
        if not (reasoning_format or whole.calls):
            assert whole.content == text, seed


@each_format
def test_a_call_that_lacks_any_piece_costs_its_neighbours_nothing(name, write):
    text = write([WEATHER, ("get-weather", {"city": "Bern", "days": 5}), OTHER_WEATHER])
    middle = text.index("get-weather", text.index("Oslo"))
    middle_end = text.index("5") + 1
    for start in range(middle, middle_end + 1):
        for length in (1, 5, 12):
            damaged = text[:start] + text[min(start + length, middle_end + 1) :]
            calls = parse(damaged, name).calls
            assert (calls[0], calls[-1]) == (WEATHER, OTHER_WEATHER), damaged


@each_format
def test_a_reply_that_is_cut_off_keeps_its_complete_calls_and_no_other(name, write):
    calls = [WEATHER, OTHER_WEATHER]
    text = write(calls)
    for end in range(len(text)):
        message = parse(text[:end], name, cut_off=True)
        assert message.calls == calls[: len(message.calls)]
        assert message.calls or message.content == text[:end]
    unfinished = parse(text[: text.index("Rome") + 2], name, cut_off=True)
    assert unfinished.calls == [WEATHER]
    assert unfinished.content.endswith("Ro")


@each_format
def test_prose_that_mentions_a_marker_stays_prose(name, write):
    prose = "Write " + ' or "'.join(FORMATS[name].markers) + " to call a tool."
    assert parse(list(prose), name) == ("", prose, [])
    assert parse(f"{prose}\n{write(CALLS)}\nDone.", name) == ("", f"{prose}\nDone.", CALLS)


@each_format
def test_a_call_in_reasoning_counts_only_if_the_reasoning_never_ends(name, write):
    text = write(CALLS)
    assert parse(list(f"<think>So.{text}"), name, "qwen3") == ("So.", "", CALLS)
    assert parse(f"<think>So.{text}</think>No.", name, "qwen3") == (f"So.{text}", "No.", [])
    assert parse(f"<think>So.{text}", name, "qwen3", cut_off=True) == (f"So.{text}", "", [])


@each_format
def test_reasoning_that_never_ends_keeps_all_that_is_no_call(name, write):
    broken = write([WEATHER]).partition("Oslo")[0] + " Not that."
    assert parse(f"<think>So.{broken}", name, "qwen3") == (f"So.{broken}", "", [])
    assert parse(f"<think>So.{write(CALLS)} Yes.", name, "qwen3") == ("So. Yes.", "", CALLS)


THOUGHT = "<|channel>thought\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"a{THOUGHT}b<channel|>\nc", ("b", "a\nc", [])),
        (f"{THOUGHT}a<channel|>{THOUGHT}b<channel|>c", ("a\nb", "c", [])),
        (f"a{THOUGHT}b<|tool_call>call:now{{}}<tool_call|>", ("b", "a", [("now", {})])),
        ("Write <|channel>thought first.", ("", "Write <|channel>thought first.", [])),
        (f'<|tool_call>call:now{{a:<|"|>{THOUGHT}<|"|>}}', ("", "", [("now", {"a": THOUGHT})])),
    ],
)
def test_gemma_may_think_anywhere_but_in_an_argument(text, expected):
    assert parse(text, "gemma4", "gemma4") == parse(list(text), "gemma4", "gemma4") == expected


def test_any_split_of_gemmas_thoughts_parses_as_no_split():
    fragments = [THOUGHT, THOUGHT, "<channel|>", "<|channel>", '<|"|>', "a", "\n", "<|"]
    fragments.append(WRITERS["gemma4"][1]([WEATHER]))
    for seed in range(500):
        rng = random.Random(seed)
        text = "".join(rng.choices(fragments, k=rng.randrange(10)))
        options = {key: rng.random() < 0.3 for key in ("opened", "cut_off")}
        whole = parse(text, "gemma4", "gemma4", **options)
        for deltas in (list(text), split(text, random_cuts(rng))):
            assert parse(deltas, "gemma4", "gemma4", **options) == whole, seed


NESTED = '{"name": "now", "arguments": {}}'


@pytest.mark.parametrize("value", [NESTED, f"[1, {NESTED}]", f'["]", {{}}, {NESTED}, {NESTED}]'])
@pytest.mark.parametrize("key", ["mistral-v3", "mistral-v13", "functools", "phi"])
def test_json_inside_a_broken_call_is_no_call(key, value):
    name, write = WRITERS[key]
    text = write([WEATHER, ("get-weather", {"doc": "HERE"}), OTHER_WEATHER])
    text = text.replace('"HERE"', f'{value}, "b": oops')
    assert parse(text, name).calls == [WEATHER, OTHER_WEATHER]


@pytest.mark.parametrize("key", ["mistral-v3", "functools", "phi"])
def test_json_after_a_list_of_calls_is_no_call(key):
    name, write = WRITERS[key]
    prose = f" Later, {NESTED} may help."
    assert parse(write([WEATHER]) + prose, name) == ("", prose, [WEATHER])


@pytest.mark.parametrize("key", ["qwen", "minimax", "dsml"])
def test_a_value_may_hold_a_whole_call(key):
    name, write = WRITERS[key]
    calls = [("get-weather", {"city": f"As in:\n{write([WEATHER])}\nand so on."})]
    text = write(calls)
    assert parse(text, name) == ("", "", calls)
    assert parse(text[: text.index("so on")], name, cut_off=True).calls == []


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string"}, " 12\n", " 12\n"),
        ({"type": "string"}, "True", "True"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Name"}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, '["a"]', ["a"]),
        ({}, "1.5", 1.5),
    ],
)
@pytest.mark.parametrize("key", ["qwen", "minimax"])
def test_the_schema_gives_an_argument_its_type(key, schema, written, expected):
    name, write = WRITERS[key]
    tool = {"properties": {"a": schema}, "$defs": {"Name": {"type": "string"}}}
    parser = ToolParser(FORMATS[name], {"f": tool})
    parser.push(write([("f", {"a": written})]))
    parser.finish(cut_off=False)
    assert [json.loads(call.arguments) for call in parser.take_calls()] == [{"a": expected}]


STRING = {"type": "string"}
LISTS_A = {"properties": {"a": STRING}}


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        ({"$ref": "#/$defs/A", "$defs": {"A": LISTS_A}}, "12"),
        ({"anyOf": [{"$ref": "#"}, LISTS_A, {"properties": {"b": {}}}]}, "12"),
        ({"allOf": [LISTS_A]}, "12"),
        ({"additionalProperties": STRING}, "12"),
        ({"patternProperties": {"^a": STRING}}, "12"),
        ({"properties": {"a": {}}, "additionalProperties": STRING}, 12),
    ],
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", write_qwen([("f", {"a": 12})])),
        ("gemma4", "<|tool_call>call:f{a:12}"),
        ("glm47", "<tool_call>f<arg_key>a</arg_key><arg_value>12</arg_value>"),
    ],
    ids=["qwen", "gemma", "glm"],
)
def test_an_arguments_type_is_found_wherever_the_schema_gives_it(name, text, tool, expected):
    parser = ToolParser(FORMATS[name], {"f": tool})
    parser.push(text)
    parser.finish(cut_off=False)
    assert [json.loads(call.arguments) for call in parser.take_calls()] == [{"a": expected}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_xml", write_qwen([WEATHER]).removeprefix("<tool_call>")),
        ("qwen3_xml", write_qwen([WEATHER]).removesuffix("</tool_call>")),
        ("qwen3_xml", write_qwen([WEATHER]).replace("</function>", "")),
        ("qwen3_xml", write_qwen([WEATHER]).replace("</parameter>\n", "")),
        ("qwen3_xml", write_qwen([WEATHER]).replace("\n", "")),
        ("minimax_m2", WRITERS["minimax"][1]([WEATHER]).replace('"', "'")),
        ("minimax_m2", WRITERS["minimax"][1]([WEATHER]).replace("</parameter>", "", 1)),
        ("gemma4", '<|tool_call>:get-weather{ "city": Oslo, days: <|"|>2<|"|>, }'),
        ("mistral", f"[TOOL_CALLS]get-weather{dumps(WEATHER[1])}"),
        ("mistral", write_list([WEATHER], "[TOOL_CALLS] ")),
        ("phi4_mini_json", write_list([WEATHER], "")),
    ],
)
def test_the_liberties_that_models_take_are_understood(name, text):
    assert parse(list(text), name) == ("", "", [WEATHER])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "<function=print></function>"),
        ("phi4_mini_json", '[{"name": "Ada", "arguments": {}}]'),
        ("phi4_mini_json", f"[1] You could send {NESTED} to it."),
        ("phi4_mini_json", '[{"name": "now", "description": "Asks."}, {"name": "Bob"}]'),
        ("phi4_mini_json", '[{"name": "now"}]'),
        ("llama3_json", '{"name": "now", "description": "Asks.", "parameters": {}}'),
        ("phi4_mini_json", "import functools\nfunctools[0]"),
        ("mistral", '[TOOL_CALLS]now[ARGS]{"a": NaN}'),
        ("gemma4", "<|tool_call>call:now{a:" + "[" * 5000),
    ],
    ids=lambda value: value[:30],
)
def test_what_only_resembles_a_call_is_content(name, text):
    assert parse(text, name) == ("", text, [])


def test_prose_goes_on_streaming_after_it_mentions_the_opener():
    parser = ReplyParser(None, ToolParser(FORMATS["qwen3_coder"], SCHEMAS))
    assert parser.push("The <tool_call> tag").content == "The <tool_call> tag"


@each_format
def test_work_grows_in_line_with_the_text(name, write):
    unfinished = write([WEATHER]).partition("Oslo")[0]

    def cost(repeats):
        text = write(CALLS * repeats) + (unfinished + string.digits) * repeats
        return work(lambda: parse(split(text, range(0, len(text), 7)), name))

    assert cost(120) < 4.6 * cost(30)


@each_format
def test_a_long_run_of_blanks_after_a_marker_is_content(name, write):
    # A pattern that is quadratic in the blanks would run into the suite's time limit.
    for marker in FORMATS[name].markers:
        text = marker + " " * 1_000_000 + "x"
        assert parse(text, name) == ("", text, [])


@each_format
def test_few_failed_reads_may_see_the_whole_text(name, write):
    syntax = FORMATS[name].parse
    seen = []

    def read(text, start, schemas):
        seen.append(len(text) - start)
        raise ValueError

    counting = replace(FORMATS[name], parse=replace(syntax, read=read, repair=read))
    parser = ToolParser(counting, SCHEMAS)
    text = write([WEATHER] * 200)
    parser.push(text)
    assert parser.finish(cut_off=False) == text
    assert len(text) < sum(seen) < 10 * len(text)
