"""vLLM's dotted flags, each of which sets one key of a flag that takes a JSON object.

`--speculative-config.method ngram` means `--speculative-config '{"method": "ngram"}'`.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay.config.options import merged, read_json
from kvrelay.config.sizes import read_size
from kvrelay.errors import StartError

_DOTTED_NAME = re.compile(r"(?P<flag>--?[A-Za-z][\w-]*)\.(?P<path>\S*?)(?P<plus>\+)?")
_MAX_DEPTH = 16
# This switch takes the place of a dotted flag, and so ends the values of the flag before it.
PLACEHOLDER = "--."
# vLLM leaves these as text, which a chat template would take for true.
_PYTHON_BOOLEANS = {"True": True, "False": False}


@dataclass(frozen=True)
class DottedName:
    flag: str
    path: tuple[str, ...]
    appends: bool  # The name ends in +, which adds to a list.

    @classmethod
    def parse(cls, name: str) -> "DottedName | None":
        """Returns None for anything that is not like `--flag.key`."""
        parts = _DOTTED_NAME.fullmatch(name)
        if not parts:
            return None
        path = tuple(parts["path"].split("."))
        if not all(path) or len(path) > _MAX_DEPTH:
            raise StartError(f"{name} is not like {parts['flag']}.key or {parts['flag']}.key.key")
        # The keys keep their underscores, since they are JSON's.
        return cls(parts["flag"].replace("_", "-"), path, appends=bool(parts["plus"]))

    def __str__(self) -> str:
        return ".".join([self.flag, *self.path])

    def with_text(self, text: str) -> "DottedFlag":
        """Reads a value from the command line. The items of a list stay text, as in vLLM."""
        return DottedFlag(self, text.split(",") if self.appends else _read_value(text))


@dataclass(frozen=True)
class DottedFlag:
    name: DottedName
    value: Any

    def applied_to(self, json_text: str | None) -> str:
        """Returns the flag's JSON with this key set. Raises StartError if it cannot be."""
        try:
            whole = read_json(json_text or "{}", dict, example='{"key": 1}')
        except ValueError as error:
            raise StartError(f"argument {self.name.flag}: {error}") from None
        change = self._list_so_far(whole) + self.value if self.name.appends else self.value
        for key in reversed(self.name.path):
            change = {key: change}
        return json.dumps(merged(whole, change))

    def _list_so_far(self, whole: dict[str, Any]) -> list[Any]:
        found: Any = whole
        for key in self.name.path:
            found = found.get(key) if isinstance(found, dict) else None
        if not isinstance(found, list | None):
            raise StartError(f"{self.name}+ adds to a list, and that key has another value")
        return found or []


def split_dotted(words: Sequence[str]) -> tuple[list[str], list[DottedFlag]]:
    """Returns the words that are left for argparse, and the dotted flags in their order."""
    others = []
    dotted = []
    remaining = iter(words)
    for word in remaining:
        before, equals, text = word.partition("=")
        name = DottedName.parse(before)
        if name is None:
            others.append(word)
            continue
        if not equals:
            # A value may begin with one dash, as in `-cc.custom_ops+ -rms_norm`.
            text = next(remaining, "--")
            if text.startswith("--"):
                raise StartError(f"argument {name}: expected one argument")
        others.append(PLACEHOLDER)
        dotted.append(name.with_text(text))
    return others, dotted


def _read_value(text: str) -> Any:
    """Reads JSON, or else a size such as 32k, or else leaves the text as it is."""
    if text in _PYTHON_BOOLEANS:
        return _PYTHON_BOOLEANS[text]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        size = read_size(text)
        return text if size is None else size
