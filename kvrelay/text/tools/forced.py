"""The formats of calls that tool_choice forces. A grammar makes any model write plain JSON."""

from collections.abc import Mapping

from kvrelay.text.grammar import literal
from kvrelay.text.tools.format import (
    ToolCall,
    ToolFormat,
    ToolSchemas,
    parse_json_call,
    split_json_values,
)


def _parse_list(text: str, schemas: ToolSchemas) -> list[ToolCall]:
    if not text.endswith("]"):
        raise ValueError("cut off")
    return [parse_json_call(value) for value in split_json_values(text[1:-1], separators=",")]


# With tool_choice "required", the reply is [{"name": "f", "arguments": {...}}, ...].
LIST_FORMAT = ToolFormat(opener="", closer=None, parse=_parse_list, bare_prefix="[")


def list_grammar(rules: Mapping[str, str], *, several: bool) -> str:
    """Returns the grammar of LIST_FORMAT, given the rule for each tool's arguments by its name."""
    one_call = literal('{"name": "') + ' call "}"'
    more_calls = f' (", " {one_call})*' if several else ""
    lines = [
        f'start: "[" {one_call}{more_calls} "]"',
        "call: " + " | ".join(f"call_{index}" for index in range(len(rules))),
    ]
    for index, (name, rule) in enumerate(rules.items()):
        # All calls share the quote that opens the name, so it is in the start rule.
        name_to_arguments = literal(name).removeprefix('"') + ', "arguments": '
        lines.append(f"call_{index}: {literal(name_to_arguments)} {rule}")
    return "\n".join(lines)


def single_format(name: str) -> ToolFormat:
    """Returns the format for a named tool, in which the whole reply is the arguments."""

    def parse(text: str, schemas: ToolSchemas) -> list[ToolCall]:
        return [ToolCall(name, text.strip())]

    return ToolFormat(opener="", closer=None, parse=parse, bare_prefix="{")
