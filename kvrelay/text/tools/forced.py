"""Calls that tool_choice demands. A grammar makes any model write them as plain JSON."""

from collections.abc import Mapping

from kvrelay.text.grammar import literal
from kvrelay.text.tools.format import (
    Schemas,
    ToolCall,
    ToolFormat,
    parse_json_call,
    split_json_values,
)


def _parse_list(text: str, schemas: Schemas) -> list[ToolCall]:
    if not text.endswith("]"):
        raise ValueError("cut off")
    return list(map(parse_json_call, split_json_values(text[1:-1], ",")))


LIST_FORMAT = ToolFormat("", None, _parse_list, bare_prefix="[")


def list_grammar(rules: Mapping[str, str], *, several: bool) -> str:
    """[{"name": "f", "arguments": {...}}, ...], given each tool's rule for its arguments."""
    head = literal('{"name": "')
    lines = [
        f'start: "[" {head} call "}}" ' + (f'(", " {head} call "}}")* "]"' if several else '"]"'),
        "call: " + " | ".join(f"call_{index}" for index in range(len(rules))),
    ]
    for index, (name, rule) in enumerate(rules.items()):
        lines.append(
            f"call_{index}: " + literal(literal(name)[1:] + ', "arguments": ') + f" {rule}"
        )
    return "\n".join(lines)


def single_format(name: str) -> ToolFormat:
    """The whole reply is that tool's arguments."""
    return ToolFormat(
        "", None, lambda text, schemas: [ToolCall(name, text.strip())], bare_prefix="{"
    )
