"""Audit by replay: has a share of the replies computed again with no cache, and compares the bits.

An audit is of one attempt. Its decode worker sends evidence when the attempt ends there, for
whatever reason. Another worker of the same arithmetic then replays the attempt up to that point.
If the two differ, a further run says which was wrong, and that side is purged (`purges.py`).

Replays are unknown to the dispatcher. They add to no load, queue or count of requests.
"""

import itertools
import random
from array import array
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary

from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.services.router.routing.evidence import Evidence, first_difference
from kvrelay.services.router.routing.holdings import RecentPlacements
from kvrelay.services.router.routing.purges import Purges, PurgeTransport, Suspects
from kvrelay.services.router.routing.registry import WorkerRegistry
from kvrelay.services.router.routing.requests import Attempt, InFlightRequest
from kvrelay.services.router.routing.worker_state import WorkerState, WorkerT

# An audit that would pass either of these two limits is skipped.
MAX_OPEN_AUDITS = 4096
MAX_OPEN_BYTES = 128 << 20
_BYTES_PER_TOKEN = 64  # This is about what a token and its share of the evidence take.
MAX_REPLAYS_PER_WORKER = 4
# A run is given up after this long, and so much more for each of its steps. A worker that is
# always full never gets to it.
_PATIENCE_S = 600.0
_PATIENCE_PER_STEP_S = 0.5
# The wait for evidence is limited. An attempt that is cancelled as its grammar compiles has none.
_EVIDENCE_WAIT_S = 30.0

_WorkerT = TypeVar("_WorkerT", bound=WorkerState, contravariant=True)
_MessageT = TypeVar("_MessageT", contravariant=True)
MessageT = TypeVar("MessageT")


class Side(Enum):
    """The side of a mismatch that was wrong."""

    SERVED = "served"
    REPLAY = "replay"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Mismatch:
    """A reply whose replay differed from it. It holds no token."""

    request_id: str
    served_by: Sequence[str]
    replayed_by: str
    difference: str
    wrong_side: Side
    # These workers gave different bits with no cache, and the fault is in one of them.
    faulty: Sequence[str]
    dropped: Sequence[str]


@dataclass
class AuditCounts:
    """What has become of the audits since the router started."""

    matched: int = 0
    mismatched: int = 0  # A mismatch counts once its purge has ended.
    skipped: int = 0


class AuditTransport(PurgeTransport[_WorkerT], Protocol[_WorkerT, _MessageT]):
    """Carries out the auditor's decisions. No method may call back into the auditor."""

    def replay(self, worker: _WorkerT, run_id: str, message: _MessageT, served: Evidence) -> None:
        """Has the worker run the message's request for as many tokens as it was served."""

    def cancel(self, worker: _WorkerT, run_id: str) -> None: ...

    def suspect(self, request_id: str, message: _MessageT, words: str) -> None:
        """Is told at once of a difference, whose `Mismatch` follows when it has been dealt with."""

    def report(self, mismatch: Mismatch) -> None: ...


@dataclass(eq=False)
class _Audit(Generic[WorkerT, MessageT]):
    request_id: str
    message: MessageT  # This is whatever the transport needs to ask for the attempt again.
    size_bytes: int
    known_tokens: "array[int]"  # the prompt, and the reply before this attempt
    cache_salt: str
    decode: WorkerT
    served_by: list[str]
    request: InFlightRequest[Any] | None  # This is None once the attempt has ended.
    served: Evidence | None = None
    cold_runs: list[tuple[WorkerT, Evidence]] = field(default_factory=list)
    # These two are of the run that is under way, if one is. The first run is the attempt itself.
    run_id: str = ""
    runner: WorkerT | None = None
    deadline_s: float = float("inf")

    @property
    def length(self) -> int:
        return len(self.known_tokens) + (len(self.served.tokens) if self.served else 0)

    def difference(self, one: Evidence, other: Evidence) -> str:
        return first_difference(one, other, start=len(self.known_tokens))


