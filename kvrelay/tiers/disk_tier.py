"""The worker's side of the disk tier: decides what is read and written next.

The store in `disk/` is the authority on what the folder holds, because other workers write and
evict there too. It is polled for changes at every tick, and for each request before it starts.

The disk touches only bounce buffers, and a page crosses between those and the pool by a plain
copy. A disk that hangs therefore holds no page of the pool or of the host tier, and what it reads
late goes nowhere. A buffer is reused only when its read or write has ended, however late.
"""

import logging
import math
from collections import OrderedDict, abc, deque
from dataclasses import dataclass, field
from functools import partial

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.pages import PageKey
from kvrelay.engine.cache.sources import Load
from kvrelay.engine.sequence import Sequence
from kvrelay.tiers.bounce import BounceBuffers
from kvrelay.tiers.host import HostPage, HostTier
from kvrelay.tiers.io import BufferedPage, CopyIo, DiskIo, DiskNews, PageCopy
from kvrelay.tiers.sizes import BATCH_BYTES, READ_BUFFERS, WRITE_BUFFERS, TierSizes
from kvrelay.tiers.tier import Tier

# A poll or a read is late after this long. A page larger than a batch gets more time.
TIMEOUT_S = 3.0
WRITE_TIMEOUT_S = 10.0  # A draining worker does not wait for a write that is older than this.
POLL_WAIT_S = 0.4  # Requests stop waiting for a poll after this long, unless it is the first.
_MOST_QUEUED_WRITES = 1 << 16
_MOST_OPEN_TOUCHES = 256

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Call:
    """Something that the disk has been asked to do."""

    timeout_s: float
    is_awaited: bool  # Requests may have to wait for it.
    first_tick_s: float | None = None
    is_late: bool = False


@dataclass(eq=False)
class _OpenLoad:
    load: Load
    unread: deque[PageKey]
    filled: list[PageKey] = field(default_factory=list)
    reads: int = 0  # It waits for this many. A load that is given up waits for none.
    copies: int = 0
    is_given_up: bool = False


