"""Picks the attempts to audit, has workers replay them, and ends each audit.

An audit is of one attempt. Its decode worker sends evidence when the attempt ends there, for
whatever reason. Another worker of the same arithmetic then replays the attempt up to that point.
If the two differ, further runs say which was wrong, and that side is purged.

Replays are unknown to the dispatcher. They add to no load, queue or count of requests.
"""

import itertools
import random
from array import array
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary

from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.services.router.routing.audits.evidence import Evidence
from kvrelay.services.router.routing.audits.purges import Purges, PurgeTransport, Suspects
from kvrelay.services.router.routing.audits.verdicts import ColdRun, Runs, Side, Verdict
from kvrelay.services.router.routing.holdings import RecentPlacements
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
_PATIENCE_AFTER_MISMATCH_S = 30.0  # A wrong page may be serving clients meanwhile.
_PATIENCE_PER_STEP_S = 0.5
# The wait for evidence is limited. An attempt that is cancelled as its grammar compiles has none.
_EVIDENCE_WAIT_S = 30.0

_WorkerT = TypeVar("_WorkerT", bound=WorkerState, contravariant=True)
_MessageT = TypeVar("_MessageT", contravariant=True)
MessageT = TypeVar("MessageT")


@dataclass(frozen=True)
class Mismatch:
    """A reply whose replay differed from it. It holds no token."""

    request_id: str
    served_by: Sequence[str]
    replayed_by: str
    difference: str
    verdict: Verdict
    dropped: Sequence[str]
    stopped: Sequence[str]  # These faulty workers have been told to exit.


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
    purges_before: int  # This many purges had begun when the attempt did.
    runs: Runs | None = None  # This is None until the attempt's evidence has come.
    # These two are of the run that is under way, if one is. The first run is the attempt itself.
    run_id: str = ""
    runner: WorkerT | None = None
    deadline_s: float = float("inf")


