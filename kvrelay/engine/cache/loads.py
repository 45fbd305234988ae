"""Has the sources fill pages of the pool, and offers each filled page to the prefix cache."""

from collections import Counter, abc, defaultdict
from dataclasses import dataclass
from functools import partial

from kvrelay.engine.cache.pages import PageKey, PagePool, PageRef
from kvrelay.engine.cache.sources import Load, PageSource
from kvrelay.engine.sequence import Sequence

Holdings = abc.Sequence[abc.Container[bytes]]  # A page is held if any of these has its hash.


@dataclass(eq=False)
class _Errand:
    """The loads, one from each source, that are wanted together."""

    sequence: Sequence | None
    on_end: abc.Callable[[bool], None]
    loads_left: int
    drops_before: int
    is_whole: bool = True


class Loads:
    """The sources, and the loads that they have in flight."""

    def __init__(self, pools: abc.Sequence[PagePool]) -> None:
        self.sources: list[PageSource] = []
        self.is_paused = False  # No source is read while the cluster purges wrong pages.
        self.stores_pages = True  # A worker that may compute wrong bits keeps them off its tiers.
        self._pools = pools
        self._hashes_in_flight = Counter[bytes]()
        self._drops = 0
        for group, pool in enumerate(pools):
            pool.on_lasting_page = partial(self._page_cached, group)

    def holdings(self, group: int, sequence: Sequence | None) -> Holdings:
        """Returns the hashes that the pool has, and those that each source can load."""
        in_sources = [source.holdings(group, sequence) for source in self._sources_for(sequence)]
        return [self._pools[group].block_hashes(), *in_sources]

    def holds_any(self, block_hashes: abc.Set[bytes]) -> bool:
        """Says whether any of these pages is in a pool or a source, or on its way from one."""
        places: list[abc.Container[bytes]] = [self._hashes_in_flight]
        for group, pool in enumerate(self._pools):
            places.append(pool.block_hashes())
            places += [source.holdings(group, None) for source in self.sources]
        return any(block_hash in place for place in places for block_hash in block_hashes)

    def look_up(self, sequence: Sequence) -> None:
        for source in self.sources:
            source.look_up(sequence)

    def delays(self, sequence: Sequence, block_hashes: abc.Sequence[bytes]) -> bool:
        """A sequence waits for pages that are on their way, so that they are loaded only once."""
        if self._hashes_in_flight and not self._hashes_in_flight.keys().isdisjoint(block_hashes):
            return True
        return any(source.delays(sequence) for source in self.sources)

    def begin(
        self,
        pages: abc.Mapping[PageKey, PageRef],
        sequence: Sequence | None,
        on_end: abc.Callable[[bool], None],
    ) -> None:
        """Has each page filled by the first source that holds it. Some source must hold each.

        `on_end` is told whether all of them were filled.
        """
        sources = self._sources_for(sequence)
        pages_by_source: dict[PageSource, dict[PageKey, PageRef]] = defaultdict(dict)
        for key, ref in pages.items():
            source = next(
                each for each in sources if key.block_hash in each.holdings(key.group, sequence)
            )
            pages_by_source[source][key] = ref
            self._pools[ref.group].retain([ref.page])
        self._hashes_in_flight.update(key.block_hash for key in pages)

        errand = _Errand(sequence, on_end, len(pages_by_source), self._drops)
        request_id = sequence.request_id if sequence else ""
        for source, its_pages in pages_by_source.items():
            source.load(Load(request_id, its_pages, partial(self._load_ended, errand, source)))

    def lend(
        self,
        keys: abc.Sequence[PageKey],
        watermark: int,
        on_ready: abc.Callable[[list[PageRef] | None], None],
    ) -> bool:
        """Brings pages into the pool for another worker. Returns False if there is no room now.

        Otherwise `on_ready` is called, at once or later. It gets a page for each key, with a
        reference that the caller must release, or None if some page is no longer held anywhere.
        """
        holdings = [self.holdings(group, None) for group in range(len(self._pools))]
        if not all(any(key.block_hash in each for each in holdings[key.group]) for key in keys):
            on_ready(None)
            return True
        found = {key: self._pools[key.group].find(key.block_hash) for key in keys}
        if not self._has_room_for(found, watermark):
            return False

        # The cached pages are retained first, because allocating could evict them.
        for key, page in found.items():
            if page is not None:
                self._pools[key.group].retain([page])
        refs = {
            key: PageRef(key.group, index, page or self._pools[key.group].allocate())
            for index, (key, page) in enumerate(found.items())
        }

        def on_end(is_whole: bool) -> None:
            if not is_whole:
                self._release(list(refs.values()))
            on_ready(list(refs.values()) if is_whole else None)

        if missing := {key: refs[key] for key, page in found.items() if page is None}:
            self.begin(missing, None, on_end)
        else:
            on_end(True)
        return True

    def prefix_used(self, block_hashes: abc.Sequence[bytes]) -> None:
        """Tells the sources of the pages that a sequence leaves behind, and that are worth keeping.

        The windows and snapshots of a chat's early turns have left the pool, and so grow old.
        """
        if not self.sources or not self.stores_pages:
            return
        keys = [
            PageKey(group, block_hash)
            for block_hash in block_hashes
            for group, pool in enumerate(self._pools)
            if pool.has_lasting(block_hash)
        ]
        for source in self.sources:
            source.prefix_used(keys)

    def drop_all(self) -> None:
        """Empties the sources. A load in flight counts as failed, whatever it brings."""
        self._drops += 1
        for source in self.sources:
            source.drop_all()

    def _has_room_for(self, found: abc.Mapping[PageKey, int | None], watermark: int) -> bool:
        taken = Counter(
            key.group
            for key, page in found.items()
            if page is None or not self._pools[key.group].is_held(page)
        )
        return all(
            count + watermark <= self._pools[group].available for group, count in taken.items()
        )

    def _sources_for(self, sequence: Sequence | None) -> list[PageSource]:
        """A sequence does not try a source again that has failed it."""
        if self.is_paused:
            return []
        failed = sequence.failed_sources if sequence else ()
        return [source for source in self.sources if source not in failed]

    def _page_cached(self, group: int, block_hash: bytes) -> None:
        if not self.stores_pages:
            return
        for source in self.sources:
            source.page_cached(PageKey(group, block_hash))

    def _load_ended(
        self,
        errand: _Errand,
        source: PageSource,
        load: Load,
        filled: abc.Collection[PageKey],
        mixed: abc.Collection[PageKey],
    ) -> None:
        if errand.drops_before != self._drops:
            filled = ()
        mixed = set(mixed)
        for key in filled:
            page = load.pages[key].page
            self._pools[key.group].publish(page, key.block_hash, is_mixed=key in mixed)
        source.hit_pages += len(filled)
        self._release(list(load.pages.values()))
        self._hashes_in_flight -= Counter(key.block_hash for key in load.pages)

        is_whole = len(filled) == len(load.pages)
        errand.is_whole &= is_whole
        errand.loads_left -= 1
        if errand.sequence:
            errand.sequence.is_mixed |= bool(mixed)
            if not is_whole:
                errand.sequence.failed_sources += (source,)
        if not errand.loads_left:
            errand.on_end(errand.is_whole and errand.drops_before == self._drops)

    def _release(self, refs: abc.Sequence[PageRef]) -> None:
        """The last page is released first, so that a prefix is evicted after its continuations."""
        for ref in reversed(refs):
            self._pools[ref.group].release([ref.page])
