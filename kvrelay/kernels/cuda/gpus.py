"""The GPUs that this process may use, found without torch and without a CUDA context."""

import ctypes
import functools
import os
from dataclasses import dataclass

OLDEST_ARCH = 80

# These are constants of the CUDA driver's API.
_CUDA_SUCCESS = 0
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: int  # 90 for sm_90
    total_bytes: int


@functools.cache
def visible_gpus() -> tuple[Gpu, ...]:
    """Returns the GPUs in CUDA's order. The driver itself applies CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    if driver.cuInit(0) != _CUDA_SUCCESS:
        return ()
    count = ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)) != _CUDA_SUCCESS:
        return ()
    return tuple(_describe(driver, index) for index in range(count.value))


def _describe(driver: ctypes.CDLL, index: int) -> Gpu:
    device = ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), index)
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    total_bytes = ctypes.c_size_t()
    driver.cuDeviceTotalMem_v2(ctypes.byref(total_bytes), device)
    major = ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    minor = ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(), 10 * major.value + minor.value, total_bytes.value)


def gpu_environment(first: int, gpus: int) -> dict[str, str]:
    """Returns variables that rotate the visible GPUs, so that `first` is a worker's GPU 0.

    The other GPUs stay visible, so that UCX can write to them directly.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",")[:gpus] if listed else [str(index) for index in range(gpus)]
    first %= gpus
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[first:] + names[:first])}
