"""The public gRPC service."""

import asyncio
from typing import Any

from kvrelay import errors
from kvrelay.config.api import RouterApiOptions
from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from kvrelay.services.router.frontend.input_processor import Admitted, admit, detokenize, tokenize
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.services.router.grpc.feed import FeedService
from kvrelay.services.router.grpc.readers import Send
from kvrelay.services.router.grpc.request_stream import RequestStream
from kvrelay.services.router.grpc.statuses import errors_as_status
from kvrelay.services.router.routing.requests import ParentRequest
from kvrelay.services.router.workers.connections import WorkerConnections
from kvrelay.services.runtime.fingerprint import short_hash
from kvrelay.services.telemetry.monitor import Call, Monitor


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(
        self, connections: WorkerConnections, options: RouterApiOptions, monitor: Monitor
    ) -> None:
        self.feeds = FeedService()
        self._connections = connections
        self._registry = connections.registry
        self._options = options
        self._monitor = monitor
        # These are by tenant, and by the id that the client knows.
        self._streams: dict[tuple[str, str], RequestStream] = {}

    @property
    def serving(self) -> bool:
        return self._registry.is_serving

    @property
    def open_requests(self) -> int:
        return len(self._streams)

    def served(self, name: str = "") -> tuple[ServedModel, int]:
        """The model and its longest context, also while a lost worker's replacement is awaited."""
        model = self._registry.resolve(name).model
        assert model is not None
        return model, self._registry.max_model_len

    async def generate(
        self, request: inference_pb2.GenerateRequest, send: Send, context: Any
    ) -> None:
        with self._monitor.call(request.request_id, context) as call:
            await self._generate(request, _tenant(context), send, call)

    async def _generate(
        self, request: inference_pb2.GenerateRequest, tenant: str, send: Send, call: Call
    ) -> None:
        arrived_at_s = self._connections.dispatcher.now_s

        async def admit_now() -> tuple[Admitted, ParentRequest]:
            leader = self._registry.resolve(request.model)
            parent = ParentRequest(
                name=request.model,
                identity=leader.identity,
                settings=leader.settings,
                arrived_at_s=arrived_at_s,
                has_max_tokens=request.sampling.HasField("max_tokens"),
            )
            admitted = await admit(request, *self.served(request.model), self._options)
            if tenant and not self._options.share_cache_across_keys:
                for prompt in admitted.prompts:
                    prompt.request.cache_salt = f"{tenant}:{request.cache_salt}"
            return admitted, parent

        stream = RequestStream(*await admit_now(), self._connections, call)
        key = (tenant, stream.id)
        if self._running(key):
            raise errors.DuplicateRequestError(f"The request_id {stream.id!r} is in use.")
        self._streams[key] = stream
        try:
            await stream.run(send, admit_again=admit_now)
        finally:
            if self._streams.get(key) is stream:
                del self._streams[key]

    def abort(self, request_id: str, context: Any) -> bool:
        if stream := self._running((_tenant(context), request_id)):
            stream.abort()
        return stream is not None

    def _running(self, key: tuple[str, str]) -> RequestStream | None:
        """An id is free as soon as its client can have seen the last message."""
        stream = self._streams.get(key)
        return stream if stream and stream.open_choices else None

    async def Generate(self, request: inference_pb2.GenerateRequest, context: Any) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            with self.feeds.sender(context) as send:
                await self.generate(request, send, context)

    async def Abort(
        self, request: inference_pb2.AbortRequest, context: Any
    ) -> inference_pb2.AbortResponse:
        return inference_pb2.AbortResponse(found=self.abort(request.request_id, context))

    async def Tokenize(
        self, request: inference_pb2.TokenizeRequest, context: Any
    ) -> inference_pb2.TokenizeResponse:
        async with errors_as_status(context):
            model, limit = self.served(request.model)
            return await tokenize(request, model, limit, self._options)

    async def Detokenize(
        self, request: inference_pb2.DetokenizeRequest, context: Any
    ) -> inference_pb2.DetokenizeResponse:
        async with errors_as_status(context):
            model, _ = self.served(request.model)
            return await detokenize(request, model)

    async def GetModelInfo(
        self, request: inference_pb2.GetModelInfoRequest, context: Any
    ) -> inference_pb2.ModelInfo:
        info = inference_pb2.ModelInfo()
        async with errors_as_status(context):
            model, limit = self.served()
            info.CopyFrom(model.info)
            info.aliases[:] = self._registry.names[1:]
            info.max_model_len = limit
        return info

    async def GetClusterInfo(
        self, request: inference_pb2.GetClusterInfoRequest, context: Any
    ) -> inference_pb2.ClusterInfo:
        directory = self._connections.directory
        workers = sorted(
            self._connections.workers.values(),
            key=lambda worker: (worker.role != "prefill", worker.id),
        )
        return inference_pb2.ClusterInfo(
            redis="none" if directory is None else "connected" if directory.connected else "down",
            workers=await asyncio.gather(*(worker.status() for worker in workers)),
            requests=self._connections.counts(),
            mixed_arithmetic=self._registry.served_pool.has_mixed_arithmetic,
        )


def _tenant(context: Any) -> str:
    """Stands for the caller's API key, if it has one. The key must not travel to workers.

    Any key that is presented counts, since a gateway may check keys that this router does not.
    """
    authorization = dict(context.invocation_metadata() or ()).get("authorization", "")
    key = authorization.partition(" ")[2].strip()
    return short_hash(key) if key else ""
