"""A small client for the gRPC API. Failures raise grpc.RpcError, whose details() name the cause."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

import grpc

from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc

__all__ = ["Client"]


class Client:
    """A connection to a router. As a context manager, it closes the connection on exit."""

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str = "",
        tls: grpc.ChannelCredentials | None = None,
    ) -> None:
        """Opens a channel. `tls` is what grpc.ssl_channel_credentials() returns."""
        options = [("grpc.max_receive_message_length", -1)]  # A prompt's logprobs can be large.
        if tls:
            self._channel = grpc.secure_channel(address, tls, options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._stub = inference_pb2_grpc.InferenceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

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
        generator cancels the request.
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
        call = self._stub.Generate(message, timeout=timeout_s, metadata=self._metadata)
        try:
            yield from call
        finally:
            call.cancel()

    def abort(self, request_id: str) -> bool:
        """Ends a request, and returns whether it was still running."""
        request = inference_pb2.AbortRequest(request_id=request_id)
        return self._stub.Abort(request, metadata=self._metadata).found

    def model_info(self) -> inference_pb2.ModelInfo:
        """Returns the name, the context length and other facts of the served model."""
        request = inference_pb2.GetModelInfoRequest()
        return self._stub.GetModelInfo(request, metadata=self._metadata)
