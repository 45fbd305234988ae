"""Sorts workers into a pool for each model identity, and decides which pool is served.

A router serves one model at a time. The other pools get no new requests, but a reply that began
in one of them goes on there. docs/faults.md gives the rules from an operator's side.

The served model's decode workers are its leaders. A request is checked under the settings of the
first leader that offers the name which it asks for.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Generic

from kvrelay.errors import UnavailableError, UnknownModelError
from kvrelay.services.router.routing.worker_state import ModelPool, WorkerT
from kvrelay.services.runtime.fingerprint import PROTOCOL_VERSION, difference


class WorkerRegistry(Generic[WorkerT]):
    """The connected workers, and the model that they serve."""

    def __init__(self, recovery_timeout_s: float, *, has_listed_workers: bool) -> None:
        self.max_model_len = 0  # the longest context that a served decode worker can hold
        self._recovery_timeout_s = recovery_timeout_s
        self._has_listed_workers = has_listed_workers
        self._workers: list[WorkerT] = []
        self._pools: dict[bytes, ModelPool[WorkerT]] = {}
        # When the last leaders are lost, they stay here while a replacement is awaited. That lets
        # new requests be checked, and wait for the replacement too.
        self._leaders: list[WorkerT] = []
        self._last_served_at_s = 0.0
        # These are the other models that were connected when a leader last crashed.
        self._bystanders: set[bytes] = set()

    @property
    def identity(self) -> bytes | None:
        """The identity of the model that is served, or of the one whose workers are awaited."""
        return self._leaders[0].identity if self._leaders else None

    @property
    def served_pool(self) -> ModelPool[WorkerT]:
        return self.pool(self.identity)

    @property
    def is_serving(self) -> bool:
        """Whether a request would start now."""
        return bool(self.served_pool.decoders)

    @property
    def has_draining_workers(self) -> bool:
        return any(worker.draining for worker in self._workers)

    @property
    def names(self) -> list[str]:
        """Every name that a request may use. During a rolling rename, both old and new are here."""
        names = (name for leader in self._leaders for name in leader.settings.names)
        return list(dict.fromkeys(names))

    def pool(self, identity: bytes | None) -> ModelPool[WorkerT]:
        return self._pools.get(identity or b"") or ModelPool()

    def find(self, name: str) -> WorkerT | None:
        """Returns the worker whose settings apply to this name. An empty name takes any model."""
        for leader in self._leaders:
            if not name or name in leader.settings.names:
                return leader
        return None

    def resolve(self, name: str) -> WorkerT:
        """Returns the same as `find`, or raises the error that the client should see."""
        if leader := self.find(name):
            return leader
        if not self._leaders:
            raise UnavailableError("No decode worker is connected.")
        raise UnknownModelError(
            f"The model {name[:200]!r} does not exist. This server has {self.names[0]!r}.", "model"
        )

    def add(self, worker: WorkerT) -> None:
        self._workers.append(worker)

    def remove(self, worker: WorkerT) -> None:
        self._workers.remove(worker)
        if worker in self._leaders and not worker.draining:
            self._bystanders = set(self._eligible_leaders()) - {worker.identity}

    def review(self, now_s: float, *, replies_wait: bool) -> None:
        """Brings everything up to date. Call it after any worker has come, gone or changed.

        `replies_wait` says whether replies that have begun are waiting for the served model.
        """
        if self.is_serving:
            self._last_served_at_s = now_s
        self._pools = self._sort_into_pools()
        has_timed_out = now_s - self._last_served_at_s >= self._recovery_timeout_s
        if has_timed_out and not self.is_serving:
            self._leaders = []
        self._leaders = self._choose_leaders(replies_wait)
        decoders = self.served_pool.decoders
        if decoders:
            self.max_model_len = max(worker.max_tokens for worker in decoders)
            self._last_served_at_s = now_s
        if self.identity in self._eligible_leaders():
            self._bystanders = set()
        for worker in self._workers:
            worker.refusal = self._refusal(worker)

    def _sort_into_pools(self) -> dict[bytes, ModelPool[WorkerT]]:
        by_identity: dict[bytes, list[WorkerT]] = defaultdict(list)
        for worker in self._workers:
            if worker.speaks_our_protocol:
                by_identity[worker.identity].append(worker)
        return {identity: ModelPool(workers) for identity, workers in by_identity.items()}

    def _may_lead(self, worker: WorkerT) -> bool:
        """Keeps a router with a --worker list on that list's model, whoever shares its Redis."""
        is_ours = worker.is_listed or not self._has_listed_workers
        return is_ours and worker.role == "decode" and worker.speaks_our_protocol

    def _eligible_leaders(self) -> dict[bytes, list[WorkerT]]:
        """Returns the decode workers that would lead each model that could be served."""
        by_identity: dict[bytes, list[WorkerT]] = defaultdict(list)
        for worker in self._workers:
            if self._may_lead(worker) and not worker.draining:
                by_identity[worker.identity].append(worker)
        return by_identity

    def _choose_leaders(self, replies_wait: bool) -> list[WorkerT]:
        by_identity = self._eligible_leaders()
        incumbents = by_identity.pop(self.identity or b"", [])
        successors = [
            challengers
            for challengers in by_identity.values()
            if self._may_take_over(challengers, incumbents, replies_wait)
        ]
        leaders = max(successors, key=len, default=incumbents)
        if not leaders:
            return self._leaders  # The lost leaders stand in until a replacement comes.
        # A draining worker comes last, so it only keeps its names alive until it has gone.
        pool = self.pool(leaders[0].identity)
        leaving = [worker for worker in pool.workers if worker.draining and self._may_lead(worker)]
        return leaders + leaving

    def _may_take_over(
        self, challengers: Sequence[WorkerT], incumbents: Sequence[WorkerT], replies_wait: bool
    ) -> bool:
        """Returns whether another model's decode workers may take over from the served model's."""
        if not self._leaders:
            return True
        names = set(self.names)
        is_new_version = any(names.intersection(worker.settings.names) for worker in challengers)
        # A model that was already connected when ours crashed is probably not its replacement, so
        # we wait for ours. If it has our name, we wait only while replies need the old weights.
        is_bystander = not incumbents and challengers[0].identity in self._bystanders
        if is_bystander and (replies_wait or not is_new_version):
            return False
        if is_new_version:
            # With this rule, a rolling upgrade keeps at least half of its workers in use.
            return len(challengers) > len(incumbents)
        return not incumbents

    def _refusal(self, worker: WorkerT) -> str:
        """Returns why the worker gets no new requests, or an empty string if it does get them."""
        if not worker.speaks_our_protocol:
            protocol = worker.fingerprint.get("protocol")
            return (
                f"it differs from this router in protocol ({protocol} against {PROTOCOL_VERSION})"
            )
        if not self._leaders:
            if worker.role == "decode" and not self._may_lead(worker):
                return (
                    "this router serves the model of its --worker list, which has no decode worker"
                )
            return ""
        leader = self._leaders[0]
        if worker.identity == leader.identity:
            return ""
        fields = difference(worker.fingerprint, leader.fingerprint)
        return f"it differs from {leader.id} in {fields}"
