"""The component that keeps a worker's host and disk tiers going, and reports on them."""

from kvrelay.directory.index import Tier as ListedTier
from kvrelay.directory.publisher import Publisher
from kvrelay.proto.v1 import inference_pb2, worker_pb2
from kvrelay.services.runtime.ticks import ticks
from kvrelay.services.telemetry.rates import TransferRate
from kvrelay.services.worker.component import Component
from kvrelay.services.worker.worker import Worker
from kvrelay.tiers.tier import Tier
from kvrelay.tiers.tiers import Tiers

_SAVE_POLL_S = 0.01


class TierComponent(Component):
    """Every worker has one, because it also reports on the pool.

    It must be the worker's first component, so that it holds a step's new pages before another
    component can allocate them.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._cache = worker.engine.scheduler.cache
        self._host_rate = TransferRate()
        self._disk_rate = TransferRate()
        self.tiers: Tiers | None = None
        io = worker.engine.tier_io
        if io is None:
            return
        self._sizes = io.sizes
        self.tiers = Tiers(self._cache, io.sizes, io, disk_io=io if io.sizes.disk_bytes else None)
        io.after_each_end = worker.wake
        if self.tiers.host:
            self.tiers.host.on_loaded = self._host_rate.add
        if self.tiers.disk:
            self.tiers.disk.on_loaded = self._disk_rate.add

    # It drives the tiers.

    def advance_handoffs(self) -> None:
        if self.tiers:
            self.tiers.advance()

    def tick(self, now_s: float) -> None:
        if self.tiers:
            self.tiers.tick(now_s)
            self._worker.wake()

    def has_unfinished_work(self) -> bool:
        return bool(self.tiers and self.tiers.disk and self.tiers.disk.has_unsaved_pages)

    async def save_pages(self) -> None:
        """Waits until the disk has the pages that are queued for it."""
        async for _ in ticks(_SAVE_POLL_S):
            if not self.has_unfinished_work():
                return

    # It reports on them.

    def describe(self, status: inference_pb2.WorkerInfo) -> None:
        self._describe_pool(status.tiers["pool"])
        if self.tiers and self.tiers.host:
            _describe_tier(self.tiers.host, self._sizes.host_bytes, status.tiers["host"])
        if self.tiers and self.tiers.disk:
            _describe_tier(self.tiers.disk, self._sizes.disk_bytes, status.tiers["disk"])

    def add_rates(self, rates: worker_pb2.Rates) -> None:
        rates.from_host = self._host_rate.per_second()
        rates.from_disk = self._disk_rate.per_second()

    def join_directory(self, publisher: Publisher) -> None:
        if self.tiers is None:
            return
        for name, tier in ((ListedTier.HOST, self.tiers.host), (ListedTier.DISK, self.tiers.disk)):
            if tier:
                tier.on_block_change = publisher.add_tier(name, tier.block_hashes).block_changed

    def _describe_pool(self, info: inference_pb2.TierInfo) -> None:
        engine = self._worker.engine
        for pool, memory in zip(self._cache.pools, engine.runner.own.pools, strict=True):
            page_bytes = memory.page_bytes * engine.description.ranks
            pages = len(pool.block_hashes())
            info.pages += pages
            info.bytes += pages * page_bytes
            info.capacity_bytes += pool.total * page_bytes
        info.hits = self._cache.hit_pages


def _describe_tier(tier: Tier, capacity_bytes: int, info: inference_pb2.TierInfo) -> None:
    info.pages = tier.held_pages
    info.bytes = tier.held_bytes
    info.capacity_bytes = capacity_bytes
    info.hits = tier.hit_pages
    info.bytes_read = tier.bytes_read
    info.bytes_written = tier.bytes_written
    info.failures = tier.failures
