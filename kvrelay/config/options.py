"""Turns a dataclass of options into flags, and back, so that each is written down once."""

import argparse
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from typing import Any, Self, TypeVar


class Options:
    """A group of flags."""

    def with_changes(self, **changes: object) -> Self:
        return replace(self, **changes)  # type: ignore[type-var]

    @classmethod
    def field_names(cls) -> set[str]:
        return {option.name for option in fields(cls)}  # type: ignore[arg-type]


Kind = TypeVar("Kind")


@dataclass(frozen=True)
class _Flag:
    text: str
    parse: Callable[[str], object]
    choices: Sequence[str] | None
    metavar: str | None
    aliases: Sequence[str]
    secret_variable: str | None


def flag(
    default: object,
    text: str,
    parse: Callable[[str], object] = str,
    *,
    choices: Sequence[str] | None = None,
    metavar: str | None = None,
    aliases: Sequence[str] = (),
    secret_variable: str | None = None,
) -> Any:
    """A bool gets a --no- form, and a tuple takes several values. A secret may also come from its
    environment variable, a value a line, and reaches a child process only that way.
    """
    declared = _Flag(text, parse, choices, metavar, aliases, secret_variable)
    return field(default=default, repr=not secret_variable, metadata={"flag": declared})


def whole(least: int = 1, most: int = 2**31 - 1) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number in {least}..{most}")
        return int(text)

    return convert


def token_count(text: str, least: int = 1) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if short := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text, re.ASCII):
        unit = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}[short[2]]
        text = str(int(Decimal(short[1]) * unit))
    return whole(least)(text)


def context_length(text: str) -> int | None:
    """vLLM's two ways to ask for the longest that fits, which is the default here."""
    return None if text in ("-1", "auto") else token_count(text, least=2)


def number(least: float, most: float = 1e9) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least:g} to {most:g}")
        return value

    return convert


def add_flags(parser: argparse.ArgumentParser, kind: Any) -> None:
    group = parser.add_argument_group(kind.__doc__.splitlines()[0].rstrip("."))
    for option in fields(kind):
        declared: _Flag = option.metadata["flag"]
        default, text = option.default, declared.text
        several = isinstance(default, tuple)
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if not isinstance(default, bool):
            unnamed = "N" if declared.parse is not str and not declared.choices else None
            how = {"type": declared.parse, "choices": declared.choices}
            how |= {"metavar": declared.metavar or unnamed, "nargs": "+" if several else None}
            text += f" (default {default})" if default and not several else ""
        if declared.secret_variable:
            text += f" (or ${declared.secret_variable})"
            if given := os.environ.get(declared.secret_variable):
                default = tuple(given.splitlines()) if several else given
        names = (f"--{option.name.replace('_', '-')}", *declared.aliases)
        group.add_argument(*names, default=default, help=text, **how)


def read(args: argparse.Namespace, kind: type[Kind]) -> Kind:
    given = {option.name: getattr(args, option.name) for option in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in given.items()})


def spell(*all_options: Any) -> tuple[list[str], dict[str, str]]:
    """The flags and the environment variables that give a child process these options."""
    flags, environment = [], {}
    for options in all_options:
        for option in fields(options):
            name, value = option.name.replace("_", "-"), getattr(options, option.name)
            if value == option.default:
                continue
            if variable := option.metadata["flag"].secret_variable:
                environment[variable] = "\n".join(value) if isinstance(value, tuple) else value
            elif isinstance(value, bool):
                flags.append(f"--{name}" if value else f"--no-{name}")
            elif isinstance(value, tuple) and len(value) > 1:
                flags += [f"--{name}", *map(str, value)]
            else:
                flags.append(f"--{name}={value[0] if isinstance(value, tuple) else value}")
    return flags, environment
