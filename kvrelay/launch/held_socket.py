"""Unix sockets of `serve`'s children, held so that no cleaner of temporary files can take them.

A name in a temporary folder may be removed, and another user may then take that name. So children
get a path under /proc to a descriptor of `serve`'s, which only the same user can follow.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from kvrelay.preflight.environment.temp_folder import make_private_folder


def descriptor_path(fd: int) -> Path:
    """Returns the path by which another process reaches a file that this one has open."""
    return Path("/proc/self").resolve() / "fd" / str(fd)


class HeldSocket:
    """A child's Unix socket. The child binds `bind_path`, and others connect to `address`.

    Both paths stay the same when the child is restarted. The socket has a name in the file system
    only until it is held.
    """

    def __init__(self, name: str) -> None:
        # The two descriptors keep their numbers, and are pointed at each new folder and socket.
        self._folder_fd = os.open(os.devnull, os.O_PATH)
        self._socket_fd = os.open(os.devnull, os.O_PATH)
        self.folder = descriptor_path(self._folder_fd)
        self.bind_path = self.folder / name
        self.address = descriptor_path(self._socket_fd)
        self._real_folder: Path | None = None

    @property
    def is_awaited(self) -> bool:
        """Whether the child has yet to bind the socket."""
        return self._real_folder is not None

    def prepare(self) -> None:
        """Makes a new folder to bind in. Call it before each start of the child."""
        self.remove_folder()
        self._real_folder = make_private_folder()
        _point_at(self._folder_fd, self._real_folder)

    def hold_if_bound(self) -> None:
        with suppress(FileNotFoundError):
            _point_at(self._socket_fd, self.bind_path)
            self.remove_folder()

    def remove_folder(self) -> None:
        if self._real_folder:
            shutil.rmtree(self._real_folder, ignore_errors=True)
            self._real_folder = None


def _point_at(fd: int, path: Path) -> None:
    opened = os.open(path, os.O_PATH)
    os.dup2(opened, fd, inheritable=False)
    os.close(opened)
