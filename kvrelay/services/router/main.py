"""Starts a router, and stops it."""

import asyncio
import secrets
from collections.abc import Sequence

from kvrelay.config.api import RouterApiOptions
from kvrelay.config.faults import RoutingOptions
from kvrelay.config.listen import Listen
from kvrelay.config.telemetry import MonitorOptions
from kvrelay.directory import schema
from kvrelay.directory.index import BlockIndex
from kvrelay.directory.publisher import Publisher
from kvrelay.directory.view import DirectoryView
from kvrelay.proto.v1 import metrics_pb2_grpc
from kvrelay.services.router.frontend import limits
from kvrelay.services.router.grpc.api import InferenceService
from kvrelay.services.router.grpc.monitoring import MetricsService
from kvrelay.services.router.grpc.public import PublicServices
from kvrelay.services.router.grpc.readers import SlowReaders
from kvrelay.services.router.workers.audits import Audits
from kvrelay.services.router.workers.connections import WorkerConnections
from kvrelay.services.router.workers.transport import ChoiceDispatcher, GrpcTransport
from kvrelay.services.runtime.allocator import return_freed_memory
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.runtime.network import open_server
from kvrelay.services.runtime.ticks import ticks
from kvrelay.services.telemetry.monitor import Monitor
from kvrelay.services.telemetry.tracing import open_tracer

_LAST_STATUS_S = 0.5  # how long a stopping router may take to tell clients that their requests end


async def run_router(
    reporter: Reporter,
    listen: Listen,
    redis_url: str | None,
    workers: Sequence[str],
    routing: RoutingOptions,
    requests: RouterApiOptions,
    monitor_options: MonitorOptions,
    *,
    hang_timeout_s: float,
    grace_s: float,
) -> None:
    """Serves until the process is told to stop. `workers` are the addresses from --worker."""
    return_freed_memory()
    tracer = open_tracer(monitor_options.otlp_traces_endpoint)
    monitor = Monitor(log_all=monitor_options.enable_log_requests, tracer=tracer)
    server, address = open_server(listen, max_message_bytes=limits.MESSAGE_BYTES)
    router_id = f"router-{secrets.token_hex(6)}"
    redis = await schema.connect(redis_url) if redis_url else None
    directory = DirectoryView(redis) if redis else None
    transport = GrpcTransport()
    dispatcher = ChoiceDispatcher(
        transport,
        routing,
        directory_index=directory.blocks if directory else BlockIndex(),
        has_listed_workers=bool(workers),
        tier_index=directory.tiers if directory else None,
    )
    audits = Audits(dispatcher, routing.audit_fraction)
    transport.audits = audits
    slow_readers = SlowReaders(routing.reader_timeout, dispatcher.counts)

    async with asyncio.TaskGroup() as tasks:
        connections = WorkerConnections(
            router_id,
            dispatcher,
            audits,
            listed_addresses=workers,
            directory=directory,
            tasks=tasks,
            crash_timeout_s=routing.crash_timeout,
            hang_timeout_s=hang_timeout_s,
        )
        inference = InferenceService(connections, slow_readers, requests, monitor)
        public = PublicServices(server, inference)
        metrics = MetricsService(router_id, connections)
        metrics_pb2_grpc.add_MetricsServicer_to_server(metrics, server)
        connections.on_serving = lambda serving: tasks.create_task(public.set_serving(serving))

        # Connect to the workers before taking calls, so that the first request finds them.
        if directory:
            await directory.load_at_start()
            tasks.create_task(directory.run())
        tasks.create_task(_keep_time(connections, slow_readers))
        await connections.start()
        await public.set_serving(dispatcher.registry.is_serving)
        await server.start()
        publishing = None
        if redis:
            publisher = Publisher(redis, lambda: schema.Member(router_id, "router", address))
            await publisher.publish()
            publishing = tasks.create_task(publisher.run())
        terminated = reporter.terminated()
        reporter.ready(address)
        await terminated

        # Leave the directory first, so that gateways look for another router.
        if publishing:
            publishing.cancel()
            await asyncio.wait([publishing])
        asyncio.get_running_loop().call_later(grace_s, inference.give_up_requests)
        # This refuses new calls, and waits for the open ones.
        await server.stop(grace_s + _LAST_STATUS_S)
        await monitor.flush()
        reporter.finish()


async def _keep_time(connections: WorkerConnections, slow_readers: SlowReaders) -> None:
    """Drives all of the router's timeouts from one clock."""
    async for now_s in ticks(connections.tick_interval_s):
        connections.tick(now_s)
        slow_readers.tick(now_s)
