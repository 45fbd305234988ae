"""Rids a model's workers of pages that an audit has found to be wrong.

A wrong page may have been handed off, fetched or stored, and every page that was computed from it
is wrong too. So a worker drops all its cached pages if it was on the wrong side, or if it holds any
page of the request.

A purge has two rounds, so that no worker gets a wrong page back from one that has yet to drop it:

1. Every worker pauses: it reads no page from a tier or a peer, and caches nothing for the requests
   that start from then on. It drops its pages if it must, and then answers.
2. Once all have answered, no tier has a wrong page, and every worker resumes.
"""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from kvrelay.services.router.routing.holdings import RecentPlacements
from kvrelay.services.router.routing.registry import WorkerRegistry
from kvrelay.services.router.routing.worker_state import WorkerState, WorkerT

# Nothing new is cached during a purge, so a worker whose disk hangs is not waited for for ever.
_ANSWER_TIMEOUT_S = 30.0
# A worker that has missed a purge may come back with its cache, or restart with its disk tier. So
# for this long, that purge also runs on each worker that joins.
_MISSED_PURGE_S = 3600.0
_MAX_MISSED_PURGES = 16

_WorkerT = TypeVar("_WorkerT", bound=WorkerState, contravariant=True)


class PurgeTransport(Protocol[_WorkerT]):
    def pause_and_drop(
        self, worker: _WorkerT, purge_id: int, block_hashes: Sequence[bytes], *, must_drop: bool
    ) -> None:
        """Without `must_drop`, the worker drops its pages only if it holds one of these."""

    def resume(self, worker: _WorkerT, purge_id: int) -> None: ...


@dataclass(frozen=True)
class Suspects:
    """The workers of one model that must drop their pages, and the pages that may be wrong."""

    identity: bytes
    worker_ids: Collection[str]
    block_hashes: Sequence[bytes]


@dataclass(eq=False)
class _Purge(Generic[WorkerT]):
    id: int
    suspects: Suspects
    on_end: Callable[[list[str]], None] | None  # None if it only makes up for a missed purge
    deadline_s: float
    paused: list[WorkerT] = field(default_factory=list)
    unanswered: set[WorkerT] = field(default_factory=set)
    dropped: list[str] = field(default_factory=list)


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
        self._transport = transport
        self._registry = registry
        self._placements = placements
        self._open: dict[int, _Purge[WorkerT]] = {}
        self._missed: deque[_MissedPurge[WorkerT]] = deque(maxlen=_MAX_MISSED_PURGES)
        self._ids = itertools.count(1)
        self._now_s = 0.0

    def begin(self, suspects: Suspects, on_end: Callable[[list[str]], None]) -> None:
        """`on_end` gets the ids of the workers that have dropped their pages."""
        purge = self._open_purge(suspects, on_end)
        self._review(purge)

    def on_answer(self, worker: WorkerT, purge_id: int, *, has_dropped: bool) -> None:
        if has_dropped:
            for placements in self._placements:
                placements.forget(worker.id)
        if purge := self._open.get(purge_id):
            purge.unanswered.discard(worker)
            if has_dropped:
                purge.dropped.append(worker.id)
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

    def _open_purge(
        self, suspects: Suspects, on_end: Callable[[list[str]], None] | None
    ) -> _Purge[WorkerT]:
        purge = _Purge[WorkerT](next(self._ids), suspects, on_end, self._now_s + _ANSWER_TIMEOUT_S)
        self._open[purge.id] = purge
        return purge

    def _pause(self, purge: _Purge[WorkerT], worker: WorkerT) -> None:
        suspects = purge.suspects
        purge.paused.append(worker)
        purge.unanswered.add(worker)
        must_drop = worker.id in suspects.worker_ids
        self._transport.pause_and_drop(worker, purge.id, suspects.block_hashes, must_drop=must_drop)

    def _review(self, purge: _Purge[WorkerT]) -> None:
        """Pauses the workers that are new to a purge, and ends it if all have answered."""
        workers = self._registry.pool(purge.suspects.identity).workers
        if purge.on_end:
            for worker in workers:
                if worker not in purge.paused:
                    self._pause(purge, worker)
        if not purge.unanswered.isdisjoint(workers) and self._now_s < purge.deadline_s:
            return

        del self._open[purge.id]
        for worker in purge.paused:
            if worker in workers:
                self._transport.resume(worker, purge.id)
        if purge.on_end:
            was_missed = purge.unanswered or set(purge.suspects.worker_ids) - set(purge.dropped)
            if was_missed:
                expires_at_s = self._now_s + _MISSED_PURGE_S
                self._missed.append(_MissedPurge(purge.suspects, set(workers), expires_at_s))
            purge.on_end(purge.dropped)

    def _make_up_for(self, missed: _MissedPurge[WorkerT]) -> None:
        workers = self._registry.pool(missed.suspects.identity).workers
        for worker in workers:
            if worker not in missed.purged:
                self._pause(self._open_purge(missed.suspects, on_end=None), worker)
        missed.purged = set(workers)
