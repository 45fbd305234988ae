"""Sends a request to its workers, follows it until it ends, and migrates it when they fail.

The decode worker gets a request first. The prefill worker gets it only once the decode worker is
ready for the handoff, so a reservation of pages can never arrive before its request.

Every failure is handled in the same way: the attempt is cancelled, and a new one starts from the
tokens that have been delivered. A draining worker's streams move by the rules of handovers.py.
"""

from collections.abc import Sequence
from typing import Generic

from kvrelay.config.faults import RoutingOptions
from kvrelay.directory.index import BlockIndex, TierIndex
from kvrelay.engine.request import Finish
from kvrelay.errors import DeadlineError, OverloadedError, UnavailableError
from kvrelay.services.router.routing.attempts import Attempts, Counts, Transport, attempt_of
from kvrelay.services.router.routing.candidates import (
    preferred_decoders,
    usable_lenders,
    usable_prefillers,
    with_room,
)
from kvrelay.services.router.routing.handovers import Handovers
from kvrelay.services.router.routing.placement import Placer
from kvrelay.services.router.routing.registry import WorkerRegistry
from kvrelay.services.router.routing.requests import Attempt, ParentRequest, RequestT
from kvrelay.services.router.routing.worker_state import ModelPool, WorkerState, WorkerT

# A request that has lost this many workers is a suspect. Suspects are isolated: they start again
# one at a time, each until it has had a few tokens. If the isolated request's worker dies, only
# that request is blamed. So a request that kills workers fails without its neighbours failing too.
_SUSPECT_LOSSES = 2
_ISOLATION_TOKENS = 8
# Requests from a lost router find room in a queue that is full for new ones. They have a limit too,
# because any client can claim to be resuming.
_RESUMED_QUEUE_FACTOR = 2
_MODEL_CHANGED = (
    "The model changed while this request was open, and no worker has the earlier one. "
    "Send the request again."
)


class OutdatedRequestError(Exception):
    """The model or its settings changed before the first token, so check the request again."""


