"""Chooses the kernels for --kernels and --device, without importing torch or Triton.

The native CPU back end has a set of kernels for each instruction set. The CUDA back end has two:
Triton on a GPU, and Triton's interpreter.
"""

import functools
import logging
import os
import runpy
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from kvrelay.errors import StartError
from kvrelay.kernels.cuda.gpus import OLDEST_ARCH, visible_gpus

if TYPE_CHECKING:
    from kvrelay.kernels.backend import BackendWithNamedRows, Program

REFERENCE = "reference"
TRITON = "triton"
INTERPRETER = "triton-interpreter"  # runs the GPU's kernels on the CPU, to check them
SLOW_PATH_NOTICE = (
    "The native CPU kernels are not built, so the slow path (plain torch) is in use. "
    "Install a C++ compiler, then install kvrelay again."
)
# The native libraries, fastest first, each with the processor features that it needs.
NATIVE = {
    "cpu-avx512bf16": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_bf16"},
    "cpu-avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "cpu-avx2": {"avx2", "fma"},
    "cpu-portable": set(),
}

logger = logging.getLogger(__name__)


def library_path(name: str) -> str | None:
    """Returns where the install put this native library, or None if it did not build it."""
    spec = find_spec(f"kvrelay.kernels.cpu._{name.removeprefix('cpu-')}")
    return spec.origin if spec else None


def available_kernels() -> list[str]:
    """Returns the CPU kernels that are built and that this processor runs, fastest first."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    native = [name for name, needs in NATIVE.items() if needs <= features and library_path(name)]
    return [*native, REFERENCE]


@functools.cache
def why_no_cuda() -> str:
    """Returns why the CUDA back end cannot run here, or an empty string if it can."""
    return _gpu_problem() or _torch_problem() or _triton_problem()


def choose_device(device: str, kernels: str) -> str:
    """Returns "cuda" or "cpu". A device that was named is left for `choose_kernels` to check."""
    if device != "auto":
        return device
    if kernels == "auto":
        return "cpu" if why_no_cuda() else "cuda"
    return "cuda" if kernels == TRITON else "cpu"


def choose_kernels(wanted: str, device: str = "auto") -> str:
    """Returns the kernels to run. Raises StartError if this machine cannot run those wanted."""
    on_gpu = choose_device(device, wanted) == "cuda"
    needs_gpu = wanted == TRITON
    if wanted != "auto" and on_gpu != needs_gpu:
        raise StartError(f"--kernels {wanted} does not run on --device {device}.")
    if on_gpu:
        if cause := why_no_cuda():
            raise StartError(f"The GPU cannot be used: {cause}.")
        return TRITON
    if wanted == "auto" and device == "auto" and visible_gpus():
        logger.warning("Running on the CPU, although there is a GPU: %s.", why_no_cuda())
    return _choose_cpu_kernels(wanted)


def open_backend(kernels: str, program: "Program") -> "BackendWithNamedRows":
    """Opens a CPU back end. Only that one is imported, since torch alone takes seconds."""
    path = None if kernels == REFERENCE else library_path(kernels)
    if path:
        from kvrelay.kernels.cpu.native import NativeBackend

        return NativeBackend(program, path)
    from kvrelay.kernels.reference.backend import ReferenceBackend

    return ReferenceBackend(program)


def check_interpreter_dtype(dtype: str) -> None:
    if dtype == "bfloat16":
        raise StartError("Triton's interpreter has no bfloat16. Use --dtype float16 or float32.")


def use_interpreter() -> None:
    """Makes Triton interpret its kernels. It must be called before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    from kvrelay.kernels.cuda.interpreter import sum_dots_in_order

    sum_dots_in_order()


def _choose_cpu_kernels(wanted: str) -> str:
    if wanted == INTERPRETER:
        if cause := _triton_problem():
            raise StartError(f"--kernels {wanted}: {cause}.")
        return wanted
    available = available_kernels()
    if wanted == "auto":
        return available[0]
    if wanted not in available:
        is_built = library_path(wanted) is not None
        cause = "this processor lacks its instructions" if is_built else "it is not built"
        raise StartError(f"--kernels {wanted}: {cause}. Available: {', '.join(available)}.")
    return wanted


def _gpu_problem() -> str:
    gpus = visible_gpus()
    if not gpus:
        selection = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if selection is None else f" (CUDA_VISIBLE_DEVICES is {selection!r})"
        return f"no NVIDIA GPU is visible{hint}"
    oldest = min(gpus, key=lambda gpu: gpu.arch)
    if oldest.arch < OLDEST_ARCH:
        return (
            f"the {oldest.name} is sm_{oldest.arch}, and sm_{OLDEST_ARCH} or later is needed "
            "(CUDA_VISIBLE_DEVICES can hide it)"
        )
    return ""


def _torch_problem() -> str:
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        return "torch is not installed"
    # This one file says how torch was built, and can be run without importing the package.
    build = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    if not build.get("cuda"):
        return f"torch {build['__version__']} was built without CUDA. Install a CUDA build of it"
    return ""


def _triton_problem() -> str:
    if find_spec("triton"):
        return ""
    return "Triton is not installed. Install kvrelay with its [cuda] extra"