class DiskTier(Tier):
    """Writes the pool's pages to a folder, and reads them back."""

    def __init__(
        self, cache: KvCache, sizes: TierSizes, copier: CopyIo, io: DiskIo, host: HostTier | None
    ) -> None:
        super().__init__(cache, sizes, copier)
        self.read_buffers = BounceBuffers(sizes.host_cells, READ_BUFFERS, sizes.batch_cells)
        after_read_buffers = sizes.host_cells + READ_BUFFERS * sizes.batch_cells
        self.write_buffers = BounceBuffers(after_read_buffers, WRITE_BUFFERS, sizes.batch_cells)
        self._io = io
        self._host = host
        self._all_ranks = set(range(sizes.ranks))
        # Only some ranks have each of these pages, as while it is being written or evicted.
        self._ranks_of_partial: dict[PageKey, set[int]] = {}
        self._calls: set[_Call] = set()
        self._store_failures = 0  # The stores have counted this many of `failures`.
        self.is_stalled = False  # An awaited call has been late, and some have yet to end.
        self._has_logged_stall = False

        self._poll: _Call | None = None
        self._is_poll_slow = False
        self._has_listed = False
        # Sequences are numbered as they arrive. Each waits for a poll that began after it came.
        self._newest_arrival = -1
        self._polled_arrival = -1

        self._loads: list[_OpenLoad] = []
        # A queued page is held by nothing. At its turn it is taken from the pool or the host tier.
        self._queued_writes: OrderedDict[PageKey, None] = OrderedDict()
        self._being_written: set[PageKey] = set()
        self._is_writable = True
        self._open_touches = 0
        self._drops = 0
        self._open_drops = 0

    @property
    def has_unsaved_pages(self) -> bool:
        """Says whether waiting would get more onto the disk."""
        if any(call.is_late for call in self._calls):
            return False
        has_queued_writes = bool(self._queued_writes) and self._is_writable
        return has_queued_writes or bool(self._being_written or self._open_drops)

    # The cache calls these.

    def holdings(self, group: int, sequence: Sequence | None) -> abc.Container[bytes]:
        return () if self.is_stalled or self._open_drops else self._held[group]

    def delays(self, sequence: Sequence) -> bool:
        if sequence.arrival <= self._polled_arrival or self.is_stalled or self._is_poll_slow:
            return False
        self._newest_arrival = max(self._newest_arrival, sequence.arrival)
        self._start_poll()
        return True

    def load(self, load: Load) -> None:
        self._begin_load()
        self._loads.append(_OpenLoad(load, deque(load.pages)))
        self._start_reads()

    def page_cached(self, key: PageKey) -> None:
        if self.holds(key) or key in self._being_written or key in self._queued_writes:
            return
        if self._is_writable and len(self._queued_writes) < _MOST_QUEUED_WRITES:
            self._queued_writes[key] = None
            self._note_queued(key)
        else:
            self.failures += 1

    def prefix_used(self, keys: abc.Sequence[PageKey]) -> None:
        self._are_stores_due = True
        for key in keys:
            self.page_cached(key)
        if keys and self._open_touches < _MOST_OPEN_TOUCHES:
            self._open_touches += 1
            self._io.touch(keys, self._touched)

    def drop_all(self) -> None:
        self._drops += 1
        self._open_drops += 1
        for group, block_hashes in enumerate(self._held):
            for block_hash in list(block_hashes):
                self._discard(PageKey(group, block_hash))
        self._ranks_of_partial.clear()
        self._queued_writes.clear()
        self._being_written.clear()
        self._io.drop_all(partial(self._dropped, self._begin_call(is_awaited=False)))

    def is_dropping(self) -> bool:
        return bool(self._open_drops)

    # The worker calls these.

    def advance(self) -> None:
        if not self._are_stores_due:
            return
        while self._is_writable and (pages := self._take_write_batch()):
            self._start_write(pages)
        if not self._queued_writes:
            self._note_queue_empty()

    def tick(self, now_s: float) -> None:
        super().tick(now_s)
        self._start_poll()
        for call in list(self._calls):
            if call.first_tick_s is None:
                call.first_tick_s = now_s
            waited_s = now_s - call.first_tick_s
            if call is self._poll and self._has_listed and waited_s >= POLL_WAIT_S:
                self._is_poll_slow = True
            if waited_s >= call.timeout_s and not call.is_late:
                call.is_late = True
                self.failures += 1
                if call.is_awaited:
                    self._stall(call)

    # The store is asked what it holds.

    def _start_poll(self) -> None:
        if self._poll is None:
            self._poll = self._begin_call(is_awaited=True)
            self._io.poll(partial(self._polled, self._poll, self._newest_arrival))

    def _polled(self, call: _Call, arrival: int, news_by_rank: abc.Sequence[DiskNews]) -> None:
        self._end_call(call)
        self._poll = None
        self._is_poll_slow = False
        self._has_listed = True
        self._polled_arrival = arrival
        self._is_writable = all(news.is_writable for news in news_by_rank)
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

    # Pages are read.

    def _start_reads(self) -> None:
        for open_load in self._loads:
            while pages := self._take_read_batch(open_load.unread):
                open_load.reads += 1
                call = self._begin_call(pages, is_awaited=True)
                self._io.read(pages, partial(self._read_ended, call, open_load, pages))

    def _take_read_batch(self, unread: deque[PageKey]) -> list[BufferedPage]:
        pages: list[BufferedPage] = []
        while unread and self._add_to_batch(unread[0], pages, self.read_buffers):
            unread.popleft()
        return pages

    def _read_ended(
        self,
        call: _Call,
        open_load: _OpenLoad,
        pages: abc.Sequence[BufferedPage],
        intact: abc.Collection[PageKey],
    ) -> None:
        self._end_call(call)
        if open_load.is_given_up:
            self._free_read_cells(pages)
            return
        open_load.reads -= 1
        open_load.copies += 1
        targets = open_load.load.pages
        copies = []
        for key, cells in pages:
            if key in intact:
                copies.append(PageCopy(key.group, cells, targets[key].page))
                open_load.filled.append(key)
            else:
                self._discard(key)
        self._copier.copy(copies, partial(self._copied_in, open_load, pages), is_urgent=True)

    def _copied_in(self, open_load: _OpenLoad, pages: abc.Sequence[BufferedPage]) -> None:
        open_load.copies -= 1
        self._end_if_done(open_load)
        self._free_read_cells(pages)

    def _free_read_cells(self, pages: abc.Sequence[BufferedPage]) -> None:
        for page in pages:
            self.read_buffers.give_back(page.cells)
        self._start_reads()

    def _end_if_done(self, open_load: _OpenLoad) -> None:
        if not open_load.unread and not open_load.reads and not open_load.copies:
            self._loads.remove(open_load)
            self._end_load(open_load.load, open_load.filled)

    def _stall(self, call: _Call) -> None:
        """Lets every request go on without the disk, until the late calls have ended."""
        if not self._has_logged_stall:
            self._has_logged_stall = True
            logger.warning(
                "The disk cache has not answered within %g s. Prompts are computed again "
                "whenever it is this slow.",
                call.timeout_s,
            )
        self.is_stalled = True
        for open_load in list(self._loads):
            open_load.is_given_up = True
            open_load.unread.clear()
            open_load.reads = 0
            self._end_if_done(open_load)

    # Pages are written.

    def _take_write_batch(self) -> list[BufferedPage]:
        pages: list[BufferedPage] = []
        while self._queued_writes:
            key = next(iter(self._queued_writes))
            if self._can_write(key) and not self._add_to_batch(key, pages, self.write_buffers):
                break
            del self._queued_writes[key]
        return pages

    def _start_write(self, pages: abc.Sequence[BufferedPage]) -> None:
        self._being_written.update(page.key for page in pages)
        sources = [self._hold_source(page.key) for page in pages]
        copies = [
            PageCopy(key.group, source.cells if isinstance(source, HostPage) else source, cells)
            for (key, cells), source in zip(pages, sources, strict=True)
        ]
        on_end = partial(self._copied_out, self._drops, pages, sources)
        self._copier.copy(copies, on_end, is_urgent=False)

    def _can_write(self, key: PageKey) -> bool:
        """A mixed page is not what this worker's arithmetic gives, so it stays off the disk."""
        if self.holds(key):
            return False
        pool = self._pools[key.group]
        if page := pool.find(key.block_hash):
            return page not in pool.mixed
        return self._host is not None and self._host.holds(key) and not self._host.is_mixed(key)

    def _hold_source(self, key: PageKey) -> int | HostPage:
        pool = self._pools[key.group]
        if page := pool.find(key.block_hash):
            pool.retain_for_copy(page)
            return page
        assert self._host is not None
        return self._host.pin(key)

    def _copied_out(
        self,
        drops_before: int,
        pages: abc.Sequence[BufferedPage],
        sources: abc.Sequence[int | HostPage],
    ) -> None:
        for page, source in zip(reversed(pages), reversed(sources), strict=True):
            if isinstance(source, HostPage):
                assert self._host is not None
                self._host.unpin(source)
            else:
                self._pools[page.key.group].release_after_copy(source)
        if drops_before == self._drops:
            call = self._begin_call(pages, is_awaited=False)
            self._io.write(pages, partial(self._written, call, drops_before, pages))
        else:
            self._free_write_cells(pages)

    def _written(
        self,
        call: _Call,
        drops_before: int,
        pages: abc.Sequence[BufferedPage],
        stored: abc.Collection[PageKey],
    ) -> None:
        self._end_call(call)
        self._free_write_cells(pages)
        self.bytes_written += self._bytes_of(stored)
        if drops_before == self._drops:
            self._being_written.difference_update(page.key for page in pages)
            for key in stored:
                self._note_ranks(key, self._all_ranks)

    def _free_write_cells(self, pages: abc.Sequence[BufferedPage]) -> None:
        for page in pages:
            self.write_buffers.give_back(page.cells)

    def _touched(self) -> None:
        self._open_touches -= 1

    def _dropped(self, call: _Call) -> None:
        self._end_call(call)
        self._open_drops -= 1

    # These keep the books.

    def _add_to_batch(
        self, key: PageKey, batch: list[BufferedPage], buffers: BounceBuffers
    ) -> bool:
        """Returns False if there is no room. A batch lies in one buffer, while the other fills."""
        num_cells = self._sizes.page_cells[key.group]
        if batch and not buffers.fits_in_current(num_cells):
            return False
        cells = buffers.take(num_cells)
        if cells:
            batch.append(BufferedPage(key, cells))
        return cells is not None

    def _begin_call(self, pages: abc.Sequence[BufferedPage] = (), *, is_awaited: bool) -> _Call:
        size_bytes = sum(self._sizes.page_bytes[page.key.group] for page in pages)
        timeout_s = TIMEOUT_S if is_awaited else WRITE_TIMEOUT_S
        call = _Call(timeout_s * max(1, math.ceil(size_bytes / BATCH_BYTES)), is_awaited)
        self._calls.add(call)
        return call

    def _end_call(self, call: _Call) -> None:
        self._calls.remove(call)
        if self.is_stalled:
            self.is_stalled = any(each.is_awaited for each in self._calls)
