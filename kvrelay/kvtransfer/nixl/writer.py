"""The sending side of a transfer: one rank's writes into the pools of other workers."""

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

from kvrelay.kernels.memory import Pool
from kvrelay.kvtransfer.nixl import ucx
from kvrelay.kvtransfer.nixl.agent import Agent, Region, RemoteEndpoint
from kvrelay.kvtransfer.nixl.piece_windows import PieceWindows
from kvrelay.kvtransfer.outgoing import Write
from kvrelay.kvtransfer.reshard import Heads, Route, routes
from kvrelay.kvtransfer.staging.fragments import SlotWrite, slot_routes
from kvrelay.models.shard import UNSHARDED, Shard

# NIXL reports a write's end only when it is asked. A write to a receiver that has stalled may stay
# pending for minutes, so the polling slows down once no job has come for a while.
_FAST_POLL_S = 0.0005
_SLOW_POLL_S = 0.02
_SLOW_DOWN_AFTER_S = 1.0

_NO_NOTIFICATION = b""  # The receiver learns of a write from the handoff's own messages.

logger = logging.getLogger(__name__)


@dataclass
class WriteOutcome:
    """How a write ended on one sending rank."""

    size_bytes: int = 0
    failed: bool = False  # The write to some receiving rank could not begin.
    may_land: bool = False  # A write failed after it had begun, so its bytes may still arrive.

    @staticmethod
    def together(outcomes: Sequence["WriteOutcome"]) -> int | None:
        """Combines all ranks' outcomes into the value that `Sender.write_ended` takes.

        That is the number of bytes written, or 0 if the write failed and nothing more can land, or
        None if it failed and something still may.
        """
        if any(outcome.may_land for outcome in outcomes):
            return None
        if any(outcome.failed for outcome in outcomes):
            return 0
        return sum(outcome.size_bytes for outcome in outcomes)


@dataclass(frozen=True)
class _Receiver:
    """One rank of a target worker, and the part of each page that this rank sends to it."""

    endpoint: RemoteEndpoint
    shard: Shard
    routes: dict[int, Route]  # by cache group, without the groups of which it gets nothing


@dataclass
class _Ranges:
    """The bytes that one end of a request reads or writes."""

    regions: Sequence[Region]
    rows: list[tuple[int, int, int]] = field(default_factory=list)  # address, size and device

    def add(self, region_index: int, page: int, offset: int, size_bytes: int) -> None:
        region = self.regions[region_index]
        self.rows.append((region.page_address(page) + offset, size_bytes, region.device_id))

    @property
    def size_bytes(self) -> int:
        return sum(size_bytes for _, size_bytes, _ in self.rows)


@dataclass(eq=False)
class _Transfer:
    """A write in progress. It takes one NIXL request for each receiving rank."""

    ended: Future[WriteOutcome]
    fetch_id: str = ""  # This is set if it reads through a window.
    outcome: WriteOutcome = field(default_factory=WriteOutcome)
    handles: dict[str, int] = field(default_factory=dict)  # requests in flight, by remote agent


