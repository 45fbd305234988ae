"""The interface of the places where a page can be found once it has left the pool.

Host memory, the disk and other workers are such sources. A prefix hit may draw on all of them at
once. The sequence takes its pages as usual, and waits until the sources have filled theirs.
"""

from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass

from kvrelay.engine.cache.pages import PageKey, PageRef
from kvrelay.engine.sequence import Sequence


@dataclass(eq=False)
class Load:
    """Pages of the pool that one source is to fill. The load holds a reference to each."""

    request_id: str  # This is empty if the pages are for another worker.
    pages: dict[PageKey, PageRef]
    _on_end: abc.Callable[["Load", abc.Collection[PageKey], abc.Collection[PageKey]], None]

    def end(self, filled: abc.Collection[PageKey], mixed: abc.Collection[PageKey] = ()) -> None:
        """Says which pages have their content, and which of those another arithmetic has shaped.

        It is called once, and never from within `PageSource.load`. The load's references end here,
        so a source that gives up on a copy in flight must retain that copy's pages first.
        """
        self._on_end(self, filled, mixed)


class PageSource(ABC):
    """Holds pages outside the pool. It is added to `KvCache.loads.sources`, the fastest first."""

    hit_pages = 0  # It has filled this many pages.

    @abstractmethod
    def holdings(self, group: int, sequence: Sequence | None) -> abc.Container[bytes]:
        """Returns the block hashes that it can load for a sequence, or else for another worker.

        The answer may be out of date. A load that fails costs a recompute.
        """

    @abstractmethod
    def load(self, load: Load) -> None:
        """Starts to fill pages. Every load must end within a bounded time."""

    # A source overrides those of the rest that it needs.

    def look_up(self, sequence: Sequence) -> None:  # noqa: B027
        """Is told that a sequence has been queued, so that it can bring its holdings up to date."""

    def delays(self, sequence: Sequence) -> bool:
        """Says whether a waiting sequence should let others pass until its holdings are known."""
        return False

    def page_cached(self, key: PageKey) -> None:  # noqa: B027
        """Is told that the pool has a page on which a later hit is likely, perhaps not first.

        This is called in the middle of the cache's work, so the source must only take note.
        """

    def prefix_used(self, keys: abc.Sequence[PageKey]) -> None:  # noqa: B027
        """Is told the lasting pages of a sequence that is giving them up, from its first on."""

    def drop_all(self) -> None:  # noqa: B027
        """Forgets every page, including those that it is still storing, because some are wrong."""

    def is_dropping(self) -> bool:
        """Says whether `drop_all` has yet to take effect for the workers that share this source."""
        return False
