"""Starts a gateway: the app and its middleware, under uvicorn, on a socket that is given."""

import asyncio
import json
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from kvrelay.config.api import GatewayOptions
from kvrelay.config.faults import ResumeOptions
from kvrelay.directory import schema
from kvrelay.directory.records import RecordStore
from kvrelay.services.gateway.app import create_app
from kvrelay.services.gateway.auth import AuthMiddleware
from kvrelay.services.gateway.connections import KEEP_ALIVE_S, Connection, Connections
from kvrelay.services.gateway.listener import Listener
from kvrelay.services.gateway.origins import OriginCheck
from kvrelay.services.gateway.protocol import RouterAccess
from kvrelay.services.gateway.router_access import GrpcRouterAccess
from kvrelay.services.gateway.uploads import UploadQueue, releasing_uploads
from kvrelay.services.gateway.upstream import Upstream
from kvrelay.services.runtime.allocator import return_freed_memory
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.runtime.network import join_address, warn_if_open
from kvrelay.services.runtime.security import policy

_TICK_S = 1.0


class _Server(uvicorn.Server):
    """uvicorn, with our own way of accepting connections."""

    def __init__(
        self,
        config: uvicorn.Config,
        listening: socket.socket,
        connections: Connections,
        terminated: asyncio.Future[Any],
    ) -> None:
        super().__init__(config)
        self._listening = listening
        self._connections = connections
        self._terminated = terminated

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_service` handles the signals.

    async def main_loop(self) -> None:
        """Ticks once a second, for the Date header and deadlines. uvicorn's ticks ten times."""
        listener = Listener(
            self._listening, self.config.ssl, self._connections, self._make_connection
        )
        while not self._terminated.done():
            await self.on_tick(counter=0)
            listener.tick()
            await asyncio.wait([self._terminated], timeout=_TICK_S)
        listener.close()

    def _make_connection(self, client: socket.socket) -> Connection:
        return Connection(
            client,
            self._connections,
            config=self.config,
            server_state=self.server_state,
            app_state={},
        )


async def run_gateway(
    reporter: Reporter,
    listening: socket.socket,
    options: GatewayOptions,
    resume_options: ResumeOptions,
    *,
    host: str,
    routers: Sequence[str],
    redis_url: str | None,
    grace_s: float,
) -> None:
    """Serves until SIGTERM, and then gives open requests and detached work `grace_s` to finish."""
    return_freed_memory()
    redis = await schema.connect(redis_url) if redis_url else None
    directory = None if routers else redis
    if router_socket := policy().tls.router_socket:
        routers = [f"unix:{router_socket}"]
    upstream = Upstream(routers, directory, resume_options)
    access = GrpcRouterAccess(upstream, options, await _open_records(redis, options))
    config = _uvicorn_config(_app_with_middleware(upstream, access, host))
    warn_if_open(host)

    terminated = asyncio.ensure_future(reporter.terminated())
    connections = Connections(UploadQueue(options.body_buffer_mib << 20))
    server = _Server(config, listening, connections, terminated)
    reporter.ready(join_address(host, listening.getsockname()[1]))
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(server.serve(sockets=[]))
        await terminated
        # The server now takes no new connection, and ends when the open requests have.
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                await asyncio.wait([serving])
                await access.detached.wait()
        reporter.finish()


async def _open_records(redis: Any, options: GatewayOptions) -> RecordStore | None:
    if not options.response_store_ttl:
        return None
    records = RecordStore(redis, options.response_store_ttl, options.response_store_mib)
    await records.check()
    return records


def _app_with_middleware(upstream: Upstream, access: RouterAccess, host: str) -> ASGIApp:
    options = access.options
    authenticated = AuthMiddleware(create_app(upstream, access), OriginCheck(host, options))
    # CORS is outside the check of the key, because a browser's preflight request carries none.
    with_cors = CORSMiddleware(
        authenticated,
        allow_origins=json.loads(options.allowed_origins),
        allow_methods=json.loads(options.allowed_methods),
        allow_headers=json.loads(options.allowed_headers),
        allow_credentials=options.allow_credentials,
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )
    return releasing_uploads(with_cors)


def _uvicorn_config(app: ASGIApp) -> uvicorn.Config:
    tls = policy().tls
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_S,
        ssl_certfile=tls.ssl_certfile,
        ssl_keyfile=tls.ssl_keyfile,
        ssl_ca_certs=tls.ssl_ca_certs,
        ssl_cert_reqs=tls.ssl_cert_reqs,
    )
    config.load()
    return config
