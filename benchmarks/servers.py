"""Starts a server from its command, measures its memory, and stops them."""

import asyncio
import ctypes
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from kvrelay.bench.target import Target
from kvrelay.errors import StartError

KVRELAY = (sys.executable, "-P", "-m", "kvrelay")
# These are below the ephemeral ports, which the kernel may give to the server's own sockets.
_PORTS = range(20_000, 32_000)
_START_TIMEOUT_S = 900.0  # vLLM's first start compiles for minutes.
_STOP_TIMEOUT_S = 3.0
_POLL_S = 0.01
_LOG_TAIL_BYTES = 3000


@dataclass(frozen=True)
class Server:
    """How to start a server. A peer is any server other than kvrelay."""

    name: str
    command: tuple[str, ...]  # with {port} where its port goes
    flags: tuple[str, ...] | None = None  # of `kvrelay serve`, or None for a peer

    @property
    def is_peer(self) -> bool:
        return self.flags is None


def kvrelay_server(name: str, model: Path, flags: Sequence[str]) -> Server:
    command = (*KVRELAY, "serve", str(model), "--port", "{port}", "--grpc-port", "0", *flags)
    return Server(name, command, tuple(flags))


@dataclass(frozen=True)
class RunningServer:
    url: str
    target: Target
    process: psutil.Process
    start_s: float  # from the command to the first token

    async def warm_up(self) -> None:
        await self.target.send(input_tokens=512, output_tokens=8)

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def pss_bytes(self) -> int:
        """Returns the memory of all the processes. A page that they share counts once."""
        total = 0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total


def find_service(supervisor: psutil.Process, service: str) -> psutil.Process:
    """Returns the child of `kvrelay serve` that runs a service, such as "router"."""
    matches = [child for child in supervisor.children() if service in child.cmdline()]
    if len(matches) != 1:
        raise StartError(f"This benchmark needs one {service}, and there are {len(matches)}.")
    return matches[0]


def cpu_s(pid: int) -> float:
    """Returns the CPU time of a process. psutil's counts in ticks of 10 ms, and this does not."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise StartError(f"Process {pid} has ended.")
    return time.clock_gettime(clock.value)


def thread_cpu_s(pid: int, thread_id: int) -> float:
    on_cpu_ns = Path(f"/proc/{pid}/task/{thread_id}/schedstat").read_text().split()[0]
    return int(on_cpu_ns) / 1e9


def _free_port() -> int:
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", random.choice(_PORTS))) as probe:
            return int(probe.getsockname()[1])


@asynccontextmanager
async def running(
    server: Server, env: dict[str, str] | None = None
) -> AsyncIterator[RunningServer]:
    """Starts a server, enters once it has produced a token, and stops it on leaving."""
    port = _free_port()
    command = [word.replace("{port}", str(port)) for word in server.command]
    limits = httpx.Limits(max_keepalive_connections=0)
    url = f"http://127.0.0.1:{port}"
    async with httpx.AsyncClient(base_url=url, limits=limits, trust_env=False) as client:
        with tempfile.TemporaryFile() as log:
            began_s = time.perf_counter()
            try:
                process = psutil.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | (env or {}),
                    process_group=0,
                )
            except OSError as error:
                raise StartError(f"{server.name}: cannot run {command[0]}: {error}") from None
            try:
                target = await _wait_for_first_token(client, port, process)
                yield RunningServer(url, target, process, time.perf_counter() - began_s)
            except (StartError, httpx.HTTPError) as error:
                tail_start = max(0, log.tell() - _LOG_TAIL_BYTES)
                output = os.pread(log.fileno(), _LOG_TAIL_BYTES, tail_start).decode(
                    errors="replace"
                )
                raise StartError(f"{server.name}: {error}\nIts output ends:\n{output}") from None
            finally:
                _stop(process)


async def _wait_for_first_token(
    client: httpx.AsyncClient, port: int, process: psutil.Popen
) -> Target:
    began_s = time.perf_counter()
    problem = "its port is closed"
    while (waited_s := time.perf_counter() - began_s) < _START_TIMEOUT_S:
        if process.poll() is not None:
            raise StartError(f"It ended with status {process.returncode} before it answered.")
        # Connecting is far cheaper than a request, and the starting server needs the CPU.
        if _is_listening(port):
            try:
                target = await Target.find(client, model=None)
                await target.send(input_tokens=8, output_tokens=1)
                return target
            except (StartError, httpx.HTTPError) as error:
                problem = str(error)
                if " answered 4" in problem:  # A server that gives a 4xx will go on giving it.
                    raise
        # Polling slows down as the start goes on, and adds at most about 0.5% to its time.
        await asyncio.sleep(_POLL_S + waited_s / 200)
    raise StartError(f"No token within {_START_TIMEOUT_S:g} s: {problem}")


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _stop(process: psutil.Popen) -> None:
    """Stops a server and its descendants, and waits until all have ended."""
    family: list[psutil.Process] = [process]
    with suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)

    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
    with suppress(psutil.TimeoutExpired):
        process.wait(_STOP_TIMEOUT_S)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for member in family:  # Some may have left the process group.
        with suppress(psutil.NoSuchProcess):
            member.kill()

    process.wait()
    for member in family:  # The next server must not share the cores with a dying one.
        with suppress(psutil.NoSuchProcess):
            while member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_S)
