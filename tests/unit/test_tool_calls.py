"""Tool calls in every format: they stream, a broken one spoils no other, and prose stays prose."""

import ast
import json
import random
import re
import sys

import pytest

from kvrelay.text.parts import Arguments, CallEnd, CallStart, Text
from support.replies import (
    DEEPSEEK_SEPARATOR,
    FORMATS,
    WRITERS,
    Message,
    check_contract,
    dumps,
    in_pieces,
    long_texts,
    merged,
    new_parser,
    parse,
    parts_of,
    split,
    write_kimi,
    write_list,
    write_qwen,
)

WEATHER = ("get-weather", {"city": "Oslo", "days": 2})
MIDDLE = ("get-weather", {"city": "Bern", "days": 5})
OTHER_WEATHER = ("get-weather", {"city": "Rome"})
NOW = ("now", {})
CALLS = [("get-weather", {"city": "12", "days": 3, "from": [1.5, {"a": None}]}), NOW]
NESTED = '{"name": "now", "arguments": {}}'
AWKWARD = [*" \n\"'\\{}[]()<>,;:=`é世🙂", "null", "True", "12", "<think>", "</think>", "```"]
MARKERLESS = ["llama3", "llama4-json", "pythonic", "phi-bare"]


def formats(keys):
    return pytest.mark.parametrize(("name", "write"), [WRITERS[key] for key in keys], ids=keys)


def formats_but(*left_out):
    return formats([key for key in WRITERS if key not in left_out])


each_format = formats_but()
each_format_of_several_calls = formats_but("named")
each_format_among_prose = formats_but("named", "required", "harmony")


def random_cuts(rng):
    return [rng.randrange(10_000) for _ in range(rng.randrange(12))]


def streamed_alike(text, *names, **options):
    """Returns the text's message, having checked that it is the same character by character."""
    parts = parts_of(text, *names, **options)
    check_contract(parts)
    assert parts_of(list(text), *names, **options) == parts
    return Message.of(parts)


@each_format_of_several_calls
def test_calls_are_parsed_whatever_their_strings_hold(name, write):
    # Gemma's formats have no escape for their quote token.
    markers = [each for each in FORMATS[name].markers if each not in ('<|"|>', "<escape>")]
    for seed in range(40):
        rng = random.Random(seed)
        city = "".join(rng.choices(AWKWARD + markers, k=rng.randrange(6)))
        if "</arg_value>" in city:
            continue  # GLM's has no escape for this.
        extra = rng.choice([None, True, -1.5e-7, 10**30, [], {}, [city, {"a": [False]}]])
        calls = [("get-weather", {"city": city, "extra": extra, "stops": [extra]}), *CALLS]
        text = write(calls)
        for deltas in (text, list(text), split(text, random_cuts(rng))):
            assert parse(deltas, name) == ("", "", calls), seed


def mutated(rng, name, write):
    """Returns valid calls among other text, with some random edits, and perhaps cut short."""
    insertions = [*AWKWARD, *FORMATS[name].markers, "", "", "So. ", write([NOW])]
    text = rng.choice(["", "", "Well.\n", "I use ", "<think>Hm.</think>\n\n", "<think>Hm."])
    text += write(rng.sample([WEATHER, *CALLS], rng.randint(1, 3))) + rng.choice(["", "\nDone."])
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        start = rng.randrange(len(text) + 1)
        text = text[:start] + rng.choice(insertions) + text[start + rng.choice([0, 1, 4, 12]) :]
    return text[: rng.choice([None, None, rng.randrange(len(text) + 1)])]


@each_format
def test_any_split_of_any_text_gives_the_same_parts(name, write):
    for seed in range(120):
        rng = random.Random(f"{name} {seed}")
        text = mutated(rng, name, write)
        reasoning_format = rng.choice([None, None, "qwen3", "kimi_k2", "minimax_m2_append_think"])
        options = {key: rng.random() < 0.2 for key in ("opened", "cut_off", "only_at_start")}
        options["stops"] = rng.choice([(), (), ("Done", "slo"), FORMATS[name].markers[1:2]])
        whole = parts_of(text, name, reasoning_format, **options)
        check_contract(whole)
        for deltas in (list(text), split(text, random_cuts(rng))):
            assert parts_of(deltas, name, reasoning_format, **options) == whole, seed

        has_only_prose = not any(isinstance(part, CallStart) for part in whole)
        if has_only_prose and not (reasoning_format or options["stops"] or name == "openai"):
            assert Message.of(whole).content == text, seed


