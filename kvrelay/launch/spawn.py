"""Starts a process that cannot outlive the thread that started it."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

KVRELAY = [sys.executable, "-P", "-m", "kvrelay"]  # -P: never import from the working folder
_PR_SET_PDEATHSIG = 1


def spawn(
    command: Sequence[str], environment: Mapping[str, str], cores: Collection[int], **options: Any
) -> subprocess.Popen[bytes]:
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # holds even if the parent gets SIGKILL
        if os.getppid() != parent:
            os._exit(1)
        if cores:
            os.sched_setaffinity(0, cores)

    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        env={**os.environ, **environment},
        preexec_fn=prepare,
        start_new_session=True,  # Ctrl-C comes to the parent only, which stops children in order
        **options,
    )
