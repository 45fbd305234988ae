"""Starts a worker: loads its engine, and gives it its components."""

import asyncio
import logging
import os
from pathlib import Path

from kvrelay.config.api import TextOptions
from kvrelay.config.engine import EngineOptions
from kvrelay.config.faults import FenceOptions
from kvrelay.config.listen import Listen
from kvrelay.directory import schema
from kvrelay.kernels.choice import choose_kernels
from kvrelay.kvtransfer.nixl import ucx
from kvrelay.kvtransfer.nixl.endpoint import why_fence_is_unsound
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.runtime.network import is_loopback, open_server
from kvrelay.services.transfer.fetching import FetchingComponent
from kvrelay.services.transfer.receiving import ReceivingComponent
from kvrelay.services.transfer.sending import SendingComponent
from kvrelay.services.worker.checksums import PageChecksums
from kvrelay.services.worker.kv_transport import Inbound, open_inbound, open_outbound
from kvrelay.services.worker.load import load_engine
from kvrelay.services.worker.ranks.executor import Executor
from kvrelay.services.worker.ranks.rank_info import RankInfo
from kvrelay.services.worker.tiering import TierComponent
from kvrelay.services.worker.worker import Worker

logger = logging.getLogger(__name__)


async def run_worker(
    reporter: Reporter,
    role: str,
    model: str,
    options: EngineOptions,
    text: TextOptions,
    listen: Listen,
    redis_url: str | None,
    rank_info: RankInfo,
    *,
    hang_timeout_s: float,
    grace_s: float,
    receiving: FenceOptions | None,
) -> None:
    """Runs one rank of a worker. Without `receiving`, it exchanges no KV and starts no NIXL."""
    shard = rank_info.shard
    loopback = is_loopback(listen.host)
    address = ""  # Only rank 0 has one.
    if receiving:
        _configure_ucx(loopback=loopback, on_gpu=options.on_gpu)
    if shard.rank == 0:
        # A port that is taken, or a Redis that is not there, should show before the model loads.
        server, address = open_server(listen, keepalive_timeout_s=hang_timeout_s)
        redis = await schema.connect(redis_url) if redis_url else None

    executor = await _join_ranks(rank_info, options, reporter)
    fences = receiving is not None and receiving.fence and _can_fence(loopback=loopback)
    engine = await asyncio.to_thread(
        load_engine, role, model, options, text, reporter, executor, shared_pools=fences
    )

    checksums = PageChecksums(executor, engine.runner.own, engine.scheduler.cache.groups)
    worker = Worker(engine, checksums, hang_timeout_s)
    tiering = TierComponent(worker)
    worker.components.append(tiering)  # This must be the first.
    if receiving:
        _add_transfers(worker, executor, address, receiving, loopback=loopback, fences=fences)
    else:
        worker.components.append(ReceivingComponent(worker, Inbound(endpoints={})))

    if options.kv_disk_cache is not None:
        # Only rank 0 knows when all is written. The other ranks help it until it ends.
        reporter.save_before_stop = tiering.save_pages if shard.rank == 0 else asyncio.Event().wait

    if shard.rank == 0:
        await worker.serve(server, address, redis, reporter, grace_s)
    else:
        # On a signal, rank 0 drains. This rank goes on helping it, and ends when rank 0 does.
        await reporter.terminated()
        await asyncio.sleep(grace_s + hang_timeout_s)


def _add_transfers(
    worker: Worker,
    executor: Executor,
    address: str,
    fencing: FenceOptions,
    *,
    loopback: bool,
    fences: bool,
) -> None:
    """Lets a worker of either role send, receive and fetch. Its tiers must be added before."""
    engine = worker.engine
    name = f"{worker.id}/{executor.shard.rank}"
    runner = engine.runner.own
    outbound = open_outbound(name, executor, runner, engine.heads, loopback=loopback)
    inbound = open_inbound(
        name, executor, runner, engine.heads, outbound.gpu_access, loopback=loopback, fences=fences
    )
    receiving = ReceivingComponent(worker, inbound, fencing.max_quarantine)
    worker.components.append(SendingComponent(worker, outbound))
    worker.components.append(receiving)
    worker.components.append(FetchingComponent(worker, address, receiving))
    engine.description.transfers_kv = True


def _configure_ucx(*, loopback: bool, on_gpu: bool) -> None:
    ucx.configure(loopback=loopback, on_gpu=on_gpu)
    if cause := ucx.why_pages_use_a_queue():
        logger.warning(
            "On this host KV is copied through shared memory, which is slower than writing "
            "it directly, because %s.",
            cause,
        )


async def _join_ranks(rank_info: RankInfo, options: EngineOptions, reporter: Reporter) -> Executor:
    if rank_info.shard.size == 1:
        return Executor(reporter)
    # This imports torch, which a lone rank on the CPU does without.
    from kvrelay.services.worker.ranks.rendezvous import rendezvous

    # If these kernels cannot run here, that should show before the wait for the other ranks.
    choose_kernels(options.kernels, options.device)
    return await asyncio.to_thread(rendezvous, rank_info, reporter, on_gpu=options.on_gpu)


def _can_fence(*, loopback: bool) -> bool:
    reason = why_fence_is_unsound(os.environ, Path("/dev"), loopback=loopback)
    if reason:
        logger.info("A stalled writer's pages will be quarantined, and not fenced: %s", reason)
    return not reason
