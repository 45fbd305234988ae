"""The formats whose calls are JSON objects that hold both the name and the arguments.

Hermes and Qwen: <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
Llama 3: {"name": "f", "parameters": {"a": 1}}; {"name": ...}, perhaps after <|python_tag|>
Phi-4-mini: [{"name": "f", "arguments": {"a": 1}}, ...], perhaps after functools or <|tool_call|>
"""

import re

from kvrelay.text.tools.format import (
    SeparateCalls,
    ToolCall,
    ToolFormat,
    ToolSchemas,
    json_value_end,
    parse_json_call,
    split_json_values,
)

_AFTER_LISTED_CALL = re.compile(r"\s*[,\]]")

_PHI_OPENER = "functools["
_PHI_TOKEN = "<|tool_call|>"
_PHI_CLOSER = "<|/tool_call|>"
# A run of blanks gives none back, or two runs in a row would take quadratic time.
_PHI_LIST_START = re.compile(
    rf"(?:{re.escape(_PHI_OPENER)}|{re.escape(_PHI_TOKEN)}\s*+\[?|\A\[)\s*+\{{"
)


def read_listed_call(text: str, start: int, schemas: ToolSchemas) -> tuple[ToolCall, int]:
    """Reads the next object of a JSON list, and the comma or the bracket after it."""
    object_start = text.index("{", start)
    end = json_value_end(text, object_start)
    call = parse_json_call(text[object_start:end])
    if separator := _AFTER_LISTED_CALL.match(text, end):
        return call, separator.end()
    if call.may_be_data:  # Its arguments may be in the text that follows.
        raise ValueError("not an element of a list")
    return call, end


def _parse_hermes(text: str, schemas: ToolSchemas) -> list[ToolCall]:
    return [parse_json_call(value) for value in split_json_values(text, separators=",")]


def _parse_llama3(text: str, schemas: ToolSchemas) -> list[ToolCall]:
    return [parse_json_call(value) for value in split_json_values(text, separators=";,")]


HERMES = ToolFormat(opener="<tool_call>", closer="</tool_call>", parse=_parse_hermes)
LLAMA3 = ToolFormat(opener="<|python_tag|>", closer=None, parse=_parse_llama3, bare_prefix="{")
PHI4_MINI = ToolFormat(
    opener=_PHI_OPENER,
    closer=None,
    parse=SeparateCalls(
        start=_PHI_LIST_START,
        list_start=_PHI_LIST_START,
        read=read_listed_call,
        closer=_PHI_CLOSER,
    ),
    section_starts=(_PHI_OPENER, _PHI_TOKEN),
    bare_prefix="[",
    inner_markers=(_PHI_TOKEN, _PHI_CLOSER),
)
