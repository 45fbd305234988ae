"""Tries native libraries in a child process, and says which fails, how, and what to install.

This module and those that it imports use the standard library alone.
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
from kvrelay.preflight.environment.process_exit import Death, OomWatch, memory_verdict


@dataclass(frozen=True)
class Library:
    package: str  # as pip knows it, if installing it again could help
    module: str
    function: str = ""  # to call, once that is imported
    doing: str = ""

    def __str__(self) -> str:
        return self.doing or f"Importing {self.module}"


# The native libraries that every start needs.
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
)
TORCH = Library("torch", "torch")
TRITON = Library("triton", "triton")
NIXL = Library("nixl", "kvrelay.kvtransfer.nixl.probe", "load", "Importing nixl")


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    failure: str = ""
    trace: str = ""


class Imports:
    """Starts at once, and tries the libraries in order."""

    def __init__(self, libraries: Sequence[Library], timeout_s: float) -> None:
        self._pending, self._timeout_s = list(libraries), timeout_s
        self._outcomes: dict[Library, Outcome] = {}
        self._oom = OomWatch()
        self._child: subprocess.Popen[bytes] | None = None
        self._unread, self._output_read = b"", 0
        if libraries:
            self._start()

    def outcome(self, library: Library) -> Outcome:
        while library not in self._outcomes:
            self._listen()
        return self._outcomes[library]

    def require(self, *libraries: Library) -> None:
        """Waits for these, or for all. Raises StartError for the first that fails."""
        for library in libraries or (*self._outcomes, *self._pending):
            if (outcome := self.outcome(library)).failure:
                raise StartError(outcome.failure + _saved(outcome.trace))

    def _start(self) -> None:
        self._answers, writing = os.pipe()
        self._output = os.memfd_create("kvrelay-probe")
        self._output_read = 0
        targets = [f"{library.module}:{library.function}" for library in self._pending]
        command = [
            sys.executable,
            "-P",
            "-m",
            "kvrelay.preflight.environment.probe_process",
            str(writing),
        ]
        self._child = subprocess.Popen(
            [*command, str(self._timeout_s), *targets],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            pass_fds=[writing],
            start_new_session=True,  # Ctrl-C is no failure of an import
        )
        os.close(writing)
        atexit.register(_end, self._child)

    def _listen(self) -> None:
        if self._child is None:  # an earlier library ended it
            self._start()
        data = os.read(self._answers, 1 << 16)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for answer in map(json.loads, lines):
            library = self._pending.pop(0)
            self._outcomes[library] = Outcome(answer.get("value"))
            if "error" in answer:
                failure = _raised(library, answer["error"], answer["modules"])
                self._outcomes[library] = Outcome(None, failure, self._new_output())
        if not (data and self._pending):
            self._bury()

    def _bury(self) -> None:
        assert self._child
        death = Death(_end(self._child), self._new_output())
        if self._pending:
            library = self._pending.pop(0)
            self._outcomes[library] = Outcome(None, self._died(library, death), death.output)
        self._child = None
        os.close(self._output)
        os.close(self._answers)

    def _new_output(self) -> str:
        data = os.pread(self._output, 1 << 20, self._output_read)
        self._output_read += len(data)
        return data.decode(errors="replace")

    def _died(self, library: Library, death: Death) -> str:
        ending, fix = f"its process {death.ending}", packages.reinstall(library.package)
        if death.timed_out:
            ending = f"it hung for {self._timeout_s:g} s"
            fix = f"If it is only slow, raise --import-timeout. {fix}"
        return "\n".join([f"{library} failed: {ending}.", *death.details(self._oom), fix]).strip()


def _end(child: subprocess.Popen[bytes]) -> int:
    """And any process that it has started. Until it is waited for, its group's id stays its own."""
    if child.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    return child.wait()


def _raised(library: Library, error: str, modules: Sequence[str]) -> str:
    tops = [module.partition(".")[0] for module in modules]
    foreign = [top for top in tops if top not in ("", "__main__", "importlib", "kvrelay")]
    culprit = foreign[-1] if foreign else library.package
    own = culprit in (library.module, library.package) or not library.package
    inside = "" if own else f" in {culprit}"
    lines = [f"{library} failed{inside}: {error}", *memory_verdict(error)]
    if wanted := re.search(r"\b(lib(?:cudart|nvrtc|cublas\w*))\.so\.(\d+)", error):
        lines.append(packages.cuda_mismatch(culprit, int(wanted[2])))
    return "\n".join([*lines, packages.reinstall(library.package)]).strip()


def _saved(trace: str) -> str:
    if not trace:
        return ""
    try:
        descriptor, path = tempfile.mkstemp(prefix="kvrelay-", suffix=".log")
        os.close(descriptor)
        Path(path).write_text(trace)
    except OSError:
        return "\nThe full trace could not be saved. Set TMPDIR to a folder that takes it."
    return f"\nThe full trace: {path}"
