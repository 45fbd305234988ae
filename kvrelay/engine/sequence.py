"""A request's state on one worker."""

from dataclasses import dataclass, field

from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.engine.request import Request, Token
from kvrelay.engine.spec_decode.proposer import Speculation

NO_SLOT = -1


@dataclass(eq=False, slots=True)
class Sequence:
    """A request's tokens so far, and the pages that hold their KV."""

    request: Request
    tokens: list[int]  # The prompt, and then the reply.
    block_hasher: BlockHasher
    arrival: int  # A lower number arrived earlier.
    priority: int = 0  # A lower number goes first, and none is below 0.
    is_sent: bool = False  # Its KV is computed here for another worker, which generates the reply.

    # There is a page table for each cache group, or none while the sequence holds no pages.
    page_tables: list[list[int]] = field(default_factory=list)
    # The runner has yet to be told of these entries, which are keyed by (group, table index).
    table_writes: dict[tuple[int, int], int] = field(default_factory=dict)
    slot: int = NO_SLOT  # It has a batch slot from its first step until it gives up its pages.
    num_covered_tokens: int = 0  # All its page tables have room for this many tokens.
    num_scheduled_tokens: int = 0  # This is ahead of the computed count while a step is in flight.
    num_computed_tokens: int = 0
    num_published_pages: int = 0  # The prefix cache has been offered this many of its pages.
    num_cached_tokens: int | None = None  # This is the prefix hit of its first start.
    num_shared_tokens: int = 0  # An earlier prompt had this prefix, even if it is no full hit.
    # No step in flight can touch a windowed page that is out of reach after this many tokens.
    num_hidden_tokens: int = 0
    # The windows that end within these spans of positions are worth keeping in the prefix cache.
    likely_starts: list[tuple[int, int]] = field(default_factory=list)
    last_step: int = 0  # This is the number of the last step in which it had a row.
    drops_before: int = 0  # The cache had been emptied this often when it took its pages.
    preemptions: int = 0
    failed_sources: tuple[object, ...] = ()  # These sources have failed to fill a page for it.
    is_mixed: bool = False  # A worker of another arithmetic has shaped some of its KV.

    has_output: bool = False  # This worker has reported one of its tokens.
    prompt_logprobs: list[Token] = field(default_factory=list)
    speculation: Speculation | None = None

    # These are copied from the request. Every step reads them, and reaching through the request
    # for each would miss the CPU's cache.
    request_id: str = field(init=False)
    parent_id: str = field(init=False)
    prompt_length: int = field(init=False)
    max_length: int = field(init=False)
    stop_token_ids: frozenset[int] = field(init=False)
    wants_logprobs: bool = field(init=False)

    def __post_init__(self) -> None:
        self.serve(self.request)

    def serve(self, request: Request) -> None:
        """Makes it the sequence of this request, which must have the same tokens so far."""
        self.request = request
        self.has_output = False
        self.request_id = request.id
        self.parent_id = request.parent_id
        self.prompt_length = len(request.prompt)
        self.max_length = request.max_length
        self.stop_token_ids = request.sampling.stop_token_ids
        self.wants_logprobs = request.sampling.logprobs is not None

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def num_unscheduled_tokens(self) -> int:
        """This is negative while a placeholder or draft tokens are in flight."""
        return len(self.tokens) - self.num_scheduled_tokens

    @property
    def is_prefilling(self) -> bool:
        return len(self.tokens) - self.num_scheduled_tokens > 1

    @property
    def wants_only_next_token(self) -> bool:
        """Says whether its next step takes one token of the reply, and no slot, page or draft."""
        return (
            self.has_output
            and len(self.tokens) - 1 <= self.num_scheduled_tokens < self.num_covered_tokens
            and self.slot != NO_SLOT
            and self.speculation is None
        )

    @property
    def is_in_flight(self) -> bool:
        return self.num_scheduled_tokens > self.num_computed_tokens

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Says whether the logits after every prompt token are still needed."""
        return self.request.wants_prompt_logprobs and self.num_output_tokens == 0

    @property
    def length_with_placeholder(self) -> int:
        """Counts the token that is still being sampled, once every known token is scheduled."""
        return max(len(self.tokens), self.num_scheduled_tokens + 1)
