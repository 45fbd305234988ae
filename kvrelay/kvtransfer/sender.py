"""The prefill worker's side of a handoff: a transition table, with no I/O and no clock.

A request takes no page here until decode has granted its own. Each write holds a reference to its
source pages until it ends, whatever has become of the request.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Protocol

from kvrelay.engine.batch import ScheduledBatch, ScheduledSequence, StepResults
from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.engine.request import Output, Request
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.sequence import Sequence
from kvrelay.kvtransfer import messages

_PATIENCE = 4  # a prompt gives way to shorter ones for this many times its own work


class State(Enum):
    QUEUED = auto()
    ASKED = auto()
    COMPUTING = auto()
    FLUSHING = auto()  # the first token is known; the commit waits for the writes
    DRAINING = auto()  # given up; Drained waits for the writes
    FAILED = auto()  # a write failed, so this handoff can never be called drained
    CLOSED = auto()


class Event(Enum):
    TURN = auto()
    GRANT = auto()
    SAMPLED = auto()
    QUIET = auto()  # no write is in flight
    WRITE_FAILED = auto()
    CANCEL = auto()  # from the router
    ABORT = auto()  # from decode, or because there can be no commit
    LINK_LOST = auto()


@dataclass(eq=False)
class Handoff:
    sequence: Sequence
    target: str
    parent_id: str = ""
    is_further_choice: bool = False  # An earlier choice of its request is still here.
    state: State = State.QUEUED
    unsent: tuple[PageRef, ...] = ()
    writes_in_flight: int = 0
    output: Output | None = None

    @property
    def request(self) -> Request:
        return self.sequence.request

    def waits_for_tokens(self, other: "Handoff") -> int:
        """It passes only one of twice its length, which bounds the pages that passed ones hold."""
        own, theirs = self.sequence, other.sequence
        passes = own.due < theirs.due and 2 * len(own.tokens) <= len(theirs.tokens)
        elsewhere = other.state is State.ASKED and other.target != self.target
        # Decode may keep another request's choice waiting for as long as its siblings run.
        may_be_held = other.state is State.ASKED and other.parent_id not in ("", self.parent_id)
        gives_way = may_be_held and not self.is_further_choice
        return 0 if passes or elsewhere or gives_way else len(theirs.tokens) - theirs.scheduled


@dataclass(frozen=True, eq=False)
class Write:
    request_id: str
    target: str
    sources: tuple[PageRef, ...]
    destinations: tuple[PageRef, ...]


class Port(Protocol):
    """The sender's way out."""

    def send(self, target: str, message: messages.ToReceiver) -> None:
        """Dropped if there is no link."""

    def write(self, write: Write) -> None:
        """Starts the write. Its end is reported later, to Sender.write_ended."""

    def done(self, request_id: str, committed: bool) -> None:
        """Called once for each request."""


class FailedHandoffs:
    """The ids of handoffs that may never be called drained, as a Bloom filter of fixed size.

    No id can be forgotten, because decode may ask about it on any later link. A false match is
    safe: decode then keeps that handoff's pages in quarantine until a fence or this worker's exit.
    """

    _BITS = 1 << 20

    def __init__(self) -> None:
        self._bits = 0

    def add(self, request_id: str) -> None:
        self._bits |= self._bit(request_id)

    def __contains__(self, request_id: str) -> bool:
        return bool(self._bits and self._bits & self._bit(request_id))

    def _bit(self, request_id: str) -> int:
        return 1 << zlib.crc32(request_id.encode()) % self._BITS


