"""What services write about themselves, and where."""

import argparse
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from kvrelay.config.options import flag


def _endpoint(text: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"grpc://{text}")
        if parts.scheme in ("grpc", "http", "https") and parts.hostname and parts.port != 0:
            return text
    raise argparse.ArgumentTypeError(f"{text!r} is not a URL like http://collector:4317")


@dataclass(frozen=True)
class LogOptions:
    """Logs."""

    log_format: str = flag("text", "json writes one object a line", choices=["text", "json"])


@dataclass(frozen=True)
class MonitorOptions:
    """Following requests."""

    enable_log_requests: bool = flag(False, "log every request, not just those that move or fail")
    otlp_traces_endpoint: str | None = flag(
        None, "send OpenTelemetry spans to this collector", _endpoint, metavar="URL"
    )
