"""Runs a forked kvrelay command whose own children, services or ranks, are forked too.

kvrelay starts each child as it always does, with its session, cores, descriptors and environment.
But the child then runs its command in the interpreter that it inherited, and imports nothing anew.
"""

import gc
import logging
import os
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

WITH_FORKED_CHILDREN = [sys.executable, "-P", __file__]
_STANDARD_FDS = (0, 1, 2)


def _popen_without_exec(command, *, env, preexec_fn, pass_fds=(), **settings):
    from kvrelay.cli.main import main
    from kvrelay.launch.spawn import KVRELAY

    settings["pass_fds"] = pass_fds
    if tuple(command[: len(KVRELAY)]) != KVRELAY:  # It is Redis.
        return subprocess.Popen(command, env=env, preexec_fn=preexec_fn, **settings)

    def run_command():
        """Never returns, so that Popen never gets as far as exec."""
        try:
            preexec_fn()
            _forget_parent(kept_fds={*_STANDARD_FDS, *pass_fds})
            os.environ.clear()
            os.environ.update(env)
            sys.argv[1:] = command[len(KVRELAY) :]
            main()  # A service ends its process by itself, unless it cannot start.
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    return subprocess.Popen(command, preexec_fn=run_command, **settings)


def _forget_parent(kept_fds):
    """Drops what exec would: the other descriptors, and the handlers of signals and of logs."""
    signal.set_wakeup_fd(-1)
    for signum in signal.valid_signals():
        if callable(signal.getsignal(signum)):
            signal.signal(signum, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Popen has made SIGPIPE fatal, and a new interpreter would ignore it again.
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    logging.root.handlers.clear()
    logging.getLogger("kvrelay").handlers.clear()

    # The parent's objects still hold these numbers, so no new file may get one of them.
    null_fd = os.open(os.devnull, os.O_RDWR)
    for fd in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - kept_fds - {null_fd}:
        with suppress(OSError):
            os.dup2(null_fd, fd, inheritable=False)
    gc.freeze()
    gc.enable()  # Popen turns the collector off while it forks.


def _run():
    from kvrelay.cli.main import main
    from kvrelay.launch import spawn

    spawn.subprocess = SimpleNamespace(Popen=_popen_without_exec, DEVNULL=subprocess.DEVNULL)
    main()


if __name__ == "__main__":
    _run()
