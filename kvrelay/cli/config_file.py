"""--config: flags from a YAML file, each under its long name."""

import argparse
import json
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path

import yaml

from kvrelay.errors import StartError
from kvrelay.models.reading import read_text

_TRUTH = yaml.SafeLoader.bool_values


def read_config(
    path: Path, actions: Mapping[str, argparse.Action]
) -> Iterator[tuple[str, list[str]]]:
    """Each entry's place, and the words that it would be on the command line.

    A value stays the text that was written, so a key of 0123 or a name of 1.10 is no number. No
    message quotes the file, which may hold secrets.
    """
    try:
        document = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "not text")
        line = f", line {mark.line + 1}" if mark else ""
        raise StartError(f"{path}{line} is not valid YAML: {problem}") from None
    if document is None:
        return
    if not isinstance(document, yaml.MappingNode):
        raise StartError(f"{path} must hold lines such as `max-model-len: 8192`")
    seen = set()
    for key, value in document.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        flag = "--" + str(key.value).lstrip("-").replace("_", "-")
        if flag not in actions or flag in ("--config", "--help"):
            raise StartError(f"{place}: {unknown_flag(flag, actions)}")
        if flag in seen:
            raise StartError(f"{place}: {flag} is given twice")
        seen.add(flag)
        try:
            yield place, _words(flag, value, actions)
        except (ValueError, TypeError, yaml.YAMLError):
            wanted = "true or false" if actions[flag].nargs == 0 else "a plain value"
            raise StartError(f"{place}: {flag} takes {wanted}") from None


def unknown_flag(flag: str, actions: Mapping[str, argparse.Action]) -> str:
    longer = [name for name in actions if name.startswith(f"{flag}-")]
    others = [name for name in actions if name != flag]
    close = longer[:1] or get_close_matches(f"--{flag.lstrip('-').lower()}", others, 1, 0.7)
    return f"there is no flag {flag}." + (f" Did you mean {close[0]}?" if close else "")


def _words(flag: str, node: yaml.Node, actions: Mapping[str, argparse.Action]) -> list[str]:
    action = actions[flag]
    if node.tag.endswith(":null"):
        return []
    truth = _TRUTH.get(str(node.value).lower())
    if action.nargs == 0 or (action.nargs == "?" and truth is False):
        if truth is None:
            raise ValueError
        opposites = (name for name in action.option_strings if name != flag and name[1] == "-")
        return [flag] if truth else list(opposites)[:1]
    if isinstance(node, yaml.ScalarNode):
        return [f"{flag}={node.value}"]
    repeats = isinstance(action.default, list)
    if isinstance(node, yaml.SequenceNode) and (repeats or action.nargs == "+"):
        if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
            raise ValueError
        values = [item.value for item in node.value]
        return [f"{flag}={value}" for value in values] if repeats or not values else [flag, *values]
    if action.metavar != "JSON" and action.help != argparse.SUPPRESS:
        raise ValueError
    return [f"{flag}={json.dumps(yaml.safe_load(yaml.serialize(node)))}"]
