"""Chooses a request's workers by predicted cost, which is counted in prompt tokens.

A worker's cost is its load, less the part of the prompt that it need not compute. Pages that it
would load from a tier or fetch from another worker save less than those in its pool.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic

from kvrelay.directory.index import BlockIndex, TierIndex
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.services.router.routing.hits import Hits
from kvrelay.services.router.routing.holdings import RecentPlacements, listed_holdings
from kvrelay.services.router.routing.requests import Holders
from kvrelay.services.router.routing.worker_state import WorkerState, WorkerT

# A cache hit on less than an eighth of a prompt is ignored. Otherwise a short opening that all
# prompts share would send every one of them to the first worker that cached it.
_SMALL_HIT_DIVISOR = 8
_SHORT_PREFILL_TOKENS = 128  # A decode worker's streams hardly notice a prefill this short.


@dataclass(frozen=True)
class _Costs:
    """What the workers of one role are compared by."""

    per_load: int
    per_uncached_token: int


_DECODE_COSTS = _Costs(per_load=256, per_uncached_token=1)  # Its load is in open requests.
# Computing a token again costs more than waiting for one: it also delays every request behind it,
# and pushes another token out of the cache.
_PREFILL_COSTS = _Costs(per_load=1, per_uncached_token=8)


@dataclass(frozen=True)
class RoutingDecision(Generic[WorkerT]):
    """The workers for one attempt.

    Only the decode worker knows for certain what it has cached, so it has the last word. It does
    without the prefill worker if it lacks no more than `max_local_prefill` tokens of the prompt.
    """

    decode: WorkerT
    prefill: WorkerT | None = None
    prefill_tokens: int = 0  # the prefill worker's expected work, with its loads and fetches
    max_local_prefill: int = 0
    decode_holders: Holders[WorkerT] = field(default_factory=Holders)
    prefill_holders: Holders[WorkerT] = field(default_factory=Holders)


class Placer:
    """Picks the cheapest worker of each role, among those that the dispatcher offers."""

    def __init__(
        self,
        directory_index: BlockIndex,
        tier_index: TierIndex,
        *,
        always_disaggregate: bool,
        round_robin: bool,
    ) -> None:
        self.recent = RecentPlacements()  # the pages that workers are known to have got
        # These are the pages that prefill workers are going to compute. They draw the prompts that
        # share them to the same worker, but cannot be fetched yet.
        self.expected = RecentPlacements()
        self._directory_index = directory_index
        self._tier_index = tier_index
        self._always_disaggregate = always_disaggregate
        self._round_robin = round_robin
        self._turns = itertools.count(1)

    def forget(self, worker_id: str) -> None:
        self.recent.forget(worker_id)
        self.expected.forget(worker_id)

    def expire(self, before_s: float) -> None:
        self.recent.expire(before_s)
        self.expected.expire(before_s)

    def place(
        self,
        prompt_length: int,
        block_hashes: Sequence[bytes],
        decoders: Sequence[WorkerT],
        prefillers: Sequence[WorkerT],
        lenders: Mapping[str, WorkerT],
        now_s: float,
    ) -> RoutingDecision[WorkerT]:
        """`lenders` are the workers that pages may be fetched from, by id."""
        prompt_pages = (prompt_length - 1) // PAGE_TOKENS  # The last token is always computed.
        block_hashes = block_hashes[:prompt_pages]
        held = listed_holdings(self._directory_index, self._tier_index, block_hashes)
        held = held.including(self.recent.prefix_pages(block_hashes))
        soon_held = held.including(self.expected.prefix_pages(block_hashes))
        hits = Hits(held, soon_held, lenders)

        decode = self._cheapest(decoders, _DECODE_COSTS, hits, prompt_pages)
        decode.last_chosen = next(self._turns)
        if not prefillers:
            return RoutingDecision(decode, decode_holders=hits.holders_for(decode))

        alike = [worker for worker in prefillers if worker.arithmetic == decode.arithmetic]
        prefill = self._cheapest(alike or prefillers, _PREFILL_COSTS, hits, prompt_pages)
        (saved_pages,) = hits.saved_pages([prefill])
        prefill_tokens = prompt_length - int(PAGE_TOKENS * saved_pages)
        max_local_prefill = 0
        if not self._always_disaggregate:
            max_local_prefill = _max_local_prefill(prompt_length, decode, prefill, prefill_tokens)
        lacking_tokens = prompt_length - PAGE_TOKENS * held.pages.get(decode.id, 0)
        if lacking_tokens > max_local_prefill:  # A handoff is to be expected.
            prefill.last_chosen = next(self._turns)
            self.expected.add(prefill, block_hashes, now_s)
        return RoutingDecision(
            decode,
            prefill,
            prefill_tokens,
            max_local_prefill,
            decode_holders=hits.holders_for(decode) if max_local_prefill else Holders(),
            prefill_holders=hits.holders_for(prefill),
        )

    def _cheapest(
        self, workers: Sequence[WorkerT], costs: _Costs, hits: Hits[WorkerT], prompt_pages: int
    ) -> WorkerT:
        if self._round_robin:
            return min(workers, key=lambda worker: worker.last_chosen)
        small_hit_pages = prompt_pages // _SMALL_HIT_DIVISOR
        cost_per_load = costs.per_load
        saving_per_page = costs.per_uncached_token * PAGE_TOKENS
        # This loop runs over every worker for every request, so it avoids calls to min and max.
        best = workers[0]
        best_cost = math.inf
        for worker, hit_pages in zip(workers, hits.saved_pages(workers), strict=True):
            if hit_pages < small_hit_pages:
                hit_pages = small_hit_pages
            cost = worker.total_load * cost_per_load - hit_pages * saving_per_page
            if cost < best_cost or (cost == best_cost and worker.last_chosen < best.last_chosen):
                best = worker
                best_cost = cost
        return best


def _max_local_prefill(
    prompt_length: int, decode: WorkerState, prefill: WorkerState, prefill_tokens: int
) -> int:
    """Returns the most tokens that the decode worker should compute instead of the prefill worker.

    A busy decode worker takes a prompt only if it has cached at least half, and the rest is short
    or at most half of what the prefill worker would compute. An idle one has no stream to stall,
    so it also takes whatever it would finish sooner.
    """
    small_remainder = max(_SHORT_PREFILL_TOKENS, prefill_tokens // 2)
    limit_when_busy = min(prompt_length // 2, small_remainder)
    if decode.total_load:
        return limit_when_busy
    prefill_backlog = prefill.total_load + prefill_tokens
    finishes_sooner = min(prompt_length, prefill_backlog - 1)
    return max(limit_when_busy, finishes_sooner)
