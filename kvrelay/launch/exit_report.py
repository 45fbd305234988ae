"""Says why a child process ended."""

import re
import subprocess
from pathlib import Path

from kvrelay.preflight.environment.process_exit import OomWatch, ProcessExit, memory_verdict

_CAUSE_LINES_SHOWN = 12
_FATAL_LOG = re.compile(r"^kvrelay: (.*)", re.MULTILINE | re.DOTALL)
_oom_watch = OomWatch()  # It counts the kernel's kills from the supervisor's start.


def exit_report(
    name: str, process: subprocess.Popen[bytes], cause: str, output: str, log: Path | None
) -> str:
    """Returns a few lines for the user. `cause` is what the child reported, if anything."""
    ending = ProcessExit(process.wait(), output)
    if not cause and ending.status == 1:  # The child may have failed before it could report.
        cause = "".join(_FATAL_LOG.findall(ending.output))
    if cause:
        lines = f"{name} failed: {cause}".splitlines()[:_CAUSE_LINES_SHOWN]
        # A worker's other ranks write to its log, and one that crashes leaves a stack dump there.
        has_stack_dump = bool(ending.place)
        lines += ending.details(_oom_watch) if has_stack_dump else memory_verdict(cause)
    else:
        lines = [f"{name} (pid {process.pid}) {ending.ending}.", *ending.details(_oom_watch)]
    if log:
        lines.append(f"Its log: {log}")
    return "\n".join(lines)
