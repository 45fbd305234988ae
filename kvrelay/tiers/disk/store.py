"""The disk store of one rank. No fault of the disk leaves it as an exception or a wrong page."""

import contextlib
import errno
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kvrelay.engine.cache.pages import PageKey
from kvrelay.tiers.disk.faults import Fault, FaultLog, cause_of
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

SUBFOLDER = "kvrelay-pages"  # Nothing else in the user's folder is read, changed or counted.
RETRY_S = 1.0  # What has failed is left alone for this long.
_BATCH_FILES = 16  # A writer claims this many files at once, and makes room for them together.
_BATCH_SHARE = 1 / 16  # It stops early at this share of the limit, to leave other writers room.
_MAX_EARLY_TOUCHES = 65_536
_EARLY_TOUCH_NS = 60 * 10**9  # A write that comes later than this belongs to another use.
_RANK_STEP_NS = 1000  # The times of pages that are touched together lie this far apart.
_NOT_THE_FILES_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Changes(NamedTuple):
    """No key is in both lists. Either list may repeat what the caller already knows."""

    added: list[PageKey]
    removed: list[PageKey]


@dataclass
class _Write:
    """The progress of one call of `DiskStore.write`."""

    pages: Mapping[PageKey, memoryview]
    waiting: deque[PageKey]
    drops_before: int
    stored: set[PageKey] = field(default_factory=set)


class _Claim(NamedTuple):
    """An open file that is to become a page's."""

    key: PageKey
    name: str
    part: str  # its name until then
    fd: int


class _NoRoomError(Exception):
    """Nothing can be written now, for a cause that has been logged or needs no line."""


