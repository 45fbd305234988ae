"""How much room the disk tier's folder has. Nothing here creates or changes a file."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from kvrelay.preflight.memory.host import DiskRoom
from kvrelay.tiers.disk.page_file import declared_bytes
from kvrelay.tiers.disk.store import SUBFOLDER


def disk_room(folder: str) -> DiskRoom:
    """Looks at the folder or, if that does not exist yet, at the nearest one above it."""
    pages = Path(folder) / SUBFOLDER
    # Path.exists would raise below a folder that this user may not enter.
    nearest = next(path for path in (pages, *pages.parents) if os.path.exists(path))  # noqa: PTH110
    if not nearest.is_dir():
        return DiskRoom(is_writable=False, file_in_the_way=str(nearest))
    try:
        return DiskRoom(
            free_bytes=shutil.disk_usage(nearest).free,
            held_bytes=_held_bytes(pages),
            in_memory=_file_system_type(nearest) == "tmpfs",
            is_writable=os.access(nearest, os.W_OK | os.X_OK),
        )
    except OSError:
        return DiskRoom(is_writable=False)


def _held_bytes(pages: Path) -> int:
    with suppress(OSError), os.scandir(pages) as entries:
        return sum(declared_bytes(entry.name) or 0 for entry in entries)
    return 0


def _file_system_type(path: Path) -> str:
    real_path = path.resolve()
    # Of several mounts on one point, the last hides the others.
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((types[each] for each in (real_path, *real_path.parents) if each in types), "")
