"""`kvrelay doctor`: is this environment sound?

Native libraries are tried in child processes, so that a broken one cannot end the examination.
This module must import without pydantic, because it also reports that pydantic is broken.
"""

import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn
from urllib.parse import unquote

from kvrelay.gpucheck.parts import PARTS
from kvrelay.gpucheck.report import run_parts, select_parts, unusable_gpu
from kvrelay.launch.redis_probe import REDIS_PROBE, redis_finding
from kvrelay.preflight.environment import findings
from kvrelay.preflight.environment.findings import Finding, locked_memory, shared_memory
from kvrelay.preflight.environment.imports import CORE, NIXL, TRITON, ImportProbes

if TYPE_CHECKING:
    from kvrelay.config.commands import DoctorConfig

_STATUS_WIDTH = 9
_NAME_WIDTH = 15
_SHORTEST_HIDDEN_SECRET = 6  # A shorter one would match innocent text.


def doctor(config: "DoctorConfig") -> NoReturn:
    # The Redis probe reads its URL from the environment, and the report hides what is there.
    os.environ.update(config.secret_environment())
    found = _examine_with_gpu(config) if config.gpu else _examine(config.import_timeout)
    report_and_exit(found, as_json=config.as_json)


def report_and_exit(found: Iterable[Finding], *, as_json: bool) -> NoReturn:
    """Prints the findings, as text each one as it comes. Exits with 1 if any has failed."""
    reported = []
    for finding in found:
        finding = replace(finding, detail=_without_secrets(finding.detail))
        reported.append(finding)
        if not as_json:
            _print_finding(finding)

    failed = [finding for finding in reported if finding.status == "failed"]
    if as_json:
        report = {
            "ok": not failed,
            "problems": [finding.detail for finding in failed],
            "checks": [asdict(finding) for finding in reported],
        }
        print(json.dumps(report, indent=2))
    elif failed:
        print(f"\nFailed: {', '.join(finding.name for finding in failed)}.")
    else:
        print("\nNothing failed.")
    sys.exit(1 if failed else 0)


def _examine(timeout_s: float) -> Iterator[Finding]:
    """Yields the findings in the order of the report."""
    # Workers on the CPU run without torch, so their libraries are tried without it too.
    cpu_probes = ImportProbes([*CORE, findings.CPU_KERNELS_PROBE, REDIS_PROBE], timeout_s)
    gpu_probes = ImportProbes([findings.DRIVER_PROBE, findings.TORCH_PROBE, TRITON], timeout_s)
    yield from findings.versions()

    libraries = findings.core_libraries(cpu_probes)
    has_libraries = libraries.status == "ok"
    yield libraries
    if has_libraries:
        yield findings.cpu_kernels(cpu_probes)
    else:
        yield Finding("CPU kernels", "needs the libraries", "skipped")
    yield from findings.gpu_stack(gpu_probes)

    has_torch = not gpu_probes.outcome(findings.TORCH_PROBE).failure
    # The Python package of NIXL imports torch. Workers load only its native module.
    nixl_libraries = [NIXL, findings.NIXL_PACKAGE] if has_torch else [NIXL]
    nixl_probes = ImportProbes(nixl_libraries, timeout_s)
    yield findings.nixl(nixl_probes, nixl_libraries)
    if not has_libraries:
        yield Finding("Transfer", "needs the libraries", "skipped")
    elif nixl_probes.outcome(NIXL).failure:
        yield Finding("Transfer", "needs nixl", "skipped")
    else:
        yield findings.transfer(timeout_s)

    yield redis_finding(cpu_probes)
    yield findings.memory_and_cpus()
    yield findings.temp_space()
    yield shared_memory(Path("/dev/shm"), gpus=len(findings.driver_gpus(gpu_probes)))
    yield locked_memory(rdma=Path("/dev/infiniband").exists(), may_exceed=findings.has_ipc_lock())
    yield findings.settings()


def _examine_with_gpu(config: "DoctorConfig") -> Iterator[Finding]:
    started_s = time.monotonic()
    interpreted = config.gpu_interpreter
    parts = select_parts(PARTS, config.gpu_parts, interpreted=interpreted)
    if not interpreted and (problem := unusable_gpu(config.import_timeout)):
        yield from findings.versions()
        yield problem
        return
    yield from _examine(config.import_timeout)
    yield from run_parts(parts, interpreted=interpreted, started_s=started_s)


def _print_finding(finding: Finding) -> None:
    indent = " " * (_STATUS_WIDTH + _NAME_WIDTH)
    detail = finding.detail.replace("\n", "\n" + indent)
    print(f"{finding.status:<{_STATUS_WIDTH}}{finding.name:<{_NAME_WIDTH}}{detail}", flush=True)


def _without_secrets(text: str) -> str:
    """Hides secrets and the user's home folder. A library may quote anything in its errors."""
    for secret in sorted(_secrets_in_environment(), key=len, reverse=True):
        if len(secret) >= _SHORTEST_HIDDEN_SECRET:
            text = text.replace(secret, "***")
    text = re.sub(r"://[^/\s]*@", "://***@", text)
    home = os.environ.get("HOME", "").rstrip("/")
    return text.replace(f"{home}/", "~/") if home else text


def _secrets_in_environment() -> set[str]:
    """Returns the secret variables' values, each of their lines, and the passwords in URLs."""
    secrets = set()
    for name, value in os.environ.items():
        if not findings.is_secret_variable(name):
            continue
        secrets.add(value)
        for line in value.splitlines():
            secrets.add(line)
            if url := re.search(r"://[^:/]*:(?P<password>.+)@", line):
                secrets.add(url["password"])
                secrets.add(unquote(url["password"]))
    return secrets