class KvWriter:
    """Writes this rank's share of pages into other workers, on a thread of its own.

    It needs the thread because a write within one host blocks for the whole copy, and because only
    one thread may use an agent.

    Calls take effect in the order in which they were made, and the fence depends on that. A write
    goes to the window of the link on which its pages were granted, even if the target has since
    reconnected. In the new link's window, it would get past the old link's fence.
    """

    def __init__(
        self,
        name: str,
        pools: Sequence[Pool],
        heads: Sequence[Heads],
        shard: Shard = UNSHARDED,
        *,
        loopback: bool,
        staging: Pool | None = None,
        enter_thread: Callable[[], None] | None = None,
    ) -> None:
        """Direct writes read `pools`, and staged ones read `staging`. Either may be left empty.

        The writing thread calls `enter_thread` first, which for pools on a GPU must select it.
        """
        self._pool_regions = [Region.of(pool) for pool in pools]
        self._staging_regions = [Region.of(staging)] if staging else []
        self._heads = heads  # by cache group
        self._shard = shard
        self._agent = Agent(name, self._pool_regions, loopback=loopback)
        if staging:
            self._agent.register(self._staging_regions)
        self.can_fence = staging is None and all(pool.fd is not None for pool in pools)
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

        # Only the writing thread touches the fields below.
        self._receivers: dict[str, list[_Receiver]] = {}  # by target worker
        # The endpoint whose metadata NIXL holds, by remote agent. After a failure NIXL may have
        # dropped it, so the entry becomes None, and the next write loads the metadata again.
        self._loaded_endpoints: dict[str, RemoteEndpoint | None] = {}
        self._windows = PieceWindows(self._agent, pools)
        self._last_job_at_s = 0.0
        self._in_flight: list[_Transfer] = []
        if enter_thread:
            self._jobs.put(enter_thread)
        threading.Thread(target=self._work_forever, name="kv-writer", daemon=True).start()

    def connect(self, target: str, endpoints: Sequence[RemoteEndpoint]) -> None:
        """Directs later writes for `target` to these endpoints, one for each of its ranks."""
        receivers = []
        for rank, endpoint in enumerate(endpoints):
            shard = Shard(rank, len(endpoints))
            receivers.append(_Receiver(endpoint, shard, routes(self._heads, self._shard, shard)))
        self._jobs.put(partial(self._add_target, target, receivers))

    def disconnect(self, target: str) -> None:
        """Forgets a target. Writes that have begun go on, and are reported as usual."""
        self._jobs.put(partial(self._remove_target, target))

    def write(self, write: Write | SlotWrite) -> Future[WriteOutcome]:
        """Queues a write. The future has no deadline: it is done only when NIXL is."""
        transfer = _Transfer(ended=Future())
        self._jobs.put(partial(self._begin, write, transfer))
        return transfer.ended

    def fence(self, fetch_id: str) -> Future[None]:
        """Cuts a fetch's piece off from the pools, if `can_fence`. The write stays pending."""
        fenced = Future[None]()
        self._jobs.put(partial(self._windows.fence, fetch_id))
        self._jobs.put(partial(fenced.set_result, None))
        return fenced

    def size_bytes(self, write: Write) -> int:
        """Returns the size of a write over all ranks, counting each head once."""
        heads_by_page = (self._heads[page.group] for page in write.sources)
        return sum(heads.total * heads.size_bytes for heads in heads_by_page)

    def _work_forever(self) -> None:
        while True:
            should_poll = self._in_flight and self._jobs.empty()
            if should_poll:
                time.sleep(self._poll_interval_s())
            else:
                job = self._jobs.get()
                job()
                self._last_job_at_s = time.monotonic()
            self._poll_transfers()

    def _poll_interval_s(self) -> float:
        idle_s = time.monotonic() - self._last_job_at_s
        return _FAST_POLL_S if idle_s < _SLOW_DOWN_AFTER_S else _SLOW_POLL_S

    def _poll_transfers(self) -> None:
        for transfer in list(self._in_flight):
            for agent_name in list(transfer.handles):
                self._advance(transfer, agent_name, self._agent.native.getXferStatus)
            if not transfer.handles:
                self._in_flight.remove(transfer)
                self._windows.give_back(transfer.fetch_id)
                transfer.ended.set_result(transfer.outcome)
                self._unload_unused_endpoints()

    def _add_target(self, target: str, receivers: list[_Receiver]) -> None:
        self._receivers[target] = receivers

    def _remove_target(self, target: str) -> None:
        self._receivers.pop(target, None)
        self._unload_unused_endpoints()

    def _begin(self, write: Write | SlotWrite, transfer: _Transfer) -> None:
        """Posts a request to each rank of the target that takes a part of these pages."""
        self._in_flight.append(transfer)
        try:
            pools = self._pool_regions
            if isinstance(write, Write) and write.is_piece and self.can_fence:
                transfer.fetch_id = write.request_id
                pools = self._windows.take(transfer.fetch_id)
            for receiver in self._receivers[write.target]:
                if isinstance(write, SlotWrite):
                    sources, targets = self._slot_ranges(write, receiver)
                else:
                    sources, targets = self._page_ranges(write, pools, receiver)
                if not sources.rows:
                    continue
                agent_name = receiver.endpoint.name
                self._load_endpoint(receiver.endpoint)
                transfer.handles[agent_name] = self._create_request(sources, targets, agent_name)
                transfer.outcome.size_bytes += sources.size_bytes
                self._advance(transfer, agent_name, self._post_request)
        except Exception as error:  # NIXL's errors share no base class.
            # Requests that were already posted stay in flight, and the transfer waits for them.
            logger.warning("A KV write to %s could not begin: %s", write.target, error)
            transfer.outcome.failed = True
            for receiver in self._receivers.get(write.target, ()):
                self._loaded_endpoints[receiver.endpoint.name] = None

    def _advance(self, transfer: _Transfer, agent_name: str, step: Callable[[int], Any]) -> None:
        """Posts or polls one request, by calling `step`, and releases it if it has ended."""
        nixl = self._agent.nixl
        try:
            status = step(transfer.handles[agent_name])
            if status == nixl.NIXL_IN_PROG:
                return
            if status != nixl.NIXL_SUCCESS:
                raise RuntimeError(status)
        except Exception as error:
            logger.warning("A KV write to %s failed: %s", agent_name, error)
            self._loaded_endpoints[agent_name] = None
            transfer.outcome.may_land = True  # Releasing the request recalls none of its bytes.
        try:
            self._agent.native.releaseXferReq(transfer.handles.pop(agent_name))
        except Exception as error:
            logger.debug("Releasing a failed write: %s", error)

    def _page_ranges(
        self, write: Write, pools: Sequence[Region], receiver: _Receiver
    ) -> tuple[_Ranges, _Ranges]:
        sources = _Ranges(pools)
        targets = _Ranges(receiver.endpoint.regions)
        for source, target in zip(write.sources, write.destinations, strict=True):
            if route := receiver.routes.get(source.group):
                sources.add(source.group, source.page, route.source_offset, route.size_bytes)
                targets.add(target.group, target.page, route.target_offset, route.size_bytes)
        return sources, targets

    def _slot_ranges(self, write: SlotWrite, receiver: _Receiver) -> tuple[_Ranges, _Ranges]:
        sources = _Ranges(self._staging_regions)
        targets = _Ranges(receiver.endpoint.regions)
        heads = self._heads[write.fragment.group]
        only_region = 0
        for route in slot_routes(write.fragment, heads, self._shard, receiver.shard):
            sources.add(only_region, write.source_slot, route.source_offset, route.size_bytes)
            targets.add(only_region, write.target_slot, route.target_offset, route.size_bytes)
        return sources, targets

    def _create_request(self, sources: _Ranges, targets: _Ranges, agent_name: str) -> int:
        any_backend: list[Any] = []
        handle: int = self._agent.native.createXferReq(
            self._agent.nixl.NIXL_WRITE,
            self._descriptors(sources),
            self._descriptors(targets),
            agent_name,
            _NO_NOTIFICATION,
            any_backend,
        )
        return handle

    def _post_request(self, handle: int) -> Any:
        return self._agent.native.postXferReq(handle, _NO_NOTIFICATION)

    def _descriptors(self, ranges: _Ranges) -> Any:
        memory_type = self._agent.memory_type(ranges.regions)
        return self._agent.nixl.nixlXferDList(memory_type, np.array(ranges.rows, dtype=np.uint64))

    def _load_endpoint(self, endpoint: RemoteEndpoint) -> None:
        """Gives NIXL the endpoint's metadata, unless it has it. A new window has new metadata."""
        if self._loaded_endpoints.get(endpoint.name) is endpoint:
            return
        try:
            self._agent.native.loadRemoteMD(endpoint.metadata)
        except Exception as error:
            advice = ucx.advice_for_unreachable_peer()
            raise ConnectionError(f"UCX cannot reach it ({error}). {advice}") from error
        self._loaded_endpoints[endpoint.name] = endpoint

    def _unload_unused_endpoints(self) -> None:
        """Makes NIXL forget the agents that are neither connected nor being written to."""
        in_use: set[str] = set()
        for receivers in self._receivers.values():
            in_use.update(receiver.endpoint.name for receiver in receivers)
        for transfer in self._in_flight:
            in_use.update(transfer.handles)
        for agent_name in self._loaded_endpoints.keys() - in_use:
            del self._loaded_endpoints[agent_name]
            try:
                self._agent.native.invalidateRemoteMD(agent_name)
            except Exception as error:  # NIXL may already have dropped an agent that died.
                logger.debug("Unloading %s: %s", agent_name, error)
