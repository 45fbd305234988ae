"""Counts the files of every worker and identity in the folder, and evicts the least recently used.

The limit holds without a lock between processes. A writer first creates an empty file whose name
declares its size. It then reads the folder's events and makes room, and only then writes. Of two
writers, the one that created its file later has seen both files, and has made room for both.

In a full folder, a writer takes over the file of the page that it evicts, which costs half as much
as freeing its blocks and allocating others. The file gets its new name before it loses the old
one, so no process ever counts too little.
"""

import contextlib
import errno
import fcntl
import heapq
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path

from kvrelay.tiers.disk.page_file import PAGE_SUFFIX, PART_SUFFIX, declared_bytes, part_name
from kvrelay.tiers.disk.watch import Event, EventsLostError, Watch

MAX_FILES = 1_000_000
MEMORY_BYTES_PER_FILE = 450  # Each process keeps every name in memory.
_SLACK_BYTES = 32 << 10  # The folder's own list of names can grow between two looks at it.
_SMALL_FILE_BLOCKS = 16  # A larger file may need a further block to list its blocks.
_MAX_FREE_BYTES_LEFT = 1 << 30
_FREE_SHARE_LEFT = 0.05
_CLOCK_TOLERANCE_NS = 60 * 10**9
_UNKNOWN_TIME = -1
_FILE_MODE = 0o600
_PRIVATE_FILE = stat.S_IFREG | _FILE_MODE


