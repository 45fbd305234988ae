"""A request's state on one worker."""

from dataclasses import dataclass, field

from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.engine.request import Request, Token
from kvrelay.engine.spec_decode.ngram import Drafter


@dataclass(eq=False)
class Sequence:
    """A request's tokens so far, and the pages that hold their KV."""

    request: Request
    tokens: list[int]
    chain: BlockHasher
    arrival: int  # lower is earlier
    due: int = 0  # of two prompts, the lower goes first. Only a prefill worker tells them apart
    tables: list[list[int]] = field(default_factory=list)  # empty while it holds no pages
    scheduled: int = 0  # runs ahead of `computed` while a step is in flight
    computed: int = 0
    last_step: int = 0  # the number of the last step in which it had a row
    published_pages: int = 0
    cached_tokens: int | None = None  # the prefix hit when it first started
    shared_tokens: int = 0  # how far another prompt has gone the same way, hit or not
    scores: list[Token] = field(default_factory=list)  # prompt logprobs so far
    drafter: Drafter | None = None

    @property
    def scoring(self) -> bool:
        """Whether it needs the logits after every prompt token."""
        return self.request.scores_prompt and len(self.tokens) == len(self.request.prompt)

    @property
    def is_in_flight(self) -> bool:
        return self.scheduled > self.computed

    @property
    def planned_length(self) -> int:
        """With the token that is still to be drawn, once all the known ones are scheduled."""
        return max(len(self.tokens), self.scheduled + 1)
