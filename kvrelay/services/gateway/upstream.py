"""The gateway's connection to a router."""

import asyncio
import random
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.directory.view import read_members
from kvrelay.errors import UnavailableError
from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from kvrelay.services.gateway.feed import GenerateCalls
from kvrelay.services.runtime.credentials import client_key
from kvrelay.services.runtime.network import open_channel

_CONNECT_TIMEOUT_S = 1.0
# A query may wait behind a burst of requests. The channel's pings find out sooner than this that a
# router is frozen or cut off.
_QUERY_TIMEOUT_S = 60.0

Answer = TypeVar("Answer")


class _Router:
    """A channel that has connected, and the clients that use it."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self.inference = inference_pb2_grpc.InferenceStub(channel)
        self.health: Any = health_pb2_grpc.HealthStub(channel)
        self.generate_calls = GenerateCalls(channel)


class Upstream:
    """Stays with one router while it answers, and then asks the directory, if any, for another.

    Each method raises UnavailableError if no router can be reached.
    """

    def __init__(self, address: str | None, redis: Any) -> None:
        self._redis = redis
        self._addresses = [address] if address else []
        self._router: _Router | None = None
        # Connecting starts now, so that the first burst of requests does not wait for it.
        self._connecting = asyncio.create_task(self._connect())
        self._running_queries: dict[object, asyncio.Task[Any]] = {}

    async def channel(self) -> grpc.aio.Channel:
        return (await self._connected()).channel

    async def generate_calls(self) -> GenerateCalls:
        return (await self._connected()).generate_calls

    async def cluster_info(self) -> inference_pb2.ClusterInfo:
        router = await self._connected()
        request = inference_pb2.GetClusterInfoRequest()
        return await router.inference.GetClusterInfo(request, timeout=_QUERY_TIMEOUT_S)

    async def model_info(self) -> inference_pb2.ModelInfo:
        return await self._coalesced(self._model_info)

    async def check_serving(self) -> None:
        """Raises unless a request would succeed now."""
        await self._coalesced(self._check_serving)

    async def _coalesced(self, query: Callable[[], Coroutine[Any, Any, Answer]]) -> Answer:
        """Runs a query once for all who ask it at the same time with one key. It caches nothing."""
        query_id = (query, client_key.get())
        task = self._running_queries.get(query_id)
        if task is None:
            task = asyncio.create_task(query())
            task.add_done_callback(lambda _: self._running_queries.pop(query_id))
            self._running_queries[query_id] = task
        await asyncio.wait([task])
        if error := task.exception():
            raise error.with_traceback(None)  # The traceback would grow by every caller's frames.
        answer: Answer = task.result()
        return answer

    async def _model_info(self) -> inference_pb2.ModelInfo:
        router = await self._connected()
        request = inference_pb2.GetModelInfoRequest()
        return await router.inference.GetModelInfo(request, timeout=_QUERY_TIMEOUT_S)

    async def _check_serving(self) -> None:
        await self._model_info()  # Unlike the health check, this shows that the key is accepted.
        router = await self._connected()
        reply = await router.health.Check(health_pb2.HealthCheckRequest(), timeout=_QUERY_TIMEOUT_S)
        if reply.status != reply.SERVING:
            raise UnavailableError("The router is draining, or has no decode worker.")

    async def _connected(self) -> _Router:
        if self._router is None or not _is_ready(self._router.channel):
            if self._connecting.done():
                self._connecting = asyncio.create_task(self._connect())
            await asyncio.shield(self._connecting)  # All who wait share this one attempt.
        if self._router is None:
            tried = ", ".join(self._addresses)
            raise UnavailableError(f"No router answers at {tried}." if tried else "No router yet.")
        return self._router

    async def _connect(self) -> None:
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
                return
            await channel.close()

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
