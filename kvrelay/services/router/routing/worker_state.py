"""What routing knows about a worker, and about the workers that share a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from kvrelay.services.router.routing.placement import Candidate
from kvrelay.services.runtime.fingerprint import key_seed


@dataclass(frozen=True)
class ModelSettings:
    """How a worker wants requests to be read. Workers with equal weights may differ in this."""

    names: tuple[str, ...]  # The served name comes first, and then its aliases.
    digest: str  # This covers the names, the templates, the parsers and the sampling defaults.

    def shares_a_name(self, other: "ModelSettings") -> bool:
        return not set(self.names).isdisjoint(other.names)


@dataclass(eq=False, kw_only=True)
class WorkerState(Candidate):
    """One incarnation of a worker, for the length of one session with it."""

    role: str
    fingerprint: Mapping[str, str]
    settings: ModelSettings
    is_listed: bool = False  # The operator gave its address with --worker.
    draining: bool = False
    silent: bool = False  # It has sent no heartbeat for longer than the crash timeout.
    refusal: str = ""  # If it gets no new requests from this router, this says why.

    @cached_property
    def identity(self) -> bytes:
        """If this is equal, workers can use each other's KV and resume each other's replies."""
        return key_seed(self.fingerprint)


WorkerT = TypeVar("WorkerT", bound=WorkerState)


class ModelPool(Generic[WorkerT]):
    """The connected workers of one model identity, with the longest connected first.

    `decoders` and `prefillers` leave out the workers that are draining.
    """

    def __init__(self, workers: Sequence[WorkerT] = ()) -> None:
        self.workers = workers
        staying = [worker for worker in workers if not worker.draining]
        self.decoders = [worker for worker in staying if worker.role == "decode"]
        self.prefillers = [worker for worker in staying if worker.role == "prefill"]
        arithmetics = {worker.arithmetic for worker in workers}
        self.has_mixed_arithmetic = len(arithmetics) > 1
