"""Works out why a child process ended, from its status, its output and the kernel's counters."""

import re
import resource
import signal
from dataclasses import dataclass
from pathlib import Path

from kvrelay.preflight.memory.host import gib, host_memory, oom_kills

_LINES_SHOWN = 4
_MAX_LINE_CHARS = 300
# faulthandler begins its dump of the stack in one of these ways, after a crash or a timeout.
_DUMP_START = re.compile(r"^(?:Fatal Python error: |Timeout \(\d+:)", re.MULTILINE)
_DUMP_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_BLAMES_MEMORY = re.compile(r"bad_alloc|MemoryError|Cannot allocate memory")
_ULIMIT_OPTIONS = {resource.RLIMIT_AS: "-v", resource.RLIMIT_DATA: "-d"}


class OomWatch:
    """Tells the kernel's out-of-memory kills from other SIGKILLs, by the kernel's count of them.

    It must be created before the children that it is asked about.
    """

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._kills_accounted_for = oom_kills(root)

    def verdict(self) -> str:
        """Says who sent a child's SIGKILL. Each kill that the kernel counts explains one exit."""
        kills = oom_kills(self._root)
        if kills is None or self._kills_accounted_for is None:
            return "If nobody sent that, the kernel did, for lack of memory."
        if kills <= self._kills_accounted_for:
            return "The kernel counts no out-of-memory kill, so another process sent it."
        self._kills_accounted_for += 1
        return (
            f"The kernel killed it for lack of memory: {host_memory(self._root)}. "
            "Give it more, or lower --kv-cache-tokens. `kvrelay plan` shows what it needs."
        )


@dataclass(frozen=True)
class ProcessExit:
    """How a child process ended."""

    status: int  # as subprocess gives it: negative for a signal
    output: str  # its standard output and error

    @property
    def ending(self) -> str:
        """The end of a sentence about the process, such as "was killed by SIGSEGV"."""
        if self.status >= 0:
            return f"exited with status {self.status}"
        signal_number = -self.status
        try:
            return f"was killed by {signal.Signals(signal_number).name}"
        except ValueError:  # Most real-time signals have no name.
            return f"was killed by {signal_number}"

    @property
    def timed_out(self) -> bool:
        """Whether faulthandler's timer ended the process."""
        return self.status == 1 and self._stack_dump.startswith("Timeout")

    @property
    def place(self) -> str:
        """What Python was running, according to faulthandler's dump. It is "" without a dump."""
        main_thread = self._stack_dump.rpartition("most recent call first")[2]
        for path, line, function in _DUMP_FRAME.findall(main_thread):
            is_import_machinery = path.startswith("<") or "/importlib/" in path
            if not is_import_machinery:
                doing = "the import of " if function == "<module>" else f"{function}() in "
                return f"{doing}{path}, line {line}"
        return ""

    def details(self, oom: OomWatch) -> list[str]:
        """Returns the lines that follow `ending` in a report: the last output, and its meaning."""
        if self.status == -signal.SIGKILL:
            return [oom.verdict()]
        last_lines = self._last_lines()
        details = [f"  {line}" for line in last_lines]
        if self.place:
            details.append(f"It was in {self.place}.")
        return details + memory_verdict("\n".join(last_lines))

    def _last_lines(self) -> list[str]:
        """Returns the last lines that the process wrote itself, without its routine logging."""
        own_output = self.output.removesuffix(self._stack_dump)
        lines = [line.strip() for line in own_output.splitlines() if " INFO " not in line]
        shortened = [line[:_MAX_LINE_CHARS] for line in lines if line]
        return shortened[-_LINES_SHOWN:]

    @property
    def _stack_dump(self) -> str:
        start = _DUMP_START.search(self.output)
        return self.output[start.start() :] if start else ""


def memory_verdict(message: str) -> list[str]:
    """Returns a line on whether memory was really short, if an ended child's message blames it."""
    if not _BLAMES_MEMORY.search(message):
        return []
    for limit, option in _ULIMIT_OPTIONS.items():
        soft_limit, _ = resource.getrlimit(limit)
        if soft_limit != resource.RLIM_INFINITY:
            return [f"Memory may have been short: `ulimit {option}` allows only {gib(soft_limit)}."]
    peak_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    peak_bytes = peak_kib * 1024
    memory = host_memory()
    was_short = peak_bytes > memory.usable_bytes / 2
    verdict = "Memory was short" if was_short else "Memory was not short"
    return [f"{verdict}: it held at most {gib(peak_bytes)}, and {memory}."]
