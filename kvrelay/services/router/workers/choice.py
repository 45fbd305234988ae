"""One choice of a request: the message for its workers, and the queue of what they produce."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from kvrelay import errors
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.frontend.checked_request import CheckedRequest
from kvrelay.services.router.routing.requests import Attempt, InFlightRequest, ParentRequest
from kvrelay.services.router.workers.client import WorkerClient
from kvrelay.services.telemetry.timeline import Timeline


class PlainToken(NamedTuple):
    """A token that has no logprobs, and is neither its worker's first nor its last."""

    id: int


# A finish reason ends the choice without a further token. None only wakes the choice's task.
Event: TypeAlias = generation_pb2.Output | PlainToken | inference_pb2.FinishReason.ValueType | None
# This handles the first few of some plain tokens at once, and returns how many.
TakeTokens = Callable[[list[int]], int]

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
        self.client_request_id = request.id
        resumed = request.resume.choices.get(index)
        if resumed:
            self.tokens.extend(resumed.token_ids)
            self.arithmetic = resumed.arithmetic
        self.events = asyncio.Queue[Event | Exception]()
        self.timeline = Timeline(len(message.prompt), is_resumed=resumed is not None)
        self._message = message
        self._take_tokens: TakeTokens | None = None  # This is set while the next event is awaited.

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

    def deliver_plain_tokens(self, token_ids: list[int], now_s: float) -> None:
        """Offers the tokens to the stream, if it has handled all before them. Queues the rest."""
        self.timeline.note_plain_tokens(len(token_ids), now_s)
        taken = 0
        if self._take_tokens and self.events.empty():
            try:
                taken = self._take_tokens(token_ids)
            except Exception as error:  # This must end only this choice, and not the whole report.
                self.events.put_nowait(error)
                return
        for token_id in token_ids[taken:]:
            self.events.put_nowait(PlainToken(token_id))

    async def next_event(self, take_tokens: TakeTokens | None = None) -> Event:
        """Returns the next event, or raises the error that ends the choice.

        Meanwhile plain tokens go to `take_tokens`, which saves a task switch for each of them.
        """
        self._take_tokens = take_tokens
        try:
            event = await self.events.get()
        finally:
            self._take_tokens = None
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