@each_format
def test_what_has_been_sent_depends_only_on_the_text_so_far(name, write):
    for seed in range(30):
        text = mutated(random.Random(f"{name} so far {seed}"), name, write)
        parser = new_parser(name, "qwen3")
        sent = [part for character in text for part in parser.push(character)]
        assert merged(sent) == merged(new_parser(name, "qwen3").push(text)), seed


@each_format
@pytest.mark.parametrize(
    "arguments",
    [{"city": 'A "long"\n<name> \\ ' * 20 + "HERE"}, {"stops": [{"a": 1}] * 20 + ["far HERE"]}],
    ids=["string", "array"],
)
def test_the_name_and_the_arguments_stream_as_they_are_written(name, write, arguments):
    parser = new_parser(name)
    so_far = write([("get-weather", arguments)]).partition("HERE")[0]
    start, sent = merged(part for delta in in_pieces(so_far, 3) for part in parser.push(delta))
    assert start.name == "get-weather"
    assert sent.text == dumps(arguments).partition("HERE")[0]


@formats_but(*MARKERLESS, "named")
def test_after_a_marker_the_name_is_sent_before_the_first_argument(name, write):
    parts = new_parser(name).push(write([WEATHER]).partition("city")[0])
    assert parts[0].name == "get-weather"


@each_format_of_several_calls
def test_a_call_ends_before_the_next_has_ended(name, write):
    parts = merged(new_parser(name).push(write([WEATHER, OTHER_WEATHER]).partition("ome")[0]))
    assert [type(part) for part in parts] == [CallStart, Arguments, CallEnd, CallStart, Arguments]


@each_format
def test_a_call_that_is_cut_off_is_broken_and_its_value_stays_open(name, write):
    text = write([OTHER_WEATHER]).partition("Rome")[0] + "Ro"
    for cut_off in (True, False):
        _, arguments, end = parts_of(text, name, cut_off=cut_off)
        assert arguments.text == '{"city": "Ro'
        assert end.is_broken


@formats_but("named", "harmony")
def test_a_reply_that_is_cut_off_anywhere_keeps_its_whole_calls_and_no_other(name, write):
    calls = [WEATHER, OTHER_WEATHER]
    text = write(calls)
    for end in range(len(text)):
        parts = parts_of(text[:end], name, cut_off=True)
        check_contract(parts)
        message = Message.of(parts)
        assert message.calls == calls[: len(message.calls)]
        assert message.calls or message.content == text[:end]
        assert message.calls or end < text.index("Rome")


@formats_but("named", "harmony")
def test_a_call_that_lacks_any_piece_costs_its_neighbours_nothing(name, write):
    text = write([WEATHER, MIDDLE, OTHER_WEATHER])
    middle = text.index("get-weather", text.index("Oslo"))
    middle_end = text.index("5", text.index("Bern")) + 1
    for start in range(middle, middle_end + 1):
        for length in (1, 5, 12):
            damaged = text[:start] + text[min(start + length, middle_end + 1) :]
            calls = parse(damaged, name).calls
            assert (calls[0], calls[-1]) == (WEATHER, OTHER_WEATHER), damaged


@each_format_of_several_calls
@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    "damage", ['Be"rn', "Be'rn", 'B [5" e', 'Be"}rn', "Be\\", 'Be<|"|>rn', "Be<escape>rn"]
)
def test_a_stray_quote_costs_only_its_own_call(name, write, position, damage):
    neighbours = [WEATHER, NOW]
    text = write([*neighbours[:position], MIDDLE, *neighbours[position:]])
    calls = streamed_alike(text.replace("Bern", damage), name).calls
    if len(calls) == 3:  # The format takes this as text, none of which may be lost.
        assert calls.pop(position) == ("get-weather", {"city": damage, "days": 5})
    assert calls == neighbours


@each_format_among_prose
def test_a_missing_marker_costs_the_other_calls_nothing(name, write):
    text = write([WEATHER, MIDDLE, OTHER_WEATHER])
    for marker in FORMATS[name].markers:
        start = text.find(marker, text.index("Bern"), text.index("Rome"))
        if start >= 0:
            calls = streamed_alike(text[:start] + text[start + len(marker) :], name).calls
            assert calls[0] == WEATHER
            assert MIDDLE in calls or OTHER_WEATHER in calls, marker


