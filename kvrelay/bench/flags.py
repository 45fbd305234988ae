"""The flags of `kvrelay bench`."""

import argparse
from pathlib import Path

from kvrelay.bench.workloads import WORKLOADS
from kvrelay.config.options import number, whole


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="the server (default %(default)s)")
    add("--model", help="the name to ask for (default: the first in /v1/models)")
    either = parser.add_mutually_exclusive_group().add_argument
    text = "may be repeated (default all)"
    either("--workload", choices=list(WORKLOADS), action="append", help=text)
    either("--trace", type=Path, metavar="FILE", help="replay an Azure CSV or Mooncake JSONL trace")
    text = "multiplies a trace's prompt and reply lengths (default 1)"
    add("--length-scale", type=number(0.001, 100), metavar="X", help=text)
    text = "multiplies a trace's times; 0 sends all at once (default 1)"
    add("--time-scale", type=number(0, 1000), metavar="X", help=text)
    add("--requests", type=whole(), metavar="N", help="replay only a trace's first N requests")
    text = "runs of each workload, of which the median is shown (default 1)"
    add("--repeat", type=whole(), default=1, metavar="N", help=text)
    add("--json", action="store_true", help="print every run as JSON")


def misuse(args: argparse.Namespace) -> str:
    """What is wrong with the flags taken together, if anything."""
    given = (args.length_scale, args.time_scale, args.requests)
    if not args.trace and any(value is not None for value in given):
        return "--length-scale, --time-scale and --requests need --trace"
    return ""
