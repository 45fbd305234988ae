"""Ends calls whose clients have stopped reading or are far behind, with no timer a message."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from kvrelay.errors import DeadlineError
from kvrelay.proto.v1 import inference_pb2

Response = inference_pb2.GenerateResponse
Send = Callable[[Response], Awaitable[None]]

# The workers do not wait for a slow reader, and each token that it has not read takes memory.
MAX_UNREAD_TOKENS = 1 << 17


@dataclass(eq=False)
class _Reader:
    write: Send
    unread_tokens: Callable[[], int]
    deadline: asyncio.Timeout
    fault: str = ""
    writing: bool = False
    blocked_at_s: float | None = None  # when a check first saw this write

    async def send(self, response: Response) -> None:
        self.writing, self.blocked_at_s = True, None
        await self.write(response)
        self.writing = False


class SlowReaders:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._readers: set[_Reader] = set()

    @asynccontextmanager
    async def watch(self, write: Send, unread_tokens: Callable[[], int]) -> AsyncIterator[Send]:
        """Interrupts its block with a DeadlineError if its reader does not keep up."""
        reader = _Reader(write, unread_tokens, asyncio.timeout(None))
        try:
            async with reader.deadline:
                self._readers.add(reader)
                yield reader.send
        except TimeoutError:
            if not reader.deadline.expired():
                raise
            raise DeadlineError(reader.fault) from None
        finally:
            self._readers.discard(reader)

    def end_stalled(self, now_s: float) -> int:
        """To be called periodically. Returns how many it ended."""
        before = len(self._readers)
        for reader in [reader for reader in self._readers if reader.writing]:
            if reader.blocked_at_s is None:
                reader.blocked_at_s = now_s
            reader.fault = self._fault(now_s - reader.blocked_at_s, reader.unread_tokens())
            if reader.fault:
                self._readers.remove(reader)
                reader.deadline.reschedule(0)
        return before - len(self._readers)

    def _fault(self, blocked_s: float, unread_tokens: int) -> str:
        if blocked_s > self._timeout_s:
            return f"The reply went unread for {self._timeout_s:g} s (--reader-timeout)."
        if unread_tokens > MAX_UNREAD_TOKENS:
            return f"The client fell more than {MAX_UNREAD_TOKENS} tokens behind the reply."
        return ""