@each_format_among_prose
def test_the_model_may_end_its_turn_in_place_of_the_closers(name, write):
    text = write([WEATHER])
    for closer in (FORMATS[name].closer, FORMATS[name].call_closer, "]"):
        text = text.removesuffix(closer).rstrip()
        assert streamed_alike(text, name) == ("", "", [WEATHER])


@each_format_among_prose
@pytest.mark.parametrize("before", ["", "Let me see. ", "Let me see:\n\n", "I will look at it: "])
@pytest.mark.parametrize("after", ["", "\n\nAnything else?"])
def test_text_may_come_before_and_after_the_calls(name, write, before, after):
    message = streamed_alike(before + write(CALLS) + after, name)
    assert message == ("", before.rstrip() + after, CALLS)


@each_format_among_prose
def test_text_between_calls_keeps_its_place(name, write):
    parts = parts_of(f"{write([NOW])}\nAnd then:\n{write([NOW])}", name)
    assert [type(part) for part in parts[2:5]] == [CallEnd, Text, CallStart]
    assert parts[3].text == "\nAnd then:"


@formats(["kimi", "deepseek-v3", "deepseek-v31", "qwen", "minimax", "dsml", "hermes", "phi"])
def test_words_inside_a_section_are_text(name, write):
    format = FORMATS[name]
    text = write([WEATHER, OTHER_WEATHER])
    opener = next(each for each in format.openers if each in text)
    before_closer = text.removesuffix(format.closer) + " well " + format.closer
    texts = [text.replace(opener, opener + " well ", 1), before_closer]
    if format.call_closer:
        texts.append(text.replace(format.call_closer, format.call_closer + " well ", 1))
    for with_words in texts:
        message = streamed_alike(with_words, name)
        assert (message.content.strip(), message.calls) == ("well", [WEATHER, OTHER_WEATHER])


@each_format_among_prose
def test_prose_that_mentions_a_marker_stays_prose(name, write):
    markers = FORMATS[name].markers
    for prose in ("Write " + ' or "'.join(markers) + " to call.", " and ".join(markers) + "."):
        assert parts_of(list(prose), name) == [Text(prose)]
        message = streamed_alike(f"{prose}\n{write(CALLS)}\nDone.", name)
        assert message == ("", f"{prose}\nDone.", CALLS)


@formats(MARKERLESS)
@pytest.mark.parametrize(
    "frame",
    [
        "Like this:\n```\nCALL\n```\n",
        "~~~json\nCALL\n~~~",
        "Write `CALL` for that.",
        "You could send CALL to it.",
        "calls = CALL",
        "For example:\n\n    CALL\n\nSee?",
    ],
)
def test_a_quoted_call_without_a_marker_stays_prose(name, write, frame):
    prose = frame.replace("CALL", write([WEATHER]))
    assert parts_of(list(prose), name) == [Text(prose)]
    assert streamed_alike(f"{prose}\n{write([NOW])}", name) == ("", prose.rstrip(), [NOW])


@formats(MARKERLESS)
def test_without_a_marker_only_an_offered_tool_is_called(name, write):
    unknown = ("print", {"a": 1})
    assert parts_of(write([unknown]), name) == [Text(write([unknown]))]
    assert streamed_alike(write([unknown, WEATHER]), name).calls == [WEATHER]


@formats_but(*MARKERLESS, "named")
def test_after_a_marker_any_tool_is_called(name, write):
    assert streamed_alike(write([("print", {"a": 1})]), name) == ("", "", [("print", {"a": 1})])


@each_format_among_prose
def test_a_call_in_reasoning_counts_only_if_the_reasoning_never_ends(name, write):
    text = write(CALLS)
    assert streamed_alike(f"<think>So.{text}", name, "qwen3") == ("So.", "", CALLS)
    assert parse(f"<think>So.{text}</think>No.", name, "qwen3") == (f"So.{text}", "No.", [])
    assert parse(f"<think>So.{text}", name, "qwen3", cut_off=True) == (f"So.{text}", "", [])


