"""How much memory Linux will let this process have, and how often it killed for lack of memory."""

import re
from pathlib import Path
from typing import NamedTuple

_KIB = 1 << 10
_MIB = 1 << 20
GIB = 1 << 30
_ROOT = Path("/")


class HostMemory(NamedTuple):
    usable_bytes: int
    limit_bytes: int | None = None  # a cgroup's limit, if that is what bounds the usable bytes

    def __str__(self) -> str:
        limit = f" under a cgroup limit of {gib(self.limit_bytes)}" if self.limit_bytes else ""
        return f"{gib(self.usable_bytes)} are usable{limit}"


class DiskRoom(NamedTuple):
    """What a machine offers under --kv-disk-cache, which may be more of its memory."""

    free_bytes: int = 0
    held_bytes: int = 0  # by the pages that are there already
    in_memory: bool = False  # The folder is on a tmpfs.
    is_writable: bool = True
    file_in_the_way: str = ""  # the folder's own path, or one above it, if that is not a folder

    @property
    def room_bytes(self) -> int:
        return self.free_bytes + self.held_bytes

    def memory_to_fill(self, limit_bytes: int) -> int:
        """Returns how much more memory the folder takes once it is full."""
        if not (self.in_memory and self.is_writable):
            return 0
        return max(0, min(limit_bytes, self.room_bytes) - self.held_bytes)


class _CgroupVersion(NamedTuple):
    """The names under which one version of cgroups reports memory."""

    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, ...]  # in memory.stat


_CGROUP_VERSIONS = (
    _CgroupVersion("memory.max", "memory.current", ("active_file", "inactive_file")),
    _CgroupVersion(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def gib(size_bytes: float) -> str:
    """Formats a size in GiB, or in a smaller unit if it is under 0.1 GiB."""
    if size_bytes >= GIB / 10:
        return f"{size_bytes / GIB:,.1f} GiB"
    if size_bytes >= _MIB:
        return f"{size_bytes / _MIB:.1f} MiB"
    return f"{size_bytes / _KIB:.1f} KiB"


def host_memory(root: Path = _ROOT) -> HostMemory:
    """Returns the least of what the kernel calls available and what each cgroup has left."""
    available_kib = _read_number(root / "proc/meminfo", "MemAvailable:") or 0
    bounds = [HostMemory(available_kib * _KIB)]
    for cgroup in _cgroup_folders(root):
        for version in _CGROUP_VERSIONS:
            if bound := _cgroup_memory(cgroup, version):
                bounds.append(bound)
    return min(bounds, key=lambda bound: bound.usable_bytes)


def oom_kills(root: Path = _ROOT) -> int | None:
    """Counts OOM kills in this process's cgroup, or else on the host. None if nothing does."""
    counters = []
    for cgroup in _cgroup_folders(root):
        counters += [cgroup / "memory.events", cgroup / "memory.oom_control"]
    counters.append(root / "proc/vmstat")
    counts = (_read_number(path, "oom_kill") for path in counters)
    return next((count for count in counts if count is not None), None)


def _cgroup_memory(cgroup: Path, version: _CgroupVersion) -> HostMemory | None:
    """Returns what is left under a cgroup's limit, or None if it has no limit."""
    limit_bytes = _read_number(cgroup / version.limit_file)
    if limit_bytes is None:
        return None
    usage_bytes = _read_number(cgroup / version.usage_file) or 0
    # The page cache counts as usage, but the kernel gives it up before it kills anything.
    stat = cgroup / "memory.stat"
    cache_bytes = sum(_read_number(stat, key) or 0 for key in version.page_cache_keys)
    held_bytes = max(0, usage_bytes - cache_bytes)
    return HostMemory(max(0, limit_bytes - held_bytes), limit_bytes)


def _cgroup_folders(root: Path) -> list[Path]:
    """Returns this process's memory cgroup and those above it. A container may see only the top."""
    folders = []
    for line in _read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        is_version_2 = not controllers
        if is_version_2 or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            cgroup = Path(name.lstrip("/"))
            folders += [mount / path for path in (cgroup, *cgroup.parents)]
    return folders


def _read_number(path: Path, key: str = "") -> int | None:
    """Returns the number that follows `key` at the start of a line, if there is one."""
    match = re.search(rf"^{key}\s*(\d+)\b", _read_or_empty(path), re.MULTILINE)
    return int(match[1]) if match else None


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
