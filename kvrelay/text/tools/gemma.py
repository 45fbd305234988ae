"""Gemma 4's format: <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>

The arguments are like JSON, but keys have no quotes, and a string is between two quote tokens with
no escapes. FunctionGemma writes the same with other tokens.
"""

import json
import re
from typing import Any

from kvrelay.text.tools.format import (
    SeparateCalls,
    ToolCall,
    ToolFormat,
    ToolSchemas,
    expect,
    json_value_end,
    skip_whitespace,
)
from kvrelay.text.tools.typed_values import (
    argument_types,
    json_object,
    json_string,
    typed_json_or_constant,
)

GEMMA4_QUOTE = '<|"|>'

_BARE_KEY = re.compile(r"[^:,{}<]+")
_BARE_VALUE = re.compile(r"[^,{}\[\]<]+")
_COLON = re.compile(r"\s*:\s*")
_AFTER_ITEM = re.compile(r"\s*(?:,\s*|(?=[}\]]))")


class _Reader:
    """Reads calls. Each method returns what it has read, and the position after that."""

    def __init__(self, opener: str, quote: str) -> None:
        self._quote = quote
        self.call_start = re.compile(rf"{re.escape(opener)}\s*(?:call)?:([^\s{{}}<]+)\s*(?=\{{)")

    def call(self, text: str, start: int, schemas: ToolSchemas) -> tuple[ToolCall, int]:
        head = expect(self.call_start, text, start)
        arguments, end = self._object(text, head.end(), schemas.get(head[1]))
        return ToolCall(head[1], arguments), end

    def _object(self, text: str, start: int, schema: Any = None) -> tuple[str, int]:
        members = {}
        position = skip_whitespace(text, start + 1)
        while not text.startswith("}", position):
            key, position = self._key(text, position)
            position = expect(_COLON, text, position).end()
            members[key], position = self._value(text, position, argument_types(schema, key))
            position = expect(_AFTER_ITEM, text, position).end()
        return json_object(members), position + 1

    def _array(self, text: str, start: int) -> tuple[str, int]:
        items = []
        position = skip_whitespace(text, start + 1)
        while not text.startswith("]", position):
            item, position = self._value(text, position, set())
            items.append(item)
            position = expect(_AFTER_ITEM, text, position).end()
        return "[" + ", ".join(items) + "]", position + 1

    def _key(self, text: str, start: int) -> tuple[str, int]:
        if text.startswith((self._quote, '"'), start):
            return self._string(text, start)
        key = expect(_BARE_KEY, text, start)
        return key[0].strip(), key.end()

    def _value(self, text: str, start: int, types: set[str]) -> tuple[str, int]:
        if text.startswith("{", start):
            return self._object(text, start)
        if text.startswith("[", start):
            return self._array(text, start)
        if text.startswith((self._quote, '"'), start):
            string, end = self._string(text, start)
            # A model may quote a number, which the schema then shows.
            is_string = "string" in types or not types
            return json_string(string) if is_string else typed_json_or_constant(string, types), end
        bare = expect(_BARE_VALUE, text, start)
        return typed_json_or_constant(bare[0].strip(), types), bare.end()

    def _string(self, text: str, start: int) -> tuple[str, int]:
        if not text.startswith(self._quote, start):  # A model may fall back on JSON's quotes.
            end = json_value_end(text, start)
            return json.loads(text[start:end]), end
        first = start + len(self._quote)
        end = text.index(self._quote, first)
        return text[first:end], end + len(self._quote)


def _format(opener: str, closer: str, quote: str, turn_enders: tuple[str, ...]) -> ToolFormat:
    reader = _Reader(opener, quote)
    return ToolFormat(
        opener=opener,
        closer=None,  # A string may hold the closer, so only the reader can tell the end.
        parse=SeparateCalls(start=reader.call_start, read=reader.call, closer=closer),
        inner_markers=(closer, quote),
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
