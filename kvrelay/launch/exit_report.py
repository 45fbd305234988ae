"""Says why a child process ended."""

import re
import subprocess
from pathlib import Path

from kvrelay.preflight.environment.process_exit import Death, OomWatch, memory_verdict

_CAUSE_LINES_SHOWN = 12
_oom = OomWatch()  # counts from the supervisor's start


def exit_report(
    name: str, process: subprocess.Popen[bytes], cause: str, output: str, log: Path
) -> str:
    """`cause` is what the child said of its failure, if anything."""
    death = Death(process.wait(), output)
    if not cause and death.status == 1:  # it may have failed before it could report
        cause = "".join(re.findall(r"^kvrelay: (.*)", death.output, re.MULTILINE | re.DOTALL))
    if cause:
        lines = f"{name} failed: {cause}".splitlines()[:_CAUSE_LINES_SHOWN]
        # A worker's other ranks write to its log, and one that crashes leaves a dump there.
        lines += death.details(_oom) if death.place else memory_verdict(cause)
    else:
        lines = [f"{name} (pid {process.pid}) {death.ending}.", *death.details(_oom)]
    return "\n".join([*lines, f"Its log: {log}"])
