"""A pool of pages with reference counts, and the prefix cache over those that nobody holds.

A page is reused only when no request, running step or transfer can touch it. All three hold
plain references here, and nothing else frees a page.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass

NULL_PAGE = 0  # stands in a page table where no page is needed; never handed out


@dataclass(frozen=True)
class PageCounts:
    total: int = 0
    free: int = 0
    cached: int = 0
    used: int = 0
    quarantined: int = 0

    def __add__(self, other: "PageCounts") -> "PageCounts":
        return PageCounts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


class PagePool:
    """Pages are numbered from 1 to `total`."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.quarantined: set[int] = set()  # held for a writer that has not been heard from
        self.on_key: Callable[[bytes, bool], None] = lambda key, present: None
        self._references = [0] * (total + 1)
        self._free = list(range(total, NULL_PAGE, -1))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently released first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def counts(self) -> PageCounts:
        quarantined = len(self.quarantined)
        used = len(self._references) - self._references.count(0) - quarantined
        return PageCounts(self.total, len(self._free), len(self._cached), used, quarantined)

    def keys(self) -> Iterable[bytes]:
        return self._page_by_key.keys()

    def find(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)

    def is_held(self, page: int) -> bool:
        return self._references[page] > 0

    def allocate(self) -> int:
        """One page with one reference. The caller has checked that one is available."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            key = self._key_by_page.pop(page)
            del self._page_by_key[key]
            self.on_key(key, False)
        self._references[page] = 1
        return page

    def retain(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NULL_PAGE:
                if self._references[page] == 0:
                    del self._cached[page]  # a free page cannot be retained, and raises here
                self._references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page == NULL_PAGE:
                continue
            if self._references[page] == 0:
                raise RuntimeError(f"page {page} was released more often than it was retained")
            self._references[page] -= 1
            if self._references[page] == 0:
                if page in self._key_by_page:
                    self._cached[page] = None
                else:
                    self._free.append(page)

    def forget(self, key: bytes) -> None:
        """Takes back what `publish` offered."""
        if (page := self._page_by_key.pop(key, None)) is not None:
            del self._key_by_page[page]
            self.on_key(key, False)
            if not self.is_held(page):
                del self._cached[page]
                self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page for reuse. Of two pages with one content, the first is kept."""
        if page != NULL_PAGE and key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key
            self.on_key(key, True)
