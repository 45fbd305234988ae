"""Sends a request to its workers, follows it until it ends, and moves it when they fail.

Decode hears first. Prefill is told only once decode expects the handoff, so a reservation can
never overtake its request. Every failure has one cure: cancel the attempt, and make another from
the tokens that have been delivered.
"""

import logging
from collections.abc import Sequence

from kvrelay.directory.index import BlockIndex
from kvrelay.errors import DeadlineError, OverloadedError, UnavailableError
from kvrelay.options.faults import RoutingOptions
from kvrelay.proto.v1 import generation_pb2, inference_pb2, worker_pb2
from kvrelay.services.router.fleet import Fleet
from kvrelay.services.router.flight import Attempt, Flight
from kvrelay.services.router.model import ServedModel
from kvrelay.services.router.peer import Peer
from kvrelay.services.router.placement import Placer
from kvrelay.services.router.readers import Readers

_DIRECTORY_LAG_S = 10.0  # a queued prompt is listed only once it has been computed
_MAX_FAILED_HANDOFFS = 2  # then decode computes the prompt
# Requests that have lost this many workers start again one at a time, each until it has yielded a
# few tokens. So one that kills workers is found out, and does not take its neighbours with it.
_SUSPECT_LOSSES = 2
_TRIAL_TOKENS = 8

