"""The disk store of one rank. No fault of the disk leaves it as an exception or a wrong page."""

import contextlib
import errno
import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kvrelay.engine.cache.pages import PageKey
from kvrelay.tiers.disk.folder import Folder
from kvrelay.tiers.disk.page_file import (
    FORMAT_VERSION,
    DamagedPageError,
    PageFiles,
    part_name,
    version_of,
)

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

logger = logging.getLogger(__name__)

SUBFOLDER = "kvrelay-pages"  # Nothing else in the user's folder is read, changed or counted.
RETRY_S = 1.0  # What has failed is left alone for this long.
_QUIET_S = 600.0  # A fault that has not been seen for this long is logged again.
_MAX_EARLY_TOUCHES = 65_536
_EARLY_TOUCH_NS = 60 * 10**9  # A write that comes later than this belongs to another use.
_RANK_STEP_NS = 1000  # The times of pages that are touched together lie this far apart.
_NOT_THE_FILES_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Changes(NamedTuple):
    """No key is in both lists. Either list may repeat what the caller already knows."""

    added: list[PageKey]
    removed: list[PageKey]


class Usage(NamedTuple):
    pages: int  # those of this identity
    page_bytes: int  # the content of those pages
    folder_bytes: int  # what the files of all identities take on the device
    limit_bytes: int
    failed_reads: int
    failed_writes: int


class _Fault(Enum):
    """Each value is a line of the log, which is completed by the folder and the cause."""

    FOLDER = "The disk cache %s takes no new pages until its folder can be used: %s."
    REPLACED = "The disk cache %s has lost its pages, which will be computed again: %s."
    WRITE = "The disk cache %s cannot keep all new pages, and serves those that it has: %s."
    READ = "The disk cache %s has pages that cannot be read, which will be computed again: %s."
    DROP = "The disk cache %s has wrong pages, so delete it before a worker starts on it: %s."
    VERSION = "The disk cache %s has pages that this release can only evict: %s."


