"""A process's place among its worker's ranks."""

import socket
from dataclasses import dataclass

from kvrelay.models.shard import UNSHARDED, Shard


@dataclass(frozen=True)
class RankInfo:
    shard: Shard = UNSHARDED
    local_rank: int = 0
    master_host: str = "127.0.0.1"
    master_port: int = 0
    listen_host: str = "127.0.0.1"  # for rank 0
    listener: socket.socket | None = None  # on that port, if this process is to serve the store
    store_fd: int | None = None  # a memfd to meet in, in place of that port
