"""How wrong usage is reported."""

import argparse
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any, NoReturn

from kvrelay.preflight.environment.fatal_log import write_termination_log

_WRONG_USAGE_STATUS = 2
_LEAST_SIMILARITY = 0.7


class UsageParser(argparse.ArgumentParser):
    """Reports wrong usage in two lines. argparse would first list every flag."""

    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        write_termination_log(f"{self.prog}: {message}")
        self.exit(_WRONG_USAGE_STATUS, f"{self.prog}: {message}\nSee: {self.prog} --help\n")


def unknown_flag_message(flag: str, known_flags: Collection[str]) -> str:
    """Returns a message that suggests a flag which `flag` abbreviates, or one spelled like it."""
    others = [name for name in known_flags if name != flag]
    suggestions = [name for name in others if name.startswith(f"{flag}-")]
    if not suggestions:
        normalized = "--" + flag.lstrip("-").lower()
        suggestions = get_close_matches(normalized, others, n=1, cutoff=_LEAST_SIMILARITY)
    message = f"there is no flag {flag}."
    return f"{message} Did you mean {suggestions[0]}?" if suggestions else message
