"""The receiving side of a handoff: a transition table, with no I/O and no clock.

Granted pages carry a reference for the writer. Only the writer's own word (Commit or Drained), a
fence or its confirmed exit ends that reference. A timeout never does: nothing cancels a NIXL write,
and a stalled writer would wake up and overwrite another request's context.

Each link has an epoch, and a window of its own onto the pools. A fenced writer still sees its
writes succeed, so a window is fenced only after its link has ended, when no commit can follow.

A handoff brings either a prompt that is computed elsewhere, or cached pages for the fetcher. Both
follow the one table, and differ only in who chooses the pages and who is told of the end.
"""

import itertools
from collections import Counter, abc
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from kvrelay.engine.cache.pages import PageRef
from kvrelay.engine.connector import KvConnector
from kvrelay.engine.request import Finish, Output, Request
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.sequence import Sequence
from kvrelay.kvtransfer import messages

# A request fails once quarantine has left too few pages for it for this long.
SHUT_OUT_TIMEOUT_S = 10.0


class State(Enum):
    EXPECTED = auto()  # The router has announced the request, or the fetcher has asked.
    QUEUED = auto()  # The sender has asked for pages, and it is not yet their turn.
    WRITING = auto()  # The pages are granted.
    DRAINING = auto()  # The handoff is aborted, and the sender has yet to answer.
    QUARANTINED = auto()  # No answer is expected, and the pages are held.
    CLOSED = auto()


class Event(Enum):
    RESERVE = auto()
    ROOM = auto()
    COMMIT = auto()
    DRAINED = auto()
    CANCEL = auto()
    SHUT_OUT = auto()  # Quarantine leaves too few pages for the request.
    UNSURE = auto()  # The link broke, a write failed, or an abort went unanswered.
    CUT_OFF = auto()  # The writer is fenced or has exited.


_EVENT_OF_MESSAGE: dict[type, Event] = {
    messages.Reserve: Event.RESERVE,
    messages.Offer: Event.RESERVE,
    messages.Commit: Event.COMMIT,
    messages.Delivered: Event.COMMIT,
    messages.Drained: Event.DRAINED,
    messages.Failed: Event.UNSURE,
}


class FetchListener(Protocol):
    """Is told how a fetch's handoff goes, until the listener cancels it."""

    def offered(self, fetch_id: str, positions: abc.Sequence[abc.Sequence[int]]) -> None: ...

    def delivered(self, fetch_id: str, num_pages: int, mixed: abc.Iterable[int]) -> None: ...

    def lost(self, fetch_id: str) -> None: ...


@dataclass(eq=False)
class Handoff:
    id: str
    writer: str  # This is the id of the sending worker.
    # Exactly one of these two is set.
    sequence: Sequence | None = None
    listener: FetchListener | None = None
    state: State = State.EXPECTED
    granted: tuple[PageRef, ...] = ()
    epoch: int | None = None  # This is the epoch of the link that the grant went out on.
    aborted_at_s: float | None = None
    last_message: messages.ToReceiver | None = None


class ReceiverIo(Protocol):
    """What the receiver needs from the world around it."""

    def send(self, writer: str, message: messages.ToSender) -> None:
        """Sends a message, or drops it if there is no link."""

    def deliver(self, output: Output) -> None:
        """Passes an output to its request's router."""

    def abandon(self, request_id: str) -> None:
        """Tells the router to try again, because no KV will come. The request is forgotten here."""

    def quarantined(self, writer: str, epoch: int) -> None:
        """Is told that pages of this epoch are in quarantine. Ends its link if it can be fenced."""


