"""What services write about themselves, and where."""

from contextlib import suppress
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator

from kvrelay.config.options import Options, flag


def _check_collector_url(text: str) -> str:
    with suppress(ValueError):
        url = urlsplit(text if "://" in text else f"grpc://{text}")
        if url.scheme in ("grpc", "http", "https") and url.hostname and url.port != 0:
            return text
    raise ValueError(f"{text!r} is not a URL like http://collector:4317")


CollectorUrl = Annotated[str, AfterValidator(_check_collector_url)]


class LogOptions(Options):
    """How services log."""

    log_format: Literal["text", "json"] = flag("text", "json writes one object a line")


class MonitorOptions(Options):
    """What a router records about each request."""

    enable_log_requests: bool = flag(False, "log every request, not just those that move or fail")
    otlp_traces_endpoint: CollectorUrl | None = flag(
        None, "send OpenTelemetry spans to this collector", metavar="URL"
    )
