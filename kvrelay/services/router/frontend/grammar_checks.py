"""Decides when each request's grammars are tried, so that cheap ones never wait for expensive ones.

What a grammar costs shows only when it is compiled. So each is first given a few milliseconds.
One that needs more starts again in the next tier, which has a queue and a process of its own.
"""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from kvrelay.errors import OverloadedError
from kvrelay.services.runtime.work_queue import Capacity, WorkQueue
from kvrelay.text.grammar_probe import Candidate, TrialServer, Verdict

_REFUSAL = "Too many grammars are waiting to be compiled. Try again shortly."
_HELD_BYTES = 32 << 20  # of the requests that wait in one tier
_REMEMBERED_VERDICTS = 128
_PATTERN_COST = 64  # a character of a regex may take this many times longer than one of a schema


@dataclass(frozen=True)
class Tier:
    cpu_s: float
    memory_mib: int
    waiting: int
    niceness: int


TIERS = (
    Tier(cpu_s=0.025, memory_mib=48, waiting=2048, niceness=0),
    Tier(cpu_s=0.25, memory_mib=80, waiting=1024, niceness=5),
    Tier(cpu_s=3, memory_mib=160, waiting=128, niceness=10),
)


@dataclass(frozen=True)
class ProbeResult:
    verdict: Verdict
    tier: int  # the first that had enough time and memory


@dataclass
class _SharedProbe:
    task: asyncio.Task[ProbeResult]
    requests: int = 0


class GrammarChecks:
    """Requests with the same grammars share one trial, and later ones get its verdict."""

    def __init__(self, tiers: Sequence[Tier] = TIERS) -> None:
        self._tiers = tiers
        self._servers = [TrialServer(tier.cpu_s, tier.memory_mib << 20) for tier in tiers]
        self._queues = [
            WorkQueue("grammar", Capacity(t.waiting, _HELD_BYTES, _REFUSAL), niceness=t.niceness)
            for t in tiers
        ]
        self._remembered = OrderedDict[bytes, ProbeResult]()
        self._running: dict[bytes, _SharedProbe] = {}
        self._sharers_bytes = 0  # held by requests that wait for another's trial

    async def check(self, candidates: Sequence[Candidate], held_bytes: int) -> ProbeResult:
        """`held_bytes` is the memory of the waiting request, without its grammars."""
        held_bytes += sum(len(candidate.body) for candidate in candidates)
        key = hashlib.sha256(repr(candidates).encode()).digest()
        if checked := self._remembered.get(key):
            self._remembered.move_to_end(key)
            return checked
        if probe := self._running.get(key):
            if self._sharers_bytes > _HELD_BYTES:
                raise OverloadedError(_REFUSAL)
            sharer_bytes = held_bytes
        else:
            task = asyncio.create_task(self._climb(key, candidates, held_bytes))
            probe = self._running[key] = _SharedProbe(task)
            sharer_bytes = 0
        probe.requests += 1
        self._sharers_bytes += sharer_bytes
        try:
            return await asyncio.shield(probe.task)
        finally:
            self._sharers_bytes -= sharer_bytes
            probe.requests -= 1
            if not probe.requests:
                del self._running[key]
                probe.task.cancel()

    async def _climb(
        self, key: bytes, candidates: Sequence[Candidate], held_bytes: int
    ) -> ProbeResult:
        cost = _guess_cost(candidates[-1])
        for tier, (queue, server) in enumerate(zip(self._queues, self._servers, strict=True)):
            judging = queue.submit(partial(server.judge, candidates), cost, held_bytes)
            if verdict := await asyncio.wrap_future(judging):
                checked = self._remembered[key] = ProbeResult(verdict, tier)
                if len(self._remembered) > _REMEMBERED_VERDICTS:
                    self._remembered.popitem(last=False)
                return checked
        last = self._tiers[-1]
        problem = (
            f"{candidates[-1].what} cannot be enforced: it takes more than {last.memory_mib} MiB "
            f"or more than {last.cpu_s:g} s to compile."
        )
        return ProbeResult(Verdict(problem), len(self._tiers))


def _guess_cost(candidate: Candidate) -> int:
    body = candidate.body
    has_patterns = candidate.is_ebnf or body.startswith("start: /") or '"pattern' in body
    return len(body) * (_PATTERN_COST if has_patterns else 1)
