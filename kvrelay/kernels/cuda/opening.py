"""Starts the Triton back end: checks its kernels, loads it, warms it up and captures its graphs."""

import gc
import logging
import subprocess
from dataclasses import dataclass

import torch
import triton

from kvrelay.errors import StartError
from kvrelay.kernels.backend import Program
from kvrelay.kernels.choice import check_interpreter_dtype
from kvrelay.kernels.cuda.backend import TritonBackend
from kvrelay.kernels.cuda.device import CudaDevice, Device
from kvrelay.kernels.cuda.selfcheck import check_kernels

_PROBE_BYTES = 256 << 20  # an allowance, which only the out-of-memory message uses

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GpuSettings:
    """What the Triton back end needs to know beyond a program's own settings."""

    gpu: int | None  # None stands for Triton's interpreter, on the CPU.
    max_sequences: int
    graphs: bool = True  # whether decode steps are replayed as CUDA graphs
    offload_bytes: int = 0


def open_device(dtype: str, gpu: int | None) -> Device:
    if gpu is None:
        check_interpreter_dtype(dtype)
        return Device(dtype)
    try:
        return CudaDevice(dtype, gpu)
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise StartError(f"torch {torch.__version__} cannot use GPU {gpu}: {cause}") from error


def open_triton(program: Program, settings: GpuSettings) -> TritonBackend:
    device = open_device(program.settings.dtype, settings.gpu)
    on_gpu = settings.gpu is not None
    if on_gpu:
        logger.info("Compiling this model's GPU kernels, and checking them against the reference")
        _self_check(program, device)
        gc.collect()  # The probes' memory must not be freed in the middle of a capture.
    backend = TritonBackend(program, device, settings.max_sequences, settings.offload_bytes)
    if on_gpu:
        backend.warm_up()
    if settings.graphs:
        backend.capture_cuda_graphs()
    return backend


def _self_check(program: Program, device: Device) -> None:
    """Checks the kernels. These are the first launches, so a broken Triton also shows here."""
    try:
        with device.room_for("the self-check's probes", _PROBE_BYTES):
            check_kernels(program, device)
    except (RuntimeError, subprocess.CalledProcessError, triton.TritonError) as error:
        raise StartError(
            f"Triton {triton.__version__} could not build or run a kernel: {error}\n"
            "It needs a C compiler and Python's headers at run time, and a driver that fits torch."
        ) from error
