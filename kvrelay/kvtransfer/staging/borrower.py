"""The sending end of a staged link. It runs on the event loop of rank 0."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.kvtransfer.outgoing import Write
from kvrelay.kvtransfer.reshard import Heads
from kvrelay.kvtransfer.staging import messages
from kvrelay.kvtransfer.staging.fragments import Fragment, SlotShape, SlotWrite, cut
from kvrelay.kvtransfer.staging.slots import Slots


class Buffers(Protocol):
    """The staging buffers of all the sending ranks. All links of a worker share their slots."""

    slots: Slots
    slot_shape: SlotShape

    def gather(self, slot: int, fragment: Fragment) -> Awaitable[object]: ...


@dataclass(eq=False)
class _Job:
    """A fragment on its way."""

    request_id: str
    number: int
    source: Fragment
    destination: Fragment
    is_given_up: bool = False
    loaned_slot: int | None = None
    is_stored: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.changed.clear()
            await self.changed.wait()


class SlotBorrower:
    """Sends the writes of one link through the staging buffers, a few fragments at a time."""

    def __init__(
        self,
        target: str,
        target_slots: SlotShape,
        heads: Sequence[Heads],
        buffers: Buffers,
        *,
        write_slot: Callable[[SlotWrite], Awaitable[int | None]],
        send: Callable[[messages.ToReceiver], None],
    ) -> None:
        """`write_slot` has every rank write, and gives a size as for `Sender.write_ended`."""
        self._target = target
        self._target_slots = target_slots
        self._heads = heads  # by cache group
        self._buffers = buffers
        self._write_slot = write_slot
        self._send = send
        self._numbers = itertools.count()
        self._jobs: dict[int, _Job] = {}  # by number
        self._is_closed = False

    def write(self, write: Write) -> asyncio.Task[int | None]:
        """Starts a write. The task's result is the size that `Sender.write_ended` takes.

        The task ends only when no copy or transfer of this write is under way at either end, or
        when the link has ended and none is at this end. It has no deadline.
        """
        pairs = cut(write, self._heads, self._buffers.slot_shape, self._target_slots)
        jobs = [_Job(write.request_id, next(self._numbers), *pair) for pair in pairs]
        self._jobs.update((job.number, job) for job in jobs)
        return asyncio.create_task(self._run_all(jobs))

    def receive(self, message: messages.ToSender) -> None:
        job = self._jobs.get(message.number)
        if job is None:
            return  # It was given up. The receiver takes its slot back when the handoff closes.
        if isinstance(message, messages.Loan):
            job.loaned_slot = message.slot
        else:
            job.is_stored = True
        job.changed.set()

    def give_up(self, request_id: str) -> None:
        """Drops the fragments of a request that NIXL has not been given. Its writes then fail."""
        for job in self._jobs.values():
            if job.request_id == request_id:
                job.is_given_up = True
                job.changed.set()

    def close(self) -> None:
        """Must be called as the link ends, so that no write of it reaches a later link's window."""
        self._is_closed = True
        for job in self._jobs.values():
            job.is_given_up = True
            job.changed.set()

    async def _run_all(self, jobs: Sequence[_Job]) -> int | None:
        sizes = await asyncio.gather(*map(self._run, jobs))
        if None in sizes:
            return None
        return 0 if 0 in sizes else sum(filter(None, sizes))

    async def _run(self, job: _Job) -> int | None:
        size_bytes = await self._fill_loaned_slot(job)
        if size_bytes and not job.is_given_up:
            self._send(messages.Filled(job.number, job.destination))
            # Even a handoff that is given up waits here, or its pages could be reused in mid-copy.
            await job.wait_until(lambda: job.is_stored or self._is_closed)
        del self._jobs[job.number]
        if job.is_stored:
            return size_bytes
        if not job.is_given_up:
            # The slot stays lent until the handoff closes, so no other fragment may wait for it.
            self.give_up(job.request_id)
        return None if size_bytes is None else 0

    async def _fill_loaned_slot(self, job: _Job) -> int | None:
        # Its own slot comes first on every sender, so whoever holds a loan waits for no slot.
        claim = self._buffers.slots.claim(self._target, lambda _: job.changed.set())
        try:
            await job.wait_until(lambda: claim.slot is not None or job.is_given_up)
            if claim.slot is None or job.is_given_up:
                return 0
            self._send(messages.Borrow(job.request_id, job.number))
            await self._buffers.gather(claim.slot, job.source)
            await job.wait_until(lambda: job.loaned_slot is not None or job.is_given_up)
            if job.loaned_slot is None or job.is_given_up:
                return 0
            return await self._write_slot(
                SlotWrite(job.request_id, self._target, job.source, claim.slot, job.loaned_slot)
            )
        finally:
            self._buffers.slots.release(claim)
