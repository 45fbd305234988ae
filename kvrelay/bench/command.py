"""Runs `kvrelay bench`: picks the workloads, measures them in turn and prints their figures."""

import asyncio
import json
import statistics
import sys
from collections.abc import Awaitable, Callable, Mapping

import httpx

from kvrelay.bench.flags import BenchConfig
from kvrelay.bench.replay import replay
from kvrelay.bench.target import Target, no_answer
from kvrelay.bench.traces import read_trace
from kvrelay.bench.workloads import WORKLOADS, Figures
from kvrelay.config.server import base_url
from kvrelay.errors import StartError

_TIMEOUT = httpx.Timeout(600, connect=5)
_WARM_UP_INPUT_TOKENS = 512
_WARM_UP_OUTPUT_TOKENS = 8

Workload = Callable[[Target], Awaitable[Figures]]


def bench(config: BenchConfig) -> None:
    url = base_url(config.url)
    failures: list[str] = []
    workloads = _trace_workload(config, failures) if config.trace else _standard_workloads(config)
    try:
        model, runs = asyncio.run(_measure(url, config.model, workloads, config.repeat))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise no_answer(url, error) from None
    if config.as_json:
        print(json.dumps({"url": url, "model": model, "workloads": runs}, indent=2))
    else:
        _print_table(runs)
    if failures:
        raise StartError(f"{len(failures)} requests failed. The first: {failures[0]}")


def _standard_workloads(config: BenchConfig) -> dict[str, Workload]:
    def bind(name: str) -> Workload:
        return lambda target: WORKLOADS[name](target.send)

    return {name: bind(name) for name in config.workload or WORKLOADS}


def _trace_workload(config: BenchConfig, failures: list[str]) -> dict[str, Workload]:
    """Returns a workload that replays the trace, and adds each failure's cause to `failures`."""
    assert config.trace is not None
    arrivals = read_trace(config.trace)[: config.requests]
    span_s = (arrivals[-1].at_s - arrivals[0].at_s) * config.time_scale
    print(f"The trace has {len(arrivals)} requests over {span_s:.1f} s", file=sys.stderr)

    async def workload(target: Target) -> Figures:
        figures, failed = await replay(
            target.complete, arrivals, config.length_scale, config.time_scale
        )
        failures.extend(failed)
        return figures

    return {"trace": workload}


def _print_table(runs: Mapping[str, list[Figures]]) -> None:
    print(f"{'workload':<10}{'figure':<20}{'median':>10}{'least':>10}{'most':>10}")
    for name, results in runs.items():
        for figure in results[0]:
            values = [result[figure] for result in results if figure in result]
            cells = (statistics.median(values), min(values), max(values))
            print(f"{name:<10}{figure:<20}" + "".join(f"{cell:>10.2f}" for cell in cells))


async def _measure(
    url: str, model: str | None, workloads: Mapping[str, Workload], repeat: int
) -> tuple[str, dict[str, list[Figures]]]:
    """Returns the model's name, and the figures of each run of each workload."""
    runs: dict[str, list[Figures]] = {name: [] for name in workloads}
    # No connection is reused: some servers close an idle one just as the next request is sent.
    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=_TIMEOUT, limits=limits) as client:
        target = await Target.find(client, model)
        print(f"Warming up {target.model}", file=sys.stderr)
        await target.send(_WARM_UP_INPUT_TOKENS, _WARM_UP_OUTPUT_TOKENS)
        for repetition in range(1, repeat + 1):
            for name, workload in workloads.items():
                print(f"Running {name} ({repetition} of {repeat})", file=sys.stderr)
                runs[name].append(await _run_once(workload, target))
    return target.model, runs


async def _run_once(workload: Workload, target: Target) -> Figures:
    bytes_before = await target.kv_bytes_received()
    figures = await workload(target)
    bytes_after = await target.kv_bytes_received()
    if bytes_before is not None and bytes_after is not None:
        figures["kv_received_mb"] = (bytes_after - bytes_before) / 1e6
    return figures
