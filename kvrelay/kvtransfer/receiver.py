"""The decode worker's side of a handoff: a transition table, with no I/O and no clock.

Granted pages carry a reference for the writer. Only the writer's own word (Commit or Drained), a
fence or its confirmed exit ends that reference. A timeout never does: nothing cancels a NIXL write,
and a stalled writer would wake up and overwrite another request's context.

Each link has an epoch, and a window of its own onto the pools. A fenced writer still sees its
writes succeed, so a window is fenced only after its link has ended, when no commit can follow.
"""

import itertools
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.engine.request import Finish, Output, Request
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.sequence import Sequence
from kvrelay.kvtransfer import messages

SHUT_OUT_TIMEOUT_S = 10.0


class State(Enum):
    EXPECTED = auto()  # the router has announced it
    QUEUED = auto()  # prefill has asked, and there is no room yet
    WRITING = auto()
    DRAINING = auto()  # aborted, and prefill has yet to answer
    QUARANTINED = auto()  # no answer is expected
    CLOSED = auto()


class Event(Enum):
    RESERVE = auto()
    ROOM = auto()
    COMMIT = auto()
    DRAINED = auto()
    CANCEL = auto()
    SHUT_OUT = auto()  # quarantine leaves too few pages for it
    UNSURE = auto()  # the link broke, a write failed, or an abort went unanswered
    CUT_OFF = auto()  # the writer is fenced or has exited


@dataclass(eq=False)
class Handoff:
    sequence: Sequence
    writer: str
    state: State = State.EXPECTED
    slots: tuple[PageRef, ...] = ()
    epoch: int | None = None  # of the link that the grant went out on
    aborted_at_s: float | None = None
    commit: messages.Commit | None = None


class Port(Protocol):
    """The receiver's way out."""

    def send(self, writer: str, message: messages.ToSender) -> None:
        """Dropped if there is no link."""

    def deliver(self, output: Output) -> None: ...

    def landed(self, slots: abc.Sequence[PageRef]) -> None:
        """These pages are complete, and steps are about to read them."""

    def give_back(self, request_id: str) -> None:
        """No KV will come, and the request is forgotten here. Its router tries again."""

    def distrust(self, writer: str, epoch: int) -> None:
        """Pages of this epoch are now in quarantine. If it can be fenced, its link is to end."""


