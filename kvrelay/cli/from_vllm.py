"""Applies the tables of `vllm_flags` to what a user wrote."""

import argparse
import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kvrelay.cli.vllm_flags import (
    KEY_SHORTHANDS,
    VLLM_FLAGS,
    VLLM_VALUES,
    ByKey,
    ByValue,
    NoEffect,
    Refused,
    Rule,
    Same,
)
from kvrelay.config.api import API_KEY_VARIABLES
from kvrelay.config.options import Options, read_json
from kvrelay.config.sizes import read_size
from kvrelay.config.speculation import method_without_proposer

# The flags whose JSON may name the reasoning parser.
_REASONING_PARSER_HOLDERS = ("--reasoning-config", "--structured-outputs-config")
_TIER_FIELDS = ("kv_offloading_size", "kv_disk_cache", "kv_disk_cache_size")
_PLAIN_WORD = re.compile(r"[\w.-]{1,40}")
_INVERSE_PREFIXES = {"--disable-": "--no-enable-", "--enable-": "--no-disable-"}


class FlagError(Exception):
    """Wrong usage, in the value that is kept under `name`."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class _VllmFlag:
    names: list[str]
    takes: str | None  # None for a switch
    rule: Rule

    @classmethod
    def parse(cls, usage: str, rule: Rule) -> "_VllmFlag":
        *names, last = usage.split()
        if last.startswith("-"):
            return cls([*names, last], None, rule)
        return cls(names, last, rule)


# What the user wrote for one of these is kept under its long name, which no field can have.
_FLAGS = {usage.split()[0]: _VllmFlag.parse(usage, rule) for usage, rule in VLLM_FLAGS.items()}


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """Adds them as hidden flags."""
    for name, flag in _FLAGS.items():
        is_negation = name.startswith("--no-")
        if is_negation:
            continue  # It comes with its switch.
        settings: dict[str, Any] = {"metavar": flag.takes}
        if flag.takes is None:
            settings = {"action": argparse.BooleanOptionalAction}
        elif flag.takes.endswith("..."):
            settings["nargs"] = "+"
        elif isinstance(flag.rule, Refused):
            settings |= {"nargs": "?", "const": True}
        elif flag.takes == "N":
            settings["type"] = number
        # If the command has a flag of its own by this name, that flag keeps its meaning.
        with suppress(argparse.ArgumentError):
            parser.add_argument(
                *flag.names,
                dest=name,
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
                **settings,
            )


def number(text: str) -> str:
    """Raises ValueError for what vLLM would not take. argparse's message names this function."""
    if text != "None" and read_size(text) is None:
        float(text)
    return text


def respelled(word: str, known_flags: Collection[str]) -> str:
    """Returns a word of the command line, with any flag in it spelled as the parser knows it."""
    name = re.match(r"--[\w-]+", word)
    if not name:
        return word
    flag = name[0].replace("_", "-")
    if flag not in known_flags:
        flag = _synonym(flag, known_flags)
    return flag + word[name.end() :]


def _synonym(flag: str, known_flags: Collection[str]) -> str:
    shorthand_for = KEY_SHORTHANDS.get(flag, "")
    if shorthand_for.partition(".")[0] in known_flags:
        return shorthand_for
    for prefix, inverse_prefix in _INVERSE_PREFIXES.items():
        inverse = inverse_prefix + flag.removeprefix(prefix)
        if flag.startswith(prefix) and inverse in known_flags:
            return inverse
    return flag


def translate(given: dict[str, Any], kind: type[Options]) -> list[str]:
    """Leaves only fields of `kind` in `given`, and returns a notice for all that has no effect.

    Raises FlagError for what is refused.
    """
    _move_reasoning_parser(given)
    notices = []
    for name in list(given):
        if name in _FLAGS:
            notices += _judge_flag(name, given.pop(name))
        elif name in VLLM_VALUES:
            notices += _translate_value(name, given, kind)
    if method := method_without_proposer(given.get("speculative_config")):
        del given["speculative_config"]
        notices.append(
            f"--speculative-config has no effect here: there is no {method} drafting, so replies "
            "are generated without speculation. The only method is ngram."
        )
    return notices + _drop_tiers_without_prefix_caching(given, kind)


def variable_notices(names: Collection[str]) -> list[str]:
    """Returns a notice if any of these environment variables is vLLM's, and is not read here."""
    of_vllm = [name for name in names if name.startswith(("VLLM_", "LMCACHE_"))]
    unread = [name for name in of_vllm if name not in API_KEY_VARIABLES]
    if not unread:
        return []
    notice = f"These variables of vLLM's have no effect here: {', '.join(sorted(unread))}."
    if "VLLM_ENABLE_RESPONSES_API_STORE" in unread:
        notice += " To store responses, give --response-store-ttl."
    if any(name.startswith("LMCACHE_") for name in unread):
        notice += " In place of LMCache, give --kv-offloading-size or --kv-disk-cache."
    return [notice]


def _drop_tiers_without_prefix_caching(given: dict[str, Any], kind: type[Options]) -> list[str]:
    """vLLM starts with this combination, so it is not refused."""
    if given.get("enable_prefix_caching") is not False:
        return []
    dropped = [name for name in _TIER_FIELDS if given.pop(name, None) is not None]
    return [
        f"{kind.flag_name(name)} has no effect here: the tiers are part of the prefix cache, "
        "which --no-enable-prefix-caching turns off."
        for name in dropped
    ]


def _move_reasoning_parser(given: dict[str, Any]) -> None:
    for name in _REASONING_PARSER_HOLDERS:
        keys = _read_object(name, given.get(name, "{}"))
        parser = keys.pop("reasoning_parser", None)
        if not parser:
            continue
        if given.setdefault("reasoning_parser", parser) != parser:
            raise FlagError(name, f"{name} and --reasoning-parser name different parsers")
        given[name] = json.dumps(keys)


def _judge_flag(name: str, value: Any) -> list[str]:
    flag = _FLAGS[name]
    if value is False:
        negation = "--no-" + name.removeprefix("--")
        return _judge(name, negation, _FLAGS[negation].rule, True) if negation in _FLAGS else []
    return _judge(name, name, flag.rule, value)


def _judge(name: str, label: str, rule: Rule, value: Any) -> list[str]:
    """Returns the notices on a value, which they call `label`."""
    match rule:
        case Same():
            return []
        case NoEffect(reason):
            return [f"{label} has no effect here: {reason}."]
        case Refused(advice):
            raise FlagError(name, f"{label} is not supported: {advice}")
        case ByValue(verdicts, otherwise):
            if _PLAIN_WORD.fullmatch(str(value)):
                label = f"{label} {value}"
            return _judge(name, label, verdicts.get(str(value), otherwise), value)
        case ByKey(otherwise, verdicts):
            keys = _read_object(name, value)
            for key, key_rule in verdicts.items():
                if keys.get(key):
                    _judge(name, f"{label}.{key}", key_rule, keys[key])
            return _judge(name, label, otherwise, value) if keys else []


def _translate_value(name: str, given: dict[str, Any], kind: type[Options]) -> list[str]:
    value = given[name]
    verdict = VLLM_VALUES[name].get(value, value)
    if isinstance(verdict, str):
        given[name] = verdict
        return []
    del given[name]
    return _judge(name, f"{kind.flag_name(name)} {value}", verdict, value)


def _read_object(name: str, text: str) -> dict[str, Any]:
    try:
        return dict(read_json(text, dict, example='{"key": 1}'))
    except ValueError as error:
        raise FlagError(name, f"argument {name}: {error}") from None
