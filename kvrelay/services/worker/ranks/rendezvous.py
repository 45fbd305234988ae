"""Brings a worker's ranks together: a store to meet at, links to rank 0, and a process group."""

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
from kvrelay.services.worker.ranks.executor import Executor
from kvrelay.services.worker.ranks.rank_info import RankInfo

_JOIN_S = 600
_NEVER = timedelta(days=365)  # rank 0 notices a hang, and a rank that loads slowly is none
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}

logger = logging.getLogger(__name__)


def rendezvous(rank_info: RankInfo, reporter: Reporter, *, on_gpu: bool) -> Executor:
    rank, size = rank_info.shard.rank, rank_info.shard.size
    place = (
        f"at {rank_info.master_host}:{rank_info.master_port}"
        if rank_info.store_fd is None
        else "on this host"
    )
    logger.info("Rank %d of %d is meeting the others %s", rank, size, place)
    try:
        store = _open_store(rank_info)
        links = _follow(store, rank_info) if rank else _lead(store, rank_info, reporter)
        address = _own_address(store, rank, links)
    except AuthenticationError:
        raise StartError("Rank 0 has another --cluster-token than this rank.") from None
    except (EOFError, OSError, RuntimeError) as error:
        cause = (str(error) or "it hung up").splitlines()[0]
        raise StartError(f"Rank {rank} could not meet the others {place}: {cause}") from None

    gpu = rank_info.local_rank % torch.cuda.device_count() if on_gpu else 0
    executor = Executor(reporter, rank_info.shard, links, gpu)
    for name, addresses in psutil.net_if_addrs().items():  # or they would guess from the host name
        if address in (known.address for known in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
    if on_gpu:
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # a port for diagnostics, open to any user
        torch.cuda.set_device(gpu)
    else:
        torch.set_num_threads(1)  # the kernels have their own threads
        os.environ["TORCH_GLOO_LAZY_INIT"] = "0"  # every pair connects now
    listening_before = _listening_fds()
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=_NEVER,
        device_id=torch.device("cuda", gpu) if on_gpu else None,
    )
    if not on_gpu:  # NCCL goes on using its ports
        executor.gather(None)
        _stop_listening(_listening_fds() - listening_before)
    executor.ranks = Collectives(size)
    return executor


def _listening_fds() -> set[int]:
    sockets = psutil.Process().net_connections("tcp")
    return {found.fd for found in sockets if found.status == psutil.CONN_LISTEN}


def _stop_listening(fds: set[int]) -> None:
    """Gloo keeps its port open after the last rank has connected, and has no call to close it.

    Each number stays taken, by a file that is never readable, because Gloo still holds it.
    """
    placeholder = os.eventfd(0)
    for fd in fds:
        os.dup2(placeholder, fd, inheritable=False)
    os.close(placeholder)


def _open_store(rank_info: RankInfo) -> Store:
    if rank_info.store_fd is not None:
        in_file = FileStore(f"/proc/self/fd/{rank_info.store_fd}")
        in_file.set_timeout(timedelta(seconds=_JOIN_S))
        return in_file
    store = TCPStore(
        rank_info.master_host,
        rank_info.master_port,
        is_master=rank_info.listener is not None,
        timeout=timedelta(seconds=_JOIN_S),
        wait_for_workers=False,
        master_listen_fd=rank_info.listener.detach() if rank_info.listener else None,
    )
    # torchrun's own store outlives the ranks that it restarts.
    return PrefixStore(f"kvrelay{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)


def _own_address(store: Store, rank: int, links: list[tuple[str, Connection]]) -> str:
    """Where the other ranks reach this one. A host's own name may stand for loopback there."""
    addresses = []
    for _, link in links:
        with socket.socket(fileno=os.dup(link.fileno())) as raw:
            addresses.append(str(raw.getsockname()[0]))
    address = min(addresses, key=is_loopback)
    if rank == 0:
        store.set("address", address)
    return store.get("address").decode() if is_loopback(address) else address


def _key(nonce: str) -> bytes:
    return (nonce + security.policy().presented).encode()


def _lead(store: Store, rank_info: RankInfo, reporter: Reporter) -> list[tuple[str, Connection]]:
    links: dict[int, tuple[str, Connection]] = {}
    size, nonce = rank_info.shard.size, secrets.token_hex(16)

    def give_up() -> None:
        absent = ", ".join(str(rank) for rank in range(1, size) if rank not in links)
        reporter.fail(StartError(f"These ranks did not join within {_JOIN_S} s: {absent}."))

    (deadline := threading.Timer(_JOIN_S, give_up)).start()
    with bind(rank_info.listen_host, 0, "--master-addr") as listener:
        store.set("lead", json.dumps([listener.getsockname()[1], nonce, size]))
        while len(links) < size - 1:
            link = _link(listener.accept()[0])
            try:
                deliver_challenge(link, _key(nonce))
                answer_challenge(link, _key(nonce))
                rank, name = json.loads(link.recv_bytes())
            except (AuthenticationError, EOFError, OSError):
                logger.warning("Turned away a process that lacks this worker's --cluster-token.")
                continue
            if rank in links:
                raise StartError(f"Both {links[rank][0]} and {name} joined. Check --node-rank.")
            links[rank] = (name, link)
    deadline.cancel()
    return [links[rank] for rank in sorted(links)]


def _follow(store: Store, rank_info: RankInfo) -> list[tuple[str, Connection]]:
    port, nonce, size = json.loads(store.get("lead"))
    if size != rank_info.shard.size:
        raise StartError(f"Rank 0 has --tensor-parallel-size {size}, not {rank_info.shard.size}.")
    link = _link(socket.create_connection((rank_info.master_host, port)))
    answer_challenge(link, _key(nonce))
    deliver_challenge(link, _key(nonce))
    name = f"rank {rank_info.shard.rank} (pid {os.getpid()} on {socket.gethostname()})"
    link.send_bytes(json.dumps([rank_info.shard.rank, name]).encode())
    return [("rank 0", link)]


def _link(raw: socket.socket) -> Connection:
    """It sends at once, and notices a host that has vanished."""
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {socket.TCP_NODELAY: 1, **_KEEPALIVE}.items():
        raw.setsockopt(socket.IPPROTO_TCP, option, value)
    return Connection(raw.detach())
