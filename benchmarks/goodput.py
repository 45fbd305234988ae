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
from typing import Annotated, NamedTuple

import uvloop
from pydantic import Field

from benchmarks import command
from benchmarks.servers import Server, running
from kvrelay.bench.replay import prompt_of, scaled
from kvrelay.bench.traces import Arrival, read_trace
from kvrelay.errors import StartError

MAX_FIRST_TOKEN_S = 2.0
MAX_GAP_S = 0.1
MAX_LATE_PERCENT = 10
_LENGTH_SCALE = 0.25
_RATE_STEP = 1.5  # The search moves by this factor until one rate has passed and one has failed.
_PRECISION = 1.12  # The search ends when those two rates are within this factor.
_HIGHEST_RATE = 1000.0

# It takes a prompt, the length of the reply, and a list to fill with the tokens' arrival times.
Complete = Callable[[list[int], int, list[float]], Awaitable[object]]


class Bracket(NamedTuple):
    """The two rates, in requests a second, between which a server's goodput lies."""

    passed: float  # the highest that passed, or 0
    failed: float  # the lowest that failed, or infinity

    def as_json(self) -> dict[str, float | None]:
        return {
            "passed": self.passed or None,
            "failed": self.failed if math.isfinite(self.failed) else None,
        }


@dataclass
class _Stream:
    scheduled_s: float  # when the trace has the request sent
    arrivals_s: list[float] = field(default_factory=list)

    def is_late(self, now_s: float) -> bool:
        first_token_s = self.arrivals_s[0] if self.arrivals_s else now_s
        if first_token_s - self.scheduled_s > MAX_FIRST_TOKEN_S:
            return True
        return any(later - earlier > MAX_GAP_S for earlier, later in pairwise(self.arrivals_s))


def _too_many_are_late(late: int, total: int) -> bool:
    return 100 * late > MAX_LATE_PERCENT * total


async def replay(complete: Complete, arrivals: Sequence[Arrival], rate: float) -> tuple[int, int]:
    """Returns how many requests were late, and how many were sent.

    It stops sending once too many are late. It skips time in which the server would be idle, which
    changes no request's wait.
    """
    trace_rate = (len(arrivals) - 1) / (arrivals[-1].at_s - arrivals[0].at_s)
    time_scale = trace_rate / rate
    run_id = secrets.token_hex(8)
    began_s = time.perf_counter()
    open_streams: dict[asyncio.Future[object], _Stream] = {}
    ended_late = 0

    def count_late() -> int:
        """Drops the streams that have ended, and returns how many of all streams are late."""
        nonlocal ended_late
        now_s = time.perf_counter()
        for task in [task for task in open_streams if task.done()]:
            task.result()  # This raises if the request failed.
            if open_streams.pop(task).is_late(now_s):
                ended_late += 1
        open_and_late = [stream for stream in open_streams.values() if stream.is_late(now_s)]
        return ended_late + len(open_and_late)

    sent = 0
    for arrival in arrivals:
        prompt = prompt_of(arrival, _LENGTH_SCALE, run_id)
        offset_s = (arrival.at_s - arrivals[0].at_s) * time_scale
        if open_streams:
            await asyncio.wait(open_streams, timeout=began_s + offset_s - time.perf_counter())
        if _too_many_are_late(count_late(), len(arrivals)):
            break
        if not open_streams:  # The server is idle, so the rest of the trace moves up.
            began_s = min(began_s, time.perf_counter() - offset_s)
        stream = _Stream(scheduled_s=began_s + offset_s)
        reply_tokens = scaled(arrival.output_tokens, _LENGTH_SCALE)
        task = asyncio.ensure_future(complete(prompt, reply_tokens, stream.arrivals_s))
        open_streams[task] = stream
        sent += 1
    # Some servers hold a cancelled request's KV for minutes, so every stream may finish.
    await asyncio.gather(*open_streams)
    return count_late(), sent


