"""Keeps other sites' pages from using the server through a visitor's browser.

A page can post to any address, and then its Origin header gives it away. It can also point its own
host name at this machine (DNS rebinding), and then only the Host header does.
"""

import ipaddress
import json
from collections.abc import Mapping
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from kvrelay.config.api import GatewayOptions
from kvrelay.services.gateway.http_errors import HttpError
from kvrelay.services.runtime.network import is_loopback, is_wildcard

Headers = Mapping[bytes, bytes]


class OriginCheck:
    def __init__(self, listen_host: str, options: GatewayOptions) -> None:
        self._origins = json.loads(options.allowed_origins)
        self._listen_host = listen_host.lower()
        self._on_loopback = is_loopback(listen_host)
        self._host_patterns = [
            _split(host)[0] for given in options.allowed_hosts for host in given.split(",") if host
        ]
        # A gateway on a network has names that it cannot know, unless it is told them.
        self._serves_any_host = not (self._on_loopback or self._host_patterns)

    def refusal(self, headers: Headers) -> HttpError | None:
        host = _header(headers, b"host")
        if host and not self._serves_host(_split(host)[0]):
            message = f"The host {host[:200]!r} is not served here. --allowed-hosts can add it."
            return HttpError(403, message, "host_not_allowed")
        origin = _header(headers, b"origin")
        if origin and not self._serves_origin(origin, headers):
            message = (
                f"Pages of {origin[:200]!r} are not served here. --allowed-origins can add it."
            )
            return HttpError(403, message, "origin_not_allowed")
        return None

    def _serves_host(self, name: str) -> bool:
        if self._serves_any_host or name == self._listen_host or _is_local(name):
            return True
        if not self._on_loopback and _address(name):  # as Kubernetes's probes and Prometheus send
            return True
        return any(fnmatchcase(name, pattern) for pattern in self._host_patterns)

    def _serves_origin(self, origin: str, headers: Headers) -> bool:
        if "*" in self._origins or origin in self._origins:
            return True
        # No page can forge the browser's own verdict, and it outlasts a proxy that rewrites Host.
        if verdict := _header(headers, b"sec-fetch-site"):
            return verdict == "same-origin"
        # Browsers give no verdict over plain HTTP, except to loopback. A page of another origin
        # cannot add X-Forwarded-Host without a preflight, which is refused.
        forwarded_host = _header(headers, b"x-forwarded-host").partition(",")[0]
        return _is_at(origin, forwarded_host) or _is_at(origin, _header(headers, b"host"))


def _header(headers: Headers, name: bytes) -> str:
    return headers.get(name, b"").decode("latin-1")


def _is_at(origin: str, host: str) -> bool:
    origin_name, origin_port = _split(origin.partition("://")[2])
    name, port = _split(host)
    proxy_dropped_port = port is None and not _is_local(name)  # nginx's $host does
    return bool(name) and name == origin_name and (port == origin_port or proxy_dropped_port)


def _split(host: str) -> tuple[str, int | None]:
    """The name, in lower case and with no final dot, and the port. Nonsense has an empty name."""
    try:
        parts = urlsplit(f"//{host}")
        if parts.netloc == host and "@" not in host:
            return (parts.hostname or "").removesuffix("."), parts.port
    except ValueError:
        pass
    return "", None


def _is_local(name: str) -> bool:
    """Whether the name leads to this machine, whatever a name server says."""
    if name in ("127.0.0.1", "localhost") or name.endswith(".localhost") or is_wildcard(name):
        return True
    address = _address(name)
    return address is not None and address.is_loopback


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
