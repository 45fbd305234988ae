"""Kimi K2's format: a section of calls, each an id such as functions.f:0 and then its JSON.

Only the id names the tool. After a history with ids of another style, the model imitates those.
"""

import re

from kvrelay.text.tools.format import Call, ToolFormat, ToolSchemas
from kvrelay.text.tools.json_formats import read_json_arguments
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner
from kvrelay.text.tools.schemas import fits_arguments

_CALL_BEGIN = "<|tool_call_begin|>"
_ARGUMENTS_BEGIN = "<|tool_call_argument_begin|>"
_ID_CHARACTERS = re.compile(r"[^\s<{]*")
_PROPER_ID = re.compile(r"(?:functions\.)?(?P<name>.+):[0-9]+")
_PREFIX = re.compile(r"^functions?[\W_]?")
_SUFFIX = re.compile(r"[\W_]?[0-9]*")
_NAMELESS_ID = re.compile(r"(?:call|tool|functions?)?[\W_]*[0-9]+|(?:call|toolu)_\w+")


def _read_call(scanner: Scanner, call: Call) -> Reading[None]:
    yield from scanner.accept(_CALL_BEGIN)
    yield from scanner.blanks()
    call_id = yield from scanner.take(_ID_CHARACTERS)
    yield from scanner.blanks()
    if (yield from scanner.expect(_ARGUMENTS_BEGIN, "{")) == "{":
        scanner.rewind(scanner.position - 1)

    proper = _PROPER_ID.fullmatch(call_id)
    if proper and proper["name"] in call.schemas:
        call.begin(proper["name"], call_id)
        tools = []
    else:
        tools = _tools_meant_by(call_id, call.schemas)
        if len(tools) == 1 and not _NAMELESS_ID.fullmatch(call_id):
            call.begin(tools[0])
        elif proper and not tools:
            call.begin(proper["name"], call_id)

    keys = yield from read_json_arguments(scanner, call)
    if not call.name:
        fitting = [name for name in tools if fits_arguments(call.schemas[name], keys)]
        if len(fitting) != 1:
            raise MalformedError
        call.begin(fitting[0])


def _tools_meant_by(call_id: str, schemas: ToolSchemas) -> list[str]:
    """Returns the offered tools for which a misspelled id may stand."""
    spellings = {call_id, _PREFIX.sub("", call_id)}
    named = [
        name
        for name in schemas
        if any(each.startswith(name) and _SUFFIX.fullmatch(each, len(name)) for each in spellings)
    ]
    return named or (list(schemas) if _NAMELESS_ID.fullmatch(call_id) else [])


FORMAT = ToolFormat(
    read_call=_read_call,
    openers=("<|tool_calls_section_begin|>",),
    closer="<|tool_calls_section_end|>",
    call_opener=_CALL_BEGIN,
    call_closer="<|tool_call_end|>",
    inner_markers=(_ARGUMENTS_BEGIN,),
)
