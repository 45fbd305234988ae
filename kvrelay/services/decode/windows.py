"""Clears up after a link that has ended, or has the worker restarted where that cannot be done."""

import asyncio
from collections.abc import Callable

import psutil

from kvrelay.services.worker.processes import has_exited
from kvrelay.services.worker.ranks.parts import KvEndpoints

EXIT_POLL_S = 0.5
EXIT_GRACE_S = 2.0  # bytes in a socket's buffers can outlive their writer
MAX_COVERED_WINDOWS = 128  # each takes no memory, but as much address space as the pools


class Windows:
    def __init__(self, kv_endpoint: KvEndpoints, drain: Callable[[str], None]) -> None:
        self._kv_endpoint = kv_endpoint
        self._drain = drain
        self._covered = 0

    async def check_queue(self, writer: str) -> bool:
        """For when a writer is lost in a handoff. Returns whether others can still write."""
        if is_blocked := await self._kv_endpoint.is_blocked():
            self._drain(
                f"{writer} was lost in the middle of a write, and has blocked UCX's shared queue. "
                "Only a restart clears it."
            )
        return not is_blocked

    async def release_after_exit(
        self, epoch: int, writer: str, process: psutil.Process | None
    ) -> None:
        """For a fenced window that may yet be written to. It stays if no exit can be seen."""
        self._covered += 1
        if self._covered > MAX_COVERED_WINDOWS:
            self._drain(
                f"More than {MAX_COVERED_WINDOWS} prefill workers were fenced in a handoff, and "
                "were not seen to exit. Only a restart frees the address space that they hold."
            )
        if not await self.check_queue(writer) or process is None:
            return
        while not has_exited(process):  # noqa: ASYNC110  (it is no child of this process)
            await asyncio.sleep(EXIT_POLL_S)
        await asyncio.sleep(EXIT_GRACE_S)
        if await self.check_queue(writer):  # which also shows that its last entries were read
            await self._kv_endpoint.release(epoch)
            self._covered -= 1
