"""Starts a gateway."""

import asyncio
import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.middleware.cors import CORSMiddleware

from kvrelay.config.api import GatewayOptions
from kvrelay.directory import schema
from kvrelay.services.gateway.app import create_app
from kvrelay.services.gateway.auth import AuthMiddleware
from kvrelay.services.gateway.budget import return_freed_memory
from kvrelay.services.gateway.connections import KEEP_ALIVE_S, Connection, Connections
from kvrelay.services.gateway.copies import Copies
from kvrelay.services.gateway.listener import Listener
from kvrelay.services.gateway.origins import OriginCheck
from kvrelay.services.gateway.uploads import Intake, releasing_uploads
from kvrelay.services.gateway.upstream import Upstream
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.runtime.network import join_address, warn_if_open
from kvrelay.services.runtime.security import policy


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
        yield  # run_service handles them

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second. The Date header and deadlines need only one."""
        listener = Listener(self._listening, self.config.ssl, self._connections, self._connection)
        while not self._terminated.done():
            await self.on_tick(0)
            listener.tick()
            await asyncio.wait([self._terminated], timeout=1)
        listener.close()

    def _connection(self, client: socket.socket) -> Connection:
        return Connection(
            client,
            self._connections,
            config=self.config,
            server_state=self.server_state,
            app_state={},
        )


async def run_gateway(
    reporter: Reporter,
    host: str,
    copies: Copies,
    router: str | None,
    redis_url: str | None,
    options: GatewayOptions,
    grace_s: float,
) -> None:
    return_freed_memory()
    tls = policy().tls
    redis = await schema.connect(redis_url) if redis_url else None
    upstream = Upstream(f"unix:{tls.router_socket}" if tls.router_socket else router, redis)
    app = CORSMiddleware(  # around the guard, because a browser's preflight carries no key
        AuthMiddleware(create_app(upstream, options), OriginCheck(host, options)),
        allow_origins=json.loads(options.allowed_origins),
        allow_methods=json.loads(options.allowed_methods),
        allow_headers=json.loads(options.allowed_headers),
        allow_credentials=options.allow_credentials,
        expose_headers=["x-request-id", "retry-after"],
    )
    config = uvicorn.Config(
        releasing_uploads(app),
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
    warn_if_open(host)
    terminated = asyncio.ensure_future(reporter.terminated())
    connections = Connections(Intake(options.body_buffer_mib << 20))
    server = _Server(config, copies.listener, connections, terminated)
    reporter.ready(join_address(host, copies.listener.getsockname()[1]))
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(server.serve(sockets=[]))
        watching = tasks.create_task(copies.watch())
        await terminated  # the server then takes no new connection, and waits for open requests
        watching.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                await asyncio.gather(serving, copies.stop())
        reporter.finish()