class Receiver(KvConnector):
    """Grants pages to senders, and gives each sequence to the scheduler once its KV is there."""

    def __init__(self, scheduler: Scheduler, io: ReceiverIo, drain_timeout_s: float) -> None:
        """An abort that is not answered within `drain_timeout_s` puts its pages in quarantine."""
        self.handoffs: dict[str, Handoff] = {}  # They are keyed by their ids.
        self.bytes_received = 0  # These are prompts' bytes.
        self.bytes_fetched = 0
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._io = io
        self._drain_timeout_s = drain_timeout_s
        self._epochs = itertools.count(1)
        self._epoch_of_writer: dict[str, int] = {}  # It has only the writers that are linked now.
        self._writers_of_other_arithmetic: set[str] = set()
        self._queued: dict[Sequence, Handoff] = {}
        self._being_written: set[Sequence] = set()
        self._shut_out_since_s: dict[str, float] = {}
        scheduler.connectors.append(self)

    # The scheduler calls these two.

    def awaiting_pages(self) -> abc.Collection[Sequence]:
        return self._queued.keys()

    def receiving(self) -> abc.Collection[Sequence]:
        return self._being_written

    # The receiving component calls these.

    def expect(self, request: Request, writer: str, max_local_tokens: int) -> bool:
        """Returns False if the prompt is computed here instead.

        That happens if the prefix cache lacks no more than `max_local_tokens` of it.
        """
        sequence = self._scheduler.new_sequence(request)
        if max_local_tokens:
            missing_tokens = len(sequence.tokens) - self._cache.hit_tokens(sequence)
            if missing_tokens <= max_local_tokens:
                self._scheduler.enqueue(sequence)
                return False
        self.handoffs[request.id] = Handoff(request.id, writer, sequence)
        return True

    def expect_offer(self, fetch_id: str, writer: str, listener: FetchListener) -> None:
        self.handoffs[fetch_id] = Handoff(fetch_id, writer, listener=listener)

    def grant_offered(self, fetch_id: str, pages: abc.Sequence[PageRef]) -> None:
        """Lets a fetch's writer fill pages that the caller holds."""
        handoff = self.handoffs[fetch_id]
        handoff.granted = tuple(pages)
        self._fire(handoff, Event.ROOM)

    def cancel(self, request_id: str) -> None:
        """The request must still be open: not cancelled, finished or given back."""
        if handoff := self.handoffs.get(request_id):
            self._fire(handoff, Event.CANCEL)

    def receive(self, writer: str, message: messages.ToReceiver) -> None:
        handoff = self.handoffs.get(message.request_id)
        if isinstance(message, messages.Pushed):
            # A write of an earlier epoch went to a fenced window, and not to the pools.
            if handoff and handoff.epoch == self._epoch_of_writer[writer]:
                self._count_bytes(handoff, message.size_bytes)
        elif handoff and handoff.writer == writer:
            handoff.last_message = message
            self._fire(handoff, _EVENT_OF_MESSAGE[type(message)])
        elif isinstance(message, messages.Reserve | messages.Offer):
            self._io.send(writer, messages.Abort(message.request_id))

    def link_opened(self, writer: str, *, has_same_arithmetic: bool = True) -> int:
        """Asks again about what the last link left in quarantine. Returns the new link's epoch."""
        epoch = next(self._epochs)
        self._epoch_of_writer[writer] = epoch
        if not has_same_arithmetic:
            self._writers_of_other_arithmetic.add(writer)
        for handoff in self._handoffs_from(writer):
            if handoff.state is State.QUARANTINED:
                self._abort(handoff)
        return epoch

    def link_lost(self, writer: str) -> None:
        del self._epoch_of_writer[writer]
        self._writers_of_other_arithmetic.discard(writer)
        for handoff in self._handoffs_from(writer):
            self._fire(handoff, Event.UNSURE)

    def cut_off(self, epoch: int) -> None:
        """Frees the quarantined pages of an ended link.

        Its fence, or its writer's exit, must lie so far back that the last bytes have landed.
        """
        for handoff in self._handoffs_of_epoch(epoch):
            self._fire(handoff, Event.CUT_OFF)

    def pages_held_for(self, epoch: int) -> int:
        """Counts the pages that were granted on a link, and that its writer may still touch."""
        return sum(len(handoff.granted) for handoff in self._handoffs_of_epoch(epoch))

    def quarantined_pages(self) -> Counter[int]:
        """Counts, by cache group, the pages that a writer which does not answer may still touch."""
        handoffs = self.handoffs.values()
        return _pages_by_group(each for each in handoffs if each.state is State.QUARANTINED)

    def pages_at_risk(self) -> Counter[int]:
        """Counts, by cache group, the pages that would be in quarantine if every holder stalled."""
        return _pages_by_group(
            each
            for each in self.handoffs.values()
            if each.listener or each.state is State.QUARANTINED
        )

    def tick(self, now_s: float) -> None:
        self._quarantine_unanswered(now_s)
        self._fail_shut_out(now_s)

    def grant_pending(self) -> None:
        """Grants pages in order while there is room, in turn with the scheduler's own queue."""
        while sequence := self._next_in_line():
            handoff = self._queued[sequence]
            if self._cache.is_shut_out(sequence):
                # It moves to the scheduler's queue, where it holds up nobody while it waits.
                self._fire(handoff, Event.SHUT_OUT)
                continue
            granted = self._scheduler.reserve(sequence)
            if granted is not None:
                handoff.granted = tuple(granted)
                self._fire(handoff, Event.ROOM)
            elif not self._scheduler.make_way_for(sequence):
                return

    def _next_in_line(self) -> Sequence | None:
        """Returns None if no prompt is queued, or if one of the scheduler's sequences is first."""
        oldest = next(iter(self._queued), None)
        if oldest is None or self._cache.is_shut_out(oldest):
            return oldest
        first = self._scheduler.next_in_line()
        return first if first in self._queued else None

    def _count_bytes(self, handoff: Handoff, size_bytes: int) -> None:
        if handoff.listener:
            self.bytes_fetched += size_bytes
        else:
            self.bytes_received += size_bytes

    def _quarantine_unanswered(self, now_s: float) -> None:
        for handoff in list(self.handoffs.values()):
            if handoff.state is not State.DRAINING:
                continue
            if handoff.aborted_at_s is None:
                handoff.aborted_at_s = now_s
            elif now_s - handoff.aborted_at_s >= self._drain_timeout_s:
                self._fire(handoff, Event.UNSURE)

    def _fail_shut_out(self, now_s: float) -> None:
        self._shut_out_since_s = {
            request_id: self._shut_out_since_s.get(request_id, now_s)
            for request_id, sequence in self._scheduler.waiting.items()
            if self._cache.is_shut_out(sequence)
        }
        for request_id, since_s in self._shut_out_since_s.items():
            is_overdue = now_s - since_s >= SHUT_OUT_TIMEOUT_S
            if is_overdue and (output := self._scheduler.fail(request_id, Finish.NO_ROOM)):
                self._io.deliver(output)

    def _handoffs_from(self, writer: str) -> list[Handoff]:
        return [handoff for handoff in self.handoffs.values() if handoff.writer == writer]

    def _handoffs_of_epoch(self, epoch: int) -> list[Handoff]:
        return [handoff for handoff in self.handoffs.values() if handoff.epoch == epoch]

    def _fire(self, handoff: Handoff, event: Event) -> None:
        handoff.state, *actions = TRANSITIONS[handoff.state, event]
        if handoff.sequence and handoff.state is State.QUEUED:
            self._queued[handoff.sequence] = handoff
        elif handoff.sequence:
            self._queued.pop(handoff.sequence, None)
        if handoff.state is State.CLOSED:
            del self.handoffs[handoff.id]
        for action in actions:
            action(self, handoff)

    # These are the actions of the transition table.

    def _pass_on_offer(self, handoff: Handoff) -> None:
        if handoff.listener:
            assert isinstance(handoff.last_message, messages.Offer)
            handoff.listener.offered(handoff.id, handoff.last_message.positions)

    def _grant(self, handoff: Handoff) -> None:
        handoff.epoch = self._epoch_of_writer[handoff.writer]
        self._cache.retain(handoff.granted)  # These references are the writer's.
        if handoff.sequence:
            self._being_written.add(handoff.sequence)
        self._io.send(handoff.writer, messages.Grant(handoff.id, handoff.granted))

    def _adopt(self, handoff: Handoff) -> None:
        commit = handoff.last_message
        has_other_arithmetic = handoff.writer in self._writers_of_other_arithmetic
        if handoff.listener:
            assert isinstance(commit, messages.Delivered)
            mixed = range(commit.num_pages) if has_other_arithmetic else commit.mixed
            handoff.listener.delivered(handoff.id, commit.num_pages, mixed)
            return
        sequence = handoff.sequence
        assert sequence is not None and isinstance(commit, messages.Commit)
        self._being_written.remove(sequence)
        sequence.is_mixed |= commit.is_mixed or has_other_arithmetic
        self._io.deliver(self._scheduler.adopt(sequence, commit.token, commit.cached_tokens))

    def _abort(self, handoff: Handoff) -> None:
        self._io.send(handoff.writer, messages.Abort(handoff.id))

    def _vacate(self, handoff: Handoff) -> None:
        """Ends a prompt's references to its pages. The writer's references remain."""
        if handoff.sequence:
            self._being_written.remove(handoff.sequence)
            self._cache.free(handoff.sequence)

    def _compute_here(self, handoff: Handoff) -> None:
        assert handoff.sequence is not None
        self._scheduler.add(handoff.sequence.request)

    def _abandon(self, handoff: Handoff) -> None:
        if handoff.listener:
            handoff.listener.lost(handoff.id)
        else:
            self._io.abandon(handoff.id)

    def _quarantine(self, handoff: Handoff) -> None:
        assert handoff.epoch is not None
        for ref in handoff.granted:
            self._cache.pools[ref.group].quarantined.add(ref.page)
        self._io.quarantined(handoff.writer, handoff.epoch)

    def _unpin(self, handoff: Handoff) -> None:
        """Ends the writer's references to the granted pages."""
        for ref in handoff.granted:
            self._cache.pools[ref.group].quarantined.discard(ref.page)
        self._cache.release(handoff.granted)


