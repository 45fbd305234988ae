"""The format of a page's file, with its name. docs/disk-cache.md describes both."""

import errno
import fcntl
import hashlib
import json
import mmap
import os
import re
import stat
import threading
from collections.abc import Callable, Mapping, Sequence

import xxhash

from kvrelay.engine.cache.pages import PageKey

FORMAT_VERSION = 1
PAGE_SUFFIX = ".page"
PART_SUFFIX = ".part"  # A file has this suffix while it is being written.

# Every version of the format keeps to this, so that each can count and evict the others' files.
_NAME = re.compile(r"v([0-9]{1,9})-[0-9a-z-]+-([0-9]{1,12})\.(?:page|part)")
_MAGIC = b"kvrelay page v%d\n" % FORMAT_VERSION
_TRAILER_BYTES = len(_MAGIC) + 16
_BLOCK_BYTES = 4096  # Direct I/O moves whole blocks.
_MIN_DIRECT_BYTES = 128 << 10  # For less, waiting for the device costs more than a copy does.


class DamagedPageError(Exception):
    """A file does not hold the page that its name promises."""


def declared_bytes(name: str) -> int | None:
    """Returns the size that a file has once it is whole, or None if the name is not one of ours."""
    match = _NAME.fullmatch(name)
    return int(match[2]) if match else None


def file_bytes(page_bytes: int) -> int:
    return -(-(page_bytes + _TRAILER_BYTES) // _BLOCK_BYTES) * _BLOCK_BYTES


def version_of(name: str) -> int:
    return int(name[1 : name.index("-")])


def part_name(name: str) -> str:
    return name.removesuffix(PAGE_SUFFIX) + PART_SUFFIX


class PageFiles:
    """Names, writes and reads the files of one identity."""

    def __init__(self, identity: Mapping[str, str], page_bytes: Sequence[int]) -> None:
        self.page_bytes = tuple(page_bytes)
        described = json.dumps([dict(identity), self.page_bytes], sort_keys=True)
        self._identity_hash = hashlib.sha256(described.encode()).digest()
        self.prefix = f"v{FORMAT_VERSION}-{self._identity_hash[:8].hex()}-"
        self._file_bytes = [file_bytes(each) for each in page_bytes]
        self._per_thread = threading.local()

    def file_bytes(self, group: int) -> int:
        return self._file_bytes[group]

    def name(self, key: PageKey) -> str:
        size = self._file_bytes[key.group]
        return f"{self.prefix}{key.group}-{key.block_hash.hex()}-{size}{PAGE_SUFFIX}"

    def key(self, name: str) -> PageKey | None:
        """Returns the key of a whole page of this identity, and None for any other file."""
        if not (name.startswith(self.prefix) and name.endswith(PAGE_SUFFIX)):
            return None
        try:
            group, block_hash, _ = name.removeprefix(self.prefix).split("-")
            key = PageKey(int(group), bytes.fromhex(block_hash))
            return key if self.name(key) == name else None
        except (ValueError, IndexError):
            return None

    def write(self, fd: int, key: PageKey, page: memoryview) -> None:
        body, last_blocks = self._split(key, page)
        last_blocks[:] = page[len(body) :].tobytes() + self._trailer(key, page)
        if _transfer(os.pwritev, fd, body, last_blocks) != self.file_bytes(key.group):
            raise OSError(errno.ENOSPC, "Only part of a page could be written")

    def read(self, path: str, key: PageKey, page: memoryview) -> None:
        """Raises FileNotFoundError also if the page is evicted during the read."""
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            opened = os.fstat(fd)
            self._read(fd, opened, key, page)
        except DamagedPageError:
            # A writer may have taken the file over for another page.
            named = os.lstat(path)
            if (named.st_ino, named.st_ctime_ns) != (opened.st_ino, opened.st_ctime_ns):
                raise FileNotFoundError(path) from None
            raise
        finally:
            os.close(fd)

    def _read(self, fd: int, status: os.stat_result, key: PageKey, page: memoryview) -> None:
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
            raise DamagedPageError("it is not a file of this user")
        size = self.file_bytes(key.group)
        body, last_blocks = self._split(key, page)
        if status.st_size != size or _transfer(os.preadv, fd, body, last_blocks) != size:
            raise DamagedPageError("its size is wrong")
        rest = len(page) - len(body)
        page[len(body) :] = last_blocks[:rest]
        if last_blocks[rest:].tobytes() != self._trailer(key, page):
            raise DamagedPageError("its checksum is wrong")

    def _split(self, key: PageKey, page: memoryview) -> tuple[memoryview, memoryview]:
        """Returns a page's whole blocks, and aligned memory for the rest of its file."""
        if not hasattr(self._per_thread, "blocks"):
            blocks = mmap.mmap(-1, 2 * _BLOCK_BYTES, flags=mmap.MAP_PRIVATE)
            self._per_thread.blocks = memoryview(blocks)
        body = page[: len(page) - len(page) % _BLOCK_BYTES]
        return body, self._per_thread.blocks[: self.file_bytes(key.group) - len(body)]

    def _trailer(self, key: PageKey, page: memoryview) -> bytes:
        """Returns all that follows a page in its file. The checksum also covers its identity."""
        checksum = xxhash.xxh3_128(self._identity_hash + self.name(key).encode())
        checksum.update(page)  # This releases the GIL.
        return (_MAGIC + checksum.digest()).ljust(self.file_bytes(key.group) - len(page), b"\0")


def _transfer(
    call: Callable[[int, list[memoryview], int], int], fd: int, body: memoryview, rest: memoryview
) -> int:
    """Reads or writes a whole file. Where it can, it spares the CPU the page cache's copy."""
    if len(body) >= _MIN_DIRECT_BYTES:
        try:
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
            return call(fd, [body, rest], 0)
        except OSError as error:
            # These mean that the file system or the buffer does not allow direct I/O.
            if error.errno not in (errno.EINVAL, errno.EFAULT):
                raise
            fcntl.fcntl(fd, fcntl.F_SETFL, 0)
    return call(fd, [body, rest], 0)
