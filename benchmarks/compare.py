"""Measures the machine's ceilings, then kvrelay, transformers and any peers, in turns.

A peer named NAME:WORKLOAD,... runs only those workloads, so that one peer can have several tunings.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import uvloop
from pydantic import PositiveInt

from benchmarks import command, report
from benchmarks.arithmetic import limits
from benchmarks.ceilings import machine, measure_ceilings
from benchmarks.results import Results, ServerResults
from benchmarks.servers import Server, running
from benchmarks.texts import TEXT_WORKLOADS
from kvrelay.bench.workloads import WORKLOADS, Figures
from kvrelay.errors import StartError
from kvrelay.models.registry import describe_model

_TRANSFORMERS = "transformers"
_ALL_WORKLOADS = [*WORKLOADS, *TEXT_WORKLOADS]


async def measure(server: Server, workloads: list[str]) -> Figures:
    async with running(server) as started:
        target, figures = started.target, {"server.start_s": started.start_s}
        await target.send(512, 8)
        for name in workloads:
            before = await target.kv_bytes_received()
            if name in WORKLOADS:
                run = await WORKLOADS[name](target.send)
            else:
                run = await TEXT_WORKLOADS[name](target)
            after = await target.kv_bytes_received()
            if before is not None and after is not None:
                run["kv_received_mb"] = (after - before) / 1e6
            figures |= {f"{name}.{figure}": value for figure, value in run.items()}
        return figures | {"server.pss_gb": started.pss_bytes() / 1e9}


def measure_transformers(folder: Path, workloads: list[str]) -> Figures:
    program = [sys.executable, "-m", "benchmarks.generate", str(folder), str(time.monotonic())]
    ended = subprocess.run([*program, *workloads], capture_output=True, text=True)
    if ended.returncode:
        raise StartError(f"transformers failed:\n{ended.stderr[-3000:]}")
    figures: Figures = json.loads(ended.stdout.splitlines()[-1])
    return figures


def _turns(
    args: argparse.Namespace, folder: Path
) -> Iterator[tuple[str, ServerResults, partial[Figures]]]:
    for server in command.chosen_servers(args, folder):
        name, _, listed = server.name.partition(":")
        if unknown := set(listed.split(",")) - {"", *_ALL_WORKLOADS}:
            raise StartError(f"{server.name}: there is no workload {min(unknown)}.")
        workloads = [w for w in args.workloads if not listed or w in listed.split(",")]
        if workloads:
            entrant = ServerResults(flags=None if server.flags is None else list(server.flags))
            yield name, entrant, partial(lambda s, w: uvloop.run(measure(s, w)), server, workloads)
    if _TRANSFORMERS in args.servers and not args.shape:  # a shape has no weights for it to load
        yield _TRANSFORMERS, ServerResults(), partial(measure_transformers, folder, args.workloads)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_server_flags(parser, [*command.MODES, _TRANSFORMERS])
    add = parser.add_argument
    text = "(default the first four)"
    add("--workloads", nargs="+", choices=_ALL_WORKLOADS, default=list(WORKLOADS), help=text)
    add("--rounds", type=command.validated(PositiveInt), default=3, help="(default %(default)s)")
    add("--against", metavar="NAME", help="also give ratios to this server")
    add("--march", default="native", help="the instruction set of the ceilings, as for cc")
    text = "write STEM.json and STEM.svg (default %(default)s)"
    add("--out", type=Path, default=Path("build/bench"), metavar="STEM", help=text)
    return parser.parse_args()


def main() -> None:
    args = _parse()
    with command.model_folder(args) as folder:
        turns = list(_turns(args, folder))
        entrants = {name: entrant for name, entrant, _ in turns}
        if not entrants:
            raise StartError("There is no server to measure.")
        if args.against and args.against not in entrants:
            raise StartError(f"There is no {args.against}. There are: {', '.join(entrants)}.")
        model, ceilings = describe_model(folder), measure_ceilings(args.march)
        command.say(f"Ceilings: {ceilings}")
        results = Results(
            machine=machine(),
            model=command.model_name(args),
            ceilings=ceilings,
            limits=limits(model, ceilings),
            servers=entrants,
        )
        report.write(results, args.out)
        failures = 0
        for number in range(1, args.rounds + 1):
            for name, _, take_turn in turns:
                began_s = time.monotonic()
                try:
                    figures = take_turn()
                except StartError as error:  # the other servers' turns are still worth having
                    command.say(str(error))
                    failures += 1
                    continue
                for key, value in figures.items():
                    results.servers[name].figures.setdefault(key, []).append(value)
                report.write(results, args.out)
                brief = ", ".join(f"{k} {v:.4g}" for k, v in figures.items() if "kv_" not in k)
                command.say(f"Round {number}, {name}, {time.monotonic() - began_s:.0f} s: {brief}")
            # A shared host has good and bad minutes, and a limit must hold for the good ones.
            results.ceilings = results.ceilings.raised_to(measure_ceilings(args.march))
            results.limits = limits(model, results.ceilings)
            report.write(results, args.out)
    print(report.table(results, args.against))
    print(f"Wrote {args.out}.json and {args.out}.svg")
    if failures:
        raise StartError(f"{failures} of {args.rounds * len(turns)} turns failed: see above.")


if __name__ == "__main__":
    command.run(main)