@each_format_among_prose
def test_reasoning_that_never_ends_keeps_all_that_is_no_call(name, write):
    broken = write([WEATHER]).partition("Oslo")[0] + " Not that."
    assert parse(f"<think>So.{broken}", name, "qwen3") == (f"So.{broken}", "", [])
    assert parse(f"<think>So.{write(CALLS)} Yes.", name, "qwen3") == ("So. Yes.", "", CALLS)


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
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"type": ["string", "array"]}, "[1] is a list", "[1] is a list"),
        ({"type": ["string", "array"]}, "[1]", [1]),
        ({}, "1.5", 1.5),
        ({}, "1.5 m", "1.5 m"),
    ],
)
@pytest.mark.parametrize("key", ["qwen", "minimax", "glm47"])
def test_the_schema_gives_an_argument_its_type(key, schema, written, expected):
    name, write = WRITERS[key]
    tool = {"properties": {"a": schema}, "$defs": {"Name": {"type": "string"}}}
    message = streamed_alike(write([("f", {"a": written})]), name, schemas={"f": tool})
    assert message.calls == [("f", {"a": expected})]


STRING = {"type": "string"}
LISTS_A = {"properties": {"a": STRING}}


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        ({"$ref": "#/$defs/A", "$defs": {"A": LISTS_A}}, "12"),
        ({"$ref": "#/$defs/A~1b%5Bint%5D", "$defs": {"A/b[int]": LISTS_A}}, "12"),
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
    assert parse(text, name, schemas={"f": tool}).calls == [("f", {"a": expected})]


@formats(["qwen", "minimax", "glm47"])
@pytest.mark.parametrize("schema", [{}, {"type": ["string", "null"]}])
def test_a_value_is_held_back_only_while_its_type_is_unknown(name, write, schema):
    parser = new_parser(name, schemas={"f": {"properties": {"a": schema}}})
    held = parser.push(write([("f", {"a": "HERE"})]).partition("HERE")[0] + "nul")
    assert merged(held)[1].text == '{"a": '
    assert merged(parser.push("lify it")) == [Arguments('"nullify it')]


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
        ("mistral", write_list([WEATHER], "")),
        ("phi4_mini_json", write_list([WEATHER], "")),
        ("hermes", WRITERS["hermes"][1]([WEATHER]).replace("\n{", "\n{{").replace("}\n", "}}\n")),
        ("hermes", '<tool_call>{"arguments": {"city": "Oslo", "days": 2,}, "name": "get-weather"}'),
        ("hermes", "<tool_call>" + dumps({"name": "get-weather", "arguments": dumps(WEATHER[1])})),
        ("hermes", WRITERS["hermes"][1]([WEATHER]).replace("}}", "}")),
        ("hermes", WRITERS["hermes"][1]([WEATHER]).replace("}}", "}}}")),
        ("hermes", WRITERS["hermes"][1]([WEATHER]).removeprefix("<tool_call>")),
        ("hermes", write_list([WEATHER], "<tool_call>\n```json\n", "\n```\n</tool_call>")),
        ("gemma4", WRITERS["gemma4"][1]([WEATHER]).removeprefix("<|tool_call>")),
        ("glm47", WRITERS["glm47"][1]([WEATHER]).replace("<arg_value>", "")),
        ("glm45", WRITERS["glm45"][1]([WEATHER]).replace("<arg_value>", "")),
        ("glm45", WRITERS["glm45"][1]([WEATHER]).replace("<arg_key>", "")),
        ("glm47", WRITERS["glm47"][1]([WEATHER]).replace("</arg_key>", "")),
        ("glm47", WRITERS["glm47"][1]([WEATHER]).replace("</arg_value>", "")),
        ("deepseek_v3", WRITERS["deepseek-v3"][1]([WEATHER]).replace(DEEPSEEK_SEPARATOR, "")),
        ("deepseek_v31", WRITERS["deepseek-v31"][1]([WEATHER]).replace(DEEPSEEK_SEPARATOR, "")),
        ("kimi_k2", write_kimi([WEATHER]).replace("<|tool_call_argument_begin|>", "")),
        ("kimi_k2", write_kimi([WEATHER]).removeprefix("<|tool_calls_section_begin|>")),
        ("llama4_json", f"<|python_start|>{WRITERS['llama3'][1]([WEATHER])}<|python_end|>"),
        ("pythonic", "[\n    get-weather(city='Oslo', days=2,),\n]"),
        ("pythonic", "<|python_tag|>" + WRITERS["pythonic"][1]([WEATHER])),
        ("llama4_pythonic", '{"type": "function", ' + WRITERS["llama3"][1]([WEATHER])[1:]),
    ],
)
def test_the_liberties_that_models_take_are_understood(name, text):
    assert streamed_alike(text, name) == ("", "", [WEATHER])


