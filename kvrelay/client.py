"""A small client for the gRPC API. Failures raise grpc.RpcError, whose details() name the cause."""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, Self

import grpc

from kvrelay.errors import UnavailableError
from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from kvrelay.resume import ResumeLimits, Resumer, count_choices
from kvrelay.services.runtime.streams import (
    RECEIPT,
    is_lost_router,
    is_overloaded_router,
    is_stopping_router,
)

__all__ = ["Client"]

_DEFAULT_MAX_RESUMES = 3
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]  # A prompt's logprobs can be large.
# With these, a frozen router is noticed within ten seconds, and a restarted one within a second.
_FAILOVER_OPTIONS = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 3000),  # Despite its name, this is the timeout to connect.
]


class _RequestFailedError(grpc.RpcError):
    """A failure that the client has decided on, in the same form as those of a call."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self._code = code
        self._details = details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details


class _Routers:
    """A channel for each address. Calls go to one router until it is lost, and then to the next."""

    def __init__(self, channels: Sequence[grpc.Channel], api_key: str) -> None:
        self.stubs = [inference_pb2_grpc.InferenceStub(channel) for channel in channels]
        self.current = 0
        self.metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()

    def leave(self, index: int) -> None:
        """Moves on from a router, unless another request has done that already."""
        if self.current == index:
            self.current = (index + 1) % len(self.stubs)

    def ask_each(self, method: str, request: Any) -> Iterator[Any]:
        """Yields the answer of each router that can be reached, and raises if none can."""
        count = len(self.stubs)
        first = self.current
        failures = 0
        for offset in range(count):
            index = (first + offset) % count
            try:
                yield getattr(self.stubs[index], method)(request, metadata=self.metadata)
            except grpc.RpcError as error:
                failures += 1
                if failures == count or not is_lost_router(error):
                    raise
                self.leave(index)


class _ResumableRequest:
    """One request, over as many calls as it takes. Any thread may call `abort` or `close`."""

    def __init__(
        self,
        routers: _Routers,
        message: inference_pb2.GenerateRequest,
        limits: ResumeLimits,
        timeout_s: float | None,
    ) -> None:
        self.resumer = Resumer(message.request_id, count_choices(message), limits, monotonic())
        self._routers = routers
        self._message = message
        self._deadline_s = None if timeout_s is None else monotonic() + timeout_s
        self._call: Any = None
        self._must_end = threading.Event()
        self._is_closed = False

    def responses(self) -> Iterator[inference_pb2.GenerateResponse]:
        resumer = self.resumer
        try:
            while not (resumer.is_complete or resumer.is_aborted or self._must_end.is_set()):
                yield from self._make_call()
        except UnavailableError as error:
            raise _RequestFailedError(grpc.StatusCode.UNAVAILABLE, str(error)) from None
        if self._is_closed:
            raise _RequestFailedError(grpc.StatusCode.CANCELLED, "The client was closed.")
        yield from resumer.aborted_endings()

    def is_running_as(self, request_id: str) -> bool:
        is_running = not (self.resumer.is_complete or self._must_end.is_set())
        return is_running and bool(request_id) and request_id == self.resumer.request_id

    def abort(self) -> None:
        """Ends the request here, because no router may have it at this moment."""
        self._must_end.set()
        if self._call:
            self._call.cancel()

    def close(self) -> None:
        self._is_closed = True
        self.abort()

    def _make_call(self) -> Iterator[inference_pb2.GenerateResponse]:
        """Yields one call's responses. If another call may succeed, it waits until that is due."""
        routers = self._routers
        index = routers.current
        self._message.ClearField("resume")
        self._message.MergeFrom(self.resumer.additions(monotonic()))
        call: Any = routers.stubs[index].Generate(
            self._message, timeout=self._time_left_s(), metadata=(*routers.metadata, RECEIPT)
        )
        self._call = call
        is_taken_up = False
        try:
            if self._must_end.is_set():  # `abort` came too early to cancel this call.
                return
            is_taken_up = RECEIPT in (call.initial_metadata() or ())
            for response in call:
                is_taken_up = True
                self.resumer.add_output(response)
                yield response
            if not self.resumer.is_complete:
                raise UnavailableError("The router ended the stream early.")
        except grpc.RpcError as error:
            if self._must_end.is_set() or self.resumer.is_complete:
                return
            pause_s = self._pause_after(error, is_taken_up=is_taken_up)
            if pause_s is None:
                raise
            routers.leave(index)
            time_left_s = self._time_left_s()
            self._must_end.wait(pause_s if time_left_s is None else min(pause_s, time_left_s))
        finally:
            call.cancel()

    def _pause_after(self, error: grpc.RpcError, *, is_taken_up: bool) -> float | None:
        """Returns the pause before the next call, or None if the error ends the request."""
        resumer = self.resumer
        is_lost = is_lost_router(error)
        if is_lost and is_taken_up:
            resumer.on_router_lost(monotonic(), was_stopped=is_stopping_router(error))
            return 0.0
        if resumer.lost_routers and (is_lost or is_overloaded_router(error)):
            return resumer.pause_s(monotonic(), error.details() or "")
        if is_lost:  # A new request tries each address once, so that a wrong one fails quickly.
            resumer.unanswered_calls += 1
            if resumer.unanswered_calls < len(self._routers.stubs):
                return 0.0
        return None

    def _time_left_s(self) -> float | None:
        if self._deadline_s is None:
            return None
        left_s = self._deadline_s - monotonic()
        if left_s <= 0:
            raise _RequestFailedError(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")
        return left_s


class Client:
    """A connection to a cluster's routers. As a context manager, it closes them on exit."""

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        api_key: str = "",
        tls: grpc.ChannelCredentials | None = None,
        max_resumes: int | None = None,
        resume_timeout_s: float = 60,
    ) -> None:
        """Opens a channel to each address. `tls` is what grpc.ssl_channel_credentials() returns.

        A reply that loses its router goes on through the next address, at most `max_resumes` times.
        The default is 3 for a list of addresses, even of one, and 0 for a plain string. A reply
        waits for a router for at most `resume_timeout_s`.
        """
        addresses = [address] if isinstance(address, str) else list(address)
        if not addresses:
            raise ValueError("A client needs the address of at least one router.")
        if max_resumes is None:
            max_resumes = 0 if isinstance(address, str) else _DEFAULT_MAX_RESUMES
        self._limits = ResumeLimits(
            max_resumes=max_resumes,
            timeout_s=resume_timeout_s,
            max_resumes_name="max_resumes",
            timeout_name="resume_timeout_s",
        )
        self._fails_over = max_resumes > 0 or len(addresses) > 1
        options = _CHANNEL_OPTIONS + (_FAILOVER_OPTIONS if self._fails_over else [])
        self._channels = [_open_channel(address, tls, options) for address in addresses]
        self._routers = _Routers(self._channels, api_key)
        self._open_requests: set[_ResumableRequest] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for request in self._open_requests.copy():
            request.close()
        for channel in self._channels:
            channel.close()

    def generate(
        self,
        prompt: str | Sequence[int] | Sequence[Mapping[str, Any]],
        *,
        request_id: str = "",
        model: str = "",
        cache_salt: str = "",
        timeout_s: float | None = None,
        chat: Mapping[str, Any] = {},
        request: Mapping[str, Any] = {},
        **sampling: Any,
    ) -> Generator[inference_pb2.GenerateResponse, None, None]:
        """Streams the reply to a text, to token ids, or to chat messages.

        Further keyword arguments are fields of SamplingParams. `chat` holds further fields of Chat,
        such as its tools, and `request` holds further fields of GenerateRequest. Closing the
        generator cancels the request. `timeout_s` is for the whole reply, over all its routers.
        """
        if isinstance(sampling.get("stop"), str):
            sampling["stop"] = [sampling["stop"]]
        fields: dict[str, Any] = {"sampling": sampling, **request}
        if isinstance(prompt, str):
            fields["text"] = prompt
        elif prompt and isinstance(prompt[0], Mapping):
            fields["chat"] = {"messages": prompt, **chat}
        else:
            fields["token_ids"] = {"ids": prompt}
        message = inference_pb2.GenerateRequest(
            request_id=request_id, model=model, cache_salt=cache_salt, **fields
        )
        if self._fails_over:
            yield from self._generate_over_routers(message, timeout_s)
            return
        (stub,) = self._routers.stubs
        call = stub.Generate(message, timeout=timeout_s, metadata=self._routers.metadata)
        try:
            yield from call
        finally:
            call.cancel()

    def _generate_over_routers(
        self, message: inference_pb2.GenerateRequest, timeout_s: float | None
    ) -> Iterator[inference_pb2.GenerateResponse]:
        request = _ResumableRequest(self._routers, message, self._limits, timeout_s)
        self._open_requests.add(request)
        try:
            yield from request.responses()
        finally:
            self._open_requests.remove(request)

    def abort(self, request_id: str) -> bool:
        """Ends a request, and returns whether it was still running."""
        own_requests = [
            request for request in self._open_requests.copy() if request.is_running_as(request_id)
        ]
        for request in own_requests:
            request.abort()
        if own_requests:
            return True
        answers = self._routers.ask_each("Abort", inference_pb2.AbortRequest(request_id=request_id))
        return any(answer.found for answer in answers)

    def model_info(self) -> inference_pb2.ModelInfo:
        """Returns the name, the context length and other facts of the served model."""
        answers = self._routers.ask_each("GetModelInfo", inference_pb2.GetModelInfoRequest())
        info: inference_pb2.ModelInfo = next(answers)
        return info


def _open_channel(
    address: str, tls: grpc.ChannelCredentials | None, options: Sequence[tuple[str, int]]
) -> grpc.Channel:
    if tls:
        return grpc.secure_channel(address, tls, options)
    return grpc.insecure_channel(address, options)
