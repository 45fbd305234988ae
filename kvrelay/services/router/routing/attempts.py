"""Starts and ends attempts, and keeps account of the load and the pages that they give workers."""

from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from kvrelay.services.router.routing.holdings import RecentPlacements
from kvrelay.services.router.routing.placement import RoutingDecision
from kvrelay.services.router.routing.requests import Attempt, RequestT
from kvrelay.services.router.routing.worker_state import WorkerT

_RequestT = TypeVar("_RequestT", contravariant=True)


class Transport(Protocol[WorkerT, _RequestT]):
    """Carries out the dispatcher's decisions. No method may call back into the dispatcher."""

    def submit_to_decode(self, request: _RequestT, attempt: Attempt[WorkerT]) -> None: ...

    def submit_to_prefill(self, request: _RequestT, attempt: Attempt[WorkerT]) -> None: ...

    def cancel(self, worker: WorkerT, attempt_id: str) -> None: ...

    def pause(self, worker: WorkerT, attempt_id: str) -> None:
        """Has the worker stop generating, and keep the KV."""

    def fail(self, request: _RequestT, error: Exception) -> None: ...

    def end_at_length(self, request: _RequestT) -> None:
        """Ends the reply without a further token, because no worker has room for one."""


@dataclass
class Counts:
    """What has happened to requests since the router started."""

    migrations: int = 0
    handovers: int = 0  # These are the migrations that took their KV along.
    prefill_retries: int = 0
    refused: int = 0  # The caller counts these, because it may submit a refused choice again.
    timed_out: int = 0
    resumed: int = 0  # The caller counts these too, once for all choices of a request.


class Attempts(Generic[WorkerT, RequestT]):
    """The attempts that are open. Where and when they start is decided elsewhere."""

    def __init__(self, transport: Transport[WorkerT, RequestT], recent: RecentPlacements) -> None:
        self.requests: dict[str, RequestT] = {}  # by attempt id
        self._transport = transport
        self._recent = recent

    def start(
        self, request: RequestT, decision: RoutingDecision[WorkerT], *, replaces: str = ""
    ) -> None:
        decode = decision.decode
        attempt = Attempt(
            id=f"{request.id}.{request.attempts_made}",
            resumed=request.tokens[request.prompt_length :],
            max_tokens=min(request.max_tokens, decode.max_tokens - request.prompt_length),
            decode=decode,
            prefill=decision.prefill,
            prefill_tokens=decision.prefill_tokens,
            max_local_prefill=decision.max_local_prefill,
            decode_holders=decision.decode_holders,
            prefill_holders=decision.prefill_holders,
            replaces=replaces,
        )
        request.attempt = attempt
        request.attempts_made += 1
        self.requests[attempt.id] = request
        decode.load += 1
        if attempt.prefill:
            attempt.prefill.load += attempt.prefill_tokens
        self._transport.submit_to_decode(request, attempt)

    def start_prefill(self, request: RequestT) -> None:
        attempt = attempt_of(request)
        if attempt.prefill:
            attempt.was_sent_to_prefill = True
            self._transport.submit_to_prefill(request, attempt)

    def release_prefill(self, request: RequestT, now_s: float) -> None:
        """Notes that the sender's part is done, or is not needed."""
        attempt = attempt_of(request)
        if attempt.prefill and attempt.was_sent_to_prefill:
            sent_tokens = request.prompt_length + len(attempt.resumed)
            self._recent.add(attempt.prefill, request.block_hashes(sent_tokens), now_s)
        _end_prefill(attempt)

    def note_decoded_pages(self, request: RequestT, now_s: float) -> None:
        """Notes that the decode worker has cached the prompt, and the reply so far.

        A GPU will not reuse the reply's pages, but it is still the best worker for the next turn.
        """
        block_hashes = request.block_hashes(len(request.tokens) - 1)
        self._recent.add(attempt_of(request).decode, block_hashes, now_s)

    def end(self, request: RequestT, now_s: float, *, cancel: bool) -> None:
        attempt = request.attempt
        if attempt is None:
            return
        if attempt.new_tokens > 1:  # The pages up to the first token have been noted already.
            self.note_decoded_pages(request, now_s)
        request.attempt = None
        del self.requests[attempt.id]
        attempt.decode.load -= 1
        if cancel:
            self._transport.cancel(attempt.decode, attempt.id)
            if attempt.prefill and attempt.was_sent_to_prefill:
                self._transport.cancel(attempt.prefill, attempt.id)
        _end_prefill(attempt)


def attempt_of(request: RequestT) -> Attempt[Any]:
    assert request.attempt is not None
    return request.attempt


def _end_prefill(attempt: Attempt[WorkerT]) -> None:
    if attempt.prefill:
        attempt.prefill.load -= attempt.prefill_tokens
        attempt.prefill = None
