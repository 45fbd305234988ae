"""Fills loads from the disk: each batch is read into a bounce buffer, and copied to the pool."""

from collections import abc, deque
from dataclasses import dataclass, field
from functools import partial

from kvrelay.engine.cache.pages import PageKey
from kvrelay.engine.cache.sources import Load
from kvrelay.tiers.bounce import BounceBuffers
from kvrelay.tiers.disk_calls import DiskCall, DiskCalls
from kvrelay.tiers.io import BufferedPage, CopyIo, DiskIo, PageCopy


@dataclass(eq=False)
class _OpenLoad:
    load: Load
    unread: deque[PageKey]
    filled: list[PageKey] = field(default_factory=list)
    reads: int = 0  # It waits for this many. A load that is given up waits for none.
    copies: int = 0
    is_given_up: bool = False


class DiskReads:
    """Serves loads in their order. What the disk reads too late goes nowhere."""

    def __init__(
        self,
        buffers: BounceBuffers,
        copier: CopyIo,
        io: DiskIo,
        calls: DiskCalls,
        *,
        on_unreadable: abc.Callable[[PageKey], None],
        on_end: abc.Callable[[Load, abc.Collection[PageKey]], None],
    ) -> None:
        """`on_end` is told of each load, with the pages that were filled."""
        self._buffers = buffers
        self._copier = copier
        self._io = io
        self._calls = calls
        self._on_unreadable = on_unreadable
        self._on_end = on_end
        self._loads: list[_OpenLoad] = []

    def add(self, load: Load) -> None:
        self._loads.append(_OpenLoad(load, deque(load.pages)))
        self._start_reads()

    def give_up(self) -> None:
        """Ends each load as soon as the pages that have been read for it are in the pool."""
        for open_load in list(self._loads):
            open_load.is_given_up = True
            open_load.unread.clear()
            open_load.reads = 0
            self._end_if_done(open_load)

    def _start_reads(self) -> None:
        for open_load in self._loads:
            while pages := self._take_batch(open_load.unread):
                open_load.reads += 1
                call = self._calls.begin(pages, is_awaited=True)
                self._io.read(pages, partial(self._read_ended, call, open_load, pages))

    def _take_batch(self, unread: deque[PageKey]) -> list[BufferedPage]:
        pages: list[BufferedPage] = []
        while unread and self._buffers.add_to_batch(unread[0], pages):
            unread.popleft()
        return pages

    def _read_ended(
        self,
        call: DiskCall,
        open_load: _OpenLoad,
        pages: abc.Sequence[BufferedPage],
        intact: abc.Collection[PageKey],
    ) -> None:
        self._calls.end(call)
        if open_load.is_given_up:
            self._free_buffers(pages)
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
                self._on_unreadable(key)
        self._copier.copy(copies, partial(self._copied_in, open_load, pages), is_urgent=True)

    def _copied_in(self, open_load: _OpenLoad, pages: abc.Sequence[BufferedPage]) -> None:
        open_load.copies -= 1
        self._end_if_done(open_load)
        self._free_buffers(pages)

    def _free_buffers(self, pages: abc.Sequence[BufferedPage]) -> None:
        self._buffers.give_back(pages)
        self._start_reads()

    def _end_if_done(self, open_load: _OpenLoad) -> None:
        if not open_load.unread and not open_load.reads and not open_load.copies:
            self._loads.remove(open_load)
            self._on_end(open_load.load, open_load.filled)
