"""The flags of `kvrelay bench`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from kvrelay.bench.workloads import WORKLOADS
from kvrelay.config.options import MAX_INT, CommandConfig, flag
from kvrelay.config.server import ServerUrlOptions


class BenchConfig(ServerUrlOptions, CommandConfig):
    command = "bench"

    model: str | None = flag(None, "the name to ask for (default: the first in /v1/models)")
    workload: tuple[Literal[tuple(WORKLOADS)], ...] = flag(  # type: ignore[valid-type]
        (), "may be repeated (default all)", repeated=True
    )
    trace: Path | None = flag(None, "replay an Azure CSV or Mooncake JSONL trace", metavar="FILE")
    length_scale: float = flag(
        1.0, "multiplies a trace's prompt and reply lengths", ge=0.001, le=100, metavar="X"
    )
    time_scale: float = flag(
        1.0, "multiplies a trace's times; 0 sends all at once", ge=0, le=1000, metavar="X"
    )
    requests: int | None = flag(None, "replay only a trace's first N requests", ge=1, le=MAX_INT)
    repeat: int = flag(1, "runs of each workload, of which the median is shown", ge=1, le=MAX_INT)
    as_json: bool = flag(False, "print every run as JSON", name="--json")

    @model_validator(mode="after")
    def _check_trace_flags(self) -> Self:
        if self.trace and self.workload:
            raise ValueError("argument --trace: not allowed with argument --workload")
        if not self.trace and self.model_fields_set & {"length_scale", "time_scale", "requests"}:
            raise ValueError("--length-scale, --time-scale and --requests need --trace")
        return self
