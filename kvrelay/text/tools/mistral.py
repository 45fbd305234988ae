"""Mistral's formats, which changed with version 11 of its tokenizer.

Before: [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "a1b2c3d4e"}, ...]
Since: [TOOL_CALLS]f[ARGS]{"a": 1} for each call. Version 11 has [CALL_ID] and an id after the name.

The ids that a model writes are not kept, because it repeats them.
"""

import re

from kvrelay.text.tools.format import (
    SeparateCalls,
    ToolCall,
    ToolFormat,
    ToolSchemas,
    json_value_end,
)
from kvrelay.text.tools.json_formats import read_listed_call

_OPENER = "[TOOL_CALLS]"
_NAMED_CALL = re.compile(
    r"\[TOOL_CALLS\]\s*([^\s\[{]+)\s*+(?:\[CALL_ID\][^\[{]*+)?(?:\[ARGS\]\s*)?(?=\{)"
)
_LIST_START = re.compile(r"\[TOOL_CALLS\]\s*+\[?\s*\{")


def _read(text: str, start: int, schemas: ToolSchemas) -> tuple[ToolCall, int]:
    head = _NAMED_CALL.match(text, start)
    if head is None:
        return read_listed_call(text, start, schemas)
    end = json_value_end(text, head.end())
    return ToolCall(head[1], text[head.end() : end]), end


FORMAT = ToolFormat(
    opener=_OPENER,
    closer=None,
    parse=SeparateCalls(
        start=re.compile(f"{_NAMED_CALL.pattern}|{_LIST_START.pattern}"),
        list_start=_LIST_START,
        read=_read,
    ),
    inner_markers=("[CALL_ID]", "[ARGS]"),
)
