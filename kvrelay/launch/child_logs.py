"""The logs of `serve`'s children. If the folder is full or gone, only log lines are lost."""

import ctypes
import fcntl
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from kvrelay.errors import StartError
from kvrelay.preflight.environment.temp_folder import (
    TEMP_FOLDER_ADVICE,
    temp_folder,
    why_unwritable,
)

_CHUNK_BYTES = 1 << 20
_TAIL_BYTES = 1 << 16
_PUNCH_HOLE_AND_KEEP_SIZE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

_libc = ctypes.CDLL(None)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]

logger = logging.getLogger(__name__)


class LogFolder:
    """A folder that only this user can enter. It is made again if it is removed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Files are opened through the descriptor, in case something else takes the folder's name.
        self._fd = _open_folder(path)
        self._has_warned = False

    @classmethod
    def make(cls) -> "LogFolder":
        parent = temp_folder()
        tmpdir = os.environ.get("TMPDIR")
        if tmpdir and (problem := why_unwritable(tmpdir)):
            logger.warning("TMPDIR (%s) %s, so logs go to %s.", tmpdir, problem, parent)
        try:
            return cls(Path(tempfile.mkdtemp(prefix="kvrelay-", dir=parent)))
        except OSError as error:
            raise StartError(
                f"No folder for logs can be made in {parent} ({error.strerror}). "
                f"{TEMP_FOLDER_ADVICE}"
            ) from None

    def append(self, name: str, data: bytes) -> None:
        try:
            if not self._is_in_place():
                self._make_again()
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            with os.fdopen(os.open(name, flags, 0o600, dir_fd=self._fd), "ab") as file:
                file.write(data)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "Logs are lost while %s cannot be written to (%s). Serving goes on.",
                    self.path,
                    error.strerror,
                )

    def remove(self) -> None:
        if self._is_in_place():
            shutil.rmtree(self.path, ignore_errors=True)

    def _is_in_place(self) -> bool:
        """Returns whether the path still leads to the folder that was opened."""
        with suppress(OSError):
            return os.path.samestat(self.path.lstat(), os.fstat(self._fd))
        return False

    def _make_again(self) -> None:
        try:
            self.path.mkdir(mode=0o700)
        except (FileExistsError, FileNotFoundError):
            # Something else has taken the name, or the temporary folder itself is gone.
            parent = self.path.parent if self.path.parent.is_dir() else Path("/tmp")
            self.path = Path(tempfile.mkdtemp(prefix="kvrelay-", dir=parent))
            logger.warning("The folder of the logs was removed. They now go to %s.", self.path)
        fd = _open_folder(self.path)
        os.close(self._fd)
        self._fd = fd


class ChildLog:
    """One child's output, on its way to a file in the log folder.

    The child writes to `fd`, which is a file in memory. Unlike a pipe, that never blocks the child,
    even while the supervisor is suspended.
    """

    def __init__(self, folder: LogFolder, name: str) -> None:
        self.fd = os.memfd_create(name)
        fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_APPEND)
        self._folder = folder
        self._name = name
        self._saved_bytes = 0
        self._tail = b""

    @property
    def path(self) -> Path:
        return self._folder.path / self._name

    def save(self) -> None:
        """Moves what the child has written into the folder, and frees the memory that held it."""
        written_bytes = os.fstat(self.fd).st_size
        while self._saved_bytes < written_bytes:
            data = os.pread(self.fd, _CHUNK_BYTES, self._saved_bytes)
            if not data:  # The child has truncated its output.
                break
            self._folder.append(self._name, data)
            self._saved_bytes += len(data)
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            _libc.fallocate(self.fd, _PUNCH_HOLE_AND_KEEP_SIZE, 0, self._saved_bytes)

    def take_tail(self) -> str:
        """Returns the end of what the child has written since the last call."""
        self.save()
        tail = self._tail.decode(errors="replace")
        self._tail = b""
        return tail


def _open_folder(path: Path) -> int:
    return os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
