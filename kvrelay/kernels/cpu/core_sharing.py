"""Lets the workers of one host use each other's cores while those are idle.

Each worker may borrow the cores of the next one, and the last those of the first, so that a core
has only one borrower. In a file that they all map, each worker keeps the time until which it is
busy. The thread pool in csrc/threads.h writes and reads those times.
"""

import ctypes
import json
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

from kvrelay.kernels.cpu.abi import CoreSharing

_VARIABLE = "KVRELAY_CORE_SHARING"
_SLOT_BYTES = 64  # Each worker's time has a cache line of its own.


def core_sharing_environments(
    path: Path, cpus_by_worker: Sequence[Sequence[int]]
) -> list[dict[str, str]]:
    """Creates the shared file, and returns the environment variables to give each worker.

    Workers reach the file through this process, which keeps it open, so `path` may be removed.
    """
    num_workers = len(cpus_by_worker)
    path.write_bytes(bytes(_SLOT_BYTES * num_workers))
    fd = os.open(path, os.O_RDONLY)
    lasting_path = Path("/proc/self").resolve() / "fd" / str(fd)
    environments = []
    for worker in range(num_workers):
        neighbour = (worker + 1) % num_workers
        settings = {
            "path": str(lasting_path),
            "own_slot": worker,
            "neighbour_slot": neighbour,
            "neighbour_cpus": list(cpus_by_worker[neighbour]),
        }
        environments.append({_VARIABLE: json.dumps(settings)})
    return environments


def read_core_sharing() -> CoreSharing | None:
    """Returns what this process's environment arranges, or None if it shares no cores."""
    if _VARIABLE not in os.environ:
        return None
    settings = json.loads(os.environ[_VARIABLE])
    with Path(settings["path"]).open("r+b") as file:
        slots = mmap.mmap(file.fileno(), 0)
    own_time = ctypes.c_int64.from_buffer(slots, settings["own_slot"] * _SLOT_BYTES)
    neighbour_time = ctypes.c_int64.from_buffer(slots, settings["neighbour_slot"] * _SLOT_BYTES)
    cpus = settings["neighbour_cpus"]
    return CoreSharing(
        own_busy_until_ns=ctypes.pointer(own_time),
        neighbour_busy_until_ns=ctypes.pointer(neighbour_time),
        neighbour_cpus=(ctypes.c_int32 * len(cpus))(*cpus),
        num_neighbour_cpus=len(cpus),
    )
