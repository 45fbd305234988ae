"""`kvrelay doctor`: is this environment sound? No native library is imported in this process."""

import argparse
import json
import os
import platform
import re
import resource
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from kvrelay.config.api import REDIS_URL_VARIABLE
from kvrelay.errors import StartError
from kvrelay.kernels.choice import REFERENCE, SLOW_PATH_NOTICE
from kvrelay.kernels.cuda.gpus import OLDEST_ARCH
from kvrelay.launch.held_socket import temp_folder
from kvrelay.preflight.environment import packages
from kvrelay.preflight.environment.imports import CORE, NIXL, TRITON, Imports, Library
from kvrelay.preflight.memory.host import GIB, gib, host_memory

_PROBES = "kvrelay.cli.doctor_probes"
_KERNELS = Library("kvrelay", _PROBES, "cpu_kernels", "Loading the CPU kernels")
_DRIVER = Library("", _PROBES, "driver", "Asking the NVIDIA driver")
_REDIS = Library("", _PROBES, "redis", "Using Redis")
_TRANSFER = Library("", NIXL.module, "transfer", "A transfer between two processes")
_TORCH = Library("torch", _PROBES, "torch", "Importing torch")
_NIXL_PACKAGE = Library("nixl", "nixl")

_SETTINGS = re.compile(
    r"(CUDA|UCX|NIXL|NCCL|TRITON|GLOO|KVRELAY|HF)_.*"
    r"|NVIDIA_VISIBLE_DEVICES|LD_LIBRARY_PATH|LD_PRELOAD|PYTHONPATH"
)
_SECRET = re.compile(r"TOKEN|KEY|SECRET|PASSWORD|CREDENTIAL|AUTH|_URL$|ENDPOINT$|HEADERS$")
_LEAST_SHARED_BYTES = 256 << 20
_LEAST_LOCKED_BYTES = 64 * GIB
_CAP_IPC_LOCK = 14
_OLDEST_REDIS = 7


@dataclass(frozen=True)
class Finding:
    name: str
    detail: str
    status: Literal["ok", "warning", "failed", "skipped"] = "ok"


def doctor(args: argparse.Namespace) -> None:
    if args.redis_url:
        os.environ[REDIS_URL_VARIABLE] = args.redis_url
    findings = []
    for finding in _examine(args.import_timeout):
        findings.append(finding := replace(finding, detail=without_secrets(finding.detail)))
        if not args.json:
            detail = finding.detail.replace("\n", "\n" + " " * 24)
            print(f"{finding.status:<9}{finding.name:<15}{detail}", flush=True)
    failed = [finding for finding in findings if finding.status == "failed"]
    if args.json:
        problems = [finding.detail for finding in failed]
        checks = [asdict(finding) for finding in findings]
        print(json.dumps({"ok": not failed, "problems": problems, "checks": checks}, indent=2))
    else:
        print(f"\nFailed: {', '.join(f.name for f in failed)}." if failed else "\nNothing failed.")
    sys.exit(bool(failed))


def without_secrets(text: str) -> str:
    """Libraries may quote anything in their errors."""
    secrets = {value for name, value in os.environ.items() if _SECRET.search(name.upper())}
    secrets |= {part for value in secrets for part in value.splitlines()}
    passwords = {m[1] for value in secrets if (m := re.search(r"://[^:/]*:(.+)@", value))}
    secrets |= passwords | set(map(unquote, passwords))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 5:  # a shorter one would match innocent text
            text = text.replace(secret, "***")
    text = re.sub(r"://[^/\s]*@", "://***@", text)
    home = os.environ.get("HOME", "").rstrip("/")
    return text.replace(f"{home}/", "~/") if home else text


def _examine(timeout_s: float) -> Iterator[Finding]:
    # Workers on the CPU run without torch, so their libraries are tried without it too.
    light = Imports([*CORE, _KERNELS, _REDIS], timeout_s)
    heavy = Imports([_DRIVER, _TORCH, TRITON], timeout_s)
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    yield Finding("kvrelay", f"{packages.version('kvrelay')} on {system}")
    yield Finding("Python", f"{platform.python_version()}, {' '.join(platform.libc_ver())}")
    failures = [text for library in CORE if (text := light.outcome(library).failure)]
    versions = ", ".join(f"{lib.package} {packages.version(lib.package)}" for lib in CORE)
    yield Finding("Libraries", *((failures[0], "failed") if failures else (versions,)))
    yield _skipped("CPU kernels", "the libraries") if failures else _cpu_kernels(light)
    yield from _gpus(heavy)
    nixl = Imports([NIXL, *[_NIXL_PACKAGE] * (not heavy.outcome(_TORCH).failure)], timeout_s)
    yield (found := _nixl(nixl, with_torch=not heavy.outcome(_TORCH).failure))
    if failures or nixl.outcome(NIXL).failure:
        yield _skipped("Transfer", "the libraries" if failures else found.name)
    else:
        yield _transfer(timeout_s)
    yield _redis(light)
    gpus = len((heavy.outcome(_DRIVER).value or {}).get("gpus", []))
    yield Finding("Host memory", f"{host_memory()}; {len(os.sched_getaffinity(0))} CPU(s)")
    yield _temp_folder()
    yield shared_memory(Path("/dev/shm"), gpus)
    yield locked_memory(rdma=Path("/dev/infiniband").exists(), may_exceed=_has_ipc_lock())
    settings = [
        f"{name}={'(set)' if _SECRET.search(name) else value}"
        for name, value in sorted(os.environ.items())
        if _SETTINGS.fullmatch(name)
    ]
    yield Finding("Settings", " ".join(settings) or "none")


