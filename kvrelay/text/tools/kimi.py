"""Kimi K2: a section of calls, each an id such as functions.f:0 and then its JSON."""

import re

from kvrelay.text.tools.format import Schemas, ToolCall, ToolFormat, split_section

_BEGIN, _END = "<|tool_call_begin|>", "<|tool_call_end|>"
_ARGUMENTS = "<|tool_call_argument_begin|>"


def _parse(text: str, schemas: Schemas) -> list[ToolCall]:
    calls = []
    for call_id, arguments in split_section(text, _BEGIN, _END, re.escape(_ARGUMENTS)):
        name, _, number = call_id.removeprefix("functions.").rpartition(":")
        if not number.isdigit():
            raise ValueError("not a call's id")
        calls.append(ToolCall(name, arguments, call_id))
    return calls


FORMAT = ToolFormat(
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    _parse,
    inner_markers=(_BEGIN, _ARGUMENTS, _END),
)
