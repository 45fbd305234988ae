"""The command line."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from itertools import chain

from kvrelay.bench.flags import add_bench_flags, misuse
from kvrelay.cli.parser import Parser
from kvrelay.cli.vllm_flags import add_vllm_flags
from kvrelay.config.api import (
    REDIS_URL_VARIABLE,
    ClusterSecurity,
    GatewayOptions,
    PublicSecurity,
    RouterApiOptions,
    TextOptions,
)
from kvrelay.config.engine import EngineOptions
from kvrelay.config.faults import HangOptions, RoutingOptions, ShutdownOptions, WorkerOptions
from kvrelay.config.options import add_flags, number, whole
from kvrelay.config.parallel import ParallelOptions, RankOptions
from kvrelay.config.telemetry import LogOptions, MonitorOptions
from kvrelay.preflight.memory.hardware import named_gpus

DEFAULT_PORTS = {"--port": 8000, "--grpc-port": 50051}


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    words = list(sys.argv[1:] if argv is None else argv)
    root = Parser(prog="kvrelay", description="LLM serving with separate prefill and decode.")
    root.add_argument("--version", action="version", version=version("kvrelay"))
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, *_) in _COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary)
    name = root.parse_args(words[:1]).command
    parser = commands.choices[name]
    for add_group in _COMMANDS[name][1:]:
        add_group(parser)
    for kind in OPTIONS.get(name, ()):
        add_flags(parser, kind)
    if name in OPTIONS:
        text = "a YAML file of flags, by their long names; the command line wins"
        parser.add_argument("--config", metavar="FILE", help=text)
    if EngineOptions in OPTIONS.get(name, ()):
        add_vllm_flags(parser)
    args = parser.read(words[1:])
    args.command = name
    if name == "plan" and args.gpus and args.device == "cpu":
        parser.error("--gpus and --device cpu contradict each other")
    if "model_flag" in args:
        if not (args.model or args.model_flag) and len(getattr(args, "served_model_name", ())) > 1:
            args.model = args.served_model_name.pop()  # --served-model-name NAME MODEL
        if not (args.model or args.model_flag) and len(getattr(args, "api_key", ())) > 1:
            parser.error("name the model before --api-key, which takes several keys")
        if bool(args.model) == bool(args.model_flag):
            parser.error("name one model: a hub name or a folder")
        args.model = args.model or args.model_flag
    if "redis_url" in args and not (args.redis_url or getattr(args, "router", None)):
        args.redis_url = os.environ.get(REDIS_URL_VARIABLE) or None
    if args.command == "router" and not (args.redis_url or args.worker):
        parser.error("give --redis-url, or each worker's address with --worker")
    if args.command == "gateway" and bool(args.redis_url) == bool(args.router):
        parser.error("give either --redis-url or --router")
    if args.command == "bench" and (wrong := misuse(args)):
        parser.error(wrong)
    return args


def _address(text: str) -> str:
    if not re.fullmatch(r"[^/\s]+:\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return text


def _port(parser: argparse.ArgumentParser, flag: str, default: int, what: str) -> None:
    text = f"port for {what}; 0 picks a free one (default {default})"
    parser.add_argument(flag, type=whole(0, 65535), default=default, metavar="PORT", help=text)


def _model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same, as a flag")


def _network(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="where to listen (default 127.0.0.1)")
    text = f"redis://[:PASSWORD@]HOST:PORT, rediss:// or unix://PATH (or ${REDIS_URL_VARIABLE})"
    parser.add_argument("--redis-url", metavar="URL", help=text)


def _member(parser: argparse.ArgumentParser) -> None:
    text = "where others reach this service (default --host, or this machine's address for 0.0.0.0)"
    parser.add_argument("--advertise-host", metavar="HOST", help=text)


def _http(parser: argparse.ArgumentParser) -> None:
    _port(parser, "--port", DEFAULT_PORTS["--port"], "the OpenAI API")


def _grpc(parser: argparse.ArgumentParser) -> None:
    _port(parser, "--grpc-port", DEFAULT_PORTS["--grpc-port"], "the gRPC API")


def _serve(parser: argparse.ArgumentParser) -> None:
    add = partial(parser.add_argument, metavar="N")
    text = "0 is colocated serving (default 1, or 0 without a GPU or memory for one)"
    add("--prefill-workers", type=whole(0, 1024), help=text)
    add("--decode-workers", type=whole(1, 1024), help="workers that generate tokens (default 1)")
    text = "let a CPU worker use its neighbour's cores while those are idle (default on)"
    parser.add_argument(
        "--borrow-cores", action=argparse.BooleanOptionalAction, default=True, help=text
    )


def _imports(parser: argparse.ArgumentParser, default_s: float = 120) -> None:
    text = f"after which an import counts as hung (default {default_s:g})"
    parser.add_argument(
        "--import-timeout", type=number(0.1, 1e6), default=default_s, metavar="SECONDS", help=text
    )


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def _plan(parser: argparse.ArgumentParser) -> None:
    text = "plan for these cards, such as 8x141GB or 4xH100 (default: this machine)"
    parser.add_argument("--gpus", type=named_gpus, metavar="NxCARD", help=text)


def _doctor(parser: argparse.ArgumentParser) -> None:
    text = f"try this server (or ${REDIS_URL_VARIABLE}), and not a private one"
    parser.add_argument("--redis-url", metavar="URL", help=text)
    _imports(parser, default_s=30)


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
    add = partial(parser.add_argument_group("A worker on several hosts").add_argument, metavar="N")
    add("--nnodes", type=whole(), default=1, help="hosts that its ranks are spread over")
    add("--node-rank", type=whole(0), default=0, help="which of them this is; 0 serves")
    add("--master-addr", default="127.0.0.1", metavar="HOST", help="where node 0 is")
    add("--master-port", type=whole(1, 65535), default=29501, help="(default %(default)s)")


def _decode(parser: argparse.ArgumentParser) -> None:
    text = "take no KV from prefill workers, and do not start NIXL"
    parser.add_argument("--colocated", action="store_true", help=text)


def _chat(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="the server (default %(default)s)")
    add("--model-name", "--model", metavar="NAME", help="default: the first in /v1/models")
    add("--api-key", metavar="KEY", help="the server's key (or $KVRELAY_API_KEY)")
    add("--system-prompt", metavar="TEXT", help="a system message to begin with")
    add("--max-tokens", type=whole(), metavar="N", help="the longest reply")
    add("-q", "--quick", metavar="MESSAGE", help="answer this one message, and exit")


def _status(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="a gateway (default %(default)s)")
    add("--api-key", metavar="KEY", help="if the server has one (or $KVRELAY_API_KEY)")
    add("--watch", action="store_true", help="look again every second, until Ctrl-C")
    add("--json", action="store_true", help="print JSON; with --watch, one line a look")


def _probe(parser: argparse.ArgumentParser) -> None:
    text = "a gateway's URL, or HOST:PORT of a router or a worker"
    parser.add_argument("target", metavar="TARGET", help=text)


# The options that each service takes. `serve` takes them all, and hands each child its own.
_WORKER = (
    EngineOptions,
    RankOptions,
    TextOptions,
    HangOptions,
    ShutdownOptions,
    LogOptions,
    ClusterSecurity,
)
OPTIONS: dict[str, tuple[type, ...]] = {
    "router": (
        RoutingOptions,
        HangOptions,
        ShutdownOptions,
        RouterApiOptions,
        LogOptions,
        MonitorOptions,
        PublicSecurity,
        ClusterSecurity,
    ),
    "gateway": (GatewayOptions, ShutdownOptions, LogOptions, PublicSecurity),
    "prefill": _WORKER,
    "decode": (*_WORKER, WorkerOptions),
}
SERVICES = tuple(OPTIONS)
OPTIONS["serve"] = tuple(
    ParallelOptions if kind is RankOptions else kind
    for kind in dict.fromkeys(chain(_WORKER, *OPTIONS.values()))
)
OPTIONS["plan"] = OPTIONS["serve"]
_SERVE = (_model, _network, _http, _grpc, _serve, _imports)

_COMMANDS: dict[str, tuple[str, *tuple[Callable[[argparse.ArgumentParser], None], ...]]] = {
    "serve": ("Run a whole cluster on this host.", *_SERVE),
    "plan": ("Say whether `serve` would fit, and if not, what would.", _plan, _json, *_SERVE),
    "doctor": ("Check this environment.", _json, _doctor),
    "router": ("Run one router: the gRPC API.", _network, _member, _grpc, _router),
    "gateway": ("Run one gateway: the OpenAI API.", _network, _http, _gateway),
    "prefill": ("Run one prefill worker.", _model, _network, _member, _worker, _imports),
    "decode": ("Run one decode worker.", _model, _network, _member, _worker, _decode, _imports),
    "chat": ("Talk to a running server.", _chat),
    "status": ("Show a running cluster's workers and pools.", _status),
    "probe": ("Exit with 0 if one service is ready, and else with 1.", _probe),
    "bench": ("Measure any OpenAI-compatible server.", add_bench_flags),
}
