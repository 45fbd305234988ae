"""Host memory for weights, activations and pages."""

import ctypes
import mmap
import os
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from kvrelay.kernels import mappings

Bytes = npt.NDArray[np.uint8]


@dataclass(frozen=True)
class Pool:
    """The memory behind one cache group's pages, the null page included."""

    address: int
    page_bytes: int
    pages: int
    memory: Bytes  # [page, byte]
    fd: int | None = None  # of the memfd that holds it from offset 0, if there is one
    gpu: int | None = None  # the GPU that `address` is on. `memory` is then empty


def allocate(size_bytes: int) -> Bytes:
    """Zeroed memory that costs nothing until touched, on huge pages where there are any."""
    huge = size_bytes >= mappings.HUGE_PAGE_BYTES
    memory = mmap.mmap(
        -1, max(1, size_bytes) + huge * mappings.HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE
    )
    raw = _on_huge_pages(memory) if huge else np.frombuffer(memory, np.uint8)
    return raw[-raw.ctypes.data % mappings.HUGE_PAGE_BYTES if huge else 0 :][:size_bytes]


def host_pool(page_bytes: int, pages: int, *, shared: bool) -> Pool:
    fd, size_bytes = None, page_bytes * pages
    if shared:
        fd = os.memfd_create("kvrelay-pool")
        os.ftruncate(fd, size_bytes)
    memory = allocate(size_bytes) if fd is None else _shared(fd, size_bytes)
    # Touched now: a first touch can take milliseconds on a virtual machine, and would stall a
    # stream. A lack of memory shows at the start, too.
    memory[:: mmap.PAGESIZE] = 0
    return Pool(memory.ctypes.data, page_bytes, pages, memory.reshape(pages, page_bytes), fd)


def _shared(fd: int, size_bytes: int) -> Bytes:
    address = mappings.map_file(fd, size_bytes)
    mappings.collapse(address, size_bytes)
    return np.ctypeslib.as_array((ctypes.c_uint8 * size_bytes).from_address(address))


def _on_huge_pages(memory: mmap.mmap) -> Bytes:
    with suppress(OSError):  # a kernel built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
