"""Everything that a router serves to clients."""

from importlib.util import find_spec

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay.config.api import RouterApiOptions
from kvrelay.proto.v1 import feed_pb2_grpc, inference_pb2, inference_pb2_grpc
from kvrelay.services.router.grpc.api import InferenceService
from kvrelay.services.router.workers.connections import WorkerConnections
from kvrelay.services.telemetry.health import ALIVE
from kvrelay.services.telemetry.monitor import Monitor

_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name


class PublicServices:
    def __init__(
        self,
        server: grpc.aio.Server,
        connections: WorkerConnections,
        options: RouterApiOptions,
        monitor: Monitor,
    ) -> None:
        self._probe = health.aio.HealthServicer()
        service = InferenceService(connections, options, monitor)
        inference_pb2_grpc.add_InferenceServicer_to_server(service, server)
        feed_pb2_grpc.add_FeedServicer_to_server(service.feeds, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._probe, server)
        self._services = [_SERVICE]
        if find_spec("smg_grpc_proto"):  # the extra vllm-grpc
            from kvrelay.services.router.grpc import vllm_api

            vllm_api.add_to_server(service, server)
            self._services.append(vllm_api.SERVICE)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        await self._probe.set(ALIVE, statuses.SERVING)
        for service in ("", *self._services):
            await self._probe.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)
