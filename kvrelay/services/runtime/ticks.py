"""Time as this process has lived it."""

import asyncio
import time
from collections.abc import AsyncIterator


async def ticks(interval_s: float) -> AsyncIterator[float]:
    """Yields a clock that skips the time in which this process was itself stopped or blocked.

    What wakes from a pause has yet to read its messages, and must not blame others for the silence.
    """
    clock_s, last_s = 0.0, time.monotonic()
    while True:
        await asyncio.sleep(interval_s)
        now_s = time.monotonic()
        clock_s += min(now_s - last_s, 2 * interval_s)
        last_s = now_s
        yield clock_s