@formats(["hermes", "kimi", "deepseek-v3", "mistral-v13", "llama3", "harmony", "pythonic"])
def test_a_raw_line_end_in_a_string_is_escaped(name, write):
    message = streamed_alike(write([OTHER_WEATHER]).replace("Rome", "Ro\n\tme"), name)
    assert message.calls == [("get-weather", {"city": "Ro\n\tme"})]


@pytest.mark.parametrize(
    "literal",
    [
        r"'\x41\u00e9\U0001f642\101\0\N{EM DASH}\a\'\\'",
        r"r'\d\'+'",
        '"""a"b""c"""',
        "'a\\\nb'",
        "''",
        "(1, -2.50, .5, 1_000, 0xff, +1e3,)",
        "[(), (1,), {'a': {\"b\": None}}, True]",
        "{1: 2}",
        r"""u'\x41' "b" r'\d'""",
        "(\n  'one '\n  'line'\n)",
        "[('a',), ('a', 'b'), ('a')]",
    ],
)
def test_a_python_literal_means_what_it_means_to_python(literal):
    expected = json.loads(json.dumps(ast.literal_eval(literal)))
    assert streamed_alike(f"[now(a={literal})]", "pythonic").calls == [("now", {"a": expected})]


@pytest.mark.parametrize(
    ("call_id", "arguments", "expected"),
    [
        ("functions.now:7", {}, CallStart("now", "functions.now:7")),
        ("functions.now.0", {}, CallStart("now")),
        ("functions.now", {}, CallStart("now")),
        ("functionsget-weather5", {}, CallStart("get-weather")),
        ("functions_now_1", {}, CallStart("now")),
        ("call00003", {"city": "Oslo"}, CallStart("get-weather")),
        ("call_a1b2", {"days": 1}, CallStart("get-weather")),
        ("call00003", {}, None),  # Both tools fit.
        ("call00003", {"colour": "red"}, None),
        ("functions.unknown", {"city": "Oslo"}, None),
    ],
)
def test_kimis_id_names_the_tool_however_it_is_spelled(call_id, arguments, expected):
    text = write_kimi([("X", arguments), WEATHER]).replace("functions.X:0", call_id)
    starts = [part for part in parts_of(text, "kimi_k2") if isinstance(part, CallStart)]
    neighbour = CallStart("get-weather", "functions.get-weather:1")
    assert starts == ([expected, neighbour] if expected else [neighbour])