class Folder:
    """One process's view of the folder. It is not thread-safe, and its methods raise OSError."""

    def __init__(self, path: Path, on_change: Callable[[str, bool], None]) -> None:
        """`on_change` is told of each page that comes (True) or goes (False), at times twice."""
        self.path = str(path)
        self.names: dict[str, int] = {}  # Each has the bytes that its file takes once it is whole.
        self._on_change = on_change
        self._watch: Watch | None = None
        self._inode: tuple[int, int] | None = None  # that of the folder that was listed
        self._block_bytes = 1
        self._file_bytes = 0
        self._part_bytes = 0  # This much of `_file_bytes` may not have been written yet.
        self._own_bytes = 0
        # This is a heap of (time of last use, name). Any process may have used a file since, so a
        # time is only a lower bound, which is checked when its file comes to the top.
        self._by_last_use: list[tuple[int, str]] = []

    @property
    def empty_bytes(self) -> int:
        """The lowest limit under which the folder would fit if it had no files."""
        return self._own_bytes + _SLACK_BYTES

    @property
    def bytes_to_fit(self) -> int:
        """The lowest limit under which nothing need be evicted."""
        return self._file_bytes + self.empty_bytes

    @property
    def is_listed(self) -> bool:
        return self._inode is not None

    @property
    def is_watched(self) -> bool:
        return self._watch is not None

    def path_of(self, name: str) -> str:
        """Returns a string, because making a Path costs as much as the system call on it."""
        return f"{self.path}/{name}"

    def was_replaced(self) -> bool:
        """Says whether the folder that was listed has been deleted, moved or mounted over."""
        if self._inode is None:
            return False
        try:
            status = os.lstat(self.path)
        except OSError:
            return True
        self._own_bytes = status.st_blocks * 512
        return (status.st_dev, status.st_ino) != self._inode

    def refresh(self) -> None:
        """Catches up with all processes. If it cannot watch the folder, it lists it and raises."""
        if self._watch is not None:
            try:
                for event in self._watch.events():
                    self._apply(event)
            except EventsLostError:
                self._stop_watching()
                self._inode = None
            else:
                return
        status = _make_private_folder(Path(self.path))
        try:
            self._watch = Watch(self.path)
        except OSError:
            if not self.is_listed:
                self._list(status)
            raise
        try:
            self._list(status)
        except OSError:
            self.close()
            raise
        self.refresh()

    def close(self) -> None:
        """Forgets the folder, until the next refresh."""
        self._stop_watching()
        self._inode = None
        self._own_bytes = 0
        for name in list(self.names):
            self._forget(name)
        self._by_last_use.clear()

    def claim(self, part: str, limit_bytes: int) -> int | None:
        """Returns the descriptor of a file with this name, or None if another writer has it.

        The file is locked for as long as it is open. Nobody waits for that lock: it only tells a
        living writer's file from a dead one's. Call `shrink_to` before writing to it.
        """
        fd = None if part in self.names else self._evict_for(part, limit_bytes)
        if fd is None:
            fd = self._create(part)
        if fd is not None:
            self._add(part)
        return fd

    def publish(self, part: str, name: str, last_use_ns: int) -> None:
        """Gives a claimed file its page's name."""
        os.rename(self.path_of(part), self.path_of(name))  # noqa: PTH104
        self._add(name, last_use_ns)

    def remove(self, name: str) -> bool:
        """Removes a file, unless a living process is writing it."""
        path = self.path_of(name)
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            if name.endswith(PART_SUFFIX) and stat.S_ISREG(os.lstat(path).st_mode):
                fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                stack.callback(os.close, fd)
                if not _try_lock(fd):
                    return False
            os.unlink(path)  # noqa: PTH108
        self._forget(name)
        return True

    def room_on_device(self) -> int | None:
        """Returns the limit under which the folder can grow without filling its file system."""
        device = os.statvfs(self.path)
        if device.f_blocks == 0:
            return None
        share = int(device.f_blocks * device.f_frsize * _FREE_SHARE_LEFT)
        spare_bytes = device.f_bavail * device.f_frsize - min(share, _MAX_FREE_BYTES_LEFT)
        return self.bytes_to_fit - self._part_bytes + max(0, spare_bytes)

    def charge(self, name: str) -> int:
        """Returns the bytes that a whole file takes on the device, or 0 if it is not ours."""
        blocks = -(-(declared_bytes(name) or 0) // self._block_bytes)
        if blocks > _SMALL_FILE_BLOCKS:
            blocks += 1
        return blocks * self._block_bytes

    def shrink_to(self, limit_bytes: int) -> bool:
        """Evicts files until the folder fits. Returns False if files in writing prevent that."""
        in_writing = []
        try:
            self.refresh()
            while self.bytes_to_fit > limit_bytes or len(self.names) > MAX_FILES:
                name = self._least_recently_used()
                if name is None:
                    return False
                if self.remove(name):
                    self.refresh()  # The file may live on under another name.
                else:
                    in_writing.append(heapq.heappop(self._by_last_use))
            return True
        finally:
            for entry in in_writing:
                heapq.heappush(self._by_last_use, entry)

    def _evict_for(self, part: str, limit_bytes: int) -> int | None:
        """Evicts pages until one more fits, or until one's file can be claimed as the part."""
        most_bytes = limit_bytes - self.charge(part)
        while self.bytes_to_fit > most_bytes or len(self.names) >= MAX_FILES:
            name = self._least_recently_used()
            if name is None or name.endswith(PART_SUFFIX):
                return None
            with contextlib.suppress(OSError):  # Some file systems have no hard links.
                if (fd := self._take_over(name, part)) is not None:
                    return fd
            self.remove(name)
            self.refresh()
        return None

    def _take_over(self, name: str, part: str) -> int | None:
        """Turns a page's file into a part. Unlike a rename, a link never replaces another's."""
        size = declared_bytes(part)
        if declared_bytes(name) != size:
            return None
        path = self.path_of(name)
        fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with contextlib.ExitStack() as unless_claimed:
            unless_claimed.callback(os.close, fd)
            if not _try_lock(fd):
                return None
            os.link(path, self.path_of(part))
            unless_claimed.callback(os.unlink, self.path_of(part))
            status = os.fstat(fd)
            is_private = status.st_uid == os.geteuid() and status.st_mode == _PRIVATE_FILE
            # With one name, another writer has been quicker. With three, a backup shares the file.
            if not (is_private and status.st_size == size and status.st_nlink == 2):
                return None
            os.unlink(path)  # noqa: PTH108
            unless_claimed.pop_all()
        self._forget(name)
        return fd

    def _create(self, part: str) -> int | None:
        path = self.path_of(part)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            fd = os.open(path, flags, _FILE_MODE)
        except FileExistsError:
            if not self.remove(part):
                return None
            try:
                fd = os.open(path, flags, _FILE_MODE)
            except FileExistsError:
                return None
        with contextlib.ExitStack() as unless_claimed:
            unless_claimed.callback(os.close, fd)
            # Until it is locked, another process can take the file for a dead writer's.
            if not _try_lock(fd) or os.fstat(fd).st_nlink == 0:
                return None
            unless_claimed.pop_all()
        return fd

    def _least_recently_used(self) -> str | None:
        """Brings that file to the top of the heap, and returns its name."""
        while self._by_last_use:
            known_time, name = self._by_last_use[0]
            if name not in self.names:
                heapq.heappop(self._by_last_use)
                continue
            try:
                last_use = os.lstat(self.path_of(name)).st_mtime_ns
            except OSError:
                return name
            # After the clock was set back, a file from the future would never be the oldest.
            if last_use <= known_time or last_use > time.time_ns() + _CLOCK_TOLERANCE_NS:
                return name
            heapq.heapreplace(self._by_last_use, (last_use, name))
        return None

    def _list(self, status: os.stat_result) -> None:
        block_bytes = os.statvfs(self.path).f_frsize or 1
        with os.scandir(self.path) as entries:
            found = {entry.name for entry in entries if entry.is_file(follow_symlinks=False)}
        for name in self.names.keys() - found:
            self._forget(name)
        if not self.names:
            self._block_bytes = block_bytes
        for name in found - self.names.keys():
            self._add(name)
        self._inode = (status.st_dev, status.st_ino)
        self._own_bytes = status.st_blocks * 512
        for name in [name for name in self.names if name.endswith(PART_SUFFIX)]:
            with contextlib.suppress(OSError):  # A read-only folder keeps what dead writers left.
                self.remove(name)

    def _apply(self, event: Event) -> None:
        is_part = event.name.endswith(PART_SUFFIX)
        if event.is_present:
            self._add(event.name)
            if event.is_rename and not is_part:
                self._forget(part_name(event.name))
        # A rename is two events. A part stays counted between them.
        elif not (is_part and event.is_rename):
            self._forget(event.name)

    def _add(self, name: str, last_use_ns: int = _UNKNOWN_TIME) -> None:
        if name not in self.names:
            charge = self.charge(name)
            if not charge:
                return
            self.names[name] = charge
            self._file_bytes += charge
            if name.endswith(PART_SUFFIX):
                self._part_bytes += charge
                last_use_ns = time.time_ns()  # Its file may still have an evicted page's time.
            self._push(last_use_ns, name)
        if name.endswith(PAGE_SUFFIX):
            self._on_change(name, True)

    def _forget(self, name: str) -> None:
        charge = self.names.pop(name, 0)
        self._file_bytes -= charge
        if name.endswith(PART_SUFFIX):
            self._part_bytes -= charge
        elif charge:
            self._on_change(name, False)

    def _push(self, last_use_ns: int, name: str) -> None:
        """Adds to the heap, and at times clears it of the names that have gone."""
        if len(self._by_last_use) > 2 * len(self.names) + 1024:
            times = {each: used for used, each in self._by_last_use if each in self.names}
            self._by_last_use = [(used, each) for each, used in times.items()]
            heapq.heapify(self._by_last_use)
        heapq.heappush(self._by_last_use, (last_use_ns, name))

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.close()
            self._watch = None


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _make_private_folder(path: Path) -> os.stat_result:
    """Creates the folder if need be, and makes sure that only this user can enter it."""
    for folder in (*reversed(path.parents), path):
        if not os.path.lexists(folder):
            with contextlib.suppress(FileExistsError):
                folder.mkdir(mode=0o700)
    if path.is_symlink():
        raise OSError(errno.ELOOP, "It is a symbolic link")
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(fd)
        if status.st_uid != os.geteuid():
            raise OSError(errno.EPERM, f"It belongs to another user, with id {status.st_uid}")
        if status.st_mode & 0o077:
            try:
                os.fchmod(fd, status.st_mode & 0o700)
            except OSError as error:
                if error.errno != errno.EROFS:  # Nothing new can be revealed on a read-only mount.
                    raise
        return status
    finally:
        os.close(fd)
