"""Measures what both tiers and the default audits cost when no prompt is ever seen again.

Two servers, one with them and one with neither, take turns at the same load of random prompts. The
pools and the tiers are small, so that all of them evict throughout.
"""

import argparse
import asyncio
import math
import os
import statistics
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import psutil
import uvloop
from pydantic import Field

from benchmarks import command
from benchmarks.arithmetic import kv_bytes
from benchmarks.servers import RunningServer, cpu_s, kvrelay_server, running, thread_cpu_s
from benchmarks.tier_counts import GIB, by_tier, describe, read_cluster, wait_for_writes
from kvrelay.bench.workloads import throughput
from kvrelay.errors import StartError
from kvrelay.models.registry import describe_model

_TARGET_COST = 0.03
_LEAST_TELLING_PAIRS = 10  # With fewer, the estimate of the noise is itself too noisy.
_WARM_UP_RUNS = 2  # They fill the pools and the tiers.
_POOL_RUNS = 1.25  # A pool holds the KV of this many runs.
_TIER_RUNS = 2
_STEP_HELPER = "step-helper"  # the name of the CPU kernels' further threads


@dataclass(frozen=True)
class Load:
    """Equal requests that are sent at once."""

    streams: int
    prompt_tokens: int
    reply_tokens: int

    @property
    def tokens(self) -> int:
        return self.streams * (self.prompt_tokens + self.reply_tokens)


# These are the requests of the `batch` workload, and as many as it has in flight.
_FULL_LOAD = Load(streams=16, prompt_tokens=256, reply_tokens=128)
_QUICK_LOAD = Load(streams=4, prompt_tokens=256, reply_tokens=8)


@dataclass(frozen=True)
class Run:
    tokens_per_s: float
    cpu_s: Counter[str]  # by what spent it


class WorkerClock:
    """Measures a worker's CPU time from now on, by kind of thread."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._began_s = cpu_s(pid)
        self._threads_began_s = self._threads_s()

    def spent_s(self) -> dict[str, float]:
        total_s = cpu_s(self._pid) - self._began_s
        threads_s = self._threads_s()
        threads_s.subtract(self._threads_began_s)
        loop_s = threads_s.pop(str(self._pid))
        helpers_s = threads_s.pop(_STEP_HELPER, 0)
        # Python's threads have no names in Linux, but the one that runs the steps is the busiest.
        steps_s = max(threads_s.values()) + helpers_s
        return {"steps": steps_s, "event loop": loop_s, "other threads": total_s - steps_s - loop_s}

    def _threads_s(self) -> Counter[str]:
        """The keys are the threads' ids, but the step helpers count as one."""
        threads_s: Counter[str] = Counter()
        for task in Path(f"/proc/{self._pid}/task").iterdir():
            with suppress(OSError):  # The thread has ended.
                is_helper = (task / "comm").read_text().strip() == _STEP_HELPER
                key = _STEP_HELPER if is_helper else task.name
                threads_s[key] += thread_cpu_s(self._pid, int(task.name))
        return threads_s


def totals_so_far_s(server: RunningServer) -> Counter[str]:
    machine = psutil.cpu_times()
    busy_s = machine.user + machine.nice + machine.system + machine.irq + machine.softirq
    services_s = sum(cpu_s(process.pid) for process in server.processes())
    return Counter({"all services": services_s, "the whole machine": busy_s})


async def measure_run(server: RunningServer, load: Load, disk_folder: Path) -> Run:
    """The CPU time includes the writes that outlast the run, which must not burden the next."""
    workers = read_cluster(server.url)["workers"]
    clocks = [(worker["role"], WorkerClock(worker["pid"])) for worker in workers]
    totals_before_s = totals_so_far_s(server)
    requests = [
        server.target.send(load.prompt_tokens, load.reply_tokens) for _ in range(load.streams)
    ]
    timings = await asyncio.gather(*requests)
    wait_for_writes(server.url)
    _write_out(disk_folder)

    spent_s: Counter[str] = Counter()
    for role, clock in clocks:
        spent_s.update({f"{role}: {kind}": time_s for kind, time_s in clock.spent_s().items()})
    spent_s.update(totals_so_far_s(server))
    spent_s.subtract(totals_before_s)
    return Run(throughput(timings), spent_s)


