"""The sending side of a handoff: a transition table, with no I/O and no clock.

A request takes no page here until the receiver has granted its own. Each write holds a reference
to its source pages until it ends, whatever has become of the request.

A handoff sends either a prompt that is computed here, or cached pages that another worker fetches.
Both follow the one table. `turns.py` says when a prompt asks for pages, and `pieces.py` which pages
a fetch sends next.
"""

import zlib
from collections import abc
from dataclasses import replace
from enum import Enum, auto
from typing import Protocol

from kvrelay.engine.batch import ScheduledBatch, ScheduledSequence
from kvrelay.engine.cache.pages import PageRef
from kvrelay.engine.connector import KvConnector
from kvrelay.engine.request import Output, Request
from kvrelay.engine.scheduler import Scheduler
from kvrelay.kvtransfer import messages
from kvrelay.kvtransfer.outgoing import FetchHandoff, Handoff, PromptHandoff, State, Write
from kvrelay.kvtransfer.pieces import PieceLender
from kvrelay.kvtransfer.turns import next_to_ask


class Event(Enum):
    TURN = auto()
    GRANT = auto()
    ALL_PUSHED = auto()  # The first token is sampled, or a fetch has no further piece.
    QUIET = auto()  # No write is in flight.
    WRITE_FAILED = auto()
    CANCEL = auto()  # The router has cancelled the request.
    ABORT = auto()  # The receiver has aborted it, or there can be no commit.
    LINK_LOST = auto()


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
        self._lender = PieceLender(scheduler, self._push_piece)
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

    def fetches(self) -> list[FetchHandoff]:
        return [each for each in self.handoffs.values() if isinstance(each, FetchHandoff)]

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
        handoff = self.handoffs[write.request_id]
        if isinstance(handoff, FetchHandoff):
            self._lender.take_back(handoff)
            self.bytes_lent += size_bytes or 0
        else:
            self._cache.release(write.sources)
            self.bytes_sent += size_bytes or 0
        handoff.writes_in_flight -= 1
        if size_bytes is None:
            self._fire(handoff, Event.WRITE_FAILED)
        elif size_bytes == 0:
            self._fire(handoff, Event.ABORT)
        else:
            self._io.send(write.target, messages.Pushed(write.request_id, size_bytes))
            self._check_quiet(handoff)

    def write_stalled(self, write: Write) -> None:
        """Gives up the write's handoff. Its pages are held until it ends, or is fenced."""
        stalled = self.handoffs[write.request_id]
        if isinstance(stalled, FetchHandoff):
            self._lender.quarantine(stalled)
            self._fire(stalled, Event.ABORT)
            return
        # The prompts that wait for pages which it may never free are given up too.
        starved = self._scheduler.starved_requests()
        self._fire(stalled, Event.ABORT)
        for request_id in starved:
            if handoff := self.handoffs.get(request_id):
                self._fire(handoff, Event.ABORT)

    def piece_fenced(self, piece: Write) -> None:
        """Frees the pages of a stalled piece, because its write can no longer read the pools."""
        handoff = self.handoffs.get(piece.request_id)
        if isinstance(handoff, FetchHandoff):
            self._lender.take_back(handoff)

    def ask_ahead(self) -> None:
        """Starts whatever has its turn now. It must be called after every change."""
        if not self.handoffs:
            return
        for handoff in next_to_ask(self.prompts(), self._scheduler.max_step_tokens):
            self._fire(handoff, Event.TURN)
        self._lender.lend_next(self.fetches())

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
        self._write(handoff, Write(handoff.id, handoff.target, sources, tuple(destinations)))

    def _push_piece(self, handoff: FetchHandoff) -> None:
        """Without a piece, the fetch ends with the pages that have been pushed so far."""
        piece = handoff.piece
        if piece:
            destinations = handoff.unsent[: len(piece)]
            handoff.unsent = handoff.unsent[len(piece) :]
            handoff.num_pushed += len(piece)
            write = Write(handoff.id, handoff.target, piece, destinations, is_piece=True)
            self._write(handoff, write)
        if not piece or not handoff.unsent:
            self._fire(handoff, Event.ALL_PUSHED)

    def _write(self, handoff: Handoff, write: Write) -> None:
        handoff.writes_in_flight += 1
        self._io.write(write)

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
            positions = self._lender.positions_held(handoff.block_hashes)
            self._io.send(handoff.target, messages.Offer(handoff.id, positions))
        else:
            self._io.send(handoff.target, messages.Reserve(handoff.id))

    def _compute(self, handoff: Handoff) -> None:
        if isinstance(handoff, PromptHandoff):
            self._scheduler.enqueue(handoff.sequence)

    def _commit(self, handoff: Handoff) -> None:
        self._io.send(handoff.target, handoff.commit())
        self._io.done(handoff.id, committed=True)

    def _give_up(self, handoff: Handoff) -> None:
        self._scheduler.cancel(handoff.id)
        self._io.done(handoff.id, committed=False)

    def _say_drained(self, handoff: Handoff) -> None:
        self._io.send(handoff.target, messages.Drained(handoff.id))

    def _say_failed(self, handoff: Handoff) -> None:
        self._io.send(handoff.target, messages.Failed(handoff.id))
        self._failed.add(handoff.id)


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
