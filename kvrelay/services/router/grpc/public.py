"""Adds the services that clients use to a router's gRPC server, with health and reflection."""

from importlib.util import find_spec

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay.proto.v1 import feed_pb2_grpc, inference_pb2, inference_pb2_grpc
from kvrelay.services.router.grpc.api import InferenceService
from kvrelay.services.runtime.lifecycle import ALIVE

_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name


class PublicServices:
    """Registers the services, and keeps their health status."""

    def __init__(self, server: grpc.aio.Server, inference: InferenceService) -> None:
        self._health = health.aio.HealthServicer()
        inference_pb2_grpc.add_InferenceServicer_to_server(inference, server)
        feed_pb2_grpc.add_FeedServicer_to_server(inference.feeds, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self._service_names = [_SERVICE]
        if find_spec("smg_grpc_proto"):  # The optional extra vllm-grpc installs this package.
            from kvrelay.services.router.grpc import vllm_api

            vllm_api.add_to_server(inference, server)
            self._service_names.append(vllm_api.SERVICE)
        reflection.enable_server_reflection(
            [*self._service_names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )

    async def set_serving(self, is_serving: bool) -> None:
        """Reports whether requests can be served. The liveness check passes either way."""
        serving = health_pb2.HealthCheckResponse.SERVING
        status = serving if is_serving else health_pb2.HealthCheckResponse.NOT_SERVING
        await self._health.set(ALIVE, serving)
        for name in (health.OVERALL_HEALTH, *self._service_names):
            await self._health.set(name, status)
