"""Chooses the path of a link: straight into the receiver's pools, or through staging buffers."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import product
from typing import NamedTuple

_REMEMBERED_PEERS = 1024

logger = logging.getLogger(__name__)


class KvPath(Enum):
    DIRECT = auto()
    STAGED = auto()


class Choice(NamedTuple):
    path: KvPath
    reason: str = ""  # It is empty between two workers on the CPU, which have no other path.


class NoPathError(Exception):
    """KV cannot move between the two workers."""


@dataclass(frozen=True)
class GpuAccess:
    """How UCX can reach a worker's GPU memory. A `why` is empty if nothing is in the way."""

    why_unregistrable: str
    why_no_rdma: str
    why_no_ipc: str
    process_table: str  # CUDA IPC works only between processes that share it.
    gpus: tuple[str, ...]  # the UUID of each rank's

    @staticmethod
    def together(ranks: Sequence["GpuAccess"]) -> "GpuAccess":
        """Combines those of a worker's ranks. What hinders one rank hinders the worker."""
        process_tables = {rank.process_table for rank in ranks}
        return GpuAccess(
            why_unregistrable=max(rank.why_unregistrable for rank in ranks),
            why_no_rdma=max(rank.why_no_rdma for rank in ranks),
            why_no_ipc=max(rank.why_no_ipc for rank in ranks),
            process_table=process_tables.pop() if len(process_tables) == 1 else "",
            gpus=tuple(gpu for rank in ranks for gpu in rank.gpus),
        )


def choose_path(
    sender: GpuAccess | None,
    receiver: GpuAccess | None,
    has_peer_access: Callable[[str, str], bool],
) -> Choice:
    """None stands for a worker whose pools are in host memory, and which has no staging buffer.

    `has_peer_access` says whether one GPU of this host can write to another.
    """
    refusal = _at_either_end(
        sender.why_unregistrable if sender else "", receiver.why_unregistrable if receiver else ""
    )
    if sender is None or receiver is None:
        if refusal:
            raise NoPathError(f"{refusal}, and a worker on the CPU cannot stage KV")
        return Choice(KvPath.DIRECT, "one worker is on the CPU" if sender or receiver else "")
    if refusal:
        return Choice(KvPath.STAGED, refusal)

    why_no_ipc = _why_no_ipc(sender, receiver, has_peer_access)
    if not why_no_ipc:
        return Choice(KvPath.DIRECT, "the link has CUDA IPC")
    why_no_rdma = _at_either_end(sender.why_no_rdma, receiver.why_no_rdma)
    if not why_no_rdma:
        return Choice(KvPath.DIRECT, "both workers have GPUDirect RDMA")
    return Choice(
        KvPath.STAGED, f"the link has neither CUDA IPC ({why_no_ipc}) nor RDMA ({why_no_rdma})"
    )


@functools.lru_cache(maxsize=_REMEMBERED_PEERS)
def announce(sender_id: str, receiver_id: str, choice: Choice) -> None:
    """Logs the path between two workers. The cache keeps a link that reconnects from doing so."""
    if choice.reason:
        way = "through pinned host memory" if choice.path is KvPath.STAGED else "from pool to pool"
        logger.info(
            "From %s to %s, KV goes %s, because %s.", sender_id, receiver_id, way, choice.reason
        )


def _why_no_ipc(
    sender: GpuAccess, receiver: GpuAccess, has_peer_access: Callable[[str, str], bool]
) -> str:
    if why := _at_either_end(sender.why_no_ipc, receiver.why_no_ipc):
        return why
    if not sender.process_table or sender.process_table != receiver.process_table:
        return "the workers do not share a host and a pid namespace"
    pairs = product(sender.gpus, receiver.gpus)
    if not all(source == target or has_peer_access(source, target) for source, target in pairs):
        return "the driver reports no peer access between their GPUs"
    return ""


def _at_either_end(at_sender: str, at_receiver: str) -> str:
    """Returns what is in the way, and on which worker, or "" if nothing is."""
    if at_sender == at_receiver:
        return at_sender
    if at_sender:
        return f"on the sender, {at_sender}"
    return f"on the receiver, {at_receiver}"
