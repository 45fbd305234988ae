"""Makes sure that the writer of an ended link can no longer touch the pages that it was granted.

Where the memory allows it, the writer's window is fenced, and its pages are free at once. Elsewhere
they stay in quarantine until the writer is seen to exit. If neither helps, the worker restarts.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from kvrelay.proto.v1 import worker_pb2
from kvrelay.services.worker import handoff_wire
from kvrelay.services.worker.ranks.parts import KvEndpoints

EXIT_GRACE_S = 2.0  # Bytes in a socket's buffers can outlive their writer.
MAX_FENCED_WINDOWS = 128  # Each takes no memory, but as much address space as the pools.
_EXIT_POLL_S = 0.5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemoteWriter:
    """A sending worker, as one of its links showed it."""

    id: str
    process: psutil.Process | None  # This is None if its exit is not seen, or proves nothing.

    @classmethod
    def from_hello(cls, hello: worker_pb2.Hello) -> "RemoteWriter":
        is_local = hello.exit_scope and hello.exit_scope == handoff_wire.exit_scope()
        try:
            return cls(hello.sender_id, psutil.Process(hello.pid) if is_local else None)
        except psutil.Error:
            return cls(hello.sender_id, None)

    def has_exited(self) -> bool:
        if self.process is None:
            return False
        try:
            return not self.process.is_running() or self.process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


class LostWriters:
    """Clears up after each link that has ended."""

    def __init__(
        self, kv_endpoints: KvEndpoints, tasks: asyncio.TaskGroup, drain: Callable[[str], None]
    ) -> None:
        """`drain` is called, with the cause, when only a restart of the worker can help."""
        self.fence_count = 0  # This counts only the fences that took pages back.
        self._kv_endpoints = kv_endpoints
        self._tasks = tasks
        self._drain = drain
        self._fenced_windows = 0

    async def cut_off(
        self, writer: RemoteWriter, epoch: int, held_pages: Callable[[], int]
    ) -> bool:
        """Returns True once an epoch's pages are safe to reuse, or False if that cannot be known.

        `held_pages` counts the pages of the epoch that the writer has not answered for.
        """
        if self._kv_endpoints.can_fence:
            await self._fence(writer, epoch, held_pages)
            return True
        return await self._wait_for_exit(writer, held_pages)

    async def _fence(self, writer: RemoteWriter, epoch: int, held_pages: Callable[[], int]) -> None:
        pages = held_pages()
        await self._kv_endpoints.fence(epoch)
        if pages:
            self.fence_count += 1
            logger.warning("Fenced %s in a handoff, and took back %d pages.", writer.id, pages)
        if held_pages():
            self._tasks.create_task(self.release_after_exit(writer, epoch))
        else:
            # The writer has answered for every page, so no write can still come.
            await self._kv_endpoints.release(epoch)

    async def _wait_for_exit(self, writer: RemoteWriter, held_pages: Callable[[], int]) -> bool:
        if pages := held_pages():
            logger.warning("Lost %s in a handoff. %d pages are quarantined.", writer.id, pages)
            await self.check_queue(writer)
        while not writer.has_exited():
            if writer.process is None or not held_pages():
                return False
            await asyncio.sleep(_EXIT_POLL_S)
        await asyncio.sleep(EXIT_GRACE_S)
        return True

    async def release_after_exit(self, writer: RemoteWriter, epoch: int) -> None:
        """Unmaps a fenced window that may yet be written to. It stays if no exit can be seen."""
        self._fenced_windows += 1
        if self._fenced_windows > MAX_FENCED_WINDOWS:
            self._drain(
                f"More than {MAX_FENCED_WINDOWS} workers were fenced in a handoff, and "
                "were not seen to exit. Only a restart frees the address space that they hold."
            )
        if not await self.check_queue(writer) or writer.process is None:
            return
        # The writer is no child of this process, so its exit can only be polled for.
        while not writer.has_exited():  # noqa: ASYNC110
            await asyncio.sleep(_EXIT_POLL_S)
        await asyncio.sleep(EXIT_GRACE_S)
        # A queue that still moves also shows that the writer's last entries have been read.
        if await self.check_queue(writer):
            await self._kv_endpoints.release(epoch)
            self._fenced_windows -= 1

    async def check_queue(self, writer: RemoteWriter) -> bool:
        """Returns whether others can still write, after a writer was lost in a handoff."""
        if not await self._kv_endpoints.is_blocked():
            return True
        self._drain(
            f"{writer.id} was lost in the middle of a write, and has blocked UCX's shared queue. "
            "Only a restart clears it."
        )
        return False