def _pages_by_group(handoffs: abc.Iterable[Handoff]) -> Counter[int]:
    return Counter(ref.group for handoff in handoffs for ref in handoff.granted)


Action = abc.Callable[[Receiver, Handoff], None]

# Each entry gives the next state, and then what to do. A pair that is not listed cannot happen, and
# raises.
TRANSITIONS: dict[tuple[State, Event], tuple[State, *tuple[Action, ...]]] = {
    (State.EXPECTED, Event.RESERVE): (State.QUEUED, Receiver._pass_on_offer),
    (State.EXPECTED, Event.CANCEL): (State.CLOSED,),
    (State.EXPECTED, Event.UNSURE): (State.CLOSED, Receiver._abandon),
    (State.QUEUED, Event.ROOM): (State.WRITING, Receiver._grant),
    (State.QUEUED, Event.CANCEL): (State.CLOSED, Receiver._abort),
    (State.QUEUED, Event.SHUT_OUT): (State.CLOSED, Receiver._abort, Receiver._compute_here),
    (State.QUEUED, Event.UNSURE): (State.CLOSED, Receiver._abandon),
    (State.WRITING, Event.COMMIT): (State.CLOSED, Receiver._unpin, Receiver._adopt),
    (State.WRITING, Event.DRAINED): (
        State.CLOSED,
        Receiver._unpin,
        Receiver._vacate,
        Receiver._abandon,
    ),
    (State.WRITING, Event.CANCEL): (State.DRAINING, Receiver._abort, Receiver._vacate),
    (State.WRITING, Event.UNSURE): (
        State.QUARANTINED,
        Receiver._vacate,
        Receiver._quarantine,
        Receiver._abandon,
    ),
    (State.DRAINING, Event.COMMIT): (State.CLOSED, Receiver._unpin),
    (State.DRAINING, Event.DRAINED): (State.CLOSED, Receiver._unpin),
    (State.DRAINING, Event.UNSURE): (State.QUARANTINED, Receiver._quarantine),
    (State.QUARANTINED, Event.COMMIT): (State.CLOSED, Receiver._unpin),
    (State.QUARANTINED, Event.DRAINED): (State.CLOSED, Receiver._unpin),
    (State.QUARANTINED, Event.CUT_OFF): (State.CLOSED, Receiver._unpin),
    (State.QUARANTINED, Event.UNSURE): (State.QUARANTINED,),
}
