"""The figures of a comparison, as they are saved."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from benchmarks.ceilings import Ceilings
from kvrelay.errors import StartError


@dataclass(frozen=True)
class Metric:
    """A figure that the table and the chart show."""

    key: str  # WORKLOAD.FIGURE
    title: str
    unit: str

    @property
    def more_is_better(self) -> bool:
        return self.unit == "tokens/s"


METRICS = [
    Metric("single.tokens_per_s", "One stream", "tokens/s"),
    Metric("batch.tokens_per_s", "16 streams", "tokens/s"),
    Metric("prefill.first_token_s", "A prompt of 2,048 tokens", "s"),
    Metric("mixed.long_first_token_s", "Mixed: long prompt's first token", "s"),
    Metric("mixed.gap_p99_ms", "Mixed: gap p99", "ms"),
    Metric("mixed.gap_worst_ms", "Mixed: worst gap", "ms"),
    Metric("edit.tokens_per_s", "Copy and edit", "tokens/s"),
    Metric("story.tokens_per_s", "New prose", "tokens/s"),
    Metric("server.start_s", "Start to first token", "s"),
    Metric("server.pss_gb", "Total PSS", "GB"),
]


class ServerResults(BaseModel):
    # The flags of `kvrelay serve`. They are None for a peer, whose command is not saved.
    flags: list[str] | None = None
    figures: dict[str, list[float]] = {}  # by key, with a value for each round


@dataclass(frozen=True)
class Row:
    """One server's values of one figure."""

    name: str
    is_peer: bool
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)


class Results(BaseModel):
    """A whole comparison: one model on one machine."""

    machine: str
    model: str
    ceilings: Ceilings
    limits: dict[str, float]  # the best possible value of a figure, by key
    servers: dict[str, ServerResults] = {}

    def rows_by_metric(self) -> dict[Metric, list[Row]]:
        """Returns the rows of each metric that has any."""
        return {metric: self.rows(metric.key) for metric in METRICS if self.rows(metric.key)}

    def rows(self, key: str) -> list[Row]:
        return [
            Row(name, is_peer=server.flags is None, values=server.figures[key])
            for name, server in self.servers.items()
            if server.figures.get(key)
        ]

    def save(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=1) + "\n")


def load(paths: Sequence[Path]) -> Results:
    """Merges saved comparisons. If two have a figure for the same server, the later one counts."""
    merged = _read(paths[0])
    for path in paths[1:]:
        results = _read(path)
        if (results.model, results.machine) != (merged.model, merged.machine):
            raise StartError(
                f"{path} is of {results.model} on {results.machine}, "
                f"but {paths[0]} is of {merged.model} on {merged.machine}."
            )
        for name, server in results.servers.items():
            earlier = merged.servers.setdefault(name, server)
            if earlier.flags != server.flags:
                raise StartError(f"In {path}, {name} has other flags than in an earlier file.")
            earlier.figures |= server.figures
    return merged


def _read(path: Path) -> Results:
    try:
        return Results.model_validate_json(path.read_bytes())
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError as error:
        raise StartError(f"{path} is not from `make bench`: {error.errors()[0]['msg']}.") from None


def rounded(value: float) -> str:
    """Returns three significant digits, or the whole number if that has more."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