class Picker:
    """Picks one of each 1 / fraction replies, at random so that no periodic load can escape it.

    Of the first so many it picks the last, so a short trial or benchmark meets no audit.
    """

    def __init__(self, fraction: float, rng: random.Random) -> None:
        self._fraction = fraction
        self._rng = rng
        self._seen = 0
        self._picked = 0
        self._place = 1.0  # The next pick lies this far into its 1 / fraction replies.

    def picks_next(self) -> bool:
        self._seen += 1
        if self._seen * self._fraction < self._picked + self._place:
            return False
        self._picked += 1
        self._place = 1 - self._rng.random()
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
            purges_before=self.purges.count,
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
            self._conclude(audit)
        elif audit.runs is None:
            self._take_served(audit, evidence)
        else:
            audit.runs.cold.append(ColdRun(worker.id, evidence))
            self._judge(audit, audit.runs)
        self._start_queued()

    def tick(self, now_s: float) -> None:
        """Sets the clock, and deals with overdue runs and with workers that drain or are lost."""
        self._now_s = now_s
        self.purges.tick(now_s)
        for audit in list(self._by_run.values()):
            self._review_run(audit)
        while self._queued and self._queued[0].deadline_s < now_s:
            self._conclude(self._queued.popleft())
        self._start_queued()

    def _review_run(self, audit: _Audit[WorkerT, MessageT]) -> None:
        runner = audit.runner
        assert runner is not None
        if audit.request and not _is_current(audit.request, audit.run_id):
            audit.request = None
            audit.deadline_s = self._now_s + _EVIDENCE_WAIT_S
        is_lost = runner not in self._registry.pool(runner.identity).workers
        is_replay = audit.runs is not None
        should_move = is_replay and runner.draining
        if not (is_lost or should_move or audit.deadline_s < self._now_s):
            return
        if not is_lost:
            self._transport.cancel(runner, audit.run_id)
        self._end_run(audit)
        if should_move:
            self._queued.appendleft(audit)
        else:
            self._conclude(audit)  # If the replay has killed its worker, it must not kill another.

    def _take_served(self, audit: _Audit[WorkerT, MessageT], served: Evidence) -> None:
        audit.request = None
        audit.runs = Runs(len(audit.known_tokens), audit.served_by, served)
        reply_bytes = _BYTES_PER_TOKEN * len(served.tokens)
        audit.size_bytes += reply_bytes
        self.open_bytes += reply_bytes
        if self.open_bytes > MAX_OPEN_BYTES:
            self._conclude(audit)
        else:
            self._set_deadline(audit, audit.runs)
            self._queued.append(audit)

    def _end_run(self, audit: _Audit[WorkerT, MessageT]) -> None:
        del self._by_run[audit.run_id]
        if audit.runs and audit.runner:
            self._replays -= Counter([audit.runner])
        audit.runner = None

    # Cold runs start.

    def _set_deadline(self, audit: _Audit[WorkerT, MessageT], runs: Runs) -> None:
        steps = runs.start / PAGE_TOKENS + len(runs.served.tokens)
        patience_s = _PATIENCE_AFTER_MISMATCH_S if runs.cold else _PATIENCE_S
        audit.deadline_s = self._now_s + patience_s + steps * _PATIENCE_PER_STEP_S

    def _start_queued(self) -> None:
        """Starts audits in their order. One whose best workers are all full holds up the rest."""
        while self._queued:
            audit = self._queued[0]
            assert audit.runs is not None
            workers = self._best_runners(audit.decode, audit.runs)
            if not workers:
                self._conclude(self._queued.popleft())
                continue
            worker = min(workers, key=self._busyness)
            # After a mismatch, a damaged cache serves clients until the next run has ended.
            is_urgent = bool(audit.runs.cold)
            if self._replays[worker] >= MAX_REPLAYS_PER_WORKER and not is_urgent:
                return
            self._start_run(self._queued.popleft(), worker)

    def _busyness(self, worker: WorkerT) -> tuple[int, ...]:
        """Equally busy workers take turns, so that each one's hardware is tried."""
        return self._replays[worker], worker.total_load > 0, self._last_turns.get(worker, 0)

    def _best_runners(self, decode: WorkerT, runs: Runs) -> list[WorkerT]:
        able = [
            worker
            for worker in self._registry.pool(decode.identity).workers
            if worker.arithmetic == decode.arithmetic
            and worker.is_exact
            and not worker.draining
            and runs.start + len(runs.served.tokens) <= worker.max_tokens
        ]
        speaking = [worker for worker in able if not worker.silent]
        by_id = {worker.id: worker for worker in speaking or able}
        return [by_id[worker_id] for worker_id in runs.next_runners(by_id)]

    def _start_run(self, audit: _Audit[WorkerT, MessageT], worker: WorkerT) -> None:
        assert audit.runs is not None
        turn = next(self._turns)
        self._last_turns[worker] = turn
        attempt_id, _, _ = audit.run_id.partition("/")
        audit.run_id = f"{attempt_id}/replay-{turn}"
        audit.runner = worker
        self._by_run[audit.run_id] = audit
        self._replays[worker] += 1
        self._transport.replay(worker, audit.run_id, audit.message, audit.runs.served)

    # Audits end.

    def _judge(self, audit: _Audit[WorkerT, MessageT], runs: Runs) -> None:
        """Ends an audit after one of its cold runs, or queues it for a further one."""
        difference = runs.difference()
        if not difference:
            self.counts.matched += 1
            self._close(audit)
            return
        if self.purges.is_known_fault(audit.decode.identity, [*runs.served_by, runs.replayed_by]):
            self.counts.mismatched += 1
            self._close(audit)
            return
        if len(runs.cold) == 1:
            words = (
                f"the reply of {' and '.join(runs.served_by)} differs from its replay on "
                f"{runs.replayed_by} in {difference}"
            )
            self._transport.suspect(audit.request_id, audit.message, words)
        self._set_deadline(audit, runs)
        self._queued.appendleft(audit)

    def _conclude(self, audit: _Audit[WorkerT, MessageT]) -> None:
        """Ends an audit that has not matched, and that gets no further run."""
        runs = audit.runs
        if runs is None or not runs.cold:
            self.counts.skipped += 1
            self._close(audit)
            return
        verdict = runs.verdict()
        suspects = _suspects(audit, runs, verdict)
        on_end = partial(self._report, audit, runs, verdict)
        self.purges.begin(suspects, on_end, purges_before=audit.purges_before)

    def _report(
        self,
        audit: _Audit[WorkerT, MessageT],
        runs: Runs,
        verdict: Verdict,
        dropped: Sequence[str],
        stopped: Sequence[str],
    ) -> None:
        self.counts.mismatched += 1
        self._close(audit)
        mismatch = Mismatch(
            request_id=audit.request_id,
            served_by=runs.served_by,
            replayed_by=runs.replayed_by,
            difference=runs.difference(),
            verdict=verdict,
            dropped=dropped,
            stopped=stopped,
        )
        self._transport.report(mismatch)

    def _close(self, audit: _Audit[WorkerT, MessageT]) -> None:
        self._open.remove(audit)
        self.open_bytes -= audit.size_bytes


def _is_current(request: InFlightRequest[Any], attempt_id: str) -> bool:
    return request.attempt is not None and request.attempt.id == attempt_id


def _suspects(audit: _Audit[WorkerT, MessageT], runs: Runs, verdict: Verdict) -> Suspects:
    identity = audit.decode.identity
    block_hashes: list[bytes] = []
    if verdict.wrong_side is not Side.REPLAY:
        hasher = BlockHasher(identity, audit.cache_salt, PAGE_TOKENS)
        block_hashes = hasher.extend([*audit.known_tokens, *runs.served.tokens])
    return Suspects(identity, verdict.suspects, block_hashes, verdict)
