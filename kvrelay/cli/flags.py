"""The subcommands, and `parse`, which turns a command line into the config of one of them.

Everything is imported by name when it is needed, so that `kvrelay --help` is quick, and so that
`main` can probe pydantic before this process imports it.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from kvrelay.cli.usage import UsageParser

if TYPE_CHECKING:
    from kvrelay.cli.parser import CommandParser
    from kvrelay.config.options import CommandConfig


@dataclass(frozen=True)
class Command:
    summary: str
    config_class: str  # MODULE:NAME
    function: str  # MODULE:NAME, which is called with the config
    parser_class: str = "kvrelay.cli.parser:CommandParser"


COMMANDS = {
    "serve": Command(
        "Run a whole cluster on this host.",
        "kvrelay.config.commands:ServeConfig",
        "kvrelay.cli.serve:serve",
    ),
    "plan": Command(
        "Say whether `serve` would fit, and if not, what would.",
        "kvrelay.config.commands:PlanConfig",
        "kvrelay.cli.plan:plan",
    ),
    "doctor": Command(
        "Check this environment.",
        "kvrelay.config.commands:DoctorConfig",
        "kvrelay.cli.doctor:doctor",
    ),
    "router": Command(
        "Run one router: the gRPC API.",
        "kvrelay.config.commands:RouterConfig",
        "kvrelay.cli.service:router",
    ),
    "gateway": Command(
        "Run one gateway: the OpenAI API.",
        "kvrelay.config.commands:GatewayConfig",
        "kvrelay.cli.service:gateway",
    ),
    "prefill": Command(
        "Run one prefill worker.",
        "kvrelay.config.commands:PrefillConfig",
        "kvrelay.cli.service:worker",
    ),
    "decode": Command(
        "Run one decode worker.",
        "kvrelay.config.commands:DecodeConfig",
        "kvrelay.cli.service:worker",
    ),
    "chat": Command(
        "Talk to a running server.",
        "kvrelay.config.commands:ChatConfig",
        "kvrelay.cli.chat:chat",
    ),
    "run-batch": Command(
        "Answer a file of requests in OpenAI's batch format.",
        "kvrelay.batch.flags:BatchConfig",
        "kvrelay.cli.run_batch:run_batch",
        "kvrelay.cli.batch_parser:BatchParser",
    ),
    "status": Command(
        "Show a running cluster's workers, KV tiers and audits.",
        "kvrelay.config.commands:StatusConfig",
        "kvrelay.cli.status:status",
    ),
    "probe": Command(
        "Exit with 0 if one service is ready, and else with 1.",
        "kvrelay.config.commands:ProbeConfig",
        "kvrelay.cli.probe:probe",
    ),
    "bench": Command(
        "Measure any OpenAI-compatible server.",
        "kvrelay.bench.flags:BenchConfig",
        "kvrelay.bench.command:bench",
    ),
}


def parse(argv: Sequence[str] | None = None) -> "CommandConfig":
    """Returns the config of the command that `argv` names. Exits with 2 on wrong usage."""
    words = list(sys.argv[1:] if argv is None else argv)
    name = _command_name(words)
    command = COMMANDS[name]
    parser_class: type[CommandParser] = resolve_name(command.parser_class)
    parser = parser_class(resolve_name(command.config_class), command.summary)
    return parser.read(words[1:])


def _command_name(words: Sequence[str]) -> str:
    """Returns the first word if it is a command, and otherwise answers it and exits."""
    if words and words[0] in COMMANDS:
        return words[0]

    from importlib.metadata import version

    root = UsageParser(prog="kvrelay", description="LLM serving with separate prefill and decode.")
    root.add_argument("--version", action="version", version=version("kvrelay"))
    subparsers = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.summary)
    return str(root.parse_args(words[:1]).command)
