"""Makes glibc's allocator give freed memory back to the system.

By default malloc keeps freed blocks for reuse, apart for each thread. A service that bounds what
its requests may hold would then still grow, because what they have freed stays in the process.
"""

import ctypes

# These are mallopt's parameters, as <malloc.h> numbers them.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_MMAP_THRESHOLD_BYTES = 512 << 10
_TRIM_THRESHOLD_BYTES = 4 << 20

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "gnu_get_libc_version")


def return_freed_memory() -> None:
    """Makes every large block go back to the system as soon as it is freed, from now on.

    Unless its thresholds are fixed, glibc raises them until it keeps blocks of up to 32 MiB.
    """
    if _IS_GLIBC:
        _libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


def trim() -> None:
    """Gives back, once, all the free memory that the allocator holds for any thread."""
    if _IS_GLIBC:
        _libc.malloc_trim(0)
