"""Where prefill workers write into a decode worker's pools, and how one of them is fenced.

A pool that lies in a memfd is mapped once more for each link. To fence that window, scratch memory
is mapped over it: the writer's late bytes still land, but no longer in the pool.
"""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from kvrelay.kernels import mappings
from kvrelay.kvtransfer.nixl import ucx
from kvrelay.kvtransfer.nixl.agent import Agent, Region, RemoteEndpoint
from kvrelay.kvtransfer.nixl.registered_memory import RegisteredMemory

FENCE_GRACE_S = 1.0  # a copy that the kernel had begun before the fence may still finish
_ECHO_TIMEOUT_S = 3.0


def why_unsound(environment: Mapping[str, str], devices: Path, *, loopback: bool) -> str:
    """Why a fence might not stop a write on this host. Empty if it would."""
    for name in ucx.pinning_devices(environment, loopback=loopback):
        if (devices / name).exists():
            return f"UCX may write through {devices / name}"
    return ""


class KvEndpoint:
    def __init__(self, name: str, registered_memory: RegisteredMemory, *, loopback: bool) -> None:
        """Only pools in a memfd can be fenced. Into others, all writers write directly."""
        pools, self.after_commit = registered_memory.pools, registered_memory.after_commit
        self._regions = [Region.of(pool) for pool in pools]
        self._fds = [pool.fd for pool in pools if pool.fd is not None]
        self.fences = len(self._fds) == len(pools)
        self._agent = Agent(name, [] if self.fences else self._regions, loopback=loopback)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="nixl-inlet")
        self._windows: dict[int, list[Region]] = {}  # by epoch
        self._covered: dict[int, list[Region]] = {}  # by epoch

    def open(self, epoch: int) -> Future[RemoteEndpoint]:
        return self._thread.submit(self._open, epoch)

    def fence(self, epoch: int) -> Future[None]:
        """FENCE_GRACE_S after it ends, no write to this epoch's endpoint can reach the pools."""
        return self._thread.submit(self._fence, epoch)

    def release(self, epoch: int) -> Future[None]:
        """Unmaps a fenced window. Only for when no write to it can still land: a late one would
        crash this process, or hit whatever is mapped there next.
        """
        return self._thread.submit(self._release, epoch)

    def is_blocked(self) -> Future[bool]:
        """Writers on this host share one queue in UCX. One that ends while it fills an entry there
        blocks the others for good. That is likely only if pages go that way, as without cma.
        """
        return self._thread.submit(lambda: not self._agent.hears_itself(_ECHO_TIMEOUT_S))

    def sweep(self) -> None:
        """Gives back the memory that fenced writers have dirtied."""
        if self._covered:
            self._thread.submit(self._sweep)

    def _open(self, epoch: int) -> RemoteEndpoint:
        if not self.fences:
            return self._agent.endpoint(self._regions)
        self._windows[epoch] = window = [
            replace(region, address=mappings.map_file(fd, region.size_bytes))
            for region, fd in zip(self._regions, self._fds, strict=True)
        ]
        for region in window:
            mappings.populate(region.address, region.size_bytes)
        self._agent.register(window)
        return self._agent.endpoint(window)

    def _fence(self, epoch: int) -> None:
        window = self._windows.pop(epoch)
        for region in window:
            mappings.cover(region.address, region.size_bytes)
        self._covered[epoch] = window
        self._agent.deregister(window)

    def _release(self, epoch: int) -> None:
        for region in self._covered.pop(epoch):
            mappings.unmap(region.address, region.size_bytes)

    def _sweep(self) -> None:
        for window in self._covered.values():
            for region in window:
                mappings.discard(region.address, region.size_bytes)
