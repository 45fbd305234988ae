"""The standard workloads. Each sends its requests through a function, and returns its figures."""

import asyncio
import math
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

# These ids are above the special tokens, and within the vocabulary of every common model.
TOKEN_IDS = range(1000, 30_000)


@dataclass(frozen=True)
class Timing:
    """When one request was sent, and when its tokens came."""

    sent_s: float
    arrivals_s: tuple[float, ...]  # of each streamed chunk that carried tokens
    output_tokens: int
    cached_tokens: int | None = None  # of the prompt, if the server says
    text: str = ""

    @property
    def first_token_s(self) -> float:
        return self.arrivals_s[0] - self.sent_s


# This takes the number of input tokens and then of output tokens, and waits for the whole reply.
Send = Callable[[int, int], Awaitable[Timing]]
Figures = dict[str, float]  # by the names that `kvrelay bench` prints

_BATCH_REQUESTS = 32
_BATCH_CONCURRENCY = 16
_LONG_PROMPT_TOKENS = 2048
_MIXED_STREAMS = 4
_FIRST_LONG_PROMPT_S = 1
_LONG_PROMPT_INTERVAL_S = 4


async def single(send: Send) -> Figures:
    """Measures the throughput of one request alone."""
    timing = await send(128, 128)
    return {"tokens_per_s": throughput([timing])}


async def batch(send: Send) -> Figures:
    """Measures the throughput of many requests, with a fixed number in flight."""
    in_flight = asyncio.Semaphore(_BATCH_CONCURRENCY)

    async def send_in_turn() -> Timing:
        async with in_flight:
            return await send(256, 128)

    timings = await asyncio.gather(*(send_in_turn() for _ in range(_BATCH_REQUESTS)))
    return {"tokens_per_s": throughput(timings)}


async def prefill(send: Send) -> Figures:
    """Measures the time to the first token of one long prompt."""
    timing = await send(_LONG_PROMPT_TOKENS, 1)
    return {"first_token_s": timing.first_token_s}


async def mixed(send: Send) -> Figures:
    """Measures how much long prompts, which keep coming, disturb a few running streams."""
    streams = asyncio.gather(*(send(64, 384) for _ in range(_MIXED_STREAMS)))
    send_at_s = time.perf_counter() + _FIRST_LONG_PROMPT_S
    await asyncio.wait([streams], timeout=_FIRST_LONG_PROMPT_S)
    long_prompts = []
    while True:
        long_prompts.append(asyncio.ensure_future(send(_LONG_PROMPT_TOKENS, 8)))
        send_at_s += _LONG_PROMPT_INTERVAL_S
        await asyncio.wait([streams], timeout=send_at_s - time.perf_counter())
        if streams.done():
            break
    stream_timings, long_timings = await asyncio.gather(streams, asyncio.gather(*long_prompts))
    gaps_s = token_gaps_s(stream_timings)
    return {
        "gap_p99_ms": 1000 * percentile(gaps_s, 99),
        "gap_worst_ms": 1000 * max(gaps_s),
        "long_first_token_s": statistics.median(timing.first_token_s for timing in long_timings),
    }


def token_gaps_s(timings: Sequence[Timing]) -> list[float]:
    """Returns the times between each reply's chunks, or one zero if no reply has two chunks."""
    gaps_s = []
    for timing in timings:
        gaps_s += [later_s - earlier_s for earlier_s, later_s in pairwise(timing.arrivals_s)]
    return gaps_s or [0.0]


def percentile(values: Sequence[float], percent: int) -> float:
    """Returns the nearest-rank percentile, which is always one of the values."""
    return sorted(values)[math.ceil(percent * len(values) / 100) - 1]


def throughput(timings: Sequence[Timing]) -> float:
    """Returns output tokens a second, from the first request to the last token."""
    began_s = min(timing.sent_s for timing in timings)
    ended_s = max(timing.arrivals_s[-1] for timing in timings)
    return sum(timing.output_tokens for timing in timings) / (ended_s - began_s)


WORKLOADS = {"single": single, "batch": batch, "prefill": prefill, "mixed": mixed}
