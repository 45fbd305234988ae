"""The GPUs that this process may use, found without torch and without a CUDA context."""

import ctypes
import functools
import os
from dataclasses import dataclass

OLDEST_ARCH = 80
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


@dataclass(frozen=True)
class Card:
    name: str
    arch: int  # 90 for sm_90
    total_bytes: int


@functools.cache
def visible_cards() -> tuple[Card, ...]:
    """In CUDA's order. The driver itself applies CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    return tuple(_describe(driver, index) for index in range(count.value))


def _describe(driver: ctypes.CDLL, index: int) -> Card:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, total = ctypes.create_string_buffer(256), ctypes.c_size_t()
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
    return Card(name.value.decode(), 10 * major.value + minor.value, total.value)


def card_environment(first: int, cards: int) -> dict[str, str]:
    """Makes card `first` of the visible ones a worker's card 0, and the next ones its next.

    The others stay visible, so that UCX can write to them directly.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",")[:cards] if listed else [str(index) for index in range(cards)]
    first %= cards
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[first:] + names[:first])}
