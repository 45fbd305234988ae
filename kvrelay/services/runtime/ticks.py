"""A clock for timeouts, which leaves out the time in which this process could not run."""

import asyncio
import math
import time
from collections.abc import AsyncIterator

_MAX_INTERVALS_PER_TICK = 2
_WAKING_S = 1.0  # In this time, a process learns of all that has ended while it was paused.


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


class PauseWatch:
    """Tells whether this process has just woken from a pause. It must be told of every tick."""

    def __init__(self, *, shortest_pause_s: float) -> None:
        self._shortest_pause_s = shortest_pause_s
        self._last_ran_s = time.monotonic()
        self._woke_s = -math.inf

    def note_running(self) -> None:
        now_s = time.monotonic()
        if now_s - self._last_ran_s >= self._shortest_pause_s:
            self._woke_s = now_s
        self._last_ran_s = now_s

    def has_just_woken(self) -> bool:
        self.note_running()  # The first tick after the pause may be yet to come.
        return self._last_ran_s - self._woke_s < _WAKING_S
