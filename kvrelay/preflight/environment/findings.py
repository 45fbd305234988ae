"""What `kvrelay doctor` finds out about this host. Each function gives lines of its report.

No native library is imported here. `ImportProbes` runs those of `probes` in child processes.
"""

import os
import platform
import re
import resource
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kvrelay.errors import StartError
from kvrelay.kernels.choice import REFERENCE, SLOW_PATH_NOTICE
from kvrelay.kernels.cuda.gpus import OLDEST_ARCH
from kvrelay.preflight.environment import packages
from kvrelay.preflight.environment.imports import CORE, NIXL, TRITON, ImportProbes, Library
from kvrelay.preflight.environment.temp_folder import temp_folder
from kvrelay.preflight.memory.host import GIB, gib, host_memory

_PROBES = "kvrelay.preflight.environment.probes"
CPU_KERNELS_PROBE = Library("kvrelay", _PROBES, "cpu_kernels", "Loading the CPU kernels")
DRIVER_PROBE = Library("", _PROBES, "driver", "Asking the NVIDIA driver")
TORCH_PROBE = Library("torch", _PROBES, "torch", "Importing torch")
NIXL_PACKAGE = Library("nixl", "nixl")
_TRANSFER_PROBE = Library("", NIXL.module, "transfer", "A transfer between two processes")

_RELEVANT_VARIABLE = re.compile(
    r"(CUDA|UCX|NIXL|NCCL|TRITON|GLOO|KVRELAY|HF)_.*"
    r"|NVIDIA_VISIBLE_DEVICES|LD_LIBRARY_PATH|LD_PRELOAD|PYTHONPATH"
)
_SECRET_VARIABLE = re.compile(r"TOKEN|KEY|SECRET|PASSWORD|CREDENTIAL|AUTH|_URL$|ENDPOINT$|HEADERS$")
_LEAST_SHARED_BYTES = 256 << 20
_LEAST_LOCKED_BYTES = 64 * GIB
_CAP_IPC_LOCK = 1 << 14


@dataclass(frozen=True)
class Finding:
    name: str
    detail: str
    status: Literal["ok", "warning", "failed", "skipped"] = "ok"


def versions() -> Iterator[Finding]:
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    yield Finding("kvrelay", f"{packages.version('kvrelay')} on {system}")
    yield Finding("Python", f"{platform.python_version()}, {' '.join(platform.libc_ver())}")


def core_libraries(probes: ImportProbes) -> Finding:
    for library in CORE:
        if failure := probes.outcome(library).failure:
            return Finding("Libraries", failure, "failed")
    installed = [f"{library.package} {packages.version(library.package)}" for library in CORE]
    return Finding("Libraries", ", ".join(installed))


def cpu_kernels(probes: ImportProbes) -> Finding:
    outcome = probes.outcome(CPU_KERNELS_PROBE)
    if outcome.failure:
        return Finding("CPU kernels", outcome.failure, "failed")
    fastest, *others = outcome.value
    if fastest == REFERENCE:
        return Finding("CPU kernels", SLOW_PATH_NOTICE, "warning")
    return Finding("CPU kernels", f"{fastest} (also {', '.join(others)})")


def gpu_stack(probes: ImportProbes) -> Iterator[Finding]:
    """Yields the findings on the driver, the GPUs, torch and Triton."""
    driver = probes.outcome(DRIVER_PROBE)
    gpus = driver_gpus(probes)
    if driver.failure:
        yield Finding("Driver", driver.failure, "failed")
    else:
        yield _driver(driver.value["cuda"])
        yield _gpus(gpus) if gpus else _no_gpus(has_driver=bool(driver.value["cuda"]))
    yield _torch(probes, has_gpus=bool(gpus))
    yield _triton(probes, has_gpus=bool(gpus))


def driver_gpus(probes: ImportProbes) -> list[dict[str, Any]]:
    """Returns the GPUs that the driver reports, and none if asking it failed."""
    driver = probes.outcome(DRIVER_PROBE)
    return [] if driver.failure else list(driver.value["gpus"])


def _driver(cuda_version: int) -> Finding:
    if not cuda_version:
        return Finding("Driver", "none", "skipped")
    major = cuda_version // 1000
    minor = cuda_version % 1000 // 10
    serves = f"serves CUDA up to {major}.{minor}"
    try:
        driver_version = Path("/sys/module/nvidia/version").read_text().strip()
    except OSError:
        return Finding("Driver", serves)
    return Finding("Driver", f"{driver_version}, {serves}")


def _gpus(gpus: list[dict[str, Any]]) -> Finding:
    kinds = Counter(f"{gpu['name']} (sm_{gpu['arch']}, {gib(gpu['bytes'])})" for gpu in gpus)
    text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if any(gpu["arch"] < OLDEST_ARCH for gpu in gpus):
        return Finding("GPUs", f"{text}. The kernels need sm_{OLDEST_ARCH} or later.", "failed")
    return Finding("GPUs", text)


