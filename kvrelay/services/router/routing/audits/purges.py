"""Rids a model's workers of pages that an audit has found to be wrong.

A wrong page may have been handed off, fetched or stored, and every page that was computed from it
is wrong too. So a worker drops all its cached pages if it was on the wrong side, or if it holds any
page of the request. What a faulty worker has given to others cannot be traced, so then all drop.

A purge has two rounds, so that no worker gets a wrong page back from one that has yet to drop it:

1. Every worker pauses: it reads no page from a tier or a peer, and caches nothing for the requests
   that start from then on. It drops its pages if it must, and then answers.
2. Once all have answered, no tier has a wrong page, and every worker resumes.

A worker that is proven faulty exits in the first round, so that its supervisor restarts it. The
last decode worker stays, and so do workers of which only some unknown one is faulty.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar

from kvrelay.services.router.routing.audits.verdicts import Side, Verdict
from kvrelay.services.router.routing.holdings import RecentPlacements
from kvrelay.services.router.routing.registry import WorkerRegistry
from kvrelay.services.router.routing.worker_state import WorkerState, WorkerT

# Nothing new is cached during a purge, so a worker whose disk hangs is not waited for for ever.
_ANSWER_TIMEOUT_S = 30.0
# A worker that has missed a purge may come back with its cache, or restart with its disk tier. So
# for this long, that purge also runs on each worker that joins.
_MISSED_PURGE_S = 3600.0
_MAX_MISSED_PURGES = 16
# No purge mends a faulty worker that stays. So for this long, its mismatches are only counted.
KNOWN_FAULT_S = 600.0
_RECENT_PURGES = 16

_WorkerT = TypeVar("_WorkerT", bound=WorkerState, contravariant=True)


# This gets the ids of the workers that have dropped their pages, and of those that were to exit.
_OnEnd = Callable[[Sequence[str], Sequence[str]], None]


class Order(Enum):
    """What a worker does in the first round, besides pausing."""

    DROP_IF_HELD = auto()  # It drops its pages only if it holds one of the suspect ones.
    DROP = auto()
    DROP_AND_STOP_STORING = auto()  # Until it restarts, it puts no page in a tier.
    DROP_AND_EXIT = auto()


class PurgeTransport(Protocol[_WorkerT]):
    def pause_and_drop(
        self, worker: _WorkerT, purge_id: int, order: Order, block_hashes: Sequence[bytes]
    ) -> None: ...

    def resume(self, worker: _WorkerT, purge_id: int) -> None: ...


@dataclass(frozen=True)
class Suspects:
    """The workers of one model that must drop their pages, and the pages that may be wrong."""

    identity: bytes
    worker_ids: Set[str]
    block_hashes: Sequence[bytes]
    verdict: Verdict


@dataclass(eq=False)
class _Purge(Generic[WorkerT]):
    id: int
    suspects: Suspects
    began_at_s: float
    on_ends: list[_OnEnd]  # It has none if it only makes up for a missed purge.
    paused: list[WorkerT] = field(default_factory=list)
    unanswered: set[WorkerT] = field(default_factory=set)
    leaving: set[WorkerT] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)

    def covers(self, suspects: Suspects) -> bool:
        own = self.suspects
        names_faulty = set(suspects.verdict.faulty) <= set(own.verdict.faulty)
        empties_workers = suspects.worker_ids <= own.worker_ids | self.dropped
        return suspects.identity == own.identity and names_faulty and empties_workers

    def report_to(self, on_end: _OnEnd) -> None:
        on_end(sorted(self.dropped), sorted(worker.id for worker in self.leaving))


@dataclass(eq=False)
class _MissedPurge(Generic[WorkerT]):
    suspects: Suspects
    purged: set[WorkerT]
    expires_at_s: float


class Purges(Generic[WorkerT]):
    """The purges that this router has begun."""

    def __init__(
        self,
        transport: PurgeTransport[WorkerT],
        registry: WorkerRegistry[WorkerT],
        placements: Sequence[RecentPlacements],
    ) -> None:
        """`placements` forget each worker that drops its pages."""
        self.count = 0  # It has begun this many. They are numbered from 1.
        self._transport = transport
        self._registry = registry
        self._placements = placements
        self._open: dict[int, _Purge[WorkerT]] = {}
        self._missed: deque[_MissedPurge[WorkerT]] = deque(maxlen=_MAX_MISSED_PURGES)
        self._recent: deque[_Purge[WorkerT]] = deque(maxlen=_RECENT_PURGES)
        self._now_s = 0.0

    def begin(self, suspects: Suspects, on_end: _OnEnd, *, purges_before: int) -> None:
        """`purges_before` is what `count` was when the wrong reply began.

        One wrong page spoils many replies, and one purge serves all that began before it.
        """
        suspects = self._with_receivers(suspects)
        for purge in self._recent:
            if purge.id <= purges_before or not purge.covers(suspects):
                continue
            if purge.id in self._open:
                purge.on_ends.append(on_end)
            else:
                purge.report_to(on_end)
            return
        purge = self._open_purge(suspects, [on_end])
        self._recent.append(purge)
        self._review(purge)

    def is_known_fault(self, identity: bytes, worker_ids: Collection[str]) -> bool:
        """Says whether a recent purge has named one of these, and none that it named has left."""
        present = {worker.id for worker in self._registry.pool(identity).workers}
        named = [
            set(purge.suspects.verdict.faulty)
            for purge in self._recent
            if self._now_s < purge.began_at_s + KNOWN_FAULT_S
        ]
        return any(faulty <= present and not faulty.isdisjoint(worker_ids) for faulty in named)

    def on_answer(self, worker: WorkerT, purge_id: int, *, has_dropped: bool) -> None:
        if has_dropped:
            for placements in self._placements:
                placements.forget(worker.id)
        if purge := self._open.get(purge_id):
            purge.unanswered.discard(worker)
            if has_dropped:
                purge.dropped.add(worker.id)
            self._review(purge)

    def tick(self, now_s: float) -> None:
        """Sets the clock, and notices the workers that have joined or gone."""
        self._now_s = now_s
        for purge in list(self._open.values()):
            self._review(purge)
        while self._missed and self._missed[0].expires_at_s < now_s:
            self._missed.popleft()
        for missed in self._missed:
            self._make_up_for(missed)

    def _with_receivers(self, suspects: Suspects) -> Suspects:
        """Adds every worker that may have had pages from a faulty one."""
        workers = self._registry.pool(suspects.identity).workers
        transferring = {worker.id for worker in workers if worker.transfers_kv}
        if transferring.isdisjoint(suspects.verdict.faulty):
            return suspects
        return replace(suspects, worker_ids=suspects.worker_ids | transferring)

    def _open_purge(self, suspects: Suspects, on_ends: list[_OnEnd]) -> _Purge[WorkerT]:
        self.count += 1
        purge = _Purge[WorkerT](self.count, suspects, self._now_s, on_ends)
        self._open[purge.id] = purge
        return purge

    def _pause(self, purge: _Purge[WorkerT], worker: WorkerT) -> None:
        order = self._order_for(worker, purge)
        purge.paused.append(worker)
        purge.unanswered.add(worker)
        if order is Order.DROP_AND_EXIT:
            purge.leaving.add(worker)
        self._transport.pause_and_drop(worker, purge.id, order, purge.suspects.block_hashes)

    def _order_for(self, worker: WorkerT, purge: _Purge[WorkerT]) -> Order:
        verdict = purge.suspects.verdict
        if worker.id not in purge.suspects.worker_ids:
            return Order.DROP_IF_HELD
        if worker.id not in verdict.faulty:
            return Order.DROP
        if verdict.wrong_side is not Side.UNKNOWN and self._can_spare(worker):
            return Order.DROP_AND_EXIT
        return Order.DROP_AND_STOP_STORING

    def _can_spare(self, worker: WorkerT) -> bool:
        """One decode worker must stay. It can do without prefill workers."""
        leaving = {worker}.union(*(purge.leaving for purge in self._open.values()))
        decoders = self._registry.pool(worker.identity).decoders
        return any(not each.silent and each not in leaving for each in decoders)

    def _review(self, purge: _Purge[WorkerT]) -> None:
        """Pauses the workers that are new to a purge, and ends it if none is awaited."""
        workers = self._registry.pool(purge.suspects.identity).workers
        if purge.on_ends:
            for worker in workers:
                if worker not in purge.paused:
                    self._pause(purge, worker)
        is_waiting = not (purge.unanswered | purge.leaving).isdisjoint(workers)
        if is_waiting and self._now_s < purge.began_at_s + _ANSWER_TIMEOUT_S:
            return

        del self._open[purge.id]
        for worker in purge.paused:
            if worker in workers:
                self._transport.resume(worker, purge.id)
        was_missed = purge.unanswered or purge.suspects.worker_ids - purge.dropped
        if was_missed and purge.on_ends:
            expires_at_s = self._now_s + _MISSED_PURGE_S
            self._missed.append(_MissedPurge(purge.suspects, set(workers), expires_at_s))
        while purge.on_ends:
            purge.report_to(purge.on_ends.pop(0))

    def _make_up_for(self, missed: _MissedPurge[WorkerT]) -> None:
        workers = self._registry.pool(missed.suspects.identity).workers
        for worker in workers:
            if worker not in missed.purged:
                self._pause(self._open_purge(missed.suspects, on_ends=[]), worker)
        missed.purged = set(workers)
