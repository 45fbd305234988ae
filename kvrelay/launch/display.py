"""What `kvrelay serve` shows while it starts."""

import json
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn

from kvrelay.launch.supervisor import Child

_LOGGED_PERCENT_STEP = 50


class Display:
    """Shows progress bars on a terminal, and a few plain lines in a log."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        columns = ("{task.description}", BarColumn(), TaskProgressColumn(), "{task.fields[stage]}")
        self._progress = Progress(*columns, console=self._console, transient=True)
        self._bars: dict[Child, TaskID] = {}
        self._start_warnings: set[str] = set()

    def say(self, line: str) -> None:
        with suppress(OSError):  # The output may go to a disk that is full.
            self._console.print(line, emoji=False)

    def start_progress(self, workers: Sequence[Child]) -> None:
        self._bars = {worker: self._progress.add_task(worker.name, stage="") for worker in workers}
        if self._console.is_terminal:
            self._progress.start()

    def stop_progress(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def on_event(self, child: Child, kind: str, text: str) -> None:
        if kind in ("tuned", "loaded"):
            self._show_progress(child, kind, percent=int(text))
        elif kind == "warning":
            self._show_warning(child, text)

    def _show_progress(self, worker: Child, stage: str, percent: int) -> None:
        """A worker has one bar, which starts again with each stage."""
        bar = self._bars[worker]
        task = self._progress.tasks[bar]
        if task.fields["stage"] != stage:
            self._progress.reset(bar, stage=stage)
        percent_before = int(task.completed)
        self._progress.update(bar, completed=percent)
        passed_a_step = percent // _LOGGED_PERCENT_STEP > percent_before // _LOGGED_PERCENT_STEP
        if passed_a_step and not self._console.is_terminal:
            self.say(f"  {worker.name}: {percent}% {stage}")

    def _show_warning(self, child: Child, text: str) -> None:
        is_first_start = not child.address
        if is_first_start:
            # Workers start alike, and so warn alike. Once is enough.
            if text in self._start_warnings:
                return
            self._start_warnings.add(text)
        self.say(f"{child.name}: {text}")


def ready_summary(
    model: str, facts: Mapping[str, str], url: str, *, has_chat_template: bool, needs_key: bool
) -> str:
    """Returns the facts about a cluster that is ready, and a command with which to try it."""
    lines = ["", f"kvrelay is ready: {model}"]
    lines += [f"  {label:<11}{text}" for label, text in facts.items()]
    lines += ["", "Try it (Ctrl-C stops the server):"]

    request: dict[str, object] = {"model": model}
    if has_chat_template:
        route = "/v1/chat/completions"
        request["messages"] = [{"role": "user", "content": "What is the capital of France?"}]
    else:
        route = "/v1/completions"
        request["prompt"] = "The capital of France is"
    request["max_tokens"] = 64
    headers = "-H 'Content-Type: application/json'"
    if needs_key:
        headers += ' -H "Authorization: Bearer $KVRELAY_API_KEY"'
    lines.append(f"  curl {url}{route} {headers} -d {shlex.quote(json.dumps(request))}")
    return "\n".join(lines)
