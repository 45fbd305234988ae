"""DeepSeek's format: a section of calls, each between markers of its own.

V3 and R1 write "function", the separator, the name and JSON in a Markdown fence.
V3.1 writes the name, the separator and plain JSON.
"""

import re

from kvrelay.text.tools.format import Call, ToolFormat
from kvrelay.text.tools.json_formats import read_json_arguments
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner


def _marker(name: str) -> str:
    """Spells <|name|> as DeepSeek does, with fullwidth bars and a low block for an underscore."""
    return "<\uff5c" + name.replace("_", "\u2581") + "\uff5c>"


_CALL_BEGIN = _marker("tool_call_begin")
_SEPARATOR = _marker("tool_sep")
_NAME = re.compile(r"[^\s<`{]*")


def _read_call(scanner: Scanner, call: Call) -> Reading[None]:
    yield from scanner.accept(_CALL_BEGIN)
    yield from scanner.blanks()
    name = yield from scanner.take(_NAME)
    has_separator = yield from scanner.accept_after_blanks(_SEPARATOR)
    if has_separator and (name == "function" or name not in call.schemas):
        yield from scanner.blanks()
        name = (yield from scanner.take(_NAME)) or name
    elif not has_separator and name not in call.schemas:
        name = name.removeprefix("function")

    yield from scanner.blanks()
    has_arguments = yield from scanner.looking_at("{", "```")
    if name in call.schemas:
        is_call = has_separator or has_arguments
    else:
        is_call = has_separator and has_arguments
    if not is_call:
        raise MalformedError
    call.begin(name)
    yield from read_json_arguments(scanner, call)


FORMAT = ToolFormat(
    read_call=_read_call,
    openers=(_marker("tool_calls_begin"),),
    closer=_marker("tool_calls_end"),
    call_opener=_CALL_BEGIN,
    call_closer=_marker("tool_call_end"),
    inner_markers=(_SEPARATOR,),
)
