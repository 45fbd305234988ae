"""Mistral's formats, which changed with version 11 of its tokenizer.

Before: [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "a1b2c3d4e"}, ...]
Since: [TOOL_CALLS]f[ARGS]{"a": 1} for each call. Version 11 has [CALL_ID] and an id after the name.

The older models often leave [TOOL_CALLS] out. The ids that a model writes are not kept, because it
repeats them.
"""

import re

from kvrelay.text.tools.format import Call, ToolFormat
from kvrelay.text.tools.json_formats import EXTRA_BRACES, JSON_CALL, read_json_call
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner
from kvrelay.text.tools.values import JSON

_CALL_ID = "[CALL_ID]"
_ARGUMENTS = "[ARGS]"
_NAME = re.compile(r"[^\s\[\]{]*")
_ID = re.compile(r"[^\[{\n]*")


def _read_call(scanner: Scanner, call: Call) -> Reading[None]:
    if (yield from scanner.peek()) == "{":
        return (yield from read_json_call(scanner, call))
    name = yield from scanner.take(_NAME)
    if (yield from scanner.accept_after_blanks(_CALL_ID)):
        yield from scanner.take(_ID)
    has_marker = yield from scanner.accept_after_blanks(_ARGUMENTS)
    if not (has_marker or call.is_marked):
        raise MalformedError
    is_offered = name in call.schemas
    if has_marker and is_offered:
        call.begin(name)
        if (yield from call.ends_without_arguments(scanner)):
            return None
    if has_marker or is_offered:
        yield from scanner.blanks()
    yield from scanner.expect("{")
    if not call.name:
        call.begin(name)
    yield from JSON.copy_arguments(scanner, call)
    yield from scanner.take(EXTRA_BRACES)
    if (yield from scanner.looking_at('"', ',"', ', "')):  # The object has closed too early.
        raise MalformedError
    yield from call.expect_no_remainder(scanner)


FORMAT = ToolFormat(
    read_call=_read_call,
    openers=("[TOOL_CALLS]",),
    list_element=JSON_CALL,
    bare_starts=("{", "["),
    inner_markers=(_CALL_ID, _ARGUMENTS),
)
