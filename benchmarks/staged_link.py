"""Both ends of a staged link, without the workers around them.

The staging code, NIXL and the calls between ranks are the real ones. A pipe stands in for gRPC, a
thread for each rank's process, and the interpreter's device for the GPU. So the pools are in host
memory, and each copy over PCIe is a copy by the CPU.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import TypeVar

import torch

from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.memory import Bytes
from kvrelay.kvtransfer.nixl import ucx
from kvrelay.kvtransfer.nixl.agent import load_bindings
from kvrelay.kvtransfer.nixl.endpoint import KvEndpoint
from kvrelay.kvtransfer.nixl.writer import KvWriter
from kvrelay.kvtransfer.outgoing import Write
from kvrelay.kvtransfer.reshard import Heads
from kvrelay.kvtransfer.staging.borrower import SlotBorrower
from kvrelay.kvtransfer.staging.buffer import StagingBuffer
from kvrelay.kvtransfer.staging.fragments import SlotShape
from kvrelay.kvtransfer.staging.lender import SlotLender
from kvrelay.models.shard import Shard
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.worker.ranks.executor import Executor, RankLink
from kvrelay.services.worker.ranks.parts import KvEndpoints, KvWriters, StagingBuffers

RECEIVER = "receiver"  # the target of every write
_EPOCH = 1

Parts = TypeVar("Parts")
PoolsByRank = Sequence[Sequence[Bytes]]  # A pool is [page, byte], and each cache group has one.


class StagedSender:
    """The sending end. `receive` must run at the other end of the pipe."""

    def __init__(self, pipe: Connection, pools: PoolsByRank, heads: Sequence[Heads]) -> None:
        def open_rank(executor: Executor) -> tuple[KvWriters, StagingBuffers]:
            shard = executor.shard
            buffer = _open_buffer(pools[shard.rank], heads, shared=False)
            name = f"staged-sender/{shard.rank}"
            writer = KvWriter(name, [], heads, shard, loopback=True, staging=buffer.pool)
            return KvWriters(executor, writer), StagingBuffers(executor, buffer)

        writers, self.buffers = _open_ranks(len(pools), open_rank)
        endpoints = pipe.recv()
        writers.connect(RECEIVER, endpoints)
        target_slots = SlotShape(len(endpoints), endpoints[0].regions[0].page_bytes)
        self._pipe = pipe
        self._borrower = SlotBorrower(
            RECEIVER, target_slots, heads, self.buffers, write_slot=writers.write, send=pipe.send
        )
        self._loop = asyncio.new_event_loop()
        self._loop.add_reader(pipe.fileno(), lambda: self._borrower.receive(pipe.recv()))

    def write(self, writes: Sequence[Write]) -> list[int | None]:
        """Starts all the writes, and returns their sizes once the receiver has stored them."""

        async def write_all() -> list[int | None]:
            return await asyncio.gather(*map(self._borrower.write, writes))

        return self._loop.run_until_complete(write_all())

    def close(self) -> None:
        self._loop.close()
        self._pipe.send(None)


def receive(pipe: Connection, pools: PoolsByRank, heads: Sequence[Heads]) -> None:
    """Stores what a StagedSender writes, until that is closed."""

    def open_rank(executor: Executor) -> tuple[KvEndpoints, StagingBuffers]:
        rank = executor.shard.rank
        buffer = _open_buffer(pools[rank], heads, shared=True)
        endpoint = KvEndpoint(f"staged-receiver/{rank}", [buffer.pool], loopback=True)
        return KvEndpoints(executor, endpoint), StagingBuffers(executor, buffer)

    asyncio.run(_lend(pipe, *_open_ranks(len(pools), open_rank)))


async def _lend(pipe: Connection, endpoints: KvEndpoints, buffers: StagingBuffers) -> None:
    readable = asyncio.Event()
    asyncio.get_running_loop().add_reader(pipe.fileno(), readable.set)
    pipe.send(await endpoints.open(_EPOCH))
    async with asyncio.TaskGroup() as tasks:
        lender = SlotLender(buffers.slots, buffers.scatter, tasks)
        while True:
            while not pipe.poll():
                readable.clear()
                await readable.wait()
            message = pipe.recv()
            if message is None:
                return
            lender.receive(_EPOCH, message, pipe.send)


def _open_buffer(pools: Sequence[Bytes], heads: Sequence[Heads], *, shared: bool) -> StagingBuffer:
    torch.set_num_threads(1)
    tensors = [torch.from_numpy(pool) for pool in pools]
    return StagingBuffer(Device("float32"), tensors, heads, shared=shared)


def _open_ranks(size: int, open_rank: Callable[[Executor], Parts]) -> Parts:
    """Opens all ranks at once, because they wait for each other. Returns the parts of rank 0."""
    # Neither of these may run on two threads at once.
    ucx.configure(loopback=True)
    load_bindings()

    pipes = [Pipe() for _ in range(1, size)]
    links_by_rank = [[RankLink("another rank", leaders_end) for leaders_end, _ in pipes]]
    links_by_rank += [[RankLink("rank 0", own_end)] for _, own_end in pipes]
    executors = [
        Executor(Reporter(), Shard(rank, size), links) for rank, links in enumerate(links_by_rank)
    ]
    with ThreadPoolExecutor(size) as threads:
        leaders_parts, *_ = threads.map(open_rank, executors)
    return leaders_parts
