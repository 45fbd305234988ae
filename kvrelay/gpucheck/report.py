"""Runs each part in a process of its own, because one bad access ends a whole CUDA context."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict

from kvrelay.errors import StartError
from kvrelay.gpucheck.parts import Part
from kvrelay.preflight.environment.findings import Finding
from kvrelay.preflight.environment.imports import ImportProbes, Library
from kvrelay.preflight.environment.process_exit import OomWatch, ProcessExit

INTERPRETER = "interpreter"
EXPLAINED_STATUS = 77  # A part has failed, and the end of its report says why.

# On a GPU, the checks end this long after the start, and the timed parts by the second limit.
CHECKS_LIMIT_S = 230.0
TOTAL_LIMIT_S = 450.0
_INTERPRETER_SLOWDOWN = 4
_MAX_PROCESSES = 16  # Each has a CUDA context, which takes GPU memory.
_CUDA_PROBE = Library("", "kvrelay.kernels.choice", "why_no_cuda", "Asking the NVIDIA driver")


def unusable_gpu(timeout_s: float) -> Finding | None:
    """Returns why the parts cannot run on a GPU, if they cannot. This imports no torch."""
    outcome = ImportProbes([_CUDA_PROBE], timeout_s).outcome(_CUDA_PROBE)
    if outcome.failure:
        return Finding("GPU", outcome.failure, "failed")
    if outcome.value:
        return Finding("GPU", f"The GPU cannot be used: {outcome.value}.", "failed")
    return None


def select_parts(
    parts: Mapping[str, Part], names: Sequence[str], *, interpreted: bool
) -> dict[str, Part]:
    """Returns the parts that are named, or by default all that suit the hardware."""
    if unknown := [name for name in names if name not in parts]:
        raise StartError(f"There is no part {unknown[0]}. There are: {', '.join(parts)}.")
    if names:
        return {name: parts[name] for name in names}
    return {name: part for name, part in parts.items() if not (interpreted and part.needs_gpu)}


def run_parts(
    parts: Mapping[str, Part], *, interpreted: bool, started_s: float
) -> Iterator[Finding]:
    """Yields a finding for each part. The time limits count from `started_s`, a monotonic time."""
    if interpreted:
        notice = "The parts ran on the CPU, at small sizes. That says nothing about a GPU."
        yield Finding("Interpreter", notice, "warning")
    slowdown = _INTERPRETER_SLOWDOWN if interpreted else 1
    checks_deadline_s = started_s + slowdown * CHECKS_LIMIT_S
    deadline_s = started_s + slowdown * TOTAL_LIMIT_S

    processes = _PartProcesses(INTERPRETER if interpreted else "gpu")
    # The checks spend most of their time compiling, so they run one to a core.
    pool = ThreadPoolExecutor(min(_MAX_PROCESSES, len(os.sched_getaffinity(0))))
    try:
        checks = [
            pool.submit(processes.run, name, part, checks_deadline_s)
            for name, part in parts.items()
            if not part.is_timed
        ]
        for check in checks:
            yield check.result()
        for name, part in parts.items():
            if part.is_timed:
                yield pool.submit(processes.run, name, part, deadline_s).result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        processes.stop()


class _PartProcesses:
    """Starts the parts' processes, and ends those that are left if the report is interrupted."""

    def __init__(self, hardware: str) -> None:
        self._hardware = hardware
        self._oom = OomWatch()
        self._lock = threading.Lock()
        self._started: list[subprocess.Popen[str]] = []
        self._is_stopped = False

    def run(self, name: str, part: Part, deadline_s: float) -> Finding:
        started_s = time.monotonic()
        with self._lock:
            if self._is_stopped or started_s >= deadline_s:
                return Finding(name, "Not run: the other parts took all the time.", "failed")
            process = self._start(part)
        try:
            report, log = process.communicate(timeout=deadline_s - started_s)
            problems = self._describe_crash(ProcessExit(process.returncode, log))
        except subprocess.TimeoutExpired:
            _kill_with_children(process)
            report, _ = process.communicate()
            problems = ["It ran out of time. Kernels stay compiled, so another run gets further."]

        first_line, *other_lines = [*report.splitlines(), *problems] or ["It reported nothing."]
        lines = [f"{first_line} ({time.monotonic() - started_s:.0f} s)", *other_lines]
        return Finding(name, "\n".join(lines), "ok" if process.returncode == 0 else "failed")

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            for process in self._started:
                if process.returncode is None:
                    _kill_with_children(process)

    def _start(self, part: Part) -> "subprocess.Popen[str]":
        # -P keeps the current folder off the path, so that the child checks this same kvrelay.
        command = [sys.executable, "-P", "-m", "kvrelay.gpucheck"]
        process = subprocess.Popen(
            [*command, json.dumps(asdict(part)), self._hardware],
            env={"OMP_NUM_THREADS": "1", **os.environ, "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._started.append(process)
        return process

    def _describe_crash(self, exit: ProcessExit) -> list[str]:
        if exit.status in (0, EXPLAINED_STATUS):
            return []
        return [f"Its process {exit.ending}.", *exit.details(self._oom)]


def _kill_with_children(process: "subprocess.Popen[str]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
