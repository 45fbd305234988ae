"""Starts a server from its command, weighs its processes, and stops them."""

import asyncio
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
_PORTS = range(20_000, 32_000)  # below those that the kernel may hand to the server's own sockets
_START_S = 900.0  # vLLM's first start compiles for minutes
_STOP_S = 3.0
_LOG_TAIL_BYTES = 3000


@dataclass(frozen=True)
class Server:
    name: str
    command: tuple[str, ...]  # with {port} where its port goes
    flags: tuple[str, ...] | None = None  # of `kvrelay serve`. None for a peer


def kvrelay_server(name: str, model: Path, flags: Sequence[str]) -> Server:
    command = (*KVRELAY, "serve", str(model), "--port", "{port}", "--grpc-port", "0", *flags)
    return Server(name, command, tuple(flags))


@dataclass(frozen=True)
class RunningServer:
    target: Target
    process: psutil.Process
    start_s: float  # from the command to the first token

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def pss_bytes(self) -> int:
        """A page that several processes share counts once in all."""
        total = 0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total


def _free_port() -> int:
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", random.choice(_PORTS))) as probe:
            return int(probe.getsockname()[1])


@asynccontextmanager
async def running(
    server: Server, env: dict[str, str] | None = None
) -> AsyncIterator[RunningServer]:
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
                target = await _first_token(client, port, process)
                yield RunningServer(target, process, time.perf_counter() - began_s)
            except (StartError, httpx.HTTPError) as error:
                tail = os.pread(log.fileno(), _LOG_TAIL_BYTES, max(0, log.tell() - _LOG_TAIL_BYTES))
                output = tail.decode(errors="replace")
                raise StartError(f"{server.name}: {error}\nIts output ends:\n{output}") from None
            finally:
                _stop(process)


async def _first_token(client: httpx.AsyncClient, port: int, process: psutil.Popen) -> Target:
    began_s, problem = time.perf_counter(), "its port is closed"
    while (waited_s := time.perf_counter() - began_s) < _START_S:
        if process.poll() is not None:
            raise StartError(f"It ended with status {process.returncode} before it answered.")
        with socket.socket() as probe:  # far cheaper than a request, and the server needs the CPU
            listens = probe.connect_ex(("127.0.0.1", port)) == 0
        try:
            if listens:
                target = await Target.find(client, None)
                await target.send(8, 1)
                return target
        except (StartError, httpx.HTTPError) as error:
            problem = str(error)
            if " answered 4" in problem:  # it is up, and will go on refusing
                raise
        await asyncio.sleep(0.01 + waited_s / 200)
    raise StartError(f"No token within {_START_S:g} s: {problem}")


def _stop(process: psutil.Popen) -> None:
    family: list[psutil.Process] = [process]
    with suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
    with suppress(psutil.TimeoutExpired):
        process.wait(_STOP_S)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for member in family:  # some have left the group
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    for member in family:  # the next server must not share the cores with a dying one
        with suppress(psutil.NoSuchProcess):
            while member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