def _write_out(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with suppress(FileNotFoundError), path.open("rb") as file:
            os.fsync(file.fileno())


def _check_that_tiers_only_stored(server: RunningServer) -> str:
    """Returns what the tiers and the audits did, in words."""
    cluster = read_cluster(server.url)
    hits = by_tier(cluster["workers"], "hits")
    written = by_tier(cluster["workers"], "bytes_written")
    if hits.total():
        raise StartError(f"Nothing should have hit, but these pages did: {describe(hits)}.")
    if not (written["host"] and written["disk"]):
        raise StartError(f"A tier stored nothing. These bytes were written: {describe(written)}.")
    audits = cluster["audits"]
    return (
        f"Nothing hit. {written['host'] / 1e6:,.0f} MB went to host memory and "
        f"{written['disk'] / 1e6:,.0f} MB to disk. Failed copies: "
        f"{describe(by_tier(cluster['workers'], 'failures'))}. At --audit-fraction "
        f"{audits['fraction']:g}, {audits['matched'] + audits['mismatched']} replies were audited."
    )


async def measure(
    model: Path, flags: list[str], load: Load, pairs: int
) -> tuple[list[Run], list[Run]]:
    """Returns the runs without tiers, and those with them."""
    tier_gib = kv_bytes(describe_model(model), _TIER_RUNS * load.tokens) / GIB
    flags = [f"--kv-cache-tokens={int(_POOL_RUNS * load.tokens)}", *flags]
    plain_runs: list[Run] = []
    tiered_runs: list[Run] = []
    with tempfile.TemporaryDirectory(prefix="kvrelay-pages-") as folder:
        tier_flags = [
            f"--kv-offloading-size={tier_gib}",
            f"--kv-disk-cache={folder}",
            f"--kv-disk-cache-size={tier_gib}",
        ]
        async with (
            running(kvrelay_server("without", model, [*flags, "--audit-fraction=0"])) as plain,
            running(kvrelay_server("with tiers", model, [*flags, *tier_flags])) as tiered,
        ):
            turns = [(plain, plain_runs), (tiered, tiered_runs)]
            for pair in range(_WARM_UP_RUNS + pairs):
                command.say(f"Pair {pair + 1} of {_WARM_UP_RUNS + pairs}")
                for server, runs in turns:
                    runs.append(await measure_run(server, load, Path(folder)))
                turns.reverse()  # So a drift in the machine's speed favours neither.
            print(_check_that_tiers_only_stored(tiered))
    return plain_runs[_WARM_UP_RUNS:], tiered_runs[_WARM_UP_RUNS:]


def mean_and_error(values: list[float]) -> tuple[float, float]:
    """Returns the mean, and two of its standard errors."""
    return statistics.mean(values), 2 * statistics.stdev(values) / math.sqrt(len(values))


def _print_runs(plain: list[Run], tiered: list[Run]) -> None:
    def print_row(label: str, without: list[float], with_tiers: list[float]) -> None:
        changes = [after - before for before, after in zip(without, with_tiers, strict=True)]
        change, error = mean_and_error(changes)
        means = "".join(f"{statistics.mean(values):>12.3f}" for values in (without, with_tiers))
        print(f"{label:<34}{means}{change:>+12.3f} ± {error:.3f}")

    print(f"{'mean of a run':<34}{'without':>12}{'with tiers':>12}{'change':>12} ± 2 errors")
    rates = [[run.tokens_per_s for run in runs] for runs in (plain, tiered)]
    print_row("tokens/s", *rates)
    for name in plain[0].cpu_s:
        print_row(
            f"CPU s, {name}", *([run.cpu_s[name] for run in runs] for runs in (plain, tiered))
        )

    cost, error = mean_and_error([1 - after / before for before, after in zip(*rates, strict=True)])
    if len(plain) < _LEAST_TELLING_PAIRS:
        verdict = "is from too few pairs to compare with"
    elif cost + error < _TARGET_COST:
        verdict = "meets"
    elif cost - error > _TARGET_COST:
        verdict = "MISSES"
    else:
        verdict = "is too noisy to compare with"
    print(
        f"Tiers and audits cost {cost:.1%} ± {error:.1%} of throughput, which {verdict} the "
        f"target of {_TARGET_COST:.0%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_model_flags(parser)
    parser.add_argument("--mode", choices=list(command.MODES), default="disaggregated")
    parser.add_argument(
        "--pairs", type=command.validated(Annotated[int, Field(ge=2)]), default=20, help="of runs"
    )
    parser.add_argument("--quick", action="store_true", help="only check that it works")
    args = parser.parse_args()
    load = _QUICK_LOAD if args.quick else _FULL_LOAD
    pairs = 2 if args.quick else args.pairs
    flags = [*command.MODES[args.mode], *command.engine_flags(args)]
    print(
        f"{command.model_name(args)}, {args.mode}. {pairs} pairs of runs, each of {load.streams} "
        f"requests with {load.prompt_tokens} tokens in and {load.reply_tokens} out.",
        flush=True,
    )
    with command.model_folder(args) as folder:
        _print_runs(*uvloop.run(measure(folder, flags, load, pairs)))


if __name__ == "__main__":
    command.run(main)
