"""Words the cause of a process's failure, and leaves it where Kubernetes looks for it."""

import os
from contextlib import suppress
from pathlib import Path

REPORT_FD_VARIABLE = "KVRELAY_REPORT_FD"  # names the pipe on which a child reports to `serve`
_TERMINATION_LOG_VARIABLE = "KVRELAY_TERMINATION_LOG"
_KUBERNETES_LOG = "/dev/termination-log"
# Of a longer file Kubernetes keeps only the end, and the cause is at the start.
_MAX_LOG_BYTES = 4096
_MAX_ERROR_CHARS = 500


def write_termination_log(message: str) -> None:
    """Writes the message where `kubectl describe pod` shows it, if that file exists.

    Kubernetes creates the file. Anywhere else, there should be none.
    """
    path = Path(os.environ.get(_TERMINATION_LOG_VARIABLE) or _KUBERNETES_LOG)
    with suppress(OSError):
        if path.is_file():
            path.write_bytes(f"{message}\n".encode(errors="replace")[:_MAX_LOG_BYTES])


def root_cause(error: BaseException | None) -> str:
    """Returns one line with the error that began a chain, and the error that it led to."""
    chain = _chain_of_causes(error)
    if not chain:
        return "an unknown error"
    root = _one_line(chain[-1])
    if len(chain) == 1:
        return root
    return f"{root} (which led to {_one_line(chain[0])})"


def _chain_of_causes(error: BaseException | None) -> list[BaseException]:
    """Returns the error, then its cause, and so on. A group stands for its first error."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        else:
            chain.append(error)
            context = None if error.__suppress_context__ else error.__context__
            error = error.__cause__ or context
    return chain


def _one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())[:_MAX_ERROR_CHARS]
    name = type(error).__name__
    return f"{name}: {text}" if text else name
