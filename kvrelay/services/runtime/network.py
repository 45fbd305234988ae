"""Addresses, ports and the gRPC settings that all services share."""

import errno
import ipaddress
import logging
import socket

import grpc

from kvrelay.config.listen import Listen
from kvrelay.errors import StartError
from kvrelay.services.runtime.credentials import KeyCheck, channel_tls, present_key, server_tls
from kvrelay.services.runtime.security import policy

MAX_MESSAGE_BYTES = 64 << 20
BACKLOG = 65535  # connections that wait to be accepted; the kernel lowers it to net.core.somaxconn
_PATIENCE_S = 8.0
_NO_LIMIT = 2**31 - 1
_SHARED = [
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.bdp_probe", 0),
]
_SERVER = [
    ("grpc.so_reuseport", 0),  # or two servers would share a port without a word
    ("grpc.http2.max_ping_strikes", 0),
    # gRPC cancels calls once 1,000 wait for Python to take them up, or one has waited for 30 s.
    # It is for the router to refuse a burst, with a status that says when to try again.
    ("grpc.server.max_pending_requests", _NO_LIMIT),
    ("grpc.server.max_pending_requests_hard_limit", _NO_LIMIT),
    ("grpc.server_max_unrequested_time_in_server", 3600),  # in seconds
    ("grpc.server_handshake_timeout_ms", 10_000),  # closes a connection that sends nothing
]
_CHANNEL = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.client_idle_timeout_ms", _NO_LIMIT),  # a burst may follow a quiet night
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]

logger = logging.getLogger(__name__)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(_resolve(host)[1]).is_loopback


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def bind(host: str, port: int, flag: str) -> socket.socket:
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
    listen: Listen, *, patience_s: float = _PATIENCE_S, max_message_bytes: int = MAX_MESSAGE_BYTES
) -> tuple[grpc.aio.Server, str]:
    """A server that is bound and not yet started, and the address where others reach it."""
    bind(listen.host, listen.port, "--grpc-port").close()  # gRPC would not say why it failed
    options = _SHARED + _SERVER + _keepalive(patience_s)
    options.append(("grpc.max_receive_message_length", max_message_bytes))
    server = grpc.aio.server(interceptors=[KeyCheck()], options=options)
    address, tls = join_address(listen.host, listen.port), server_tls()
    port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    if path := policy().tls.router_socket:
        try:
            server.add_insecure_port(f"unix:{path}")
        except RuntimeError:
            raise StartError(f"Cannot listen on --router-socket {path}.") from None
    warn_if_open(listen.host)
    return server, join_address(listen.advertise_host or _own_address(listen.host), port)


def open_channel(address: str, *, patience_s: float = _PATIENCE_S) -> grpc.aio.Channel:
    options = _SHARED + _CHANNEL + _keepalive(patience_s)
    if tls := channel_tls(address):
        return present_key(grpc.aio.secure_channel(address, tls, options))
    return present_key(grpc.aio.insecure_channel(address, options))


def warn_if_open(host: str) -> None:
    if not (policy().accepted or is_loopback(host)):
        logger.warning(
            "Listening on %s with no %s, so whoever can reach it can use it.", host, policy().flag
        )


def _keepalive(patience_s: float) -> list[tuple[str, int]]:
    """A peer that is frozen or cut off ends its calls after this long, or a quarter more."""
    ms = int(1000 * patience_s)
    timeouts = [("grpc.keepalive_timeout_ms", ms), ("grpc.http2.ping_timeout_ms", ms)]
    return [("grpc.keepalive_time_ms", ms // 4), *timeouts]


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartError(f"Cannot resolve the host name {host!r}: {error}.") from None
    family, *_, address = min(found)  # IPv4 first
    return family, str(address[0])


def _own_address(host: str) -> str:
    if not is_wildcard(host):
        return host
    try:
        address = socket.gethostbyname(socket.gethostname())
    except OSError:
        return socket.gethostname()
    if is_loopback(address):
        logger.warning("Other hosts cannot reach %s. For them, give --advertise-host.", address)
    return address
