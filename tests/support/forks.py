"""Starts kvrelay's processes by forking one that has already imported them.

Most of a service's start is imports, and the suite starts hundreds of services. A forked service
is still a real process, with its own arguments, environment, signals and exit status. But it
shares its imports, its hash seed and its command line with the others. So a test of imports, of
memory or of the start itself takes a fresh interpreter.
"""

import ctypes
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from kvrelay.models import families
from kvrelay.preflight.environment.fatal_log import REPORT_FD_VARIABLE

_SERVICES = (
    "kvrelay.cli.main",
    "kvrelay.cli.serve",
    "kvrelay.cli.service",
    "kvrelay.services.gateway.main",
    "kvrelay.services.router.main",
    "kvrelay.services.worker.main",
    # A service imports these only when it needs them, which would be half of a forked start.
    "encodings.idna",
    "kvrelay.cli.parser",
    "kvrelay.kernels.cpu.native",
    "pydantic.v1",
    "redis.asyncio",
    *(f"{families.__name__}.{file.name}" for file in pkgutil.iter_modules(families.__path__)),
)
# It is taken before any test changes it. kvrelay sets these two before it imports their readers.
_SERVER_ENVIRONMENT = os.environ | {"GRPC_VERBOSITY": "ERROR", "OPENBLAS_NUM_THREADS": "1"}
_PYTHON = [sys.executable, "-P"]
_MAX_REQUEST_BYTES = 1 << 20
_NUMBER = struct.Struct("i")  # A pid or an exit status.
_PR_SET_PDEATHSIG = 1


def forked(command, **options):
    """Stands in for subprocess.Popen, for a command that begins with `python -P`."""
    return ForkedProcess(_fork_server(*_SERVICES), command, **options)


def forked_with_torch(command, **options):
    """Is `forked` for a worker of several ranks, which imports torch too."""
    return ForkedProcess(_fork_server(*_SERVICES, "torch.distributed"), command, **options)


class ForkedProcess:
    """The part of subprocess.Popen that tests use. Standard error always joins `stdout`."""

    def __init__(self, server, command, *, stdout, stderr, env, cwd):
        assert command[:2] == _PYTHON, f"only Python can be forked, and not {command}"
        assert stderr == subprocess.STDOUT
        self.args = command
        self.returncode = None
        self._news, far_end = socket.socketpair()  # It carries the pid, and then the exit status.
        request = {"argv": command[2:], "env": env, "cwd": str(cwd or Path.cwd())}
        with far_end:
            fds = [stdout.fileno(), far_end.fileno()]
            socket.send_fds(server, [json.dumps(request).encode()], fds)
        self.pid = self._read_number()

    def _read_number(self):
        data = self._news.recv(_NUMBER.size)
        assert data, "the fork server has ended"
        return _NUMBER.unpack(data)[0]

    def _has_ended_within(self, timeout_s):
        if self.returncode is None:
            news = select.poll()
            news.register(self._news, select.POLLIN)
            if news.poll(None if timeout_s is None else 1000 * timeout_s):
                self.returncode = self._read_number()
                self._news.close()
        return self.returncode is not None

    def poll(self):
        self._has_ended_within(0)
        return self.returncode

    def wait(self, timeout=None):
        if not self._has_ended_within(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, signum):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signum)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _fork_server(*modules):
    """Returns the socket of a server that has imported `modules`. It ends with this process."""
    requests, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with far_end:
        command = [*_PYTHON, __file__, *modules]
        subprocess.Popen(command, stdin=far_end, env=_SERVER_ENVIRONMENT)
    return requests


# The rest runs in the fork server and its descendants.


def _fork_tied_child():
    """Forks a child that is killed when this process ends."""
    pid = os.fork()
    if pid == 0:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return pid


def _reap_ended_children():
    with suppress(ChildProcessError):
        while os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):
            pass


def _fork_for_each_request():
    """Returns only in a new process, with what that process is to run."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            message, fds, _, _ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, maxfds=2)
            if not message:
                os._exit(0)
            if _fork_tied_child() == 0:
                break
            for fd in fds:
                os.close(fd)
            _reap_ended_children()

    # This process stays to watch, because only a parent can learn an exit status.
    log_fd, news_fd = fds
    pid = _fork_tied_child()
    if pid == 0:
        os.close(news_fd)
        return json.loads(message), log_fd
    with suppress(ConnectionError):
        os.write(news_fd, _NUMBER.pack(pid))
        _, status = os.waitpid(pid, 0)
        os.write(news_fd, _NUMBER.pack(os.waitstatus_to_exitcode(status)))
    os._exit(0)


def _run(request, log_fd):
    null_fd = os.open(os.devnull, os.O_RDWR)
    os.dup2(null_fd, 0)
    os.dup2(log_fd, 1)
    os.dup2(log_fd, 2)
    os.close(log_fd)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    # A process that reports to a supervisor does not probe its imports, and these have succeeded.
    os.environ[REPORT_FD_VARIABLE] = str(null_fd)
    match request["argv"]:
        case ["-m", module, *arguments]:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__")
        case [script, *arguments]:
            sys.argv = [script, *arguments]
            runpy.run_path(script, run_name="__main__")


def _main(modules):
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # Otherwise each child's first collection would copy every page.
    gc.enable()
    _run(*_fork_for_each_request())


if __name__ == "__main__":
    _main(sys.argv[1:])