logger = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, fleet: Fleet, options: RoutingOptions) -> None:
        self._fleet, self._options = fleet, options
        self._placer = Placer(
            fleet.directory.blocks if fleet.directory else BlockIndex(),
            always_disaggregate=options.disaggregate == "always",
            round_robin=options.placement == "round-robin",
        )
        self._flights: dict[Flight, None] = {}  # the oldest first
        self._attempts: dict[str, Flight] = {}
        self._unplaced: dict[Flight, float] = {}  # with the time since when no worker fits
        self._queued: set[Flight] = set()  # those that have had no token yet
        self._on_trial: Flight | None = None
        self._counts = inference_pb2.RequestCounts()
        self.readers = Readers(options.reader_timeout)
        fleet.listener = self

    def launch(self, request: generation_pb2.Request, model: ServedModel) -> Flight:
        if not self._fleet.expects(model):
            raise UnavailableError("The decode worker for this request has just been lost.")
        limit = self._options.max_queued_requests * max(1, len(self._fleet.ready("decode")))
        if len(self._queued) >= limit:
            raise OverloadedError(
                f"{len(self._queued)} requests are waiting already, which is this server's limit "
                "(--max-queued-requests). Try again shortly."
            )
        flight = Flight(request, model, self._fleet.now_s)
        self._flights[flight], self._unplaced[flight] = None, self._fleet.now_s
        self._queued.add(flight)
        self._place(flight)
        return flight

    def land(self, flight: Flight, *, cancel: bool = True) -> None:
        """Ends a flight, and its work on the workers. Does nothing the second time."""
        self._end_attempt(flight, cancel=cancel)
        self._flights.pop(flight, None)
        self._unplaced.pop(flight, None)
        self._queued.discard(flight)

    def count_refusal(self) -> None:
        """For one that reaches the client. A refused launch may yet be tried again."""
        self._counts.refused += 1

    def counts(self) -> inference_pb2.RequestCounts:
        self._counts.open, self._counts.queued = len(self._flights), len(self._queued)
        return self._counts

    def awaits_decoder(self) -> bool:
        return bool(self._unplaced)

    def on_change(self) -> None:
        for flight in list(self._unplaced):
            self._place(flight)

    def on_tick(self) -> None:
        now_s, directory = self._fleet.now_s, self._fleet.directory
        if directory and directory.connected:
            self._placer.recent.expire(now_s - _DIRECTORY_LAG_S)
        self._counts.timed_out += self.readers.end_stalled(now_s)
        for flight in list(self._flights):
            if reason := self._overdue(flight, now_s):
                self._counts.timed_out += 1
                self._fail(flight, DeadlineError(reason))
        self.on_change()

    def on_report(self, report: worker_pb2.Report) -> None:
        for request_id in report.expecting:
            if flight := self._attempts.get(request_id):
                self._tell_prefill(flight.attempt)
        for request_id in report.released:
            if flight := self._attempts.get(request_id):
                self._end_prefill(flight.attempt)
        for timing in report.timings:
            if flight := self._attempts.get(timing.request_id):
                flight.timeline.timing = timing
        for output in report.outputs:
            if flight := self._attempts.get(output.request_id):
                self._on_output(flight, output)
        for request_id in report.abandoned:
            if flight := self._attempts.get(request_id):
                self._retry_handoff(flight)
                self._place(flight)

    def on_loss(self, peer: Peer) -> None:
        """Its requests are placed again at the change that follows."""
        self._placer.recent.forget(peer.id)
        hit = [
            f for f in self._flights if f.attempt and peer in (f.attempt.decode, f.attempt.prefill)
        ]
        blamed = set() if peer.draining else {self._on_trial} if self._on_trial in hit else set(hit)
        for flight in hit:
            flight.losses += flight in blamed
            if flight.losses > self._options.max_migrations:
                message = (
                    f"{peer.id} was lost while it served this request ({peer.problem}), and "
                    f"--max-migrations is {self._options.max_migrations}."
                )
                self._fail(flight, UnavailableError(message))
            elif peer.role == "prefill":
                self._retry_handoff(flight)
            else:
                self._migrate(flight)
        if hit:
            logger.info("Moving %d requests from %s", len(hit), peer.id)

    def _place(self, flight: Flight) -> None:
        fleet, tokens = self._fleet, len(flight.tokens)
        length = len(flight.request.prompt) + flight.request.sampling.max_tokens
        decoders = [peer for peer in fleet.ready("decode") if length <= peer.max_tokens]
        if not (decoders and fleet.expects(flight.model)):
            self._wait_for_decoder(flight)
            return
        suspect, self._unplaced[flight] = flight.losses >= _SUSPECT_LOSSES, fleet.now_s
        if suspect and self._on_trial:
            return
        prefillers = [peer for peer in fleet.ready("prefill") if tokens <= peer.max_tokens]
        if flight.failed_on:
            decoders = _without(decoders, flight.failed_on) or decoders
            retry = flight.failed_handoffs < _MAX_FAILED_HANDOFFS
            prefillers = _without(prefillers, flight.failed_on) if retry else []
        placed = self._placer.place(tokens, flight.keys(tokens), decoders, prefillers, fleet.now_s)

        del self._unplaced[flight]
        self._on_trial = flight if suspect else self._on_trial
        request, decode, prefill = flight.rest(), placed.decode, placed.prefill
        flight.attempt = Attempt(request, decode, prefill, placed.prefill_tokens)
        self._attempts[request.id] = flight
        decode.load += 1
        if prefill:
            prefill.load += placed.prefill_tokens
        submit = worker_pb2.Submit(
            request=request,
            peer_id=prefill.id if prefill else "",
            keep_tokens=placed.keep_tokens,
            load=1,
        )
        decode.commands.put(worker_pb2.Command(submit=submit))

    def _wait_for_decoder(self, flight: Flight) -> None:
        fleet, patience_s = self._fleet, self._options.recovery_timeout
        if not fleet.expects(flight.model) or fleet.now_s - self._unplaced[flight] >= patience_s:
            message = (
                "No decode worker is left for this request, and none came within "
                f"{patience_s:g} s (--recovery-timeout)."
            )
            self._fail(flight, UnavailableError(message))

    def _tell_prefill(self, attempt: Attempt | None) -> None:
        if attempt and attempt.prefill:
            attempt.prefill_told = True
            submit = worker_pb2.Submit(
                request=attempt.request,
                peer_id=attempt.decode.id,
                peer_address=attempt.decode.address,
                load=attempt.prefill_tokens,
            )
            attempt.prefill.commands.put(worker_pb2.Command(submit=submit))

    def _on_output(self, flight: Flight, output: generation_pb2.Output) -> None:
        attempt, now_s = flight.attempt, self._fleet.now_s
        assert attempt is not None
        if output.may_pass and attempt.decode.id not in flight.failed_on:
            flight.failed_on.append(attempt.decode.id)
            self._migrate(flight)
            self._place(flight)
            return
        flight.deliver(output, now_s)
        flight.timeline.note(output, attempt.decode.id)
        attempt.tokens += 1
        ends = output.finish_reason or output.error
        if attempt.tokens == 1 or ends:  # decode holds the prompt now, or the whole turn
            self._end_prefill(attempt)
            self._queued.discard(flight)
            self._placer.recent.note(attempt.decode, flight.keys(len(flight.tokens) - 1), now_s)
        if ends:
            self.land(flight, cancel=False)
        elif self._on_trial is flight and attempt.tokens >= _TRIAL_TOKENS:
            self._on_trial = None
            self.on_change()

    def _migrate(self, flight: Flight) -> None:
        self._counts.migrations += 1
        self._end_attempt(flight, cancel=True)
        self._unplaced[flight] = self._fleet.now_s

    def _retry_handoff(self, flight: Flight) -> None:
        assert flight.attempt is not None
        if prefill := flight.attempt.prefill:
            flight.failed_on.append(prefill.id)
        flight.failed_handoffs += 1
        self._counts.prefill_retries += 1
        self._end_attempt(flight, cancel=True)
        self._unplaced[flight] = self._fleet.now_s

    def _overdue(self, flight: Flight, now_s: float) -> str:
        options = self._options
        if now_s - flight.advanced_at_s > options.queue_timeout:
            return f"No token came for {options.queue_timeout:g} s (--queue-timeout)."
        if options.request_timeout and now_s - flight.launched_at_s > options.request_timeout:
            return f"The request took over {options.request_timeout:g} s (--request-timeout)."
        return ""

    def _fail(self, flight: Flight, error: Exception) -> None:
        self.land(flight)
        flight.outputs.put_nowait(error)

    def _end_attempt(self, flight: Flight, *, cancel: bool) -> None:
        if (attempt := flight.attempt) is None:
            return
        flight.attempt = None
        del self._attempts[attempt.request.id]
        if self._on_trial is flight:
            self._on_trial = None
        attempt.decode.load -= 1
        if cancel:
            command = worker_pb2.Command(cancel=attempt.request.id)
            attempt.decode.commands.put(command)
            if attempt.prefill and attempt.prefill_told:
                attempt.prefill.commands.put(command)
        self._end_prefill(attempt)

    def _end_prefill(self, attempt: Attempt | None) -> None:
        if attempt and attempt.prefill:
            attempt.prefill.load -= attempt.prefill_tokens
            attempt.prefill = None


def _without(peers: Sequence[Peer], ids: Sequence[str]) -> list[Peer]:
    return [peer for peer in peers if peer.id not in ids]
