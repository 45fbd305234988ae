"""What this host has to offer a cluster: cores and a Redis server."""

import os
import shutil
import sys
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path


def physical_cores() -> list[list[int]]:
    """Returns the logical CPUs that this process may use, grouped by physical core."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        core_id = siblings.read_text() if siblings.exists() else str(cpu)
        cores.setdefault(core_id, []).append(cpu)
    return list(cores.values())


def share_cores(cores: Sequence[Sequence[int]], workers: int) -> list[list[int]]:
    """Returns each worker's logical CPUs, given those of each physical core.

    A physical core is split only if there are fewer cores than workers, and a logical CPU is shared
    only if there are still too few.
    """
    if len(cores) < workers:
        cores = [[cpu] for core in cores for cpu in core]
    if len(cores) < workers:
        return [list(cores[worker % len(cores)]) for worker in range(workers)]
    bounds = [len(cores) * worker // workers for worker in range(workers + 1)]
    return [list(chain(*cores[start:end])) for start, end in pairwise(bounds)]


def find_redis_server() -> str | None:
    """Returns the path of a server on PATH, or of one that `make` put in a virtual environment."""
    folders = os.get_exec_path()
    for environment in (Path(sys.prefix), Path(".venv").absolute()):
        folders += [str(environment / "bin"), str(environment / "redis/bin")]
    path = os.pathsep.join(folders)
    return shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)
