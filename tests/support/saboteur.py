"""Runs a real worker that can be made to fail at a chosen moment, and restarts it when it ends.

Its steps are slowed, so that a tiny model's streams can be caught in the middle.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from unittest import mock

SABOTEUR = [sys.executable, "-P", __file__]
SLOWED = [*SABOTEUR, "--no-restart"]  # a worker that stays away once it has ended
HANG = signal.SIGUSR1  # the next step never ends
STOP_MID_PUSH = signal.SIGUSR2  # the process stops with writes of two handoffs about to go out
STALL = signal.SIGWINCH  # writes stay pending, until it is sent again
POISON = [1, 1, 1]  # a prompt that ends the worker that computes it
LABORIOUS = [2, 2, 2]  # a prompt whose one step is long and healthy
LABORIOUS_S = 3.0
# In this environment steps take twice as long, so a stream of half the tokens lasts as long.
SLOWER_STEPS = {"SABOTEUR_STEP_S": "0.009"}
_STEP_S = float(os.environ.get("SABOTEUR_STEP_S", "0.004"))
_MOST_FAILURES = 20
_PR_SET_PDEATHSIG = 1


def _sabotage():
    from kvrelay.kernels.cpu.native import NativeBackend
    from kvrelay.kvtransfer.nixl.writer import KvWriter

    armed = set()
    held = []
    for signum in (HANG, STOP_MID_PUSH):
        signal.signal(signum, lambda signum, _: armed.add(signum))
    signal.signal(STALL, lambda *_: armed.symmetric_difference_update({STALL}))
    forward = NativeBackend.forward
    begin = KvWriter._begin

    def faulty_forward(self, batch):
        prompts = [list(scheduled.tokens[:3]) for scheduled in batch if scheduled.start == 0]
        if POISON in prompts:
            signal.raise_signal(signal.SIGKILL)
        if HANG in armed:
            threading.Event().wait()
        until_s = time.monotonic() + LABORIOUS_S
        while LABORIOUS in prompts and time.monotonic() < until_s:
            time.sleep(_STEP_S)
            forward(self, batch)
        time.sleep(_STEP_S)
        return forward(self, batch)

    def faulty_begin(self, write, transfer):
        while STALL in armed:
            time.sleep(_STEP_S)
        if STOP_MID_PUSH not in armed:
            return begin(self, write, transfer)
        held.append((write, transfer, dict(self._receivers)))
        if len({write.request_id for write, *_ in held}) == 2:
            armed.remove(STOP_MID_PUSH)
            signal.raise_signal(signal.SIGSTOP)
            while held:
                begin_late(self, *held.pop())
        return None

    def begin_late(self, write, transfer, receivers_then):
        """A real write keeps the window of its own link, even if a new link has opened since."""
        with mock.patch.dict(self._receivers, receivers_then):
            begin(self, write, transfer)

    NativeBackend.forward = faulty_forward
    KvWriter._begin = faulty_begin


def _run():
    import kvrelay.services.worker.main  # noqa: F401  (imported once, so that restarts are quick)
    from kvrelay.cli.main import main

    _sabotage()
    if "--no-restart" in sys.argv:
        sys.argv.remove("--no-restart")
        main()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    failures = 0  # in a row
    while child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(f"exit status {status}", flush=True)
        if (failures := failures + 1 if status == 1 else 0) == _MOST_FAILURES:
            sys.exit("It cannot start.")
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    main()


if __name__ == "__main__":
    _run()
