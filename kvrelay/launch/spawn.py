"""Starts a process that cannot outlive the thread that started it."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kvrelay.config.options import CommandConfig

PYTHON = (sys.executable, "-P")  # With -P, nothing is imported from the working folder.
KVRELAY = (*PYTHON, "-m", "kvrelay")
RESOLVED_CONFIG_FLAG = "--resolved-config"
_PR_SET_PDEATHSIG = 1


def service_command(config: CommandConfig, launcher: Sequence[str] = KVRELAY) -> list[str]:
    """Returns the command line of a child, which also needs `config.secret_environment()`."""
    return [*launcher, config.command, RESOLVED_CONFIG_FLAG, config.public_json()]


def spawn(
    command: Sequence[str],
    environment: Mapping[str, str],
    cores: Collection[int],
    **popen_settings: Any,
) -> subprocess.Popen[bytes]:
    """Starts `command` on `cores`, or on any if none is given, with `environment` added to ours."""
    parent_pid = os.getpid()
    prctl = ctypes.CDLL(None).prctl

    def prepare_child() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # This holds even if the parent gets SIGKILL.
        if os.getppid() != parent_pid:  # The parent died before that took effect.
            os._exit(1)
        if cores:
            os.sched_setaffinity(0, cores)

    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        env={**os.environ, **environment},
        preexec_fn=prepare_child,
        # Ctrl-C then reaches only the parent, which stops its children in order.
        start_new_session=True,
        **popen_settings,
    )
