"""Where requests go, and how long a fault may go unnoticed."""

from dataclasses import dataclass
from typing import Any

from kvrelay.config.options import flag, number, whole


def _seconds(default: float | None, text: str, least: float = 0.0) -> Any:
    return flag(default, text, number(least), metavar="SECONDS")


@dataclass(frozen=True)
class RoutingOptions:
    """Routing."""

    disaggregate: str = flag(
        "auto",
        "auto lets a decode worker finish a prompt that it mostly holds",
        choices=["auto", "always"],
    )
    placement: str = flag(
        "cost", "cost weighs cached blocks against queued work", choices=["cost", "round-robin"]
    )
    crash_timeout: float = _seconds(1, "a worker that is silent this long is avoided", 0.1)
    recovery_timeout: float = _seconds(60, "how long requests wait when no decode worker is left")
    max_migrations: int = flag(3, "how many lost workers a request may outlive", whole(0))
    max_queued_requests: int = flag(
        2048, "most requests that wait for a token, for each decode worker", whole()
    )
    queue_timeout: float = _seconds(600, "longest wait for a request's next token", 0.1)
    request_timeout: float | None = _seconds(None, "longest life of a request (default none)", 0.1)
    reader_timeout: float = _seconds(30, "a reply that goes unread this long is cancelled", 0.1)


@dataclass(frozen=True)
class HangOptions:
    """Hangs."""

    hang_timeout: float = _seconds(8, "a peer that makes no progress this long is given up", 0.5)


@dataclass(frozen=True)
class WorkerOptions:
    """Stalled prefill workers, as a decode worker treats them."""

    fence: bool = flag(True, "cut off a stalled writer where that is sound, and reuse its pages")
    max_quarantine: float = flag(
        0.5,
        "the share of a pool in quarantine past which the worker drains and exits",
        number(0, 1),
        metavar="SHARE",
    )


@dataclass(frozen=True)
class ShutdownOptions:
    """Stopping."""

    shutdown_timeout: float = _seconds(20, "how long open requests may go on after SIGTERM")
