"""The receiving side of a transfer, and the fence that protects its pages from a stalled writer.

A write cannot be recalled. A writer that freezes in the middle of a handoff may wake minutes later
and finish its copy, even if the receiver has deregistered the memory or destroyed its agent. Had
the pages been reused by then, the late bytes would corrupt another request's KV. So the receiver
must either keep those pages out of use (quarantine), or make sure that the bytes land elsewhere.

Three ideas do the latter:

- An *epoch* numbers one link from a sending worker to this one. A worker that reconnects gets a
  new epoch, so what it does on its new link is never confused with what it began on the old one.
- A *window* is a further mapping of the pools, made for one epoch. The pools lie in memfds, so the
  same physical pages can appear at many addresses. A writer is told only its own window's.
- To *fence* an epoch is to map scratch memory over its window. The writer's addresses stay valid,
  and its late writes succeed, but they no longer reach the pools. Other writers and the model use
  other mappings, and notice nothing. Unmapping or write-protecting the window would not do, because
  a write that arrives over TCP is copied by this process, which would crash.

A window's life is `open`, then `fence` when its link ends, then `release` once no write can come.

A fence stops only writes that go by virtual address, as those over TCP and cross-memory attach
(cma) do. RDMA holds on to the physical pages, and GPU memory lies in no memfd. In those cases all
writers write into the pools themselves, and quarantine is the only protection.

A staging buffer has an endpoint of its own, to which it is a host pool whose pages are its slots.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from kvrelay.kernels import mappings
from kvrelay.kernels.memory import Pool
from kvrelay.kvtransfer.nixl import ucx
from kvrelay.kvtransfer.nixl.agent import Agent, Region, RemoteEndpoint

# The kernel may still finish a copy that it began before the fence, so pages wait this long.
FENCE_GRACE_S = 1.0
_ECHO_TIMEOUT_S = 3.0


def why_fence_is_unsound(environment: Mapping[str, str], devices: Path, *, loopback: bool) -> str:
    """Returns why a fence might not stop a write on this host, or "" if it would.

    `devices` is the folder of device files, normally /dev.
    """
    for name in ucx.pinning_devices(environment, loopback=loopback):
        if (devices / name).exists():
            return f"UCX may write through {devices / name}"
    return ""


class KvEndpoint:
    """Lets other workers write into one rank's pools, through a window for each epoch.

    Its methods return at once. Their work runs in the order of the calls, on the one thread that
    uses the agent.
    """

    def __init__(self, name: str, pools: Sequence[Pool], *, loopback: bool) -> None:
        self._regions = [Region.of(pool) for pool in pools]
        self._memfds = [pool.fd for pool in pools if pool.fd is not None]
        self.can_fence = len(self._memfds) == len(pools)
        # An endpoint that fences registers only its windows, and never the pools' own addresses.
        self._agent = Agent(name, [] if self.can_fence else self._regions, loopback=loopback)
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="kv-endpoint")
        self._open_windows: dict[int, list[Region]] = {}  # by epoch
        self._fenced_windows: dict[int, list[Region]] = {}  # by epoch

    def open(self, epoch: int) -> Future[RemoteEndpoint]:
        """Maps a window for a new link, and describes it for that link's writer.

        An endpoint that cannot fence describes the pools themselves.
        """
        return self._thread.submit(self._open, epoch)

    def fence(self, epoch: int) -> Future[None]:
        """Maps scratch memory over the epoch's window.

        From FENCE_GRACE_S after the future is done, no write of this epoch can reach the pools.
        """
        return self._thread.submit(self._fence, epoch)

    def release(self, epoch: int) -> Future[None]:
        """Unmaps a fenced window, which frees its address space.

        The caller must know that no write to it can still land. A late one would crash this
        process, or corrupt whatever is mapped at that address next.
        """
        return self._thread.submit(self._release, epoch)

    def is_blocked(self) -> Future[bool]:
        """Finds out whether a writer that died has blocked this rank's queue in UCX.

        Writers on this host share that queue. One that ends while it fills an entry blocks the
        others for good. That is likely only if whole pages go through the queue, as without cma.
        """
        return self._thread.submit(lambda: not self._agent.can_receive(_ECHO_TIMEOUT_S))

    def sweep(self) -> None:
        """Frees the scratch memory that late writes have filled. The windows stay mapped."""
        if self._fenced_windows:
            self._thread.submit(self._sweep)

    def _open(self, epoch: int) -> RemoteEndpoint:
        if not self.can_fence:
            return self._agent.endpoint(self._regions)
        window = [
            replace(region, address=mappings.map_file(memfd, region.size_bytes))
            for region, memfd in zip(self._regions, self._memfds, strict=True)
        ]
        self._open_windows[epoch] = window
        for region in window:
            mappings.populate(region.address, region.size_bytes)
        self._agent.register(window)
        return self._agent.endpoint(window)

    def _fence(self, epoch: int) -> None:
        window = self._open_windows.pop(epoch)
        # Covering is the fence. Deregistering, below, stops no write and only tidies up in NIXL.
        for region in window:
            mappings.cover(region.address, region.size_bytes)
        self._fenced_windows[epoch] = window
        self._agent.deregister(window)

    def _release(self, epoch: int) -> None:
        for region in self._fenced_windows.pop(epoch):
            mappings.unmap(region.address, region.size_bytes)

    def _sweep(self) -> None:
        for window in self._fenced_windows.values():
            for region in window:
                mappings.discard(region.address, region.size_bytes)