class DiskStore:
    """Keeps one identity's pages in a folder that other stores may share.

    It is thread-safe. Every method may block on the disk, though never on another process.
    `identity` names all that shapes a page's bytes and is not in its block hash.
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
        self._faults = FaultLog(self._folder.path)

        # This guards the folder and what follows. It is not held while a page is read or written.
        self._lock = threading.Lock()
        self._is_closed = False
        self._changes: dict[PageKey, bool] = {}
        self._needs_trim = True
        self._open_after = 0.0
        self._write_after = 0.0
        self._remove_after = 0.0
        self._drops = 0
        self._is_drop_pending = False  # `drop_all` could not list the folder.
        self._condemned: set[str] = set()  # These files are wrong, and could not be removed yet.

        self._touches_lock = threading.Lock()
        self._early_touches: OrderedDict[PageKey, int] = OrderedDict()

    @property
    def failures(self) -> int:
        """Counts the pages that could not be read or written, and each loss of the folder."""
        return self._faults.failures

    @property
    def is_writable(self) -> bool:
        """This is False for a moment after a failure, while a write is not worth preparing."""
        return time.monotonic() >= max(self._write_after, self._open_after)

    def write(self, buffers: Mapping[PageKey, "ReadableBuffer"]) -> set[PageKey]:
        """Returns the pages that are on disk now. One that another store is writing is not yet."""
        pages = {key: self._as_page(key, buffer) for key, buffer in buffers.items()}
        write = _Write(pages, waiting=deque(pages), drops_before=self._drops)
        try:
            while write.waiting:
                self._write_batch(write)
        except (_NoRoomError, FileNotFoundError):
            pass  # A folder that is being deleted is reported by the next refresh.
        except OSError as error:
            self._write_after = time.monotonic() + RETRY_S
            self._faults.report(Fault.WRITE, cause_of(error))
        else:
            return write.stored
        self._faults.count(len(pages) - len(write.stored))
        return write.stored

    def read_into(self, key: PageKey, buffer: "WriteableBuffer") -> bool:
        """Returns whether the buffer now holds the page. If not, it may hold anything."""
        page = self._as_page(key, buffer)
        drops = self._drops
        name = self._files.name(key)
        if self._is_barred(name):
            return False
        try:
            self._files.read(self._folder.path_of(name), key, page)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except (OSError, DamagedPageError) as error:
            self._faults.report(Fault.READ, f"{cause_of(error)} ({name})")
            self._faults.count()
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
                with self._touches_lock:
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
                self._faults.report(Fault.DROP, "they cannot be removed")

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
        if self._is_barred(name) or self._faults.is_recent(Fault.READ):
            return False
        try:
            return os.lstat(self._folder.path_of(name)).st_size == self._files.file_bytes(key.group)
        except OSError:
            return False

    def _write_batch(self, write: _Write) -> None:
        """Writes the next few waiting pages.

        Each step is taken for all of them in turn, because a wait for the device leaves the
        processor's caches cold.
        """
        claims: list[_Claim] = []
        try:
            self._claim_batch(write, claims)
            for claim in claims:
                self._files.write(claim.fd, claim.key, write.pages[claim.key])
            for claim in claims:
                if self._publish(claim, write.drops_before):
                    write.stored.add(claim.key)
        finally:
            for claim in claims:
                if claim.key not in write.stored:
                    with contextlib.suppress(OSError):
                        os.unlink(self._folder.path_of(claim.part))  # noqa: PTH108
                with contextlib.suppress(OSError):
                    os.close(claim.fd)

    def _claim_batch(self, write: _Write, claims: list[_Claim]) -> None:
        """Adds to `claims`, which the caller must close even if this raises, and makes room."""
        with self._lock:
            if not self.is_writable or not self._refresh():
                raise _NoRoomError
            room = self._folder.room_on_device()
        limit_bytes = self._limit_bytes if room is None else min(room, self._limit_bytes)
        spare_bytes = limit_bytes * _BATCH_SHARE
        while write.waiting and spare_bytes > 0 and len(claims) < _BATCH_FILES:
            key = write.waiting.popleft()
            name = self._files.name(key)
            if self._has_sound_file(key, name):
                write.stored.add(key)
                continue
            part = part_name(name)
            with self._lock:
                self._check_room(part, limit_bytes)
                fd = self._folder.claim(part, limit_bytes)
            if fd is not None:
                claims.append(_Claim(key, name, part, fd))
                spare_bytes -= self._files.file_bytes(key.group)
        if not claims:
            return
        with self._lock:
            if not (self._refresh() and self._folder.shrink_to(limit_bytes)):
                raise _NoRoomError
            bytes_with_one_more = self._folder.bytes_to_fit + self._folder.charge(claims[-1].part)
        if limit_bytes < min(self._limit_bytes, bytes_with_one_more):
            self._faults.report(Fault.WRITE, "its file system is nearly full")

    def _check_room(self, part: str, limit_bytes: int) -> None:
        """`limit_bytes` is below the store's own limit if the file system has less room."""
        if self._is_closed:
            raise _NoRoomError
        charge = self._folder.charge(part)
        if self._folder.empty_bytes + charge > self._limit_bytes:
            raise OSError(errno.EFBIG, "--kv-disk-cache-size is too small for one page")
        if self._folder.empty_bytes + charge > limit_bytes:
            raise OSError(errno.ENOSPC, "its file system is full")

    def _publish(self, claim: _Claim, drops_before: int) -> bool:
        """Returns False if the store's pages have been dropped since the write began."""
        used = self._time_of_use(claim.key)
        os.utime(claim.fd, ns=(used, used))
        with self._lock:
            if drops_before != self._drops:
                return False
            self._folder.publish(claim.part, claim.name, used)
            self._condemned.discard(claim.name)
        return True

    def _time_of_use(self, key: PageKey) -> int:
        now = time.time_ns()
        with self._touches_lock:
            touched = self._early_touches.pop(key, 0)
        return touched if now - touched < _EARLY_TOUCH_NS else now

    def _refresh(self) -> bool:
        """Catches up with the folder, and returns whether it is fit for writing."""
        if self._is_closed or time.monotonic() < self._open_after:
            return False
        if self._folder.was_replaced():
            self._faults.report(Fault.REPLACED, "its folder was deleted or replaced")
            self._faults.count()
            self._folder.close()
            self._needs_trim = True
        is_fit = True
        try:
            self._folder.refresh()
        except OSError as error:
            is_fit = False
            self._open_after = time.monotonic() + RETRY_S
            self._faults.report(Fault.FOLDER, cause_of(error))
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
                self._faults.report(Fault.WRITE, cause_of(error))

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
            self._changes[key] = is_present and name not in self._condemned
        elif is_present and (version := version_of(name)) > FORMAT_VERSION:
            self._faults.report(
                Fault.VERSION, f"their format is {version}, and it reads {FORMAT_VERSION}"
            )
