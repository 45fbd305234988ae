"""What `serve` shares with its children, held so that no cleaner of temporary files can take it.

A name in a temporary folder may be removed, and another user may then take that name. So children
get a path under /proc to a descriptor of `serve`'s, which only the same user can follow.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvrelay.errors import StartError

TEMP_FOLDER_ADVICE = "Make room there, or set TMPDIR to a folder that this user can write to."


def descriptor_path(fd: int) -> Path:
    """By which another process reaches the file that this one has open."""
    return Path("/proc/self").resolve() / "fd" / str(fd)


def temp_folder() -> Path:
    """TMPDIR or, if that takes no file, the first of Python's other choices that does."""
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:
        named = os.environ.get("TMPDIR") or "/tmp"
        raise StartError(
            f"The temporary folder {named} {why_unwritable(named) or 'is unusable'}. "
            f"{TEMP_FOLDER_ADVICE}"
        ) from None


def why_unwritable(folder: str) -> str:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"kvrelay")
    except OSError as error:
        return f"cannot be written to ({error.strerror})"
    return ""


@contextmanager
def private_folder() -> Iterator[Path]:
    folder = _make_private_folder()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _make_private_folder() -> Path:
    """In memory where it can be, so that it needs no room on a disk."""
    if not why_unwritable("/dev/shm"):
        with suppress(OSError):
            return Path(tempfile.mkdtemp(prefix="kvrelay-", dir="/dev/shm"))
    return Path(tempfile.mkdtemp(prefix="kvrelay-", dir=temp_folder()))


class HeldSocket:
    """A child's Unix socket. The child binds `name` in `folder`, and others connect to `address`.

    Both paths stay the same when the child is restarted. The socket has a name in the file system
    only until it is held.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder_fd = os.open(os.devnull, os.O_PATH)
        self._socket_fd = os.open(os.devnull, os.O_PATH)
        self.folder = descriptor_path(self._folder_fd)
        self.address = descriptor_path(self._socket_fd)
        self._made: Path | None = None

    @property
    def is_awaited(self) -> bool:
        return self._made is not None

    def prepare(self) -> None:
        """To be called before each start of the child."""
        self.remove_folder()
        self._made = _make_private_folder()
        _reopen(self._folder_fd, self._made)

    def hold(self) -> None:
        """Does nothing until the child has bound it."""
        with suppress(FileNotFoundError):
            _reopen(self._socket_fd, self.folder / self.name)
            self.remove_folder()

    def remove_folder(self) -> None:
        if self._made:
            shutil.rmtree(self._made, ignore_errors=True)
            self._made = None


def _reopen(fd: int, path: Path) -> None:
    opened = os.open(path, os.O_PATH)
    os.dup2(opened, fd, inheritable=False)
    os.close(opened)
