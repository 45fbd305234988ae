"""Exports a request's timelines as OpenTelemetry spans. `tracing` imports it only on demand.

The router sends every span, including those of the workers, when the request ends. So all spans
share one clock, and the spans of a worker that was killed still arrive.
"""

import os
import time

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay.errors import StartError
from kvrelay.services.telemetry.monitor import RequestRecord

_MAX_CHOICES = 32  # Making the spans of more choices would hold up other requests' streams.
# These totals have names in OpenTelemetry's conventions. The others get the prefix "kvrelay.".
_STANDARD_ATTRIBUTES = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


class OtlpTracer:
    """Sends a `request` span, with a child for each stage, to a collector."""

    def __init__(self, endpoint: str) -> None:
        resource = Resource.create()
        is_unnamed = str(resource.attributes["service.name"]).startswith("unknown_service")
        if is_unnamed:
            resource = resource.merge(Resource({"service.name": "kvrelay"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_create_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("kvrelay")

    def record(self, call: RequestRecord, headers: dict[str, str]) -> str:
        """Queues the request's spans, under its `traceparent` if any. Returns the trace's id."""
        clock = _WallClock()
        root = self._tracer.start_span(
            "request",
            context=TraceContextTextMapPropagator().extract(headers),
            kind=trace.SpanKind.SERVER,
            start_time=clock.unix_ns(call.began_s),
        )
        if root.is_recording():
            _describe_request(root, call)
            self._record_stages(root, call, clock)
        root.end(clock.unix_ns(call.ended_s))
        return trace.format_trace_id(root.get_span_context().trace_id)

    def flush(self) -> None:
        """Sends the queued spans. It blocks for as long as the collector does not answer."""
        self._provider.force_flush()

    def _record_stages(self, root: trace.Span, call: RequestRecord, clock: "_WallClock") -> None:
        parent = trace.set_span_in_context(root)
        for choice, timeline in enumerate(call.timelines[:_MAX_CHOICES]):
            for stage in timeline.stages:
                span = self._tracer.start_span(
                    stage.name, context=parent, start_time=clock.unix_ns(stage.began_s)
                )
                span.set_attribute("kvrelay.choice", choice)
                if stage.worker:
                    span.set_attribute("kvrelay.worker", stage.worker)
                if stage.name == "transfer":
                    span.set_attribute("kvrelay.bytes", stage.size_bytes)
                span.end(clock.unix_ns(stage.ended_s))


class _WallClock:
    """Converts monotonic times with one offset, so that spans which touch go on touching."""

    def __init__(self) -> None:
        self._offset_ns = time.time_ns() - time.monotonic_ns()

    def unix_ns(self, monotonic_s: float) -> int:
        return self._offset_ns + round(monotonic_s * 1e9)


def _describe_request(span: trace.Span, call: RequestRecord) -> None:
    values = {"request_id": call.request_id, "outcome": call.outcome, **call.totals()}
    for name, value in values.items():
        span.set_attribute(_STANDARD_ATTRIBUTES.get(name, f"kvrelay.{name}"), value)
    if call.failed:
        span.set_status(trace.StatusCode.ERROR, call.error)


def _create_exporter(endpoint: str) -> SpanExporter:
    protocol = (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        or "grpc"
    )
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint)
    raise StartError(f"The OTLP protocol must be grpc or http/protobuf, and not {protocol!r}.")
