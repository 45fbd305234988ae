"""`kvrelay bench`: measures any OpenAI-compatible server."""

import argparse

from kvrelay.bench import command
from kvrelay.bench.flags import BenchConfig


def bench(config: BenchConfig) -> None:
    command.bench(argparse.Namespace(json=config.as_json, **dict(config)))
