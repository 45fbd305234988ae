"""The gateway's connection to a router, and the move to another when that is lost."""

import asyncio
import logging
import math
import random
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from time import monotonic
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.config.faults import ResumeOptions
from kvrelay.directory.view import read_members
from kvrelay.errors import UnavailableError
from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from kvrelay.resume import ResumeLimits, Resumer
from kvrelay.services.gateway import metrics
from kvrelay.services.gateway.budget import MemoryBudget
from kvrelay.services.gateway.feed import GenerateCalls, method_path
from kvrelay.services.gateway.outgoing import Attempt, OutgoingRequest, WriteDelta
from kvrelay.services.runtime.credentials import client_key
from kvrelay.services.runtime.network import open_channel
from kvrelay.services.runtime.streams import (
    is_lost_router,
    is_overloaded_router,
    is_stopping_router,
)

_CONNECT_TIMEOUT_S = 1.0
_REFRESH_INTERVAL_S = 2.0
# A query may wait behind a burst of requests. The channel's pings find out sooner than this that a
# router is frozen or cut off.
_QUERY_TIMEOUT_S = 60.0
_MAX_QUERY_ATTEMPTS = 3  # A query may meet more than one router that is being stopped.
# A request that is sent again is unpacked and copied outside any budget, so few are sent at once.
_LARGE_RESENDS_AT_ONCE = 4

Answer = TypeVar("Answer")

logger = logging.getLogger(__name__)


class _Router:
    """A channel that has connected, and the clients that use it."""

    def __init__(self, address: str, channel: grpc.aio.Channel) -> None:
        self.address = address
        self.channel = channel
        self.inference = inference_pb2_grpc.InferenceStub(channel)
        self.health: Any = health_pb2_grpc.HealthStub(channel)
        self.generate_calls = GenerateCalls(channel)

    async def cluster_info(self) -> inference_pb2.ClusterInfo:
        request = inference_pb2.GetClusterInfoRequest()
        return await self.inference.GetClusterInfo(request, timeout=_QUERY_TIMEOUT_S)

    async def model_info(self) -> inference_pb2.ModelInfo:
        request = inference_pb2.GetModelInfoRequest()
        return await self.inference.GetModelInfo(request, timeout=_QUERY_TIMEOUT_S)

    async def check_serving(self) -> None:
        await self.model_info()  # Unlike the health check, this shows that the key is accepted.
        reply = await self.health.Check(health_pb2.HealthCheckRequest(), timeout=_QUERY_TIMEOUT_S)
        if reply.status != reply.SERVING:
            raise UnavailableError("The router is draining, or has no decode worker.")

    async def call_serialized(self, method: str, request: bytes) -> bytes:
        call: Any = self.channel.unary_unary(method_path(method))
        reply: bytes = await call(request)
        return reply


_Query = Callable[[_Router], Awaitable[Answer]]


