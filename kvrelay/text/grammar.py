"""Writes what a reply must look like as a grammar for llguidance, in its dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from kvrelay.text import harmony
from kvrelay.text.reasoning import HARMONY, ReasoningFormat
from kvrelay.text.schemas import enforceable
from kvrelay.text.tools.format import ToolFormat

# The length is bounded, because a model that is pushed off its path tends to write blanks for ever.
WHITESPACE = r"[\x20\x0A\x09]{1,40}"
_ANY_TEXT = "/(?s:.*)/"
# llguidance tokenizes the bytes that it forces, which would turn "<|end|>" in a schema into the
# control token.
_OPTIONS = '%llguidance {"no_forcing": true}'
_PATTERN_KEYWORD = re.compile(r'"pattern": ("(?:[^"\\]|\\.)*")')  # as `json_rule` writes it
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_GBNF_TOKEN = re.compile(
    r"""
    "(?:[^"\\]|\\.)*+"                                # a string
    | \[(?:[^\]\\]|\\.)*+\]                           # a character class
    | (?P<sign>::=)? (?:\s|\#.*)++ (?P<bar>\|)?       # blanks and comments
    """,
    re.VERBOSE,
)


def literal(text: str) -> str:
    """Returns the text as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: Mapping[str, Any], whitespace: str | None = WHITESPACE) -> str:
    """Returns the right side of a rule that matches the schema.

    `whitespace` is a regex for the blanks between JSON's tokens. Without one, they are fixed.
    """
    options: dict[str, str | bool]
    if whitespace:
        options = {"whitespace_pattern": whitespace}
    else:
        options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    # Keywords that cannot be enforced become warnings. The probe decides whether they matter.
    options["lenient"] = True
    return "%json " + json.dumps({**enforceable(schema), "x-guidance": options})


def from_json(schema: Mapping[str, Any], whitespace: str | None = WHITESPACE) -> str:
    return f"start: {json_rule(schema, whitespace)}"


def any_of(bodies: Sequence[str]) -> str:
    """Joins several grammars from `from_json` into one, in which each follows its own number."""
    rules = [f'"{index}:"' + body.removeprefix("start:") for index, body in enumerate(bodies)]
    return "start: " + "\n    | ".join(rules)


def from_regex(pattern: str) -> str:
    return f"start: /{regex_to_lark(pattern, 'd')}/"


def from_choices(choices: Sequence[str]) -> str:
    return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices))


def from_ebnf(text: str) -> str:
    """Returns a client's GBNF or Lark as Lark. Bad GBNF raises any kind of exception."""
    text = text.removeprefix("\N{BYTE ORDER MARK}")
    if not _GBNF_RULE.search(text):
        return text
    return gbnf_to_lark(_GBNF_TOKEN.sub(_join_alternative, text))


def _join_alternative(token: re.Match[str]) -> str:
    """Moves a bar that leads its line to the line before, where the converter needs it."""
    if not token["bar"] or "\n" not in token[0]:
        return token[0]
    # A bar before a rule's first alternative is only layout, and adds no empty alternative.
    return (token["sign"] or " |") + "\n" * token[0].count("\n")


def patterns_in(body: str) -> set[str]:
    """Returns the value of every `pattern` in a grammar's JSON schemas."""
    return {json.loads(pattern) for pattern in _PATTERN_KEYWORD.findall(body)}


def without_patterns(body: str, patterns: set[str]) -> str:
    """Turns these patterns into descriptions, which constrain nothing."""

    def replace(keyword: re.Match[str]) -> str:
        return f'"description": {keyword[1]}' if json.loads(keyword[1]) in patterns else keyword[0]

    return _PATTERN_KEYWORD.sub(replace, body)


@dataclass(frozen=True)
class ExpectedReasoning:
    """The reasoning with which a reply may begin."""

    format: ReasoningFormat
    opened: bool  # The prompt ends inside the reasoning, so the reply needs no opener.


