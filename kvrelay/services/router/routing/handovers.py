"""Moves a draining decode worker's streams to other workers, together with their KV.

1. The worker pauses the stream, and says so after its last token. The router then knows exactly
   which tokens the KV stands for, which matters because a recurrent state cannot be wound back.
2. A new attempt starts on the successor, with the draining worker as the sender of its handoff.
3. At the new attempt's first token, the paused one is cancelled.

Until then the paused attempt keeps its worker from exiting. So the stream can always go on where it
was, as it does if its successor is lost, begins to drain too, or turns out to have no room.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Generic

from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.services.router.routing.attempts import Attempts, Counts, Transport, attempt_of
from kvrelay.services.router.routing.candidates import preferred_decoders, with_room
from kvrelay.services.router.routing.placement import RoutingDecision
from kvrelay.services.router.routing.registry import WorkerRegistry
from kvrelay.services.router.routing.requests import PausedAttempt, RequestT
from kvrelay.services.router.routing.worker_state import WorkerT

# A stream stands still while it moves. So only a few share a worker's link, and the others go on.
_MOST_MOVING_PER_WORKER = 8
_PATIENCE_S = 5.0
_SLOWEST_TOKENS_PER_S = 5000
_SPARE_TOKENS = 2 * PAGE_TOKENS  # A successor needs this much room beyond the tokens so far.
_HURRIED_SHARE = 0.25  # In this last part of a drain, a successor need not be as good a worker.


def begin_drain(worker: WorkerT, now_s: float, grace_s: float) -> None:
    """Notes that a worker drains, for at most `grace_s`."""
    worker.draining = True
    worker.hurries_at_s = now_s + (1 - _HURRIED_SHARE) * grace_s


class Handovers(Generic[WorkerT, RequestT]):
    """Decides which streams move and where to, and follows them until they run again."""

    def __init__(
        self,
        transport: Transport[WorkerT, RequestT],
        attempts: Attempts[WorkerT, RequestT],
        registry: WorkerRegistry[WorkerT],
        counts: Counts,
    ) -> None:
        self._transport = transport
        self._attempts = attempts
        self._registry = registry
        self._counts = counts

    def review(self, requests: Iterable[RequestT], now_s: float) -> None:
        """Gives up the handovers that cannot succeed, and begins those that can."""
        moving = Counter[WorkerT]()  # by draining worker
        streams = []
        for request in requests:
            attempt = request.attempt
            if request.paused and self._is_hopeless(request, request.paused, now_s):
                self.resume_in_place(request, now_s)
            elif request.paused:
                moving[request.paused.worker] += 1
            elif attempt and attempt.successor:
                moving[attempt.decode] += 1
            elif attempt and attempt.decode.draining and attempt.new_tokens:
                streams.append(request)
        for request in streams:
            source = attempt_of(request).decode
            if moving[source] < _MOST_MOVING_PER_WORKER and self._pause(request, source, now_s):
                moving[source] += 1

    def on_paused(self, request: RequestT, now_s: float) -> None:
        attempt = attempt_of(request)
        self._attempts.end(request, now_s, cancel=False)
        request.paused = PausedAttempt(attempt.id, attempt.decode)
        successor = attempt.successor
        if successor is None or successor not in self._able_decoders(request):
            self.resume_in_place(request, now_s)
            return
        transfer_s = len(request.tokens) / _SLOWEST_TOKENS_PER_S
        request.paused.handover_deadline_s = now_s + _PATIENCE_S + transfer_s
        # The sender computes one token, and a decode worker's load is not counted in tokens.
        decision = RoutingDecision(successor, prefill=attempt.decode, prefill_tokens=0)
        self._attempts.start(request, decision, replaces=attempt.id)

    def on_first_token(self, request: RequestT) -> None:
        if request.paused and request.paused.handover_deadline_s is not None:
            self._counts.handovers += 1
            self._counts.migrations += 1
        self.release(request)

    def should_migrate(self, request: RequestT) -> bool:
        """Returns whether a stream whose handover has failed should be computed again elsewhere."""
        paused = request.paused
        if paused is None or paused.handover_deadline_s is None:
            return False
        paused.handover_deadline_s = None
        return any(
            worker.arithmetic == request.arithmetic for worker in self._able_decoders(request)
        )

    def resume_in_place(self, request: RequestT, now_s: float) -> None:
        paused = request.paused
        assert paused is not None
        self._attempts.end(request, now_s, cancel=True)
        self._attempts.start(request, RoutingDecision(paused.worker), replaces=paused.id)
        self.release(request)

    def release(self, request: RequestT) -> None:
        """Cancels the request's paused attempt, if it has one."""
        if request.paused:
            self._transport.cancel(request.paused.worker, request.paused.id)
            request.paused = None

    def _is_hopeless(self, request: RequestT, paused: PausedAttempt[WorkerT], now_s: float) -> bool:
        attempt = attempt_of(request)
        # A worker that was draining when it got the request may exit without waiting for it. If it
        # was, it has said so before it reports that it expects the handoff.
        may_exit = attempt.decode.draining and not attempt.was_sent_to_prefill
        deadline_s = paused.handover_deadline_s
        is_late = deadline_s is not None and now_s > deadline_s
        return may_exit or (is_late and not paused.worker.silent)

    def _pause(self, request: RequestT, source: WorkerT, now_s: float) -> bool:
        """Begins a handover, if there is a successor. Returns whether there is."""
        if source.silent or not source.transfers_kv:
            return False
        needed_tokens = len(request.tokens) + _SPARE_TOKENS
        successors = [
            worker
            for worker in self._good_enough_decoders(request, source, now_s)
            if worker.transfers_kv and worker.id not in (*request.offered_to, *request.failed_on)
            if worker.room_requests > 0
            if worker.room_tokens >= min(needed_tokens, worker.max_tokens)
        ]
        if not successors:
            return False
        successors = list(preferred_decoders(request, successors))
        successor = min(successors, key=lambda worker: (worker.total_load, -worker.room_requests))
        successor.room_requests -= 1
        successor.room_tokens -= needed_tokens
        request.offered_to.append(successor.id)
        attempt = attempt_of(request)
        attempt.successor = successor
        self._transport.pause(source, attempt.id)
        return True

    def _good_enough_decoders(
        self, request: RequestT, source: WorkerT, now_s: float
    ) -> Sequence[WorkerT]:
        """Returns the workers on which the reply would be the same as where it is.

        Late in a drain, it returns those that a migration would soon take the reply to anyway.
        """
        decoders = self._able_decoders(request)
        alike = [worker for worker in decoders if worker.arithmetic == request.arithmetic]
        if now_s >= source.hurries_at_s:
            return alike or decoders
        full_length = min(request.prompt_length + request.max_tokens, source.max_tokens)
        return [
            worker
            for worker in alike or decoders
            if worker.arithmetic in (request.arithmetic, source.arithmetic)
            if worker.max_tokens >= full_length
        ]

    def _able_decoders(self, request: RequestT) -> Sequence[WorkerT]:
        decoders = self._registry.pool(request.parent.identity).decoders
        return [worker for worker in with_room(request, decoders) if not worker.silent]
