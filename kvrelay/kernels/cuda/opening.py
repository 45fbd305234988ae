"""From a program to a back end that is checked, warm and captured."""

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

_PROBE_BYTES = 1 << 28

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GpuSettings:
    gpu: int | None  # None: Triton's interpreter, on the CPU
    max_sequences: int
    graphs: bool = True
    offload_bytes: int = 0


def open_device(dtype: str, gpu: int | None) -> Device:
    if gpu is None:
        check_interpreter_dtype(dtype)
        return Device(dtype)
    try:
        return CudaDevice(dtype, gpu)
    except (RuntimeError, AssertionError) as error:
        raise StartError(
            f"torch {torch.__version__} cannot use GPU {gpu}: {str(error).splitlines()[0]}"
        ) from error


def open_triton(program: Program, placement: GpuSettings) -> TritonBackend:
    device, on_gpu = (
        open_device(program.settings.dtype, placement.gpu),
        placement.gpu is not None,
    )
    if on_gpu:
        logger.info("Compiling this model's GPU kernels, and checking them against the reference")
        _check(program, device)
        gc.collect()  # the trials' memory must not be freed in the middle of a capture
    backend = TritonBackend(program, device, placement.max_sequences, placement.offload_bytes)
    if on_gpu:
        backend.warm_up()
    if placement.graphs:
        backend.record_graphs()
    return backend


def _check(program: Program, device: Device) -> None:
    """These are the first launches, so a Triton that does not work on this host shows here."""
    try:
        with device.room_for("the self-check's trials", _PROBE_BYTES):
            check_kernels(program, device)
    except (RuntimeError, subprocess.CalledProcessError, triton.TritonError) as error:
        raise StartError(
            f"Triton {triton.__version__} could not build or run a kernel: {error}\n"
            "It needs a C compiler and Python's headers at run time, and a driver that fits torch."
        ) from error
