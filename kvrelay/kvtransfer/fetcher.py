"""Takes a prompt's prefix from the worker that holds it. There is no I/O and no clock here.

A fetch is a handoff whose sender computes nothing. The fetcher asks the holder about the pages that
it lacks, and the holder's offer makes them part of that sequence's prefix hit. Once the scheduler
has taken pages for them, the receiver grants those, and the holder pushes and commits.

A holder may have the pages without the window or the snapshot that a hit needs. If its offer falls
short in this way, the request's fallback holder is asked too, and the worse offer is declined.

Whatever goes wrong, the sequence is told at once that its pages did not come, and computes them.
The receiver goes on holding the granted pages for as long as the holder could write to them.
"""

import itertools
from collections import abc
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from kvrelay.engine.cache.pages import PageKey, PageRef
from kvrelay.engine.cache.sources import Load, PageSource
from kvrelay.engine.connector import KvConnector
from kvrelay.engine.request import Holder
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.sequence import Sequence
from kvrelay.kvtransfer.receiver import Receiver


class Outcome(Enum):
    DELIVERED = auto()  # The holder has sent all the granted pages, or as many as it still could.
    UNNEEDED = auto()  # The request has started or ended without any page from the holder.
    FAILED = auto()  # The holder was late or could not be reached, or a write failed.


@dataclass(eq=False)
class Fetch:
    id: str  # This also names its handoff.
    request_id: str
    holder: Holder
    block_hashes: abc.Sequence[bytes]  # The holder is asked about these, in the prompt's order.
    offered: list[set[bytes]] | None = None  # These are by cache group, once the holder answers.
    hit_tokens: int = 0  # The sequence's hit would be this long with the offer.
    rival: "Fetch | None" = None  # This earlier offer stays open until the fallback has answered.
    load: Load | None = None
    granted: list[PageKey] = field(default_factory=list)
    num_filled: int = 0  # So many of the granted pages have come, counted from the first.


class FetcherIo(Protocol):
    """What the fetcher needs from the world around it. No method may call back at once."""

    def is_worth_asking(self, holder: Holder) -> bool:
        """Returns False for a holder that has just failed."""

    def ask(self, fetch: Fetch) -> None:
        """Has the holder call `Sender.offer`. If no offer comes soon, calls `Fetcher.give_up`."""

    def pages_granted(self, fetch: Fetch) -> None:
        """Is told that the transfer begins. If it takes too long, calls `Fetcher.give_up`."""

    def ended(self, fetch: Fetch, outcome: Outcome) -> None:
        """Is called once for each fetch."""


