"""The worker's side of the disk tier: follows what the folder holds, and reads and writes there.

The store in `disk/` is the authority on what the folder holds, because other workers write and
evict there too. It is polled for changes at every tick, and when a request arrives.

The disk touches only bounce buffers, and a page crosses between those and the pool by a plain
copy. A disk that hangs therefore holds no page of the pool or of the host tier, and what it reads
late goes nowhere. A buffer is reused only when its read or write has ended, however late.
"""

from collections import abc
from functools import partial

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.pages import PageKey
from kvrelay.engine.cache.sources import Load
from kvrelay.engine.sequence import Sequence
from kvrelay.tiers.bounce import BounceBuffers
from kvrelay.tiers.disk_calls import DiskCall, DiskCalls
from kvrelay.tiers.disk_reads import DiskReads
from kvrelay.tiers.disk_writes import DiskTouches, DiskWrites
from kvrelay.tiers.host import HostTier
from kvrelay.tiers.io import CopyIo, DiskIo, DiskNews
from kvrelay.tiers.sizes import READ_BUFFERS, WRITE_BUFFERS, TierSizes
from kvrelay.tiers.tier import Tier


class DiskTier(Tier):
    """Writes the pool's pages to a folder, and reads them back."""

    def __init__(
        self, cache: KvCache, sizes: TierSizes, copier: CopyIo, io: DiskIo, host: HostTier | None
    ) -> None:
        super().__init__(cache, sizes, copier)
        self.read_buffers = BounceBuffers(sizes, sizes.host_cells, READ_BUFFERS)
        self.write_buffers = BounceBuffers(sizes, self.read_buffers.end_cell, WRITE_BUFFERS)
        self._io = io
        self._calls = DiskCalls(sizes)
        self._reads = DiskReads(
            self.read_buffers,
            copier,
            io,
            self._calls,
            on_unreadable=self._discard,
            on_end=self._end_load,
        )
        self._writes = DiskWrites(
            cache.pools,
            host,
            self.write_buffers,
            copier,
            io,
            self._calls,
            is_on_disk=self.holds,
            on_written=self._written,
        )
        self._touches = DiskTouches(io)
        self._open_drops = 0

        self._all_ranks = set(range(sizes.ranks))
        # Only some ranks have each of these pages, as while it is being written or evicted.
        self._ranks_of_partial: dict[PageKey, set[int]] = {}
        self._store_failures = 0  # The stores have counted this many of `failures`.
        self._poll: DiskCall | None = None
        self._has_listed = False
        # Sequences are numbered as they arrive. Each waits for a poll that began after it came.
        self._newest_arrival = -1
        self._polled_arrival = -1

    @property
    def has_unsaved_pages(self) -> bool:
        """Says whether waiting would get more onto the disk."""
        return (self._writes.is_busy or self.is_dropping()) and not self._calls.has_late_call

    # The cache calls these.

    def holdings(self, group: int, sequence: Sequence | None) -> abc.Container[bytes]:
        return () if self._calls.is_stalled or self.is_dropping() else self._held[group]

    def look_up(self, sequence: Sequence) -> None:
        if sequence.arrival > self._newest_arrival:
            self._newest_arrival = sequence.arrival
            self._start_poll()

    def delays(self, sequence: Sequence) -> bool:
        if self._calls.is_stalled:
            return False
        return self._awaits_poll(sequence) or self._awaits_write(sequence)

    def load(self, load: Load) -> None:
        self._begin_load()
        self._reads.add(load)

    def page_cached(self, key: PageKey) -> None:
        if self.holds(key) or self._writes.is_on_its_way(key):
            return
        if self._writes.has_room:
            self._writes.add(key)
            self._note_queued(key)
        else:
            self.failures += 1

    def prefix_used(self, keys: abc.Sequence[PageKey]) -> None:
        for key in keys:
            self.page_cached(key)
        self._touches.add(keys)
        self._store_now()

    def drop_all(self) -> None:
        for group, block_hashes in enumerate(self._held):
            for block_hash in list(block_hashes):
                self._discard(PageKey(group, block_hash))
        self._ranks_of_partial.clear()
        self._writes.drop_all()
        self._open_drops += 1
        self._io.drop_all(partial(self._dropped, self._calls.begin(is_awaited=False)))

    def is_dropping(self) -> bool:
        return bool(self._open_drops)

    # The worker calls these.

    def advance(self) -> None:
        if not self._are_stores_due:
            return
        self._writes.start()
        if not self._writes.queued:
            self._note_queue_empty()

    def tick(self, now_s: float) -> None:
        super().tick(now_s)
        self._start_poll()
        self._touches.tick()
        self.failures += self._calls.tick(now_s)
        if self._calls.is_stalled:
            self._reads.give_up()

    # It follows what the folder holds.

    def _awaits_poll(self, sequence: Sequence) -> bool:
        """The first poll lists the whole folder, so it may be slow."""
        if self._poll is None or sequence.arrival <= self._polled_arrival:
            return False
        return not self._poll.is_slow or not self._has_listed

    def _awaits_write(self, sequence: Sequence) -> bool:
        block_hashes = self._writes.hashes_only_in_buffers()
        if not block_hashes or self._calls.has_slow_call:
            return False
        return not block_hashes.isdisjoint(self._cache.block_hashes(sequence))

    def _start_poll(self) -> None:
        if self._poll is None:
            self._poll = self._calls.begin(is_awaited=True)
            self._io.poll(partial(self._polled, self._poll, self._newest_arrival))

    def _polled(self, call: DiskCall, arrival: int, news_by_rank: abc.Sequence[DiskNews]) -> None:
        self._calls.end(call)
        self._poll = None
        self._has_listed = True
        self._polled_arrival = arrival
        self._writes.is_writable = all(news.is_writable for news in news_by_rank)
        store_failures = sum(news.failures for news in news_by_rank)
        self.failures += store_failures - self._store_failures
        self._store_failures = store_failures
        for rank, news in enumerate(news_by_rank):
            for key in news.removed:
                self._note_ranks(key, self._ranks_with(key) - {rank})
            for key in news.added:
                self._note_ranks(key, self._ranks_with(key) | {rank})
        if self._newest_arrival > arrival:
            self._start_poll()

    def _written(self, keys: abc.Collection[PageKey]) -> None:
        self.bytes_written += self._bytes_of(keys)
        for key in keys:
            self._note_ranks(key, self._all_ranks)

    def _dropped(self, call: DiskCall) -> None:
        self._calls.end(call)
        self._open_drops -= 1

    def _ranks_with(self, key: PageKey) -> set[int]:
        return self._all_ranks if self.holds(key) else self._ranks_of_partial.get(key, set())

    def _note_ranks(self, key: PageKey, ranks: set[int]) -> None:
        """A page is held only if every rank has it."""
        self._ranks_of_partial.pop(key, None)
        if ranks == self._all_ranks:
            self._add(key)
            return
        self._discard(key)
        if ranks:
            self._ranks_of_partial[key] = ranks
