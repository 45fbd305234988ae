"""Brings a worker's ranks together at its start.

The ranks first meet at one of torch's key-value stores, where rank 0 publishes a port. Each other
rank connects to that port, and both ends prove that they know the cluster token. Those links carry
the executor's calls. Last, the ranks form the torch.distributed process group for the collectives.
"""

import json
import logging
import os
import secrets
import socket
import threading
from datetime import timedelta
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

import psutil
import torch
from torch import distributed
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from kvrelay.errors import StartError
from kvrelay.services.runtime import security
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.runtime.network import bind, is_loopback
from kvrelay.services.worker.ranks.collectives import Collectives
from kvrelay.services.worker.ranks.executor import Executor, RankLink
from kvrelay.services.worker.ranks.rank_info import RankInfo

_JOIN_TIMEOUT_S = 600
# Collectives never time out. Rank 0 notices a hang by itself, and a rank may be slow to load.
_COLLECTIVE_TIMEOUT = timedelta(days=365)
_TCP_OPTIONS = {
    socket.TCP_NODELAY: 1,
    socket.TCP_KEEPIDLE: 10,  # seconds
    socket.TCP_KEEPINTVL: 5,  # seconds
    socket.TCP_KEEPCNT: 3,
}
# Rank 0 writes these keys in the store.
_INVITATION_KEY = "lead"  # its port, a nonce and the number of ranks
_ADDRESS_KEY = "address"

logger = logging.getLogger(__name__)


def rendezvous(rank_info: RankInfo, reporter: Reporter, *, on_gpu: bool) -> Executor:
    """Blocks until all ranks have joined, and returns this rank's executor."""
    store, links, address = _meet(rank_info, reporter)
    gpu = rank_info.local_rank % torch.cuda.device_count() if on_gpu else 0
    executor = Executor(reporter, rank_info.shard, links, gpu)
    _choose_interface(address)
    if on_gpu:
        _start_nccl(store, executor)
    else:
        _start_gloo(store, executor)
    executor.collectives = Collectives(rank_info.shard.size)
    return executor


def _meet(rank_info: RankInfo, reporter: Reporter) -> tuple[Store, list[RankLink], str]:
    """Returns the store, this rank's links, and the address at which the others reach it."""
    rank = rank_info.shard.rank
    if rank_info.store_fd is None:
        place = f"at {rank_info.master_host}:{rank_info.master_port}"
    else:
        place = "on this host"
    logger.info("Rank %d of %d is meeting the others %s", rank, rank_info.shard.size, place)
    try:
        store = _open_store(rank_info)
        if rank == 0:
            links = _accept_ranks(store, rank_info, reporter)
        else:
            links = [_connect_to_rank_0(store, rank_info)]
        return store, links, _own_address(store, rank, links)
    except AuthenticationError:
        raise StartError("Rank 0 has another --cluster-token than this rank.") from None
    except (EOFError, OSError, RuntimeError) as error:
        cause = (str(error) or "it hung up").splitlines()[0]
        raise StartError(f"Rank {rank} could not meet the others {place}: {cause}") from None


def _open_store(rank_info: RankInfo) -> Store:
    timeout = timedelta(seconds=_JOIN_TIMEOUT_S)
    if rank_info.store_fd is not None:
        file_store = FileStore(f"/proc/self/fd/{rank_info.store_fd}")
        file_store.set_timeout(timeout)
        return file_store
    tcp_store = TCPStore(
        rank_info.master_host,
        rank_info.master_port,
        is_master=rank_info.listener is not None,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=rank_info.listener.detach() if rank_info.listener else None,
    )
    # torchrun's own store outlives the ranks that it restarts, so each attempt has its own keys.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    return PrefixStore(f"kvrelay{attempt}", tcp_store)


def _accept_ranks(store: Store, rank_info: RankInfo, reporter: Reporter) -> list[RankLink]:
    """Waits on rank 0 for every other rank to connect, and returns their links in rank order."""
    links: dict[int, RankLink] = {}
    world_size = rank_info.shard.size
    nonce = secrets.token_hex(16)

    def give_up() -> None:
        absent = ", ".join(str(rank) for rank in range(1, world_size) if rank not in links)
        reporter.fail(StartError(f"These ranks did not join within {_JOIN_TIMEOUT_S} s: {absent}."))

    deadline = threading.Timer(_JOIN_TIMEOUT_S, give_up)
    deadline.start()
    with bind(rank_info.listen_host, port=0, flag="--master-addr") as listener:
        port = listener.getsockname()[1]
        store.set(_INVITATION_KEY, json.dumps([port, nonce, world_size]))
        while len(links) < world_size - 1:
            accepted, _ = listener.accept()
            connection = _as_connection(accepted)
            try:
                deliver_challenge(connection, _auth_key(nonce))
                answer_challenge(connection, _auth_key(nonce))
                rank, name = json.loads(connection.recv_bytes())
            except (AuthenticationError, EOFError, OSError):
                logger.warning("Turned away a process that lacks this worker's --cluster-token.")
                continue
            if rank in links:
                raise StartError(f"Both {links[rank].name} and {name} joined. Check --node-rank.")
            links[rank] = RankLink(name, connection)
    deadline.cancel()
    return [links[rank] for rank in sorted(links)]


