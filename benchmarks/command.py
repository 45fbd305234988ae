"""The flags that the benchmarks share, and how a benchmark starts and ends."""

import argparse
import json
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from benchmarks.servers import Server, kvrelay_server
from kvrelay.errors import StartError
from kvrelay.models.files import fetch_settings, fetch_weights
from kvrelay.models.reading import read_json

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The ways to run kvrelay that are measured, each with its flags for `kvrelay serve`.
MODES = {
    "disaggregated": ["--disaggregate", "always"],
    "default": [],
    "colocated": ["--prefill-workers", "0"],
}
_INTERRUPTED_STATUS = 130


def run(main: Callable[[], None]) -> None:
    """Runs a benchmark, and ends it without a traceback on a StartError or a signal."""
    # These signals become KeyboardInterrupt, so that the servers are stopped on the way out.
    for signum in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        main()
    except StartError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_STATUS)


def say(text: str) -> None:
    """Prints progress, which stays apart from the results on standard output."""
    print(text, file=sys.stderr, flush=True)


def assignment(text: str) -> tuple[str, str]:
    """Reads a flag's value of the form NAME=VALUE."""
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def validated(kind: Any) -> Callable[[str], object]:
    """Returns an argparse `type` that reads a pydantic type, such as PositiveInt."""

    def read(text: str) -> object:
        try:
            return TypeAdapter(kind).validate_python(text)
        except ValidationError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error.errors()[0]['msg']}") from None

    return read


positive_int = validated(PositiveInt)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a hub name or a folder (default %(default)s)"
    )
    _add_repeated_assignment(
        parser,
        "--shape",
        metavar="KEY=JSON",
        meaning="change a key of the model's config.json, and give it dummy weights",
    )
    parser.add_argument(
        "--flags",
        type=shlex.split,
        default=[],
        help="more flags for every kvrelay server, as in --flags='--kernels cpu-avx2'",
    )


def add_server_flags(parser: argparse.ArgumentParser, choices: list[str]) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--servers", nargs="*", choices=choices, default=choices, help="(default all)"
    )
    _add_repeated_assignment(
        parser,
        "--variant",
        metavar="NAME=FLAGS",
        meaning="one more kvrelay server, with these flags",
    )
    _add_repeated_assignment(
        parser,
        "--peer",
        metavar="NAME=COMMAND",
        meaning="another server, by a command that starts it on 127.0.0.1:{port}",
    )


def _add_repeated_assignment(
    parser: argparse.ArgumentParser, flag: str, *, metavar: str, meaning: str
) -> None:
    parser.add_argument(
        flag,
        type=assignment,
        action="append",
        default=[],
        metavar=metavar,
        help=f"{meaning}; may be repeated",
    )


@contextmanager
def model_folder(args: argparse.Namespace) -> Iterator[Path]:
    """Gives the model's folder, already downloaded, so that no timed start includes a download."""
    source = fetch_settings(args.model)
    if not args.shape:
        fetch_weights(args.model, source)
        yield source
        return
    config = _changed_config(source / "config.json", args.shape)
    with tempfile.TemporaryDirectory(prefix="kvrelay-shape-") as folder:
        if (source / "tokenizer.json").exists():
            shutil.copyfile(source / "tokenizer.json", Path(folder, "tokenizer.json"))
        else:
            copy_any_tokenizer(Path(folder))
        Path(folder, "config.json").write_text(json.dumps(config))
        yield Path(folder)


def copy_any_tokenizer(folder: Path) -> None:
    """Gives a model the default model's tokenizer. Prompts are token ids, so any will do."""
    shutil.copyfile(fetch_settings(DEFAULT_MODEL) / "tokenizer.json", folder / "tokenizer.json")


def _changed_config(path: Path, changes: list[tuple[str, str]]) -> dict[str, Any]:
    config = read_json(path)
    for key, value in changes:
        if key not in config:
            raise StartError(f"--shape: {path} has no key {key}.")
        try:
            config[key] = json.loads(value)
        except ValueError:
            raise StartError(f"--shape: {value!r} is not JSON.") from None
    return config


def model_name(args: argparse.Namespace) -> str:
    changes = [f"{key}={value}" for key, value in args.shape]
    return ", ".join([Path(args.model).absolute().name, *changes])


def engine_flags(args: argparse.Namespace) -> list[str]:
    """Returns the flags that every kvrelay server of this run gets."""
    dummy_weights = ["--load-format", "dummy"] if args.shape else []
    return [*dummy_weights, *args.flags]


def chosen_servers(args: argparse.Namespace, folder: Path) -> list[Server]:
    """Returns the servers that --servers, --variant and --peer name, in that order."""
    modes = [(mode, MODES[mode]) for mode in args.servers if mode in MODES]
    variants = [(name, shlex.split(flags)) for name, flags in args.variant]
    servers = [
        kvrelay_server(f"kvrelay {name}", folder, [*engine_flags(args), *flags])
        for name, flags in [*modes, *variants]
    ]
    for name, command in args.peer:
        if "{port}" not in command:
            raise StartError(f"--peer {name}: the command needs {{port}} where its port goes.")
        servers.append(Server(name, tuple(shlex.split(command))))
    names = [server.name for server in servers]
    for name in names:
        if names.count(name) > 1:
            raise StartError(f"Two servers are named {name}.")
    return servers