class Dispatcher(Generic[WorkerT, RequestT]):
    """Is told about requests, workers and time, and answers through its transport."""

    def __init__(
        self,
        transport: Transport[WorkerT, RequestT],
        options: RoutingOptions,
        *,
        directory_index: BlockIndex,
        has_listed_workers: bool,
        tier_index: TierIndex | None = None,
    ) -> None:
        self.registry = WorkerRegistry[WorkerT](
            options.recovery_timeout, has_listed_workers=has_listed_workers
        )
        self.placer = Placer(
            directory_index,
            TierIndex() if tier_index is None else tier_index,
            always_disaggregate=options.disaggregate == "always",
            round_robin=options.placement == "round-robin",
        )
        self.counts = Counts()
        self.now_s = 0.0
        self.open: dict[RequestT, None] = {}  # an ordered set, with the oldest first
        self.queued: set[RequestT] = set()  # the open requests that have had no token yet
        self._transport = transport
        self._options = options
        self._attempts = Attempts(transport, self.placer.recent)
        self._handovers = Handovers(transport, self._attempts, self.registry, self.counts)
        self._unplaced_since_s: dict[RequestT, float] = {}  # the open requests with no attempt
        self._isolated: RequestT | None = None  # the suspect whose turn it is

    # What clients do.

    def submit(self, request: RequestT) -> None:
        """Starts a request, or keeps it until a worker can take it."""
        decoder_count = max(1, len(self.registry.served_pool.decoders))
        limit = self._options.max_queued_requests * decoder_count
        if request.parent.is_resumed:
            limit *= _RESUMED_QUEUE_FACTOR
        if len(self.queued) >= limit:
            raise OverloadedError(
                f"{len(self.queued)} requests are waiting already, which is this server's limit "
                "(--max-queued-requests). Try again shortly."
            )
        request.parent.last_progress_s = self.now_s
        request.parent.choices[request] = None
        self.open[request] = None
        self.queued.add(request)
        self._unplaced_since_s[request] = self.now_s
        self._place(request)

    def finish(self, request: RequestT, *, cancel: bool = True) -> None:
        """Ends a request, and its work on the workers. It does nothing the second time."""
        self._end_attempt(request, cancel=cancel)
        self._handovers.release(request)
        request.parent.choices.pop(request, None)
        self.open.pop(request, None)
        self.queued.discard(request)
        self._unplaced_since_s.pop(request, None)

    # What workers report about an attempt.

    def request_of(self, attempt_id: str) -> RequestT | None:
        """Returns None if the attempt is over, in which case reports about it are to be ignored."""
        return self._attempts.requests.get(attempt_id)

    def on_decode_ready(self, request: RequestT) -> None:
        """Starts the prefill, now that the decode worker expects the handoff."""
        self._attempts.start_prefill(request)

    def on_prefill_released(self, request: RequestT) -> None:
        """Notes that the prefill worker's part is done, or is not needed."""
        self._attempts.release_prefill(request, self.now_s)

    def on_paused(self, request: RequestT) -> None:
        self._handovers.on_paused(request, self.now_s)

    def on_handoff_failed(self, request: RequestT) -> None:
        # A suspect would have to wait for its turn, so it stays on its draining worker instead.
        is_suspect = request.blamed_losses >= _SUSPECT_LOSSES
        if not is_suspect and self._handovers.should_migrate(request):
            self.counts.migrations += 1
            self._migrate(request)
            self._place_anew(request)
        else:
            self._retry_handoff(request)
            self._place(request)

    def on_no_room(self, request: RequestT) -> bool:
        """Migrates a request for which quarantined pages have left no room.

        Returns False if this worker has had no room for it before. The request must then fail.
        """
        worker_id = attempt_of(request).decode.id
        if worker_id in request.failed_on:
            return False
        request.failed_on.append(worker_id)
        self._migrate(request)
        self._place(request)
        return True

    def on_token(self, request: RequestT, token: int, finish: Finish | None) -> Finish | None:
        """Records a token, and returns the finish that the client should see with it."""
        attempt = attempt_of(request)
        attempt.new_tokens += 1
        request.tokens.append(token)
        request.parent.last_progress_s = self.now_s
        if attempt.new_tokens == 1:
            self._note_first_token(request, attempt)

        if finish is Finish.LENGTH and self._has_outgrown_its_worker(request):
            self._migrate(request)
            self._place(request)
            return None
        if finish:
            self.finish(request, cancel=False)
        elif self._isolated is request and attempt.new_tokens >= _ISOLATION_TOKENS:
            self._isolated = None
            self._place_waiting()
        if attempt.new_tokens == 1 and attempt.replaces:  # It is now another stream's turn to move.
            self._review_handovers()
        return finish

    # What happens to workers, and the passing of time.

    def on_worker_joined(self, worker: WorkerT) -> None:
        self.registry.add(worker)
        self.on_workers_changed()

    def on_workers_changed(self) -> None:
        """Reacts to a worker that has begun to drain, fallen silent, or sent a heartbeat again."""
        self._review_workers()
        self._place_waiting()
        self._review_handovers()

    def on_worker_lost(self, worker: WorkerT, reason: str, *, may_blame: bool = True) -> int:
        """Migrates or fails the worker's requests, and returns how many there were.

        `may_blame` is False if the cause is known, and is none of the requests.
        """
        self.registry.remove(worker)
        for request in self.open:
            if request.paused and request.paused.worker is worker:
                request.paused = None
        affected = [request for request in self.open if _runs_on(request, worker)]
        if may_blame:
            for request in self._suspects(worker, affected):
                request.blamed_losses += 1
        for request in affected:
            if request.blamed_losses > self._options.max_migrations:
                message = (
                    f"{worker.id} was lost while it served this request ({reason}), and "
                    f"--max-migrations is {self._options.max_migrations}."
                )
                self._fail(request, UnavailableError(message))
            elif worker.role == "prefill":
                self._retry_handoff(request)
            else:
                self._migrate(request)
        self.placer.forget(worker.id)
        self.on_workers_changed()
        return len(affected)

    def tick(self, now_s: float) -> None:
        """Sets the clock, fails overdue requests, and tries again to place those that wait."""
        self.now_s = now_s
        for request in list(self.open):
            if reason := self._why_overdue(request):
                self.counts.timed_out += 1
                self._fail(request, DeadlineError(reason))
        if not self.registry.is_serving:  # The wait for a replacement may have run out.
            self._review_workers()
        self._place_waiting()
        self._review_handovers()

    def _review_workers(self) -> None:
        parents = (request.parent for request in self._unplaced_since_s)
        served = self.registry.identity
        replies_wait = any(parent.has_begun and parent.identity == served for parent in parents)
        self.registry.review(self.now_s, replies_wait=replies_wait)

    def _review_handovers(self) -> None:
        if self.registry.has_draining_workers:
            movable = [request for request in self.open if request is not self._isolated]
            self._handovers.review(movable, self.now_s)

    # Placing.

    def _place_waiting(self) -> None:
        for request in list(self._unplaced_since_s):
            if request in self._unplaced_since_s:  # Placing a sibling may have ended it.
                self._place(request)

    def _place(self, request: RequestT) -> None:
        if request.paused:  # It could not leave its draining worker, which still has its KV.
            del self._unplaced_since_s[request]
            self._handovers.resume_in_place(request, self.now_s)
        else:
            self._place_anew(request)

    def _place_anew(self, request: RequestT) -> None:
        parent = request.parent
        if parent.is_outdated or self._should_check_again(parent):
            self._fail_as_outdated(parent)
            return
        pool = self.registry.pool(parent.identity)
        decoders = with_room(request, pool.decoders)
        if parent.has_begun and not pool.decoders and self._is_replaced(parent):
            # No worker will come for the earlier model, so those that drain are its last chance.
            draining = [worker for worker in pool.workers if worker.role == "decode"]
            decoders = with_room(request, draining)
        if not decoders:
            self._wait_or_give_up(request, pool)
            return
        if request.blamed_losses >= _SUSPECT_LOSSES:
            if self._isolated:
                # It waits for its turn and not for a worker, so the recovery timeout starts over.
                self._unplaced_since_s[request] = self.now_s
                return
            self._isolated = request
        del self._unplaced_since_s[request]
        self._start_attempt(request, pool, decoders)

    def _is_replaced(self, parent: ParentRequest) -> bool:
        """Returns whether the request was checked for a model that is no longer served."""
        return self.registry.identity not in (None, parent.identity)

    def _should_check_again(self, parent: ParentRequest) -> bool:
        """Returns whether the request has not begun, and its model has new settings or weights."""
        leader = None if parent.has_begun else self.registry.find(parent.model_name)
        if leader is None:
            return False
        if leader.identity == parent.identity:
            return leader.settings != parent.settings
        return leader.settings.shares_a_name(parent.settings)

    def _fail_as_outdated(self, parent: ParentRequest) -> None:
        """Ends all choices at once, so that none can begin under the old settings."""
        parent.is_outdated = True
        for choice in list(parent.choices):
            self._fail(choice, OutdatedRequestError())

    def _wait_or_give_up(self, request: RequestT, pool: ModelPool[WorkerT]) -> None:
        """Decides about a request for which no decode worker has room."""
        timeout_s = self._options.recovery_timeout
        has_timed_out = self.now_s - self._unplaced_since_s[request] >= timeout_s
        has_filled_every_worker = bool(pool.decoders and request.reply_length)
        if has_filled_every_worker:
            # A client that asked for a number of tokens waits for a larger worker first.
            if has_timed_out or not request.parent.has_max_tokens:
                self.finish(request)
                self._transport.end_at_length(request)
        elif self._is_replaced(request.parent):
            self._fail(request, UnavailableError(_MODEL_CHANGED))
        elif has_timed_out:
            lacking = "has room for this prompt" if pool.decoders else "is left for this request"
            message = (
                f"No decode worker {lacking}, and none came within {timeout_s:g} s "
                "(--recovery-timeout)."
            )
            self._fail(request, UnavailableError(message))

    def _start_attempt(
        self, request: RequestT, pool: ModelPool[WorkerT], decoders: Sequence[WorkerT]
    ) -> None:
        length = len(request.tokens)
        decision = self.placer.place(
            prompt_length=length,
            block_hashes=request.block_hashes(length),
            decoders=preferred_decoders(request, decoders),
            prefillers=usable_prefillers(request, pool),
            lenders=usable_lenders(request, pool),
            now_s=self.now_s,
        )
        self._attempts.start(request, decision)

    # Following and ending attempts.

    def _note_first_token(self, request: RequestT, attempt: Attempt[WorkerT]) -> None:
        self._attempts.release_prefill(request, self.now_s)
        self._attempts.note_decoded_pages(request, self.now_s)
        self._handovers.on_first_token(request)
        self.queued.discard(request)
        request.parent.has_begun = True
        request.failed_handoffs = 0
        request.arithmetic = request.arithmetic or attempt.decode.arithmetic

    def _has_outgrown_its_worker(self, request: RequestT) -> bool:
        """Returns whether the reply has only filled its worker, and should move to a larger one."""
        if request.reply_length == request.max_tokens:
            return False
        pool = self.registry.pool(request.parent.identity)
        return request.parent.has_max_tokens or bool(with_room(request, pool.decoders))

    def _suspects(self, lost: WorkerT, affected: Sequence[RequestT]) -> Sequence[RequestT]:
        """Returns the requests that may have caused this loss."""
        if lost.draining:
            return []
        if self._isolated and self._isolated in affected:
            return [self._isolated]
        # A stream that is still on its way from a draining worker has not run here.
        return [request for request in affected if not request.paused]

    def _migrate(self, request: RequestT) -> None:
        if not request.paused:
            self.counts.migrations += 1
        self._end_attempt(request, cancel=True)
        self._unplaced_since_s[request] = self.now_s

    def _retry_handoff(self, request: RequestT) -> None:
        attempt = attempt_of(request)
        if not attempt.replaces:
            if attempt.prefill:
                request.failed_on.append(attempt.prefill.id)
            request.failed_handoffs += 1
            self.counts.prefill_retries += 1
        self._end_attempt(request, cancel=True)
        self._unplaced_since_s[request] = self.now_s

    def _why_overdue(self, request: RequestT) -> str:
        """Returns the error message if a timeout has run out, and otherwise an empty string."""
        queue_timeout_s = self._options.queue_timeout
        request_timeout_s = self._options.request_timeout
        if self.now_s - request.parent.last_progress_s > queue_timeout_s:
            return f"No token came for {queue_timeout_s:g} s (--queue-timeout)."
        if request_timeout_s and self.now_s - request.parent.arrived_at_s > request_timeout_s:
            return f"The request took over {request_timeout_s:g} s (--request-timeout)."
        return ""

    def _fail(self, request: RequestT, error: Exception) -> None:
        self.finish(request)
        self._transport.fail(request, error)

    def _end_attempt(self, request: RequestT, *, cancel: bool) -> None:
        if self._isolated is request:
            self._isolated = None
        self._attempts.end(request, self.now_s, cancel=cancel)


def _runs_on(request: RequestT, worker: WorkerState) -> bool:
    attempt = request.attempt
    return attempt is not None and worker in (attempt.decode, attempt.prefill)
