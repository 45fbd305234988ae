"""--config: flags from a YAML file, each under its long name.

A value stays the text that was written, so a key of 0123 or a name of 1.10 does not become a
number. No message quotes the file, which may hold secrets.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kvrelay.cli.dotted import DottedFlag, DottedName
from kvrelay.cli.from_vllm import respelled
from kvrelay.cli.usage import unknown_flag_message
from kvrelay.errors import StartError

_COMMAND_LINE_ONLY = ("--config", "--help")


@dataclass(frozen=True)
class Entry:
    """One `key: value` of the file."""

    line: int
    field_name: str
    # What the entry would be on the command line: either words, or one dotted flag.
    words: Sequence[str] = ()
    dotted: DottedFlag | None = None


def read_config_file(path: Path, actions: Mapping[str, argparse.Action]) -> list[Entry]:
    """Returns the file's entries. `actions` are the command's, by flag."""
    entries: dict[str, Entry] = {}
    for key, value in _read_mapping(path):
        line = key.start_mark.line + 1
        location = locate(path, [line])
        name = respelled("--" + str(key.value).lstrip("-"), actions)
        if name in entries:
            raise StartError(f"{location}: {name} is given twice")
        try:
            entries[name] = _read_entry(line, name, value, actions)
        except StartError as error:
            raise StartError(f"{location}: {error}") from None
    return list(entries.values())


def locate(path: Path, lines: Sequence[int]) -> str:
    """Returns the place of some entries, for a message."""
    return f"{path}, {'line' if len(lines) == 1 else 'lines'} {', '.join(map(str, lines))}"


def _read_entry(
    line: int, name: str, value: yaml.Node, actions: Mapping[str, argparse.Action]
) -> Entry:
    dotted_name = DottedName.parse(name)
    flag = dotted_name.flag if dotted_name else name
    if flag not in actions or flag in _COMMAND_LINE_ONLY:
        raise StartError(unknown_flag_message(flag, actions))
    action = actions[flag]
    try:
        if dotted_name:
            return Entry(line, action.dest, dotted=_dotted_flag(dotted_name, value))
        return Entry(line, action.dest, words=_words(flag, action, value))
    except (ValueError, TypeError, RecursionError, yaml.YAMLError):
        wanted = "true or false" if action.nargs == 0 else "a plain value"
        raise StartError(f"{name} takes {wanted}") from None


def _dotted_flag(name: DottedName, value: yaml.Node) -> DottedFlag:
    """Reads a bare word as the command line would, and anything else as YAML does."""
    is_bare = isinstance(value, yaml.ScalarNode) and not value.style
    if is_bare and not value.value:
        raise StartError(f"{name} has no value. Write null if that is meant.")
    if is_bare and not value.tag.endswith((":bool", ":null")):
        return name.with_text(value.value)
    data = _as_json(value)
    if name.appends and not isinstance(data, list):
        return name.with_text(value.value) if isinstance(data, str) else DottedFlag(name, [data])
    return DottedFlag(name, data)


def _as_json(value: yaml.Node) -> Any:
    """Raises TypeError for what JSON cannot hold, such as a date."""
    return json.loads(json.dumps(yaml.safe_load(yaml.serialize(value))))


def _read_mapping(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        # YAML decodes the bytes itself: as UTF-8, or as UTF-16 after a byte-order mark.
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        cause = f"{error.reason} at position {error.position}"
        raise StartError(f"{path} is not UTF-8 text: {cause}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartError(f"{path}{line} is not valid YAML: {error.problem}") from None
    if document is None:
        return []
    if not isinstance(document, yaml.MappingNode):
        raise StartError(f"{path} must hold lines such as `max-model-len: 8192`")
    return list(document.value)


def _words(flag: str, action: argparse.Action, value: yaml.Node) -> list[str]:
    """Returns the command-line form of an entry. Raises ValueError if the flag cannot take it."""
    if value.tag.endswith(":null"):
        return []

    truth = yaml.SafeLoader.bool_values.get(str(value.value).lower())
    if action.nargs == 0:
        if truth is None:
            raise ValueError
        return [flag] if truth else _negation(flag, action)
    if action.nargs == "?" and truth is False:  # This turns off one of vLLM's refused flags.
        return []

    if isinstance(value, yaml.ScalarNode):
        return [f"{flag}={value.value}"]

    is_repeated = isinstance(action, argparse._AppendAction)
    if isinstance(value, yaml.SequenceNode) and (is_repeated or action.nargs == "+"):
        if not all(isinstance(item, yaml.ScalarNode) for item in value.value):
            raise ValueError
        items = [item.value for item in value.value]
        if is_repeated:
            return [f"{flag}={item}" for item in items]
        return [flag, *items] if items else []

    if action.metavar != "JSON":
        raise ValueError
    return [f"{flag}={json.dumps(_as_json(value))}"]


def _negation(flag: str, action: argparse.Action) -> list[str]:
    """Returns the flag that means the opposite, or nothing if there is none."""
    others = [name for name in action.option_strings if name.startswith("--") and name != flag]
    return others[:1]