def _no_gpus(*, has_driver: bool) -> Finding:
    if not has_driver:
        cause = "there is no NVIDIA driver"
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        cause = f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}"
    else:
        cause = "the driver finds none"
    return Finding("GPUs", f"No GPU is visible: {cause}. The CPU will serve.", "warning")


def _torch(probes: ImportProbes, *, has_gpus: bool) -> Finding:
    outcome = probes.outcome(TORCH_PROBE)
    if outcome.failure:
        return Finding("torch", outcome.failure, "failed")
    cuda = outcome.value["cuda"]
    build = f"for CUDA {cuda}" if cuda else "without CUDA"
    text = f"{outcome.value['version']}, built {build}"
    if has_gpus and not outcome.value["gpus"]:
        fix = "Install a build of torch for a CUDA that the driver serves."
        return Finding("torch", f"{text}, cannot use the GPUs. {fix}", "failed")
    return Finding("torch", text)


def _triton(probes: ImportProbes, *, has_gpus: bool) -> Finding:
    failure = probes.outcome(TRITON).failure
    installed_version = packages.version("triton")
    if not failure:
        return Finding("Triton", str(installed_version))
    if has_gpus or installed_version:
        return Finding("Triton", failure, "failed")
    return Finding("Triton", "not installed; only GPUs need it", "skipped")


def nixl(probes: ImportProbes, libraries: Sequence[Library]) -> Finding:
    failures = (probes.outcome(library).failure for library in libraries)
    failure = next(filter(None, failures), "")
    if disagreement := packages.nixl_disagreement():
        failure = f"{disagreement}\n{failure or packages.reinstall('nixl')}"
    if failure:
        return Finding("nixl", failure, "failed")
    return Finding("nixl", packages.nixl_versions())


def transfer(timeout_s: float) -> Finding:
    """Times a transfer. It starts its own probe only now, so that the others do not slow it."""
    outcome = ImportProbes([_TRANSFER_PROBE], timeout_s).outcome(_TRANSFER_PROBE)
    if outcome.failure:
        return Finding("Transfer", outcome.failure, "failed")
    speed = f"{outcome.value['bytes_per_s'] / 1e9:.1f} GB/s"
    transport = outcome.value["transport"]
    size = gib(outcome.value["bytes"])
    return Finding("Transfer", f"{speed} over {transport}; {size} of host memory, checked")


def memory_and_cpus() -> Finding:
    return Finding("Host memory", f"{host_memory()}; {len(os.sched_getaffinity(0))} CPU(s)")


def temp_space() -> Finding:
    try:
        folder = temp_folder()
    except StartError as error:
        return Finding("Temp folder", str(error), "failed")
    return Finding("Temp folder", f"{gib(shutil.disk_usage(folder).free)} free in {folder}")


def shared_memory(folder: Path, gpus: int) -> Finding:
    free_bytes = shutil.disk_usage(folder).free if folder.is_dir() else 0
    text = f"{gib(free_bytes)} free in {folder}"
    if free_bytes < _LEAST_SHARED_BYTES and gpus > 1:
        fix = "NCCL needs more: use --shm-size 1g, or an emptyDir of medium Memory."
        return Finding("Shared memory", f"{text}. {fix}", "warning")
    return Finding("Shared memory", text)


def has_ipc_lock() -> bool:
    """Returns whether this process has the capability to lock memory beyond its limit."""
    line = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    capabilities = int(line[1], 16) if line else 0
    return bool(capabilities & _CAP_IPC_LOCK)


def locked_memory(*, rdma: bool, may_exceed: bool) -> Finding:
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit_bytes == resource.RLIM_INFINITY:
        return Finding("Locked memory", "unlimited")
    if may_exceed:
        return Finding("Locked memory", "unlimited, through IPC_LOCK")
    if rdma and limit_bytes < _LEAST_LOCKED_BYTES:
        fix = "RDMA locks whole pools: use `ulimit -l unlimited`, or run as root with IPC_LOCK."
        return Finding("Locked memory", f"at most {gib(limit_bytes)}. {fix}", "warning")
    return Finding("Locked memory", f"at most {gib(limit_bytes)}, which limits only RDMA")


def settings() -> Finding:
    """Lists the environment variables that affect serving, without the values of secrets."""
    assignments = []
    for name, value in sorted(os.environ.items()):
        if _RELEVANT_VARIABLE.fullmatch(name):
            shown = "(set)" if is_secret_variable(name) else value
            assignments.append(f"{name}={shown}")
    return Finding("Settings", " ".join(assignments) or "none")


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_VARIABLE.search(name.upper()))
