"""Child processes on one host: started on their cores, restarted, and never left behind.

A child reports on a pipe, one line of JSON for each event, as `lifecycle.Reporter` writes them. The
end of that pipe is the news that the child has exited.
"""

import json
import logging
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from kvrelay.errors import StartError
from kvrelay.launch.child_logs import ChildLog, LogFolder
from kvrelay.launch.exit_report import exit_report
from kvrelay.launch.held_socket import HeldSocket
from kvrelay.launch.spawn import spawn
from kvrelay.preflight.environment.fatal_log import REPORT_FD_VARIABLE

LISTENER_FD_VARIABLE = "KVRELAY_LISTENER_FD"

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOP_TIMEOUT_S = 3.0
_READ_BYTES = 1 << 16

_POLL_S = 0.25  # This is also the longest that a line waits to reach its log.
_DRAIN_POLL_S = 0.05
_SOCKET_POLL_S = 0.01
_LONGEST_POLL_S = 2.0  # A poll that takes longer means that this process was suspended.

_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 5.0
_MAX_BACKOFF_NEVER_READY_S = 30.0
_STEADY_S = 30.0  # A child that has lived this long starts its back-off afresh.

logger = logging.getLogger(__name__)


class StopSignals:
    """Turns each signal that asks this process to stop into a SystemExit, and remembers it."""

    def __init__(self) -> None:
        self._received: list[int] = []
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for signum in _STOP_SIGNALS:
            if not (signum == signal.SIGHUP and under_nohup):
                signal.signal(signum, self._on_signal)

    @property
    def asks_to_drain(self) -> bool:
        """Whether open requests may finish. Ctrl-C, or a second signal, ends them at once."""
        return self._received == [signal.SIGTERM]

    def exit_if_received(self) -> None:
        """Raises again, since Python drops an exception from a fork's hook or from a finalizer."""
        if self._received:
            sys.exit(0)

    def ignore(self) -> None:
        """Keeps further signals from interrupting the clean-up."""
        for signum in _STOP_SIGNALS:
            signal.signal(signum, signal.SIG_IGN)

    def _on_signal(self, signum: int, frame: object) -> NoReturn:
        self._received.append(signum)
        sys.exit(0)


@dataclass(eq=False)
class Child:
    """One supervised program, through all of its restarts."""

    name: str
    command: Sequence[str]
    cores: Collection[int]
    environment: Mapping[str, str] = field(repr=False)  # It holds the secrets.
    log: ChildLog | None
    unix_socket: HeldSocket | None  # The child binds it, and the supervisor then holds it.
    listener: socket.socket | None  # The supervisor has bound it, and the child inherits it.
    reports_ready: bool  # Redis does not.
    address: str = ""  # It is set when the child is first ready.
    backoff_s: float = 0.0  # The pause before the last restart.

    # The rest is about the current process.
    process: subprocess.Popen[bytes] = field(init=False)
    is_ready: bool = False
    failure_cause: str = ""
    partial_report: bytes = b""
    started_at_s: float = 0.0
    heard_at_s: float = 0.0

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])


