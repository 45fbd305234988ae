"""Runs a real worker that holds replies at a chosen token, so that a fault can fall exactly there.

A reply that is held gets no further token on this worker, and keeps its pages until it is
cancelled. So it can end only by being resumed, and its pages come back only if the worker lets go.
"""

import runpy
import sys
from contextlib import contextmanager
from pathlib import Path

_LIMIT_FILE = "hold-at"
_COUNT_FILE = "held"  # It has a byte for each reply that has been held.


class Hold:
    """The test's side. `program` stands in for `kvrelay` in a worker's command, or `serve`'s."""

    def __init__(self, folder):
        self._folder = folder
        self.program = [sys.executable, "-P", __file__, str(folder)]

    @contextmanager
    def at(self, tokens):
        """Holds each reply that reaches this many tokens. Gives a function that counts them.

        Afterwards those stay held, and other replies pass.
        """
        count_path = self._folder / _COUNT_FILE
        count_path.write_bytes(b"")
        draft = self._folder / "draft"
        draft.write_text(str(tokens))
        limit_path = draft.rename(self._folder / _LIMIT_FILE)
        try:
            yield lambda: count_path.stat().st_size
        finally:
            limit_path.unlink()


# The rest runs in the worker.


def _hold_replies(folder):
    from kvrelay.engine.scheduler import Scheduler

    held = set()
    ready = Scheduler._ready

    def ready_unless_held(self):
        try:
            most_tokens = int((folder / _LIMIT_FILE).read_text())
        except FileNotFoundError:
            most_tokens = float("inf")
        sequences = ready(self)
        for sequence in sequences:
            if sequence.num_output_tokens >= most_tokens and sequence.request_id not in held:
                held.add(sequence.request_id)
                with (folder / _COUNT_FILE).open("ab") as count:
                    count.write(b".")
        return [sequence for sequence in sequences if sequence.request_id not in held]

    Scheduler._ready = ready_unless_held


if __name__ == "__main__":
    _hold_replies(Path(sys.argv.pop(1)))
    # The workers of `serve` are forked, so that they hold replies too.
    runpy.run_path(str(Path(__file__).with_name("forked_children.py")), run_name="__main__")
