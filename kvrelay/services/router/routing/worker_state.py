"""What routing knows about a worker, and about the workers that share a model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

from kvrelay.services.router.routing.costs import Rates
from kvrelay.services.runtime.fingerprint import PROTOCOL_VERSION, block_hash_seed


@dataclass(frozen=True)
class ModelSettings:
    """How a worker wants requests to be processed. Workers with equal weights may differ here."""

    names: tuple[str, ...]  # the served name, and then its aliases
    digest: str  # covers the names, the templates, the parsers and the sampling defaults

    def shares_a_name(self, other: "ModelSettings") -> bool:
        return not set(self.names).isdisjoint(other.names)


@dataclass(eq=False, kw_only=True)
class WorkerState:
    """A worker, for the length of one session with it. A new session gets a new state."""

    id: str
    role: str
    fingerprint: Mapping[str, str]
    settings: ModelSettings
    max_tokens: int  # the longest prompt and reply that it can hold
    cache_pages: int  # how many pages it can keep in its prefix cache
    tier_pages: int = 0  # how many it can keep in host memory or on disk
    transfers_kv: bool = False  # It can give KV to other workers, and take it from them.
    arithmetic: str = ""  # Workers of one model give the same bits only if this is equal.
    is_exact: bool = False  # A token's bits do not depend on its batch or on the chunking.
    is_listed: bool = False  # The operator gave its address with --worker.

    # Load is open requests on a decode worker, and tokens to compute on a prefill worker.
    load: int = 0  # from this router
    other_load: int = 0  # from the other routers, according to the directory
    last_chosen: int = 0  # This breaks ties, so that equal workers take turns.

    # These come with each heartbeat. The room is what it could take on without making others wait.
    rates: Rates = field(default_factory=Rates)
    room_tokens: int = 0
    room_requests: int = 0

    draining: bool = False
    hurries_at_s: float = math.inf  # From then on, its drain is about to run out.
    silent: bool = False  # It has sent no heartbeat for longer than the crash timeout.
    refusal: str = ""  # If it gets no new requests from this router, this says why.

    @property
    def total_load(self) -> int:
        return self.load + self.other_load

    @cached_property
    def can_fetch(self) -> bool:
        """Fetched pages reach a request through the prefix cache, so it must have one."""
        return self.transfers_kv and self.cache_pages > 0

    @property
    def speaks_our_protocol(self) -> bool:
        return self.fingerprint.get("protocol") == PROTOCOL_VERSION

    @cached_property
    def identity(self) -> bytes:
        """Workers with equal identities can use each other's KV and resume each other's replies."""
        return block_hash_seed(self.fingerprint)


# The router and the simulator each subclass WorkerState, and get their own type back from routing.
WorkerT = TypeVar("WorkerT", bound=WorkerState)


class ModelPool(Generic[WorkerT]):
    """The connected workers of one model identity, with the longest connected first.

    `decoders` and `prefillers` leave out the workers that are draining. `lenders` has, by id, the
    workers that another could fetch pages from.
    """

    def __init__(self, workers: Sequence[WorkerT] = ()) -> None:
        self.workers = workers
        staying = [worker for worker in workers if not worker.draining]
        self.decoders = [worker for worker in staying if worker.role == "decode"]
        self.prefillers = [worker for worker in staying if worker.role == "prefill"]
        self.lenders = {
            worker.id: worker for worker in workers if worker.transfers_kv and not worker.silent
        }
        arithmetics = {worker.arithmetic for worker in workers}
        self.has_mixed_arithmetic = len(arithmetics) > 1
