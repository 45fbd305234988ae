"""Applies the process's security policy to gRPC servers and channels."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from kvrelay.services.runtime.security import policy

# These methods need no key, so that an orchestrator's probes work without one.
_HEALTH_METHODS = ("/grpc.health.v1.Health/", "/vllm.grpc.engine.VllmEngine/HealthCheck")
# A stub builds each of its methods with one of these methods of a channel.
_METHOD_FACTORIES = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")

# This is the API key of the client that the current task works for. A gateway presents it in place
# of its own, because the router keeps each key's prefix cache and request ids apart.
client_key: ContextVar[str] = ContextVar("client_key", default="")


class _Certificate(NamedTuple):
    private_key: bytes
    chain: bytes


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Checks the key of each call, before any of the call's messages is read."""

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        metadata = dict(details.invocation_metadata or ())
        authorization = metadata.get("authorization", "").encode(errors="replace")
        is_health_check = details.method.startswith(_HEALTH_METHODS)
        if is_health_check or policy().admits(authorization):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, policy().refusal)


def present_key(channel: grpc.aio.Channel) -> grpc.aio.Channel:
    """Makes every call on the channel carry this process's key, and returns the channel.

    It wraps the channel's methods because gRPC's own means do not fit: call credentials need TLS,
    and a client interceptor would put a layer of Python around every message.
    """
    if policy().presented:
        for name in _METHOD_FACTORIES:
            setattr(channel, name, partial(_create_method_with_key, getattr(channel, name)))
    return channel


def _create_method_with_key(factory: Any, *args: Any, **options: Any) -> Any:
    method = factory(*args, **options)
    return partial(_call_with_key, method)


def _call_with_key(method: Any, *args: Any, metadata: Any = None, **options: Any) -> Any:
    key = client_key.get() or policy().presented
    header = ("authorization", f"Bearer {key}")
    return method(*args, metadata=(*(metadata or ()), header), **options)


def server_tls() -> grpc.ServerCredentials | None:
    """Returns the credentials for a server, or None if it is to speak plain text."""
    certificate = _own_certificate()
    if certificate is None:
        return None
    tls = policy().tls
    client_cas = Path(tls.ssl_ca_certs).read_bytes() if tls.ssl_ca_certs else None
    return grpc.ssl_server_credentials(
        [certificate], root_certificates=client_cas, require_client_auth=bool(tls.ssl_cert_reqs)
    )


def channel_tls(address: str) -> grpc.ChannelCredentials | None:
    """Returns the credentials for a channel, or None if it is to speak plain text.

    Only a gateway's channel to a router over TCP can use TLS.
    """
    router_cas = policy().tls.router_ca_certs
    if not router_cas or not policy().dials_routers or address.startswith("unix:"):
        return None
    certificate = _own_certificate()
    return grpc.ssl_channel_credentials(
        root_certificates=Path(router_cas).read_bytes(),
        private_key=certificate.private_key if certificate else None,
        certificate_chain=certificate.chain if certificate else None,
    )


def _own_certificate() -> _Certificate | None:
    tls = policy().tls
    if not tls.ssl_certfile:
        return None
    key_file = tls.ssl_keyfile or tls.ssl_certfile  # One PEM file may hold both.
    return _Certificate(Path(key_file).read_bytes(), Path(tls.ssl_certfile).read_bytes())
