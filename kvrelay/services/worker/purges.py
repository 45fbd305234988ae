"""A worker's part in a purge, by which a router rids the cluster of pages that are wrong.

`services/router/routing/audits/purges.py` explains the two rounds.
"""

import logging
import math

from kvrelay.engine.scheduler import Scheduler
from kvrelay.errors import StartError
from kvrelay.proto.v1 import worker_pb2
from kvrelay.services.worker.sessions import RouterSession

# A router ends each purge sooner than this, unless it has frozen with its session open.
_LONGEST_PAUSE_S = 60.0

logger = logging.getLogger(__name__)


class Purges:
    """Keeps the cache paused for as long as any router has a purge open."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._now_s = 0.0
        self._deadlines_s: dict[tuple[RouterSession, int], float] = {}  # of each open purge
        self._exit_cause = ""
        self._exit_deadline_s = math.inf
        self._unsent_answers: list[tuple[RouterSession, worker_pb2.Purged]] = []

    def begin(self, session: RouterSession, purge: worker_pb2.Purge) -> None:
        deadline_s = self._now_s + _LONGEST_PAUSE_S
        self._deadlines_s[session, purge.id] = deadline_s
        self._cache.loads.is_paused = True
        drops = purge.must_drop or self._holds_any(set(purge.block_hashes))
        if drops:
            logger.warning(
                "Dropping all cached pages, because an audit by %s has found a mismatch.",
                session.router_id,
            )
            self._cache.drop_all()
        if purge.must_stop_storing and self._cache.loads.stores_pages:
            logger.error(
                "This worker may be faulty. It stores no page in a tier until it restarts."
            )
            self._cache.loads.stores_pages = False
        if purge.must_exit:
            self._exit_deadline_s = min(deadline_s, self._exit_deadline_s)
            self._exit_cause = (
                f"An audit by {session.router_id} has found that this worker computes wrong bits "
                "with no cache, so its hardware or its weights in memory are bad."
            )
        self._unsent_answers.append((session, worker_pb2.Purged(id=purge.id, has_dropped=drops)))

    def send_answers(self) -> None:
        """Answers only when every source is empty, since other workers may share one."""
        sources = self._cache.loads.sources
        if not self._unsent_answers or any(source.is_dropping() for source in sources):
            return
        for session, answer in self._unsent_answers:
            session.report().purged.append(answer)
        self._unsent_answers.clear()

    def end(self, session: RouterSession, purge_id: int) -> None:
        self._deadlines_s.pop((session, purge_id), None)
        self._cache.loads.is_paused = bool(self._deadlines_s or self._exit_cause)

    def end_session(self, session: RouterSession) -> None:
        for its_session, purge_id in list(self._deadlines_s):
            if its_session is session:
                self.end(session, purge_id)

    def tick(self, now_s: float) -> StartError | None:
        """Returns why the worker must exit now, if it must.

        A faulty worker does not drain. Its further tokens, and the KV that it gave away with its
        streams, would be wrong. Routers resume its requests from their tokens, as after a crash.
        """
        self._now_s = now_s
        if self._exit_cause and (not self._unsent_answers or self._exit_deadline_s < now_s):
            return StartError(self._exit_cause)
        self.send_answers()
        for (session, purge_id), deadline_s in list(self._deadlines_s.items()):
            if deadline_s < now_s:
                self.end(session, purge_id)
        return None

    def _holds_any(self, block_hashes: set[bytes]) -> bool:
        """Says whether one of these pages is in any tier, or a sequence here may yet cache one."""
        scheduler = self._scheduler
        received = [each for connector in scheduler.connectors for each in connector.receiving()]
        sequences = [*scheduler.running.values(), *scheduler.loading.values(), *received]
        sequences += scheduler.paused.values()
        # Two sequences that share any page share their first.
        first_hashes = (self._cache.block_hash_after(sequence, 0) for sequence in sequences)
        return not block_hashes.isdisjoint(first_hashes) or self._cache.loads.holds_any(
            block_hashes
        )
