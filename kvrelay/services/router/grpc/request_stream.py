"""Runs all choices of a checked request, and writes their responses to the client's stream."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from kvrelay import errors
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.router.frontend.checked_request import CheckedRequest
from kvrelay.services.router.grpc.choice_writer import ChoiceWriter
from kvrelay.services.router.grpc.feed import FeedStream
from kvrelay.services.router.grpc.readers import Response, Send, SlowReaders
from kvrelay.services.router.routing.dispatcher import OutdatedRequestError
from kvrelay.services.router.routing.requests import ParentRequest
from kvrelay.services.router.workers.choice import Choice
from kvrelay.services.router.workers.transport import ChoiceDispatcher
from kvrelay.services.telemetry.monitor import RequestRecord

CheckAgain = Callable[[], Awaitable[tuple[CheckedRequest, ParentRequest]]]

_ABORT = inference_pb2.FINISH_REASON_ABORT
_LENGTH = inference_pb2.FINISH_REASON_LENGTH
_MAX_CHOICES_IN_FLIGHT = 128  # One batch of prompts must not fill every queue.


class RequestStream:
    """One client's request, from its first submission to its last response."""

    def __init__(
        self,
        request: CheckedRequest,
        parent: ParentRequest,
        dispatcher: ChoiceDispatcher,
        slow_readers: SlowReaders,
        call: RequestRecord,
        deltas: FeedStream | None = None,
    ) -> None:
        """`deltas` is the call's stream on a feed, if its gateway takes deltas."""
        self.id = request.id
        self.open_choices = request.choice_count - request.resume.finished_count
        self._request = request
        self._parent = parent
        self._dispatcher = dispatcher
        self._slow_readers = slow_readers
        self._call = call
        self._deltas = deltas
        self._in_flight: set[Choice] = set()
        self._choice_ended = asyncio.Event()
        self._aborted = False
        self._error: Exception | None = None  # why the router has ended the request
        self._is_uncounted_resume = parent.is_resumed
        call.request_id = self.id
        call.unfinished = self.open_choices

    def replaces(self, other: "RequestStream") -> bool:
        """Returns whether this is a later call for the same request, whose client has moved on."""
        is_later = self._request.resume.attempt > other._request.resume.attempt
        return is_later and self._request.origin.digest == other._request.origin.digest

    def abort(self) -> None:
        self._aborted = True
        self._choice_ended.set()
        for choice in self._in_flight:
            self._dispatcher.finish(choice)
            choice.events.put_nowait(_ABORT)

    def fail(self, error: Exception) -> None:
        """Ends the request with an error, after the tokens that have already come."""
        self._error = error
        self._choice_ended.set()
        for choice in self._in_flight:
            self._dispatcher.finish(choice)
            choice.events.put_nowait(error)

    async def run(self, send: Send, check_again: CheckAgain) -> None:
        """Returns when every choice has ended. The failure of one choice ends them all.

        `check_again` is called if the model's settings change before the first token.
        """
        try:
            async with self._slow_readers.watch(send, self._unread_tokens) as watched_send:
                while True:
                    try:
                        return await self._run_choices(watched_send)
                    except OutdatedRequestError:  # Nothing has been sent to the client yet.
                        self._call.timelines.clear()
                        self._request, self._parent = await check_again()
        except errors.OverloadedError:
            self._dispatcher.counts.refused += 1
            raise

    def _unread_tokens(self) -> int:
        return sum(choice.events.qsize() for choice in self._in_flight)

    async def _run_choices(self, send: Send) -> None:
        """Starts each prompt's first choice at once, and its siblings after its first token.

        The siblings then find the prompt in the prefix cache, instead of each computing it.
        """
        if self._request.choice_count == 1:
            return await self._run_choice(0, send)
        n = self._request.n
        send_lock = asyncio.Lock()  # A gRPC call allows only one write at a time.

        async def locked_send(response: Response) -> None:
            async with send_lock:
                await send(response)

        def start_siblings(first_index: int) -> None:
            for index in range(first_index + 1, first_index + n):
                tasks.create_task(self._run_choice(index, locked_send))

        try:
            async with asyncio.TaskGroup() as tasks:
                for first_index in range(0, self._request.choice_count, n):
                    on_started = partial(start_siblings, first_index)
                    tasks.create_task(self._run_choice(first_index, locked_send, on_started))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _run_choice(
        self, index: int, send: Send, on_started: Callable[[], None] = lambda: None
    ) -> None:
        resumed = self._request.resume.choices.get(index)
        if resumed and resumed.is_finished:
            on_started()
            return
        writer = ChoiceWriter(self.id, self._request, index, send, self._deltas)
        is_at_length = False
        if resumed:
            await writer.replay(resumed)
            max_tokens = self._request.prompt_of(index).first_choice.sampling.max_tokens
            is_at_length = len(resumed.token_ids) >= max_tokens
        choice = None if is_at_length else await self._submit(index)
        if choice is None:
            on_started()  # The siblings have to go on, if only to report the abort.
            writer.add(_LENGTH if is_at_length else _ABORT)
        else:
            try:
                first_event = await choice.next_event()
                on_started()
                await writer.write_until_finished(choice, first_event)
            finally:
                self._in_flight.remove(choice)
                self._dispatcher.finish(choice)
                self._choice_ended.set()

        # The books are closed before the last response, on which the client may act at once.
        self.open_choices -= 1
        response = writer.take_response()
        if response.finish_reason != _ABORT:
            self._call.unfinished -= 1
        if choice and self._request.output.return_timeline:
            response.timeline.extend(choice.timeline.describe())
        await send(response)

    async def _submit(self, index: int) -> Choice | None:
        """Waits until the dispatcher takes the choice. Returns None if the request is aborted."""
        while not self._aborted:
            if self._error:
                raise self._error
            if len(self._in_flight) < _MAX_CHOICES_IN_FLIGHT:
                choice = Choice(self._request, index, self._parent)
                try:
                    self._dispatcher.submit(choice)
                except errors.OverloadedError:
                    if not self._in_flight:  # Otherwise this request's own choices will make room.
                        raise
                else:
                    self._in_flight.add(choice)
                    self._call.follow(choice.timeline)
                    if self._is_uncounted_resume:
                        self._is_uncounted_resume = False
                        self._dispatcher.counts.resumed += 1
                    return choice
            self._choice_ended.clear()
            await self._choice_ended.wait()
        return None