async def search(passes: Callable[[float], Awaitable[bool]], start: float, floor: float) -> Bracket:
    """Brackets the highest rate that passes. It tries no rate below `floor`."""
    passed = 0.0
    failed = math.inf
    rate = max(start, floor)
    while True:
        if await passes(rate):
            passed = rate
        else:
            failed = rate

        is_precise = failed <= passed * _PRECISION
        is_out_of_range = failed <= floor or passed >= _HIGHEST_RATE
        if is_precise or is_out_of_range:
            return Bracket(passed, failed)

        if not passed:
            rate = max(floor, failed / _RATE_STEP)
        elif failed == math.inf:
            rate = passed * _RATE_STEP
        else:
            rate = math.sqrt(passed * failed)


async def measure(
    server: Server, arrivals: Sequence[Arrival], start: float, floor: float
) -> Bracket:
    async with running(server) as started:
        await started.warm_up()

        async def passes(rate: float) -> bool:
            began_s = time.monotonic()
            late, sent = await replay(started.target.complete, arrivals, rate)
            took = f"in {time.monotonic() - began_s:.0f} s"
            command.say(f"{server.name} at {rate:.2f}/s: {late} late of {sent} sent, {took}")
            return not _too_many_are_late(late, len(arrivals))

        return await search(passes, start, floor)


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    rate = command.validated(Annotated[float, Field(ge=0.01, le=_HIGHEST_RATE)])
    parser.add_argument("trace", type=Path, help="an Azure CSV or a Mooncake JSONL trace")
    command.add_server_flags(parser, list(command.MODES))
    parser.add_argument(
        "--requests",
        type=command.positive_int,
        default=100,
        help="how many of the trace's requests to send (default %(default)s)",
    )
    parser.add_argument(
        "--start", type=rate, default=8.0, help="the first rate tried (default %(default)s)"
    )
    parser.add_argument(
        "--peer-start", type=rate, default=3.0, help="the same for a peer (default %(default)s)"
    )
    parser.add_argument(
        "--floor", type=rate, default=0.25, help="the lowest rate tried (default %(default)s)"
    )
    parser.add_argument(
        "--every-peer",
        action="store_true",
        help="search for each peer's own rate, even if it fails at the best earlier peer's",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("build/goodput.json"), help="(default %(default)s)"
    )
    return parser.parse_args()


def _start_and_floor(
    args: argparse.Namespace, server: Server, best_peer_rate: float
) -> tuple[float, float]:
    if not server.is_peer:
        return args.start, args.floor
    if best_peer_rate and not args.every_peer:  # This peer matters only if it beats that one.
        return best_peer_rate, best_peer_rate
    return args.peer_start, args.floor


def _print_table(brackets: dict[str, Bracket], best_peer_rate: float) -> None:
    print(f"{'requests/s':<32}{'passed':>10}{'failed':>10}{'/ best peer':>14}")
    for name, (passed, failed) in brackets.items():
        passed_text = f"{passed:.2f}" if passed else "none"
        ratio = f"{passed / best_peer_rate:.2f}x" if passed and best_peer_rate else ""
        print(f"{name:<32}{passed_text:>10}{failed:>10.2f}{ratio:>14}")


def main() -> None:
    args = _parse_flags()
    arrivals = read_trace(args.trace)[: args.requests]
    if arrivals[-1].at_s == arrivals[0].at_s:
        raise StartError("These requests all come at one time, so they have no rate.")
    args.out.parent.mkdir(parents=True, exist_ok=True)

    brackets: dict[str, Bracket] = {}
    best_peer_rate = 0.0
    problems = []
    with command.model_folder(args) as folder:
        for server in command.chosen_servers(args, folder):
            start, floor = _start_and_floor(args, server, best_peer_rate)
            try:
                brackets[server.name] = uvloop.run(measure(server, arrivals, start, floor))
            except StartError as error:
                problems.append(str(error))
                continue
            if server.is_peer:
                best_peer_rate = max(best_peer_rate, brackets[server.name].passed)
            saved = {name: bracket.as_json() for name, bracket in brackets.items()}
            args.out.write_text(json.dumps(saved, indent=1) + "\n")
    _print_table(brackets, best_peer_rate)
    if problems:
        raise StartError("\n".join(problems))


if __name__ == "__main__":
    command.run(main)
