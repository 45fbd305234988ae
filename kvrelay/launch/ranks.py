"""Finds a worker process's rank, and starts the host's other ranks unless a launcher does."""

import os
import subprocess
import threading
import time

from kvrelay.config.commands import WorkerConfig
from kvrelay.errors import StartError
from kvrelay.kernels.cuda.gpus import visible_gpus
from kvrelay.launch.host import physical_cores, share_cores
from kvrelay.launch.spawn import service_command, spawn
from kvrelay.models.shard import Shard
from kvrelay.preflight.environment.fatal_log import REPORT_FD_VARIABLE
from kvrelay.preflight.environment.process_exit import OomWatch, ProcessExit
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.runtime.network import bind, is_wildcard
from kvrelay.services.worker.ranks.rank_info import RankInfo

_LOOPBACK_NAMES = ("127.0.0.1", "::1", "localhost")
_STORE_FD_VARIABLE = "KVRELAY_STORE_FD"
_OWN_REPORT_WAIT_S = 0.2  # A rank that could say why it failed has done so by then.


def rank_environment(
    *, rank: int, world_size: int, local_rank: int, master_host: str, master_port: int
) -> dict[str, str]:
    """Returns the variables with which torchrun would start this rank."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_RANK": str(local_rank),
        "MASTER_ADDR": master_host,
        "MASTER_PORT": str(master_port),
    }


def start_ranks(config: WorkerConfig, reporter: Reporter) -> RankInfo:
    """Returns this process's rank. The first rank on a host also starts the others there."""
    world_size = config.tensor_parallel_size
    # A worker of one rank ignores a stray RANK, unless torchrun itself has set it.
    expects_launcher = world_size > 1 or "TORCHELASTIC_RUN_ID" in os.environ
    if expects_launcher and "RANK" in os.environ:
        return _rank_from_environment(config)
    if world_size % config.nnodes or config.node_rank >= config.nnodes:
        raise StartError(
            f"--nnodes {config.nnodes} must divide --tensor-parallel-size ({world_size}), "
            f"and be more than --node-rank ({config.node_rank})."
        )
    if world_size == 1:
        return RankInfo()

    local_ranks = world_size // config.nnodes
    if config.on_gpu and 0 < len(visible_gpus()) < local_ranks:
        raise StartError(
            f"This host is to run {local_ranks} ranks, each on its own GPU, "
            f"and sees {len(visible_gpus())}. Check CUDA_VISIBLE_DEVICES, or give --nnodes."
        )
    # Ranks that all descend from this process meet in a memfd, which no other user can open.
    is_one_host = config.nnodes == 1
    rank_info = _rank_info(
        config,
        rank=config.node_rank * local_ranks,
        local_rank=0,
        master_host=config.master_addr,
        master_port=0 if is_one_host else config.master_port,
        store_fd=os.memfd_create("kvrelay-store") if is_one_host else None,
    )
    _start_other_ranks(config, rank_info, local_ranks, reporter)
    return rank_info


def _start_other_ranks(
    config: WorkerConfig, first: RankInfo, local_ranks: int, reporter: Reporter
) -> None:
    """Starts them on their shares of the cores, and keeps this process to its own share."""
    cores_by_rank = share_cores(physical_cores(), local_ranks)
    oom_watch = OomWatch()
    # A process that has somewhere to report to does not probe the libraries, which are known to
    # load by now. The reports are discarded, because a rank tells rank 0 why it fails.
    report_fd = os.open(os.devnull, os.O_WRONLY)
    shared_environment = config.secret_environment() | {REPORT_FD_VARIABLE: str(report_fd)}
    inherited_fds = [report_fd]
    if first.store_fd is not None:
        shared_environment[_STORE_FD_VARIABLE] = str(first.store_fd)
        inherited_fds.append(first.store_fd)

    for local_rank in range(1, local_ranks):
        rank = first.shard.rank + local_rank
        environment = shared_environment | rank_environment(
            rank=rank,
            world_size=config.tensor_parallel_size,
            local_rank=local_rank,
            master_host=first.master_host,
            master_port=first.master_port,
        )
        cores = cores_by_rank[local_rank]
        process = spawn(service_command(config), environment, cores, pass_fds=inherited_fds)
        threading.Thread(
            target=_fail_with_rank, args=(rank, process, oom_watch, reporter), daemon=True
        ).start()
    os.close(report_fd)
    os.sched_setaffinity(0, cores_by_rank[0])


def _rank_from_environment(config: WorkerConfig) -> RankInfo:
    try:
        rank = int(os.environ["RANK"])
        world_size = int(os.environ["WORLD_SIZE"])
        master_port = int(os.environ["MASTER_PORT"])
        master_host = os.environ["MASTER_ADDR"]
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    except (KeyError, ValueError) as error:
        raise StartError(
            f"RANK is set, but not the rest of torchrun's environment: {error}"
        ) from None
    if world_size != config.tensor_parallel_size or not 0 <= rank < world_size:
        raise StartError(
            f"The launcher made this rank {rank} of {world_size}, "
            f"and --tensor-parallel-size is {config.tensor_parallel_size}."
        )
    if world_size == 1:
        return RankInfo()
    store_fd = os.environ.get(_STORE_FD_VARIABLE)
    return _rank_info(
        config,
        rank=rank,
        local_rank=local_rank,
        master_host=master_host,
        master_port=master_port,
        store_fd=int(store_fd) if store_fd else None,
    )


def _rank_info(
    config: WorkerConfig,
    *,
    rank: int,
    local_rank: int,
    master_host: str,
    master_port: int,
    store_fd: int | None,
) -> RankInfo:
    """Returns the rank's info. Rank 0 binds the master port, unless there is a store already."""
    listen_host = master_host
    if is_wildcard(config.host) and master_host not in _LOOPBACK_NAMES:
        # The name by which the other hosts know this one may mean nothing here, or loopback.
        listen_host = config.host

    torchrun_has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    listener = None
    if rank == 0 and store_fd is None and not torchrun_has_store:
        listener = bind(listen_host, master_port, "--master-port")
        master_port = listener.getsockname()[1]
    return RankInfo(
        shard=Shard(rank, config.tensor_parallel_size, config.enable_expert_parallel),
        local_rank=local_rank,
        master_host=master_host,
        master_port=master_port,
        listen_host=listen_host,
        listener=listener,
        store_fd=store_fd,
    )


def _fail_with_rank(
    rank: int, process: subprocess.Popen[bytes], oom_watch: OomWatch, reporter: Reporter
) -> None:
    """Waits for another rank, and ends this process with the cause if that one fails."""
    status = process.wait()
    if status == 0:
        return
    time.sleep(_OWN_REPORT_WAIT_S)
    ending = ProcessExit(status, "")
    lines = [f"rank {rank} (pid {process.pid}) {ending.ending}.", *ending.details(oom_watch)]
    reporter.fail(StartError("\n".join(lines)))
