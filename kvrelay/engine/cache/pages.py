"""A pool of pages with reference counts, and the prefix cache over the pages that nobody holds.

A page is reused only when no request, running step or transfer can touch it. Requests and
transfers hold plain references here, and nothing else frees a page. A step holds back the
references of its sequences (`pins.py`).
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from dataclasses import astuple, dataclass
from typing import NamedTuple

NULL_PAGE = 0  # This stands in a page table where no page is needed. It is never handed out.


class PageRef(NamedTuple):
    """A page of one group's pool, and where it stands in a sequence's page table."""

    group: int
    table_index: int
    page: int


class PageKey(NamedTuple):
    """Names a page's content, in the pool and in every source."""

    group: int
    block_hash: bytes


@dataclass(frozen=True)
class PageCounts:
    total: int = 0
    free: int = 0
    cached: int = 0
    used: int = 0
    quarantined: int = 0

    def __add__(self, other: "PageCounts") -> "PageCounts":
        return PageCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class PagePool:
    """The pages of one cache group, which are numbered from 1 to `total`."""

    def __init__(self, total: int) -> None:
        self.total = total
        # These pages are held for a writer that has stopped answering.
        self.quarantined: set[int] = set()
        # This is told of each block hash that enters the prefix cache (True) or leaves it (False).
        self.on_block_change: Callable[[bytes, bool], None] = lambda block_hash, is_present: None
        # This is told the hash of each cached page on which a later hit is likely.
        self.on_lasting_page: Callable[[bytes], None] = lambda block_hash: None
        # A worker of another arithmetic has shaped these pages, or some that came before them.
        self.mixed: set[int] = set()
        self._references = [0] * (total + 1)
        self._copies = Counter[int]()  # This many of a page's references are those of copies.
        self._free = list(range(total, NULL_PAGE, -1))
        # These pages have content and no holder. The least recently released comes first.
        self._cached: OrderedDict[int, None] = OrderedDict()
        # These are like them, but no hit is expected on them, and so they are evicted first.
        self._cached_expendable: OrderedDict[int, None] = OrderedDict()
        self._expendable: set[int] = set()  # It also has such pages while they are held.
        self._provisional: set[int] = set()  # Each is yet to be kept or made expendable.
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached) + len(self._cached_expendable)

    @property
    def usable(self) -> int:
        """This many pages would be available if every request and transfer ended."""
        return self.total - len(self.quarantined)

    def counts(self) -> PageCounts:
        held = len(self._references) - self._references.count(0)
        return PageCounts(
            total=self.total,
            free=len(self._free),
            cached=len(self._cached) + len(self._cached_expendable),
            used=held - len(self.quarantined),
            quarantined=len(self.quarantined),
        )

    def block_hashes(self) -> Collection[bytes]:
        return self._page_by_hash.keys()

    def find(self, block_hash: bytes) -> int | None:
        return self._page_by_hash.get(block_hash)

    def is_held(self, page: int) -> bool:
        return self._references[page] > 0

    def count_held(self, block_hashes: Iterable[bytes]) -> int:
        """Returns how many of these hashes name a page that somebody holds."""
        pages = filter(None, map(self._page_by_hash.get, block_hashes))
        return sum(map(bool, map(self._references.__getitem__, pages)))

    def has_one_holder(self, page: int) -> bool:
        return self._references[page] == 1

    def has_lasting(self, block_hash: bytes) -> bool:
        """Says whether it has this content, in a page on which a later hit is likely."""
        page = self._page_by_hash.get(block_hash)
        return page is not None and page not in self._expendable and page not in self._provisional

    def is_about_to_gain_pages(self) -> bool:
        """Says whether some page is held only by copies."""
        return any(self._references[page] == count for page, count in self._copies.items())

    def allocate(self) -> int:
        """Returns a page with one reference. The caller has checked that one is available."""
        page = self._free.pop() if self._free else self._evict()
        self._references[page] = 1
        self.mixed.discard(page)
        return page

    def retain(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page == NULL_PAGE:
                continue
            if self._references[page] == 0:
                del self._queue_of(page)[page]  # A free page cannot be retained, and raises here.
            self._references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page == NULL_PAGE:
                continue
            if self._references[page] == 0:
                raise RuntimeError(f"page {page} was released more often than it was retained")
            self._references[page] -= 1
            if self._references[page] > 0:
                continue
            if page in self._hash_by_page:
                self._queue_of(page)[page] = None
            else:
                self._free.append(page)

    def retain_for_copy(self, page: int) -> None:
        """Holds a page for a copy within this worker's memory, which ends in a moment."""
        self.retain([page])
        self._copies[page] += 1

    def release_after_copy(self, page: int) -> None:
        self._copies[page] -= 1
        if not self._copies[page]:
            del self._copies[page]
        self.release([page])

    def publish(
        self,
        page: int,
        block_hash: bytes,
        *,
        is_provisional: bool = False,
        is_mixed: bool = False,
    ) -> None:
        """Offers a full page for reuse. Of two pages with the same content, the first is kept.

        A provisional page is announced as lasting only if `keep` follows. Otherwise `expend` or
        `unpublish` does.
        """
        if page == NULL_PAGE or page in self._hash_by_page:
            return
        if is_mixed:
            self.mixed.add(page)
        if block_hash in self._page_by_hash:
            return
        self._page_by_hash[block_hash] = page
        self._hash_by_page[page] = block_hash
        self.on_block_change(block_hash, True)
        if is_provisional:
            self._provisional.add(page)
        else:
            self.on_lasting_page(block_hash)

    def keep(self, block_hash: bytes) -> None:
        """Makes the page with this content, if there is one, the last to be evicted."""
        page = self._page_by_hash.get(block_hash)
        if page is None:
            return
        if not self.is_held(page):
            del self._queue_of(page)[page]
            self._cached[page] = None
        self._expendable.discard(page)
        self._provisional.discard(page)
        self.on_lasting_page(block_hash)

    def expend(self, block_hash: bytes) -> None:
        """Puts the page with this content among the first to be evicted, if it is provisional."""
        page = self._page_by_hash.get(block_hash, NULL_PAGE)
        if page not in self._provisional:
            return
        self._provisional.remove(page)
        self._expendable.add(page)
        if not self.is_held(page):
            del self._cached[page]
            self._cached_expendable[page] = None

    def unpublish(self, block_hash: bytes) -> None:
        page = self._page_by_hash.pop(block_hash, None)
        if page is None:
            return
        del self._hash_by_page[page]
        self.on_block_change(block_hash, False)
        if not self.is_held(page):
            del self._queue_of(page)[page]
            self._free.append(page)
        self._expendable.discard(page)
        self._provisional.discard(page)

    def _queue_of(self, page: int) -> OrderedDict[int, None]:
        """Returns where a published page waits for a hit or its eviction, if nobody holds it."""
        return self._cached_expendable if page in self._expendable else self._cached

    def _evict(self) -> int:
        page, _ = (self._cached_expendable or self._cached).popitem(last=False)
        self._expendable.discard(page)
        self._provisional.discard(page)
        block_hash = self._hash_by_page.pop(page)
        del self._page_by_hash[block_hash]
        self.on_block_change(block_hash, False)
        return page
