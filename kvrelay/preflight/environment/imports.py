"""Tries native libraries in a child process, and says which fails, how, and what to install.

A broken native library can abort or hang the process that imports it, so a child goes first. This
module and those that it imports use only the standard library, which works whatever else is broken.
"""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.errors import StartError
from kvrelay.preflight.environment import packages
from kvrelay.preflight.environment.process_exit import OomWatch, ProcessExit, memory_verdict

_PROBE_MODULE = "kvrelay.preflight.environment.probe_process"
_PIPE_READ_BYTES = 64 << 10
_MAX_OUTPUT_BYTES = 1 << 20
# A traceback passes through these packages on its way to the library that failed.
_NEVER_TO_BLAME = ("", "__main__", "importlib", "kvrelay")
_CUDA_LIBRARY = re.compile(r"\blib(?:cudart|nvrtc|cublas\w*)\.so\.(?P<major>\d+)")


@dataclass(frozen=True)
class Library:
    """Something to probe: a module to import and, optionally, one of its functions to call."""

    package: str  # as pip knows it, or "" if installing it again could not help
    module: str
    function: str = ""
    doing: str = ""  # what a message calls the probe, such as "Using Redis"

    def __str__(self) -> str:
        return self.doing or f"Importing {self.module}"


# These are the native libraries that every start needs.
CORE = (
    Library("pydantic-core", "pydantic_core"),
    Library("psutil", "psutil"),
    Library("tokenizers", "tokenizers"),
    Library("llguidance", "llguidance"),
    Library("httptools", "httptools"),
    Library("protobuf", "google.protobuf.descriptor_pool"),
    Library("grpcio", "grpc"),
    Library("uvloop", "uvloop"),
    Library("numpy", "numpy"),
    Library("xxhash", "xxhash"),
)
TORCH = Library("torch", "torch")
TRITON = Library("triton", "triton")
NIXL = Library("nixl", "kvrelay.kvtransfer.nixl.probe", function="load", doing="Importing nixl")
NIXL_AGENT = Library("nixl", NIXL.module, function="start_agent", doing="Starting NIXL")


@dataclass(frozen=True)
class ProbeOutcome:
    """The result of one probe."""

    value: Any = None  # what its function returned
    failure: str = ""  # a message for the user, if it failed
    trace: str = ""  # the child's output, if it failed


class ImportProbes:
    """Probes libraries in order, in a child that starts at once and runs beside the caller.

    If a library ends the child, a new child goes on with the rest.
    """

    def __init__(self, libraries: Sequence[Library], timeout_s: float) -> None:
        self._pending = list(libraries)
        self._timeout_s = timeout_s
        self._outcomes: dict[Library, ProbeOutcome] = {}
        self._oom = OomWatch()
        self._child = _ProbeProcess(libraries, timeout_s) if libraries else None

    def outcome(self, library: Library) -> ProbeOutcome:
        """Waits for one library's probe, and returns its result."""
        while library not in self._outcomes:
            self._collect_outcomes()
        return self._outcomes[library]

    def require(self, *libraries: Library) -> None:
        """Waits for these libraries, or for all, and raises StartError for the first that fails."""
        for library in libraries or (*self._outcomes, *self._pending):
            outcome = self.outcome(library)
            if outcome.failure:
                raise StartError(outcome.failure + _save_trace(outcome.trace))

    def _collect_outcomes(self) -> None:
        """Waits until the child reports something or ends."""
        if self._child is None:  # An earlier library ended the last child.
            self._child = _ProbeProcess(self._pending, self._timeout_s)
        child = self._child
        for report in child.read_reports():
            library = self._pending.pop(0)
            if "error" in report:
                failure = _describe_error(library, report["error"], report["modules"])
                self._outcomes[library] = ProbeOutcome(failure=failure, trace=child.new_output())
            else:
                self._outcomes[library] = ProbeOutcome(value=report["value"])
        if self._pending and not child.has_ended:
            return

        process_exit = child.close()
        self._child = None
        if self._pending:
            library = self._pending.pop(0)  # The child ended while it was probing this one.
            failure = self._describe_exit(library, process_exit)
            self._outcomes[library] = ProbeOutcome(failure=failure, trace=process_exit.output)

    def _describe_exit(self, library: Library, process_exit: ProcessExit) -> str:
        ending = f"its process {process_exit.ending}"
        fix = packages.reinstall(library.package)
        if process_exit.timed_out:
            ending = f"it hung for {self._timeout_s:g} s"
            fix = f"If it is only slow, raise --import-timeout. {fix}"
        lines = [f"{library} failed: {ending}.", *process_exit.details(self._oom), fix]
        return "\n".join(lines).strip()


class _ProbeProcess:
    """A running `probe_process`, with the pipe of its reports and the file of its output."""

    def __init__(self, libraries: Sequence[Library], timeout_s: float) -> None:
        self.has_ended = False
        self._reports_fd, child_fd = os.pipe()
        self._partial_report = b""
        self._output_fd = os.memfd_create("kvrelay-probe")
        self._output_offset = 0
        targets = [f"{library.module}:{library.function}" for library in libraries]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", _PROBE_MODULE, str(child_fd), str(timeout_s), *targets],
            stdin=subprocess.DEVNULL,
            stdout=self._output_fd,
            stderr=subprocess.STDOUT,
            pass_fds=[child_fd],
            start_new_session=True,  # Otherwise Ctrl-C would look like a failed import.
        )
        os.close(child_fd)
        atexit.register(self._kill)

    def read_reports(self) -> list[dict[str, Any]]:
        """Blocks until the child writes or ends, and returns the reports that are now complete."""
        data = os.read(self._reports_fd, _PIPE_READ_BYTES)
        self.has_ended = not data
        *lines, self._partial_report = (self._partial_report + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def new_output(self) -> str:
        """Returns what the child has printed since the last call."""
        data = os.pread(self._output_fd, _MAX_OUTPUT_BYTES, self._output_offset)
        self._output_offset += len(data)
        return data.decode(errors="replace")

    def close(self) -> ProcessExit:
        """Ends the child if it still runs, and returns how it ended."""
        process_exit = ProcessExit(self._kill(), self.new_output())
        os.close(self._output_fd)
        os.close(self._reports_fd)
        return process_exit

    def _kill(self) -> int:
        """Kills the child and any process that it started, and returns its status."""
        # Once the child has been waited for, its group's id may belong to another process.
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()


def _describe_error(library: Library, error: str, modules: Sequence[str]) -> str:
    """Returns the message for a probe that raised. `modules` are those of its traceback."""
    traceback_packages = [module.partition(".")[0] for module in modules]
    suspects = [package for package in traceback_packages if package not in _NEVER_TO_BLAME]
    culprit = suspects[-1] if suspects else library.package
    blames_dependency = library.package and culprit not in (library.module, library.package)
    location = f" in {culprit}" if blames_dependency else ""

    lines = [f"{library} failed{location}: {error}", *memory_verdict(error)]
    if cuda_library := _CUDA_LIBRARY.search(error):
        lines.append(packages.cuda_mismatch(culprit, int(cuda_library["major"])))
    lines.append(packages.reinstall(library.package))
    return "\n".join(lines).strip()


def _save_trace(trace: str) -> str:
    """Saves a trace in a temporary file, and returns a line to append that says where."""
    if not trace:
        return ""
    try:
        fd, path = tempfile.mkstemp(prefix="kvrelay-", suffix=".log")
        os.close(fd)
        Path(path).write_text(trace)
    except OSError:
        return "\nThe full trace could not be saved. Set TMPDIR to a folder that takes it."
    return f"\nThe full trace: {path}"
