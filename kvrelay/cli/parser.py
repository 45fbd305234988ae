"""Reads a command's flags as vLLM does: with dashes or underscores, and from --config."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from kvrelay.cli import empty_secrets
from kvrelay.errors import StartError
from kvrelay.preflight.environment.fatal_log import write_termination_log


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)
        self._place = ""  # in the file that is being read

    def error(self, message: str) -> NoReturn:
        write_termination_log(f"{self.prog}: {self._place}{message}")
        self.exit(2, f"{self.prog}: {self._place}{message}\nSee: {self.prog} --help\n")

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """The command line wins over the file. `notices` are lines for the user, by flag."""
        words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), w) for w in words]
        args = self._read(words, argparse.Namespace(notices={}))
        empty_secrets.check_environment(self._option_string_actions)
        empty_secrets.check_arguments(args, place="")
        if not getattr(args, "config", None):
            return args
        from kvrelay.cli.config_file import read_config  # YAML is seldom needed

        base = argparse.Namespace(notices={})
        try:
            for place, entry in read_config(Path(args.config), self._option_string_actions):
                self._place = f"{place}: "
                self._read(entry, base)
                empty_secrets.check_arguments(base, self._place)
                self._place = ""
            empty_secrets.check_config_file(Path(args.config))
        except StartError as error:
            self._place = ""  # the message has it
            self.error(str(error))
        # Neither of these would be replaced: a list grows, and a model has two spellings.
        for name, value in vars(args).items():
            if value and isinstance(self.get_default(name), list):
                setattr(base, name, [])
        if getattr(args, "model", None):
            base.model_flag = None
        return self._read(words, base)

    def _read(self, words: Sequence[str], args: argparse.Namespace) -> argparse.Namespace:
        args, unknown = self.parse_known_args(words, args)
        # Values are not repeated, since the one after a mistyped flag may be a key.
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            from kvrelay.cli.config_file import unknown_flag

            self.error(unknown_flag(flags[0], self._option_string_actions))
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return args
