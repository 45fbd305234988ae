"""Starts a router."""

import asyncio
import secrets
from collections.abc import Sequence

from kvrelay.config.api import RouterApiOptions
from kvrelay.config.faults import RoutingOptions
from kvrelay.config.listen import Listen
from kvrelay.config.telemetry import MonitorOptions
from kvrelay.directory import schema
from kvrelay.directory.publisher import Publisher
from kvrelay.directory.view import DirectoryView
from kvrelay.proto.v1 import metrics_pb2_grpc
from kvrelay.services.router.frontend import limits
from kvrelay.services.router.grpc.monitoring import MetricsService
from kvrelay.services.router.grpc.public import PublicServices
from kvrelay.services.router.workers.connections import WorkerConnections
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.runtime.network import open_server
from kvrelay.services.telemetry.monitor import Monitor
from kvrelay.services.telemetry.tracing import open_tracer


async def run_router(
    reporter: Reporter,
    listen: Listen,
    redis_url: str | None,
    workers: Sequence[str],
    routing: RoutingOptions,
    requests: RouterApiOptions,
    watching: MonitorOptions,
    *,
    hang_timeout_s: float,
    grace_s: float,
) -> None:
    tracer = open_tracer(watching.otlp_traces_endpoint)
    monitor = Monitor(log_all=watching.enable_log_requests, tracer=tracer)
    server, address = open_server(listen, max_message_bytes=limits.MESSAGE_BYTES)
    router_id = f"router-{secrets.token_hex(6)}"
    redis = await schema.connect(redis_url) if redis_url else None
    directory = DirectoryView(redis) if redis else None

    async with asyncio.TaskGroup() as tasks:
        connections = WorkerConnections(
            router_id, workers, directory, tasks, routing, hang_timeout_s
        )
        public = PublicServices(server, connections, requests, monitor)
        metrics = MetricsService(router_id, connections)
        metrics_pb2_grpc.add_MetricsServicer_to_server(metrics, server)
        connections.on_serving = lambda serving: tasks.create_task(public.set_serving(serving))
        if directory:
            await directory.load()
            tasks.create_task(directory.run())
        await connections.start()
        await public.set_serving(connections.registry.is_serving)
        await server.start()
        publishing = None
        if redis:
            publisher = Publisher(redis, lambda: schema.Member(router_id, "router", address))
            await publisher.publish()
            publishing = tasks.create_task(publisher.run())
        terminated = reporter.terminated()
        reporter.ready(address)
        await terminated

        if publishing:  # withdraws, so that gateways look for another router
            publishing.cancel()
            await asyncio.wait([publishing])
        await server.stop(grace_s)  # takes no new call, and waits for the open ones
        await monitor.flush()
        reporter.finish()
