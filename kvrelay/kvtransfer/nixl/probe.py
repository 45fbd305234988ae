"""Tries NIXL as workers use it. For a child process, since it may abort or hang."""

import os
import re
import socket
import subprocess
import sys
import time
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kvrelay.errors import StartError
from kvrelay.kvtransfer.nixl.agent import Agent, Region
from kvrelay.kvtransfer.nixl.bindings import load_bindings, usable_builds

_PAGE_BYTES, _PAGES, _ROUNDS = 384 << 10, 128, 4
# UCX's table of how it writes. Its last row is for the largest writes.
_WRITE_ROW = re.compile(r"remote memory write by.*?\.\.inf *\|[^|]*\| *([^|]*?) *\|", re.DOTALL)


def load() -> None:
    """Imports the build that workers would use."""
    try:
        load_bindings()
    except StartError:
        for package in filter(find_spec, usable_builds()):
            import_module(package)  # its own error says more
        raise


def transfer() -> dict[str, Any]:
    """Writes pages of host memory into another process, which checks every byte."""
    from kvrelay.engine.cache.kv_cache import PageRef
    from kvrelay.kernels.memory import host_pool
    from kvrelay.kvtransfer.nixl.registered_memory import RegisteredMemory
    from kvrelay.kvtransfer.nixl.writer import KvWriter, Outcome
    from kvrelay.kvtransfer.reshard import Heads
    from kvrelay.kvtransfer.sender import Write

    ours, theirs = socket.socketpair()
    command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
    with (
        subprocess.Popen(command, pass_fds=[theirs.fileno()]) as receiver,
        Connection(ours.detach()) as link,
    ):
        theirs.close()
        log = Path(f"/proc/self/fd/{os.memfd_create('ucx.log')}")
        os.environ.update(UCX_PROTO_INFO="y", UCX_LOG_FILE=str(log))
        pool = host_pool(_PAGE_BYTES, _PAGES, shared=False)
        pool.memory[:] = _pattern()
        kv_writer = KvWriter(
            "trial-writer", RegisteredMemory([pool]), [Heads(1, _PAGE_BYTES)], loopback=True
        )
        slots = tuple(PageRef(0, page, page) for page in range(_PAGES))
        try:
            kv_writer.connect("trial-receiver", [link.recv()])
            times_s = []
            for _ in range(_ROUNDS):
                began_s = time.perf_counter()
                outcome = kv_writer.write(Write("trial", "trial-receiver", slots, slots)).result()
                if not Outcome.together([outcome]):
                    raise StartError("NIXL refused the write.")
                times_s.append(time.perf_counter() - began_s)
            link.send("written")
            if not link.recv():
                raise StartError("the bytes that arrived differ from those that were sent.")
        except (EOFError, ConnectionError):
            raise StartError(f"the receiver ended with status {receiver.wait()}.") from None
        transports = _WRITE_ROW.findall(log.read_text(errors="replace"))
    return {
        "transport": transports[-1] if transports else "a transport that UCX did not name",
        "bytes": pool.memory.nbytes,
        "bytes_per_s": pool.memory.nbytes / min(times_s),
    }


def _pattern() -> Any:
    import numpy as np

    return np.arange(_PAGES * _PAGE_BYTES // 4, dtype=np.uint32).view(np.uint8).reshape(_PAGES, -1)


def _receive(link: "Connection[Any, Any]") -> None:
    from kvrelay.kernels.memory import host_pool

    pool = host_pool(_PAGE_BYTES, _PAGES, shared=True)
    regions = [Region.of(pool)]
    agent = Agent("trial-receiver", regions, loopback=True)
    link.send(agent.endpoint(regions))
    link.recv()
    link.send(bool((pool.memory == _pattern()).all()))
    os._exit(0)


if __name__ == "__main__":
    _receive(Connection(int(sys.argv[1])))
