"""Keeps the evidence of audited requests and of their replays, and sends it to their routers.

The evidence is each sampled token with the bits of its logprob, and a checksum of each full page
that the sequence holds when it ends. A replay is no open request: it adds to no load or timing,
gives its router no tokens, and does not hold up a drain.
"""

import asyncio
import struct
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace

from kvrelay.engine.batch import NO_TOKEN
from kvrelay.engine.cache.pages import NULL_PAGE, PageRef
from kvrelay.engine.connector import KvConnector
from kvrelay.engine.request import Finish, Output, Request
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.sequence import Sequence
from kvrelay.graph.cache_specs import StateGroup
from kvrelay.proto.v1 import inference_pb2, worker_pb2
from kvrelay.services.worker.checksums import PageChecksums
from kvrelay.services.worker.sessions import RouterSession


@dataclass(eq=False)
class _Run:
    """An audited request or a replay, from its submission until its evidence is sent."""

    request: Request
    session: RouterSession
    tokens: list[int] = field(default_factory=list)
    logprob_bits: list[int] = field(default_factory=list)
    has_ended: bool = False
    has_finished: bool = False  # It has ended by its own last token, and was not cancelled.

    def add(self, output: Output) -> None:
        self.has_finished = output.finish is not None
        if output.token:
            (bits,) = struct.unpack("<I", struct.pack("<f", output.token.logprob))
            self.tokens.append(output.token.id)
            self.logprob_bits.append(bits)
        elif output.finish is Finish.NOT_FINITE and not self.request.sampling.constraint:
            # A damaged page can make the logits NaN. Under a constraint the cause may instead be
            # a limit of the grammar's matcher, which a replay need not run into.
            self.tokens.append(NO_TOKEN)
            self.logprob_bits.append(0)
        else:
            self.has_finished = False


def with_logprobs(request: Request) -> Request:
    """Turns a request's logprobs on. A router passes on only wanted ones."""
    if request.sampling.logprobs is not None:
        return request
    return replace(request, sampling=replace(request.sampling, logprobs=0))


class EvidenceKeeper(KvConnector):
    """Follows each run that a router audits, and sends exactly one `Evidence` message for it."""

    def __init__(
        self,
        scheduler: Scheduler,
        checksums: PageChecksums,
        tasks: asyncio.TaskGroup,
        on_change: Callable[[], None],
    ) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._checksums = checksums
        self._tasks = tasks
        self._on_change = on_change
        self._runs: dict[str, _Run] = {}  # They are keyed by request id.
        scheduler.connectors.append(self)

    # The worker calls these.

    def watch(self, request: Request, session: RouterSession) -> None:
        self._runs[request.id] = _Run(request, session)

    def start_replay(self, request: Request, session: RouterSession) -> None:
        self.watch(request, session)
        self._scheduler.add(request)

    def cancel_replay(self, request_id: str) -> None:
        run = self._runs.get(request_id)
        if run and run.request.is_replay and not run.has_ended:
            del self._runs[request_id]
            self._scheduler.cancel(request_id)

    def end_session(self, session: RouterSession) -> None:
        for request_id, run in list(self._runs.items()):
            if run.session is session:
                self.cancel_replay(request_id)

    def note_output(self, output: Output) -> None:
        """Is shown each output on its way to a router."""
        if run := self._runs.get(output.request_id):
            run.add(output)

    def sweep(self, open_requests: Container[str]) -> None:
        """Answers for the requests that were closed before the scheduler had them."""
        for request_id, run in list(self._runs.items()):
            if not (run.request.is_replay or run.has_ended or request_id in open_requests):
                del self._runs[request_id]
                run.session.report().evidence.add(request_id=request_id)

    def hide_replays(self, status: inference_pb2.WorkerInfo) -> None:
        """Takes the replays out of the counts that autoscalers read, since they give way."""
        status.running -= len(self._replays_among(self._scheduler.running))
        status.waiting -= len(self._replays_among(self._scheduler.waiting))

    def usage_without_replays(self) -> float:
        """Returns how full the fullest pool is, if the replays' pages count as available."""
        replays = self._replays_among(self._scheduler.running)
        usages = []
        for group, pool in enumerate(self._cache.pools):
            held = {page for replay in replays for page in replay.page_tables[group]} - {NULL_PAGE}
            usages.append(1 - (pool.available + len(held)) / pool.total)
        return max(usages)

    def _replays_among(self, sequences: Mapping[str, Sequence]) -> list[Sequence]:
        replay_ids = (request_id for request_id, run in self._runs.items() if run.request.is_replay)
        return [sequences[request_id] for request_id in replay_ids if request_id in sequences]

    # The scheduler calls these two.

    def take_output(self, output: Output) -> bool:
        run = self._runs.get(output.request_id)
        if run is None or not run.request.is_replay:
            return False
        run.add(output)
        return True

    def sequence_ending(self, sequence: Sequence) -> None:
        run = self._runs.get(sequence.request_id)
        if run is None or run.has_ended:
            return
        run.has_ended = True
        pages = self._pages_to_compare(sequence)
        for ref in pages:
            self._cache.pools[ref.group].retain_for_copy(ref.page)
        evidence = worker_pb2.Evidence(
            request_id=sequence.request_id,
            page_groups=[ref.group for ref in pages],
            page_ends=[self._end_of(ref, sequence) for ref in pages],
        )
        # The task starts after the sequence's last output has been noted.
        self._tasks.create_task(self._send(run, evidence, pages, is_mixed=sequence.is_mixed))

    def _pages_to_compare(self, sequence: Sequence) -> list[PageRef]:
        is_unfilled = sequence.request_id in self._scheduler.loading
        if is_unfilled or sequence.is_mixed or not sequence.has_output:
            return []
        pages = self._cache.full_pages(sequence)
        if sequence.request_id in self._scheduler.paused:
            # Another request may go on from it, and change its state before that has been read.
            return [ref for ref in pages if not self._is_state(ref)]
        return pages

    def _is_state(self, page: PageRef) -> bool:
        return isinstance(self._cache.groups[page.group], StateGroup)

    def _end_of(self, page: PageRef, sequence: Sequence) -> int:
        """Returns the number of tokens from which a page's content follows."""
        if self._is_state(page):
            return sequence.num_computed_tokens
        return (page.table_index + 1) * self._cache.page_tokens

    async def _send(
        self, run: _Run, evidence: worker_pb2.Evidence, pages: list[PageRef], *, is_mixed: bool
    ) -> None:
        if pages:
            evidence.page_checksums.extend(await self._checksums.of(pages))
            for ref in reversed(pages):
                self._cache.pools[ref.group].release_after_copy(ref.page)
            self._on_change()
        del self._runs[run.request.id]
        is_cut_short = run.request.is_replay and not run.has_finished
        if not (is_mixed or is_cut_short):
            evidence.tokens.extend(run.tokens)
            evidence.logprob_bits.extend(run.logprob_bits)
        run.session.report().evidence.append(evidence)
