"""The process's security policy, applied to gRPC servers and channels."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from kvrelay.services.runtime.security import policy

_PROBES = ("/grpc.health.v1.Health/", "/vllm.grpc.engine.VllmEngine/HealthCheck")
_CALL_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")

# The API key of the client that the current task works for. A gateway presents it in place of its
# own, because the router keeps each key's prefix cache and request ids apart.
client_key: ContextVar[str] = ContextVar("client_key", default="")


class KeyCheck(grpc.aio.ServerInterceptor):
    """Runs once a call, before any of its messages is read."""

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        given = dict(details.invocation_metadata or ()).get("authorization", "")
        if details.method.startswith(_PROBES) or policy().admits(given.encode(errors="replace")):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, policy().refusal)


def present_key(channel: grpc.aio.Channel) -> grpc.aio.Channel:
    """Adds the key to every call. gRPC's call credentials need TLS, and its interceptors would put
    a layer of Python around each message.
    """

    def call(method: Any, *args: Any, metadata: Any = None, **options: Any) -> Any:
        header = ("authorization", f"Bearer {client_key.get() or policy().presented}")
        return method(*args, metadata=(*(metadata or ()), header), **options)

    def bind(factory: Any, *args: Any, **options: Any) -> Any:
        return partial(call, factory(*args, **options))

    if policy().presented:
        for kind in _CALL_KINDS:
            setattr(channel, kind, partial(bind, getattr(channel, kind)))
    return channel


def server_tls() -> grpc.ServerCredentials | None:
    if (own := _own_certificate()) is None:
        return None
    tls = policy().tls
    signers = Path(tls.ssl_ca_certs).read_bytes() if tls.ssl_ca_certs else None
    return grpc.ssl_server_credentials([own], signers, require_client_auth=bool(tls.ssl_cert_reqs))


def channel_tls(address: str) -> grpc.ChannelCredentials | None:
    signers = policy().tls.router_ca_certs
    if not (signers and policy().dials_routers) or address.startswith("unix:"):
        return None
    return grpc.ssl_channel_credentials(Path(signers).read_bytes(), *(_own_certificate() or ()))


def _own_certificate() -> tuple[bytes, bytes] | None:
    """The private key and the chain."""
    tls = policy().tls
    if not tls.ssl_certfile:
        return None
    chain = Path(tls.ssl_certfile)
    return Path(tls.ssl_keyfile or chain).read_bytes(), chain.read_bytes()