class Receiver:
    def __init__(self, scheduler: Scheduler, port: Port, drain_timeout_s: float) -> None:
        self.handoffs: dict[str, Handoff] = {}
        self.bytes_received = 0
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._port = port
        self._drain_timeout_s = drain_timeout_s
        self._epochs = itertools.count(1)
        self._epoch_of: dict[str, int] = {}  # by linked writer
        self._queue: dict[Sequence, Handoff] = {}
        scheduler.asking = self._queue.keys()
        self._shut_out_since_s: dict[str, float] = {}

    def expect(self, request: Request, writer: str, keep_tokens: int) -> bool:
        """Returns False if so little is missing that the prompt is computed here instead."""
        sequence = self._cache.open(request)
        if keep_tokens and len(sequence.tokens) - self._cache.hit_tokens(sequence) <= keep_tokens:
            self._scheduler.add(request)
            return False
        self.handoffs[request.id] = Handoff(sequence, writer)
        return True

    def cancel(self, request_id: str) -> None:
        """Only for a request that is still open: not cancelled, finished or given back."""
        self._scheduler.cancel(request_id)
        if handoff := self.handoffs.get(request_id):
            self._fire(handoff, Event.CANCEL)

    def receive(self, writer: str, message: messages.ToReceiver) -> None:
        handoff = self.handoffs.get(message.request_id)
        if isinstance(message, messages.Pushed):
            if handoff and handoff.epoch == self._epoch_of[writer]:  # or it went to a fenced window
                self.bytes_received += message.size_bytes
        elif handoff and handoff.writer == writer:
            if isinstance(message, messages.Commit):
                handoff.commit = message
            self._fire(handoff, _EVENTS[type(message)])
        elif isinstance(message, messages.Reserve):
            self._port.send(writer, messages.Abort(message.request_id))

    def link_opened(self, writer: str) -> int:
        """Asks again about what the last link left open. Returns the new link's epoch."""
        self._epoch_of[writer] = next(self._epochs)
        for handoff in self._from(writer):
            if handoff.state is State.QUARANTINED:
                self._abort(handoff)
        return self._epoch_of[writer]

    def link_lost(self, writer: str) -> None:
        del self._epoch_of[writer]
        for handoff in self._from(writer):
            self._fire(handoff, Event.UNSURE)

    def cut_off(self, epoch: int) -> None:
        """A link has ended, and a fence or its writer's exit lies so far back that its last bytes
        have landed.
        """
        for handoff in [h for h in self.handoffs.values() if h.epoch == epoch]:
            self._fire(handoff, Event.CUT_OFF)

    def tick(self, now_s: float) -> None:
        for handoff in [h for h in self.handoffs.values() if h.state is State.DRAINING]:
            if handoff.aborted_at_s is None:
                handoff.aborted_at_s = now_s
            elif now_s - handoff.aborted_at_s >= self._drain_timeout_s:
                self._fire(handoff, Event.UNSURE)
        self._fail_shut_out(now_s)

    def grant_pending(self) -> None:
        """Grants in order while there is room, taking turns with the requests that wait here."""
        scheduler = self._scheduler
        while self._queue:
            oldest = next(iter(self._queue))
            first = oldest if self._cache.is_shut_out(oldest) else scheduler.next_in_line()
            if first not in self._queue:
                return
            handoff = self._queue[first]
            if self._cache.is_shut_out(first):
                self._fire(handoff, Event.SHUT_OUT)  # to wait where it holds up nobody
                continue
            slots = None
            if scheduler.has_free_seat:
                slots = self._cache.reserve(first, scheduler.spare_pages + len(scheduler.arriving))
            if slots is None:
                if scheduler.make_way_for(first):
                    continue
                return
            handoff.slots = tuple(slots)
            self._fire(handoff, Event.ROOM)

    def _fail_shut_out(self, now_s: float) -> None:
        self._shut_out_since_s = {
            request_id: self._shut_out_since_s.get(request_id, now_s)
            for request_id, sequence in self._scheduler.waiting.items()
            if self._cache.is_shut_out(sequence)
        }
        for request_id, since_s in self._shut_out_since_s.items():
            if now_s - since_s >= SHUT_OUT_TIMEOUT_S:
                self._scheduler.cancel(request_id)
                self._port.deliver(Output(request_id, None, Finish.NO_ROOM, 0))

    def _from(self, writer: str) -> list[Handoff]:
        return [handoff for handoff in self.handoffs.values() if handoff.writer == writer]

    def _fire(self, handoff: Handoff, event: Event) -> None:
        handoff.state, *actions = TRANSITIONS[handoff.state, event]
        if handoff.state is State.QUEUED:
            self._queue[handoff.sequence] = handoff
        else:
            self._queue.pop(handoff.sequence, None)
        if handoff.state is State.CLOSED:
            del self.handoffs[handoff.sequence.request.id]
        for action in actions:
            action(self, handoff)

    def _grant(self, handoff: Handoff) -> None:
        handoff.epoch = self._epoch_of[handoff.writer]
        self._cache.retain(handoff.slots)
        self._scheduler.arriving.add(handoff.sequence)
        self._port.send(handoff.writer, messages.Grant(handoff.sequence.request.id, handoff.slots))

    def _adopt(self, handoff: Handoff) -> None:
        assert handoff.commit is not None
        self._port.landed(handoff.slots)
        self._scheduler.arriving.remove(handoff.sequence)
        token, cached_tokens = handoff.commit.token, handoff.commit.cached_tokens
        self._port.deliver(self._scheduler.adopt(handoff.sequence, token, cached_tokens))

    def _abort(self, handoff: Handoff) -> None:
        self._port.send(handoff.writer, messages.Abort(handoff.sequence.request.id))

    def _vacate(self, handoff: Handoff) -> None:
        """Ends the request's references. The writer's remain."""
        self._scheduler.arriving.remove(handoff.sequence)
        self._cache.close(handoff.sequence)

    def _compute_here(self, handoff: Handoff) -> None:
        self._scheduler.add(handoff.sequence.request)

    def _give_back(self, handoff: Handoff) -> None:
        self._port.give_back(handoff.sequence.request.id)

    def _quarantine(self, handoff: Handoff) -> None:
        assert handoff.epoch is not None
        for slot in handoff.slots:
            self._cache.pools[slot.group].quarantined.add(slot.page)
        self._port.distrust(handoff.writer, handoff.epoch)

    def _unpin(self, handoff: Handoff) -> None:
        for slot in handoff.slots:
            self._cache.pools[slot.group].quarantined.discard(slot.page)
        self._cache.release(handoff.slots)


_EVENTS: dict[type, Event] = {
    messages.Reserve: Event.RESERVE,
    messages.Commit: Event.COMMIT,
    messages.Drained: Event.DRAINED,
    messages.Failed: Event.UNSURE,
}

S, E, R = State, Event, Receiver
# The next state, then what to do. A pair that is not listed cannot happen, and raises.
TRANSITIONS: dict[
    tuple[State, Event], tuple[State, *tuple[Callable[[Receiver, Handoff], None], ...]]
] = {
    (S.EXPECTED, E.RESERVE): (S.QUEUED,),
    (S.EXPECTED, E.CANCEL): (S.CLOSED,),
    (S.EXPECTED, E.UNSURE): (S.CLOSED, R._give_back),
    (S.QUEUED, E.ROOM): (S.WRITING, R._grant),
    (S.QUEUED, E.CANCEL): (S.CLOSED, R._abort),
    (S.QUEUED, E.SHUT_OUT): (S.CLOSED, R._abort, R._compute_here),
    (S.QUEUED, E.UNSURE): (S.CLOSED, R._give_back),
    (S.WRITING, E.COMMIT): (S.CLOSED, R._unpin, R._adopt),
    (S.WRITING, E.DRAINED): (S.CLOSED, R._unpin, R._vacate, R._give_back),
    (S.WRITING, E.CANCEL): (S.DRAINING, R._abort, R._vacate),
    (S.WRITING, E.UNSURE): (S.QUARANTINED, R._vacate, R._quarantine, R._give_back),
    (S.DRAINING, E.COMMIT): (S.CLOSED, R._unpin),
    (S.DRAINING, E.DRAINED): (S.CLOSED, R._unpin),
    (S.DRAINING, E.UNSURE): (S.QUARANTINED, R._quarantine),
    (S.QUARANTINED, E.COMMIT): (S.CLOSED, R._unpin),
    (S.QUARANTINED, E.DRAINED): (S.CLOSED, R._unpin),
    (S.QUARANTINED, E.CUT_OFF): (S.CLOSED, R._unpin),
    (S.QUARANTINED, E.UNSURE): (S.QUARANTINED,),
}
