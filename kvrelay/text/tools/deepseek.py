"""DeepSeek's format: a section of calls, each between markers of its own.

V3 and R1 write "function", the separator, the name and JSON in a Markdown fence.
V3.1 writes the name, the separator and plain JSON.
"""

import re

from kvrelay.text.tools.format import ToolCall, ToolFormat, ToolSchemas, split_section


def _marker(name: str) -> str:
    """Spells <|name|> as DeepSeek does, with fullwidth bars and a low block for an underscore."""
    return "<\uff5c" + name.replace("_", "\u2581") + "\uff5c>"


_CALL_BEGIN = _marker("tool_call_begin")
_SEPARATOR = _marker("tool_sep")
_CALL_END = _marker("tool_call_end")
_HEADER_END = re.compile(r"(?=```|\{)")


def _parse(text: str, schemas: ToolSchemas) -> list[ToolCall]:
    calls = []
    for header, arguments in split_section(
        text, call_begin=_CALL_BEGIN, header_end=_HEADER_END, call_end=_CALL_END
    ):
        before, separator, after = header.partition(_SEPARATOR)
        if not separator:
            raise ValueError("no separator")
        name = after.strip() or before.strip()
        calls.append(ToolCall(name, arguments))
    return calls


FORMAT = ToolFormat(
    opener=_marker("tool_calls_begin"),
    closer=_marker("tool_calls_end"),
    parse=_parse,
    inner_markers=(_CALL_BEGIN, _SEPARATOR, _CALL_END),
)
