"""Reads a command's flags as vLLM does: with dashes or underscores, dotted, and from --config."""

import argparse
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvrelay.cli.arguments import add_flags, explain
from kvrelay.cli.dotted import PLACEHOLDER, DottedFlag, split_dotted
from kvrelay.cli.from_vllm import FlagError, add_vllm_flags, respelled, translate, variable_notices
from kvrelay.cli.usage import UsageParser, unknown_flag_message
from kvrelay.config.commands import ModelOptions, ServeConfig, ServiceConfig
from kvrelay.config.options import CommandConfig
from kvrelay.errors import StartError
from kvrelay.launch.spawn import RESOLVED_CONFIG_FLAG

_URL_WITH_EMPTY_PASSWORD = re.compile(r"\w+://[^:@/]*:\s*@[^@]*")


class CommandParser(UsageParser):
    """Resolves one command's config.

    The command line wins over the --config file, and both win over the environment.
    """

    def __init__(self, kind: type[CommandConfig], summary: str) -> None:
        super().__init__(prog=f"kvrelay {kind.command}", description=summary, exit_on_error=False)
        self._kind = kind
        # The file and line of each value that comes from --config.
        self._locations: dict[str, str] = {}

        takes_model = issubclass(kind, ModelOptions)
        if takes_model:
            help = "a hub name or a folder; the same as --model"
            self.add_argument("positional_model", nargs="?", metavar="MODEL", help=help)
        add_flags(self, kind)
        self.add_argument(
            PLACEHOLDER, dest="dotted", action="store_const", const=None, help=argparse.SUPPRESS
        )
        if issubclass(kind, ServeConfig | ServiceConfig):
            help = "a YAML file of flags, by their long names; the command line wins"
            self.add_argument("--config", metavar="FILE", help=help)
        if takes_model:
            add_vllm_flags(self)

    def read(self, words: Sequence[str]) -> CommandConfig:
        """Returns the config. Wrong usage exits with 2, and an empty secret raises StartError."""
        if len(words) == 2 and words[0] == RESOLVED_CONFIG_FLAG:
            return self._validate(self._read_resolved_config(words[1]))

        try:
            known_flags = self._option_string_actions
            plain_words, dotted = split_dotted([respelled(word, known_flags) for word in words])
            given = self._parse_words(plain_words)
        except StartError as error:
            self.error(str(error))
        self._refuse_empty_variables()
        self._refuse_empty_secrets(given)

        positional_model = given.pop("positional_model", None)
        if positional_model and given.get("model"):
            self.error("name one model: a hub name or a folder")
        if positional_model:
            given["model"] = positional_model
        if config_file := given.pop("config", None):
            given = self._add_config_file(Path(config_file), given)
        try:
            for flag in dotted:
                self._locations.pop(self._set_key(flag, given), None)
        except StartError as error:
            self.error(str(error))

        notices = self._settle(given)
        config = self._validate(given)
        for notice in notices:
            print(notice, file=sys.stderr)
        return config

    def _settle(self, given: dict[str, Any]) -> list[str]:
        """Leaves only the config's fields in `given`, and returns the notices for the user."""
        if not issubclass(self._kind, ModelOptions):
            return self._translate(given)
        if not given.get("model"):
            given["model"] = self._take_model_from_names(given)
        return self._translate(given) + variable_notices(os.environ)

    def _translate(self, given: dict[str, Any]) -> list[str]:
        try:
            return translate(given, self._kind)
        except FlagError as error:
            location = self._locations.get(error.name)
            self.error(f"{location}: {error}" if location else str(error))

    def _set_key(self, flag: DottedFlag, given: dict[str, Any]) -> str:
        """Sets one key of a flag's JSON in `given`, and returns that flag's name there."""
        action = self._option_string_actions.get(flag.name.flag)
        if action is None:
            raise StartError(unknown_flag_message(flag.name.flag, self._option_string_actions))
        if action.metavar != "JSON":
            raise StartError(f"there is no flag {flag.name}: {flag.name.flag} takes no JSON.")
        so_far = given.get(action.dest)
        given[action.dest] = flag.applied_to(so_far if isinstance(so_far, str) else None)
        return action.dest

    def _read_resolved_config(self, text: str) -> dict[str, Any]:
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            self.error(f"{RESOLVED_CONFIG_FLAG} takes a JSON object")

    def _validate(self, given: Mapping[str, object]) -> CommandConfig:
        try:
            return self._kind.resolve(given, os.environ)
        except ValidationError as error:
            self.error(explain(error, self._kind, given, self._locations))

    def _parse_words(self, words: Sequence[str]) -> dict[str, Any]:
        """Returns what was given, by name.

        It raises StartError on wrong usage, so that the caller can say where the words are from.
        """
        try:
            args, unknown_words = self.parse_known_args(words)
        except argparse.ArgumentError as error:
            raise StartError(str(error)) from None
        for word in unknown_words:
            if word.startswith("-"):
                # No value is quoted, because the one after a mistyped flag may be a key.
                flag = word.partition("=")[0]
                raise StartError(unknown_flag_message(flag, self._option_string_actions))
        if unknown_words:
            raise StartError(f"unrecognized arguments: {' '.join(unknown_words)}")
        return {name: value for name, value in vars(args).items() if value is not None}

    def _add_config_file(self, path: Path, from_command_line: dict[str, Any]) -> dict[str, Any]:
        """Returns the file's values, overridden by those from the command line."""
        from kvrelay.cli.config_file import locate, read_config_file  # YAML is seldom needed.

        try:
            entries = read_config_file(path, self._option_string_actions)
        except StartError as error:
            self.error(str(error))
        from_file: dict[str, Any] = {}
        # As on the command line, dotted keys are set after the whole JSON of their flag.
        for entry in sorted(entries, key=lambda entry: entry.dotted is not None):
            try:
                if entry.dotted:
                    self._set_key(entry.dotted, from_file)
                else:
                    values = self._parse_words(entry.words)
                    # A null or an empty list means the default, which for a secret is to have none.
                    self._refuse_empty_secrets(values or {entry.field_name: ""})
                    from_file |= values
            except StartError as error:
                self.error(f"{locate(path, [entry.line])}: {error}")
        for name in from_file.keys() - from_command_line.keys():
            lines = [entry.line for entry in entries if entry.field_name == name]
            self._locations[name] = locate(path, lines)
        return from_file | from_command_line

    def _take_model_from_names(self, given: dict[str, Any]) -> str:
        """Finds the model in `--served-model-name NAME MODEL`, where argparse sees two names."""
        names: list[str] = given.get("served_model_name", [])
        if len(names) < 2:
            if len(given.get("api_key", [])) > 1:
                # The last of these may well be a key, which must not be shown or sent to the hub.
                self.error("name the model before --api-key, which takes several keys")
            self.error("name one model: a hub name or a folder")
        return names.pop()

    def _refuse_empty_variables(self) -> None:
        for variables in self._kind.secret_variables().values():
            for variable in variables:
                if variable in os.environ:
                    _refuse_empty_secret(variable, os.environ[variable], remedy="unset it")

    def _refuse_empty_secrets(self, given: Mapping[str, str | list[str]]) -> None:
        for name in self._kind.secret_variables():
            value = given.get(name, [])
            for secret in [value] if isinstance(value, str) else value:
                _refuse_empty_secret(self._kind.flag_name(name), secret, remedy="leave it out")


def _refuse_empty_secret(name: str, value: str, *, remedy: str) -> None:
    """Raises StartError if a secret is empty.

    An empty secret most likely comes from a variable that was not set, or from a template that was
    not filled in. Taking it to mean "no secret" would open the server without a word.
    """
    if not value.strip():
        raise StartError(f"{name} is empty. Give it a value that is not empty, or {remedy}.")
    if _URL_WITH_EMPTY_PASSWORD.fullmatch(value):
        raise StartError(f"{name} has an empty password. Fill it in, or remove it with its colon.")
