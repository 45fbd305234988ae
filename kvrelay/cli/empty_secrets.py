"""Refuses empty secrets. One most likely comes from a variable that was not set, or from a template
that was not filled in, and taking it to mean "no secret" would open the server without a word.
"""

import argparse
import os
import re
from collections.abc import Collection
from pathlib import Path

from kvrelay.config.api import REDIS_URL_VARIABLE
from kvrelay.errors import StartError

_VARIABLES = {
    "--api-key": ("KVRELAY_API_KEY", "VLLM_API_KEY"),
    "--cluster-token": ("KVRELAY_CLUSTER_TOKEN",),
    "--redis-url": (REDIS_URL_VARIABLE,),
}
_URL_WITH_EMPTY_PASSWORD = re.compile(r"\w+://[^:@/]*:\s*@[^@]*")


def check_environment(flags: Collection[str]) -> None:
    """`flags` are those that the command has. Other commands' variables are left alone."""
    for flag in _VARIABLES.keys() & flags:
        for variable in _VARIABLES[flag]:
            if variable in os.environ:
                _check(variable, os.environ[variable], "unset it")


def check_arguments(args: argparse.Namespace, place: str) -> None:
    """`place` is where they were written, if that was a file."""
    for flag in _VARIABLES:
        given = getattr(args, flag.removeprefix("--").replace("-", "_"), None)
        for value in [given] if isinstance(given, str) else given or ():
            _check(place + flag, value, "leave it out")


def check_config_file(path: Path) -> None:
    """Finds a secret that is null or an empty list, which for other flags means the default."""
    import yaml

    from kvrelay.models.reading import read_text

    document = yaml.compose(read_text(path), yaml.SafeLoader)
    for key, value in document.value if document else ():
        flag = "--" + key.value.lstrip("-").replace("_", "-")
        if flag in _VARIABLES and (value.tag.endswith(":null") or not value.value):
            _check(f"{path}, line {key.start_mark.line + 1}: {flag}", "", "leave it out")


def _check(name: str, value: str, remedy: str) -> None:
    if not value.strip():
        raise StartError(f"{name} is empty. Give it a value that is not empty, or {remedy}.")
    if _URL_WITH_EMPTY_PASSWORD.fullmatch(value):
        raise StartError(f"{name} has an empty password. Fill it in, or remove it with its colon.")
