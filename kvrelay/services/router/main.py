"""Starts a router."""

import asyncio
import secrets
from collections.abc import Sequence

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay.directory import schema
from kvrelay.directory.publisher import Publisher
from kvrelay.directory.view import DirectoryView
from kvrelay.options import Listen
from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from kvrelay.services.lifecycle import Reporter
from kvrelay.services.network import open_server
from kvrelay.services.router.api import InferenceService
from kvrelay.services.router.dispatch import Dispatcher
from kvrelay.services.router.fleet import Fleet

_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name


async def run_router(
    reporter: Reporter,
    listen: Listen,
    redis_url: str | None,
    workers: Sequence[str],
    *,
    always_disaggregate: bool,
) -> None:
    server, address = open_server(listen)
    router_id = f"router-{secrets.token_hex(6)}"
    redis = await schema.connect(redis_url) if redis_url else None
    directory = DirectoryView(redis) if redis else None
    probe = health.aio.HealthServicer()

    async with asyncio.TaskGroup() as tasks:
        fleet = Fleet(router_id, workers, directory, tasks)
        dispatcher = Dispatcher(fleet, always_disaggregate=always_disaggregate)

        async def update_health() -> None:
            statuses = health_pb2.HealthCheckResponse
            for service in ("", _SERVICE):
                await probe.set(service, statuses.SERVING if fleet.model else statuses.NOT_SERVING)

        fleet.on_change = lambda: tasks.create_task(update_health())
        if directory:
            await directory.load()
            tasks.create_task(directory.run())
        await fleet.start()
        await update_health()

        service = InferenceService(fleet, dispatcher)
        inference_pb2_grpc.add_InferenceServicer_to_server(service, server)
        health_pb2_grpc.add_HealthServicer_to_server(probe, server)
        reflection.enable_server_reflection(
            [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
        await server.start()
        if redis:
            publisher = Publisher(redis, lambda: schema.Member(router_id, "router", address))
            await publisher.publish()
            tasks.create_task(publisher.run())
        reporter.ready(address)
        await asyncio.Event().wait()
