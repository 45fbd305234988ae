"""What a batch shows on standard error: a bar or occasional lines, and then a summary."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from http import HTTPStatus

from rich import progress
from rich.console import Console

from kvrelay.batch.rows import Row

_PLAIN_LINE_INTERVAL_S = 10.0
_MAX_SHOWN_ERRORS = 5
_MAX_SHOWN_CHARS = 300


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A batch goes on when nobody reads its messages. rich would exit."""
        self.quiet = True


class Progress:
    """Counts the rows, and shows how far the batch is."""

    def __init__(self) -> None:
        self.total = 0
        self.earlier_answers = 0
        self.new_answers = 0
        self.errors = 0
        self.server_failures = 0  # These are the errors for which the line is not to blame.
        self._first_errors: list[tuple[int, str]] = []
        self._began_s = time.monotonic()
        self._shown_at_s = self._began_s
        self._console = _Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._bar = progress.Progress(
            "Running batch",
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            "{task.fields[errors]}",
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", start=False, errors="")

    @property
    def answers(self) -> int:
        return self.earlier_answers + self.new_answers

    @property
    def rows(self) -> int:
        return self.answers + self.errors

    def say(self, line: str) -> None:
        # A message may quote a server, whose control characters could drive the terminal.
        printable = "".join(char if char.isprintable() else " " for char in line)
        with suppress(OSError):  # Standard error may go to a disk that is full.
            self._console.print(printable, emoji=False)

    @contextmanager
    def running(self, *, with_bar: bool) -> Iterator[None]:
        self._began_s = time.monotonic()
        self._shown_at_s = self._began_s
        self._bar.reset(self._task, total=self.total, completed=self.rows, errors="")
        if with_bar and self._console.is_interactive:
            self._bar.start()
        try:
            yield
        finally:
            if self._bar.live.is_started:
                with suppress(OSError):  # The terminal may be gone.
                    self._bar.stop()

    def count(self, row: Row) -> None:
        if row.error is None:
            self.new_answers += 1
        else:
            self.errors += 1
            was_full = row.status == HTTPStatus.TOO_MANY_REQUESTS
            if was_full or row.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                self.server_failures += 1
            shown = (row.line, row.error[:_MAX_SHOWN_CHARS])
            self._first_errors = sorted([*self._first_errors, shown])[:_MAX_SHOWN_ERRORS]
        errors = counted(self.errors, "error") if self.errors else ""
        self._bar.update(self._task, completed=self.rows, errors=errors)

    def tick(self) -> None:
        """Writes a line now and then, if there is no bar."""
        now_s = time.monotonic()
        if self._bar.live.is_started or now_s - self._shown_at_s < _PLAIN_LINE_INTERVAL_S:
            return
        self._shown_at_s = now_s
        self.say(
            f"{self.rows:,} of {counted(self.total, 'row')} ({self.rows / self.total:.0%}), "
            f"{counted(self.errors, 'error')}, after {self._elapsed()}"
        )

    def summarize(self, output_name: str) -> None:
        earlier = f" ({self.earlier_answers:,} from earlier runs)" if self.earlier_answers else ""
        self.say(
            f"Finished in {self._elapsed()}. {output_name} has "
            f"{counted(self.answers, 'answer')}{earlier} and {counted(self.errors, 'error')}."
        )
        for _, message in self._first_errors:
            self.say(f"  {message}")
        if hidden := self.errors - len(self._first_errors):
            self.say(f"  and {hidden:,} more")

    def _elapsed(self) -> timedelta:
        return timedelta(seconds=round(time.monotonic() - self._began_s))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
