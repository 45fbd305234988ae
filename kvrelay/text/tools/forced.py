"""The format of calls that tool_choice "required" forces. A grammar makes any model write it."""

from collections.abc import Mapping

from kvrelay.text.grammar import literal
from kvrelay.text.tools.format import ToolFormat
from kvrelay.text.tools.json_formats import JSON_CALL, read_json_call

# The reply is [{"name": "f", "arguments": {...}}, ...].
LIST_FORMAT = ToolFormat(read_call=read_json_call, list_element=JSON_CALL, is_forced=True)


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
