"""A request from its admission to its last token, through any number of attempts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.services.router.routing.worker_state import ModelSettings, WorkerT


@dataclass(eq=False)
class ParentRequest:
    """A client's request. It has one in-flight request for each of its choices."""

    name: str  # This is the model that the client named, if it named one.
    identity: bytes  # This is the model for which the request was admitted.
    settings: ModelSettings
    arrived_at_s: float
    has_max_tokens: bool = False  # Otherwise the client takes as long a reply as there is room for.
    advanced_at_s: float = 0.0  # Its choices wait for each other, so a token of any one counts.
    has_begun: bool = False  # Once a choice has had a token, all are bound to this model.
    is_outdated: bool = False  # It has been sent back, to be admitted again under new settings.
    choices: dict[Any, None] = field(default_factory=dict)  # These are in flight now.


@dataclass(eq=False)
class Attempt(Generic[WorkerT]):
    """The rest of a request, on one pair of workers. What an earlier attempt says is ignored."""

    id: str
    resumed: Sequence[int]  # This is the reply so far.
    max_tokens: int  # This counts the whole reply, and is cut to what the decode worker can hold.
    decode: WorkerT
    prefill: WorkerT | None  # This is None once its part is over.
    prefill_tokens: int
    max_local_prefill: int
    prefill_was_told: bool = False
    new_tokens: int = 0


class InFlightRequest(Generic[WorkerT]):
    """One choice of a client's request."""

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
        self.arithmetic = ""  # This is the arithmetic of the worker that gave its first token.
        self.losses = 0  # This counts the lost workers for which it may be to blame.
        self.failed_on: list[str] = []  # These workers could not serve it.
        self.failed_handoffs = 0  # This counts from its last token.
        self._hasher = BlockHasher(parent.identity, cache_salt, PAGE_TOKENS)

    @property
    def reply_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def block_hashes(self, length: int) -> list[bytes]:
        return self._hasher.extend(self.tokens)[: length // PAGE_TOKENS]


RequestT = TypeVar("RequestT", bound=InFlightRequest[Any])
