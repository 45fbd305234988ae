"""What goes into the engine and what comes out, as plain data."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, lru_cache

LogitBias = tuple[tuple[int, float], ...]  # These are pairs of token and bias, with no token twice.
_BIAS_ENTRY = struct.Struct("<id")
# A request's choices arrive together, so a small cache lets them share one copy of a long list.
_SHARED_LISTS = 64


def pack_logit_bias(entries: Iterable[tuple[int, float]]) -> bytes:
    return b"".join(_BIAS_ENTRY.pack(token, bias) for token, bias in entries)


@lru_cache(_SHARED_LISTS)
def unpack_logit_bias(packed: bytes) -> LogitBias:
    return tuple(_BIAS_ENTRY.iter_unpack(packed))


_shared_logit_bias = lru_cache(_SHARED_LISTS)(pack_logit_bias)


@lru_cache(_SHARED_LISTS)
def _shared_token_ids(ids: frozenset[int]) -> bytes:
    return struct.pack(f"<{len(ids)}i", *ids)


@dataclass(frozen=True, eq=False)
class Constraint:
    """Rules out tokens. Each request has its own, under which its grammar's matcher is kept."""

    grammar: str = ""  # This is in llguidance's format.
    # This has a bit for each token, from the lowest bit of each byte. If empty, it allows all.
    allowed_bits: bytes = b""
    bad_words: bytes = b""  # sampling/bad_words.py packs these.


@dataclass(frozen=True)
class Sampling:
    """A request's sampling parameters, checked and complete."""

    max_tokens: int
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # These include EOS, unless that is ignored.
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0  # 0 sets no limit.
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: LogitBias = ()
    # These two give the number of top logprobs to report. None reports no logprobs at all.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    constraint: Constraint | None = None

    @cached_property
    def packed_logit_bias(self) -> bytes:
        """A step reads this as an array, because a loop over it would hold up the batch."""
        return _shared_logit_bias(self.logit_bias)

    @cached_property
    def packed_stop_token_ids(self) -> bytes:
        return _shared_token_ids(self.stop_token_ids)

    @property
    def has_penalties(self) -> bool:
        return (
            self.presence_penalty != 0
            or self.frequency_penalty != 0
            or self.repetition_penalty != 1
        )

    @property
    def needs_history(self) -> bool:
        """Says whether the next token depends on the earlier tokens, and not just on its logits."""
        return self.has_penalties or self.constraint is not None


@dataclass(frozen=True)
class Holder:
    """Another worker, which is believed to have more of a prompt's pages."""

    id: str
    address: str = ""
    tokens: int = 0  # It is believed to hold so many, but may lack a window or a snapshot for them.


@dataclass(frozen=True)
class Request:
    """One attempt at one choice of a client's request."""

    id: str  # An id is never reused, so it also names this attempt's handoff.
    prompt: tuple[int, ...]
    sampling: Sampling
    cache_salt: str = ""
    resumed: tuple[int, ...] = ()  # This is the reply so far, if the request has moved.
    parent_id: str = ""  # The choices of one client's request share this. A lone choice has none.
    # An audit's replay neither reads nor fills any cache, and gives way to all other requests.
    is_replay: bool = False
    holder: Holder | None = None  # If the prompt is computed here, pages are first fetched from it.
    fallback_holder: Holder | None = None  # It is asked too, if it may give a longer hit.
    replaces: str = ""  # It goes on from the pages of this paused request.

    @cached_property
    def max_length(self) -> int:
        """The request ends when its prompt and its reply have this many tokens."""
        return len(self.prompt) + self.sampling.max_tokens

    @cached_property
    def wants_prompt_logprobs(self) -> bool:
        """A resumed request has had them already, with its first token."""
        return self.sampling.prompt_logprobs is not None and not self.resumed


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float = 0.0
    top: tuple[tuple[int, float], ...] = ()  # These are the likeliest tokens, with their logprobs.
    # A reply's first token carries the prompt logprobs, from the prompt's second token on.
    prompt: tuple["Token", ...] = ()
    rank: int = field(default=0, compare=False)  # The likeliest token has rank 1. 0 is unknown.


class Finish(Enum):
    """Why a request has ended. The last two come with no token."""

    STOP = auto()
    LENGTH = auto()
    NOT_FINITE = auto()  # The logits were NaN or infinite, or no token was allowed.
    NO_ROOM = auto()  # Quarantine has left too few pages for too long.


@dataclass(frozen=True)
class Output:
    """One token of a reply, or the reason why there is none."""

    request_id: str
    token: Token | None
    finish: Finish | None
    cached_tokens: int


@dataclass
class StepOutputs:
    """A step's outputs. A request's plain tokens come before its detailed outputs.

    A plain token has no logprobs, is not the first that this worker reports for its request, and
    does not end the request. Nearly all tokens are plain, so they are kept as two parallel lists.
    """

    request_ids: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    detailed: list[Output] = field(default_factory=list)