class Supervisor:
    """Runs children from one thread. `on_event` gets each report: the child, a kind and a text.

    Without a `log_folder`, children write to this process's own output.
    """

    def __init__(
        self,
        log_folder: LogFolder | None,
        on_event: Callable[[Child, str, str], None],
        stop_signals: StopSignals | None = None,
    ) -> None:
        self.restarts = 0
        self._log_folder = log_folder
        self._on_event = on_event
        self._stop_signals = stop_signals
        self._children: list[Child] = []
        self._report_pipes = selectors.DefaultSelector()
        # This clock skips the time in which the supervisor was suspended, or every child would
        # then seem to have been silent.
        self._now_s = 0.0

    def start(
        self,
        name: str,
        command: Sequence[str],
        *,
        cores: Collection[int] = (),
        environment: Mapping[str, str] | None = None,
        unix_socket: HeldSocket | None = None,
        listener: socket.socket | None = None,
        reports_ready: bool = True,
    ) -> Child:
        child = Child(
            name=name,
            command=command,
            cores=cores,
            environment=environment or {},
            log=ChildLog(self._log_folder, f"{name}.log") if self._log_folder else None,
            unix_socket=unix_socket,
            listener=listener,
            reports_ready=reports_ready,
        )
        self._spawn(child)
        self._children.append(child)
        return child

    def watch(self, until: Callable[[], bool]) -> None:
        """Waits, and restarts nothing. Raises StartError, with the cause, if a child ends."""
        while not until():
            self._exit_if_asked_to_stop()
            if ended := self._poll(_POLL_S):
                raise StartError(_why_it_ended(ended[0]))

    def wait_until_ready(self, children: Sequence[Child]) -> None:
        self.watch(until=lambda: all(child.is_ready for child in children))

    def keep_alive(self, patience_s: float) -> NoReturn:
        """Restarts each child that ends, and kills each that is silent for `patience_s`."""
        restart_at_s: dict[Child, float] = {}
        while True:
            self._exit_if_asked_to_stop()
            waits_s = [at_s - self._now_s for at_s in restart_at_s.values()]
            for child in self._poll(min([_POLL_S, *waits_s])):
                self._report_exit(child)
                restart_at_s[child] = self._now_s + child.backoff_s
            for child, at_s in list(restart_at_s.items()):
                if at_s > self._now_s:
                    continue
                if self._try_restart(child):
                    del restart_at_s[child]
                else:
                    restart_at_s[child] = self._now_s + _MAX_BACKOFF_S
            self._kill_silent_children(patience_s)

    def drain(self, stages: Sequence[Sequence[Child]], timeout_s: float) -> None:
        """Lets children finish their requests and exit, one stage after the other."""
        deadline_s = time.monotonic() + timeout_s
        for stage in stages:
            for child in stage:
                if child.listener:  # Or new connections would queue there, and not be refused.
                    child.listener.close()
                child.process.terminate()
            for child in stage:
                while child.process.poll() is None and time.monotonic() < deadline_s:
                    self._poll(_DRAIN_POLL_S)

    def stop(self) -> None:
        """Ends every child without draining it, the youngest first."""
        deadline_s = time.monotonic() + _STOP_TIMEOUT_S
        for child in reversed(self._children):
            # A service that is ready would drain on SIGTERM.
            child.process.send_signal(signal.SIGINT if child.is_ready else signal.SIGTERM)
            try:
                child.process.wait(max(0.0, deadline_s - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()
            if child.log:
                child.log.save()
            if child.unix_socket:
                child.unix_socket.remove_folder()

    def _exit_if_asked_to_stop(self) -> None:
        if self._stop_signals:
            self._stop_signals.exit_if_received()

    def _spawn(self, child: Child) -> None:
        child.failure_cause = ""
        child.partial_report = b""
        child.started_at_s = self._now_s
        if child.unix_socket:
            child.unix_socket.prepare()

        read_fd, write_fd = os.pipe()
        inherited_fds = {REPORT_FD_VARIABLE: write_fd}
        if child.listener:
            inherited_fds[LISTENER_FD_VARIABLE] = child.listener.fileno()
        fd_variables = {variable: str(fd) for variable, fd in inherited_fds.items()}
        log_fd = child.log.fd if child.log else None
        try:
            child.process = spawn(
                child.command,
                {**child.environment, **fd_variables},
                child.cores,
                stdout=log_fd,
                stderr=log_fd,
                pass_fds=list(inherited_fds.values()),
            )
        except BaseException:
            os.close(read_fd)
            raise
        finally:
            os.close(write_fd)
        self._report_pipes.register(read_fd, selectors.EVENT_READ, child)

    def _try_restart(self, child: Child) -> bool:
        """Returns False if the host is out of memory, processes or files, which may pass."""
        self.restarts += 1
        try:
            self._spawn(child)
        except (OSError, StartError, subprocess.SubprocessError) as error:
            logger.warning("%s cannot be restarted yet: %s", child.name, error)
            return False
        return True

    def _poll(self, timeout_s: float) -> list[Child]:
        """Waits for reports, passes them on, and returns the children that have ended."""
        unix_sockets = [child.unix_socket for child in self._children if child.unix_socket]
        awaited_sockets = [held for held in unix_sockets if held.is_awaited]
        if awaited_sockets:
            timeout_s = min(timeout_s, _SOCKET_POLL_S)
        began_s = time.monotonic()
        readable = self._report_pipes.select(timeout_s)
        self._now_s += min(time.monotonic() - began_s, _LONGEST_POLL_S)

        for held in awaited_sockets:
            held.hold_if_bound()
        for child in self._children:
            if child.log:
                child.log.save()

        ended = []
        for pipe, _ in readable:
            if data := os.read(pipe.fd, _READ_BYTES):
                self._read_reports(pipe.data, data)
            else:
                self._report_pipes.unregister(pipe.fd)
                os.close(pipe.fd)
                ended.append(pipe.data)
        return ended

    def _read_reports(self, child: Child, data: bytes) -> None:
        *lines, child.partial_report = (child.partial_report + data).split(b"\n")
        for line in lines:
            event = json.loads(line)
            child.heard_at_s = self._now_s
            if event["kind"] == "ready":
                child.address = event["text"]
                child.is_ready = True
            elif event["kind"] == "failed":
                child.failure_cause = event["text"]
            self._on_event(child, event["kind"], event["text"])

    def _kill_silent_children(self, patience_s: float) -> None:
        for child in self._children:
            if child.is_ready and self._now_s - child.heard_at_s > patience_s:
                child.failure_cause = f"it was silent for {patience_s:g} s, and so was killed"
                child.process.kill()

    def _report_exit(self, child: Child) -> None:
        """Logs why the child ended, and sets the pause before its restart."""
        report = _why_it_ended(child)
        child.backoff_s = self._next_backoff_s(child)
        child.is_ready = False
        logger.warning("%s\nRestarting %s in %.1f s.", report, child.name, child.backoff_s)

    def _next_backoff_s(self, child: Child) -> float:
        had_started = child.is_ready or not child.reports_ready
        lifetime_s = self._now_s - child.started_at_s
        if had_started and lifetime_s >= _STEADY_S:
            return _FIRST_BACKOFF_S
        max_backoff_s = _MAX_BACKOFF_S if had_started else _MAX_BACKOFF_NEVER_READY_S
        return max(_FIRST_BACKOFF_S, min(2 * child.backoff_s, max_backoff_s))


def _why_it_ended(child: Child) -> str:
    child.process.wait()  # Only then is its output complete.
    output = child.log.take_tail() if child.log else ""
    log_path = child.log.path if child.log else None
    return exit_report(child.name, child.process, child.failure_cause, output, log_path)
