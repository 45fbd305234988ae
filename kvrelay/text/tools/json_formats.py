"""The formats whose calls are JSON objects that hold both the name and the arguments.

Hermes and Qwen: <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
Llama 3: {"name": "f", "parameters": {"a": 1}}; {"name": ...}, perhaps after <|python_tag|>
"""

from kvrelay.text.tools.format import (
    ToolCall,
    ToolFormat,
    ToolSchemas,
    parse_json_call,
    split_json_values,
)


def _parse_hermes(text: str, schemas: ToolSchemas) -> list[ToolCall]:
    return [parse_json_call(value) for value in split_json_values(text, separators=",")]


def _parse_llama3(text: str, schemas: ToolSchemas) -> list[ToolCall]:
    return [parse_json_call(value) for value in split_json_values(text, separators=";,")]


HERMES = ToolFormat(opener="<tool_call>", closer="</tool_call>", parse=_parse_hermes)
LLAMA3 = ToolFormat(opener="<|python_tag|>", closer=None, parse=_parse_llama3, bare_prefix="{")
