"""Host memory for weights, activations and pages."""

import ctypes
import mmap
import os
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from kvrelay.kernels import mappings
from kvrelay.kernels.mappings import HUGE_PAGE_BYTES

Bytes = npt.NDArray[np.uint8]


@dataclass(frozen=True)
class Pool:
    """The memory behind one cache group's pages, the null page included."""

    address: int
    page_bytes: int
    pages: int
    memory: Bytes  # [page, byte]; empty if the pool is on a GPU
    fd: int | None = None  # of the memfd that holds the pool from offset 0, if there is one
    gpu: int | None = None  # the GPU that `address` is on, if it is on one


def allocate(size_bytes: int) -> Bytes:
    """Returns zeroed memory that costs nothing until it is touched, on huge pages if it can."""
    if size_bytes < HUGE_PAGE_BYTES:
        mapping = mmap.mmap(-1, max(1, size_bytes), flags=mmap.MAP_PRIVATE)
        return np.frombuffer(mapping, np.uint8)[:size_bytes]
    # One huge page more leaves room to start on a huge page's boundary.
    mapping = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # Linux may be built without transparent huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE_BYTES
    return memory[start : start + size_bytes]


def host_pool(page_bytes: int, pages: int, *, shared: bool) -> Pool:
    """Allocates a pool. A shared one is in a memfd, which other processes can map."""
    size_bytes = page_bytes * pages
    if shared:
        fd = os.memfd_create("kvrelay-pool")
        os.ftruncate(fd, size_bytes)
        memory = _map_shared(fd, size_bytes)
    else:
        fd = None
        memory = allocate(size_bytes)
    # The first touch of memory can take milliseconds on a virtual machine, which would stall a
    # stream. Touching it all now also makes a lack of memory show at the start.
    memory[:: mmap.PAGESIZE] = 0
    return Pool(memory.ctypes.data, page_bytes, pages, memory.reshape(pages, page_bytes), fd)


def _map_shared(fd: int, size_bytes: int) -> Bytes:
    address = mappings.map_file(fd, size_bytes)
    mappings.collapse(address, size_bytes)
    return np.ctypeslib.as_array((ctypes.c_uint8 * size_bytes).from_address(address))
