"""Writes tool calls as each model's chat template does, and streams texts through the parsers."""

import json
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from pydantic_core import from_json

from kvrelay.text import harmony, reasoning
from kvrelay.text.harmony import ExpectedMessages, HarmonyParser
from kvrelay.text.parts import Arguments, CallEnd, CallStart, Reasoning, Text, WholeCalls
from kvrelay.text.reasoning import ReasoningParser
from kvrelay.text.reply_parser import ReplyParser
from kvrelay.text.stops import StopMatcher
from kvrelay.text.tools import addressed, forced, registry
from kvrelay.text.tools.parser import ToolParser

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "stops": {"type": "array"},
}
SCHEMAS = {"get-weather": {"properties": PROPERTIES}, "now": None}
FORMATS = registry.FORMATS | {
    "required": forced.LIST_FORMAT,
    "named": addressed.format_for("get-weather"),
}
DSML = "\uff5cDSML\uff5c"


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


def write_harmony(calls):
    return "<|call|><|start|>assistant".join(
        f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dumps(arguments)}"
        for name, arguments in calls
    )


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
    "hermes": ("hermes", write_hermes),
    "kimi": ("kimi_k2", write_kimi),
    "glm45": ("glm45", partial(write_glm, gap="\n")),
    "glm47": ("glm47", partial(write_glm, gap="")),
    "deepseek-v3": ("deepseek_v3", write_deepseek_v3),
    "deepseek-v31": ("deepseek_v31", write_deepseek_v31),
    "llama3": ("llama3_json", write_llama3),
    "llama3-tag": ("llama3_json", lambda calls: "<|python_tag|>" + write_llama3(calls)),
    "llama4-json": ("llama4_pythonic", write_llama3),
    "pythonic": ("llama4_pythonic", write_pythonic),
    "pythonic-tag": (
        "llama4_json",
        lambda calls: f"<|python_start|>{write_pythonic(calls)}<|python_end|>",
    ),
    "phi-bare": ("phi4_mini_json", partial(write_list, opener="")),
    "harmony": ("openai", write_harmony),
    "required": ("required", partial(write_list, opener="")),
    "named": ("named", lambda calls: dumps(calls[0][1])),
}


def new_parser(
    tool_format=None,
    reasoning_format=None,
    *,
    schemas=SCHEMAS,
    opened=False,
    stops=(),
    only_at_start=False,
):
    """Puts a parser together from the formats' names, as a router does."""
    stop_matcher = StopMatcher(stops)
    if tool_format == "openai":
        expected = ExpectedMessages(open_channel=harmony.ANALYSIS if opened else "")
        return ReplyParser(HarmonyParser(expected, schemas), None, stop_matcher)
    splitter = None
    if reasoning_format:
        splitter = ReasoningParser(reasoning.FORMATS[reasoning_format], opened=opened)
    if tool_format is None:
        return ReplyParser(splitter, None, stop_matcher)
    format = FORMATS[tool_format]
    new_tool_parser = partial(ToolParser, format, schemas, only_at_start=only_at_start)
    return ReplyParser(
        splitter, new_tool_parser, stop_matcher, calls_in_reasoning=not format.is_forced
    )


def merged(parts):
    """Joins neighbouring parts of one kind, which a cut may have separated."""
    runs = []
    for part in parts:
        if runs and type(part) is type(runs[-1][0]) and hasattr(part, "text"):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [
        type(run[0])("".join(part.text for part in run)) if len(run) > 1 else run[0] for run in runs
    ]


def stream(parser, deltas, *, cut_off=False):
    """Returns the merged parts of one text, or of a list of its deltas."""
    deltas = [deltas] if isinstance(deltas, str) else deltas
    parts = [part for delta in deltas for part in parser.push(delta)]
    return merged(parts + parser.finish(cut_off=cut_off))


def parts_of(deltas, *formats, cut_off=False, **options):
    return stream(new_parser(*formats, **options), deltas, cut_off=cut_off)


class Message(NamedTuple):
    """A reply as a client sees it that takes only whole calls."""

    reasoning: str
    content: str
    calls: list

    @classmethod
    def of(cls, parts):
        parts = merged(WholeCalls().filter(parts))
        return cls(
            reasoning="".join(part.text for part in parts if isinstance(part, Reasoning)),
            content="".join(part.text for part in parts if isinstance(part, Text)),
            calls=[
                (start.name, json.loads(arguments.text))
                for start, arguments in pairwise(parts)
                if isinstance(start, CallStart)
            ],
        )


def parse(deltas, *formats, **options):
    return Message.of(parts_of(deltas, *formats, **options))


def split(text, cuts):
    ends = sorted(cut % (len(text) + 1) for cut in cuts)
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]


def in_pieces(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def is_whole_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def check_contract(parts):
    """Asserts what inference.proto promises about the merged parts of any reply."""
    remaining = iter(parts)
    for part in remaining:
        if isinstance(part, Reasoning | Text):
            assert part.text
            continue
        arguments = next(remaining)
        end = next(remaining)
        assert (type(part), type(arguments), type(end)) == (CallStart, Arguments, CallEnd)
        assert part.name.isprintable()
        assert arguments.text.encode().startswith(b"{")
        assert is_whole_json(arguments.text) != end.is_broken
        if end.is_broken:
            assert not is_whole_json(arguments.text + end.malformed_text)
            assert begins_json(arguments.text)


def begins_json(text):
    """Asks pydantic's parser, which is stricter than Python's."""
    try:
        from_json(text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return False
    return True


def long_texts(key):
    """Returns functions that each write a kind of long text, given about how long it should be."""
    name, write = WRITERS[key]
    before, _, after = write([("get-weather", {"city": "HERE"})]).partition("HERE")
    markers = "".join(FORMATS[name].markers)
    deep = []
    for _ in range(60):
        deep = [{"a": deep}]

    def repeated(unit, before="", after=""):
        return lambda chars: before + unit * (chars // len(unit)) + after

    def call_with(arguments):
        def write_text(chars):
            unit_chars = len(write([("get-weather", arguments(20))])) // 20
            return write([("get-weather", arguments(chars // max(unit_chars, 1)))])

        return write_text

    return {
        "one long string": repeated("A line of some words. ", before, after),
        "many arguments": call_with(lambda count: {f"a{index:05}": 1 for index in range(count)}),
        "many small values": call_with(lambda count: {"stops": [1, "a", None] * count}),
        "deep nesting": call_with(lambda count: {"stops": [deep] * count}),
        "many calls": repeated(write([("now", {})]) + "\n"),
        "endless nesting": repeated(
            "[", write([("now", {"a": ["HERE"]})]).partition("HERE")[0][:-1]
        ),
        "unfinished calls": repeated(before + "x: "),
        "unclosed values": repeated(f"So: {before}x\n"),
        "many markers": repeated(markers or "{"),
        "markers in a string": repeated(markers or "{", before, after),
        "many quotes": repeated("\"', \\", before, after),
        "many blanks": repeated(" \n", before[: before.index("city")], "x"),
    }
