"""The last words of a process that fails."""

import os
from contextlib import suppress
from pathlib import Path

REPORT_FD_VARIABLE = "KVRELAY_REPORT_FD"  # the pipe on which a child reports to `serve`
_LOG_VARIABLE = "KVRELAY_TERMINATION_LOG"
_KUBERNETES_LOG = "/dev/termination-log"
_KUBERNETES_BYTES = 4096  # of a longer file it keeps the end, and the cause comes first


def write_termination_log(message: str) -> None:
    """Where `kubectl describe pod` finds it. Kubernetes makes the file, and nothing else should."""
    path = Path(os.environ.get(_LOG_VARIABLE) or _KUBERNETES_LOG)
    with suppress(OSError):
        if path.is_file():
            path.write_bytes(f"{message}\n".encode(errors="replace")[:_KUBERNETES_BYTES])


def root_cause(error: BaseException | None) -> str:
    """The first error in a chain of them, then the last if that is another."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        else:
            chain.append(error)
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if not chain:
        return "an unknown error"
    last, first = (_one_line(chain[index]) for index in (0, -1))
    return first if len(chain) == 1 else f"{first} (which led to {last})"


def _one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:500]}".removesuffix(": ")
