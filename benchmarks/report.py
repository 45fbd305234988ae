"""Prints and draws saved comparisons. Of several files, the later ones' figures count."""

import argparse
from pathlib import Path

from benchmarks import command
from benchmarks.chart import chart
from benchmarks.results import Metric, Results, Row, load, rounded
from kvrelay.errors import StartError


def table(results: Results, against: str | None = None) -> str:
    width = max(34, *(len(name) + 4 for name in results.servers))

    def line(name: str, *cells: str) -> str:
        return (f"{name:<{width}}" + "".join(f"{cell:>12}" for cell in cells)).rstrip()

    lines = [f"{results.model} on {results.machine}", f"Ceilings: {results.ceilings}", ""]
    heads = ["median", "least", "most", "of limit", "/ best peer"]
    lines.append(line("", *heads) + (f"  / {against}" if against else ""))
    for measure, rows in results.measured():
        limit = results.limits.get(measure.key)
        named = next((row for row in rows if row.name == against), None)
        lines.append(f"{measure.title}, {measure.unit}")
        for row in rows:
            spread = map(rounded, (row.median, min(row.values), max(row.values)))
            share = ""
            if limit:
                share = f"{(row.median / limit) ** (1 if measure.more_is_better else -1):.0%}"
            others = (_best_peer(measure, rows), named)
            ratios = [f"{row.median / other.median:.2f}x" if other else "" for other in others]
            lines.append(line(f"  {row.name}", *spread, share, *ratios))
        if limit:
            lines.append(line("  limit, in bfloat16", rounded(limit)))
    return "\n".join([*lines, "", *_notes(results)])


def _best_peer(measure: Metric, rows: list[Row]) -> Row | None:
    best = max if measure.more_is_better else min
    return best((row for row in rows if row.is_peer), key=lambda row: row.median, default=None)


def _notes(results: Results) -> list[str]:
    notes = []
    for name, entrant in results.servers.items():
        received = [
            f"{max(values):.1f} MB in {key.partition('.')[0]}"
            for key, values in entrant.figures.items()
            if key.endswith(".kv_received_mb") and any(values)
        ]
        if received:
            notes.append(f"KV that {name} received: {', '.join(received)}")
    for workload in ("edit", "story"):
        ours = [row for row in results.rows(f"{workload}.text_crc") if not row.is_peer]
        if len(ours) > 1:
            same = len({crc for row in ours for crc in row.values}) == 1
            notes.append(f"In {workload}, kvrelay's texts {'are the same' if same else 'DIFFER'}.")
    return notes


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


def write(results: Results, stem: Path) -> None:
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        results.save(Path(f"{stem}.json"))
        Path(f"{stem}.svg").write_text(chart(results))
    except OSError as error:
        raise StartError(f"Cannot write {error.filename}: {error.strerror}.") from None


if __name__ == "__main__":
    command.run(main)
