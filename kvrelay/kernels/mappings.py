"""Memory mappings at chosen addresses, which Python's mmap module cannot make."""

import ctypes
import mmap
import os
from ctypes import c_int, c_long, c_size_t, c_ssize_t

HUGE_PAGE_BYTES = 2 << 20

# Linux's constants that the mmap module lacks.
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MAP_FAILED = -1
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25

_ANYWHERE = 0  # as an address
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = c_ssize_t
_libc.mmap.argtypes = [c_size_t, c_size_t, c_int, c_int, c_int, c_long]
_libc.munmap.argtypes = [c_size_t, c_size_t]
_libc.madvise.argtypes = [c_size_t, c_size_t, c_int]


def map_file(fd: int, size_bytes: int) -> int:
    """Maps a file shared, at a huge page's boundary, until `unmap`. Returns the address."""
    size_bytes += -size_bytes % mmap.PAGESIZE
    # Reserve more addresses than are needed, map the file at the boundary, and free the rest.
    reserved = _map(_ANYWHERE, size_bytes + HUGE_PAGE_BYTES, _PROT_NONE, _ANONYMOUS)
    skipped_bytes = -reserved % HUGE_PAGE_BYTES
    address = reserved + skipped_bytes
    _map(address, size_bytes, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd)
    if skipped_bytes:
        unmap(reserved, skipped_bytes)
    unmap(address + size_bytes, HUGE_PAGE_BYTES - skipped_bytes)
    return address


def unmap(address: int, size_bytes: int) -> None:
    _libc.munmap(address, size_bytes)


def cover(address: int, size_bytes: int) -> None:
    """Replaces a mapping with private memory atomically, so that a writer never finds a hole."""
    _map(address, size_bytes, _READ_WRITE, _ANONYMOUS | _MAP_FIXED)


def uncover(address: int, size_bytes: int, fd: int) -> None:
    """Undoes `cover` on a mapping that `map_file` has made of this file."""
    _map(address, size_bytes, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd)


def collapse(address: int, size_bytes: int) -> None:
    """Moves a mapped memfd onto huge pages, which most systems do not give to shared memory.

    This does nothing before Linux 6.1.
    """
    for index in range(size_bytes // HUGE_PAGE_BYTES):
        start = address + index * HUGE_PAGE_BYTES
        populate(start, 1)  # Linux does not collapse a range that has no page yet.
        _libc.madvise(start, HUGE_PAGE_BYTES, _MADV_COLLAPSE)


def populate(address: int, size_bytes: int) -> None:
    """Takes the page faults now that later writes would take, if Linux is new enough."""
    _libc.madvise(address, size_bytes, _MADV_POPULATE_WRITE)


def discard(address: int, size_bytes: int) -> None:
    """Drops a mapping's pages, and keeps the mapping."""
    _libc.madvise(address, size_bytes, mmap.MADV_DONTNEED)


def _map(address: int, size_bytes: int, access: int, flags: int, fd: int = -1) -> int:
    mapped: int = _libc.mmap(address, size_bytes, access, flags, fd, 0)
    if mapped == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map {size_bytes} bytes: {os.strerror(code)}")
    return mapped
