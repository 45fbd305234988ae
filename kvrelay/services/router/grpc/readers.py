"""Ends the calls of clients that have stopped reading, or that have fallen far behind.

A periodic check finds them, because a timer for each write would cost time for every token.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from kvrelay.errors import DeadlineError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.router.routing.attempts import Counts

Response = inference_pb2.GenerateResponse
Send = Callable[[Response], Awaitable[None]]

# The workers do not wait for a slow reader, and each token that it has not read takes memory.
MAX_UNREAD_TOKENS = 1 << 17


@dataclass(eq=False)
class _Reader:
    """The client of one call."""

    write: Send
    unread_tokens: Callable[[], int]
    timeout: asyncio.Timeout  # Making this expire ends the call.
    problem: str = ""
    is_writing: bool = False
    blocked_since_s: float | None = None  # when a check first saw the write in progress

    async def send(self, response: Response) -> None:
        self.is_writing = True
        self.blocked_since_s = None
        await self.write(response)
        self.is_writing = False


class SlowReaders:
    """Watches the writes of all open calls."""

    def __init__(self, timeout_s: float, counts: Counts) -> None:
        self._timeout_s = timeout_s
        self._counts = counts
        self._readers: set[_Reader] = set()

    @asynccontextmanager
    async def watch(self, write: Send, unread_tokens: Callable[[], int]) -> AsyncIterator[Send]:
        """Interrupts its block with a DeadlineError if the client does not keep up."""
        reader = _Reader(write, unread_tokens, asyncio.timeout(None))
        try:
            async with reader.timeout:
                self._readers.add(reader)
                yield reader.send
        except TimeoutError:
            if not reader.timeout.expired():
                raise
            raise DeadlineError(reader.problem) from None
        finally:
            self._readers.discard(reader)

    def tick(self, now_s: float) -> None:
        """Ends the calls whose clients are too slow."""
        blocked = [reader for reader in self._readers if reader.is_writing]
        for reader in blocked:
            if reader.blocked_since_s is None:
                reader.blocked_since_s = now_s
            reader.problem = self._problem(now_s - reader.blocked_since_s, reader.unread_tokens())
            if reader.problem:
                self._readers.remove(reader)
                self._counts.timed_out += 1
                reader.timeout.reschedule(0)

    def _problem(self, blocked_s: float, unread_tokens: int) -> str:
        if blocked_s > self._timeout_s:
            return f"The reply went unread for {self._timeout_s:g} s (--reader-timeout)."
        if unread_tokens > MAX_UNREAD_TOKENS:
            return f"The client fell more than {MAX_UNREAD_TOKENS} tokens behind the reply."
        return ""
