"""Measures the machine's ceilings, then kvrelay, transformers and any peers, in turns.

A peer named NAME:WORKLOAD,... runs only those workloads, so that one peer can have several tunings.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvloop

from benchmarks import command, report
from benchmarks.arithmetic import limits
from benchmarks.ceilings import describe_machine, measure_ceilings
from benchmarks.results import Results, ServerResults
from benchmarks.servers import Server, running
from benchmarks.texts import TEXT_WORKLOADS
from kvrelay.bench.target import Target
from kvrelay.bench.workloads import WORKLOADS, Figures
from kvrelay.errors import StartError
from kvrelay.models.registry import describe_model

_TRANSFORMERS = "transformers"
_ALL_WORKLOADS = [*WORKLOADS, *TEXT_WORKLOADS]
_ERROR_TAIL_CHARACTERS = 3000


@dataclass(frozen=True)
class _Turn:
    """One server's part of a round. A peer with several tunings has a turn for each."""

    name: str
    flags: list[str] | None  # of `kvrelay serve`, or None for a peer
    measure: Callable[[], Figures]


def measure_server(server: Server, workloads: list[str]) -> Figures:
    return uvloop.run(_measure_server(server, workloads))


async def _measure_server(server: Server, workloads: list[str]) -> Figures:
    async with running(server) as started:
        figures = {"server.start_s": started.start_s}
        await started.warm_up()
        for workload in workloads:
            for name, value in (await _run_workload(workload, started.target)).items():
                figures[f"{workload}.{name}"] = value
        figures["server.pss_gb"] = started.pss_bytes() / 1e9
        return figures


async def _run_workload(name: str, target: Target) -> Figures:
    kv_bytes_before = await target.kv_bytes_received()
    if name in WORKLOADS:
        figures = await WORKLOADS[name](target.send)
    else:
        figures = await TEXT_WORKLOADS[name](target)
    kv_bytes_after = await target.kv_bytes_received()
    if kv_bytes_before is not None and kv_bytes_after is not None:
        figures["kv_received_mb"] = (kv_bytes_after - kv_bytes_before) / 1e6
    return figures


def measure_transformers(folder: Path, workloads: list[str]) -> Figures:
    """Runs transformers in a new process, so that its start and its memory are its own."""
    program = [sys.executable, "-m", "benchmarks.generate", str(folder), str(time.monotonic())]
    ended = subprocess.run([*program, *workloads], capture_output=True, text=True)
    if ended.returncode:
        raise StartError(f"transformers failed:\n{ended.stderr[-_ERROR_TAIL_CHARACTERS:]}")
    figures: Figures = json.loads(ended.stdout.splitlines()[-1])
    return figures


def _plan_turns(args: argparse.Namespace, folder: Path) -> list[_Turn]:
    turns = []
    for server in command.chosen_servers(args, folder):
        name, _, suffix = server.name.partition(":")
        allowed = suffix.split(",") if suffix else _ALL_WORKLOADS
        if unknown := set(allowed) - {"", *_ALL_WORKLOADS}:
            raise StartError(f"{server.name}: there is no workload {min(unknown)}.")
        workloads = [workload for workload in args.workloads if workload in allowed]
        if workloads:
            flags = None if server.flags is None else list(server.flags)
            turns.append(_Turn(name, flags, partial(measure_server, server, workloads)))
    has_real_weights = not args.shape
    if _TRANSFORMERS in args.servers and has_real_weights:
        measure = partial(measure_transformers, folder, args.workloads)
        turns.append(_Turn(_TRANSFORMERS, flags=None, measure=measure))
    return turns


def _take_turn(turn: _Turn, round_number: int, results: Results) -> None:
    """Measures one server, and adds its figures to `results`."""
    began_s = time.monotonic()
    figures = turn.measure()
    took_s = time.monotonic() - began_s
    for key, value in figures.items():
        results.servers[turn.name].figures.setdefault(key, []).append(value)
    summary = ", ".join(f"{key} {value:.4g}" for key, value in figures.items() if "kv_" not in key)
    command.say(f"Round {round_number}, {turn.name}, {took_s:.0f} s: {summary}")


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_server_flags(parser, [*command.MODES, _TRANSFORMERS])
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=_ALL_WORKLOADS,
        default=list(WORKLOADS),
        help="(default the first four)",
    )
    parser.add_argument(
        "--rounds", type=command.positive_int, default=3, help="(default %(default)s)"
    )
    parser.add_argument("--against", metavar="NAME", help="also give ratios to this server")
    parser.add_argument(
        "--march", default="native", help="the instruction set of the ceilings, as for cc"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/bench"),
        metavar="STEM",
        help="write STEM.json and STEM.svg (default %(default)s)",
    )
    return parser.parse_args()


def main() -> None:
    args = _parse_flags()
    with command.model_folder(args) as folder:
        turns = _plan_turns(args, folder)
        servers = {turn.name: ServerResults(flags=turn.flags) for turn in turns}
        if not servers:
            raise StartError("There is no server to measure.")
        if args.against and args.against not in servers:
            raise StartError(f"There is no {args.against}. There are: {', '.join(servers)}.")

        model = describe_model(folder)
        ceilings = measure_ceilings(args.march)
        command.say(f"Ceilings: {ceilings}")
        results = Results(
            machine=describe_machine(),
            model=command.model_name(args),
            ceilings=ceilings,
            limits=limits(model, ceilings),
            servers=servers,
        )
        report.write(results, args.out)

        failures = 0
        for round_number in range(1, args.rounds + 1):
            for turn in turns:
                try:
                    _take_turn(turn, round_number, results)
                except StartError as error:  # The other servers' figures are still worth having.
                    command.say(str(error))
                    failures += 1
                report.write(results, args.out)
            # A shared host's speed varies, and a limit must hold even when the host is fastest.
            results.ceilings = results.ceilings.raised_to(measure_ceilings(args.march))
            results.limits = limits(model, results.ceilings)
            report.write(results, args.out)

    print(report.table(results, args.against))
    print(f"Wrote {args.out}.json and {args.out}.svg")
    if failures:
        raise StartError(f"{failures} of {args.rounds * len(turns)} turns failed: see above.")


if __name__ == "__main__":
    command.run(main)
