"""Where requests go, and how long a fault may go unnoticed."""

from typing import Literal

from kvrelay.config.options import MAX_INT, Options, flag, seconds_flag


class RoutingOptions(Options):
    """Where a router sends requests, and how long they wait."""

    disaggregate: Literal["auto", "always"] = flag(
        "auto", "auto lets a decode worker finish a prompt that it mostly holds"
    )
    placement: Literal["cost", "round-robin"] = flag(
        "cost", "cost weighs cached blocks against queued work"
    )
    crash_timeout: float = seconds_flag(1, "a worker that is silent this long is avoided", ge=0.1)
    recovery_timeout: float = seconds_flag(
        60, "how long requests wait when no decode worker is left"
    )
    max_migrations: int = flag(3, "how many lost workers a request may outlive", ge=0, le=MAX_INT)
    max_queued_requests: int = flag(
        2048, "most requests that wait for a token, for each decode worker", ge=1, le=MAX_INT
    )
    queue_timeout: float = seconds_flag(600, "longest wait for a request's next token", ge=0.1)
    request_timeout: float | None = seconds_flag(
        None, "longest life of a request (default none)", ge=0.1
    )
    reader_timeout: float = seconds_flag(
        30, "a reply that goes unread this long is cancelled", ge=0.1
    )
    audit_fraction: float = flag(
        0.001,
        "the share of replies that another worker replays with no cache, to compare the bits",
        ge=0,
        le=1,
        metavar="SHARE",
    )


class ResumeOptions(Options):
    """How a gateway resumes the requests of a lost router."""

    max_resumes: int = flag(3, "how many lost routers a request may outlive", ge=0, le=MAX_INT)
    resume_timeout: float = seconds_flag(60, "how long requests wait when no router is left")
    resume_buffer_mib: int = flag(
        64, "memory for the copies of open requests, which resuming needs", ge=1, le=1 << 20
    )


class HangOptions(Options):
    """When another service counts as hung."""

    hang_timeout: float = seconds_flag(
        8, "a service that makes no progress this long is given up", ge=0.5
    )


class FenceOptions(Options):
    """How a worker treats another that stalls while it sends KV."""

    fence: bool = flag(True, "cut off a stalled writer where that is sound, and reuse its pages")
    max_quarantine: float = flag(
        0.5,
        "the quarantined share of a pool or staging buffer past which the worker drains and exits",
        ge=0,
        le=1,
        metavar="SHARE",
    )


class ShutdownOptions(Options):
    """How a service stops."""

    shutdown_timeout: float = seconds_flag(20, "how long open requests may go on after SIGTERM")
