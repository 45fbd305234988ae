"""Runs a response that has `background: true`, whether or not its client stays.

Only this gateway generates it. The others learn its status from its record, and cancel it there.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from fastapi import Request, Response

from kvrelay.directory.records import LEASE_S, RecordStore, State
from kvrelay.errors import UnavailableError
from kvrelay.proto.v1.inference_pb2 import GenerateRequest, GenerateResponse
from kvrelay.services.gateway import http_errors
from kvrelay.services.gateway.apis.responses.formatter import MAX_STREAMED_LOGPROBS
from kvrelay.services.gateway.apis.responses.store import LOST_MESSAGE, ResponseRecord
from kvrelay.services.gateway.apis.responses.storing import (
    DELETED_MESSAGE,
    StorableFormatter,
    too_many_logprobs,
)
from kvrelay.services.gateway.budget import MemoryClaim
from kvrelay.services.gateway.detached import EventQueue
from kvrelay.services.gateway.http_errors import HttpError
from kvrelay.services.gateway.protocol import RouterAccess

MAX_RUNNING = 256  # in one gateway process
# A router's refusal that comes within this time is the answer to the POST, as for any request.
_REFUSAL_WAIT_S = 1.0
_RETRY_S = 0.25

logger = logging.getLogger(__name__)


class BackgroundFormatter(StorableFormatter):
    def queued_events(self) -> bytes:
        self.status = "queued"
        self._send_response("response.created")
        self._send_response("response.queued")
        self._has_begun = True
        return self._writer.take()

    def in_progress_events(self) -> bytes:
        self.status = "in_progress"
        self._send_response("response.in_progress")
        return self._writer.take()

    def events(self, output: GenerateResponse) -> bytes:
        if self._tokens.logprob_count > MAX_STREAMED_LOGPROBS:
            raise too_many_logprobs()
        return super().events(output)

    def cancelled_events(self) -> bytes:
        """The API has no event for this. Clients take `response.incomplete` for the end."""
        if self._open_item:
            self._settle_open_item("incomplete")
        self.status = "cancelled"
        self._ending = {}
        self._send_response("response.incomplete")
        return self._writer.take()


class BackgroundResponses:
    """Starts a gateway's background responses, and bounds their number."""

    def __init__(self, router: RouterAccess) -> None:
        self._router = router
        self._running: set[_Run] = set()

    async def start(
        self,
        http: Request,
        request: GenerateRequest,
        formatter: BackgroundFormatter,
        input_json: bytes,
    ) -> Response:
        if len(self._running) >= MAX_RUNNING:
            raise http_errors.overloaded(f"This gateway runs {MAX_RUNNING} background responses.")
        router = self._router
        assert router.records
        run = _Run(router, router.records, formatter, on_end=self._running.discard)
        self._running.add(run)
        return await run.start(http, request, input_json)


class _Run:
    def __init__(
        self,
        router: RouterAccess,
        records: RecordStore,
        formatter: BackgroundFormatter,
        on_end: Callable[["_Run"], None],
    ) -> None:
        self._router = router
        self._formatter = formatter
        self._on_end = on_end
        self._record = ResponseRecord(records, formatter.response_id)
        self._events = EventQueue(router.reply_budget)  # It stays empty unless the client streams.
        self._claim = MemoryClaim(router.reply_budget)
        self._claim.on_eviction = self._interrupt
        self._generating: asyncio.Task[None] | None = None
        self._state = State.RUNNING  # of the record, as far as this gateway knows
        # This gets the router's refusal, or None at the first output.
        self._verdict: asyncio.Future[HttpError | None] = asyncio.Future()

    async def start(self, http: Request, request: GenerateRequest, input_json: bytes) -> Response:
        formatter = self._formatter
        router = self._router
        try:
            self._events.put(formatter.queued_events())
            queued_json = formatter.response_json()
            await self._record.begin(queued_json, input_json, self._on_stop)
            self._reserve(len(queued_json))
            outputs = router.generate_detached(http, request, formatter.reply_id)
        except BaseException:
            self._events.abandon()
            self._end()
            router.detached.start(self._record.discard())
            raise
        self._generating = asyncio.create_task(self._generate(outputs))
        router.detached.start(self._see_through(self._generating))

        await asyncio.wait([self._verdict], timeout=_REFUSAL_WAIT_S)
        self._give_verdict(None)
        if refusal := self._verdict.result():
            self._events.abandon()
            raise refusal.copy()
        if formatter.stream:
            return router.stream_events(self._events)
        return router.send_json(queued_json)

    async def _generate(self, outputs: AsyncGenerator[GenerateResponse, None]) -> None:
        formatter = self._formatter
        async with aclosing(outputs):
            async for output in outputs:
                if formatter.status == "queued":
                    self._give_verdict(None)
                    self._events.put(formatter.in_progress_events())
                    # The next token does not wait for this.
                    self._router.detached.start(self._record.update(formatter.response_json()))
                self._reserve(output.ByteSize())
                self._events.put(formatter.events(output))
                if output.finish_reason:
                    return
        raise UnavailableError("The router ended the stream early.")

    async def _see_through(self, generating: asyncio.Task[None]) -> None:
        """Waits for the generation to end, records how, and only then tells a stream's client."""
        try:
            await asyncio.wait([generating])
            failure = _failure_of(generating)
            if failure and self._give_verdict(failure):
                await self._record.discard()
                return
            if failure:
                self._formatter.fail(failure)
            try:
                await self._finish_record()
            except UnavailableError as error:
                logger.warning("A background response is lost. %s", error)
                failure = http_errors.as_http_error(error)
            self._events.put(self._last_events(failure))
        finally:
            self._end()

    async def _finish_record(self) -> None:
        """Outlasts a short outage of Redis. After a longer one, the lease has run out anyway."""
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + LEASE_S
        while self._state is State.RUNNING:
            try:
                self._state = await self._formatter.finish_record(self._record)
            except UnavailableError:
                if loop.time() > deadline_s:
                    raise
                await asyncio.sleep(_RETRY_S)

    def _last_events(self, failure: HttpError | None) -> bytes:
        formatter = self._formatter
        match self._state:
            case State.CANCELLED:
                return formatter.cancelled_events()
            case State.LOST:
                failure = HttpError(503, LOST_MESSAGE)
            case State.MISSING:
                failure = HttpError(503, DELETED_MESSAGE)
        return formatter.error_events(failure) if failure else formatter.closing_events({})

    def _give_verdict(self, refusal: HttpError | None) -> bool:
        """Returns False if the answer to the POST is already decided."""
        if self._verdict.done():
            return False
        self._verdict.set_result(refusal)
        return True

    def _reserve(self, size_bytes: int) -> None:
        if not self._claim.grow(size_bytes):
            raise _out_of_memory()

    def _on_stop(self, state: State) -> None:
        self._state = state
        self._interrupt()

    def _interrupt(self) -> None:
        if self._generating:
            self._generating.cancel()

    def _end(self) -> None:
        self._record.release()
        self._claim.release()
        self._claim.on_eviction = None
        self._events.close()
        self._on_end(self)


def _failure_of(generating: asyncio.Task[None]) -> HttpError | None:
    if generating.cancelled():
        # It was evicted, or else its record was stopped, and the record's state then prevails.
        return _out_of_memory()
    error = generating.exception()
    if error is None:
        return None
    assert isinstance(error, Exception)
    if not isinstance(error, http_errors.EXPECTED):
        logger.error("A background response failed.", exc_info=error)
    return http_errors.as_http_error(error).copy()


def _out_of_memory() -> HttpError:
    return http_errors.overloaded("Too many large replies are being held (--reply-buffer-mib).")
