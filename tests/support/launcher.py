"""Forks a kvrelay command into surroundings of its own: limits, namespaces or a standard error.

It adds to support.forks what a shell, `nsenter` and `unshare` would do for a fresh interpreter.
"""

import ctypes
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from kvrelay.preflight.environment.fatal_log import REPORT_FD_VARIABLE

_RUN_TIMEOUT_S = 200
_PR_SET_PDEATHSIG = 1
_CLONE_NEWNS = 0x20000
_CLONE_NEWUTS = 0x4000000
_CLONE_NEWIPC = 0x8000000
_CLONE_NEWPID = 0x20000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000


def forked_into(launch=None, **surroundings):
    """Returns a `launch` for a command that begins with KVRELAY. `_main` takes the surroundings."""
    from support.forks import forked  # The forked process may have no `support` on its path.

    def launch_command(command, **options):
        python = command[:2]
        arguments = command[4:]
        assert command[2:4] == ["-m", "kvrelay"], f"only kvrelay can be launched, and not {command}"
        script = [__file__, json.dumps(surroundings)]
        return (launch or forked)([*python, *script, *arguments], **options)

    return launch_command


def run_forked(*args, env=None):
    """Is `run_kvrelay` without the imports and their probes, so it is not for tests of those."""
    from support.processes import KVRELAY

    command = [*KVRELAY, *map(str, args)]
    with tempfile.NamedTemporaryFile() as stdout, tempfile.NamedTemporaryFile() as stderr:
        launch = forked_into(stderr_path=stderr.name)
        environment = os.environ | (env or {})
        process = launch(
            command, stdout=stdout, stderr=subprocess.STDOUT, env=environment, cwd=None
        )
        try:
            status = process.wait(_RUN_TIMEOUT_S)
        finally:
            process.kill()
        outputs = [Path(file.name).read_text() for file in (stdout, stderr)]
    return subprocess.CompletedProcess(command, status, *outputs)


# The rest runs in the forked process.


def _call_libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _enter_container(holder_pid, hosts_path, hostname):
    """Returns in the first process of a new container, on the network that the holder is in."""
    for kind in ("user", "net"):
        with Path(f"/proc/{holder_pid}/ns/{kind}").open() as namespace:
            _call_libc("setns", namespace.fileno(), 0)
    _call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)  # New credentials may have cleared it.
    _call_libc("unshare", _CLONE_NEWNS | _CLONE_NEWUTS | _CLONE_NEWIPC | _CLONE_NEWPID)
    if pid := os.fork():
        _, status = os.waitpid(pid, 0)
        os._exit(os.waitstatus_to_exitcode(status))
    _call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
    _call_libc("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    _call_libc("mount", b"proc", b"/proc", b"proc", 0, None)
    _call_libc("mount", hosts_path.encode(), b"/etc/hosts", None, _MS_BIND, None)
    socket.sethostname(hostname)


def _main(stderr_path=None, file_limits=None, container=None, host_memory_bytes=None):
    if stderr_path:
        os.dup2(os.open(stderr_path, os.O_WRONLY), 2)
    if file_limits:
        resource.setrlimit(resource.RLIMIT_NOFILE, file_limits)
    if container:
        _enter_container(**container)
    if host_memory_bytes:
        from kvrelay.preflight.memory import hardware, host

        hardware.host_memory = lambda: host.HostMemory(host_memory_bytes)

    from kvrelay.cli import main

    # That library reads the hub's address as it is imported, and a test may have set a mock's.
    assert "huggingface_hub" not in sys.modules
    # The command must fail as one that a user started, though its imports need no probe.
    del os.environ[REPORT_FD_VARIABLE]
    main.probe_pydantic = lambda words: None
    main.import_native_libraries = lambda config: None
    main.main()


if __name__ == "__main__":
    _main(**json.loads(sys.argv.pop(1)))