def _skipped(name: str, needed: str) -> Finding:
    return Finding(name, f"needs {needed}", "skipped")


def _cpu_kernels(imports: Imports) -> Finding:
    if (outcome := imports.outcome(_KERNELS)).failure:
        return Finding("CPU kernels", outcome.failure, "failed")
    used, *others = outcome.value
    if used == REFERENCE:
        return Finding("CPU kernels", SLOW_PATH_NOTICE, "warning")
    return Finding("CPU kernels", f"{used} (also {', '.join(others)})")


def _gpus(imports: Imports) -> Iterator[Finding]:
    driver, torch, triton = map(imports.outcome, (_DRIVER, _TORCH, TRITON))
    gpus = driver.value["gpus"] if driver.value else []
    if driver.failure:
        yield Finding("Driver", driver.failure, "failed")
    else:
        cuda = driver.value["cuda"]
        serves = f"{_driver_version()}serves CUDA up to {cuda // 1000}.{cuda % 1000 // 10}"
        yield Finding("Driver", serves) if cuda else Finding("Driver", "none", "skipped")
        yield _each_gpu(gpus, has_driver=bool(cuda))

    if torch.failure:
        yield Finding("torch", torch.failure, "failed")
    else:
        cuda = torch.value["cuda"]
        built = f"{torch.value['version']}, built {f'for CUDA {cuda}' if cuda else 'without CUDA'}"
        if gpus and not torch.value["gpus"]:
            fix = "Install a build of torch for a CUDA that the driver serves."
            yield Finding("torch", f"{built}, cannot use the GPUs. {fix}", "failed")
        else:
            yield Finding("torch", built)

    if not triton.failure:
        yield Finding("Triton", str(packages.version("triton")))
    elif gpus or packages.version("triton"):
        yield Finding("Triton", triton.failure, "failed")
    else:
        yield Finding("Triton", "not installed; only GPUs need it", "skipped")


def _each_gpu(gpus: list[tuple[str, int, int]], *, has_driver: bool) -> Finding:
    if not gpus:
        why_none = "the driver finds none" if has_driver else "there is no NVIDIA driver"
        if has_driver and (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            why_none = f"CUDA_VISIBLE_DEVICES is {listed!r}"
        return Finding("GPUs", f"No GPU is visible: {why_none}. The CPU will serve.", "warning")
    kinds = Counter(f"{name} (sm_{arch}, {gib(size)})" for name, arch, size in gpus)
    text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if min(arch for _, arch, _ in gpus) < OLDEST_ARCH:
        return Finding("GPUs", f"{text}. The kernels need sm_{OLDEST_ARCH} or later.", "failed")
    return Finding("GPUs", text)


def _driver_version() -> str:
    with suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip() + ", "
    return ""


def _nixl(imports: Imports, *, with_torch: bool) -> Finding:
    """Its Python package imports torch. Workers load only the native module."""
    native = imports.outcome(NIXL)
    failure = native.failure or (imports.outcome(_NIXL_PACKAGE).failure if with_torch else "")
    if disagreement := packages.nixl_disagreement():
        failure = f"{disagreement}\n{failure or packages.reinstall('nixl')}"
    if failure:
        return Finding("nixl", failure, "failed")
    return Finding("nixl", packages.nixl_versions())


def _transfer(timeout_s: float) -> Finding:
    """Alone, so that the other trials do not slow it."""
    if (outcome := Imports([_TRANSFER], timeout_s).outcome(_TRANSFER)).failure:
        return Finding("Transfer", outcome.failure, "failed")
    speed, size = outcome.value["bytes_per_s"] / 1e9, gib(outcome.value["bytes"])
    over = outcome.value["transport"]
    return Finding("Transfer", f"{speed:.1f} GB/s over {over}; {size} of host memory, checked")


def _redis(imports: Imports) -> Finding:
    if (outcome := imports.outcome(_REDIS)).failure:
        return Finding("Redis", outcome.failure, "failed")
    if outcome.value is None:
        text = "No redis-server or valkey-server was found. `serve` runs without one."
        return Finding("Redis", text, "warning")
    text = "{version} answers ({server})".format_map(outcome.value)
    if int(outcome.value["version"].partition(".")[0]) < _OLDEST_REDIS:
        return Finding("Redis", f"{text}, but {_OLDEST_REDIS}.0 or later is needed.", "failed")
    return Finding("Redis", text)


def _temp_folder() -> Finding:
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


def _has_ipc_lock() -> bool:
    effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(effective and int(effective[1], 16) & 1 << _CAP_IPC_LOCK)


def locked_memory(*, rdma: bool, may_exceed: bool) -> Finding:
    limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit_bytes == resource.RLIM_INFINITY:
        return Finding("Locked memory", "unlimited")
    if may_exceed:
        return Finding("Locked memory", "unlimited, through IPC_LOCK")
    if rdma and limit_bytes < _LEAST_LOCKED_BYTES:
        fix = "RDMA locks whole pools: use `ulimit -l unlimited`, or run as root with IPC_LOCK."
        return Finding("Locked memory", f"at most {gib(limit_bytes)}. {fix}", "warning")
    return Finding("Locked memory", f"at most {gib(limit_bytes)}, which limits only RDMA")