class Sender:
    def __init__(self, scheduler: Scheduler, port: Port) -> None:
        self.handoffs: dict[str, Handoff] = {}
        self.bytes_sent = 0
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._port = port
        self._failed = FailedHandoffs()

    def submit(self, request: Request, target: str) -> None:
        one_token = replace(request.sampling, max_tokens=len(request.resumed) + 1)
        # The order of choices is decided here, so the scheduler is not told their parent.
        sequence = self._cache.open(replace(request, sampling=one_token, parent_id=""))
        hit = self._cache.hit_tokens(sequence)
        work_tokens = len(sequence.tokens) - hit
        # A request's choices line up behind each other, so that other requests come in between.
        sibling_dues = [
            handoff.sequence.due
            for handoff in (self.handoffs.values() if request.parent_id else ())
            if handoff.parent_id == request.parent_id
        ]
        start = max([self._scheduler.prompt_tokens_computed, *sibling_dues])
        sequence.due = start + _PATIENCE * work_tokens
        # It follows one that will compute half of its pages, or both would compute them.
        halfway = hit + work_tokens // 2
        if not sequence.scoring and (key := self._cache.key_after(sequence, halfway)):
            others = (handoff.sequence for handoff in self.handoffs.values())
            dues = [other.due for other in others if self._cache.key_after(other, halfway) == key]
            sequence.due = max(sequence.due, min(dues, default=0))
        self.handoffs[request.id] = Handoff(sequence, target, request.parent_id)

    def cancel(self, request_id: str) -> None:
        if handoff := self.handoffs.get(request_id):
            self._fire(handoff, Event.CANCEL)

    def receive(self, target: str, message: messages.ToSender) -> None:
        handoff = self.handoffs.get(message.request_id)
        if handoff is None:
            answer = messages.Failed if message.request_id in self._failed else messages.Drained
            self._port.send(target, answer(message.request_id))
        elif isinstance(message, messages.Grant):
            handoff.unsent = message.slots
            self._fire(handoff, Event.GRANT)
        else:
            self._fire(handoff, Event.ABORT)

    def link_lost(self, target: str) -> None:
        for handoff in [h for h in self.handoffs.values() if h.target == target]:
            self._fire(handoff, Event.LINK_LOST)

    def write_stalled(self, write: Write) -> None:
        """Gives up its handoff, and those that wait here for the pages that it may never free."""
        starved = () if self._scheduler.running else self._scheduler.waiting
        for request_id in {write.request_id: None, **dict.fromkeys(starved)}:
            self._fire(self.handoffs[request_id], Event.ABORT)

    def ask_ahead(self) -> None:
        """Reserves for the next two steps: enough to keep busy, without tying up decode's pages.

        What is asked of one decode worker counts against it alone, so a full one blocks no other.
        """
        self._mark_further_choices()
        handoffs = self.handoffs.values()
        full: set[str] = set()
        full_for_further_choices: set[str] = set()
        begun = [h for h in handoffs if h.state in (State.ASKED, State.COMPUTING)]
        queued = [h for h in handoffs if h.state is State.QUEUED]
        for handoff in sorted(queued, key=lambda h: h.sequence.due):
            blocked = full_for_further_choices if handoff.is_further_choice else full
            if handoff.target in blocked:
                continue
            if sum(map(handoff.waits_for_tokens, begun)) < 2 * self._scheduler.max_step_tokens:
                self._fire(handoff, Event.TURN)
                begun.append(handoff)
            else:
                blocked.add(handoff.target)
                full_for_further_choices.add(handoff.target)

    def complete(self, plan: ScheduledBatch, results: StepResults) -> None:
        """Scheduler.complete, with a push of every page that the step finished."""
        for chunk in plan:
            handoff = self.handoffs.get(chunk.request_id)
            if handoff and handoff.state is State.COMPUTING:
                self._push(handoff, chunk)
        for output in self._scheduler.complete(plan, results):
            handoff = self.handoffs[output.request_id]
            handoff.output = output
            self._fire(handoff, Event.SAMPLED if output.token else Event.ABORT)

    def write_ended(self, write: Write, size_bytes: int | None) -> None:
        """`size_bytes` is 0 if the write never began, and None if it failed on the way."""
        self._cache.release(write.sources)
        handoff = self.handoffs[write.request_id]
        handoff.writes_in_flight -= 1
        if not size_bytes:
            self._fire(handoff, Event.WRITE_FAILED if size_bytes is None else Event.ABORT)
            return
        self.bytes_sent += size_bytes
        self._port.send(write.target, messages.Pushed(write.request_id, size_bytes))
        self._check_quiet(handoff)

    def _mark_further_choices(self) -> None:
        seen: set[str] = set()
        for handoff in self.handoffs.values():
            if handoff.parent_id:
                handoff.is_further_choice = handoff.parent_id in seen
                seen.add(handoff.parent_id)

    def _push(self, handoff: Handoff, chunk: ScheduledSequence) -> None:
        finished = {s: self._cache.is_finished(s, chunk) for s in handoff.unsent}
        destinations = tuple(slot for slot in finished if finished[slot])
        if not destinations:
            return
        handoff.unsent = tuple(slot for slot in finished if not finished[slot])
        sources = tuple(s._replace(page=chunk.tables[s.group][s.place]) for s in destinations)
        self._cache.retain(sources)
        handoff.writes_in_flight += 1
        self._port.write(Write(chunk.request_id, handoff.target, sources, destinations))

    def _fire(self, handoff: Handoff, event: Event) -> None:
        handoff.state, *actions = TRANSITIONS[handoff.state, event]
        if handoff.state is State.CLOSED:
            del self.handoffs[handoff.request.id]
        for action in actions:
            action(self, handoff)
        self._check_quiet(handoff)

    def _check_quiet(self, handoff: Handoff) -> None:
        ending = (State.FLUSHING, State.DRAINING, State.FAILED)
        if handoff.state in ending and not handoff.writes_in_flight:
            self._fire(handoff, Event.QUIET)

    def _reserve(self, handoff: Handoff) -> None:
        self._port.send(handoff.target, messages.Reserve(handoff.request.id))

    def _compute(self, handoff: Handoff) -> None:
        self._scheduler.add_by_due(handoff.sequence)

    def _commit(self, handoff: Handoff) -> None:
        output = handoff.output
        assert output is not None and output.token is not None and not handoff.unsent
        commit = messages.Commit(output.request_id, output.token, output.cached_tokens)
        self._port.send(handoff.target, commit)
        self._port.done(handoff.request.id, committed=True)

    def _give_up(self, handoff: Handoff) -> None:
        self._scheduler.cancel(handoff.request.id)
        self._port.done(handoff.request.id, committed=False)

    def _say_drained(self, handoff: Handoff) -> None:
        self._port.send(handoff.target, messages.Drained(handoff.request.id))

    def _say_failed(self, handoff: Handoff) -> None:
        self._port.send(handoff.target, messages.Failed(handoff.request.id))
        self._failed.add(handoff.request.id)


