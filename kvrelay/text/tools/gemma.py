"""Gemma 4's format: <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>

The arguments are like JSON, but keys have no quotes, and a string is between two quote tokens with
no escapes. FunctionGemma writes the same with other tokens.
"""

import re
from contextlib import suppress

from kvrelay.text.tools.format import Call, ToolFormat, json_string
from kvrelay.text.tools.json_formats import EXTRA_BRACES
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner
from kvrelay.text.tools.schemas import argument_types
from kvrelay.text.tools.values import CONSTANTS, JSON, NUMBER, ForeignSyntax, type_of

GEMMA4_QUOTE = '<|"|>'

_NAME = re.compile(r"[^\s{}<]*")
_BARE_KEY = re.compile(r"[^:,{}<]*")
_BARE_VALUE = re.compile(r"[^,{}\[\]<]*")


class _GemmaSyntax(ForeignSyntax):
    def __init__(self, quote: str) -> None:
        self._quote = quote

    def read_call(self, scanner: Scanner, call: Call) -> Reading[None]:
        has_prefix = yield from scanner.accept("call:", ":")
        name = yield from scanner.take(_NAME)
        yield from scanner.blanks()
        yield from scanner.expect("{")
        if not has_prefix and name not in call.schemas:
            raise MalformedError
        call.begin(name)
        yield from self.copy_arguments(scanner, call)
        yield from scanner.take(EXTRA_BRACES)
        if (yield from scanner.looking_at(",", self._quote)):  # The object has closed too early.
            raise MalformedError
        yield from call.expect_no_remainder(scanner)

    def read_key(
        self, scanner: Scanner, call: Call, *, is_argument: bool
    ) -> Reading[tuple[str, str]]:
        start = scanner.position
        if (yield from scanner.looking_at(self._quote, '"')):
            key = yield from self.read_string(scanner, call)
        elif not (key := (yield from scanner.take(_BARE_KEY)).strip()):
            raise MalformedError(since=start)
        if not (yield from scanner.accept_after_blanks(":")):
            raise MalformedError(since=start)
        return key, json_string(key) + ": "

    def copy_scalar(self, scanner: Scanner, call: Call, argument: str | None) -> Reading[None]:
        types = set() if argument is None else argument_types(call.schema, argument)
        if not (yield from scanner.looking_at(self._quote, '"')):
            text = (yield from scanner.take(_BARE_VALUE)).strip()
            if not text:
                raise MalformedError
            call.write(_typed(text, types))
        elif "string" in types or not types:
            yield from self.copy_string(scanner, call)
        else:  # The model has quoted a value that the schema says is no string.
            text = yield from self.read_string(scanner, call)
            call.write((yield from _unquoted(text, call)))

    def copy_string(self, scanner: Scanner, call: Call) -> Reading[None]:
        if not (yield from scanner.accept(self._quote)):  # A model may fall back on JSON's quotes.
            return (yield from super().copy_string(scanner, call))
        call.unsure_since = scanner.position
        call.write('"')
        yield from scanner.copy_until((self._quote,), call.write_escaped)
        yield from scanner.expect(self._quote)
        call.write('"')


def _typed(text: str, types: set[str]) -> str:
    """Returns the JSON for a value that has no quotes."""
    literal = text if NUMBER.fullmatch(text) else CONSTANTS.get(text)
    if literal and ("string" not in types or type_of(literal) in types):
        return literal
    return json_string(text)


def _unquoted(text: str, call: Call) -> Reading[str]:
    """Returns the JSON value that a string holds, or else the string as JSON."""
    scanner = Scanner.of(text.strip())
    draft = call.draft()
    with suppress(MalformedError):
        yield from JSON.copy_value(scanner, draft)
        if not (yield from scanner.peek()):
            return draft.written
    return json_string(text)


def _format(opener: str, closer: str, quote: str, turn_enders: tuple[str, ...]) -> ToolFormat:
    return ToolFormat(
        read_call=_GemmaSyntax(quote).read_call,
        openers=(opener,),
        closer=closer,
        stray_start="call:",
        inner_markers=(quote,),
        turn_enders=turn_enders,
    )


# After its calls, the model writes the token with which the tool's response begins.
GEMMA4 = _format("<|tool_call>", "<tool_call|>", GEMMA4_QUOTE, ("<|tool_response>", "<turn|>"))
FUNCTION_GEMMA = _format(
    "<start_function_call>",
    "<end_function_call>",
    "<escape>",
    ("<start_function_response>", "<end_of_turn>"),
)
