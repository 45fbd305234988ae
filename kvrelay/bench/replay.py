"""Sends a trace's requests at their times, whether or not the server keeps up."""

import asyncio
import random
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence

from kvrelay.bench.traces import BLOCK_TOKENS, Arrival
from kvrelay.bench.workloads import TOKEN_IDS, Figures, Timing, percentile, throughput, token_gaps_s
from kvrelay.errors import StartError


def prompt_of(arrival: Arrival, length_scale: float, run_id: str) -> list[int]:
    """Makes up a request's prompt.

    Within a run, blocks with the same hash id get the same tokens. All other tokens are random.
    """
    length = scaled(arrival.input_tokens, length_scale)
    tokens: list[int] = []
    for block_count, hash_id in enumerate(arrival.hash_ids, start=1):
        block_end = min(length, round(block_count * BLOCK_TOKENS * length_scale))
        block_random = random.Random(f"{run_id} {hash_id}")
        tokens += block_random.choices(TOKEN_IDS, k=block_end - len(tokens))
    return tokens + random.choices(TOKEN_IDS, k=length - len(tokens))


async def replay(
    complete: Callable[[list[int], int], Awaitable[Timing]],
    arrivals: Sequence[Arrival],
    length_scale: float,
    time_scale: float,
) -> tuple[Figures, list[str]]:
    """Returns the figures of the requests that succeeded, and why each of the others failed."""
    run_id = secrets.token_hex(8)
    began_s = time.perf_counter()
    timings: list[Timing] = []
    failures: list[str] = []
    prompt_tokens = 0
    worst_send_delay_s = 0.0

    async def send(arrival: Arrival) -> None:
        nonlocal prompt_tokens
        prompt = prompt_of(arrival, length_scale, run_id)
        output_tokens = scaled(arrival.output_tokens, length_scale)
        try:
            timings.append(await complete(prompt, output_tokens))
            prompt_tokens += len(prompt)
        except StartError as error:
            failures.append(str(error))

    async with asyncio.TaskGroup() as tasks:
        for arrival in arrivals:
            send_at_s = began_s + (arrival.at_s - arrivals[0].at_s) * time_scale
            await asyncio.sleep(send_at_s - time.perf_counter())
            worst_send_delay_s = max(worst_send_delay_s, time.perf_counter() - send_at_s)
            tasks.create_task(send(arrival))
    if not timings:
        raise StartError(f"Every request failed. The first: {failures[0]}")

    first_tokens_s = [timing.first_token_s for timing in timings]
    figures = {
        "requests": len(arrivals),
        "failed": len(failures),
        "tokens_per_s": throughput(timings),
        "first_token_p50_s": percentile(first_tokens_s, 50),
        "first_token_p99_s": percentile(first_tokens_s, 99),
        "gap_p99_ms": 1000 * percentile(token_gaps_s(timings), 99),
        "latest_send_s": worst_send_delay_s,
    }
    cached = [timing.cached_tokens for timing in timings if timing.cached_tokens is not None]
    if cached:
        figures["prefix_hit_percent"] = 100 * sum(cached) / prompt_tokens
    return figures, failures


def scaled(tokens: int, scale: float) -> int:
    return max(1, round(tokens * scale))
