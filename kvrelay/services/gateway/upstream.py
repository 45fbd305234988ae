"""The gateway's connection to a router."""

import asyncio
import random
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.directory import schema
from kvrelay.directory.view import read_members
from kvrelay.errors import UnavailableError
from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from kvrelay.services.gateway.feed import GenerateCalls
from kvrelay.services.runtime.credentials import client_key
from kvrelay.services.runtime.network import open_channel

_CONNECT_TIMEOUT_S = 1.0
# A query may wait behind a burst of requests. A router that is frozen or cut off is found out
# sooner, by the channel's pings.
QUERY_TIMEOUT_S = 60.0

Answer = TypeVar("Answer")


class Upstream:
    """Stays with one router while it answers, then asks the directory, if any, for another."""

    def __init__(self, address: str | None, redis: Any) -> None:
        self._redis = redis
        self._addresses = [address] if address else []
        self._channel: grpc.aio.Channel | None = None
        self._stub: inference_pb2_grpc.InferenceAsyncStub | None = None
        self._streams: GenerateCalls | None = None
        self._connecting = asyncio.create_task(self._connect())  # before any burst
        self._queries: dict[object, asyncio.Task[Any]] = {}

    async def stub(self) -> "inference_pb2_grpc.InferenceAsyncStub":
        if self._channel is None or self._channel.get_state() != grpc.ChannelConnectivity.READY:
            if self._connecting.done():
                self._connecting = asyncio.create_task(self._connect())
            await asyncio.shield(self._connecting)  # shared by all who wait
        if self._stub is None:
            where = ", ".join(self._addresses)
            raise UnavailableError(f"No router answers at {where}." if where else "No router yet.")
        return self._stub

    async def channel(self) -> grpc.aio.Channel:
        await self.stub()
        assert self._channel is not None
        return self._channel

    async def streams(self) -> GenerateCalls:
        await self.stub()
        assert self._streams is not None
        return self._streams

    async def model_info(self) -> inference_pb2.ModelInfo:
        return await self._shared(self._model_info)

    async def check_serving(self) -> None:
        """Raises unless a request would succeed now."""
        await self._shared(self._check_serving)

    async def _shared(self, query: Callable[[], Coroutine[Any, Any, Answer]]) -> Answer:
        """Callers who ask the same at the same time share one call. No answer is kept."""
        key = (query, client_key.get())
        if key not in self._queries:
            self._queries[key] = asyncio.create_task(query())
            self._queries[key].add_done_callback(lambda _: self._queries.pop(key))
        task = self._queries[key]
        await asyncio.wait([task])
        if error := task.exception():
            raise error.with_traceback(None)  # or it would grow by every caller's frames
        answer: Answer = task.result()
        return answer

    async def _model_info(self) -> inference_pb2.ModelInfo:
        request = inference_pb2.GetModelInfoRequest()
        return await (await self.stub()).GetModelInfo(request, timeout=QUERY_TIMEOUT_S)

    async def _check_serving(self) -> None:
        await self._model_info()  # which also needs the router to accept this gateway's key
        if self._channel is not None:
            probe: Any = health_pb2_grpc.HealthStub(self._channel)
            answer = await probe.Check(health_pb2.HealthCheckRequest(), timeout=QUERY_TIMEOUT_S)
            if answer.status == answer.SERVING:
                return
        raise UnavailableError("The router is draining, or has no decode worker.")

    async def _connect(self) -> None:
        # The old channel is dropped and not closed, because calls may still be ending on it.
        self._channel = self._stub = None
        if self._redis is not None:
            with suppress(*schema.FAILURES):
                async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                    members = await read_members(self._redis)
                self._addresses = [
                    m.address for m in members if m.role == "router"
                ] or self._addresses
        for address in random.sample(self._addresses, len(self._addresses)):
            channel = open_channel(address)
            with suppress(TimeoutError):
                async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                    await channel.channel_ready()
            # The channel is asked again, because a busy event loop times out by itself.
            if channel.get_state() == grpc.ChannelConnectivity.READY:
                self._channel, self._stub = channel, inference_pb2_grpc.InferenceStub(channel)
                self._streams = GenerateCalls(channel)
                return
            await channel.close()
