"""Decides from the runs of one attempt who is to run it next, and which side was wrong.

A cold run uses no cache. A worker with bad hardware or damaged weights repeats its own mistake, so
bits are taken to be right only if two workers have given them independently. A bit may also flip
in the middle of a cold run, so a worker is called faulty only if it has been wrong twice.
"""

from collections import Counter
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum
from itertools import combinations
from typing import NamedTuple

from kvrelay.services.router.routing.audits.evidence import Evidence, first_difference

_MAX_COLD_RUNS = 6


class Side(Enum):
    """The side of a mismatch that was wrong."""

    SERVED = "served"
    REPLAY = "replay"
    UNKNOWN = "unknown"


class Verdict(NamedTuple):
    wrong_side: Side
    # These workers compute wrong bits with no cache. If the side is unknown, at least one does.
    faulty: Sequence[str]
    suspects: Set[str]  # These workers may have wrong pages.


class ColdRun(NamedTuple):
    worker_id: str
    evidence: Evidence


@dataclass(eq=False)
class Runs:
    """An attempt as it was served, and its cold runs so far."""

    start: int  # Each run began to sample after this many tokens.
    served_by: Sequence[str]  # The decode worker comes first.
    served: Evidence
    cold: list[ColdRun] = field(default_factory=list)

    @property
    def replayed_by(self) -> str:
        return self.cold[0].worker_id

    def difference(self) -> str:
        """Says where the first cold run differs from what was served, if it does."""
        return first_difference(self.served, self.cold[0].evidence, self.start)

    def next_runners(self, able: Collection[str]) -> list[str]:
        """Returns the workers that are the best for a further run, or none if it would not help."""
        if len(self.cold) >= 2:
            able = self._who_could_tell_more(able)
        least = min(map(self._involvement, able), default=None)
        return [worker_id for worker_id in able if self._involvement(worker_id) == least]

    def verdict(self) -> Verdict:
        """Judges a mismatch by the runs so far."""
        right = self._right_bits()
        if right is None:
            runners = self._cold_runners()
            is_lasting = min(runners.values()) > 1 and not self._cold_runs_agree()
            faulty = sorted(runners) if is_lasting else []
            return Verdict(Side.UNKNOWN, faulty, {*self.served_by, *runners})
        mistakes = self._mistakes(right)
        faulty = sorted(worker_id for worker_id, count in mistakes.items() if count > 1)
        if self._agree(self.served, right):
            return Verdict(Side.REPLAY, faulty, set(mistakes))
        return Verdict(Side.SERVED, faulty, {*self.served_by, *mistakes})

    def _who_could_tell_more(self, able: Collection[str]) -> list[str]:
        if len(self.cold) >= _MAX_COLD_RUNS:
            return []
        runners = self._cold_runners()
        right = self._right_bits()
        if right is None:
            return [worker_id for worker_id in able if runners[worker_id] < 2]
        wanted = {worker_id for worker_id in self._mistakes(right) if runners[worker_id] < 2}
        if not self._agree(self.served, right):
            # Only a cold run on the workers that served it tells a wrong page from a faulty worker.
            wanted.update(worker_id for worker_id in self.served_by if not runners[worker_id])
        return [worker_id for worker_id in able if worker_id in wanted]

    def _involvement(self, worker_id: str) -> tuple[bool, ...]:
        has_decoded = worker_id == self.served_by[0]
        return worker_id in self._cold_runners(), has_decoded, worker_id in self.served_by

    def _right_bits(self) -> Evidence | None:
        for one, other in combinations(self.cold, 2):
            if one.worker_id != other.worker_id and self._agree(one.evidence, other.evidence):
                return one.evidence
        # A worker that has nobody to be compared with can still be compared with itself.
        is_alone = len(self._cold_runners()) == 1 and len(self.cold) > 1
        for run in self.cold:
            is_witness = is_alone or run.worker_id not in self.served_by
            if is_witness and self._agree(run.evidence, self.served):
                return self.served
        if is_alone and self.replayed_by == self.served_by[0] and self._cold_runs_agree():
            return self.cold[0].evidence
        return None

    def _cold_runners(self) -> Counter[str]:
        return Counter(run.worker_id for run in self.cold)

    def _mistakes(self, right: Evidence) -> Counter[str]:
        return Counter(run.worker_id for run in self.cold if not self._agree(run.evidence, right))

    def _cold_runs_agree(self) -> bool:
        return all(self._agree(self.cold[0].evidence, run.evidence) for run in self.cold[1:])

    def _agree(self, one: Evidence, other: Evidence) -> bool:
        return not first_difference(one, other, self.start)
