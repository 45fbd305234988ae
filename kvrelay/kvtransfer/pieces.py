"""Chooses and holds the cached pages that a holder sends next for each fetch.

Nothing is computed or preempted for a fetch. Its pages are lent a piece at a time, and it ends
early when the next piece is gone or has no room.
"""

from collections import Counter, abc
from functools import partial

from kvrelay.engine.cache.pages import PageKey, PageRef
from kvrelay.engine.scheduler import Scheduler
from kvrelay.kvtransfer.outgoing import FetchHandoff, State

# A fetcher that stalls keeps its piece out of use. So all pieces together are a quarter of a pool.
_PIECE_POOL_DIVISOR = 16
_MOST_PIECES = 4


class PieceLender:
    def __init__(self, scheduler: Scheduler, push: abc.Callable[[FetchHandoff], None]) -> None:
        """`push` is called once a fetch has its next `piece`, which is empty if none can come."""
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._push = push
        self._stalled: set[FetchHandoff] = set()  # Their pieces are in quarantine.

    def positions_held(self, block_hashes: abc.Sequence[bytes]) -> tuple[tuple[int, ...], ...]:
        """Returns, for each cache group, which of these pages the pool or a tier has."""
        groups = range(len(self._cache.pools))
        return tuple(self._positions_in(group, block_hashes) for group in groups)

    def lend_next(self, fetches: abc.Sequence[FetchHandoff]) -> None:
        """Lends each worker one piece at a time, for its oldest fetch."""
        busy_targets = {each.target for each in fetches if _is_busy(each)}
        num_pieces = sum(map(_holds_pages, fetches))
        for fetch in fetches:
            if fetch.state is not State.PUSHING or fetch.target in busy_targets:
                continue
            if len(self._stalled) == _MOST_PIECES:
                self._push(fetch)  # Its turn may never come.
            elif num_pieces < _MOST_PIECES:
                self._lend(fetch)
                if _is_busy(fetch):
                    busy_targets.add(fetch.target)
                    num_pieces += 1

    def quarantine(self, fetch: FetchHandoff) -> None:
        """A request that cannot do without this piece then moves, and does not wait for ever."""
        if fetch.piece:
            self._stalled.add(fetch)
        for ref in fetch.piece:
            self._cache.pools[ref.group].quarantined.add(ref.page)

    def take_back(self, fetch: FetchHandoff) -> None:
        """Releases the fetch's piece, if it still has one. No write may be able to read it."""
        if fetch in self._stalled:
            self._stalled.remove(fetch)
            for ref in fetch.piece:
                self._cache.pools[ref.group].quarantined.discard(ref.page)
            for other in list(self._stalled):  # It may have some of the same pages.
                self.quarantine(other)
        self._cache.release(fetch.piece)
        fetch.piece = ()

    def _positions_in(self, group: int, block_hashes: abc.Sequence[bytes]) -> tuple[int, ...]:
        holdings = self._cache.loads.holdings(group, None)
        return tuple(
            position
            for position, block_hash in enumerate(block_hashes)
            if any(block_hash in held for held in holdings)
        )

    def _lend(self, fetch: FetchHandoff) -> None:
        keys = self._largest_piece(fetch)
        on_ready = partial(self._piece_ready, fetch)
        fetch.awaits_piece = True
        while not self._cache.loads.lend(keys, self._scheduler.pages_for_growth(), on_ready):
            keys = keys[: len(keys) // 2]
            if not keys:
                on_ready(None)
                return

    def _largest_piece(self, fetch: FetchHandoff) -> list[PageKey]:
        most_pages = [max(1, pool.total // _PIECE_POOL_DIVISOR) for pool in self._cache.pools]
        keys: list[PageKey] = []
        pages_by_group = Counter[int]()
        for group, position, _ in fetch.unsent:
            pages_by_group[group] += 1
            if pages_by_group[group] > most_pages[group]:
                break
            keys.append(PageKey(group, fetch.block_hashes[position]))
        return keys

    def _piece_ready(self, fetch: FetchHandoff, pages: list[PageRef] | None) -> None:
        fetch.awaits_piece = False
        fetch.piece = tuple(pages or ())
        if fetch.state is not State.PUSHING:
            self.take_back(fetch)
            return
        for position, ref in enumerate(fetch.piece, start=fetch.num_pushed):
            if ref.page in self._cache.pools[ref.group].mixed:
                fetch.mixed.append(position)
        self._push(fetch)


def _holds_pages(fetch: FetchHandoff) -> bool:
    return fetch.awaits_piece or bool(fetch.piece)


def _is_busy(fetch: FetchHandoff) -> bool:
    """A fenced piece holds no page, but its fetcher is lent no other until the write has ended."""
    return fetch.awaits_piece or fetch.writes_in_flight > 0
