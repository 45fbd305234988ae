"""Watches the tiers and the audits during a run, and says what is wrong with them at its end."""

import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks.chaos.cluster import DISK_LIMIT_BYTES, Cluster

_SOURCES = ("host", "disk", "peer")
_PAUSE_S = 1.0


class TierWatch:
    """Counters end with their processes, so they are read all through the run."""

    def __init__(self, cluster: Cluster, ended: threading.Event) -> None:
        self.cluster = cluster
        self.ended = ended
        self.most_disk_bytes = 0

    def keep_watching(self) -> None:
        while not self.ended.wait(_PAUSE_S):
            for folder in {worker.disk_cache for worker in self.cluster.workers}:
                self.most_disk_bytes = max(self.most_disk_bytes, self._bytes_in(folder))
            for router in self.cluster.routers:
                self.cluster.save_tier_counts(router, timeout_s=_PAUSE_S)

    def _bytes_in(self, folder: Path) -> int:
        """The files are listed before any is measured, so none counts beside its successor."""
        size_bytes = 0
        for path in list(folder.rglob("*")):
            with suppress(FileNotFoundError):
                size_bytes += path.lstat().st_blocks * 512
        return size_bytes

    def find_problems(self, counts: Counter[str]) -> list[str]:
        problems = []
        if counts["audits mismatched"]:
            problems.append("an audit found a mismatch")
        if self.most_disk_bytes > DISK_LIMIT_BYTES:
            problems.append(f"a disk cache grew to {self.most_disk_bytes} bytes, over its limit")
        must_happen = ["audits matched", *(f"{source} hits" for source in _SOURCES)]
        return problems + [f"there were no {name}" for name in must_happen if not counts[name]]
