"""Runs text work, such as rendering and tokenizing, off the event loop.

Each size of request has its own queue, so a large request delays only other large ones.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from kvrelay.services.runtime.work_queue import Capacity, WorkQueue

Result = TypeVar("Result")

_INLINE_BYTES = 2048  # A smaller job is quicker to do than to hand to a thread.
_SMALL_BYTES = 32 << 10
_MEDIUM_BYTES = 256 << 10


def _capacity(*, jobs: int, held_mib: int) -> Capacity:
    refusal = "Too much text is waiting to be tokenized. Try again shortly."
    return Capacity(jobs=jobs, held_bytes=held_mib << 20, refusal=refusal)


_SMALL_QUEUE = WorkQueue("small", _capacity(jobs=2048, held_mib=64), threads=2)
_MEDIUM_QUEUE = WorkQueue("medium", _capacity(jobs=1024, held_mib=32), returns_memory=True)
_LARGE_QUEUE = WorkQueue("large", _capacity(jobs=1024, held_mib=48), returns_memory=True)


async def run_or_refuse(work: Callable[[], Result], size_bytes: int) -> Result:
    """Runs work for a new request, or raises OverloadedError if its queue is full."""
    return await _run(work, size_bytes, held_bytes=size_bytes)


async def run_without_refusal(work: Callable[[], Result], size_bytes: int) -> Result:
    """Runs work for a request that has already been accepted, however full its queue is."""
    return await _run(work, size_bytes, held_bytes=0)


async def _run(work: Callable[[], Result], size_bytes: int, held_bytes: int) -> Result:
    if size_bytes <= _INLINE_BYTES:
        return work()
    if size_bytes <= _SMALL_BYTES:
        queue = _SMALL_QUEUE
    elif size_bytes <= _MEDIUM_BYTES:
        queue = _MEDIUM_QUEUE
    else:
        queue = _LARGE_QUEUE
    return await asyncio.wrap_future(queue.submit(work, cost=size_bytes, held_bytes=held_bytes))
