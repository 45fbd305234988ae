"""Prints and draws saved comparisons. If two files have a figure, the later one counts."""

import argparse
from pathlib import Path

from benchmarks import command
from benchmarks.chart import chart
from benchmarks.results import Metric, Results, Row, load, rounded
from benchmarks.texts import TEXT_WORKLOADS
from kvrelay.errors import StartError


def table(results: Results, against: str | None = None) -> str:
    name_width = max(34, *(len(name) + 4 for name in results.servers))

    def line(name: str, *cells: str) -> str:
        return (f"{name:<{name_width}}" + "".join(f"{cell:>12}" for cell in cells)).rstrip()

    headings = line("", "median", "least", "most", "of limit", "/ best peer")
    if against:
        headings += f"  / {against}"
    lines = [f"{results.model} on {results.machine}", f"Ceilings: {results.ceilings}", "", headings]
    for metric, rows in results.rows_by_metric().items():
        limit = results.limits.get(metric.key)
        best_peer = _best_peer(metric, rows)
        baseline = next((row for row in rows if row.name == against), None)
        lines.append(f"{metric.title}, {metric.unit}")
        for row in rows:
            cells = [
                rounded(row.median),
                rounded(min(row.values)),
                rounded(max(row.values)),
                _share_of_limit(metric, row, limit),
                _ratio(row, best_peer),
                _ratio(row, baseline),
            ]
            lines.append(line(f"  {row.name}", *cells))
        if limit:
            lines.append(line("  limit, in bfloat16", rounded(limit)))
    return "\n".join([*lines, "", *_kv_notes(results), *_text_notes(results)])


def _best_peer(metric: Metric, rows: list[Row]) -> Row | None:
    peers = [row for row in rows if row.is_peer]
    best = max if metric.more_is_better else min
    return best(peers, key=lambda row: row.median, default=None)


def _share_of_limit(metric: Metric, row: Row, limit: float | None) -> str:
    if not limit:
        return ""
    share = row.median / limit if metric.more_is_better else limit / row.median
    return f"{share:.0%}"


def _ratio(row: Row, other: Row | None) -> str:
    return f"{row.median / other.median:.2f}x" if other else ""


def _kv_notes(results: Results) -> list[str]:
    """Returns a line for each server that handed KV off, which shows that it was disaggregated."""
    notes = []
    for name, server in results.servers.items():
        amounts = []
        for key, values in server.figures.items():
            workload, _, figure = key.partition(".")
            if figure == "kv_received_mb" and any(values):
                amounts.append(f"{max(values):.1f} MB in {workload}")
        if amounts:
            notes.append(f"KV that {name} received: {', '.join(amounts)}")
    return notes


def _text_notes(results: Results) -> list[str]:
    """Returns a line for each text workload, on whether all kvrelay servers wrote the same."""
    notes = []
    for workload in TEXT_WORKLOADS:
        ours = [row for row in results.rows(f"{workload}.text_crc") if not row.is_peer]
        if len(ours) > 1:
            checksums = {checksum for row in ours for checksum in row.values}
            verdict = "are the same" if len(checksums) == 1 else "DIFFER"
            notes.append(f"In {workload}, kvrelay's texts {verdict}.")
    return notes


def write(results: Results, stem: Path) -> None:
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        results.save(Path(f"{stem}.json"))
        Path(f"{stem}.svg").write_text(chart(results))
    except OSError as error:
        raise StartError(f"Cannot write {error.filename}: {error.strerror}.") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--against", metavar="NAME", help="also give ratios to this server")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="leave out all other servers")
    parser.add_argument("--out", type=Path, metavar="STEM", help="write STEM.json and STEM.svg")
    args = parser.parse_args()
    results = load(args.files)
    for name in filter(None, [args.against, *(args.only or [])]):
        if name not in results.servers:
            raise StartError(f"There is no {name}. There are: {', '.join(results.servers)}.")
    results.servers = {name: results.servers[name] for name in args.only or results.servers}
    print(table(results, args.against))
    if args.out:
        write(results, args.out)


if __name__ == "__main__":
    command.run(main)
