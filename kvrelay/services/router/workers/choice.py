"""One choice of a request, with what the wire and the client's stream need beside its routing."""

import asyncio
from typing import TypeAlias

from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.routing.requests import Attempt, InFlightRequest, ParentRequest
from kvrelay.services.router.workers.client import WorkerClient
from kvrelay.services.telemetry.timeline import Timeline

# A finish reason by itself ends the choice without a further token.
Event: TypeAlias = generation_pb2.Output | inference_pb2.FinishReason.ValueType


class Choice(InFlightRequest[WorkerClient]):
    def __init__(self, message: generation_pb2.Request, parent: ParentRequest) -> None:
        super().__init__(
            request_id=message.id,
            parent=parent,
            prompt=message.prompt,
            max_tokens=message.sampling.max_tokens,
            cache_salt=message.cache_salt,
        )
        self.message = message
        self.events = asyncio.Queue[Event | Exception]()
        self.timeline = Timeline(len(message.prompt))

    def write_attempt(
        self, attempt: Attempt[WorkerClient], message: generation_pb2.Request
    ) -> None:
        """Fills `message` with what this attempt asks of its workers."""
        message.CopyFrom(self.message)
        message.id = attempt.id
        message.resumed.extend(attempt.resumed)
        message.sampling.max_tokens = attempt.max_tokens

    def deliver(self, output: generation_pb2.Output, decode_worker: str) -> None:
        """Passes an output on, as it would have been had the request never moved."""
        self.timeline.note(output, decode_worker)
        output.cached_tokens = self.timeline.cached_tokens
        self.events.put_nowait(output)
