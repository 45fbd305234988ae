"""Opens what a worker's ranks move KV with: NIXL's agents and, on GPUs, the staging buffers.

Every rank calls the same function here, on the thread that runs its event loop.

Each direction has its own agent and its own buffer. An agent serves only one thread. And if two
workers filled shared slots with what they send each other, neither could lend one to receive into.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvrelay.engine.runner.runner import Runner
from kvrelay.kvtransfer.nixl import gpu_access
from kvrelay.kvtransfer.nixl.endpoint import KvEndpoint
from kvrelay.kvtransfer.nixl.writer import KvWriter
from kvrelay.kvtransfer.paths import GpuAccess, KvPath
from kvrelay.kvtransfer.reshard import Heads
from kvrelay.services.worker.handoff_wire import process_table
from kvrelay.services.worker.ranks.executor import Executor
from kvrelay.services.worker.ranks.parts import KvEndpoints, KvWriters, StagingBuffers

if TYPE_CHECKING:  # These import torch, which a worker on the CPU does without.
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kvtransfer.staging.buffer import StagingBuffer


@dataclass(frozen=True)
class Outbound:
    """What a worker sends KV with. On the CPU it has only writers."""

    writers: KvWriters
    gpu_access: GpuAccess | None = None
    buffers: StagingBuffers | None = None


@dataclass(frozen=True)
class Inbound:
    """What a worker receives KV with. On the CPU it has only the endpoints of the direct path."""

    endpoints: Mapping[KvPath, KvEndpoints]
    gpu_access: GpuAccess | None = None
    buffers: StagingBuffers | None = None


def open_outbound(
    name: str, executor: Executor, runner: Runner, heads: Sequence[Heads], *, loopback: bool
) -> Outbound:
    name = f"{name}-writer"
    if runner.pools[0].gpu is None:
        writer = KvWriter(name, runner.pools, heads, executor.shard, loopback=loopback)
        return Outbound(KvWriters(executor, writer))
    device, buffer = _open_buffer(runner, heads, shared=False)
    access = _find_gpu_access(name, executor, runner, device, loopback=loopback)
    writer = KvWriter(
        name,
        [] if access.why_unregistrable else runner.pools,
        heads,
        executor.shard,
        loopback=loopback,
        staging=buffer.pool,
        enter_thread=device.enter,
    )
    buffers = StagingBuffers(executor, buffer, part="outbound_buffer")
    return Outbound(KvWriters(executor, writer), access, buffers)


def open_inbound(
    name: str,
    executor: Executor,
    runner: Runner,
    heads: Sequence[Heads],
    access: GpuAccess | None,
    *,
    loopback: bool,
    fences: bool,
) -> Inbound:
    """`access` is what `open_outbound` has found out."""

    def open_direct() -> KvEndpoints:
        return KvEndpoints(executor, KvEndpoint(name, runner.pools, loopback=loopback))

    if access is None:
        return Inbound({KvPath.DIRECT: open_direct()})
    _, buffer = _open_buffer(runner, heads, shared=fences)
    staged = KvEndpoint(f"{name}-staging", [buffer.pool], loopback=loopback)
    endpoints = {KvPath.STAGED: KvEndpoints(executor, staged, part="staging_endpoint")}
    if not access.why_unregistrable:
        endpoints[KvPath.DIRECT] = open_direct()
    return Inbound(endpoints, access, StagingBuffers(executor, buffer))


def _open_buffer(
    runner: Runner, heads: Sequence[Heads], *, shared: bool
) -> tuple["Device", "StagingBuffer"]:
    """Every worker on a GPU has its buffers from its start, since any later link may need them."""
    from kvrelay.kernels.cuda.backend import TritonBackend
    from kvrelay.kvtransfer.staging.buffer import StagingBuffer

    backend = runner.backend
    assert isinstance(backend, TritonBackend)
    return backend.device, StagingBuffer(backend.device, backend.pages, heads, shared=shared)


def _find_gpu_access(
    name: str, executor: Executor, runner: Runner, device: "Device", *, loopback: bool
) -> GpuAccess:
    """Returns the whole worker's, so that all its ranks take the same path."""
    import torch

    device.enter()  # UCX needs the GPU's context on the thread that registers its memory.
    is_real_gpu = device.torch_device.type == "cuda"
    has_dma_buf = is_real_gpu and gpu_access.has_dma_buf(device.index)
    uuid = f"GPU-{torch.cuda.get_device_properties(device.index).uuid}" if is_real_gpu else ""
    own = GpuAccess(
        why_unregistrable=gpu_access.why_unregistrable(name, runner.pools, loopback=loopback),
        why_no_rdma=gpu_access.why_no_rdma(
            os.environ, Path("/"), loopback=loopback, has_dma_buf=has_dma_buf
        ),
        why_no_ipc=gpu_access.why_no_ipc(os.environ),
        process_table=process_table(),
        gpus=(uuid,),
    )
    return GpuAccess.together(executor.gather(own))
