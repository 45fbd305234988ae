"""The public gRPC service, which inference.proto describes. Every request enters here."""

from functools import partial
from typing import Any

from kvrelay import errors
from kvrelay.config.api import RouterApiOptions
from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from kvrelay.services.router.frontend.checked_request import CheckedRequest
from kvrelay.services.router.frontend.input_processor import process_request
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.services.router.frontend.tokenizing import detokenize, tokenize
from kvrelay.services.router.grpc.feed import FeedService, FeedStream
from kvrelay.services.router.grpc.monitoring import cluster_info
from kvrelay.services.router.grpc.readers import Send, SlowReaders
from kvrelay.services.router.grpc.request_stream import RequestStream
from kvrelay.services.router.grpc.statuses import errors_as_status
from kvrelay.services.router.routing.requests import ParentRequest
from kvrelay.services.router.workers.connections import WorkerConnections
from kvrelay.services.runtime.fingerprint import short_hash
from kvrelay.services.runtime.streams import RECEIPT
from kvrelay.services.telemetry.monitor import Monitor, RequestRecord


class InferenceService(inference_pb2_grpc.InferenceServicer):
    """The methods in CamelCase are the RPCs. vLLM's service is built on the others."""

    def __init__(
        self,
        connections: WorkerConnections,
        slow_readers: SlowReaders,
        options: RouterApiOptions,
        monitor: Monitor,
    ) -> None:
        self.feeds = FeedService()
        self._connections = connections
        self._dispatcher = connections.dispatcher
        self._registry = connections.dispatcher.registry
        self._slow_readers = slow_readers
        self._options = options
        self._monitor = monitor
        self._streams: dict[tuple[str, str], RequestStream] = {}  # by tenant and request id

    @property
    def is_serving(self) -> bool:
        return self._registry.is_serving

    @property
    def open_requests(self) -> int:
        return len(self._streams)

    @property
    def max_model_len(self) -> int:
        return self._registry.max_model_len

    def model(self, name: str = "") -> ServedModel:
        """Returns the served model, also while a replacement for its last worker is awaited."""
        model = self._registry.resolve(name).model
        assert model is not None
        return model

    async def generate(
        self,
        request: inference_pb2.GenerateRequest,
        send: Send,
        context: Any,
        deltas: FeedStream | None = None,
    ) -> None:
        with self._monitor.call(request.request_id, context) as call:
            await self._generate(request, _tenant(context), send, deltas, call)

    async def _generate(
        self,
        request: inference_pb2.GenerateRequest,
        tenant: str,
        send: Send,
        deltas: FeedStream | None,
        call: RequestRecord,
    ) -> None:
        check = partial(self._check, request, tenant, arrived_at_s=self._dispatcher.now_s)
        # No local name holds the result, which is to be freed if the request is checked again.
        stream = RequestStream(*await check(), self._dispatcher, self._slow_readers, call, deltas)
        if earlier := self._open_stream(tenant, stream.id):
            if not stream.replaces(earlier):
                raise errors.DuplicateRequestError(f"The request_id {stream.id!r} is in use.")
            earlier.abort()  # Its connection has broken, which this router has yet to notice.
        del earlier  # This frees it as soon as it ends.
        self._streams[tenant, stream.id] = stream
        try:
            await stream.run(send, check_again=check)
        finally:
            if self._streams.get((tenant, stream.id)) is stream:  # The id may have been reused.
                del self._streams[tenant, stream.id]

    async def _check(
        self, request: inference_pb2.GenerateRequest, tenant: str, *, arrived_at_s: float
    ) -> tuple[CheckedRequest, ParentRequest]:
        """Checks a request against the model that is served now, and notes which one that is."""
        is_resumed = request.HasField("resume")
        if is_resumed and self._registry.identity is None:
            # This router may have only just started, so the client is told to try again.
            raise errors.OverloadedError("No decode worker is connected yet.")
        leader = self._registry.resolve(request.model)
        checked = await process_request(
            request,
            self.model(request.model),
            self.max_model_len,
            self._options,
            tenant=tenant,
            identity=leader.identity,
        )
        parent = ParentRequest(
            model_name=request.model,
            identity=leader.identity,
            settings=leader.settings,
            arrived_at_s=arrived_at_s - checked.resume.elapsed_s,
            has_max_tokens=request.sampling.HasField("max_tokens"),
            has_begun=bool(checked.resume.choices),
            is_resumed=is_resumed,
        )
        return checked, parent

    def abort(self, request_id: str, context: Any) -> bool:
        """Returns whether the caller had an open request with this id."""
        stream = self._open_stream(_tenant(context), request_id)
        if stream:
            stream.abort()
        return stream is not None

    def give_up_requests(self) -> None:
        """Tells the clients of all open requests to resume them on another router."""
        for stream in self._streams.values():
            stream.fail(errors.RouterStoppingError("The router has stopped (--shutdown-timeout)."))

    def _open_stream(self, tenant: str, request_id: str) -> RequestStream | None:
        """Counts a stream as closed as soon as its client can have seen the last response."""
        stream = self._streams.get((tenant, request_id))
        return stream if stream and stream.open_choices else None

    async def Generate(self, request: inference_pb2.GenerateRequest, context: Any) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            with self.feeds.sender(context) as (send, deltas):
                if RECEIPT in context.invocation_metadata():
                    await context.send_initial_metadata([RECEIPT])
                await self.generate(request, send, context, deltas)

    async def Abort(
        self, request: inference_pb2.AbortRequest, context: Any
    ) -> inference_pb2.AbortResponse:
        return inference_pb2.AbortResponse(found=self.abort(request.request_id, context))

    async def Tokenize(
        self, request: inference_pb2.TokenizeRequest, context: Any
    ) -> inference_pb2.TokenizeResponse:
        async with errors_as_status(context):
            model = self.model(request.model)
            return await tokenize(request, model, self.max_model_len, self._options)

    async def Detokenize(
        self, request: inference_pb2.DetokenizeRequest, context: Any
    ) -> inference_pb2.DetokenizeResponse:
        async with errors_as_status(context):
            return await detokenize(request, self.model(request.model))

    async def GetModelInfo(
        self, request: inference_pb2.GetModelInfoRequest, context: Any
    ) -> inference_pb2.ModelInfo:
        info = inference_pb2.ModelInfo()
        async with errors_as_status(context):
            info.CopyFrom(self.model().info)
            info.aliases[:] = self._registry.names[1:]
            info.max_model_len = self.max_model_len
        return info

    async def GetClusterInfo(
        self, request: inference_pb2.GetClusterInfoRequest, context: Any
    ) -> inference_pb2.ClusterInfo:
        return await cluster_info(self._connections)


def _tenant(context: Any) -> str:
    """Returns a hash of the caller's API key, if it has one. The key must not travel to workers.

    Any key that is presented counts, since a gateway may check keys that this router does not.
    """
    authorization = dict(context.invocation_metadata() or ()).get("authorization", "")
    api_key = authorization.partition(" ")[2].strip()
    return short_hash(api_key) if api_key else ""
