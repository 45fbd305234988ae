"""Schedules the probes of requests' grammars, so that cheap ones never wait for expensive ones.

A probe compiles a grammar in a child process, before any worker sees it. What a grammar costs
shows only then, so each is first given a few milliseconds. A grammar that needs more starts again
in the next tier, which has a larger allowance, and a queue and a process of its own.
"""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from kvrelay.errors import OverloadedError
from kvrelay.services.runtime.work_queue import Capacity, WorkQueue
from kvrelay.text.grammar_probe import CompileResult, GrammarSpec, ProbeServer

_REFUSAL = "Too many grammars are waiting to be compiled. Try again shortly."
_MAX_HELD_BYTES = 32 << 20  # the memory of the requests that wait in one tier
_CACHED_RESULTS = 128
_REGEX_COST = 64  # A character of a regex may take this many times as long as one of a schema.


@dataclass(frozen=True)
class Tier:
    """What a grammar may use in one round of probing."""

    cpu_s: float
    memory_mib: int
    max_waiting: int
    niceness: int


TIERS = (
    Tier(cpu_s=0.025, memory_mib=48, max_waiting=2048, niceness=0),
    Tier(cpu_s=0.25, memory_mib=80, max_waiting=1024, niceness=5),
    Tier(cpu_s=3, memory_mib=160, max_waiting=128, niceness=10),
)


@dataclass(frozen=True)
class ProbeResult:
    compiled: CompileResult
    tier: int  # the index of the first tier that had enough time and memory


@dataclass
class _SharedProbe:
    """A running probe. It is cancelled when the last request that waits for it has gone."""

    task: asyncio.Task[ProbeResult]
    waiting_requests: int = 0


class _TierQueue:
    """The queue and the child process of one tier."""

    def __init__(self, tier: Tier) -> None:
        capacity = Capacity(jobs=tier.max_waiting, held_bytes=_MAX_HELD_BYTES, refusal=_REFUSAL)
        self._queue = WorkQueue("grammar", capacity, niceness=tier.niceness)
        self._server = ProbeServer(cpu_s=tier.cpu_s, memory_bytes=tier.memory_mib << 20)

    async def probe(
        self, grammars: Sequence[GrammarSpec], cost: int, held_bytes: int
    ) -> CompileResult | None:
        """Returns None if the grammars need more time or memory than this tier allows."""
        work = partial(self._server.probe, grammars)
        future = self._queue.submit(work, cost=cost, held_bytes=held_bytes)
        return await asyncio.wrap_future(future)


class GrammarChecks:
    """Lets requests with the same grammars share one probe, and caches its result."""

    def __init__(self, tiers: Sequence[Tier] = TIERS) -> None:
        self._queues = [_TierQueue(tier) for tier in tiers]
        self._last_tier = tiers[-1]
        self._results = OrderedDict[bytes, ProbeResult]()  # least recently used first
        self._running: dict[bytes, _SharedProbe] = {}
        # A request that joins a running probe is in no queue, so its memory is bounded here.
        self._joined_bytes = 0

    async def check(self, grammars: Sequence[GrammarSpec], held_bytes: int) -> ProbeResult:
        """Probes one request's grammars. `held_bytes` is the request's memory without them."""
        held_bytes += sum(len(grammar.body) for grammar in grammars)
        digest = hashlib.sha256(repr(grammars).encode()).digest()
        if digest in self._results:
            self._results.move_to_end(digest)
            return self._results[digest]

        if digest in self._running:
            if self._joined_bytes > _MAX_HELD_BYTES:
                raise OverloadedError(_REFUSAL)
            joined_bytes = held_bytes
        else:
            task = asyncio.create_task(self._probe_tier_by_tier(digest, grammars, held_bytes))
            self._running[digest] = _SharedProbe(task)
            joined_bytes = 0

        probe = self._running[digest]
        probe.waiting_requests += 1
        self._joined_bytes += joined_bytes
        try:
            return await asyncio.shield(probe.task)
        finally:
            self._joined_bytes -= joined_bytes
            probe.waiting_requests -= 1
            if not probe.waiting_requests:
                del self._running[digest]
                probe.task.cancel()

    async def _probe_tier_by_tier(
        self, digest: bytes, grammars: Sequence[GrammarSpec], held_bytes: int
    ) -> ProbeResult:
        cost = _estimate_cost(grammars[-1])
        for tier_index, queue in enumerate(self._queues):
            compiled = await queue.probe(grammars, cost, held_bytes)
            if compiled is not None:
                result = ProbeResult(compiled, tier_index)
                self._cache(digest, result)
                return result
        last = self._last_tier
        problem = (
            f"{grammars[-1].description} cannot be enforced: it takes more than "
            f"{last.memory_mib} MiB or more than {last.cpu_s:g} s to compile."
        )
        return ProbeResult(CompileResult(problem), tier=len(self._queues))

    def _cache(self, digest: bytes, result: ProbeResult) -> None:
        self._results[digest] = result
        if len(self._results) > _CACHED_RESULTS:
            self._results.popitem(last=False)


def _estimate_cost(grammar: GrammarSpec) -> int:
    body = grammar.body
    may_have_regex = grammar.is_ebnf or body.startswith("start: /") or '"pattern' in body
    return len(body) * (_REGEX_COST if may_have_regex else 1)
