"""A process's place among its worker's ranks."""

import socket
from dataclasses import dataclass

from kvrelay.models.shard import UNSHARDED, Shard


@dataclass(frozen=True)
class RankInfo:
    """Which rank a process is, and where it finds the key-value store at which the ranks meet."""

    shard: Shard = UNSHARDED
    local_rank: int = 0  # among the ranks on this host
    master_host: str = "127.0.0.1"  # where other ranks reach rank 0 and the store
    master_port: int = 0
    listen_host: str = "127.0.0.1"  # where rank 0 listens
    listener: socket.socket | None = None  # bound to master_port, if this process serves the store
    store_fd: int | None = None  # a memfd that holds the store, for ranks that need no port for it
