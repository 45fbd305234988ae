"""A Generate request on its way to a router."""

from collections.abc import Callable, Sequence

from kvrelay.proto.v1.inference_pb2 import GenerateRequest
from kvrelay.services.gateway.budget import SMALL_BYTES

Metadata = Sequence[tuple[str, str]]
# This takes a choice's index, text and reasoning. It writes them to the client and returns True,
# or returns False if that would mean waiting.
WriteDelta = Callable[[int, str, str], bool]


class OutgoingRequest:
    """Keeps the request until a router gives its receipt, so that it can be sent to another one.

    `release_memory` is called when the request takes little or no memory in this process. It may
    be called more than once.
    """

    def __init__(
        self,
        request: GenerateRequest,
        metadata: Metadata = (),
        release_memory: Callable[[], None] = lambda: None,
    ) -> None:
        self.serialized = request.SerializeToString()
        self.metadata = metadata
        self.uses_feed = not request.few_messages
        self.is_small = len(self.serialized) <= SMALL_BYTES
        self.is_taken_up = False
        self.release_memory = release_memory

    def mark_taken_up(self) -> None:
        self.is_taken_up = True
        self.serialized = b""
        self.release_memory()
