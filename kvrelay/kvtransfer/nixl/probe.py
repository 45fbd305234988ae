"""Tries NIXL the way that workers use it. NIXL may abort or hang, so this runs in a child process.

Most imports are inside the functions, because `load` runs at every start and needs few of them.
"""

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
from kvrelay.kvtransfer.nixl.agent import (
    Agent,
    Region,
    RemoteEndpoint,
    load_bindings,
    usable_builds,
)

_PAGE_BYTES = 384 << 10
_PAGES = 128
_TOTAL_BYTES = _PAGES * _PAGE_BYTES
_ROUNDS = 4
_RECEIVER_NAME = "probe-receiver"

# With UCX_PROTO_INFO, UCX logs a table of the transport that it uses for each size of write. This
# finds the transport in the last row, which is for the largest writes.
_LARGE_WRITE_TRANSPORT = re.compile(
    r"remote memory write by.*?\.\.inf *\|[^|]*\| *([^|]*?) *\|", re.DOTALL
)


def load() -> None:
    """Imports the build of NIXL that workers would use."""
    try:
        load_bindings()
    except StartError:
        # Importing the whole package fails with an error that says more.
        for package in usable_builds():
            if find_spec(package):
                import_module(package)
        raise


def start_agent() -> None:
    """Starts an agent, which may fail where the import does not."""
    Agent("probe", [], loopback=True)


def transfer() -> dict[str, Any]:
    """Writes pages of host memory into another process, which checks every byte.

    Returns the transport that UCX chose, the size of a write, and the best rate.
    """
    our_socket, their_socket = socket.socketpair()
    command = [sys.executable, "-P", "-m", __name__, str(their_socket.fileno())]
    with (
        subprocess.Popen(command, pass_fds=[their_socket.fileno()]) as receiver,
        Connection(our_socket.detach()) as connection,
    ):
        their_socket.close()
        ucx_log = Path(f"/proc/self/fd/{os.memfd_create('ucx.log')}")
        os.environ.update(UCX_PROTO_INFO="y", UCX_LOG_FILE=str(ucx_log))
        try:
            best_time_s = _send(connection)
        except (EOFError, ConnectionError):
            raise StartError(f"the receiver ended with status {receiver.wait()}.") from None
        transports = _LARGE_WRITE_TRANSPORT.findall(ucx_log.read_text(errors="replace"))
    return {
        "transport": transports[-1] if transports else "a transport that UCX did not name",
        "bytes": _TOTAL_BYTES,
        "bytes_per_s": _TOTAL_BYTES / best_time_s,
    }


def _send(connection: "Connection[Any, Any]") -> float:
    """Writes the pattern several times, and returns the seconds that the quickest write took."""
    from kvrelay.engine.cache.pages import PageRef
    from kvrelay.kernels.memory import host_pool
    from kvrelay.kvtransfer.nixl.writer import KvWriter, WriteOutcome
    from kvrelay.kvtransfer.outgoing import Write
    from kvrelay.kvtransfer.reshard import Heads

    pool = host_pool(_PAGE_BYTES, _PAGES, shared=False)
    pool.memory[:] = _pattern()
    one_head = Heads(total=1, size_bytes=_PAGE_BYTES)
    writer = KvWriter("probe-writer", [pool], [one_head], loopback=True)
    endpoint: RemoteEndpoint = connection.recv()
    writer.connect(_RECEIVER_NAME, [endpoint])

    pages = tuple(PageRef(group=0, table_index=page, page=page) for page in range(_PAGES))
    write = Write("probe", _RECEIVER_NAME, sources=pages, destinations=pages)
    times_s = []
    for _ in range(_ROUNDS):
        began_s = time.perf_counter()
        outcome = writer.write(write).result()
        if not WriteOutcome.together([outcome]):
            raise StartError("NIXL refused the write.")
        times_s.append(time.perf_counter() - began_s)

    connection.send("written")
    arrived_intact = connection.recv()
    if not arrived_intact:
        raise StartError("the bytes that arrived differ from those that were sent.")
    return min(times_s)


def _receive(connection: "Connection[Any, Any]") -> None:
    from kvrelay.kernels.memory import host_pool

    pool = host_pool(_PAGE_BYTES, _PAGES, shared=True)
    regions = [Region.of(pool)]
    agent = Agent(_RECEIVER_NAME, regions, loopback=True)
    connection.send(agent.endpoint(regions))
    connection.recv()  # This waits until the sender has written.
    arrived_intact = bool((pool.memory == _pattern()).all())
    connection.send(arrived_intact)
    os._exit(0)


def _pattern() -> Any:
    """Returns pages of bytes in which no word repeats, so that a misplaced one shows."""
    import numpy as np

    words = np.arange(_TOTAL_BYTES // np.uint32().itemsize, dtype=np.uint32)
    return words.view(np.uint8).reshape(_PAGES, _PAGE_BYTES)


if __name__ == "__main__":
    _receive(Connection(int(sys.argv[1])))
