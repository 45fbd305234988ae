"""Finds a worker process's rank, and starts the host's other ranks unless a launcher does."""

import argparse
import os
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence

from kvrelay.errors import StartError
from kvrelay.kernels.choice import choose_device
from kvrelay.kernels.cuda.gpus import visible_gpus
from kvrelay.launch.host import physical_cores, share_cores
from kvrelay.launch.spawn import spawn
from kvrelay.models.shard import Shard
from kvrelay.preflight.environment.process_exit import Death, OomWatch
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.runtime.network import bind, is_wildcard
from kvrelay.services.worker.ranks.rank_info import RankInfo

_THIS_HOST = ("127.0.0.1", "::1", "localhost")
_STORE_FD_VARIABLE = "KVRELAY_STORE_FD"
_OWN_REPORT_S = 0.2  # a rank that could say why it failed has done so by then


def rank_environment(rank: int, size: int, local_rank: int, host: str, port: int) -> dict[str, str]:
    """As torchrun sets it."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
    return dict(zip(names, map(str, (rank, size, local_rank, host, port)), strict=True))


def find_rank(
    args: argparse.Namespace, reporter: Reporter, command: Sequence[str], secrets: Mapping[str, str]
) -> RankInfo:
    """`command` starts another rank of this worker."""
    size, nodes = args.tensor_parallel_size, args.nnodes
    if "RANK" in os.environ and (size > 1 or "TORCHELASTIC_RUN_ID" in os.environ):
        return _given_rank_info(args)
    if size % nodes or args.node_rank >= nodes:
        raise StartError(
            f"--nnodes {nodes} must divide --tensor-parallel-size ({size}), "
            f"and be more than --node-rank ({args.node_rank})."
        )
    if size == 1:
        return RankInfo()
    here, host, port = size // nodes, args.master_addr, args.master_port if nodes > 1 else 0
    if choose_device(args.device, args.kernels) == "cuda" and 0 < len(visible_gpus()) < here:
        raise StartError(
            f"This host is to run {here} ranks, each on its own GPU, "
            f"and sees {len(visible_gpus())}. Check CUDA_VISIBLE_DEVICES, or give --nnodes."
        )
    first = args.node_rank * here
    # Ranks that all descend from this process meet in a file, which no other user can open.
    store_fd = os.memfd_create("kvrelay-store") if nodes == 1 else None
    rank_info = _rank_info(args, first, 0, host, port, store_fd)
    inherited = [] if store_fd is None else [store_fd]
    shares, oom = share_cores(physical_cores(), here), OomWatch()
    for local in range(1, here):
        place = rank_environment(first + local, size, local, host, rank_info.master_port)
        if store_fd is not None:
            place[_STORE_FD_VARIABLE] = str(store_fd)
        process = spawn(command, {**secrets, **place}, shares[local], pass_fds=inherited)
        watch = (first + local, process, oom, reporter)
        threading.Thread(target=_mourn, args=watch, daemon=True).start()
    os.sched_setaffinity(0, shares[0])
    return rank_info


def _given_rank_info(args: argparse.Namespace) -> RankInfo:
    try:
        rank, size, port = (int(os.environ[key]) for key in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        host, local_rank = os.environ["MASTER_ADDR"], int(os.environ.get("LOCAL_RANK", "0"))
    except (KeyError, ValueError) as error:
        raise StartError(
            f"RANK is set, but not the rest of torchrun's environment: {error}"
        ) from None
    if size != args.tensor_parallel_size or not 0 <= rank < size:
        raise StartError(
            f"The launcher made this rank {rank} of {size}, "
            f"and --tensor-parallel-size is {args.tensor_parallel_size}."
        )
    store_fd = int(os.environ[_STORE_FD_VARIABLE]) if _STORE_FD_VARIABLE in os.environ else None
    return _rank_info(args, rank, local_rank, host, port, store_fd) if size > 1 else RankInfo()


def _rank_info(
    args: argparse.Namespace, rank: int, local_rank: int, host: str, port: int, store_fd: int | None
) -> RankInfo:
    shard, listener = Shard(rank, args.tensor_parallel_size, args.enable_expert_parallel), None
    # The name by which the other hosts know this one may mean nothing here, or loopback.
    listen_host = args.host if is_wildcard(args.host) and host not in _THIS_HOST else host
    has_store = store_fd is not None or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if rank == 0 and not has_store:
        listener = bind(listen_host, port, "--master-port")
        port = listener.getsockname()[1]
    return RankInfo(shard, local_rank, host, port, listen_host, listener, store_fd)


def _mourn(rank: int, process: subprocess.Popen[bytes], oom: OomWatch, reporter: Reporter) -> None:
    if status := process.wait():
        time.sleep(_OWN_REPORT_S)
        death = Death(status, "")
        lines = [f"rank {rank} (pid {process.pid}) {death.ending}.", *death.details(oom)]
        reporter.fail(StartError("\n".join(lines)))
