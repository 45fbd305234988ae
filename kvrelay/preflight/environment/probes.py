"""What `kvrelay doctor` has a child process try.

Each function imports only what it needs, and returns what can be sent back as JSON.
"""

from contextlib import suppress
from typing import Any


def driver() -> dict[str, Any]:
    """Returns the newest CUDA that the driver serves (12080 is 12.8, 0 is none), and its GPUs."""
    import ctypes

    from kvrelay.kernels.cuda.gpus import visible_gpus

    cuda_version = ctypes.c_int()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda_version))
    gpus = [
        {"name": gpu.name, "arch": gpu.arch, "bytes": gpu.total_bytes} for gpu in visible_gpus()
    ]
    return {"cuda": cuda_version.value, "gpus": gpus}


def torch() -> dict[str, Any]:
    """Runs a kernel if torch sees a GPU, and returns the versions and the number of GPUs."""
    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        torch.ones(1, device="cuda").item()
    return {"version": str(torch.__version__), "cuda": torch.version.cuda, "gpus": gpus}


def cpu_kernels() -> list[str]:
    """Opens the fastest CPU kernels, and returns the names of all that can run, fastest first."""
    from kvrelay.kernels.choice import available_kernels, library_path
    from kvrelay.kernels.cpu.abi import open_library

    available = available_kernels()
    if path := library_path(available[0]):
        library = open_library(path)
        library.kvrelay_close(library.kvrelay_open(1, None))
    return available
