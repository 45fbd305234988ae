"""Answers a gateway that is collecting /metrics."""

import asyncio
from typing import Any

from kvrelay.proto.v1 import metrics_pb2, metrics_pb2_grpc
from kvrelay.services.router.workers.connections import WorkerConnections
from kvrelay.services.telemetry.exposition import render


class MetricsService(metrics_pb2_grpc.MetricsServicer):
    def __init__(self, router_id: str, connections: WorkerConnections) -> None:
        self._id = router_id
        self._connections = connections

    async def Scrape(
        self, request: metrics_pb2.ScrapeRequest, context: Any
    ) -> metrics_pb2.ScrapeResponse:
        directory, workers = self._connections.directory, None
        if request.workers:
            workers = await asyncio.gather(
                *(p.status() for p in self._connections.workers.values())
            )
        redis_up = directory.connected if directory else None
        members = directory.members.values() if directory else ()
        return metrics_pb2.ScrapeResponse(
            router_id=self._id,
            text=render(self._id, self._connections.counts(), redis_up, workers),
            other_routers={
                m.id: m.address for m in members if m.role == "router" and m.id != self._id
            },
        )