def _connect_to_rank_0(store: Store, rank_info: RankInfo) -> RankLink:
    shard = rank_info.shard
    port, nonce, world_size = json.loads(store.get(_INVITATION_KEY))
    if world_size != shard.size:
        raise StartError(f"Rank 0 has --tensor-parallel-size {world_size}, not {shard.size}.")
    connection = _as_connection(socket.create_connection((rank_info.master_host, port)))
    answer_challenge(connection, _auth_key(nonce))
    deliver_challenge(connection, _auth_key(nonce))
    name = f"rank {shard.rank} (pid {os.getpid()} on {socket.gethostname()})"
    connection.send_bytes(json.dumps([shard.rank, name]).encode())
    return RankLink("rank 0", connection)


def _auth_key(nonce: str) -> bytes:
    """Returns a secret that only a process with both the store and the cluster token can know."""
    return (nonce + security.policy().presented).encode()


def _as_connection(tcp_socket: socket.socket) -> Connection:
    """Wraps a socket, and sets it to send without delay and to notice a host that has vanished."""
    tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _TCP_OPTIONS.items():
        tcp_socket.setsockopt(socket.IPPROTO_TCP, option, value)
    return Connection(tcp_socket.detach())


def _own_address(store: Store, rank: int, links: list[RankLink]) -> str:
    """Returns the address at which the other ranks reach this one.

    A rank on rank 0's host may have connected over loopback, which is of no use to ranks on other
    hosts. It then takes rank 0's address.
    """
    addresses = [_local_address(link.connection) for link in links]
    address = min(addresses, key=is_loopback)  # This prefers one that is not loopback.
    if rank == 0:
        store.set(_ADDRESS_KEY, address)
    return store.get(_ADDRESS_KEY).decode() if is_loopback(address) else address


def _local_address(connection: Connection) -> str:
    with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
        return str(duplicate.getsockname()[0])


def _choose_interface(address: str) -> None:
    """Points Gloo and NCCL at the interface with this address, or they would guess one."""
    for interface, assigned in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in assigned):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            # The "=" asks NCCL for an exact match.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def _start_nccl(store: Store, executor: Executor) -> None:
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # RAS opens a diagnostic port to any local user.
    torch.cuda.set_device(executor.gpu)
    distributed.init_process_group(
        "nccl",
        store=store,
        rank=executor.shard.rank,
        world_size=executor.shard.size,
        timeout=_COLLECTIVE_TIMEOUT,
        device_id=torch.device("cuda", executor.gpu),
    )


def _start_gloo(store: Store, executor: Executor) -> None:
    """Forms the process group, and then closes Gloo's ports, which unlike NCCL's are done with."""
    torch.set_num_threads(1)  # The CPU kernels have threads of their own.
    os.environ["TORCH_GLOO_LAZY_INIT"] = "0"  # This makes every pair of ranks connect now.
    listening_before = _listening_fds()
    distributed.init_process_group(
        "gloo",
        store=store,
        rank=executor.shard.rank,
        world_size=executor.shard.size,
        timeout=_COLLECTIVE_TIMEOUT,
    )
    executor.gather(None)  # This waits until every rank has connected.
    _stop_listening(_listening_fds() - listening_before)


def _listening_fds() -> set[int]:
    connections = psutil.Process().net_connections("tcp")
    return {entry.fd for entry in connections if entry.status == psutil.CONN_LISTEN}


def _stop_listening(fds: set[int]) -> None:
    """Closes listening sockets behind Gloo's back, since it has no call for that.

    Gloo still holds the descriptors, so their numbers must not be reused. Each is replaced by a
    file that never becomes readable.
    """
    placeholder = os.eventfd(0)
    for fd in fds:
        os.dup2(placeholder, fd, inheritable=False)
    os.close(placeholder)
