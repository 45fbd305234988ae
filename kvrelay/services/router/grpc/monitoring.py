"""Reports the state of the cluster, for a gateway's /cluster and /metrics."""

import asyncio
from collections.abc import Iterable
from typing import Any

from kvrelay.proto.v1 import inference_pb2, metrics_pb2, metrics_pb2_grpc
from kvrelay.services.router.workers.client import WorkerClient
from kvrelay.services.router.workers.connections import WorkerConnections
from kvrelay.services.router.workers.transport import ChoiceDispatcher
from kvrelay.services.telemetry.exposition import render


async def cluster_info(connections: WorkerConnections) -> inference_pb2.ClusterInfo:
    if connections.directory is None:
        redis_state = "none"
    else:
        redis_state = "connected" if connections.directory.connected else "down"
    prefill_first = sorted(
        connections.workers.values(), key=lambda worker: (worker.role != "prefill", worker.id)
    )
    dispatcher = connections.dispatcher
    return inference_pb2.ClusterInfo(
        redis=redis_state,
        workers=await _statuses(prefill_first),
        requests=_request_counts(dispatcher),
        mixed_arithmetic=dispatcher.registry.served_pool.has_mixed_arithmetic,
        audits=connections.audits.counts(),
    )


class MetricsService(metrics_pb2_grpc.MetricsServicer):
    """Gives a gateway this router's metrics, and the addresses of the other routers to ask."""

    def __init__(self, router_id: str, connections: WorkerConnections) -> None:
        self._router_id = router_id
        self._connections = connections

    async def Scrape(
        self, request: metrics_pb2.ScrapeRequest, context: Any
    ) -> metrics_pb2.ScrapeResponse:
        connections = self._connections
        workers = await _statuses(connections.workers.values()) if request.workers else None
        directory = connections.directory
        redis_is_up = directory.connected if directory else None
        members = directory.members.values() if directory else ()
        other_routers = {
            member.id: member.address
            for member in members
            if member.role == "router" and member.id != self._router_id
        }
        counts = _request_counts(connections.dispatcher)
        audits = connections.audits.counts()
        return metrics_pb2.ScrapeResponse(
            router_id=self._router_id,
            text=render(self._router_id, counts, audits, redis_is_up, workers),
            other_routers=other_routers,
        )


async def _statuses(workers: Iterable[WorkerClient]) -> list[inference_pb2.WorkerInfo]:
    return await asyncio.gather(*(worker.status() for worker in workers))


def _request_counts(dispatcher: ChoiceDispatcher) -> inference_pb2.RequestCounts:
    return inference_pb2.RequestCounts(
        open=len(dispatcher.open),
        queued=len(dispatcher.queued),
        migrations=dispatcher.counts.migrations,
        handovers=dispatcher.counts.handovers,
        prefill_retries=dispatcher.counts.prefill_retries,
        refused=dispatcher.counts.refused,
        timed_out=dispatcher.counts.timed_out,
        resumed=dispatcher.counts.resumed,
    )
