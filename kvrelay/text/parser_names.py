"""Checks the values of --tool-call-parser and --reasoning-parser. This needs no model."""

from kvrelay.config.api import TextOptions
from kvrelay.text import reasoning
from kvrelay.text.tools import registry

_AUTOMATIC = "auto"
_NO_PARSER = ("none", "")


def unknown_parser_causes(options: TextOptions) -> list[str]:
    """Returns a sentence for each parser that is asked for and does not exist, with the remedy."""
    flags = (
        ("--tool-call-parser", options.tool_call_parser, registry.FORMATS, "tool calls"),
        ("--reasoning-parser", options.reasoning_parser, reasoning.FORMATS, "reasoning"),
    )
    return [
        f"{flag} {name} is not one of auto, none, {', '.join(sorted(known))}. "
        f"Leave the flag out to pick a parser from the chat template, "
        f"or give none to leave the {subject} in the content."
        for flag, name, known, subject in flags
        if name not in (_AUTOMATIC, *_NO_PARSER, *known)
    ]


def resolve(flag_value: str, *, automatic: str) -> str:
    """Returns the name of the parser that a flag's value stands for, or "" for no parser."""
    if flag_value == _AUTOMATIC:
        return automatic
    return "" if flag_value in _NO_PARSER else flag_value
