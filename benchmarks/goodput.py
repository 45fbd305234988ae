"""Finds the highest rate of a trace's requests at which 90% are served on time.

A request is on time if its first token comes within 2 s and no gap is over 100 ms.
"""

import argparse
import asyncio
import json
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import uvloop
from pydantic import Field, PositiveInt

from benchmarks import command
from benchmarks.servers import Server, running
from kvrelay.bench.replay import prompt_of, scaled
from kvrelay.bench.traces import Arrival, read_trace
from kvrelay.errors import StartError

FIRST_TOKEN_S, GAP_S, LATE_PERCENT = 2.0, 0.1, 10
_LENGTH_SCALE = 0.25
_STRIDE, _PRECISION = 1.5, 1.12
_HIGHEST_RATE = 1000.0

Complete = Callable[[list[int], int, list[float]], Awaitable[object]]


@dataclass
class _Stream:
    due_s: float
    arrivals_s: list[float] = field(default_factory=list)

    def is_late(self, now_s: float) -> bool:
        first_s = self.arrivals_s[0] if self.arrivals_s else now_s
        gaps_s = (b - a for a, b in pairwise(self.arrivals_s))
        return first_s - self.due_s > FIRST_TOKEN_S or any(gap_s > GAP_S for gap_s in gaps_s)


async def replay(complete: Complete, arrivals: Sequence[Arrival], rate: float) -> tuple[int, int]:
    """How many requests were late, and how many were sent. It sends no more once it has failed.

    Time in which the server would stand idle is skipped, which changes no request's wait.
    """
    stretch = (len(arrivals) - 1) / rate / (arrivals[-1].at_s - arrivals[0].at_s)
    run, began_s = secrets.token_hex(8), time.perf_counter()
    streams: dict[asyncio.Future[object], _Stream] = {}
    late = 0

    def count_late() -> int:
        nonlocal late
        now_s = time.perf_counter()
        for task in [task for task in streams if task.done()]:
            task.result()
            late += streams.pop(task).is_late(now_s)
        return late + sum(stream.is_late(now_s) for stream in streams.values())

    sent = 0
    for arrival in arrivals:
        prompt = prompt_of(arrival, _LENGTH_SCALE, run)
        offset_s = (arrival.at_s - arrivals[0].at_s) * stretch
        if streams:
            await asyncio.wait(streams, timeout=began_s + offset_s - time.perf_counter())
        if 100 * count_late() > LATE_PERCENT * len(arrivals):
            break
        if not streams:
            began_s = min(began_s, time.perf_counter() - offset_s)
        stream, reply = _Stream(began_s + offset_s), scaled(arrival.output_tokens, _LENGTH_SCALE)
        streams[asyncio.ensure_future(complete(prompt, reply, stream.arrivals_s))] = stream
        sent += 1
    await asyncio.gather(*streams)  # not cancelled: some servers then hold their KV for minutes
    return count_late(), sent


async def search(
    passes: Callable[[float], Awaitable[bool]], start: float, floor: float
) -> tuple[float, float]:
    """The highest rate that passed, or 0, and the lowest that failed."""
    passed, failed, rate = 0.0, math.inf, max(start, floor)
    while True:
        if await passes(rate):
            passed = rate
        else:
            failed = rate
        if failed <= max(floor, passed * _PRECISION) or passed >= _HIGHEST_RATE:
            return passed, failed
        if passed and failed < math.inf:
            rate = math.sqrt(passed * failed)
        else:
            rate = passed * _STRIDE if passed else max(floor, failed / _STRIDE)


async def measure(
    server: Server, arrivals: Sequence[Arrival], start: float, floor: float
) -> tuple[float, float]:
    async with running(server) as started:
        await started.target.send(512, 8)

        async def passes(rate: float) -> bool:
            began_s = time.monotonic()
            late, sent = await replay(started.target.complete, arrivals, rate)
            took = f"in {time.monotonic() - began_s:.0f} s"
            command.say(f"{server.name} at {rate:.2f}/s: {late} late of {sent} sent, {took}")
            return 100 * late <= LATE_PERCENT * len(arrivals)

        return await search(passes, start, floor)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    rate = command.validated(Annotated[float, Field(ge=0.01, le=_HIGHEST_RATE)])
    add("trace", type=Path, help="an Azure CSV or a Mooncake JSONL trace")
    command.add_server_flags(parser, list(command.MODES))
    add(
        "--requests",
        type=command.validated(PositiveInt),
        default=100,
        help="the trace's first (default %(default)s)",
    )
    add("--start", type=rate, default=8.0, help="the first rate tried (default %(default)s)")
    add("--peer-start", type=rate, default=3.0, help="the same for a peer (default %(default)s)")
    add("--floor", type=rate, default=0.25, help="the lowest rate tried (default %(default)s)")
    text = "search for each peer's own rate, even if it fails at the best earlier peer's"
    add("--every-peer", action="store_true", help=text)
    add("--out", type=Path, default=Path("build/goodput.json"), help="(default %(default)s)")
    return parser.parse_args()


def main() -> None:
    args = _parse()
    arrivals = read_trace(args.trace)[: args.requests]
    if arrivals[-1].at_s == arrivals[0].at_s:
        raise StartError("These requests all come at one time, so they have no rate.")
    found: dict[str, tuple[float, float]] = {}
    best_peer, problems = 0.0, []
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with command.model_folder(args) as folder:
        for server in command.chosen_servers(args, folder):
            is_peer = server.flags is None
            start, floor = args.peer_start if is_peer else args.start, args.floor
            if is_peer and best_peer and not args.every_peer:
                start = floor = best_peer
            try:
                found[server.name] = uvloop.run(measure(server, arrivals, start, floor))
            except StartError as error:
                problems.append(str(error))
                continue
            best_peer = max(best_peer, found[server.name][0] if is_peer else 0)
            saved = {
                name: {"passed": passed or None, "failed": failed if failed < math.inf else None}
                for name, (passed, failed) in found.items()
            }
            args.out.write_text(json.dumps(saved, indent=1) + "\n")
    print(f"{'requests/s':<32}{'passed':>10}{'failed':>10}{'/ best peer':>14}")
    for name, (passed, failed) in found.items():
        ratio = f"{passed / best_peer:.2f}x" if passed and best_peer else ""
        print(f"{name:<32}{f'{passed:.2f}' if passed else 'none':>10}{failed:>10.2f}{ratio:>14}")
    if problems:
        raise StartError("\n".join(problems))


if __name__ == "__main__":
    command.run(main)
