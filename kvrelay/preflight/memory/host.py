"""The memory that Linux will let this process have, and the times that it killed for lack of it."""

import re
from pathlib import Path
from typing import NamedTuple

GIB = 1 << 30
_ROOT = Path("/")
# A cgroup's limit, its usage, and the part of that which is cache: in version 2, and in version 1.
_FILES = (
    ("memory.max", "memory.current", "{}_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_{}_file"),
)


class HostMemory(NamedTuple):
    usable_bytes: int
    limit_bytes: int | None = None  # a cgroup's, where that is what decides

    def __str__(self) -> str:
        limit = f" under a cgroup limit of {gib(self.limit_bytes)}" if self.limit_bytes else ""
        return f"{gib(self.usable_bytes)} are usable{limit}"


def gib(size_bytes: float) -> str:
    if size_bytes >= GIB / 10:
        return f"{size_bytes / GIB:,.1f} GiB"
    return (
        f"{size_bytes / 2**20:.1f} MiB" if size_bytes >= 2**20 else f"{size_bytes / 1024:.1f} KiB"
    )


def host_memory(root: Path = _ROOT) -> HostMemory:
    least = HostMemory(1024 * (_figure(root / "proc/meminfo", "MemAvailable:") or 0))
    for folder in _cgroups(root):
        for limit_file, usage_file, cache in _FILES:
            if (limit := _figure(folder / limit_file)) is None:
                continue
            kinds = (cache.format(kind) for kind in ("active", "inactive"))
            cached = sum(_figure(folder / "memory.stat", kind) or 0 for kind in kinds)
            room = max(0, limit - max(0, (_figure(folder / usage_file) or 0) - cached))
            if room < least.usable_bytes:
                least = HostMemory(room, limit)
    return least


def oom_kills(root: Path = _ROOT) -> int | None:
    """In this process's cgroup or, failing that, on the whole host. None if nothing counts them."""
    files = [f / name for f in _cgroups(root) for name in ("memory.events", "memory.oom_control")]
    counts = (_figure(path, "oom_kill") for path in [*files, root / "proc/vmstat"])
    return next((count for count in counts if count is not None), None)


def _cgroups(root: Path) -> list[Path]:
    """This process's memory cgroup, then those above it. A container may see only the top one."""
    folders = []
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            top, own = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
            folders += [top / part for part in (own, *own.parents)]
    return folders


def _figure(path: Path, key: str = "") -> int | None:
    found = re.search(rf"^{key}\s*(\d+)\b", _text(path), re.MULTILINE)
    return int(found[1]) if found else None


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
