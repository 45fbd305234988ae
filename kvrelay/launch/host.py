"""What this host has to offer a cluster: cores and a Redis server."""

import os
import shutil
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path


def share_cores(cores: Sequence[Sequence[int]], workers: int) -> list[list[int]]:
    """Each worker's logical CPUs. `cores` lists them by physical core, which is kept whole."""
    if len(cores) < workers:
        cores = [[cpu] for core in cores for cpu in core]
    if len(cores) < workers:
        return [list(cores[worker % len(cores)]) for worker in range(workers)]
    cuts = [len(cores) * worker // workers for worker in range(workers + 1)]
    return [[cpu for core in cores[a:b] for cpu in core] for a, b in pairwise(cuts)]


def physical_cores() -> list[list[int]]:
    """The logical CPUs that this process may use, by physical core."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return list(cores.values())


def find_redis_server() -> str | None:
    environments = [Path(sys.prefix), Path(".venv").absolute()]
    folders = [str(root / part) for root in environments for part in ("bin", "redis/bin")]
    path = os.pathsep.join([*os.get_exec_path(), *folders])
    return shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)
