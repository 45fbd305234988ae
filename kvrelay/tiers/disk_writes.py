"""Takes pages to the disk: each batch is copied into a bounce buffer, and written from there."""

import itertools
from collections import OrderedDict, abc
from functools import partial

from kvrelay.engine.cache.pages import PageKey, PagePool
from kvrelay.tiers.bounce import BounceBuffers
from kvrelay.tiers.disk_calls import DiskCall, DiskCalls
from kvrelay.tiers.host import HostPage, HostTier
from kvrelay.tiers.io import BufferedPage, CopyIo, DiskIo, OnKeys, PageCopy

_MOST_QUEUED_WRITES = 1 << 16
_MOST_GATHERED_TOUCHES = 1 << 17


class DiskWrites:
    """Writes pages in the order in which they were queued.

    A queued page is held by nothing. At its turn it is taken from the pool or the host tier, and
    it is skipped if both have lost it by then.
    """

    def __init__(
        self,
        pools: abc.Sequence[PagePool],
        host: HostTier | None,
        buffers: BounceBuffers,
        copier: CopyIo,
        io: DiskIo,
        calls: DiskCalls,
        *,
        is_on_disk: abc.Callable[[PageKey], bool],
        on_written: OnKeys,
    ) -> None:
        self.is_writable = True
        self.queued: OrderedDict[PageKey, None] = OrderedDict()
        self._pools = pools
        self._host = host
        self._buffers = buffers
        self._copier = copier
        self._io = io
        self._calls = calls
        self._is_on_disk = is_on_disk
        self._on_written = on_written
        self._being_written: set[PageKey] = set()
        self._drops = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._being_written) or (bool(self.queued) and self.is_writable)

    @property
    def has_room(self) -> bool:
        return self.is_writable and len(self.queued) < _MOST_QUEUED_WRITES

    def is_on_its_way(self, key: PageKey) -> bool:
        return key in self.queued or key in self._being_written

    def hashes_only_in_buffers(self) -> set[bytes]:
        """These pages have been evicted while being written, so no hit can have them just now."""
        return {
            key.block_hash
            for key in self._being_written
            if not self._pools[key.group].find(key.block_hash)
            and not (self._host and self._host.holds(key))
        }

    def add(self, key: PageKey) -> None:
        self.queued[key] = None

    def start(self) -> None:
        """Starts as many writes as the buffers have room for."""
        while self.is_writable and (pages := self._take_batch()):
            self._copy_out(pages)

    def drop_all(self) -> None:
        """Empties the queue. A batch that the disk has not yet been given never reaches it."""
        self._drops += 1
        self.queued.clear()
        self._being_written.clear()

    def _take_batch(self) -> list[BufferedPage]:
        pages: list[BufferedPage] = []
        while self.queued:
            key = next(iter(self.queued))
            if self._can_write(key) and not self._buffers.add_to_batch(key, pages):
                break
            del self.queued[key]
        return pages

    def _can_write(self, key: PageKey) -> bool:
        """A mixed page is not what this worker's arithmetic gives, so it stays off the disk."""
        if self._is_on_disk(key):
            return False
        pool = self._pools[key.group]
        if page := pool.find(key.block_hash):
            return page not in pool.mixed
        return self._host is not None and self._host.holds(key) and not self._host.is_mixed(key)

    def _copy_out(self, pages: abc.Sequence[BufferedPage]) -> None:
        self._being_written.update(page.key for page in pages)
        sources = [self._hold_source(page.key) for page in pages]
        copies = [
            PageCopy(key.group, source.cells if isinstance(source, HostPage) else source, cells)
            for (key, cells), source in zip(pages, sources, strict=True)
        ]
        on_end = partial(self._copied_out, self._drops, pages, sources)
        self._copier.copy(copies, on_end, is_urgent=False)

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
            call = self._calls.begin(pages, is_awaited=False)
            self._io.write(pages, partial(self._written, call, drops_before, pages))
        else:
            self._buffers.give_back(pages)

    def _written(
        self,
        call: DiskCall,
        drops_before: int,
        pages: abc.Sequence[BufferedPage],
        stored: abc.Collection[PageKey],
    ) -> None:
        self._calls.end(call)
        self._buffers.give_back(pages)
        if drops_before == self._drops:
            self._being_written.difference_update(page.key for page in pages)
            self._on_written(stored)


class DiskTouches:
    """Tells the disk which pages have been used, at most once between two ticks.

    A touch costs a system call for each page, on the thread that writes. Gathering them makes that
    one call for a prefix, however many requests have shared it.
    """

    def __init__(self, io: DiskIo) -> None:
        self._io = io
        self._stamps: dict[PageKey, int] = {}  # The page with the highest is evicted last.
        self._last_stamp = 0
        self._is_due = True
        self._is_in_flight = False

    def add(self, keys: abc.Sequence[PageKey]) -> None:
        """`keys` begins with a sequence's first page, which is to outlast the others."""
        if len(self._stamps) < _MOST_GATHERED_TOUCHES:
            self._last_stamp += len(keys)
            self._stamps.update(zip(keys, itertools.count(self._last_stamp, -1)))
        self._start_if_due()

    def tick(self) -> None:
        self._is_due = True
        self._start_if_due()

    def _start_if_due(self) -> None:
        if self._stamps and self._is_due and not self._is_in_flight:
            keys = sorted(self._stamps, key=self._stamps.__getitem__, reverse=True)
            self._stamps = {}
            self._is_due = False
            self._is_in_flight = True
            self._io.touch(keys, self._touched)

    def _touched(self) -> None:
        self._is_in_flight = False
