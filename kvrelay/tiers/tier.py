"""What the host tier and the disk tier have in common: an index, counts, and when to store.

Waking the threads costs more than copying a page does, so pages are stored in batches. A page can
wait while a sequence holds it, which in a group of full history is until the sequence ends.
"""

import math
from abc import abstractmethod
from collections import abc

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.pages import PageKey
from kvrelay.engine.cache.sources import Load, PageSource
from kvrelay.tiers.io import CopyIo
from kvrelay.tiers.sizes import TierSizes

_LONGEST_GATHERING_S = 4.0


class Tier(PageSource):
    """A source in which this worker keeps its own pages."""

    def __init__(self, cache: KvCache, sizes: TierSizes, copier: CopyIo) -> None:
        # This is told of each hash of the first cache group that comes (True) or goes (False).
        self.on_block_change: abc.Callable[[bytes, bool], None] = lambda block_hash, is_held: None
        # This is told for how many tokens each load has brought pages, and in how many seconds.
        self.on_loaded: abc.Callable[[int, float], None] = lambda tokens, seconds: None
        # Bytes are counted over all ranks.
        self.held_bytes = 0
        self.bytes_read = 0
        self.bytes_written = 0
        self.failures = 0
        self._cache = cache
        self._pools = cache.pools
        self._sizes = sizes
        self._copier = copier
        self._held: list[set[bytes]] = [set() for _ in cache.pools]
        self._are_stores_due = False  # This lasts until all queued stores have begun.
        self._gathered_cells = 0
        self._store_at_s = 0.0
        self._open_loads = 0
        self._timed_until_s = 0.0

    @property
    def held_pages(self) -> int:
        return sum(map(len, self._held))

    def block_hashes(self) -> abc.Collection[bytes]:
        """Returns the hashes that it holds of the first cache group, which routers follow."""
        return self._held[0]

    def holds(self, key: PageKey) -> bool:
        return key.block_hash in self._held[key.group]

    @abstractmethod
    def advance(self) -> None:
        """Starts the stores that are due, as far as there is room for them."""

    def tick(self, now_s: float) -> None:
        if now_s >= self._store_at_s:
            self._store_at_s = now_s + _LONGEST_GATHERING_S
            self._are_stores_due = True

    def _store_now(self) -> None:
        """A preempted sequence's pages are allocated again at once, so their copies cannot wait."""
        self._are_stores_due = True
        self.advance()

    def _note_queued(self, key: PageKey) -> None:
        self._gathered_cells += self._sizes.page_cells[key.group]
        has_half_a_batch = 2 * self._gathered_cells >= self._sizes.batch_cells
        stays_held = self._cache.groups[key.group].history_tokens == math.inf
        if has_half_a_batch or not stays_held:
            self._are_stores_due = True

    def _note_queue_empty(self) -> None:
        self._are_stores_due = False
        self._gathered_cells = 0

    def _add(self, key: PageKey) -> None:
        if not self.holds(key):
            self._held[key.group].add(key.block_hash)
            self.held_bytes += self._sizes.whole_page_bytes(key.group)
            if key.group == 0:
                self.on_block_change(key.block_hash, True)

    def _discard(self, key: PageKey) -> None:
        if self.holds(key):
            self._held[key.group].remove(key.block_hash)
            self.held_bytes -= self._sizes.whole_page_bytes(key.group)
            if key.group == 0:
                self.on_block_change(key.block_hash, False)

    def _bytes_of(self, keys: abc.Iterable[PageKey]) -> int:
        return sum(self._sizes.whole_page_bytes(key.group) for key in keys)

    def _begin_load(self) -> None:
        if not self._open_loads:
            self._timed_until_s = self._copier.now_s()
        self._open_loads += 1

    def _end_load(
        self, load: Load, filled: abc.Collection[PageKey], mixed: abc.Collection[PageKey] = ()
    ) -> None:
        """Loads may overlap, so each is timed from the end of the one before it."""
        now_s = self._copier.now_s()
        tokens = sum(key.group == 0 for key in filled) * self._cache.page_tokens
        self.on_loaded(tokens, now_s - self._timed_until_s)
        self._timed_until_s = now_s
        self._open_loads -= 1
        self.bytes_read += self._bytes_of(filled)
        load.end(filled, mixed)
