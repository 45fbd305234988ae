"""Why a child process ended, from its status, its output and the kernel's counters."""

import re
import resource
import signal
from dataclasses import dataclass
from pathlib import Path

from kvrelay.preflight.memory.host import gib, host_memory, oom_kills

_LINES_SHOWN = 4
_DUMP = re.compile(r"^(?:Fatal Python error: |Timeout \(\d+:)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_BLAMES_MEMORY = re.compile(r"bad_alloc|MemoryError|Cannot allocate memory")


class OomWatch:
    """Tells the kernel's kills for lack of memory from other SIGKILLs."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root, self._explained = root, oom_kills(root)

    def verdict(self) -> str:
        """For a child that SIGKILL has ended. Each kill that was counted explains one death."""
        kills = oom_kills(self._root)
        if kills is None or self._explained is None:
            return "If nobody sent that, the kernel did, for lack of memory."
        if kills <= self._explained:
            return "The kernel counts no out-of-memory kill, so another process sent it."
        self._explained += 1
        return (
            f"The kernel killed it for lack of memory: {host_memory(self._root)}. "
            "Give it more, or lower --kv-cache-tokens. `kvrelay plan` shows what it needs."
        )


@dataclass(frozen=True)
class Death:
    status: int  # as subprocess gives it
    output: str

    @property
    def ending(self) -> str:
        if self.status >= 0:
            return f"exited with status {self.status}"
        known = -self.status in set(signal.Signals)
        return f"was killed by {signal.Signals(-self.status).name if known else -self.status}"

    @property
    def timed_out(self) -> bool:
        return self.status == 1 and self._parts[1].startswith("Timeout")

    @property
    def place(self) -> str:
        """What Python was running, by faulthandler's dump. Empty if there is none."""
        main_thread = self._parts[1].rpartition("most recent call first")[2]
        for path, line, function in _FRAME.findall(main_thread):
            if not path.startswith("<") and "/importlib/" not in path:
                doing = "the import of " if function == "<module>" else f"{function}() in "
                return f"{doing}{path}, line {line}"
        return ""

    def details(self, oom: OomWatch) -> list[str]:
        said = [line.strip() for line in self._parts[0].splitlines() if " INFO " not in line]
        if self.status == -signal.SIGKILL:
            return [oom.verdict()]
        last = [line[:300] for line in said if line][-_LINES_SHOWN:]
        lines = [f"  {line}" for line in last]
        lines += [f"It was in {self.place}."] if self.place else []
        return lines + memory_verdict("\n".join(last))

    @property
    def _parts(self) -> tuple[str, str]:
        """What it wrote itself, and the dump."""
        dump = _DUMP.search(self.output)
        return (
            (self.output[: dump.start()], self.output[dump.start() :])
            if dump
            else (self.output, "")
        )


def memory_verdict(said: str) -> list[str]:
    """Whether a child that has ended was right to blame memory, if it did."""
    if not _BLAMES_MEMORY.search(said):
        return []
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    for kind, option in ((resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            return [f"Memory may have been short: `ulimit {option}` allows only {gib(limit)}."]
    memory = host_memory()
    short = "Memory was short" if 2 * peak_bytes > memory.usable_bytes else "Memory was not short"
    return [f"{short}: it held at most {gib(peak_bytes)}, and {memory}."]
