"""The GPUs that this process may use, found without torch and without a CUDA context."""

import ctypes
import functools
import os
from dataclasses import dataclass

OLDEST_ARCH = 80
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: int  # 90 for sm_90
    total_bytes: int


@functools.cache
def visible_gpus() -> tuple[Gpu, ...]:
    """In CUDA's order. The driver itself applies CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    return tuple(_describe(driver, index) for index in range(count.value))


def _describe(driver: ctypes.CDLL, index: int) -> Gpu:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, total = ctypes.create_string_buffer(256), ctypes.c_size_t()
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(), 10 * major.value + minor.value, total.value)


def gpu_environment(first: int, gpus: int) -> dict[str, str]:
    """Makes card `first` of the visible ones a worker's card 0, and the next ones its next.

    The others stay visible, so that UCX can write to them directly.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",")[:gpus] if listed else [str(index) for index in range(gpus)]
    first %= gpus
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[first:] + names[:first])}
