"""The host-memory tier: decides which pages it keeps, and what is copied next.

A page is copied soon after the pool announces it, so that evicting it from the pool costs nothing.
All cache groups share one budget and one order of eviction, the least recently used first.

A copy holds a reference to its page of the pool, and pins its cells. Only its end releases them.
"""

from collections import OrderedDict, abc
from dataclasses import dataclass
from functools import partial

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.pages import PageKey
from kvrelay.engine.cache.sources import Load
from kvrelay.engine.sequence import Sequence
from kvrelay.tiers.io import Cells, CopyIo, PageCopy
from kvrelay.tiers.sizes import TierSizes
from kvrelay.tiers.tier import Tier

# This bounds how long stores keep pages of the pool from requests. It covers a GPU's longest step.
_MOST_STORES_IN_FLIGHT = 16


@dataclass(eq=False, slots=True)
class HostPage:
    """A page that the tier holds, is storing, or has yet to store."""

    key: PageKey
    cells: Cells = ()  # It has none until its store begins.
    is_mixed: bool = False
    pins: int = 0  # This many copies can touch its cells.


class HostTier(Tier):
    """Keeps copies of the pool's pages in host memory."""

    def __init__(self, cache: KvCache, sizes: TierSizes, copier: CopyIo) -> None:
        super().__init__(cache, sizes, copier)
        self.free_cells = list(reversed(range(sizes.host_cells)))
        # The least recently used comes first. A page takes its place when it is announced, so the
        # order does not depend on when copies end.
        self._pages: OrderedDict[PageKey, HostPage] = OrderedDict()
        self._backlog: OrderedDict[PageKey, HostPage] = OrderedDict()  # These hold nothing yet.
        self._stores_in_flight = 0

    # The cache calls these.

    def holdings(self, group: int, sequence: Sequence | None) -> abc.Container[bytes]:
        return self._held[group]

    def load(self, load: Load) -> None:
        self._begin_load()
        pages = [self.pin(key) for key in load.pages]
        copies = [PageCopy(page.key.group, page.cells, load.pages[page.key].page) for page in pages]
        self._copier.copy(copies, partial(self._loaded, load, pages), is_urgent=True)

    def page_cached(self, key: PageKey) -> None:
        if key in self._pages:
            self._pages.move_to_end(key)
        elif self._sizes.page_cells[key.group] <= self._sizes.host_cells:
            self._pages[key] = self._backlog[key] = HostPage(key)
            self._note_queued(key)

    def prefix_used(self, keys: abc.Sequence[PageKey]) -> None:
        """Stores the pages that it lacks, and makes a prefix outlast its continuations."""
        for key in keys:
            if key not in self._pages:
                self.page_cached(key)
        for key in reversed(keys):
            if key in self._pages:
                self._pages.move_to_end(key)
        self._store_now()

    def drop_all(self) -> None:
        for page in list(self._pages.values()):
            self._remove(page)

    # The disk tier calls these too.

    def pin(self, key: PageKey) -> HostPage:
        """Keeps a held page's cells as they are, until it is unpinned."""
        page = self._pages[key]
        page.pins += 1
        return page

    def unpin(self, page: HostPage) -> None:
        page.pins -= 1
        if not self._is_listed(page):
            self._free_unless_pinned(page)

    def is_mixed(self, key: PageKey) -> bool:
        return self._pages[key].is_mixed

    # Pages are stored.

    def advance(self) -> None:
        if not self._are_stores_due:
            return
        while self._stores_in_flight < _MOST_STORES_IN_FLIGHT and (batch := self._take_batch()):
            self._stores_in_flight += 1
            copies = [PageCopy(page.key.group, source, page.cells) for source, page in batch]
            self._copier.copy(copies, partial(self._stored, batch), is_urgent=False)
        if not self._backlog:
            self._note_queue_empty()

    def _take_batch(self) -> list[tuple[int, HostPage]]:
        """Returns the next pages to store, each after its number in the pool, and holds both."""
        batch = []
        cells_left = self._sizes.batch_cells
        while self._backlog:
            page = next(iter(self._backlog.values()))
            group, block_hash = page.key
            pool = self._pools[group]
            source = pool.find(block_hash)
            if source is None:
                self._remove(page)  # The pool has evicted it before its turn.
                continue
            num_cells = self._sizes.page_cells[group]
            if num_cells > cells_left:
                break
            victims = self._victims_for(page, num_cells)
            if victims is None:
                break
            for victim in victims:
                self._remove(victim)
            if not self._is_listed(page):
                continue

            del self._backlog[page.key]
            page.cells = tuple(self.free_cells.pop() for _ in range(num_cells))
            page.is_mixed = source in pool.mixed
            page.pins += 1
            pool.retain_for_copy(source)
            batch.append((source, page))
            cells_left -= num_cells
        return batch

    def _victims_for(self, newcomer: HostPage, num_cells: int) -> list[HostPage] | None:
        """Returns the pages to evict, or None if some copy must end first.

        The newcomer itself is the victim if too few pages are older than it.
        """
        lacking_cells = num_cells - len(self.free_cells)
        victims = []
        has_passed_pinned = False
        for page in self._pages.values():
            if lacking_cells <= 0:
                break
            if page is newcomer:
                return None if has_passed_pinned else [newcomer]
            if page.pins:
                has_passed_pinned = True
            else:
                victims.append(page)
                lacking_cells -= len(page.cells)
        return victims

    def _stored(self, batch: abc.Sequence[tuple[int, HostPage]]) -> None:
        self._stores_in_flight -= 1
        # The last page is released first, so that the pool evicts a prefix after its continuations.
        for source, page in reversed(batch):
            self._pools[page.key.group].release_after_copy(source)
            self.bytes_written += self._sizes.whole_page_bytes(page.key.group)
            if self._is_listed(page):
                self._add(page.key)
            self.unpin(page)

    def _loaded(self, load: Load, pages: abc.Sequence[HostPage]) -> None:
        for page in pages:
            self.unpin(page)
        self._end_load(load, load.pages, mixed=[page.key for page in pages if page.is_mixed])

    def _is_listed(self, page: HostPage) -> bool:
        return self._pages.get(page.key) is page

    def _remove(self, page: HostPage) -> None:
        del self._pages[page.key]
        self._backlog.pop(page.key, None)
        self._discard(page.key)
        self._free_unless_pinned(page)

    def _free_unless_pinned(self, page: HostPage) -> None:
        if not page.pins:
            self.free_cells += reversed(page.cells)  # Consecutive cells are taken together again.