class DiskStore:
    """Keeps one identity's pages in a folder that other stores may share.

    It is thread-safe. Every method but `usage` may block on the disk, though never on another
    process. `identity` names all that shapes a page's bytes and is not in its block hash.
    """

    def __init__(
        self,
        folder: str | Path,
        limit_bytes: int,
        *,
        identity: Mapping[str, str],
        page_bytes: Sequence[int],
    ) -> None:
        self._limit_bytes = limit_bytes
        self._files = PageFiles(identity, page_bytes)
        path = Path(folder).expanduser().absolute() / SUBFOLDER
        self._folder = Folder(path, self._note_change)

        # This guards the folder and what follows. It is not held while a page is read or written.
        self._lock = threading.Lock()
        self._is_closed = False
        self._pages = [0] * len(page_bytes)
        self._changes: dict[PageKey, bool] = {}
        self._needs_trim = True
        self._open_after = 0.0
        self._write_after = 0.0
        self._remove_after = 0.0
        self._drops = 0
        self._is_drop_pending = False  # `drop_all` could not list the folder.
        self._condemned: set[str] = set()  # These files are wrong, and could not be removed yet.

        # This guards what follows. It is never held during I/O, so that a read never waits.
        self._notes_lock = threading.Lock()
        self._early_touches: OrderedDict[PageKey, int] = OrderedDict()
        self._fault_times: dict[_Fault, float] = {}
        self._failed_reads = 0
        self._failed_writes = 0

    @property
    def is_writable(self) -> bool:
        """This is False for a moment after a failure, while a write is not worth preparing."""
        return time.monotonic() >= max(self._write_after, self._open_after)

    def write(self, key: PageKey, buffer: "ReadableBuffer") -> bool:
        """Returns whether the page is on disk now. It is not yet if another store is writing it."""
        page = self._as_page(key, buffer)
        drops = self._drops
        name = self._files.name(key)
        if self._has_sound_file(key, name):
            return True
        try:
            with self._lock:
                if not self.is_writable or not self._refresh():
                    return self._count_failed_write()
                fd = self._folder.claim(part_name(name))
            return fd is not None and self._fill(fd, key, page, drops)
        except FileNotFoundError:
            # The folder is being deleted, which the next refresh reports.
            return self._count_failed_write()
        except OSError as error:
            self._write_after = time.monotonic() + RETRY_S
            self._report(_Fault.WRITE, _cause(error))
            return self._count_failed_write()

    def read_into(self, key: PageKey, buffer: "WriteableBuffer") -> bool:
        """Returns whether the buffer now holds the page. If not, it may hold anything."""
        page = self._as_page(key, buffer)
        drops = self._drops
        name = self._files.name(key)
        if self._is_barred(name):
            return False
        try:
            fd = os.open(self._folder.path_of(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                self._files.read(fd, key, page)
            finally:
                os.close(fd)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except (OSError, DamagedPageError) as error:
            self._report(_Fault.READ, f"{_cause(error)} ({name})")
            with self._notes_lock:
                self._failed_reads += 1
            if getattr(error, "errno", None) not in _NOT_THE_FILES_FAULT:
                with self._lock:
                    self._condemn(name)
            return False
        return drops == self._drops

    def touch(self, keys: Iterable[PageKey]) -> None:
        """Marks pages as just used. Earlier keys outlast later ones, so a prefix should come first.

        A page that is written soon after this takes the place that it was given here.
        """
        now = time.time_ns()
        for rank, key in enumerate(keys):
            used = now - rank * _RANK_STEP_NS
            path = self._folder.path_of(self._files.name(key))
            try:
                os.utime(path, ns=(used, used), follow_symlinks=False)
            except FileNotFoundError:
                with self._notes_lock:
                    self._early_touches[key] = used
                    if len(self._early_touches) > _MAX_EARLY_TOUCHES:
                        self._early_touches.popitem(last=False)
            except OSError:
                return  # A folder that cannot be changed evicts nothing either.

    def changes(self) -> Changes:
        """Returns what any process has done to this identity's pages since the last call.

        The first call lists the folder, and trims it to the limit.
        """
        with self._lock:
            if self._refresh():
                self._tidy()
            changes = self._changes
            self._changes = {}
        return Changes(
            added=[key for key, is_present in changes.items() if is_present],
            removed=[key for key, is_present in changes.items() if not is_present],
        )

    def drop_all(self) -> None:
        """Removes this identity's pages, and voids this store's reads and writes in progress."""
        with self._lock:
            self._is_drop_pending = True
            self._drops += 1
            self._open_after = 0.0
            if not self._folder.is_watched:
                self._folder.close()  # Its list of names may be out of date.
            self._refresh()
            if self._condemned:
                self._report(_Fault.DROP, "they cannot be removed")

    def usage(self) -> Usage:
        sizes = zip(self._pages, self._files.page_bytes, strict=True)
        return Usage(
            pages=sum(self._pages),
            page_bytes=sum(pages * size for pages, size in sizes),
            folder_bytes=self._folder.used_bytes,
            limit_bytes=self._limit_bytes,
            failed_reads=self._failed_reads,
            failed_writes=self._failed_writes,
        )

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._folder.close()

    def _as_page(self, key: PageKey, buffer: "ReadableBuffer") -> memoryview:
        page = memoryview(buffer).cast("B")
        expected = self._files.page_bytes[key.group]
        if len(page) != expected:
            raise ValueError(f"A page of group {key.group} has {expected} bytes, not {len(page)}.")
        return page

    def _is_barred(self, name: str) -> bool:
        return self._is_drop_pending or name in self._condemned

    def _has_sound_file(self, key: PageKey, name: str) -> bool:
        # Damage seldom comes alone, so for a while after it every page is written anew.
        if self._is_barred(name) or self._is_recent(_Fault.READ):
            return False
        try:
            return os.lstat(self._folder.path_of(name)).st_size == self._files.file_bytes(key.group)
        except OSError:
            return False

    def _fill(self, fd: int, key: PageKey, page: memoryview, drops: int) -> bool:
        """Makes room for a claimed file, writes it and gives it its page's name."""
        name = self._files.name(key)
        part_path = self._folder.path_of(part_name(name))
        is_stored = False
        try:
            with self._lock:
                if not self._refresh() or not self._make_room(name):
                    return self._count_failed_write()
            self._files.write(fd, key, page)
            used = self._time_of_use(key)
            os.utime(fd, ns=(used, used))
            with self._lock:
                if drops == self._drops:
                    os.rename(part_path, self._folder.path_of(name))  # noqa: PTH104
                    self._condemned.discard(name)
                    is_stored = True
            return is_stored
        finally:
            if not is_stored:
                with contextlib.suppress(OSError):
                    os.unlink(part_path)  # noqa: PTH108
            os.close(fd)

    def _make_room(self, name: str) -> bool:
        limit_bytes = self._limit_bytes
        if not self._folder.could_hold(name, limit_bytes):
            raise OSError(errno.EFBIG, "--kv-disk-cache-size is too small for one page")
        room = self._folder.room_on_device()
        if room is not None and room < min(limit_bytes, self._folder.bytes_to_fit):
            if not self._folder.could_hold(name, room):
                raise OSError(errno.ENOSPC, "its file system is full")
            self._report(_Fault.WRITE, "its file system is nearly full")
            limit_bytes = room
        return self._folder.shrink_to(limit_bytes)

    def _time_of_use(self, key: PageKey) -> int:
        now = time.time_ns()
        with self._notes_lock:
            touched = self._early_touches.pop(key, 0)
        return touched if now - touched < _EARLY_TOUCH_NS else now

    def _refresh(self) -> bool:
        """Catches up with the folder, and returns whether it is fit for writing."""
        if self._is_closed or time.monotonic() < self._open_after:
            return False
        if self._folder.was_replaced():
            self._report(_Fault.REPLACED, "its folder was deleted or replaced")
            self._folder.close()
            self._needs_trim = True
        is_fit = True
        try:
            self._folder.refresh()
        except OSError as error:
            is_fit = False
            self._open_after = time.monotonic() + RETRY_S
            self._report(_Fault.FOLDER, _cause(error))
        if self._is_drop_pending and self._folder.is_listed:
            for name in [name for name in self._folder.names if self._files.key(name)]:
                self._condemn(name)
            self._is_drop_pending = False
        return is_fit

    def _tidy(self) -> None:
        """Removes the files that are over the limit or wrong, as far as the folder allows."""
        if time.monotonic() < self._remove_after:
            return
        try:
            if self._needs_trim:
                self._folder.shrink_to(self._limit_bytes)
                self._needs_trim = False
            for name in list(self._condemned):
                self._folder.remove(name)
                self._condemned.discard(name)
        except OSError as error:
            self._remove_after = time.monotonic() + RETRY_S
            if self._needs_trim:
                self._report(_Fault.WRITE, _cause(error))

    def _condemn(self, name: str) -> None:
        """Makes sure that this store never serves a file again, even if it cannot be removed."""
        try:
            self._folder.remove(name)
        except OSError:
            self._condemned.add(name)
        if key := self._files.key(name):
            self._changes[key] = False

    def _note_change(self, name: str, is_present: bool) -> None:
        if key := self._files.key(name):
            self._pages[key.group] += 1 if is_present else -1
            self._changes[key] = is_present and name not in self._condemned
        elif is_present and (version := version_of(name)) > FORMAT_VERSION:
            self._report(
                _Fault.VERSION, f"their format is {version}, and it reads {FORMAT_VERSION}"
            )

    def _count_failed_write(self) -> bool:
        with self._notes_lock:
            self._failed_writes += 1
        return False

    def _is_recent(self, fault: _Fault) -> bool:
        last_time = self._fault_times.get(fault)
        return last_time is not None and time.monotonic() - last_time < _QUIET_S

    def _report(self, fault: _Fault, cause: str) -> None:
        """Logs a fault once, however many pages it strikes."""
        with self._notes_lock:
            is_known = self._is_recent(fault)
            self._fault_times[fault] = time.monotonic()
        if not is_known:
            logger.warning(fault.value, self._folder.path, cause)


def _cause(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error)
    return text[:1].lower() + text[1:]
