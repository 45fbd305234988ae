"""A Generate request on its way to a router, and the copy that is kept in case that is lost."""

import asyncio
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from kvrelay.errors import UnavailableError
from kvrelay.proto.v1.inference_pb2 import GenerateRequest
from kvrelay.resume import count_choices
from kvrelay.services.gateway.budget import SMALL_BYTES, MemoryBudget, MemoryClaim

Metadata = Sequence[tuple[str, str]]
# This takes a choice's index, text and reasoning. It writes them to the client and returns True,
# or returns False if that would mean waiting.
WriteDelta = Callable[[int, str, str], bool]

# Compressing costs more than all else that a gateway does with a request. So it begins only when
# the copies fill this share of their budget.
_UNCOMPRESSED_SHARE = 0.25
_HUGE_BYTES = 1 << 20
_NOT_KEPT = (
    "The request lost its router, and the gateway had no room to keep a copy of it "
    "(--resume-buffer-mib). Send the request again."
)

# Huge requests are compressed on their own thread, so that they do not hold up an ordinary one.
_large_copy_thread = ThreadPoolExecutor(1, "large-copies")
_huge_copy_thread = ThreadPoolExecutor(1, "huge-copies")


class OutgoingRequest:
    """Keeps a request until it ends, so that it can be sent to another router.

    Until a router has taken it up, it counts as an upload. `release_memory` is called when that
    ends, and may be called more than once. From then on it counts against the budget for copies,
    for which no request waits: if that is full, the largest copy is dropped.
    """

    def __init__(
        self,
        request: GenerateRequest,
        metadata: Metadata = (),
        release_memory: Callable[[], None] = lambda: None,
    ) -> None:
        self.id = request.request_id
        self.choice_count = count_choices(request)
        self.metadata = metadata
        self.uses_feed = not request.few_messages
        self.release_memory = release_memory
        self._copy: bytes | None = request.SerializeToString()  # None once it is dropped
        self._is_compressed = False
        self._claim: MemoryClaim | None = None
        self._compressing: asyncio.Task[None] | None = None
        self.is_small = len(self._copy) <= SMALL_BYTES

    async def serialized(self) -> bytes:
        """Returns the request, or raises UnavailableError if its copy has been dropped."""
        if self._copy is None:
            raise UnavailableError(_NOT_KEPT)
        if self._is_compressed:
            return await asyncio.to_thread(zlib.decompress, self._copy)
        return self._copy

    def keep_in(self, budget: MemoryBudget) -> None:
        """Moves the request to the budget for copies. It does nothing the second time."""
        if self._claim or self._copy is None:
            return
        self._claim = MemoryClaim(budget)
        self._claim.on_eviction = self.drop
        uncompressed_room = _UNCOMPRESSED_SHARE * budget.capacity_bytes - budget.used_bytes
        if self.is_small or len(self._copy) <= uncompressed_room:
            self._count_copy(self._claim, self._copy)
        else:
            self._compressing = asyncio.create_task(self._compress(self._claim, self._copy))

    def drop(self) -> None:
        self._copy = None
        if self._compressing:
            self._compressing.cancel()
            self._compressing = None
        if self._claim:
            self._claim.release()
            self._claim.on_eviction = None
        self.release_memory()

    async def _compress(self, claim: MemoryClaim, serialized: bytes) -> None:
        thread = _huge_copy_thread if len(serialized) > _HUGE_BYTES else _large_copy_thread
        compressed = await asyncio.get_running_loop().run_in_executor(
            thread, zlib.compress, serialized, zlib.Z_BEST_SPEED
        )
        self._compressing = None
        self._is_compressed = True
        self._count_copy(claim, compressed)

    def _count_copy(self, claim: MemoryClaim, copy: bytes) -> None:
        self._copy = copy if claim.grow(len(copy)) else None
        self.release_memory()


class Attempt:
    """One call for a request. It holds the call's message until the router has taken that up."""

    def __init__(
        self, request: OutgoingRequest, message: bytes, on_taken_up: Callable[[], None]
    ) -> None:
        self.request = request
        self.message = message
        self.is_taken_up = False
        self._on_taken_up = on_taken_up

    def mark_taken_up(self) -> None:
        self.is_taken_up = True
        self.message = b""
        self._on_taken_up()
