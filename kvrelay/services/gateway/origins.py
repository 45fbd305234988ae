"""Keeps other sites' pages from using the server through a visitor's browser.

A page can post to any address, and then its Origin header gives it away. It can also point its own
host name at this machine (DNS rebinding), and then only the Host header does.
"""

import ipaddress
import json
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import urlsplit

from kvrelay.config.api import GatewayOptions
from kvrelay.services.gateway.http_errors import MAX_QUOTED_CHARS, HttpError
from kvrelay.services.runtime.network import is_loopback, is_wildcard

Headers = Mapping[bytes, bytes]


class _Host(NamedTuple):
    name: str  # in lower case, and without a final dot
    port: int | None


class OriginCheck:
    """Decides from a request's Host and Origin headers whether it may be served."""

    def __init__(self, listen_host: str, options: GatewayOptions) -> None:
        self._origins = json.loads(options.allowed_origins)
        self._listen_host = listen_host.lower()
        self._on_loopback = is_loopback(listen_host)
        self._host_patterns = [_parse_host(host).name for host in options.allowed_hosts]
        # A gateway on a network has names that it cannot know, unless it is told them.
        self._serves_any_host = not (self._on_loopback or self._host_patterns)

    def refusal(self, headers: Headers) -> HttpError | None:
        """Returns the 403 for a foreign host or origin, or None if the request may go on."""
        host = _header(headers, b"host")
        if host and not self._serves_host(_parse_host(host).name):
            quoted = host[:MAX_QUOTED_CHARS]
            message = f"The host {quoted!r} is not served here. --allowed-hosts can add it."
            return HttpError(403, message, code="host_not_allowed")
        origin = _header(headers, b"origin")
        if origin and not self._serves_origin(origin, headers):
            quoted = origin[:MAX_QUOTED_CHARS]
            message = f"Pages of {quoted!r} are not served here. --allowed-origins can add it."
            return HttpError(403, message, code="origin_not_allowed")
        return None

    def _serves_host(self, name: str) -> bool:
        if self._serves_any_host or name == self._listen_host or _is_local(name):
            return True
        # Kubernetes's probes and Prometheus name a pod by its address.
        if not self._on_loopback and _ip_address(name):
            return True
        return any(fnmatchcase(name, pattern) for pattern in self._host_patterns)

    def _serves_origin(self, origin: str, headers: Headers) -> bool:
        if "*" in self._origins or origin in self._origins:
            return True
        # A page cannot forge the browser's Sec-Fetch-Site, and it survives a proxy that rewrites
        # Host.
        if fetch_site := _header(headers, b"sec-fetch-site"):
            return fetch_site == "same-origin"
        # Browsers do not send that header over plain HTTP, except to loopback. A page of another
        # origin cannot add X-Forwarded-Host without a preflight, which is refused.
        forwarded_host = _header(headers, b"x-forwarded-host").partition(",")[0]
        host = _header(headers, b"host")
        return _origin_matches(origin, forwarded_host) or _origin_matches(origin, host)


def _header(headers: Headers, name: bytes) -> str:
    return headers.get(name, b"").decode("latin-1")


def _origin_matches(origin: str, host_header: str) -> bool:
    origin_host = _parse_host(origin.partition("://")[2])
    host = _parse_host(host_header)
    if not host.name or host.name != origin_host.name:
        return False
    proxy_dropped_port = host.port is None and not _is_local(host.name)  # as nginx's $host does
    return host.port == origin_host.port or proxy_dropped_port


def _parse_host(text: str) -> _Host:
    """Parses "name:port". Returns an empty name for anything that is not a host."""
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.netloc == text and "@" not in text:
            return _Host((parts.hostname or "").removesuffix("."), parts.port)
    return _Host("", None)


def _is_local(name: str) -> bool:
    """Returns whether the name leads to this machine, whatever a name server says."""
    if name in ("127.0.0.1", "localhost") or name.endswith(".localhost") or is_wildcard(name):
        return True
    address = _ip_address(name)
    return address is not None and address.is_loopback


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
