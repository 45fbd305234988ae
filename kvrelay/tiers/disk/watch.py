"""Follows the names that enter and leave a folder, through Linux's inotify.

The size limit relies on the kernel's order: an event is queued before the call that caused it
returns. Libraries that deliver events from a thread of their own would lose that order.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

_MOVED_FROM = 0x40
_MOVED_TO = 0x80
_CREATED = 0x100
_DELETED = 0x200
_UNMOUNTED = 0x2000
_OVERFLOWED = 0x4000
_WATCH_ENDED = 0x8000
_IS_FOLDER = 0x4000_0000

_EVENT_HEADER = struct.Struct("iIII")  # the watch, the mask, a cookie and the name's length
_READ_BYTES = 64 << 10
_LIMIT_NAMES = {
    errno.EMFILE: "fs.inotify.max_user_instances or the limit on open files",
    errno.ENOSPC: "fs.inotify.max_user_watches",
}


class EventsLostError(Exception):
    """The folder must be listed again."""


class Event(NamedTuple):
    name: str
    is_present: bool
    is_rename: bool


class Watch:
    def __init__(self, path: str) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self._fd: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise _last_error()
        mask = _MOVED_FROM | _MOVED_TO | _CREATED | _DELETED
        if libc.inotify_add_watch(self._fd, os.fsencode(path), mask) < 0:
            error = _last_error()
            self.close()
            raise error

    def events(self) -> Iterator[Event]:
        """Yields what has happened to files since the last call. It never waits."""
        while True:
            try:
                data = os.read(self._fd, _READ_BYTES)
            except BlockingIOError:
                return
            offset = 0
            while offset < len(data):
                _, mask, _, name_bytes = _EVENT_HEADER.unpack_from(data, offset)
                name_start = offset + _EVENT_HEADER.size
                offset = name_start + name_bytes
                if mask & (_OVERFLOWED | _UNMOUNTED | _WATCH_ENDED):
                    raise EventsLostError
                if not mask & _IS_FOLDER:
                    yield Event(
                        name=os.fsdecode(data[name_start:offset].rstrip(b"\0")),
                        is_present=bool(mask & (_CREATED | _MOVED_TO)),
                        is_rename=bool(mask & (_MOVED_FROM | _MOVED_TO)),
                    )

    def close(self) -> None:
        os.close(self._fd)


def _last_error() -> OSError:
    code = ctypes.get_errno()
    if code in _LIMIT_NAMES:
        return OSError(code, f"It cannot be watched until {_LIMIT_NAMES[code]} is raised")
    return OSError(code, os.strerror(code))
