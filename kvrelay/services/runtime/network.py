"""Addresses, ports and the gRPC settings that all services share."""

import errno
import ipaddress
import logging
import socket

import grpc

from kvrelay.config.listen import Listen
from kvrelay.errors import StartError
from kvrelay.services.runtime.credentials import (
    AuthInterceptor,
    channel_tls,
    present_key,
    server_tls,
)
from kvrelay.services.runtime.security import policy

MAX_MESSAGE_BYTES = 64 << 20
# This many connections may wait to be accepted. The kernel lowers it to net.core.somaxconn.
BACKLOG = 65535

_KEEPALIVE_TIMEOUT_S = 8.0
_PINGS_PER_TIMEOUT = 4
_NO_LIMIT = 2**31 - 1

_COMMON_OPTIONS = [
    ("grpc.http2.max_pings_without_data", 0),  # Keepalive pings go on while a stream is quiet.
    ("grpc.http2.bdp_probe", 0),
]
_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Otherwise two servers could silently share a port.
    ("grpc.http2.max_ping_strikes", 0),  # Frequent pings are no reason to close a connection.
    # gRPC cancels calls once 1,000 wait for Python to take them up, or one has waited for 30 s.
    # The router should refuse a burst instead, with a status that says when to try again.
    ("grpc.server.max_pending_requests", _NO_LIMIT),
    ("grpc.server.max_pending_requests_hard_limit", _NO_LIMIT),
    ("grpc.server_max_unrequested_time_in_server", 3600),  # in seconds
    ("grpc.server_handshake_timeout_ms", 10_000),  # This closes a connection that is silent.
]
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.client_idle_timeout_ms", _NO_LIMIT),  # A burst may follow a quiet night.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # If a name has several addresses, gateways would otherwise all choose the same router.
    ("grpc.service_config", '{"loadBalancingConfig":[{"pick_first":{"shuffleAddressList":true}}]}'),
]

logger = logging.getLogger(__name__)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    _, address = _resolve(host)
    return ipaddress.ip_address(address).is_loopback


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def bind(host: str, port: int, flag: str) -> socket.socket:
    """Returns a listening socket. `flag` is the option that an error names if the port is taken."""
    family, address = _resolve(host)
    if policy().loopback_only and not ipaddress.ip_address(address).is_loopback:
        raise StartError(
            f"Listening on {host}, beyond loopback, needs a cluster token. Give every router and "
            "worker the same KVRELAY_CLUSTER_TOKEN (or --cluster-token), such as the output of "
            "`openssl rand -hex 24`."
        )
    try:
        return socket.create_server((address, port), family=family, backlog=BACKLOG)
    except OSError as error:
        where = join_address(host, port)
        if error.errno == errno.EADDRINUSE:
            message = (
                f"{where} is already in use. Stop what listens there, or choose another {flag}."
            )
        elif error.errno == errno.EADDRNOTAVAIL:
            message = f"--host {host} is not an address of this machine."
        else:
            message = f"Cannot listen on {where}: {error.strerror}."
        raise StartError(message) from None


def open_server(
    listen: Listen,
    *,
    keepalive_timeout_s: float = _KEEPALIVE_TIMEOUT_S,
    max_message_bytes: int = MAX_MESSAGE_BYTES,
) -> tuple[grpc.aio.Server, str]:
    """Returns a server that is bound but not started, and the address at which others reach it.

    After `keepalive_timeout_s`, the calls of a silent peer end.
    """
    # When gRPC cannot bind, it does not say why, so the port is tried here first.
    bind(listen.host, listen.port, "--grpc-port").close()
    options = [
        *_COMMON_OPTIONS,
        *_SERVER_OPTIONS,
        *_keepalive_options(keepalive_timeout_s),
        ("grpc.max_receive_message_length", max_message_bytes),
    ]
    server = grpc.aio.server(interceptors=[AuthInterceptor()], options=options)
    address = join_address(listen.host, listen.port)
    tls = server_tls()
    port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    if path := policy().tls.router_socket:
        try:
            server.add_insecure_port(f"unix:{path}")
        except RuntimeError:
            raise StartError(f"Cannot listen on --router-socket {path}.") from None
    warn_if_open(listen.host)
    advertised_host = listen.advertise_host or _reachable_host(listen.host)
    return server, join_address(advertised_host, port)


def open_channel(
    address: str, *, keepalive_timeout_s: float = _KEEPALIVE_TIMEOUT_S
) -> grpc.aio.Channel:
    """Returns a channel that presents this process's key. The timeout is as in `open_server`."""
    options = [*_COMMON_OPTIONS, *_CHANNEL_OPTIONS, *_keepalive_options(keepalive_timeout_s)]
    if tls := channel_tls(address):
        return present_key(grpc.aio.secure_channel(address, tls, options))
    return present_key(grpc.aio.insecure_channel(address, options))


def warn_if_open(host: str) -> None:
    needs_key = bool(policy().accepted)
    if not needs_key and not is_loopback(host):
        logger.warning(
            "Listening on %s with no %s, so whoever can reach it can use it.", host, policy().flag
        )


def _keepalive_options(timeout_s: float) -> list[tuple[str, int]]:
    """Returns options that end a frozen peer's calls within the timeout and one ping interval."""
    timeout_ms = int(1000 * timeout_s)
    return [
        ("grpc.keepalive_time_ms", timeout_ms // _PINGS_PER_TIMEOUT),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
    ]


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartError(f"Cannot resolve the host name {host!r}: {error}.") from None
    family, *_, socket_address = min(found)  # IPv4 sorts before IPv6.
    return family, str(socket_address[0])


def _reachable_host(host: str) -> str:
    """Returns the host that others should connect to, for a server that listens on `host`."""
    if not is_wildcard(host):
        return host
    try:
        address = socket.gethostbyname(socket.gethostname())
    except OSError:
        return socket.gethostname()
    if is_loopback(address):
        logger.warning("Other hosts cannot reach %s. For them, give --advertise-host.", address)
    return address
