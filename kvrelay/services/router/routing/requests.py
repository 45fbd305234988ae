"""What routing knows about a request.

A client's request is a parent. Each of its choices is an in-flight request, which runs as one
attempt after another until it ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.services.router.routing.worker_state import ModelSettings, WorkerT


@dataclass(eq=False, kw_only=True)
class ParentRequest:
    """A client's request. It has one in-flight request for each of its choices."""

    model_name: str  # empty if the client named no model
    # The request was checked and tokenized for this model, under these settings.
    identity: bytes
    settings: ModelSettings
    arrived_at_s: float
    has_max_tokens: bool = False  # Otherwise the client takes as long a reply as there is room for.
    last_progress_s: float = 0.0  # Choices wait for each other, so a token of any one counts.
    has_begun: bool = False  # Once a choice has had a token, all are bound to this model.
    is_resumed: bool = False  # It has lost another router.
    is_outdated: bool = False  # The settings have changed, so it must be checked again.
    choices: dict[Any, None] = field(default_factory=dict)  # an ordered set of those in flight


@dataclass(frozen=True)
class Holder(Generic[WorkerT]):
    """A worker that is believed to hold the pages of so many of a prompt's first tokens."""

    worker: WorkerT
    tokens: int


@dataclass(frozen=True)
class Holders(Generic[WorkerT]):
    """The workers from which another is to fetch what it lacks, before it computes a prompt.

    The router knows only the first cache group, so it cannot tell who has the window or the
    snapshot that a hit also needs. The fetcher finds that out, and then turns to the fallback.
    """

    best: Holder[WorkerT] | None = None
    fallback: Holder[WorkerT] | None = None


@dataclass(eq=False)
class Attempt(Generic[WorkerT]):
    """The rest of a request, on one pair of workers. Reports about earlier attempts are ignored."""

    id: str
    resumed: Sequence[int]  # the reply so far
    max_tokens: int  # This counts the whole reply, and is cut to what the decode worker can hold.
    decode: WorkerT
    # The sender of the handoff. None if there is no handoff, or once the sender is done. In a
    # handover, this is the draining decode worker.
    prefill: WorkerT | None = None
    prefill_tokens: int = 0
    max_local_prefill: int = 0
    decode_holders: Holders[WorkerT] = field(default_factory=Holders)
    prefill_holders: Holders[WorkerT] = field(default_factory=Holders)
    # The attempt goes on from the KV of this paused one, which its sender holds, or else its only
    # worker.
    replaces: str = ""
    was_sent_to_prefill: bool = False
    new_tokens: int = 0
    # It has been asked to pause, to be handed over to this worker.
    successor: WorkerT | None = None

    @property
    def resumes_in_place(self) -> bool:
        """Whether it goes on where the paused attempt was, so that the reply has not moved."""
        return bool(self.replaces) and not (self.prefill or self.was_sent_to_prefill)


@dataclass(eq=False)
class PausedAttempt(Generic[WorkerT]):
    """An attempt that a draining worker has stopped. The worker stays until it is cancelled."""

    id: str
    worker: WorkerT
    handover_deadline_s: float | None = None  # This is set while the handover goes on.


class InFlightRequest(Generic[WorkerT]):
    """One choice of a client's request. It keeps its tokens, so that any worker can resume it."""

    def __init__(
        self,
        request_id: str,
        parent: ParentRequest,
        prompt: Sequence[int],
        max_tokens: int,
        cache_salt: str,
    ) -> None:
        self.id = request_id
        self.parent = parent
        self.tokens = list(prompt)  # The reply's tokens are appended as they are delivered.
        self.prompt_length = len(prompt)
        self.max_tokens = max_tokens
        self.attempt: Attempt[WorkerT] | None = None
        self.attempts_made = 0
        self.paused: PausedAttempt[WorkerT] | None = None  # until a later attempt has a token
        self.offered_to: list[str] = []  # the ids of the workers that were to take it over
        self.arithmetic = ""  # that of the worker that gave its first token
        self.blamed_losses = 0  # how many lost workers it may have killed
        self.failed_on: list[str] = []  # the ids of the workers that could not serve it
        self.failed_handoffs = 0  # since its last token
        self._hasher = BlockHasher(parent.identity, cache_salt, PAGE_TOKENS)

    @property
    def reply_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def block_hashes(self, length: int) -> list[bytes]:
        """Returns the hashes of the full pages within the first `length` tokens."""
        return self._hasher.extend(self.tokens)[: length // PAGE_TOKENS]


RequestT = TypeVar("RequestT", bound=InFlightRequest[Any])
