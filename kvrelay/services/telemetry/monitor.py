"""Follows each request through a router, and counts, logs and traces it when it ends."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Protocol

import grpc

from kvrelay import errors
from kvrelay.services.telemetry import metrics
from kvrelay.services.telemetry.timeline import TIME_DECIMALS, Timeline

_OUTCOME_BY_ERROR: dict[type[Exception], str] = {
    errors.RequestError: "invalid",
    errors.OverloadedError: "overloaded",
    errors.RouterStoppingError: "cancelled",
    errors.UnavailableError: "unavailable",
    errors.CannotResumeError: "unavailable",
    errors.DeadlineError: "timed_out",
}
_SERVER_FAILURES = ("unavailable", "timed_out", "error")
_MAX_QUOTED_CHARS = 300
_FLUSH_TIMEOUT_S = 2.0

logger = logging.getLogger(__name__)


@dataclass
class RequestRecord:
    """The record of one request, with a timeline for each of its choices."""

    request_id: str
    began_s: float = field(default_factory=monotonic)
    ended_s: float = 0.0
    timelines: list[Timeline] = field(default_factory=list)
    unfinished: int = 1  # the choices that have not come to their own end
    outcome: str = ""  # one of metrics.OUTCOMES, once the request has ended
    error: str = ""

    @property
    def failed(self) -> bool:
        """Whether the request ended through the server's fault."""
        return self.outcome in _SERVER_FAILURES

    @property
    def duration_s(self) -> float:
        return self.ended_s - self.began_s

    def follow(self, timeline: Timeline) -> None:
        """Adds a choice's timeline, and makes it count from the request's arrival."""
        timeline.began_s = self.began_s
        self.timelines.append(timeline)

    def totals(self) -> dict[str, Any]:
        """Returns the figures over all choices that the log and the trace both show."""
        totals: dict[str, Any] = {
            "prompt_tokens": sum(timeline.prompt_tokens for timeline in self.timelines),
            "cached_tokens": sum(timeline.cached_tokens for timeline in self.timelines),
            "completion_tokens": sum(timeline.completion_tokens for timeline in self.timelines),
            "moves": sum(timeline.migrations for timeline in self.timelines),
        }
        first_token_times_s = [
            timeline.first_token_s
            for timeline in self.timelines
            if timeline.first_token_s is not None
        ]
        if first_token_times_s:
            totals["first_token_s"] = round(min(first_token_times_s), TIME_DECIMALS)
        return totals


class Tracer(Protocol):
    """Sends traces. `spans.OtlpTracer` is the implementation, which needs an optional library."""

    def record(self, call: RequestRecord, headers: dict[str, str]) -> str:
        """Queues the spans of a request that has ended, and returns the trace's id."""

    def flush(self) -> None:
        """Sends the spans that are still queued."""


class Monitor:
    """Counts every request, traces it if there is a tracer, and logs it if it is worth a line."""

    def __init__(self, *, log_all: bool, tracer: Tracer | None) -> None:
        self._log_all = log_all
        self._tracer = tracer

    async def flush(self) -> None:
        """Sends the last spans, but does not let a dead collector hold up the exit."""
        if self._tracer:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(self._tracer.flush), _FLUSH_TIMEOUT_S)

    @contextmanager
    def call(self, request_id: str, context: Any) -> Iterator[RequestRecord]:
        """Surrounds the handling of one request. How the block ends decides the outcome."""
        call = RequestRecord(request_id)
        try:
            yield call
        except grpc.aio.BaseError:
            raise  # A write failed because the client has left, which is not the server's fault.
        except Exception as error:
            call.outcome = _outcome_of(error)
            if call.failed:  # Other errors may quote the request, which belongs in no log.
                call.error = str(error)[:_MAX_QUOTED_CHARS]
            raise
        finally:
            call.ended_s = monotonic()
            if not call.outcome:
                call.outcome = "cancelled" if call.unfinished else "completed"
            self._record(call, context)

    def _record(self, call: RequestRecord, context: Any) -> None:
        metrics.requests.labels(call.outcome).inc()
        if call.outcome == "completed":
            metrics.duration.observe(call.duration_s)
        trace_id = ""
        if self._tracer:
            headers = dict(context.invocation_metadata() or ())
            trace_id = self._tracer.record(call, headers)
        migrated = any(timeline.migrations for timeline in call.timelines)
        if self._log_all or call.failed or migrated:
            _log(call, trace_id)


def _outcome_of(error: Exception) -> str:
    for error_type, outcome in _OUTCOME_BY_ERROR.items():
        if isinstance(error, error_type):
            return outcome
    return "error"


def _log(call: RequestRecord, trace_id: str) -> None:
    fields = _log_fields(call, trace_id)
    logger.info(
        "Request %r %s after %.3f s: %d tokens in, %d out, %d moves.%s",
        fields["request_id"],
        call.outcome,
        call.duration_s,
        fields["prompt_tokens"],
        fields["completion_tokens"],
        fields["moves"],
        f" {call.error}" if call.error else "",
        extra={"fields": fields},
    )


def _log_fields(call: RequestRecord, trace_id: str) -> dict[str, Any]:
    """Returns the fields that a request's line has in a JSON log."""
    fields = {
        "request_id": call.request_id[:_MAX_QUOTED_CHARS],
        "outcome": call.outcome,
        **call.totals(),
        "duration_s": round(call.duration_s, TIME_DECIMALS),
    }
    stages = [stage for timeline in call.timelines for stage in timeline.stages]
    seconds_by_stage = defaultdict[str, float](float)
    for stage in stages:
        seconds_by_stage[stage.name] += stage.duration_s
    for name, seconds in seconds_by_stage.items():
        fields[f"{name}_s"] = round(seconds, TIME_DECIMALS)
    fields["workers"] = list(dict.fromkeys(stage.worker for stage in stages if stage.worker))
    if trace_id:
        fields["trace_id"] = trace_id
    if call.error:
        fields["error"] = call.error
    return fields