class Fetcher(PageSource, KvConnector):
    """Is the source of the pages that a request's holder has, for that request alone."""

    def __init__(
        self, name: str, scheduler: Scheduler, receiver: Receiver, io: FetcherIo, *, can_fence: bool
    ) -> None:
        """`name` is this worker's, and makes the ids of its fetches unique in the cluster.

        It must be made after the worker's other sources, which are faster.
        """
        self.fetches: dict[str, Fetch] = {}  # They are keyed by their own ids.
        self._by_request: dict[str, Fetch] = {}
        self._ids = (f"{name}/fetch-{number}" for number in itertools.count())
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._receiver = receiver
        self._io = io
        self._can_fence = can_fence
        scheduler.connectors.append(self)
        self._cache.loads.sources.append(self)

    # The fetching component calls these two.

    def give_up(self, fetch_id: str) -> None:
        """Lets a fetch's request go on without it. Does nothing if the fetch has ended."""
        if fetch := self.fetches.get(fetch_id):
            self._receiver.cancel(fetch.id)
            self._end(fetch, Outcome.FAILED)

    def decline_unneeded(self) -> None:
        """Ends the fetches whose requests have gone on. One with granted pages runs to its end."""
        scheduler = self._scheduler
        for fetch in list(self.fetches.values()):
            may_load = (
                fetch.request_id in scheduler.waiting or fetch.request_id in scheduler.loading
            )
            if not may_load and fetch.load is None:
                self._decline(fetch)

    # The scheduler and the cache call these.

    def sequence_queued(self, sequence: Sequence) -> None:
        holder = sequence.request.holder
        has_holder = holder or sequence.request.fallback_holder
        if not has_holder or self._would_risk_too_much(sequence):
            return
        if holder and self._io.is_worth_asking(holder):
            self._ask(holder, sequence.request_id, self._cache.hashes_beyond_hit(sequence))
        elif fallback := self._useful_fallback(sequence):
            self._ask(fallback, sequence.request_id, self._cache.hashes_beyond_hit(sequence))

    def delays(self, sequence: Sequence) -> bool:
        fetch = self._by_request.get(sequence.request_id)
        return fetch is not None and fetch.offered is None

    def holdings(self, group: int, sequence: Sequence | None) -> abc.Container[bytes]:
        """Another worker is offered nothing from here, so a fetch never waits for a fetch."""
        if sequence is None:
            return ()
        fetch = self._by_request.get(sequence.request_id)
        if fetch is None or fetch.offered is None or fetch.load:
            return ()
        return () if self._would_risk_too_much(sequence) else fetch.offered[group]

    def load(self, load: Load) -> None:
        fetch = self._by_request[load.request_id]
        position_of = {each: position for position, each in enumerate(fetch.block_hashes)}
        fetch.load = load
        # In the prompt's order, whatever a holder delivers before it has to stop is a prefix.
        fetch.granted = sorted(load.pages, key=lambda key: position_of[key.block_hash])
        pages = [
            PageRef(key.group, position_of[key.block_hash], load.pages[key].page)
            for key in fetch.granted
        ]
        self._receiver.grant_offered(fetch.id, pages)
        self._io.pages_granted(fetch)

    # The receiver calls these, as its FetchListener.

    def offered(self, fetch_id: str, positions: abc.Sequence[abc.Sequence[int]]) -> None:
        fetch = self.fetches[fetch_id]
        fetch.offered = [{fetch.block_hashes[each] for each in group} for group in positions]
        sequence = self._scheduler.waiting.get(fetch.request_id)
        if sequence and sequence.request.fallback_holder:
            self._weigh_offer(fetch, sequence)

    def delivered(self, fetch_id: str, num_pages: int, mixed: abc.Iterable[int]) -> None:
        fetch = self.fetches[fetch_id]
        fetch.num_filled = num_pages
        self._end(fetch, Outcome.DELIVERED, [fetch.granted[each] for each in mixed])

    def lost(self, fetch_id: str) -> None:
        self._end(self.fetches[fetch_id], Outcome.FAILED)

    # These are the fetcher's own steps.

    def _would_risk_too_much(self, sequence: Sequence) -> bool:
        """Without a fence, a holder that stalls keeps the granted pages out of use indefinitely.

        So all fetches together get half of a pool at most. Each of their prompts can then still be
        computed, and the worker stays within the default of --max-quarantine.
        """
        if self._can_fence:
            return False
        at_risk = self._receiver.pages_at_risk()
        needed = self._cache.least_pages(sequence)
        return any(
            2 * (at_risk[group] + needed[group]) > pool.total
            for group, pool in enumerate(self._cache.pools)
        )

    def _ask(
        self,
        holder: Holder,
        request_id: str,
        block_hashes: abc.Sequence[bytes],
        rival: Fetch | None = None,
    ) -> None:
        if block_hashes:
            fetch = Fetch(next(self._ids), request_id, holder, block_hashes, rival=rival)
            self.fetches[fetch.id] = fetch
            self._by_request[request_id] = fetch
            self._receiver.expect_offer(fetch.id, holder.id, listener=self)
            self._io.ask(fetch)

    def _useful_fallback(self, sequence: Sequence) -> Holder | None:
        """Returns the fallback holder if it may lengthen the hit that the sequence has now."""
        fallback = sequence.request.fallback_holder
        if fallback is None or not self._io.is_worth_asking(fallback):
            return None
        gained_tokens = fallback.tokens - self._cache.hit_tokens(sequence)
        return fallback if gained_tokens >= self._cache.prompt_chunk_tokens else None

    def _weigh_offer(self, fetch: Fetch, sequence: Sequence) -> None:
        fetch.hit_tokens = self._cache.hit_tokens(sequence)
        if fetch.holder is sequence.request.holder:
            if fallback := self._useful_fallback(sequence):
                self._ask(fallback, fetch.request_id, fetch.block_hashes, rival=fetch)
        elif fetch.rival and fetch.rival.id in self.fetches:
            self._decline(fetch.rival if fetch.rival.hit_tokens < fetch.hit_tokens else fetch)

    def _decline(self, fetch: Fetch) -> None:
        self._receiver.cancel(fetch.id)
        self._end(fetch, Outcome.UNNEEDED)

    def _end(self, fetch: Fetch, outcome: Outcome, mixed: abc.Collection[PageKey] = ()) -> None:
        del self.fetches[fetch.id]
        if fetch.rival and fetch.rival.id in self.fetches:
            self._by_request[fetch.request_id] = fetch.rival
        elif self._by_request[fetch.request_id] is fetch:
            del self._by_request[fetch.request_id]
        if fetch.load:
            fetch.load.end(fetch.granted[: fetch.num_filled], mixed)
        self._io.ended(fetch, outcome)
