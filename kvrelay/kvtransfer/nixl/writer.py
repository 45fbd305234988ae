"""One rank's writes into decode workers' pools."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.kvtransfer.nixl import ucx
from kvrelay.kvtransfer.nixl.agent import Agent, Region, RemoteEndpoint
from kvrelay.kvtransfer.nixl.registered_memory import RegisteredMemory
from kvrelay.kvtransfer.reshard import Heads, Route, routes
from kvrelay.kvtransfer.sender import Write
from kvrelay.models.shard import UNSHARDED, Shard

_POLL_S = 0.0005
_LATE_POLL_S = 0.02  # once nothing has happened for a second

logger = logging.getLogger(__name__)


@dataclass
class Outcome:
    size_bytes: int = 0
    failed: bool = False
    may_land: bool = False  # a part failed after it had begun

    @staticmethod
    def together(outcomes: Sequence["Outcome"]) -> int | None:
        """Of all ranks, as Sender.write_ended takes it."""
        if any(outcome.may_land for outcome in outcomes):
            return None
        return 0 if any(o.failed for o in outcomes) else sum(o.size_bytes for o in outcomes)


@dataclass(eq=False)
class _Transfer:
    ended: Future[Outcome]
    outcome: Outcome = field(default_factory=Outcome)
    handles: dict[str, int] = field(default_factory=dict)  # in flight, by receiving rank's agent


class KvWriter:
    """Carries out writes on a thread of its own: a same-host write blocks for the whole copy, and
    an agent must not be used from two threads.

    Calls take effect in order, so a write goes to the window of the link that it was granted on.
    """

    def __init__(
        self,
        name: str,
        registered_memory: RegisteredMemory,
        heads: Sequence[Heads],
        shard: Shard = UNSHARDED,
        *,
        loopback: bool,
    ) -> None:
        self._regions = [Region.of(pool) for pool in registered_memory.pools]
        self._before_write = registered_memory.before_write
        self._heads, self._split = heads, shard
        self._agent = Agent(name, self._regions, loopback=loopback)
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._peers: dict[
            str, list[tuple[RemoteEndpoint, dict[int, Route]]]
        ] = {}  # by decode worker
        self._loaded: dict[
            str, RemoteEndpoint | None
        ] = {}  # by agent. None: NIXL may have dropped it
        self._busy_at_s = 0.0
        self._in_flight: list[_Transfer] = []
        threading.Thread(target=self._work, name="nixl-outlet", daemon=True).start()

    def connect(self, target: str, endpoints: Sequence[RemoteEndpoint]) -> None:
        """`endpoints` are the target's ranks."""
        peers = [
            (endpoint, routes(self._heads, self._split, Shard(rank, len(endpoints))))
            for rank, endpoint in enumerate(endpoints)
        ]
        self._jobs.put(partial(self._peers.__setitem__, target, peers))

    def disconnect(self, target: str) -> None:
        """Writes that have started go on, and are reported as usual."""
        self._jobs.put(partial(self._forget, target))

    def write(self, write: Write) -> Future[Outcome]:
        transfer = _Transfer(Future())
        self._jobs.put(partial(self._begin, write, transfer))
        return transfer.ended

    def size_bytes(self, write: Write) -> int:
        """Of one copy of all its heads."""
        groups = (self._heads[slot.group] for slot in write.sources)
        return sum(heads.total * heads.size_bytes for heads in groups)

    def _work(self) -> None:
        while True:
            if not self._in_flight or not self._jobs.empty():
                self._jobs.get()()
                self._busy_at_s = time.monotonic()
            else:
                time.sleep(_POLL_S if time.monotonic() - self._busy_at_s < 1 else _LATE_POLL_S)
            for transfer in list(self._in_flight):
                for peer in list(transfer.handles):
                    self._advance(transfer, peer, self._agent.native.getXferStatus)
                if not transfer.handles:
                    self._in_flight.remove(transfer)
                    transfer.ended.set_result(transfer.outcome)
                    self._unload_unused()

    def _forget(self, target: str) -> None:
        self._peers.pop(target, None)
        self._unload_unused()

    def _unload_unused(self) -> None:
        used = {endpoint.name for peers in self._peers.values() for endpoint, _ in peers}
        for name in self._loaded.keys() - used.union(*(t.handles for t in self._in_flight)):
            del self._loaded[name]
            try:
                self._agent.native.invalidateRemoteMD(name)
            except Exception as error:  # NIXL drops a dead peer by itself
                logger.debug("Unloading %s: %s", name, error)

    def _begin(self, write: Write, transfer: _Transfer) -> None:
        self._in_flight.append(transfer)
        try:
            self._before_write(write.sources)
            for remote, by_group in self._peers[write.target]:
                if any(slot.group in by_group for slot in write.sources):
                    transfer.handles[remote.name] = self._prepare(write, remote, by_group)
                    routed = (by_group[s.group] for s in write.sources if s.group in by_group)
                    transfer.outcome.size_bytes += sum(route.size_bytes for route in routed)
                    self._advance(transfer, remote.name, self._post)
        except Exception as error:  # the bindings' errors share no base class
            logger.warning("A KV write to %s could not begin: %s", write.target, error)
            transfer.outcome.failed = True
            for remote, _ in self._peers.get(write.target, ()):
                self._loaded[remote.name] = None

    def _post(self, handle: int) -> Any:
        return self._agent.native.postXferReq(handle, b"")

    def _advance(self, transfer: _Transfer, peer: str, step: Callable[[int], Any]) -> None:
        try:
            if (status := step(transfer.handles[peer])) == self._agent.nixl.NIXL_IN_PROG:
                return
            if status != self._agent.nixl.NIXL_SUCCESS:
                raise RuntimeError(status)
        except Exception as error:
            logger.warning("A KV write to %s failed: %s", peer, error)
            self._loaded[peer], transfer.outcome.may_land = None, True
        try:
            self._agent.native.releaseXferReq(transfer.handles.pop(peer))
        except Exception as error:
            logger.debug("Releasing a failed write: %s", error)

    def _prepare(self, write: Write, remote: RemoteEndpoint, by_group: dict[int, Route]) -> int:
        native, nixl = self._agent.native, self._agent.nixl
        if self._loaded.get(remote.name) is not remote:
            try:
                native.loadRemoteMD(remote.metadata)
            except Exception as error:
                advice = ucx.advice_for_unreachable_peer()
                raise ConnectionError(f"UCX cannot reach it ({error}). {advice}") from error
            self._loaded[remote.name] = remote

        def descriptors(slots: Sequence[PageRef], regions: Sequence[Region], *, sent: bool) -> Any:
            rows = []
            for slot in slots:
                if route := by_group.get(slot.group):
                    region = regions[slot.group]
                    offset = route.source_offset if sent else route.target_offset
                    address = region.address + slot.page * region.page_bytes + offset
                    rows.append((address, route.size_bytes, region.gpu or 0))
            return nixl.nixlXferDList(self._agent.segment(regions), np.array(rows, dtype=np.uint64))

        handle: int = native.createXferReq(
            nixl.NIXL_WRITE,
            descriptors(write.sources, self._regions, sent=True),
            descriptors(write.destinations, remote.regions, sent=False),
            remote.name,
            b"",
            [],
        )
        return handle
