"""The sending side of a handoff: a transition table, with no I/O and no clock.

A request takes no page here until the receiver has granted its own. Each write holds a reference
to its source pages until it ends, whatever has become of the request.

A handoff sends either a prompt that is computed here, or cached pages that another worker fetches.
Both follow the one table. For a fetch nothing is computed, and nothing here waits or is preempted:
its pages are lent a piece at a time, and it ends early when the next piece is gone or has no room.
"""

import zlib
from collections import Counter, abc
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Protocol

from kvrelay.engine.batch import ScheduledBatch, ScheduledSequence
from kvrelay.engine.cache.pages import PageKey, PageRef
from kvrelay.engine.connector import KvConnector
from kvrelay.engine.request import Output, Request
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.sequence import Sequence
from kvrelay.kvtransfer import messages

# Pages are reserved for this many steps ahead. That keeps the sender busy, and ties up few pages.
_STEPS_RESERVED_AHEAD = 2
# A fetcher that stalls keeps a piece's pages out of use, so a piece is at most this part of a pool.
_PIECE_POOL_DIVISOR = 8


class State(Enum):
    QUEUED = auto()  # It is not yet this request's turn.
    ASKED = auto()  # The receiver has been asked for pages.
    PUSHING = auto()  # Pages are pushed as they are computed or lent.
    FLUSHING = auto()  # The last write has begun, and the commit waits for the writes.
    DRAINING = auto()  # The handoff is given up, and Drained waits for the writes.
    FAILED = auto()  # A write failed, so this handoff can never be called drained.
    CLOSED = auto()


class Event(Enum):
    TURN = auto()
    GRANT = auto()
    ALL_PUSHED = auto()  # The first token is sampled, or a fetch has no further piece.
    QUIET = auto()  # No write is in flight.
    WRITE_FAILED = auto()
    CANCEL = auto()  # The router has cancelled the request.
    ABORT = auto()  # The receiver has aborted it, or there can be no commit.
    LINK_LOST = auto()


@dataclass(eq=False, kw_only=True)
class Handoff:
    id: str
    target: str  # This is the id of the receiving worker.
    state: State = State.QUEUED
    unsent: tuple[PageRef, ...] = ()  # These granted pages have not been pushed yet.
    writes_in_flight: int = 0


@dataclass(eq=False, kw_only=True)
class PromptHandoff(Handoff):
    sequence: Sequence
    parent_id: str = ""
    output: Output | None = None


@dataclass(eq=False, kw_only=True)
class FetchHandoff(Handoff):
    block_hashes: abc.Sequence[bytes]
    awaits_piece: bool = False  # A tier is bringing the next pages into the pool.
    num_pushed: int = 0
    mixed: list[int] = field(default_factory=list)  # These are positions in the grant.


@dataclass(frozen=True, eq=False)
class Write:
    """Pages to copy from this worker's pools to a receiver's."""

    request_id: str
    target: str
    sources: tuple[PageRef, ...]
    destinations: tuple[PageRef, ...]


class SenderIo(Protocol):
    """What the sender needs from the world around it."""

    def send(self, target: str, message: messages.ToReceiver) -> None:
        """Sends a message, or drops it if there is no link."""

    def write(self, write: Write) -> None:
        """Starts a write. Its end is reported later, to `Sender.write_ended`."""

    def done(self, request_id: str, committed: bool) -> None:
        """Is called once for each handoff, when this worker's part in it is over."""


class FailedHandoffs:
    """The ids of handoffs that may never be called drained, as a Bloom filter of fixed size.

    No id can be forgotten, because a receiver may ask about it on any later link. A false match is
    safe: that handoff's pages then stay in quarantine until a fence or this worker's exit.
    """

    _BITS = 1 << 20

    def __init__(self) -> None:
        self._bits = 0

    def add(self, request_id: str) -> None:
        self._bits |= self._bit(request_id)

    def __contains__(self, request_id: str) -> bool:
        return bool(self._bits and self._bits & self._bit(request_id))

    def _bit(self, request_id: str) -> int:
        return 1 << (zlib.crc32(request_id.encode()) % self._BITS)


