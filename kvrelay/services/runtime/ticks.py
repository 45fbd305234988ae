"""A clock for timeouts, which leaves out the time in which this process could not run."""

import asyncio
import time
from collections.abc import AsyncIterator

_MAX_INTERVALS_PER_TICK = 2


async def ticks(interval_s: float) -> AsyncIterator[float]:
    """Yields the seconds since the start, once an interval, not counting pauses of this process.

    A process that wakes from being stopped or blocked has yet to read its messages. By the wall
    clock, it would blame its peers for a silence that was its own.
    """
    clock_s = 0.0
    last_tick_s = time.monotonic()
    while True:
        await asyncio.sleep(interval_s)
        now_s = time.monotonic()
        clock_s += min(now_s - last_tick_s, _MAX_INTERVALS_PER_TICK * interval_s)
        last_tick_s = now_s
        yield clock_s
