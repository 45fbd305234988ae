"""Opens a tracer. It is apart from `spans`, because OpenTelemetry is optional and slow to load."""

from typing import TYPE_CHECKING

from kvrelay.errors import StartError

if TYPE_CHECKING:
    from kvrelay.services.telemetry.spans import OtlpTracer


def open_tracer(endpoint: str | None) -> "OtlpTracer | None":
    """Returns a tracer that sends to this collector, or None if no collector was given."""
    if endpoint is None:
        return None
    try:
        from kvrelay.services.telemetry.spans import OtlpTracer

        return OtlpTracer(endpoint)
    except ImportError as error:
        raise StartError(
            f"--otlp-traces-endpoint needs OpenTelemetry ({error}). "
            "In kvrelay's source folder, run: pip install '.[otel]'"
        ) from None
