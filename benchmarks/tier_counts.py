"""Reads what `/cluster` says of the workers' tiers, for the benchmarks that measure them."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import httpx

from kvrelay.errors import StartError

TIERS = ("pool", "host", "disk", "peer")
GIB = 1 << 30
_QUIET_S = 0.5
_WRITES_TIMEOUT_S = 120

Worker = Mapping[str, Any]  # an entry of `workers` in `/cluster`


def read_cluster(url: str) -> dict[str, Any]:
    response = httpx.get(f"{url}/cluster", timeout=60, trust_env=False)
    return dict(response.raise_for_status().json())


def by_tier(workers: Iterable[Worker], field: str) -> Counter[str]:
    """Adds up one field of the workers' `tiers`, such as hits."""
    totals: Counter[str] = Counter()
    for worker in workers:
        totals.update({name: tier[field] for name, tier in worker["tiers"].items()})
    return totals


def computed_tokens(workers: Iterable[Worker]) -> int:
    return sum(worker["prompt_tokens_computed"] for worker in workers)


def describe(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {counts[name]:,}" for name in TIERS if counts[name]) or "none"


def wait_for_writes(url: str) -> None:
    """Waits until no tier's written bytes grow. Pages are stored after their request has ended."""
    began_s = time.monotonic()
    earlier = None
    while (written := by_tier(read_cluster(url)["workers"], "bytes_written")) != earlier:
        if time.monotonic() - began_s > _WRITES_TIMEOUT_S:
            raise StartError(f"An idle cluster still stores pages after {_WRITES_TIMEOUT_S} s.")
        earlier = written
        time.sleep(_QUIET_S)
