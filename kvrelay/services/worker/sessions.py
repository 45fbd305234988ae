"""A worker's sessions with routers, and the requests that are open in each."""

import asyncio
from collections.abc import AsyncIterator, Callable
from itertools import compress

from kvrelay.engine.request import Output, StepOutputs, Token
from kvrelay.proto.v1 import worker_pb2
from kvrelay.services.telemetry.stopwatch import Stopwatch
from kvrelay.services.worker import wire


class RouterSession:
    """One router's call to this worker. Iterating over it gives the reports to send."""

    def __init__(self, router_id: str) -> None:
        self.router_id = router_id
        self.load: dict[str, int] = {}  # This has the load that each open request adds.
        # This is why the router refuses this worker. It is empty if the router accepts the worker,
        # and None until the router has said either.
        self.refusal: str | None = None
        self._report = worker_pb2.Report()
        # These are the requests that have a detailed output in the next message.
        self._detailed: set[str] = set()
        self._has_news = asyncio.Event()

    def report(self) -> worker_pb2.Report:
        """Returns the next message. All that is added before the event loop turns goes together."""
        self._has_news.set()
        return self._report

    def add_tokens(self, request_ids: list[str], token_ids: list[int]) -> None:
        """Adds plain tokens to the next message, each after all that its request has had so far."""
        report = self.report()
        if self._detailed.isdisjoint(request_ids):
            report.request_ids.extend(request_ids)
            report.token_ids.extend(token_ids)
            return
        # A router reads plain tokens first, so these would overtake an earlier step's outputs.
        for request_id, token_id in zip(request_ids, token_ids, strict=True):
            if request_id in self._detailed:
                self.add_output(Output(request_id, Token(token_id), finish=None, cached_tokens=0))
            else:
                report.request_ids.append(request_id)
                report.token_ids.append(token_id)

    def add_output(self, output: Output) -> None:
        self._detailed.add(output.request_id)
        self.report().outputs.append(wire.encode_output(output))

    async def __aiter__(self) -> AsyncIterator[worker_pb2.Report]:
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            report = self._report
            self._report = worker_pb2.Report()
            self._detailed.clear()
            yield report


class OpenRequests:
    """The requests that a worker owes an answer for, and the router that each came from.

    A request may be closed at any time by a cancellation. Whatever is said of it then is dropped.
    """

    def __init__(
        self,
        stopwatch: Stopwatch,
        on_close: Callable[[], None],
        on_output: Callable[[Output], None] = lambda output: None,
    ) -> None:
        """`on_output` is shown each output that goes to a router, but for plain tokens."""
        self._session_of: dict[str, RouterSession] = {}
        self._stopwatch = stopwatch
        self._on_close = on_close
        self._on_output = on_output

    def __len__(self) -> int:
        return len(self._session_of)

    def __contains__(self, request_id: object) -> bool:
        return request_id in self._session_of

    def open(self, request_id: str, session: RouterSession, load: int) -> None:
        self._session_of[request_id] = session
        session.load[request_id] = load
        self._stopwatch.open(request_id)

    def close(self, request_id: str) -> RouterSession | None:
        """Returns the request's session, or None if the request was closed already."""
        session = self._session_of.pop(request_id, None)
        if session:
            del session.load[request_id]
            self._stopwatch.close(request_id)
            self._on_close()
        return session

    def deliver_step(self, outputs: StepOutputs) -> None:
        """Sends each of a step's outputs to the router of its request."""
        sessions = list(map(self._session_of.get, outputs.request_ids))
        distinct_sessions = set(sessions)
        for session in filter(None, distinct_sessions):
            request_ids = outputs.request_ids
            token_ids = outputs.token_ids
            if len(distinct_sessions) > 1:
                is_its_own = [each is session for each in sessions]
                request_ids = list(compress(request_ids, is_its_own))
                token_ids = list(compress(token_ids, is_its_own))
            session.add_tokens(request_ids, token_ids)
        for output in outputs.detailed:
            self.deliver(output)

    def deliver(self, output: Output) -> None:
        """Sends an output to its router. A request's last output closes it."""
        session = self._session_of.get(output.request_id)
        if session is None:
            return
        self._on_output(output)
        session.add_output(output)
        if timing := self._stopwatch.take(output.request_id):
            session.report().timings.append(timing)
        if output.finish:
            self.close(output.request_id)

    def report_paused(self, request_id: str) -> None:
        """The request stays open, and so keeps a draining worker up, until it is cancelled."""
        if session := self._session_of.get(request_id):
            session.report().paused.append(request_id)

    def release(self, request_id: str) -> None:
        """Closes a request whose KV this worker has handed off."""
        if session := self.close(request_id):
            session.report().released.append(request_id)

    def abandon(self, request_id: str) -> None:
        """Closes a request whose handoff has failed. Its router tries again."""
        if session := self.close(request_id):
            session.report().abandoned.append(request_id)
