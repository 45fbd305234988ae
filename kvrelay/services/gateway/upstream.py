"""The gateway's connection to a router."""

import asyncio
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.directory.view import read_members
from kvrelay.errors import UnavailableError
from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from kvrelay.services.gateway import metrics
from kvrelay.services.gateway.feed import GenerateCalls, method_path
from kvrelay.services.gateway.outgoing import OutgoingRequest, WriteDelta
from kvrelay.services.runtime.credentials import client_key
from kvrelay.services.runtime.network import open_channel
from kvrelay.services.runtime.streams import ROUTER_ERROR_TRAILER, STATUSES_OF_A_LOST_ROUTER

_CONNECT_TIMEOUT_S = 1.0
# A query may wait behind a burst of requests. The channel's pings find out sooner than this that a
# router is frozen or cut off.
_QUERY_TIMEOUT_S = 60.0
_MAX_ATTEMPTS = 3  # A call may meet more than one router that is being stopped.

Answer = TypeVar("Answer")


class _Router:
    """A channel that has connected, and the clients that use it."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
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
    """Stays with one router while it answers, and then asks the directory, if any, for another.

    When a router is lost, its queries are sent again, and so are the requests that it had not
    taken up. Each method raises UnavailableError if no router can be reached.
    """

    def __init__(self, address: str | None, redis: Any) -> None:
        self._redis = redis
        self._addresses = [address] if address else []
        self._router: _Router | None = None
        # Connecting starts now, so that the first burst of requests does not wait for it.
        self._connecting = asyncio.create_task(self._connect())
        self._running_queries: dict[object, asyncio.Task[Any]] = {}

    async def generate(
        self, request: OutgoingRequest, write_delta: WriteDelta | None = None
    ) -> AsyncGenerator[inference_pb2.GenerateResponse, None]:
        """Yields the request's outputs. Closing the generator cancels the request.

        While the next output is awaited, deltas go to `write_delta` instead, if it takes them.
        """
        attempt = 1
        while True:
            router = await self._connected()
            try:
                outputs = router.generate_calls.generate(request, write_delta)
                async with aclosing(outputs):
                    async for output in outputs:
                        yield output
                        del output  # This frees it while the next one is awaited.
                return
            except grpc.aio.AioRpcError as error:
                if request.is_taken_up or not _may_send_again(error, attempt):
                    raise
            self._leave(router)
            attempt += 1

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
                if not _may_send_again(error, attempt):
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
        if self._router is router:
            self._router = None

    async def _connected(self) -> _Router:
        if self._router and _is_ready(self._router.channel):
            return self._router
        if self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
        router = await asyncio.shield(self._connecting)  # All who wait share this one attempt.
        if router is None:
            tried = ", ".join(self._addresses)
            raise UnavailableError(f"No router answers at {tried}." if tried else "No router yet.")
        return router

    async def _connect(self) -> _Router | None:
        # The old channel is dropped and not closed, because calls may still be ending on it.
        self._router = None
        if self._redis is not None:
            await self._refresh_addresses()
        shuffled = random.sample(self._addresses, len(self._addresses))
        for address in shuffled:
            channel = open_channel(address)
            with suppress(TimeoutError):
                async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                    await channel.channel_ready()
            # The state decides, because a busy event loop can time out on a channel that is ready.
            if _is_ready(channel):
                self._router = _Router(channel)
                return self._router
            await channel.close()
        return None

    async def _refresh_addresses(self) -> None:
        """Reads the routers from the directory. If that gives none, the last list stays."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                members = await read_members(self._redis)
            addresses = [member.address for member in members if member.role == "router"]
            if addresses:
                self._addresses = addresses


def _may_send_again(error: grpc.aio.AioRpcError, attempt: int) -> bool:
    # gRPC may drop a receipt if an error follows it at once, so only the trailer shows for
    # certain that the router answered.
    is_routers_answer = ROUTER_ERROR_TRAILER in (error.trailing_metadata() or ())
    router_is_lost = error.code() in STATUSES_OF_A_LOST_ROUTER and not is_routers_answer
    return router_is_lost and attempt < _MAX_ATTEMPTS


def _is_ready(channel: grpc.aio.Channel) -> bool:
    return channel.get_state() == grpc.ChannelConnectivity.READY
