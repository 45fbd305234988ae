"""How many requests are at the server at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_GROWTH_FOR_EACH_ANSWER = 0.1


class Throttle:
    """A limit that halves when the server is overloaded, and grows back slowly with its answers."""

    def __init__(self, ceiling: int) -> None:
        self._ceiling = ceiling
        self._limit = float(ceiling)
        self.in_flight = 0
        self._cuts = 0
        self._queue = asyncio.Lock()  # Its waiters go first come, first served.
        self._has_room = asyncio.Event()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[int]:
        """Waits until a request may be sent, and gives what `slow_down` needs to know about it."""
        async with self._queue:
            while self.in_flight >= int(self._limit):
                self._has_room.clear()
                await self._has_room.wait()
        self.in_flight += 1
        try:
            yield self._cuts
        finally:
            self.in_flight -= 1
            self._has_room.set()

    def slow_down(self, cuts_when_sent: int) -> None:
        """Requests that were sent together are refused together, which counts as one overload."""
        if cuts_when_sent == self._cuts:
            self._cuts += 1
            self._limit = max(1.0, min(self._limit, self.in_flight) / 2)

    def speed_up(self) -> None:
        self._limit = min(self._limit + _GROWTH_FOR_EACH_ANSWER, self._ceiling)