@pytest.mark.parametrize(
    ("name", "text", "arguments", "malformed_text"),
    [
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": }}</tool_call>', '{"a": ', "}}"),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>', "{", "[1]}"),
        ("hermes", '<tool_call>{"name": "get-weather", "city": "Oslo"}', "{", '"Oslo"}'),
        ("mistral", '[TOOL_CALLS]now[ARGS]{"a": NaN}', '{"a": ', ""),
        ("mistral", '[TOOL_CALLS]now[ARGS]{"a": [1]}, "b": 2}', '{"a": [1]', ""),
        ("named", r'{"a": "\ud83d\ude42\ud83d"}', r'{"a": "\ud83d\ude42', ""),
        ("pythonic", r"[now(a='\U0000d83d')]", '{"a": "', r"\U0000d83d')]"),
        ("named", '{"a": ' + "1" * 5000 + "}", '{"a": ', ""),
        ("named", '{"a": "5" nail"}', '{"a": "5"', ' nail"}'),
        ("named", '{"a": "5", or 6"}', '{"a": "5"', ', or 6"}'),
        ("hermes", '<tool_call>{"name": "now", "arg', "{", ""),
        ("named", '{"a": "\\d"}', '{"a": "', '\\d"}'),
        ("glm45", "<tool_call>now<arg_key>a</arg_key></tool_call>", '{"a": "', ""),
        ("pythonic", "[now(a=1, b=open('x'))]", '{"a": 1, "b": ', "open('x'))]"),
        ("pythonic", "[now(a=(1))]", '{"a": [1', "))]"),
        ("gemma4", "<|tool_call>call:now{a:" + "[" * 999, '{"a": ' + "[" * 128, "[" * 871),
    ],
    ids=lambda value: value[-20:],
)
def test_a_call_that_breaks_after_its_start_ends_as_broken(name, text, arguments, malformed_text):
    """The malformed text is left out if Python would parse the arguments with it."""
    _, sent, end = parts_of(list(text), name)
    assert (sent.text, end) == (arguments, CallEnd(True, malformed_text, source=text))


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
        ("llama3_json", '{"name": "Ada", "age": 36}'),
        ("llama3_json", '{"name": "now", "parameters": {}, "description": "Asks."}'),
        ("llama3_json", '{"name": "now", "parameters": {"type": "object", "properties": {}}}'),
        ("llama3_json", json.dumps({"examples": [json.loads(NESTED)] * 2}, indent=2)),
        ("phi4_mini_json", json.dumps({"examples": [json.loads(NESTED)] * 2}, indent=2)),
        ("mistral", '[now{"a": 1}] and [now]'),
        ("hermes", NESTED),
        ("hermes", f"Write <tool_call> and then {NESTED} to call it."),
        ("hermes", '<tool_call>{"name": 5}</tool_call><tool_call></tool_call>'),
        ("hermes", '<tool_call>{"name": "\\ud800"}</tool_call>'),
        ("hermes", '<tool_call>{"name": <function-name>, "arguments": <args>}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 5000 + "</tool_call>"),
        ("qwen3_coder", "Write <function=now> first."),
        ("qwen3_coder", "Write <tool_call><function=name> first."),
        ("qwen3_coder", "Write `<tool_call><function=now>` first."),
        ("hermes", f"Write `<tool_call>{NESTED}</tool_call>` first."),
        ("glm45", "<tool_call>I would call it, but no</tool_call>"),
        ("gemma4", "The first call:now{} is free."),
        ("pythonic", "[1, 2] is a list."),
        ("pythonic", "[now(5)]"),
        ("pythonic", "[now(a=open('x'))]"),
        ("pythonic", "[now() for _ in range(3)]"),
        ("pythonic", "[get-weather(city=x) for x in cities]"),
        ("pythonic", "See [now](https://example.com) and times[now()]"),
    ],
    ids=lambda value: value[:30],
)
def test_what_only_resembles_a_call_is_text(name, text):
    assert parts_of(text, name) == parts_of(list(text), name) == [Text(text)]


@pytest.mark.parametrize(
    ("key", "given", "instead"),
    [
        ("hermes", '"arguments"', '"input"'),
        ("hermes", ' "arguments"', '}"arguments"'),
        ("phi-bare", '"arguments"', '"input"'),
        ("qwen", "<parameter=city>", "<function="),
        ("glm47", "<arg_key>days</arg_key>", "<key>days</key>"),
        ("deepseek-v3", '"Bern"', "<\uff5ctool\u2581call\u2581end\uff5c>"),
        ("deepseek-v31", "{", "<\uff5ctool\u2581call\u2581begin\uff5c>"),
    ],
)
def test_a_call_whose_arguments_have_gone_astray_is_not_whole(key, given, instead):
    name, write = WRITERS[key]
    text = write([MIDDLE, OTHER_WEATHER]).replace(given, instead, 1)
    assert streamed_alike(text, name).calls == [OTHER_WEATHER]


def test_an_item_that_is_no_call_costs_the_rest_of_its_list_nothing():
    message = streamed_alike("[now(), *more, get-weather(city='Rome')]", "pythonic")
    assert message == ("", ", *more", [NOW, OTHER_WEATHER])


@formats_but("named", "harmony", "required")
def test_damage_to_the_beginning_costs_the_later_calls_nothing(name, write):
    """This includes the opener, the bracket of a list and the first call's name."""
    text = write([WEATHER, MIDDLE, OTHER_WEATHER])
    for start in range(text.index("Oslo")):
        for inserted, length in [("", 1), ("", 4), ("x", 0), (" ", 0)]:
            damaged = text[:start] + inserted + text[start + length :]
            # Without its bracket, or after a word, a list of Python's calls is only code.
            is_code = "(" in text and not re.search(r"(^|[> ])\[", damaged)
            if not is_code:
                assert parse(damaged, name).calls[-2:] == [MIDDLE, OTHER_WEATHER], damaged


