"""The command line."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from importlib.metadata import version
from typing import Any, NoReturn

from kvrelay.bench.workloads import WORKLOADS
from kvrelay.kernels.choice import NATIVE, REFERENCE
from kvrelay.options import EngineOptions


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee: {self.prog} --help\n")


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    root = _Parser(prog="kvrelay", description="LLM serving with separate prefill and decode.")
    root.add_argument("--version", action="version", version=version("kvrelay"))
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, *groups) in _COMMANDS.items():
        parser = commands.add_parser(name, help=summary, description=summary)
        for add_flags in groups:
            add_flags(parser)
    args, unknown = root.parse_known_args(argv)
    parser = commands.choices[args.command]
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if "model_flag" in args:
        if bool(args.model) == bool(args.model_flag):
            parser.error("name one model: a hub name or a folder")
        args.model = args.model or args.model_flag
    if args.command == "router" and not (args.redis_url or args.worker):
        parser.error("give --redis-url, or each worker's address with --worker")
    if args.command == "gateway" and bool(args.redis_url) == bool(args.router):
        parser.error("give either --redis-url or --router")
    return args


def engine_options(args: argparse.Namespace) -> EngineOptions:
    return EngineOptions(
        **{field.name: getattr(args, field.name) for field in fields(EngineOptions)}
    )


def engine_flags(options: EngineOptions) -> list[str]:
    """The inverse of engine_options."""
    flags = []
    for name, value in asdict(options).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            flags.append(f"--{flag}={value}")
    return flags


def _whole(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number in {least}..{most}")
        return int(text)

    return convert


def _address(text: str) -> str:
    if not re.fullmatch(r"[^/\s]+:\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return text


def _number(parser: Any, flag: str, default: int | None, text: str, least: int = 1) -> None:
    shown = "" if default is None else f" (default {default})"
    parser.add_argument(flag, type=_whole(least), default=default, metavar="N", help=text + shown)


def _port(parser: argparse.ArgumentParser, flag: str, default: int, what: str) -> None:
    text = f"port for {what}; 0 picks a free one (default {default})"
    parser.add_argument(flag, type=_whole(0, 65535), default=default, metavar="PORT", help=text)


def _engine(parser: argparse.ArgumentParser) -> None:
    defaults = EngineOptions()
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same, as a flag")
    group = parser.add_argument_group("engine")
    add = group.add_argument
    add("--served-model-name", metavar="NAME", help="the name in the API (default MODEL)")
    add("--dtype", choices=["auto", "bfloat16", "float32"], default="auto", help="auto is bfloat16")
    add("--device", choices=["auto", "cpu"], default="auto", help="auto is the CPU")
    add("--kernels", choices=["auto", *NATIVE, REFERENCE], default="auto", help="auto: the fastest")
    _number(group, "--kv-cache-tokens", None, "size of each worker's pool (default: by memory)")
    _number(group, "--max-model-len", None, "most tokens in a prompt and its reply", least=2)
    _number(group, "--max-num-seqs", defaults.max_num_seqs, "most running requests on a worker")
    _number(
        group, "--max-num-batched-tokens", defaults.max_num_batched_tokens, "most tokens in a step"
    )
    add(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        default=defaults.enable_prefix_caching,
        help="reuse the KV of prompts that begin alike",
    )


def _network(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="where to listen (default 127.0.0.1)")
    parser.add_argument("--redis-url", metavar="URL", help="redis://HOST:PORT or unix://PATH")


def _member(parser: argparse.ArgumentParser) -> None:
    text = "where others reach this service (default --host, or this machine's address for 0.0.0.0)"
    parser.add_argument("--advertise-host", metavar="HOST", help=text)


def _http(parser: argparse.ArgumentParser) -> None:
    _port(parser, "--port", 8000, "the OpenAI API")


def _routing(parser: argparse.ArgumentParser) -> None:
    _port(parser, "--grpc-port", 50051, "the gRPC API")
    parser.add_argument(
        "--disaggregate",
        choices=["auto", "always"],
        default="auto",
        help="auto lets a decode worker finish a prompt that it mostly holds",
    )


def _serve(parser: argparse.ArgumentParser) -> None:
    _number(parser, "--prefill-workers", 1, "0 is colocated serving", least=0)
    _number(parser, "--decode-workers", 1, "workers that generate tokens")


def _router(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--worker",
        type=_address,
        action="append",
        default=[],
        metavar="HOST:PORT",
        help="a worker to use without Redis; may be repeated",
    )


def _gateway(parser: argparse.ArgumentParser) -> None:
    text = "the router to use without Redis"
    parser.add_argument("--router", type=_address, metavar="HOST:PORT", help=text)


def _worker(parser: argparse.ArgumentParser) -> None:
    _port(parser, "--grpc-port", 0, "routers and other workers")


def _decode(parser: argparse.ArgumentParser) -> None:
    text = "take no KV from prefill workers, and do not start NIXL"
    parser.add_argument("--colocated", action="store_true", help=text)


def _bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="the server (default %(default)s)")
    add("--model", help="the name to ask for (default: the first in /v1/models)")
    add(
        "--workload", choices=list(WORKLOADS), action="append", help="may be repeated (default all)"
    )
    _number(parser, "--repeat", 1, "runs of each workload, of which the median is shown")
    add("--json", action="store_true", help="print every run as JSON")


_COMMANDS: dict[str, tuple[str, *tuple[Callable[[argparse.ArgumentParser], None], ...]]] = {
    "serve": ("Run a whole cluster on this host.", _engine, _network, _http, _routing, _serve),
    "router": ("Run one router: the gRPC API.", _network, _member, _routing, _router),
    "gateway": ("Run one gateway: the OpenAI API.", _network, _http, _gateway),
    "prefill": ("Run one prefill worker.", _engine, _network, _member, _worker),
    "decode": ("Run one decode worker.", _engine, _network, _member, _worker, _decode),
    "bench": ("Measure any OpenAI-compatible server.", _bench),
}
