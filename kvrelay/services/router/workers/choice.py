"""One choice of a request: the message for its workers, and the queue of what they produce."""

import asyncio
from typing import TypeAlias

from kvrelay import errors
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.frontend.checked_request import CheckedRequest
from kvrelay.services.router.routing.requests import Attempt, InFlightRequest, ParentRequest
from kvrelay.services.router.workers.client import WorkerClient
from kvrelay.services.telemetry.timeline import Timeline

# An event is a worker's output, or a finish reason that ends the choice without a further token.
Event: TypeAlias = generation_pb2.Output | inference_pb2.FinishReason.ValueType

_NO_TOKEN = (
    "No token could be drawn. Most likely the structured output, allowed_token_ids or bad_words "
    "allow none here, or the grammar is too complex. Else the model's logits are NaN."
)


class Choice(InFlightRequest[WorkerClient]):
    """Routing's in-flight request, together with the messages that routing does not know about.

    The transport puts events into it, and the request's stream takes them out.
    """

    def __init__(self, request: CheckedRequest, index: int, parent: ParentRequest) -> None:
        message = request.worker_request(index)
        super().__init__(
            request_id=message.id,
            parent=parent,
            prompt=message.prompt,
            max_tokens=message.sampling.max_tokens,
            cache_salt=message.cache_salt,
        )
        self.events = asyncio.Queue[Event | Exception]()
        self.timeline = Timeline(len(message.prompt))
        self._message = message

    def write_attempt(
        self, attempt: Attempt[WorkerClient], message: generation_pb2.Request
    ) -> None:
        """Fills `message` with what this attempt asks of its workers."""
        message.CopyFrom(self._message)
        message.id = attempt.id
        message.resumed.extend(attempt.resumed)
        message.sampling.max_tokens = attempt.max_tokens

    def deliver(self, output: generation_pb2.Output, decode_worker: str) -> None:
        """Queues an output. Its cached tokens stay those of the first attempt after a migration."""
        self.timeline.note(output, decode_worker)
        output.cached_tokens = self.timeline.cached_tokens
        self.events.put_nowait(output)

    async def next_event(self) -> Event:
        """Returns the next event, or raises the error that ends the choice."""
        event = await self.events.get()
        if isinstance(event, Exception):
            raise event
        if isinstance(event, generation_pb2.Output) and event.error:
            raise self._error_of(event)
        return event

    def _error_of(self, output: generation_pb2.Output) -> Exception:
        if output.no_token and self._message.HasField("constraint"):
            return errors.RequestError(_NO_TOKEN)
        if output.is_transient:
            return errors.UnavailableError(output.error)
        return errors.ModelError(output.error)
