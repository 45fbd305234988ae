"""The figures of a comparison, as they are saved."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from benchmarks.ceilings import Ceilings
from kvrelay.errors import StartError


@dataclass(frozen=True)
class Metric:
    key: str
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
    flags: list[str] | None = None  # of `kvrelay serve`. None for a peer, whose command is not kept
    figures: dict[str, list[float]] = {}  # a value for each round


@dataclass(frozen=True)
class Row:
    name: str
    is_peer: bool
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)


class Results(BaseModel):
    machine: str
    model: str
    ceilings: Ceilings
    limits: dict[str, float]
    servers: dict[str, ServerResults] = {}

    def measured(self) -> Iterator[tuple[Metric, list[Row]]]:
        return ((measure, rows) for measure in METRICS if (rows := self.rows(measure.key)))

    def rows(self, key: str) -> list[Row]:
        return [
            Row(name, entrant.flags is None, entrant.figures[key])
            for name, entrant in self.servers.items()
            if entrant.figures.get(key)
        ]

    def save(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=1) + "\n")


def load(paths: Sequence[Path]) -> Results:
    """Where two files have the same figure for the same server, the later one counts."""
    merged, *others = map(_read, paths)
    for path, results in zip(paths[1:], others, strict=True):
        if (results.model, results.machine) != (merged.model, merged.machine):
            raise StartError(
                f"{path} is of {results.model} on {results.machine}, "
                f"but {paths[0]} is of {merged.model} on {merged.machine}."
            )
        for name, entrant in results.servers.items():
            if merged.servers.setdefault(name, entrant).flags != entrant.flags:
                raise StartError(f"In {path}, {name} has other flags than in an earlier file.")
            merged.servers[name].figures |= entrant.figures
    return merged


def _read(path: Path) -> Results:
    try:
        return Results.model_validate_json(path.read_bytes())
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError as error:
        raise StartError(f"{path} is not from `make bench`: {error.errors()[0]['msg']}.") from None


def rounded(value: float) -> str:
    """To three digits or to a whole number, whichever says more."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
