"""Ctrl-C and the other signals that ask a batch to stop."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """Turns each of those signals into a KeyboardInterrupt, and remembers the first."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._task: asyncio.Task[None] | None = None
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for signum in _STOP_SIGNALS:
            if not (signum == signal.SIGHUP and under_nohup):
                signal.signal(signum, self._on_signal)

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Is `asyncio.run`, but the first signal cancels the work, and so never splits a row."""
        with asyncio.Runner() as runner:
            self._task = runner.get_loop().create_task(work)
            try:
                if self.received:  # Python drops an exception from a fork's hook or a finalizer.
                    self._task.cancel()
                runner.get_loop().run_until_complete(self._task)
            except asyncio.CancelledError:
                raise KeyboardInterrupt from None
            finally:
                self._task = None

    def _on_signal(self, signum: int, frame: object) -> None:
        is_first = self.received is None
        self.received = self.received or signal.Signals(signum)
        if is_first and self._task and not self._task.done():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        else:
            raise KeyboardInterrupt
