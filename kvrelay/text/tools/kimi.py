"""Kimi K2's format: a section of calls, each an id such as functions.f:0 and then its JSON."""

import re

from kvrelay.text.tools.format import ToolCall, ToolFormat, ToolSchemas, split_section

_CALL_BEGIN = "<|tool_call_begin|>"
_ARGUMENTS_BEGIN = "<|tool_call_argument_begin|>"
_CALL_END = "<|tool_call_end|>"
_HEADER_END = re.compile(re.escape(_ARGUMENTS_BEGIN))


def _parse(text: str, schemas: ToolSchemas) -> list[ToolCall]:
    calls = []
    for call_id, arguments in split_section(
        text, call_begin=_CALL_BEGIN, header_end=_HEADER_END, call_end=_CALL_END
    ):
        name, _, number = call_id.removeprefix("functions.").rpartition(":")
        if not number.isdigit():
            raise ValueError("not a call's id")
        calls.append(ToolCall(name, arguments, id=call_id))
    return calls


FORMAT = ToolFormat(
    opener="<|tool_calls_section_begin|>",
    closer="<|tool_calls_section_end|>",
    parse=_parse,
    inner_markers=(_CALL_BEGIN, _ARGUMENTS_BEGIN, _CALL_END),
)