def assemble(
    body: str,
    added_ids: Mapping[str, int],
    reasoning: ExpectedReasoning | None = None,
    tool_format: ToolFormat | None = None,
) -> str:
    """Returns the grammar of a whole reply: any reasoning, and then the grammar `body`.

    With a `tool_format`, the model may write tool calls of any content in place of the body.
    """
    rules = [f"TEXT: {_ANY_TEXT}", r"GAP: /\n{1,2}/"]
    answer = "@body"
    if tool_format:
        answer = f"(@body | {_tool_calls_expression(tool_format, added_ids)})"
    before_answer = ""
    if reasoning:
        rules.append(f"spelled[lazy]: TEXT {literal(reasoning.format.closer)}")
        before_answer = _reasoning_expression(reasoning, added_ids)
    return _with_body([f"start: {before_answer} {answer}", *rules], body)


def assemble_harmony(
    body: str, added_ids: Mapping[str, int], open_channel: str, *, may_call: bool
) -> str:
    """Returns the grammar of a reply in Harmony: any analysis, and `body` as the final message.

    `open_channel` is that of the message inside which the prompt ends, if it does. With `may_call`,
    a tool call may take the final message's place.
    """

    def spell(text: str) -> str:
        return _with_tokens(text, harmony.MARKERS, added_ids)

    json_type = f'(" "? {spell(harmony.CONSTRAIN)}? "json")?'
    answer = f"{spell(harmony.CHANNEL + 'final')} {json_type} {spell(harmony.MESSAGE)} @body"
    if may_call:
        channel = spell(harmony.CHANNEL + "commentary")
        header = f"({channel} RECIPIENT | RECIPIENT {channel}) {json_type}"
        answer = f"({answer} | {header} {spell(harmony.MESSAGE)} TEXT)"
    through_analysis = f"TEXT {spell(HARMONY.closer + harmony.ASSISTANT_START)}"
    if not open_channel:
        start = f"({spell(HARMONY.opener)} {through_analysis})? {answer}"
    elif open_channel == harmony.ANALYSIS:
        start = f"{through_analysis} {answer}"
    else:
        start = "@body"
    # The parser sees only text, so the model must not spell out the end of a message.
    message_ends = " | ".join(map(literal, harmony.MESSAGE_ENDS))
    rules = [
        f"start: {start}",
        f"TEXT: {_ANY_TEXT} & ~({_ANY_TEXT} ({message_ends}) {_ANY_TEXT})",
        r'RECIPIENT: " to=functions." /[^\s<]+/',
    ]
    return _with_body(rules, body)


def _with_body(rules: list[str], body: str) -> str:
    reply = "\n".join([_OPTIONS, *rules])
    grammars = [{"lark_grammar": reply}, {"name": "body", "lark_grammar": body}]
    return json.dumps({"grammars": grammars})


def _tool_calls_expression(tool_format: ToolFormat, added_ids: Mapping[str, int]) -> str:
    tokens = [_marker(marker, added_ids) for marker in tool_format.markers if marker in added_ids]
    anything = " | ".join(["TEXT", *tokens])
    openers = " | ".join(
        _with_tokens(opener, tool_format.markers, added_ids) for opener in tool_format.openers
    )
    return f"({openers}) ({anything})*"


def _reasoning_expression(reasoning: ExpectedReasoning, added_ids: Mapping[str, int]) -> str:
    # The model may write the closer as one token, or spell it out in several. The parser sees only
    # text, so the grammar must end the reasoning in both cases too.
    closer = reasoning.format.closer
    through_closer = "spelled"
    if closer in added_ids:
        through_closer = f"(spelled | TEXT {_marker(closer, added_ids)})"
    if reasoning.opened:
        return f"{through_closer} GAP?"
    return f"(GAP? {_marker(reasoning.format.opener, added_ids)} {through_closer} GAP?)?"


def _with_tokens(text: str, markers: Sequence[str], added_ids: Mapping[str, int]) -> str:
    """Returns an expression for a text, in which any of the markers may be an added token."""
    tokens = "|".join(re.escape(marker) for marker in markers if marker in added_ids)
    pieces = re.split(f"({tokens})", text) if tokens else [text]
    return " ".join(
        _marker(piece, added_ids) if piece in markers else literal(piece)
        for piece in pieces
        if piece
    )


def _marker(text: str, added_ids: Mapping[str, int]) -> str:
    """Names an added token such as <think> by its id, since llguidance never matches it as text."""
    return f"<[{added_ids[text]}]>" if text in added_ids else literal(text)