class Upstream:
    """Stays with one router while it answers, and then looks for another.

    When a router is lost, its queries are sent again, and its requests are resumed. Each method
    raises UnavailableError if no router can be reached.
    """

    def __init__(self, addresses: Sequence[str], redis: Any, options: ResumeOptions) -> None:
        self._redis = redis
        self._addresses = addresses
        self._limits = ResumeLimits(
            max_resumes=options.max_resumes,
            timeout_s=options.resume_timeout,
            max_resumes_name="--max-resumes",
            timeout_name="--resume-timeout",
        )
        self._request_copies = MemoryBudget(options.resume_buffer_mib << 20)
        self._resend_turns = asyncio.Semaphore(_LARGE_RESENDS_AT_ONCE)
        self._router: _Router | None = None
        self._lost_address = ""
        self._lost_at_s = -math.inf
        self._last_resume_s = -math.inf
        # Connecting starts now, so that the first burst of requests does not wait for it.
        self._connecting = asyncio.create_task(self._connect())
        self._refreshing = asyncio.create_task(self._keep_addresses_fresh()) if redis else None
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
    ) -> AsyncIterator[tuple[_Router, Attempt]]:
        """Waits for a router, and for the request's turn. The turn ends at the router's receipt."""
        router = await self._wait_for_router(resumer)
        with ExitStack() as turn:
            if resumer.lost_routers and not request.is_small:
                await self._resend_turns.acquire()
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

    async def _wait_for_router(self, resumer: Resumer) -> _Router:
        """A new request waits too if a router was lost lately, since that may be restarting."""
        while True:
            try:
                return await self._connected()
            except UnavailableError as error:
                was_lost_lately = monotonic() - self._lost_at_s < self._limits.timeout_s
                if not (resumer.is_waiting or was_lost_lately):
                    raise
                problem = str(error)
            await asyncio.sleep(resumer.pause_s(monotonic(), problem))

    def _pause_after(
        self, error: grpc.aio.AioRpcError, router: _Router, attempt: Attempt, resumer: Resumer
    ) -> float | None:
        """Returns the pause before a failed call's request is sent again, or None if it is not."""
        if is_lost_router(error):
            self._leave(router)
            if attempt.is_taken_up:
                resumer.on_router_lost(monotonic(), was_stopped=is_stopping_router(error))
                return 0.0
        elif resumer.lost_routers and is_overloaded_router(error):
            # A lost router's requests may be many. They wait for as long as some are getting in.
            resumer.count_wait_from(self._last_resume_s)
        else:
            return None
        return resumer.pause_s(monotonic(), error.details() or "")

    async def call_serialized(self, method: str, request: bytes) -> bytes:
        """Calls a method of the Inference service that has one request and one reply."""
        return await self._ask(lambda router: router.call_serialized(method, request))

    async def metrics_text(self) -> str:
        return await self._ask(lambda router: metrics.collect(router.channel))

    async def cluster_info(self) -> inference_pb2.ClusterInfo:
        return await self._ask(_Router.cluster_info)

    async def model_info(self) -> inference_pb2.ModelInfo:
        return await self._ask_coalesced(_Router.model_info)

    async def check_serving(self) -> None:
        """Raises unless a request would succeed now."""
        await self._ask_coalesced(_Router.check_serving)

    async def _ask(self, query: _Query[Answer]) -> Answer:
        attempt = 1
        while True:
            router = await self._connected()
            try:
                return await query(router)
            except grpc.aio.AioRpcError as error:
                if not is_lost_router(error) or attempt == _MAX_QUERY_ATTEMPTS:
                    raise
            self._leave(router)
            attempt += 1

    async def _ask_coalesced(self, query: _Query[Answer]) -> Answer:
        """Runs a query once for all who ask it at the same time with one key. It caches nothing."""
        query_id = (query, client_key.get())
        task = self._running_queries.get(query_id)
        if task is None:
            task = asyncio.create_task(self._ask(query))
            task.add_done_callback(lambda _: self._running_queries.pop(query_id))
            self._running_queries[query_id] = task
        await asyncio.wait([task])
        if error := task.exception():
            raise error.with_traceback(None)  # The traceback would grow by every caller's frames.
        answer: Answer = task.result()
        return answer

    def _leave(self, router: _Router) -> None:
        """Makes the next call connect anew. A stopping router's channel may still look ready."""
        if self._router is not router:
            return
        # The channel is dropped and not closed, because calls may still be ending on it.
        self._router = None
        self._lost_address = router.address
        self._lost_at_s = monotonic()
        logger.warning(
            "Lost the router at %s. Requests that it does not finish move to the next one.",
            router.address,
        )

    async def _connected(self) -> _Router:
        if self._router:
            if _is_ready(self._router.channel):
                return self._router
            self._leave(self._router)
        if self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
        router = await asyncio.shield(self._connecting)  # All who wait share this one attempt.
        if router is None:
            tried = ", ".join(self._addresses)
            raise UnavailableError(f"No router answers at {tried}." if tried else "No router yet.")
        return router

    async def _connect(self) -> _Router | None:
        if self._redis is not None:
            await self._refresh_addresses()
        shuffled = random.sample(self._addresses, len(self._addresses))
        for address in sorted(shuffled, key=lambda address: address == self._lost_address):
            channel = open_channel(address)
            with suppress(TimeoutError):
                async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                    await channel.channel_ready()
            # The state decides, because a busy event loop can time out on a channel that is ready.
            if _is_ready(channel):
                self._router = _Router(address, channel)
                return self._router
            await channel.close()
        return None

    async def _keep_addresses_fresh(self) -> None:
        """Learns of new routers in good time, since Redis may be down when one is needed."""
        while True:
            await asyncio.sleep(_REFRESH_INTERVAL_S)
            await self._refresh_addresses()

    async def _refresh_addresses(self) -> None:
        """Reads the routers from the directory. If that gives none, the last list stays."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                members = await read_members(self._redis)
            addresses = [member.address for member in members if member.role == "router"]
            if addresses:
                self._addresses = addresses


def _is_ready(channel: grpc.aio.Channel) -> bool:
    return channel.get_state() == grpc.ChannelConnectivity.READY