class Sender(KvConnector):
    """Pushes KV to other workers: that of the prompts computed for them, and what they fetch."""

    def __init__(self, scheduler: Scheduler, io: SenderIo) -> None:
        self.handoffs: dict[str, Handoff] = {}  # They are keyed by their ids, oldest first.
        self.bytes_sent = 0  # These are prompts' bytes.
        self.bytes_lent = 0  # Other workers have fetched these.
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._io = io
        self._failed = FailedHandoffs()
        self._stalled_pieces: set[Write] = set()
        scheduler.connectors.append(self)

    def submit(self, request: Request, target: str) -> None:
        prompts = self.prompts()
        others = [handoff.sequence for handoff in prompts]
        siblings = [
            handoff.sequence
            for handoff in prompts
            if request.parent_id and handoff.parent_id == request.parent_id
        ]
        only_first_token = replace(request.sampling, max_tokens=len(request.resumed) + 1)
        # The turns of a request's choices are decided here, so the scheduler is not told of them.
        prefill_request = replace(request, sampling=only_first_token, parent_id="")
        sequence = self._scheduler.new_sequence(prefill_request, others, siblings, is_sent=True)
        self.handoffs[request.id] = PromptHandoff(
            id=request.id, target=target, sequence=sequence, parent_id=request.parent_id
        )

    def offer(self, fetch_id: str, target: str, block_hashes: abc.Sequence[bytes]) -> None:
        """Tells a worker which of these pages it can fetch. None is held for it until its grant."""
        handoff = FetchHandoff(id=fetch_id, target=target, block_hashes=block_hashes)
        self.handoffs[fetch_id] = handoff
        self._fire(handoff, Event.TURN)

    def prompts(self) -> list[PromptHandoff]:
        return [each for each in self.handoffs.values() if isinstance(each, PromptHandoff)]

    def cancel(self, request_id: str) -> None:
        if handoff := self.handoffs.get(request_id):
            self._fire(handoff, Event.CANCEL)

    def receive(self, target: str, message: messages.ToSender) -> None:
        handoff = self.handoffs.get(message.request_id)
        if handoff is None:
            answer = messages.Failed if message.request_id in self._failed else messages.Drained
            self._io.send(target, answer(message.request_id))
        elif isinstance(message, messages.Grant):
            handoff.unsent = message.pages
            self._fire(handoff, Event.GRANT)
        else:
            self._fire(handoff, Event.ABORT)

    def link_lost(self, target: str) -> None:
        for handoff in list(self.handoffs.values()):
            if handoff.target == target:
                self._fire(handoff, Event.LINK_LOST)

    def write_ended(self, write: Write, size_bytes: int | None) -> None:
        """`size_bytes` is 0 if the write never began, and None if it failed on the way."""
        if write in self._stalled_pieces:
            self._end_quarantine(write)
        self._cache.release(write.sources)
        handoff = self.handoffs[write.request_id]
        handoff.writes_in_flight -= 1
        if size_bytes is None:
            self._fire(handoff, Event.WRITE_FAILED)
        elif size_bytes == 0:
            self._fire(handoff, Event.ABORT)
        else:
            if isinstance(handoff, FetchHandoff):
                self.bytes_lent += size_bytes
            else:
                self.bytes_sent += size_bytes
            self._io.send(write.target, messages.Pushed(write.request_id, size_bytes))
            self._check_quiet(handoff)

    def write_stalled(self, write: Write) -> None:
        """Gives up the write's handoff, and those that wait for pages that it may never free."""
        stalled = self.handoffs[write.request_id]
        if isinstance(stalled, FetchHandoff):
            self._quarantine(write)
        scheduler = self._scheduler
        starved = [*scheduler.running, *scheduler.waiting] if scheduler.is_starved() else []
        self._fire(stalled, Event.ABORT)
        for request_id in starved:
            if handoff := self.handoffs.get(request_id):
                self._fire(handoff, Event.ABORT)

    def ask_ahead(self) -> None:
        """Starts whatever has its turn now. It must be called after every change."""
        if self.handoffs:
            self._reserve_ahead()
            self._lend_pieces()

    def _reserve_ahead(self) -> None:
        """Asks for pages for the prompts that will be computed within the next steps.

        What is asked of one receiver counts against it alone, so a full one blocks no other.
        """
        handoffs = self.prompts()
        begun = [each for each in handoffs if each.state in (State.ASKED, State.PUSHING)]
        queued = [each for each in handoffs if each.state is State.QUEUED]
        further_choices = self._further_choices()
        horizon_tokens = _STEPS_RESERVED_AHEAD * self._scheduler.max_step_tokens
        # Once a handoff has to wait, no later one to the same receiver may overtake it. The
        # exception is that a request's further choice holds up only other further choices.
        full_targets: set[str] = set()
        full_for_further_choices: set[str] = set()

        for handoff in sorted(queued, key=lambda each: each.sequence.priority):
            is_further_choice = handoff in further_choices
            blocked_targets = full_for_further_choices if is_further_choice else full_targets
            if handoff.target in blocked_targets:
                continue
            tokens_ahead = sum(
                other.sequence.num_unscheduled_tokens
                for other in begun
                if _waits_for(handoff, other, is_further_choice)
            )
            if tokens_ahead < horizon_tokens:
                self._fire(handoff, Event.TURN)
                begun.append(handoff)
            else:
                blocked_targets.add(handoff.target)
                full_for_further_choices.add(handoff.target)

    def _further_choices(self) -> set[PromptHandoff]:
        """Returns the handoffs for which an earlier choice of the same request is still here."""
        further_choices = set()
        seen_parents = set()
        for handoff in self.prompts():
            if handoff.parent_id in seen_parents:
                further_choices.add(handoff)
            elif handoff.parent_id:
                seen_parents.add(handoff.parent_id)
        return further_choices

    # The scheduler calls these two.

    def step_computed(self, batch: ScheduledBatch) -> None:
        for scheduled in batch:
            handoff = self.handoffs.get(scheduled.request_id)
            if isinstance(handoff, PromptHandoff) and handoff.state is State.PUSHING:
                self._push_final_pages(handoff, scheduled)

    def take_output(self, output: Output) -> bool:
        handoff = self.handoffs.get(output.request_id)
        if not isinstance(handoff, PromptHandoff):
            return False
        handoff.output = output
        self._fire(handoff, Event.ALL_PUSHED if output.token else Event.ABORT)
        return True

    # These are the sender's own steps.

    def _push_final_pages(self, handoff: PromptHandoff, scheduled: ScheduledSequence) -> None:
        destinations: list[PageRef] = []
        unsent: list[PageRef] = []
        for page in handoff.unsent:
            if self._cache.is_final(page, scheduled):
                destinations.append(page)
            else:
                unsent.append(page)
        if not destinations:
            return
        handoff.unsent = tuple(unsent)
        sources = tuple(self._cache.page_to_send(handoff.sequence, page) for page in destinations)
        self._cache.retain(sources)
        self._write(handoff, sources, destinations)

    def _write(
        self, handoff: Handoff, sources: abc.Sequence[PageRef], destinations: abc.Sequence[PageRef]
    ) -> None:
        """Takes over the caller's references to the sources."""
        handoff.writes_in_flight += 1
        self._io.write(Write(handoff.id, handoff.target, tuple(sources), tuple(destinations)))

    def _lend_pieces(self) -> None:
        """Lends each worker one piece at a time, for its oldest fetch."""
        fetches = [each for each in self.handoffs.values() if isinstance(each, FetchHandoff)]
        busy_targets = {each.target for each in fetches if _holds_piece(each)}
        for handoff in fetches:
            if handoff.state is State.PUSHING and handoff.target not in busy_targets:
                self._lend_piece(handoff)
                if _holds_piece(handoff):
                    busy_targets.add(handoff.target)

    def _lend_piece(self, handoff: FetchHandoff) -> None:
        keys = self._largest_piece(handoff)
        on_ready = partial(self._push_piece, handoff)
        handoff.awaits_piece = True
        while not self._cache.loads.lend(keys, self._scheduler.pages_for_growth(), on_ready):
            keys = keys[: len(keys) // 2]
            if not keys:
                on_ready(None)
                return

    def _largest_piece(self, handoff: FetchHandoff) -> list[PageKey]:
        keys: list[PageKey] = []
        pages_by_group = Counter[int]()
        for group, position, _ in handoff.unsent:
            pages_by_group[group] += 1
            if pages_by_group[group] > max(
                1, self._cache.pools[group].total // _PIECE_POOL_DIVISOR
            ):
                break
            keys.append(PageKey(group, handoff.block_hashes[position]))
        return keys

    def _push_piece(self, handoff: FetchHandoff, sources: list[PageRef] | None) -> None:
        """Without sources, the fetch ends with the pages that have been pushed so far."""
        handoff.awaits_piece = False
        if handoff.state is not State.PUSHING:
            self._cache.release(sources or ())
            return
        if sources:
            for position, source in enumerate(sources, start=handoff.num_pushed):
                if source.page in self._cache.pools[source.group].mixed:
                    handoff.mixed.append(position)
            handoff.num_pushed += len(sources)
            self._write(handoff, sources, handoff.unsent[: len(sources)])
            handoff.unsent = handoff.unsent[len(sources) :]
        if not sources or not handoff.unsent:
            self._fire(handoff, Event.ALL_PUSHED)

    def _quarantine(self, piece: Write) -> None:
        """A request that cannot do without these pages then moves, and does not wait for ever."""
        self._stalled_pieces.add(piece)
        for ref in piece.sources:
            self._cache.pools[ref.group].quarantined.add(ref.page)

    def _end_quarantine(self, piece: Write) -> None:
        self._stalled_pieces.remove(piece)
        for ref in piece.sources:
            self._cache.pools[ref.group].quarantined.discard(ref.page)
        for other in list(self._stalled_pieces):  # It may have some of the same pages.
            self._quarantine(other)

    def _fire(self, handoff: Handoff, event: Event) -> None:
        handoff.state, *actions = TRANSITIONS[handoff.state, event]
        if handoff.state is State.CLOSED:
            del self.handoffs[handoff.id]
        for action in actions:
            action(self, handoff)
        self._check_quiet(handoff)

    def _check_quiet(self, handoff: Handoff) -> None:
        waits_for_writes = handoff.state in (State.FLUSHING, State.DRAINING, State.FAILED)
        if waits_for_writes and not handoff.writes_in_flight:
            self._fire(handoff, Event.QUIET)

    # These are the actions of the transition table.

    def _reserve(self, handoff: Handoff) -> None:
        if isinstance(handoff, FetchHandoff):
            groups = range(len(self._cache.pools))
            positions = tuple(self._positions_held(each, handoff.block_hashes) for each in groups)
            self._io.send(handoff.target, messages.Offer(handoff.id, positions))
        else:
            self._io.send(handoff.target, messages.Reserve(handoff.id))

    def _positions_held(self, group: int, block_hashes: abc.Sequence[bytes]) -> tuple[int, ...]:
        holdings = self._cache.loads.holdings(group, None)
        return tuple(
            position
            for position, block_hash in enumerate(block_hashes)
            if any(block_hash in held for held in holdings)
        )

    def _compute(self, handoff: Handoff) -> None:
        if isinstance(handoff, PromptHandoff):
            self._scheduler.enqueue(handoff.sequence)

    def _commit(self, handoff: Handoff) -> None:
        self._io.send(handoff.target, _commit_of(handoff))
        self._io.done(handoff.id, committed=True)

    def _give_up(self, handoff: Handoff) -> None:
        self._scheduler.cancel(handoff.id)
        self._io.done(handoff.id, committed=False)

    def _say_drained(self, handoff: Handoff) -> None:
        self._io.send(handoff.target, messages.Drained(handoff.id))

    def _say_failed(self, handoff: Handoff) -> None:
        self._io.send(handoff.target, messages.Failed(handoff.id))
        self._failed.add(handoff.id)


def _commit_of(handoff: Handoff) -> messages.Commit | messages.Delivered:
    if isinstance(handoff, FetchHandoff):
        return messages.Delivered(handoff.id, handoff.num_pushed, tuple(handoff.mixed))
    assert isinstance(handoff, PromptHandoff) and not handoff.unsent
    output = handoff.output
    assert output is not None and output.token is not None
    is_mixed = handoff.sequence.is_mixed
    return messages.Commit(handoff.id, output.token, output.cached_tokens, is_mixed)


def _holds_piece(handoff: FetchHandoff) -> bool:
    return handoff.awaits_piece or handoff.writes_in_flight > 0


def _waits_for(handoff: PromptHandoff, other: PromptHandoff, is_further_choice: bool) -> bool:
    """Says whether a queued handoff has to count the work of one that has begun."""
    # A prompt passes only one of twice its length, which bounds the pages that passed ones hold.
    is_more_urgent = handoff.sequence.priority < other.sequence.priority
    is_much_shorter = 2 * len(handoff.sequence.tokens) <= len(other.sequence.tokens)
    if is_more_urgent and is_much_shorter:
        return False
    if other.state is not State.ASKED:
        return True
    if other.target != handoff.target:
        return False
    # A receiver may keep another request's choice waiting for as long as its siblings run.
    may_be_held_back = other.parent_id not in ("", handoff.parent_id)
    return is_further_choice or not may_be_held_back


Action = abc.Callable[[Sender, Handoff], None]

# Each entry gives the next state, and then what to do. A pair that is not listed cannot happen, and
# raises. Once the receiver has been asked, only it can end a handoff, so CANCEL then does nothing.
TRANSITIONS: dict[tuple[State, Event], tuple[State, *tuple[Action, ...]]] = {
    (State.QUEUED, Event.TURN): (State.ASKED, Sender._reserve),
    (State.QUEUED, Event.CANCEL): (State.CLOSED, Sender._give_up),
    (State.QUEUED, Event.LINK_LOST): (State.CLOSED, Sender._give_up),
    (State.ASKED, Event.GRANT): (State.PUSHING, Sender._compute),
    (State.ASKED, Event.CANCEL): (State.ASKED,),
    (State.ASKED, Event.ABORT): (State.DRAINING, Sender._give_up),
    (State.ASKED, Event.LINK_LOST): (State.CLOSED, Sender._give_up),
    (State.PUSHING, Event.ALL_PUSHED): (State.FLUSHING,),
    (State.PUSHING, Event.CANCEL): (State.PUSHING,),
    (State.PUSHING, Event.ABORT): (State.DRAINING, Sender._give_up),
    (State.PUSHING, Event.LINK_LOST): (State.DRAINING, Sender._give_up),
    (State.PUSHING, Event.WRITE_FAILED): (State.FAILED, Sender._give_up, Sender._say_failed),
    (State.FLUSHING, Event.QUIET): (State.CLOSED, Sender._commit),
    (State.FLUSHING, Event.CANCEL): (State.FLUSHING,),
    (State.FLUSHING, Event.ABORT): (State.DRAINING, Sender._give_up),
    (State.FLUSHING, Event.LINK_LOST): (State.DRAINING, Sender._give_up),
    (State.FLUSHING, Event.WRITE_FAILED): (State.FAILED, Sender._give_up, Sender._say_failed),
    (State.DRAINING, Event.QUIET): (State.CLOSED, Sender._say_drained),
    (State.DRAINING, Event.CANCEL): (State.DRAINING,),
    (State.DRAINING, Event.ABORT): (State.DRAINING,),
    (State.DRAINING, Event.LINK_LOST): (State.DRAINING,),
    (State.DRAINING, Event.WRITE_FAILED): (State.FAILED, Sender._say_failed),
    (State.FAILED, Event.QUIET): (State.CLOSED,),
    (State.FAILED, Event.CANCEL): (State.FAILED,),
    (State.FAILED, Event.ABORT): (State.FAILED,),
    (State.FAILED, Event.LINK_LOST): (State.FAILED,),
    (State.FAILED, Event.WRITE_FAILED): (State.FAILED,),
}
