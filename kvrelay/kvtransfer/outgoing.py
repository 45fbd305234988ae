"""What a sender keeps about each of its handoffs and writes."""

from collections import abc
from dataclasses import dataclass, field
from enum import Enum, auto

from kvrelay.engine.cache.pages import PageRef
from kvrelay.engine.request import Output
from kvrelay.engine.sequence import Sequence
from kvrelay.kvtransfer import messages


class State(Enum):
    QUEUED = auto()  # It is not yet this request's turn.
    ASKED = auto()  # The receiver has been asked for pages.
    PUSHING = auto()  # Pages are pushed as they are computed or lent.
    FLUSHING = auto()  # The last write has begun, and the commit waits for the writes.
    DRAINING = auto()  # The handoff is given up, and Drained waits for the writes.
    FAILED = auto()  # A write failed, so this handoff can never be called drained.
    CLOSED = auto()


@dataclass(eq=False, kw_only=True)
class _Handoff:
    id: str
    target: str  # This is the id of the receiving worker.
    state: State = State.QUEUED
    unsent: tuple[PageRef, ...] = ()  # These granted pages have not been pushed yet.
    writes_in_flight: int = 0


@dataclass(eq=False, kw_only=True)
class PromptHandoff(_Handoff):
    """Sends the KV and the first token of a prompt that is computed here."""

    sequence: Sequence
    parent_id: str = ""
    output: Output | None = None

    def commit(self) -> messages.Commit:
        output = self.output
        assert not self.unsent and output is not None and output.token is not None
        return messages.Commit(self.id, output.token, output.cached_tokens, self.sequence.is_mixed)


@dataclass(eq=False, kw_only=True)
class FetchHandoff(_Handoff):
    """Sends cached pages that another worker has asked for, a piece at a time."""

    block_hashes: abc.Sequence[bytes]
    awaits_piece: bool = False  # A tier is bringing the next pages into the pool.
    piece: tuple[PageRef, ...] = ()  # These pages are held for the write in flight.
    num_pushed: int = 0
    mixed: list[int] = field(default_factory=list)  # These are positions in the grant.

    def commit(self) -> messages.Delivered:
        return messages.Delivered(self.id, self.num_pushed, tuple(self.mixed))


Handoff = PromptHandoff | FetchHandoff


@dataclass(frozen=True, eq=False)
class Write:
    """Pages to copy from this worker's pools to a receiver's."""

    request_id: str
    target: str
    sources: tuple[PageRef, ...]
    destinations: tuple[PageRef, ...]
    is_piece: bool = False  # It is the only write in flight of a fetch.
