"""Work that outlives the connection that asked for it, and a stream that follows such work."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from kvrelay.services.gateway.budget import ClaimState, MemoryBudget, MemoryClaim

logger = logging.getLogger(__name__)


class DetachedTasks:
    """The tasks for which a draining gateway waits, as it does for open requests."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def wait(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("Background work failed.", exc_info=error)


class EventQueue:
    """Events on their way from detached work to a client, for which the work never waits.

    Unread events count against the budget for replies. If others need that memory, the stream ends
    early, and the work goes on.
    """

    def __init__(self, budget: MemoryBudget) -> None:
        self._unread: deque[bytes] = deque()
        self._has_changed = asyncio.Event()
        self._is_closed = False
        self._claim = MemoryClaim(budget)
        self._claim.state = ClaimState.STALLED
        self._claim.on_eviction = self.abandon

    def put(self, events: bytes) -> None:
        if self._is_closed or not events:
            return
        if self._claim.grow(len(events)):
            self._unread.append(events)
            self._has_changed.set()
        else:
            self.abandon()

    def close(self) -> None:
        """Ends the stream after the events that it has."""
        self._is_closed = True
        self._has_changed.set()

    def abandon(self) -> None:
        """Ends the stream now."""
        self._unread.clear()
        self._claim.release()
        self._claim.on_eviction = None
        self.close()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._unread or not self._is_closed:
            if self._unread:
                yield self._unread.popleft()
            else:
                self._claim.release()
                self._has_changed.clear()
                await self._has_changed.wait()