@formats(["mistral-v3", "functools", "phi", "phi-bare", "llama3"])
def test_a_call_that_lacks_its_closing_braces_costs_the_next_nothing(name, write):
    text = re.sub(r"2}[^{]*}", "2", write([WEATHER, NOW, OTHER_WEATHER]), count=1)
    assert streamed_alike(text, name).calls == [NOW, OTHER_WEATHER]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pythonic", "[now()\n get-weather(city='Rome')]"),
        ("mistral", '[TOOL_CALLS]now[ARGS]{}get-weather[ARGS]{"city": "Rome"}'),
        ("mistral", '[TOOL_CALLS]now[ARGS][TOOL_CALLS]get-weather[ARGS]{"city": "Rome"}'),
    ],
)
def test_calls_need_nothing_between_them(name, text):
    assert streamed_alike(text, name) == ("", "", [NOW, OTHER_WEATHER])


@pytest.mark.parametrize("arguments", ["null", "None", "[]", '""'])
@formats(["hermes", "mistral-v3", "phi", "llama3-tag"])
def test_no_arguments_may_be_spelled_as_any_empty_value(name, write, arguments):
    assert streamed_alike(write([NOW]).replace("{}", arguments), name) == ("", "", [NOW])


@formats(["qwen", "minimax", "dsml", "glm47", "kimi", "deepseek-v31", "mistral-v13"])
def test_a_call_that_is_given_up_before_its_required_arguments_is_not_whole(name, write):
    text = write([OTHER_WEATHER])
    head = re.split("<[^<{]*city|{", text)[0]
    assert parse(head, name).calls == [("get-weather", {})]
    assert parse(head, name, schemas={"get-weather": {"required": ["city"]}}).calls == []


@each_format_among_prose
@pytest.mark.parametrize(
    "frame", ["As in:\n```\nCALL\n```\nSee?", "````md\n```\nCALL\n```\n````\nSo."]
)
def test_an_example_in_a_fence_stays_prose(name, write, frame):
    prose = frame.replace("CALL", write([WEATHER, NOW]))
    assert parts_of(list(prose), name) == [Text(prose)]
    assert streamed_alike(f"{prose}\n{write([NOW])}", name) == ("", prose, [NOW])


@formats_but(*MARKERLESS, "named", "required", "harmony")
def test_marked_calls_in_a_fence_count_if_the_reply_ends_with_them(name, write):
    calls = [WEATHER] * 40
    assert parse(f"```xml\n{write(calls)}\n```\n", name).calls == calls
    assert streamed_alike(f"```\n{write([NOW])}\n```\n" * 2, name).calls == [NOW, NOW]


def test_text_streams_as_it_comes():
    parser = new_parser("hermes")
    sent = [Message.of(parser.push(delta)).content for delta in ["a", " b <", "c", "<tool"]]
    assert sent == ["a", " b", " <c", ""]


@formats(MARKERLESS)
@pytest.mark.parametrize("text", ['{"answer": "It is far', "[1, 2, 3] are", "[A link] to it"])
def test_an_answer_that_begins_like_a_call_goes_on_streaming(name, write, text):
    assert merged(new_parser(name).push(text)) == [Text(text)]


@each_format_among_prose
def test_prose_goes_on_streaming_after_it_mentions_the_opener(name, write):
    text = f"The {FORMATS[name].opener} tag" + " goes on" * 20
    assert merged(new_parser(name).push(text)) == [Text(text)]


@formats_but(*MARKERLESS, "named", "required", "harmony")
def test_a_marked_call_counts_after_a_fence_that_was_never_closed(name, write):
    assert streamed_alike(f"```\nls\n{write([WEATHER])}", name) == ("", "```\nls", [WEATHER])


def steps_to_parse(name, text):
    """Counts the calls and resumptions of functions. A clock would vary."""
    steps = 0

    def count(frame, event, argument):
        nonlocal steps
        steps += 1

    deltas = in_pieces(text, 4)
    parser = new_parser(name)
    sys.settrace(count)
    try:
        for delta in deltas:
            parser.push(delta)
        parser.finish(cut_off=False)
    finally:
        sys.settrace(None)
    return steps


@pytest.mark.parametrize("key", ["hermes", "qwen", "glm47", "gemma4", "pythonic", "mistral-v3"])
def test_work_grows_in_line_with_the_text(key):
    name, _ = WRITERS[key]
    for case, write_text in long_texts(key).items():
        short, long = (
            steps_to_parse(name, text) / len(text) for text in map(write_text, (2000, 8000))
        )
        assert long < 1.5 * short, case