S, E, A = State, Event, Sender
# The next state, then what to do. A pair that is not listed cannot happen, and raises.
# Once decode has been asked, only decode ends a handoff, so the router's CANCEL does nothing.
TRANSITIONS: dict[
    tuple[State, Event], tuple[State, *tuple[Callable[[Sender, Handoff], None], ...]]
] = {
    (S.QUEUED, E.TURN): (S.ASKED, A._reserve),
    (S.QUEUED, E.CANCEL): (S.CLOSED, A._give_up),
    (S.QUEUED, E.LINK_LOST): (S.CLOSED, A._give_up),
    (S.ASKED, E.GRANT): (S.COMPUTING, A._compute),
    (S.ASKED, E.ABORT): (S.DRAINING, A._give_up),
    (S.ASKED, E.LINK_LOST): (S.CLOSED, A._give_up),
    (S.COMPUTING, E.SAMPLED): (S.FLUSHING,),
    (S.FLUSHING, E.QUIET): (S.CLOSED, A._commit),
    (S.DRAINING, E.QUIET): (S.CLOSED, A._say_drained),
    (S.DRAINING, E.WRITE_FAILED): (S.FAILED, A._say_failed),
    (S.FAILED, E.WRITE_FAILED): (S.FAILED,),
    (S.FAILED, E.QUIET): (S.CLOSED,),
    **{(state, E.CANCEL): (state,) for state in S if state not in (S.QUEUED, S.CLOSED)},
    **{
        (state, event): (S.DRAINING, A._give_up)
        for state in (S.COMPUTING, S.FLUSHING)
        for event in (E.ABORT, E.LINK_LOST)
    },
    **{
        (state, E.WRITE_FAILED): (S.FAILED, A._give_up, A._say_failed)
        for state in (S.COMPUTING, S.FLUSHING)
    },
    **{
        (state, event): (state,)
        for state in (S.DRAINING, S.FAILED)
        for event in (E.ABORT, E.LINK_LOST)
    },
}