class Picker:
    """Picks an exact share of a series, at uneven gaps so that no periodic load can escape it.

    It picks none of the first 1 / fraction - 1, so a short trial or benchmark meets no audit.
    """

    def __init__(self, fraction: float, rng: random.Random) -> None:
        self._fraction = fraction
        self._rng = rng
        self._credit = 0.0
        self._needed = 1.0

    def picks_next(self) -> bool:
        self._credit += self._fraction
        if self._credit < self._needed:
            return False
        self._credit -= 1
        self._needed = 1 + self._rng.random() * (1 - self._fraction)
        return True


class Auditor(Generic[WorkerT, MessageT]):
    """Is told about attempts, evidence and time, and answers through its transport."""

    def __init__(
        self,
        transport: AuditTransport[WorkerT, MessageT],
        registry: WorkerRegistry[WorkerT],
        placements: Sequence[RecentPlacements],
        picker: Picker,
    ) -> None:
        self.counts = AuditCounts()
        self.purges = Purges(transport, registry, placements)
        self.open_bytes = 0
        self._transport = transport
        self._registry = registry
        self._picker = picker
        self._open: set[_Audit[WorkerT, MessageT]] = set()
        self._by_run: dict[str, _Audit[WorkerT, MessageT]] = {}
        self._queued: deque[_Audit[WorkerT, MessageT]] = deque()  # These wait for a worker.
        self._replays = Counter[WorkerT]()  # This counts the cold runs under way on each worker.
        self._turns = itertools.count(1)
        self._last_turns = WeakKeyDictionary[WorkerT, int]()
        self._now_s = 0.0

    @property
    def open_count(self) -> int:
        return len(self._open)

    # An attempt is served.

    def picks(self, request: InFlightRequest[Any], attempt: Attempt[WorkerT]) -> bool:
        """Is asked once about each attempt, as it starts. If it says yes, `begin` must follow."""
        if not self._picker.picks_next():
            return False
        if self._can_compare(request, attempt) and len(self._open) < MAX_OPEN_AUDITS:
            return True
        self.counts.skipped += 1
        return False

    def begin(
        self,
        request: InFlightRequest[Any],
        attempt: Attempt[WorkerT],
        message: MessageT,
        *,
        message_bytes: int,
        cache_salt: str,
    ) -> None:
        """Opens the attempt's audit, or skips it if there is no room to remember the attempt."""
        size_bytes = message_bytes + _BYTES_PER_TOKEN * len(request.tokens)
        if self.open_bytes + size_bytes > MAX_OPEN_BYTES:
            self.counts.skipped += 1
            return
        audit = _Audit(
            request_id=request.id,
            message=message,
            size_bytes=size_bytes,
            known_tokens=array("i", request.tokens),
            cache_salt=cache_salt,
            decode=attempt.decode,
            served_by=[attempt.decode.id],
            request=request,
            run_id=attempt.id,
            runner=attempt.decode,
        )
        self.open_bytes += size_bytes
        self._open.add(audit)
        self._by_run[attempt.id] = audit

    def is_audited(self, attempt_id: str) -> bool:
        return attempt_id in self._by_run

    def add_contributor(self, attempt_id: str, worker_id: str) -> None:
        """Notes a prefill worker or a holder that may supply pages for an audited attempt."""
        served_by = self._by_run[attempt_id].served_by
        if worker_id not in served_by:
            served_by.append(worker_id)

    def _can_compare(self, request: InFlightRequest[Any], attempt: Attempt[WorkerT]) -> bool:
        if request.blamed_losses:
            return False  # It may be what kills workers.
        arithmetic = attempt.decode.arithmetic
        if request.arithmetic not in ("", arithmetic):
            return False
        # The pages of an inexact worker pass to the others of its arithmetic without being marked.
        workers = self._registry.pool(attempt.decode.identity).workers
        return all(worker.is_exact for worker in workers if worker.arithmetic == arithmetic)

    # Runs end.

    def on_evidence(self, worker: WorkerT, run_id: str, evidence: Evidence | None) -> None:
        """`evidence` is None if the run has left nothing that can be compared."""
        audit = self._by_run.get(run_id)
        if audit is None or audit.runner is not worker:
            return
        self._end_run(audit)
        if evidence is None:
            self._give_up(audit)
        elif audit.served is None:
            self._take_served(audit, evidence)
        else:
            audit.cold_runs.append((worker, evidence))
            self._judge(audit, audit.served)
        self._start_queued()

    def tick(self, now_s: float) -> None:
        """Sets the clock, and deals with overdue runs and with workers that drain or are lost."""
        self._now_s = now_s
        self.purges.tick(now_s)
        for audit in list(self._by_run.values()):
            self._review_run(audit)
        while self._queued and self._queued[0].deadline_s < now_s:
            self._give_up(self._queued.popleft())
        self._start_queued()

    def _review_run(self, audit: _Audit[WorkerT, MessageT]) -> None:
        runner = audit.runner
        assert runner is not None
        if audit.request and not _is_current(audit.request, audit.run_id):
            audit.request = None
            audit.deadline_s = self._now_s + _EVIDENCE_WAIT_S
        is_lost = runner not in self._registry.pool(runner.identity).workers
        is_replay = audit.served is not None
        should_move = is_replay and runner.draining
        if not (is_lost or should_move or audit.deadline_s < self._now_s):
            return
        if not is_lost:
            self._transport.cancel(runner, audit.run_id)
        self._end_run(audit)
        if should_move:
            self._queued.appendleft(audit)
        else:
            self._give_up(audit)  # If the replay has killed its worker, it must not kill another.

    def _take_served(self, audit: _Audit[WorkerT, MessageT], served: Evidence) -> None:
        audit.request = None
        audit.served = served
        reply_bytes = _BYTES_PER_TOKEN * len(served.tokens)
        audit.size_bytes += reply_bytes
        self.open_bytes += reply_bytes
        if self.open_bytes > MAX_OPEN_BYTES:
            self._give_up(audit)
        else:
            self._set_deadline(audit, served)
            self._queued.append(audit)

    def _end_run(self, audit: _Audit[WorkerT, MessageT]) -> None:
        del self._by_run[audit.run_id]
        if audit.served and audit.runner:
            self._replays -= Counter([audit.runner])
        audit.runner = None

    # Cold runs start.

    def _set_deadline(self, audit: _Audit[WorkerT, MessageT], served: Evidence) -> None:
        steps = len(audit.known_tokens) / PAGE_TOKENS + len(served.tokens)
        audit.deadline_s = self._now_s + _PATIENCE_S + steps * _PATIENCE_PER_STEP_S

    def _start_queued(self) -> None:
        """Starts audits in their order. One whose best workers are all full holds up the rest."""
        while self._queued:
            audit = self._queued[0]
            workers = self._best_runners(audit)
            if not workers:
                self._give_up(self._queued.popleft())
                continue
            worker = min(workers, key=self._busyness)
            # After a mismatch, a damaged cache serves clients until the next run has ended.
            is_urgent = bool(audit.cold_runs)
            if self._replays[worker] >= MAX_REPLAYS_PER_WORKER and not is_urgent:
                return
            self._start_run(self._queued.popleft(), worker)

    def _busyness(self, worker: WorkerT) -> tuple[int, ...]:
        """Equally busy workers take turns, so that each one's hardware is tried."""
        return self._replays[worker], worker.total_load > 0, self._last_turns.get(worker, 0)

    def _best_runners(self, audit: _Audit[WorkerT, MessageT]) -> list[WorkerT]:
        """Returns those of the able workers that have had the least to do with this audit."""
        have_run = [worker.id for worker, _ in audit.cold_runs]

        def involvement(worker: WorkerT) -> tuple[bool, ...]:
            is_original = worker.id == audit.decode.id
            return worker.silent, worker.id in have_run, is_original, worker.id in audit.served_by

        able = [
            worker
            for worker in self._registry.pool(audit.decode.identity).workers
            if worker.arithmetic == audit.decode.arithmetic
            and worker.is_exact
            and not worker.draining
            and audit.length <= worker.max_tokens
        ]
        least = min(map(involvement, able), default=None)
        return [worker for worker in able if involvement(worker) == least]

    def _start_run(self, audit: _Audit[WorkerT, MessageT], worker: WorkerT) -> None:
        assert audit.served is not None
        turn = next(self._turns)
        self._last_turns[worker] = turn
        attempt_id, _, _ = audit.run_id.partition("/")
        audit.run_id = f"{attempt_id}/replay-{turn}"
        audit.runner = worker
        self._by_run[audit.run_id] = audit
        self._replays[worker] += 1
        self._transport.replay(worker, audit.run_id, audit.message, audit.served)

    # Audits end.

    def _judge(self, audit: _Audit[WorkerT, MessageT], served: Evidence) -> None:
        """Ends an audit after one of its cold runs, or queues it for a further one."""
        if len(audit.cold_runs) == 1:
            replayer, replayed = audit.cold_runs[0]
            difference = audit.difference(served, replayed)
            if not difference:
                self.counts.matched += 1
                self._close(audit)
                return
            words = f"{' and '.join(audit.served_by)} and {replayer.id} differ in {difference}"
            self._transport.suspect(audit.request_id, audit.message, words)
        elif side := self._wrong_side(audit, served):
            self._purge(audit, served, side)
            return
        self._set_deadline(audit, served)
        self._queued.appendleft(audit)

    def _wrong_side(self, audit: _Audit[WorkerT, MessageT], served: Evidence) -> Side | None:
        """Returns None if one more worker could settle it.

        A worker with bad hardware repeats its own mistake, so it cannot vouch for itself.
        """
        (replayer, replayed), *later_runs = audit.cold_runs
        judge, judged = later_runs[-1]
        backs_served = not audit.difference(served, judged)
        backs_replay = not audit.difference(replayed, judged)
        if backs_served == backs_replay:
            return Side.UNKNOWN
        if backs_replay:
            has_disagreed_with_itself = replayer.id == audit.decode.id
            is_settled = judge.id != replayer.id or has_disagreed_with_itself
            return Side.SERVED if is_settled and len(later_runs) == 1 else Side.UNKNOWN

        if judge.id not in audit.served_by or judge.id == replayer.id or len(later_runs) > 1:
            return Side.REPLAY
        have_run = {replayer.id, judge.id}
        has_another = any(worker.id not in have_run for worker in self._best_runners(audit))
        return None if has_another else Side.UNKNOWN

    def _give_up(self, audit: _Audit[WorkerT, MessageT]) -> None:
        if audit.served and audit.cold_runs:
            self._purge(audit, audit.served, Side.UNKNOWN)
        else:
            self.counts.skipped += 1
            self._close(audit)

    def _purge(self, audit: _Audit[WorkerT, MessageT], served: Evidence, side: Side) -> None:
        identity = audit.decode.identity
        worker_ids: list[str] = []
        block_hashes: list[bytes] = []
        if side is not Side.REPLAY:
            worker_ids += audit.served_by
            hasher = BlockHasher(identity, audit.cache_salt, PAGE_TOKENS)
            block_hashes = hasher.extend([*audit.known_tokens, *served.tokens])
        worker_ids += _faulty_workers(audit, side)
        if side is Side.UNKNOWN:
            worker_ids.append(audit.cold_runs[0][0].id)
        suspects = Suspects(identity, frozenset(worker_ids), block_hashes)
        self.purges.begin(suspects, partial(self._report, audit, served, side))

    def _report(
        self, audit: _Audit[WorkerT, MessageT], served: Evidence, side: Side, dropped: list[str]
    ) -> None:
        replayer, replayed = audit.cold_runs[0]
        self.counts.mismatched += 1
        self._close(audit)
        mismatch = Mismatch(
            request_id=audit.request_id,
            served_by=audit.served_by,
            replayed_by=replayer.id,
            difference=audit.difference(served, replayed),
            wrong_side=side,
            faulty=_faulty_workers(audit, side),
            dropped=sorted(set(dropped)),
        )
        self._transport.report(mismatch)

    def _close(self, audit: _Audit[WorkerT, MessageT]) -> None:
        self._open.remove(audit)
        self.open_bytes -= audit.size_bytes


def _is_current(request: InFlightRequest[Any], attempt_id: str) -> bool:
    return request.attempt is not None and request.attempt.id == attempt_id


def _faulty_workers(audit: _Audit[WorkerT, MessageT], side: Side) -> list[str]:
    """Returns the workers among which one is known to have computed wrongly with no cache."""
    (replayer, replayed), *later_runs = audit.cold_runs
    if side is Side.REPLAY:
        return [replayer.id]
    if any(audit.difference(replayed, evidence) for _, evidence in later_runs):
        return sorted({worker.id for worker, _ in audit.cold_runs})
    return []
