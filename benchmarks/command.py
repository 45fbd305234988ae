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

from pydantic import TypeAdapter, ValidationError

from benchmarks.servers import Server, kvrelay_server
from kvrelay.errors import StartError
from kvrelay.models.files import fetch_settings, fetch_weights
from kvrelay.models.reading import read_json

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = {
    "disaggregated": ["--disaggregate", "always"],
    "default": [],
    "colocated": ["--prefill-workers", "0"],
}


def run(main: Callable[[], None]) -> None:
    for signum in (signal.SIGTERM, signal.SIGHUP):  # so that the servers are stopped
        signal.signal(signum, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        main()
    except StartError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def validated(kind: object) -> Callable[[str], object]:
    """Returns an argparse `type` that reads a pydantic type, such as PositiveInt."""

    def read(text: str) -> object:
        try:
            return TypeAdapter(kind).validate_python(text)
        except ValidationError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error.errors()[0]['msg']}") from None

    return read


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default %(default)s)")
    text = "change a key of the model's config.json, and give it dummy weights; may be repeated"
    add("--shape", type=assignment, action="append", default=[], metavar="KEY=JSON", help=text)
    text = "more flags for every kvrelay server, as in --flags='--kernels cpu-avx2'"
    add("--flags", type=shlex.split, default=[], help=text)


def add_server_flags(parser: argparse.ArgumentParser, choices: list[str]) -> None:
    add_model_flags(parser)
    add = parser.add_argument
    add("--servers", nargs="*", choices=choices, default=choices, help="(default all)")
    text = "one more kvrelay server, with these flags; may be repeated"
    add("--variant", type=assignment, action="append", default=[], metavar="NAME=FLAGS", help=text)
    text = "another server, by a command that starts it on 127.0.0.1:{port}; may be repeated"
    add("--peer", type=assignment, action="append", default=[], metavar="NAME=COMMAND", help=text)


@contextmanager
def model_folder(args: argparse.Namespace) -> Iterator[Path]:
    """Downloads the model first, so that no start is timed with a download in it."""
    source = fetch_settings(args.model)
    if not args.shape:
        fetch_weights(args.model, source)
        yield source
        return
    config = read_json(source / "config.json")
    for key, value in args.shape:
        if key not in config:
            raise StartError(f"--shape: {source / 'config.json'} has no key {key}.")
        try:
            config[key] = json.loads(value)
        except ValueError:
            raise StartError(f"--shape: {value!r} is not JSON.") from None
    # Prompts are token ids, so any tokenizer will do for a shape that has none.
    texts = source if (source / "tokenizer.json").exists() else fetch_settings(DEFAULT_MODEL)
    with tempfile.TemporaryDirectory(prefix="kvrelay-shape-") as folder:
        shutil.copyfile(texts / "tokenizer.json", Path(folder, "tokenizer.json"))
        Path(folder, "config.json").write_text(json.dumps(config))
        yield Path(folder)


def model_name(args: argparse.Namespace) -> str:
    return ", ".join([Path(args.model).absolute().name, *map("=".join, args.shape)])


def engine_flags(args: argparse.Namespace) -> list[str]:
    return [*(["--load-format", "dummy"] if args.shape else []), *args.flags]


def chosen_servers(args: argparse.Namespace, folder: Path) -> list[Server]:
    ours = [(mode, MODES[mode]) for mode in args.servers if mode in MODES]
    ours += [(name, shlex.split(flags)) for name, flags in args.variant]
    servers = [
        kvrelay_server(f"kvrelay {name}", folder, [*engine_flags(args), *flags])
        for name, flags in ours
    ]
    for name, command in args.peer:
        if "{port}" not in command:
            raise StartError(f"--peer {name}: the command needs {{port}} where its port goes.")
        servers.append(Server(name, tuple(shlex.split(command))))
    names = [server.name for server in servers]
    if twice := [name for name in names if names.count(name) > 1]:
        raise StartError(f"Two servers are named {twice[0]}.")
    return servers
