"""Child processes on one host: started on their cores, restarted, and never left behind."""

import json
import logging
import os
import selectors
import signal
import subprocess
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

_STOP_TIMEOUT_S = 3.0
_WATCH_S = 0.25  # and so the longest that a line waits to reach its log
_SOCKET_WATCH_S = 0.01
_LONGEST_WAIT_S = 2.0  # a longer one means that this process was suspended
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S, _LONGEST_PAUSE_UNREADY_S = 5.0, 30.0
_STEADY_S = 30.0  # a child that has lived this long starts its back-off afresh

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Child:
    name: str
    command: Sequence[str]
    cores: Collection[int]
    environment: Mapping[str, str] = field(repr=False)
    log: ChildLog
    socket: HeldSocket | None = None
    process: subprocess.Popen[bytes] = field(init=False)
    port_flag: str = ""  # with which a restart takes the same port again
    address: str = ""  # set when it is first ready
    cause: str = ""  # set if it says why it fails
    unread: bytes = b""
    ready: bool = False
    started_at_s: float = 0.0
    heard_at_s: float = 0.0
    pause_s: float = 0.0  # before its last restart


class Supervisor:
    """`on_event` gets each child's progress, warnings and readiness."""

    def __init__(self, log_folder: LogFolder, on_event: Callable[[Child, str, str], None]) -> None:
        self.restarts = 0
        self._log_folder = log_folder
        self._on_event = on_event
        self._children: list[Child] = []
        self._reports = selectors.DefaultSelector()
        self._now_s = 0.0  # skips the time in which this process was suspended

    def start(
        self,
        name: str,
        command: Sequence[str],
        cores: Collection[int] = (),
        environment: Mapping[str, str] = {},
        socket: HeldSocket | None = None,
    ) -> Child:
        log = ChildLog(self._log_folder, f"{name}.log")
        child = Child(name, command, cores, environment, log, socket)
        self._spawn(child)
        self._children.append(child)
        return child

    def watch(self, until: Callable[[], object]) -> None:
        """For the start. Raises StartError, with the cause, if a child ends."""
        while not until():
            for child in self._listen(_WATCH_S):
                raise StartError(_why_it_ended(child))

    def keep_alive(self, patience_s: float) -> NoReturn:
        """Restarts each child that ends, and ends each that is silent for `patience_s`."""
        due_s: dict[Child, float] = {}
        while True:
            wait_s = min([_WATCH_S, *(at_s - self._now_s for at_s in due_s.values())])
            for child in self._listen(wait_s):
                due_s[child] = self._now_s + self._mourn(child)
            for child in self._children:
                if child in due_s and due_s[child] <= self._now_s:
                    del due_s[child]
                    if not self._restart(child):
                        due_s[child] = self._now_s + _LONGEST_PAUSE_S
                elif child.ready and self._now_s - child.heard_at_s > patience_s:
                    child.cause = f"it was silent for {patience_s:g} s, and so was killed"
                    child.process.kill()

    def drain(self, names: Sequence[str], timeout_s: float) -> None:
        """Lets these children finish their requests, one after the other."""
        deadline_s = time.monotonic() + timeout_s
        for name in names:
            for child in (child for child in self._children if child.name == name):
                child.process.terminate()
                while child.process.poll() is None and time.monotonic() < deadline_s:
                    self._listen(0.05)

    def stop(self) -> None:
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        for child in reversed(self._children):
            # A service that is ready would drain on SIGTERM.
            child.process.send_signal(signal.SIGINT if child.ready else signal.SIGTERM)
            try:
                child.process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()
            child.log.save()
            if child.socket:
                child.socket.remove_folder()

    def _restart(self, child: Child) -> bool:
        """A host that is out of memory, processes or files may have them again later."""
        self.restarts += 1
        try:
            self._spawn(child)
        except (OSError, StartError, subprocess.SubprocessError) as error:
            logger.warning("%s cannot be restarted yet: %s", child.name, error)
            return False
        return True

    def _spawn(self, child: Child) -> None:
        command = list(child.command)
        if child.port_flag and child.address:
            command.append(f"{child.port_flag}={child.address.rpartition(':')[2]}")
        child.cause, child.unread, child.started_at_s = "", b"", self._now_s
        if child.socket:
            child.socket.prepare()
        reading, writing = os.pipe()  # its end of file is the news of the child's exit
        try:
            child.process = spawn(
                command,
                {**child.environment, REPORT_FD_VARIABLE: str(writing)},
                child.cores,
                stdout=child.log.fd,
                stderr=subprocess.STDOUT,
                pass_fds=[writing],
            )
        except BaseException:
            os.close(reading)
            raise
        finally:
            os.close(writing)
        self._reports.register(reading, selectors.EVENT_READ, child)

    def _listen(self, timeout_s: float) -> list[Child]:
        """Passes on what children have said, and returns those that have ended."""
        began_s, ended = time.monotonic(), []
        awaited = [c.socket for c in self._children if c.socket and c.socket.is_awaited]
        ready = self._reports.select(min(timeout_s, _SOCKET_WATCH_S) if awaited else timeout_s)
        self._now_s += min(time.monotonic() - began_s, _LONGEST_WAIT_S)
        for socket in awaited:
            socket.hold()
        for child in self._children:
            child.log.save()
        for key, _ in ready:
            child, data = key.data, os.read(key.fd, 1 << 16)
            if not data:
                self._reports.unregister(key.fd)
                os.close(key.fd)
                ended.append(child)
            *lines, child.unread = (child.unread + data).split(b"\n")
            for event in map(json.loads, lines):
                child.heard_at_s = self._now_s
                if event["kind"] == "ready":
                    child.address, child.ready = event["text"], True
                elif event["kind"] == "failed":
                    child.cause = event["text"]
                self._on_event(child, event["kind"], event["text"])
        return ended

    def _mourn(self, child: Child) -> float:
        """Says why it ended, and returns the pause before its restart."""
        text = _why_it_ended(child)
        was_ready = child.ready or not child.port_flag  # Redis never says so
        steady = was_ready and self._now_s - child.started_at_s >= _STEADY_S
        longest_s = _LONGEST_PAUSE_S if was_ready else _LONGEST_PAUSE_UNREADY_S
        child.pause_s = max(_FIRST_PAUSE_S, 0 if steady else min(2 * child.pause_s, longest_s))
        child.ready = False
        logger.warning("%s\nRestarting %s in %.1f s.", text, child.name, child.pause_s)
        return child.pause_s


def _why_it_ended(child: Child) -> str:
    child.process.wait()
    output = child.log.take_tail()
    return exit_report(child.name, child.process, child.cause, output, child.log.path)
