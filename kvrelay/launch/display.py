"""What `kvrelay serve` shows while it starts."""

import json
import shlex
from collections.abc import Mapping
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn

from kvrelay.launch.supervisor import Child


class Display:
    """Bars on a terminal, and a few plain lines in a log."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        columns = ("{task.description}", BarColumn(), TaskProgressColumn())
        self._progress = Progress(*columns, console=self._console, transient=True)
        self._bars: dict[Child, TaskID] = {}
        self._said: set[str] = set()

    def say(self, line: str) -> None:
        with suppress(OSError):  # the output may go to a disk that is full
            self._console.print(line, emoji=False)

    def loading(self, workers: list[Child]) -> None:
        self._bars = {worker: self._progress.add_task(worker.name) for worker in workers}
        if self._console.is_terminal:
            self._progress.start()

    def loaded(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def on_event(self, child: Child, kind: str, text: str) -> None:
        if kind == "progress":
            before = int(self._progress.tasks[self._bars[child]].completed)
            self._progress.update(self._bars[child], completed=int(text))
            if not self._console.is_terminal and int(text) // 50 > before // 50:
                self.say(f"  {child.name}: {text}% loaded")
        elif kind == "warning" and (child.address or text not in self._said):
            if not child.address:  # workers start alike, and so warn alike
                self._said.add(text)
            self.say(f"{child.name}: {text}")


def summary(
    model: str, facts: Mapping[str, str], http: str, *, chat: bool, keyed: bool = False
) -> str:
    route = "chat/completions" if chat else "completions"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = {"messages": messages} if chat else {"prompt": "The capital of France is"}
    request = {"model": model, **prompt, "max_tokens": 64}
    return "\n".join(
        [
            f"\nkvrelay is ready: {model}",
            *(f"  {label:<11}{text}" for label, text in facts.items()),
            "\nTry it (Ctrl-C stops the server):",
            f"  curl {http}/v1/{route} -H 'Content-Type: application/json' "
            + ('-H "Authorization: Bearer $KVRELAY_API_KEY" ' if keyed else "")
            + f"-d {shlex.quote(json.dumps(request))}",
        ]
    )
