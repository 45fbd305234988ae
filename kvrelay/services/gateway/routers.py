"""Finds a router for a gateway, and another when that is lost."""

import asyncio
import logging
import math
import random
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.directory.view import read_members
from kvrelay.errors import UnavailableError
from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from kvrelay.services.gateway.feed import GenerateCalls, method_path
from kvrelay.services.runtime.network import open_channel

_CONNECT_TIMEOUT_S = 1.0
_REFRESH_INTERVAL_S = 2.0
# A new request waits this long for a router's restart. After that, a prompt 503 serves it better,
# because its client can still go elsewhere.
_RESTART_S = 5.0
_RECONNECT_PAUSE_S = 0.1
# A query may wait behind a burst of requests. The channel's pings find out sooner than this that a
# router is frozen or cut off.
_QUERY_TIMEOUT_S = 60.0

logger = logging.getLogger(__name__)


class Router:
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


class Routers:
    """Stays with one router while it answers. The addresses come from `redis`, if there is one."""

    def __init__(self, addresses: Sequence[str], redis: Any) -> None:
        self._redis = redis
        self._addresses = addresses
        self._router: Router | None = None
        self._lost_address = ""
        self._lost_at_s = -math.inf  # when the last loss of a router was noticed
        # Connecting starts now, so that the first burst of requests does not wait for it.
        self._connecting = asyncio.create_task(self._connect())
        self._refreshing = asyncio.create_task(self._keep_addresses_fresh()) if redis else None

    def leave(self, router: Router) -> None:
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

    def is_in_use(self, router: Router) -> bool:
        return self._router is router

    async def connected(self) -> Router:
        """Raises UnavailableError if no router answers at the first try."""
        if self._router:
            if _is_ready(self._router.channel):
                return self._router
            self.leave(self._router)
        if self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
        router = await asyncio.shield(self._connecting)  # All who wait share this one attempt.
        if router is None:
            tried = ", ".join(self._addresses)
            raise UnavailableError(f"No router answers at {tried}." if tried else "No router yet.")
        return router

    async def connected_or_restarted(self) -> Router:
        """Is `connected`, but keeps trying if a router was lost lately, since it may come back."""
        while True:
            try:
                return await self.connected()
            except UnavailableError:
                if monotonic() - self._lost_at_s >= _RESTART_S:
                    raise
            await asyncio.sleep(_RECONNECT_PAUSE_S)

    async def _connect(self) -> Router | None:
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
                self._router = Router(address, channel)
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
