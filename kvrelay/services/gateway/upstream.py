"""The gateway's calls to routers, which outlive the loss of one."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager
from time import monotonic
from typing import Any, TypeVar

import grpc

from kvrelay.config.faults import ResumeOptions
from kvrelay.errors import UnavailableError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.resume import ResumeLimits, Resumer
from kvrelay.services.gateway import metrics
from kvrelay.services.gateway.budget import MemoryBudget
from kvrelay.services.gateway.outgoing import Attempt, OutgoingRequest, WriteDelta
from kvrelay.services.gateway.routers import Router, Routers
from kvrelay.services.runtime.credentials import client_key
from kvrelay.services.runtime.streams import (
    is_lost_router,
    is_overloaded_router,
    is_stopping_router,
)

_MAX_QUERY_ATTEMPTS = 3  # A query may meet more than one router that is being stopped.
# A request that is sent again is unpacked and copied outside any budget, so few are sent at once.
_LARGE_RESENDS_AT_ONCE = 4
# A proxy with no router behind it accepts connections and fails every call. A new request gives up
# after this many such calls, whose pauses add up to about as long as it waits for a restart. A
# request that has lost a router goes on calling for --resume-timeout.
_MAX_UNANSWERED_CALLS = 8

Answer = TypeVar("Answer")

_Query = Callable[[Router], Awaitable[Answer]]


class Upstream:
    """Sends a lost router's queries again, and resumes its requests, through the next router.

    Each method raises UnavailableError if no router can be reached.
    """

    def __init__(self, addresses: Sequence[str], redis: Any, options: ResumeOptions) -> None:
        self._routers = Routers(addresses, redis)
        self._limits = ResumeLimits(
            max_resumes=options.max_resumes,
            timeout_s=options.resume_timeout,
            max_resumes_name="--max-resumes",
            timeout_name="--resume-timeout",
        )
        self._request_copies = MemoryBudget(options.resume_buffer_mib << 20)
        self._resend_turns = asyncio.Semaphore(_LARGE_RESENDS_AT_ONCE)
        self._last_resume_s = -math.inf
        self._running_queries: dict[object, asyncio.Task[Any]] = {}

    async def generate(
        self, request: OutgoingRequest, write_delta: WriteDelta | None = None
    ) -> AsyncGenerator[inference_pb2.GenerateResponse, None]:
        """Yields the request's outputs, whichever routers they come from.

        While the next output is awaited, deltas go to `write_delta` instead, if it takes them.
        Closing the generator cancels the request.
        """
        resumer = Resumer(request.id, request.choice_count, self._limits, monotonic())
        try:
            while not resumer.is_aborted:
                async with self._next_attempt(request, resumer) as (router, attempt):
                    outputs = router.generate_calls.generate(attempt, resumer, write_delta)
                    is_resuming = resumer.lost_routers > 0
                    try:
                        async with aclosing(outputs):
                            async for output in outputs:
                                if is_resuming:
                                    is_resuming = False
                                    self._last_resume_s = monotonic()
                                yield output
                                del output  # This frees it while the next one is awaited.
                        return
                    except grpc.aio.AioRpcError as error:
                        if resumer.is_complete and is_lost_router(error):
                            return
                        pause_s = self._pause_after(error, router, attempt, resumer)
                        if pause_s is None:
                            raise
                await asyncio.sleep(pause_s)
            for ending in resumer.aborted_endings():
                yield ending
        finally:
            request.drop()

    @asynccontextmanager
    async def _next_attempt(
        self, request: OutgoingRequest, resumer: Resumer
    ) -> AsyncIterator[tuple[Router, Attempt]]:
        """Waits for a router, and for the request's turn. The turn ends at the router's receipt."""
        with ExitStack() as turn:
            if not resumer.lost_routers:
                router = await self._routers.connected_or_restarted()
            elif request.is_small:
                router = await self._wait_for_router(resumer)
            else:
                router = await self._wait_for_router_and_turn(resumer)
                turn.callback(self._resend_turns.release)

            def on_taken_up() -> None:
                turn.close()
                if self._limits.max_resumes:
                    request.keep_in(self._request_copies)
                else:
                    request.drop()

            # To join two serialized messages is to merge them.
            additions = resumer.additions(monotonic()).SerializeToString()
            attempt = Attempt(request, await request.serialized() + additions, on_taken_up)
            del additions
            try:
                yield router, attempt
            finally:
                attempt.message = b""

    async def _wait_for_router(self, resumer: Resumer) -> Router:
        while True:
            try:
                return await self._routers.connected()
            except UnavailableError as error:
                problem = str(error)
            await asyncio.sleep(resumer.pause_s(monotonic(), problem))

    async def _wait_for_router_and_turn(self, resumer: Resumer) -> Router:
        """No request holds a turn while there is no router, or the others could not time out."""
        while True:
            router = await self._wait_for_router(resumer)
            await self._resend_turns.acquire()
            if self._routers.is_in_use(router):
                return router
            self._resend_turns.release()
            resumer.count_wait_from(self._last_resume_s)  # Until then, the queue was moving.

    def _pause_after(
        self, error: grpc.aio.AioRpcError, router: Router, attempt: Attempt, resumer: Resumer
    ) -> float | None:
        """Returns the pause before a failed call's request is sent again, or None if it is not."""
        if is_lost_router(error):
            self._routers.leave(router)
            if attempt.is_taken_up:
                resumer.on_router_lost(monotonic(), was_stopped=is_stopping_router(error))
                return 0.0
            resumer.unanswered_calls += 1
            if resumer.unanswered_calls < _MAX_UNANSWERED_CALLS:
                resumer.count_wait_from(monotonic())  # The call may have waited behind a burst.
            elif not resumer.lost_routers:
                return None
        elif resumer.lost_routers and is_overloaded_router(error):
            # A lost router's requests may be many. They wait for as long as some are getting in.
            resumer.count_wait_from(self._last_resume_s)
        else:
            return None
        return resumer.pause_s(monotonic(), error.details() or "")

    async def call_serialized(self, method: str, request: bytes) -> bytes:
        """Calls a method of the Inference service that has one request and one reply."""
        return await self._ask(
            lambda router: router.call_serialized(method, request), waits_for_restart=True
        )

    async def metrics_text(self) -> str:
        return await self._ask(lambda router: metrics.collect(router.channel))

    async def cluster_info(self) -> inference_pb2.ClusterInfo:
        return await self._ask(Router.cluster_info)

    async def model_info(self) -> inference_pb2.ModelInfo:
        return await self._ask_coalesced(Router.model_info, waits_for_restart=True)

    async def check_serving(self) -> None:
        """Raises unless a request would succeed now."""
        await self._ask_coalesced(Router.check_serving)

    async def _ask(self, query: _Query[Answer], *, waits_for_restart: bool = False) -> Answer:
        """A client's query waits for a router's restart. A monitor's must learn of the loss."""
        routers = self._routers
        find_router = routers.connected_or_restarted if waits_for_restart else routers.connected
        attempt = 1
        while True:
            router = await find_router()
            try:
                return await query(router)
            except grpc.aio.AioRpcError as error:
                if not is_lost_router(error) or attempt == _MAX_QUERY_ATTEMPTS:
                    raise
            routers.leave(router)
            attempt += 1

    async def _ask_coalesced(
        self, query: _Query[Answer], *, waits_for_restart: bool = False
    ) -> Answer:
        """Runs a query once for all who ask it at the same time with one key. It caches nothing."""
        query_id = (query, client_key.get())
        task = self._running_queries.get(query_id)
        if task is None:
            task = asyncio.create_task(self._ask(query, waits_for_restart=waits_for_restart))
            task.add_done_callback(lambda _: self._running_queries.pop(query_id))
            self._running_queries[query_id] = task
        await asyncio.wait([task])
        if error := task.exception():
            raise error.with_traceback(None)  # The traceback would grow by every caller's frames.
        answer: Answer = task.result()
        return answer
