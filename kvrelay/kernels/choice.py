"""Which back end this machine can run. Finding out imports neither torch nor Triton."""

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
    from kvrelay.kernels.backend import Backend, Program

REFERENCE = "reference"
TRITON = "triton"
INTERPRETER = "triton-interpreter"  # the GPU's code on the CPU, to check it without a card
SLOW_PATH_NOTICE = (
    "The native CPU kernels are not built, so the slow path (plain torch) is in use. "
    "Install a C++ compiler, then install kvrelay again."
)
_NO_TRITON = "Triton is not installed. Install kvrelay with its [cuda] extra"
# Fastest first, each with the processor features that it needs.
NATIVE = {
    "cpu-avx512bf16": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_bf16"},
    "cpu-avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "cpu-avx2": {"avx2", "fma"},
    "cpu-portable": set(),
}

logger = logging.getLogger(__name__)


def library_path(name: str) -> str | None:
    """Where the install put this native library, if it could build it."""
    spec = find_spec(f"kvrelay.kernels.cpu._{name.removeprefix('cpu-')}")
    return spec.origin if spec else None


def available_kernels() -> list[str]:
    features = set(Path("/proc/cpuinfo").read_text().split())
    native = [name for name, needs in NATIVE.items() if needs <= features and library_path(name)]
    return [*native, REFERENCE]


@functools.cache
def why_no_cuda() -> str:
    """Empty if the CUDA back end can run here."""
    if not (gpus := visible_gpus()):
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if hidden is None else f" (CUDA_VISIBLE_DEVICES is {hidden!r})"
        return f"no NVIDIA GPU is visible{hint}"
    if (oldest := min(gpus, key=lambda gpu: gpu.arch)).arch < OLDEST_ARCH:
        return (
            f"the {oldest.name} is sm_{oldest.arch}, and sm_{OLDEST_ARCH} or later is needed "
            "(CUDA_VISIBLE_DEVICES can hide it)"
        )
    torch = find_spec("torch")
    if not (torch and torch.origin):
        return "torch is not installed"
    built = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    if not built.get("cuda"):
        return f"torch {built['__version__']} was built without CUDA. Install a CUDA build of it"
    return "" if find_spec("triton") else _NO_TRITON


def choose_device(device: str, kernels: str) -> str:
    """What `auto` stands for. Whether another choice can be had is for `choose_kernels` to say."""
    if device != "auto":
        return device
    return "cuda" if kernels == TRITON or (kernels == "auto" and not why_no_cuda()) else "cpu"


def choose_kernels(wanted: str, device: str = "auto") -> str:
    on_gpu = choose_device(device, wanted) == "cuda"
    if wanted != "auto" and on_gpu != (wanted == TRITON):
        raise StartError(f"--kernels {wanted} does not run on --device {device}.")
    if on_gpu:
        if cause := why_no_cuda():
            raise StartError(f"The GPU cannot be used: {cause}.")
        return TRITON
    if (wanted, device) == ("auto", "auto") and visible_gpus():
        logger.warning("Running on the CPU, although there is a GPU: %s.", why_no_cuda())
    if wanted == INTERPRETER:
        if not find_spec("triton"):
            raise StartError(f"--kernels {wanted}: {_NO_TRITON}.")
        return wanted
    available = available_kernels()
    if wanted == "auto":
        return available[0]
    if wanted not in available:
        cause = (
            "this processor lacks its instructions" if library_path(wanted) else "it is not built"
        )
        raise StartError(f"--kernels {wanted}: {cause}. Available: {', '.join(available)}.")
    return wanted


def open_backend(kernels: str, program: "Program") -> "Backend":
    """Imports only the back end that is used: torch alone takes seconds."""
    if kernels != REFERENCE and (path := library_path(kernels)):
        from kvrelay.kernels.cpu.native import NativeBackend

        return NativeBackend(program, path)
    from kvrelay.kernels.reference.backend import ReferenceBackend

    return ReferenceBackend(program)


def check_interpreter_dtype(dtype: str) -> None:
    if dtype == "bfloat16":
        raise StartError("Triton's interpreter has no bfloat16. Use --dtype float16 or float32.")


def use_interpreter() -> None:
    """Triton reads this as it is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
