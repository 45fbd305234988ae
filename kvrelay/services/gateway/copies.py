"""Several gateway processes on one port, among which the kernel shares out the connections."""

import asyncio
import ctypes
import os
import signal
import socket
from collections.abc import Awaitable, Sequence
from contextlib import suppress

from kvrelay.config.listen import Listen
from kvrelay.errors import StartError
from kvrelay.preflight.environment.fatal_log import REPORT_FD_VARIABLE
from kvrelay.services.runtime.network import BACKLOG, bind

_PR_SET_PDEATHSIG = 1


class Copies:
    """To be made before the process has any thread or event loop, because it forks."""

    def __init__(self, listen: Listen, count: int) -> None:
        self.listener = bind(listen.host, listen.port, "--port")
        self._pids: list[int] = []
        if count == 1:
            return
        # That first socket, which shares with nobody, showed that no other server has the port.
        address, family, parent = self.listener.getsockname(), self.listener.family, os.getpid()
        self.listener.close()
        listeners = [
            socket.create_server(address, family=family, backlog=BACKLOG, reuse_port=True)
            for _ in range(count)
        ]
        self.listener = listeners[0]
        for listener in listeners[1:]:
            if pid := os.fork():
                self._pids.append(pid)
                continue
            self.listener, self._pids = listener, []
            _belong_to(parent)
            break
        for listener in listeners:
            if listener is not self.listener:
                listener.close()

    async def watch(self) -> None:
        """Raises when a copy ends, so that the gateway is never quietly smaller than it was."""
        if not self._pids:
            await asyncio.Event().wait()
        await asyncio.wait(_exits(self._pids), return_when=asyncio.FIRST_COMPLETED)
        raise StartError("One of the gateway's processes has ended.")

    def stop(self) -> Awaitable[object]:
        """Tells the copies to finish their requests. The result waits for them."""
        for pid in self._pids:
            os.kill(pid, signal.SIGTERM)  # never reaped, so the id is still theirs
        return asyncio.gather(*_exits(self._pids))


def _belong_to(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    if fd := os.environ.pop(REPORT_FD_VARIABLE, None):  # the first process speaks for all
        with suppress(OSError):
            os.close(int(fd))


def _exits(pids: Sequence[int]) -> list[asyncio.Task[None]]:
    async def wait(pid: int) -> None:
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        while os.waitid(os.P_PID, pid, flags) is None:  # noqa: ASYNC110, ASYNC222
            await asyncio.sleep(0.2)

    return [asyncio.create_task(wait(pid)) for pid in pids]
