"""A worker's part in a purge, by which a router rids the cluster of pages that are wrong.

`services/router/routing/purges.py` explains the two rounds.
"""

import logging

from kvrelay.engine.scheduler import Scheduler
from kvrelay.proto.v1 import worker_pb2
from kvrelay.services.worker.sessions import RouterSession

logger = logging.getLogger(__name__)


class Purges:
    """Keeps the cache paused for as long as any router has a purge open."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._open: set[tuple[RouterSession, int]] = set()
        self._unsent_answers: list[tuple[RouterSession, worker_pb2.Purged]] = []

    def begin(self, session: RouterSession, purge: worker_pb2.Purge) -> None:
        self._open.add((session, purge.id))
        self._cache.loads.is_paused = True
        drops = purge.must_drop or self._holds_any(set(purge.block_hashes))
        if drops:
            logger.warning(
                "Dropping all cached pages, because an audit by %s has found a mismatch.",
                session.router_id,
            )
            self._cache.drop_all()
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
        self._open.discard((session, purge_id))
        self._cache.loads.is_paused = bool(self._open)

    def end_session(self, session: RouterSession) -> None:
        for its_session, purge_id in list(self._open):
            if its_session is session:
                self.end(session, purge_id)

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
