"""Runs an admitted request: all of its choices, onto one stream."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from functools import partial

from kvrelay import errors
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.frontend.input_processor import Admitted, off_the_loop
from kvrelay.services.router.frontend.output_processor import OutputProcessor
from kvrelay.services.router.grpc.readers import Response, Send
from kvrelay.services.router.routing.dispatcher import OutdatedRequestError
from kvrelay.services.router.routing.requests import ParentRequest
from kvrelay.services.router.workers.choice import Choice, Event
from kvrelay.services.router.workers.connections import WorkerConnections
from kvrelay.services.telemetry.monitor import Call

Admit = Callable[[], Awaitable[tuple[Admitted, ParentRequest]]]

_ABORT = inference_pb2.FINISH_REASON_ABORT
_MAX_CHOICES_IN_FLIGHT = 128  # One batch of prompts must not fill every queue.
_MAX_MESSAGE_TOKENS = 256
# A stream gets a message a token. Once it is this far behind, larger ones let it catch up.
_BEHIND_TOKENS = 8
_NO_TOKEN = (
    "No token could be drawn. Most likely the structured output, allowed_token_ids or bad_words "
    "allow none here, or the grammar is too complex. Else the model's logits are NaN."
)


class RequestStream:
    def __init__(
        self, admitted: Admitted, parent: ParentRequest, connections: WorkerConnections, call: Call
    ) -> None:
        self.id = admitted.given.request_id or admitted.prompts[0].request.id
        self._choice_count = admitted.n * len(admitted.prompts)
        self.open_choices = self._choice_count
        call.request_id = self.id
        call.unfinished = self.open_choices
        self._admitted = admitted
        self._parent = parent
        self._call = call
        self._dispatcher = connections.dispatcher
        self._readers = connections.readers
        # Workers share their batch between requests by this id. A client's own could repeat.
        self._parent_id = secrets.token_hex(12) if self.open_choices > 1 else ""
        self._in_flight: set[Choice] = set()
        self._choice_ended = asyncio.Event()
        self._aborted = False

    def abort(self) -> None:
        self._aborted = True
        self._choice_ended.set()
        for choice in self._in_flight:
            self._dispatcher.finish(choice)
            choice.events.put_nowait(_ABORT)

    async def run(self, send: Send, admit_again: Admit) -> None:
        """The failure of one choice ends them all."""
        try:
            async with self._readers.watch(send, self._unread_tokens) as watched:
                while True:
                    try:
                        return await self._run_choices(watched)
                    except OutdatedRequestError:  # Nothing has been sent to the client yet.
                        self._call.timelines.clear()
                        self._admitted, self._parent = await admit_again()
        except errors.OverloadedError:
            self._dispatcher.counts.refused += 1
            raise

    def _unread_tokens(self) -> int:
        return sum(choice.events.qsize() for choice in self._in_flight)

    async def _run_choices(self, send: Send) -> None:
        if self._choice_count == 1:
            return await self._run_choice(0, send, start_siblings=lambda: None)
        n = self._admitted.n
        turn = asyncio.Lock()

        async def send_in_turn(response: Response) -> None:
            async with turn:
                await send(response)

        def start_siblings(first: int) -> None:
            for index in range(first + 1, first + n):
                tasks.create_task(self._run_choice(index, send_in_turn, lambda: None))

        try:
            async with asyncio.TaskGroup() as tasks:
                for first in range(0, self._choice_count, n):
                    siblings = partial(start_siblings, first)
                    tasks.create_task(self._run_choice(first, send_in_turn, siblings))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _run_choice(self, index: int, send: Send, start_siblings: Callable[[], None]) -> None:
        admitted = self._admitted
        prompt = admitted.prompts[index // admitted.n]
        reply = OutputProcessor(admitted, prompt)
        name = admitted.given.model or admitted.model.info.name
        response = Response(request_id=self.id, index=index, model=name)
        choice = await self._submit(prompt.request, sibling=index % admitted.n)
        try:
            event = await _next_event(choice)
            start_siblings()  # They wait until now, so that they find the prompt in the cache.
            if isinstance(event, generation_pb2.Output):
                describe = partial(reply.describe_prompt, event.token, response)
                await off_the_loop(describe, event.ByteSize())
            gathering = few = admitted.given.few_messages
            while True:
                if isinstance(event, generation_pb2.Output):
                    reply.add(event, response)
                else:
                    reply.end(event, response)
                if response.finish_reason or choice is None:
                    break
                waiting = choice.events.qsize()
                gathering = few or waiting >= (1 if gathering else _BEHIND_TOKENS)
                if not gathering or len(response.token_ids) >= _MAX_MESSAGE_TOKENS:
                    reply.count(response)
                    await send(response)
                    response = Response(request_id=self.id, index=index)
                try:
                    event = await _next_event(choice)
                except Exception:
                    if response.token_ids and not few:  # a stream gets all that came before
                        reply.count(response)
                        await send(response)
                    raise
        finally:
            if choice:
                self._in_flight.remove(choice)
                self._dispatcher.finish(choice)
                self._choice_ended.set()
        self.open_choices -= 1
        if response.finish_reason != _ABORT:
            self._call.unfinished -= 1
        if choice and admitted.given.return_timeline:
            response.timeline.extend(choice.timeline.describe())
        reply.count(response)
        await send(response)

    async def _submit(self, first: generation_pb2.Request, sibling: int) -> Choice | None:
        """Returns None if the request has been aborted."""
        while not self._aborted:
            if len(self._in_flight) < _MAX_CHOICES_IN_FLIGHT:
                message = _sibling(first, sibling) if sibling else first
                message.parent_id = self._parent_id
                choice = Choice(message, self._parent)
                try:
                    self._dispatcher.submit(choice)
                except errors.OverloadedError:
                    if not self._in_flight:  # Otherwise its own choices will make room.
                        raise
                else:
                    self._in_flight.add(choice)
                    self._call.follow(choice.timeline)
                    return choice
            self._choice_ended.clear()
            await self._choice_ended.wait()
        return None


def _sibling(first: generation_pb2.Request, number: int) -> generation_pb2.Request:
    request = generation_pb2.Request()
    request.CopyFrom(first)
    request.id = secrets.token_hex(12)
    request.sampling.seed = (first.sampling.seed + number + 2**63) % 2**64 - 2**63
    return request


async def _next_event(choice: Choice | None) -> Event:
    if choice is None:
        return _ABORT
    event = await choice.events.get()
    if isinstance(event, Exception):
        raise event
    if isinstance(event, generation_pb2.Output) and event.error:
        if event.no_token and choice.message.HasField("constraint"):
            raise errors.RequestError(_NO_TOKEN)
        raise (errors.UnavailableError if event.may_pass else errors.ModelError)(event.error)
    return event
