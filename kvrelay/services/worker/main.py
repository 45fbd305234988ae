"""Starts a worker of either role."""

import asyncio
import logging
import os
from pathlib import Path

from kvrelay.config.api import TextOptions
from kvrelay.config.engine import EngineOptions
from kvrelay.config.faults import WorkerOptions
from kvrelay.config.listen import Listen
from kvrelay.directory import schema
from kvrelay.kernels.choice import choose_kernels
from kvrelay.kvtransfer.nixl import ucx
from kvrelay.kvtransfer.nixl.endpoint import KvEndpoint, why_unsound
from kvrelay.kvtransfer.nixl.writer import KvWriter
from kvrelay.services.decode.worker import DecodeWorker
from kvrelay.services.prefill.worker import PrefillWorker
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.runtime.network import is_loopback, open_server
from kvrelay.services.worker.devices import register_memory
from kvrelay.services.worker.load import load_engine
from kvrelay.services.worker.ranks.executor import Executor
from kvrelay.services.worker.ranks.parts import KvEndpoints, KvWriters
from kvrelay.services.worker.ranks.rank_info import RankInfo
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
    receiving: WorkerOptions | None,
) -> None:
    """`receiving` is given to a decode worker that takes KV from prefill workers."""
    loopback = is_loopback(listen.host)
    if role == "prefill" or receiving:
        ucx.configure(loopback=loopback, on_gpu=options.on_gpu)
        if cause := ucx.why_pages_use_a_queue():
            logger.warning(
                "On this host KV is copied through shared memory, which is slower than writing "
                "it directly, because %s.",
                cause,
            )
    if rank_info.shard.rank == 0:
        server, address = open_server(listen, patience_s=hang_timeout_s)
        redis = await schema.connect(redis_url) if redis_url else None
    executor = Executor(reporter)
    if rank_info.shard.size > 1:
        from kvrelay.services.worker.ranks.rendezvous import rendezvous  # which imports torch

        choose_kernels(options.kernels, options.device)  # a refusal need not wait for the others
        executor = await asyncio.to_thread(rendezvous, rank_info, reporter, on_gpu=options.on_gpu)
    fence = receiving is not None and receiving.fence
    if fence and (reason := why_unsound(os.environ, Path("/dev"), loopback=loopback)):
        logger.info("A stalled writer's pages will be quarantined, and not fenced: %s", reason)
        fence = False
    engine = await asyncio.to_thread(
        load_engine, role, model, options, text, reporter, executor, shared_pools=fence
    )

    worker: Worker
    name = f"{engine.description.id}/{rank_info.shard.rank}"
    if role == "prefill":
        registered_memory = register_memory(
            name, engine.runner.own, rank_info.shard.size, loopback=loopback
        )
        kv_writer = KvWriter(
            name, registered_memory, engine.heads, rank_info.shard, loopback=loopback
        )
        worker = PrefillWorker(engine, KvWriters(executor, kv_writer), hang_timeout_s)
    elif receiving:
        kv_endpoint = KvEndpoint(
            name,
            register_memory(name, engine.runner.own, rank_info.shard.size, loopback=loopback),
            loopback=loopback,
        )
        worker = DecodeWorker(
            engine, KvEndpoints(executor, kv_endpoint), hang_timeout_s, receiving.max_quarantine
        )
    else:
        worker = DecodeWorker(engine, None, hang_timeout_s, max_quarantine=0)
    if rank_info.shard.rank == 0:
        await worker.serve(server, address, redis, reporter, grace_s)
    else:
        await reporter.terminated()  # rank 0 then drains, and this rank ends when that one does
        await asyncio.sleep(grace_s + hang_timeout_s)
