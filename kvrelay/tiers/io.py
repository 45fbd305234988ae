"""What the tiers need from the world around them.

Each call starts some work on every rank. Its `on_end` is called once, when the work has ended on
all of them, and never from within the call. `Tiers.advance` must follow each `on_end`.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from kvrelay.engine.cache.pages import PageKey

Cells = tuple[int, ...]  # These hold one page, in this order. `sizes.py` says what a cell is.
Place = int | Cells  # A number is a page of the pool.
OnKeys = Callable[[Collection[PageKey]], None]


class PageCopy(NamedTuple):
    group: int
    source: Place
    target: Place


class BufferedPage(NamedTuple):
    """A page on its way to or from the disk. Its cells are consecutive, in a bounce buffer."""

    key: PageKey
    cells: Cells


class DiskNews(NamedTuple):
    """What one rank's store says of itself, and of all that has changed since it was last asked."""

    added: Sequence[PageKey] = ()
    removed: Sequence[PageKey] = ()
    is_writable: bool = True
    failures: int = 0  # This is a total since the start.


class CopyIo(Protocol):
    def copy(
        self, copies: Sequence[PageCopy], on_end: Callable[[], None], *, is_urgent: bool
    ) -> None:
        """Copies pages, which cannot fail. An urgent copy does not queue behind the others."""

    def now_s(self) -> float:
        """Returns the time, which is used only to measure rates."""


class DiskIo(Protocol):
    """Any of these may hang. Writes, touches and drops take effect in the order of their calls."""

    def poll(self, on_end: Callable[[Sequence[DiskNews]], None]) -> None:
        """Asks each rank for its news. The first answer lists all the pages that it has."""

    def read(self, pages: Sequence[BufferedPage], on_end: OnKeys) -> None:
        """Reads pages into their cells. `on_end` is told which are intact on every rank."""

    def write(self, pages: Sequence[BufferedPage], on_end: OnKeys) -> None:
        """Stores pages from their cells. `on_end` is told which of them every rank has now."""

    def touch(self, keys: Sequence[PageKey], on_end: Callable[[], None]) -> None:
        """Marks pages as just used, even unwritten ones, so that the first is evicted last."""

    def drop_all(self, on_end: Callable[[], None]) -> None:
        """Makes sure that no page which this worker's identity has so far is ever read again."""
