"""Chooses a request's workers by predicted cost, which is counted in prompt tokens.

A worker's cost is its load, less the part of the prompt that it need not compute. Pages that it
would load from a tier or fetch from another worker save less than those in its pool.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic

from kvrelay.directory.index import BlockIndex, Tier, TierIndex
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.services.router.routing.costs import is_worth_fetching
from kvrelay.services.router.routing.holdings import Holdings, RecentPlacements, listed_holdings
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
    # If it computes the prompt, each worker first fetches what it lacks from its holder.
    decode_holder: WorkerT | None = None
    prefill_holder: WorkerT | None = None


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
        hits = _Hits(held, soon_held, lenders)

        decode = self._cheapest(decoders, _DECODE_COSTS, hits, prompt_pages)
        decode.last_chosen = next(self._turns)
        if not prefillers:
            return RoutingDecision(decode, decode_holder=hits.holder_for(decode))

        alike = [worker for worker in prefillers if worker.arithmetic == decode.arithmetic]
        prefill = self._cheapest(alike or prefillers, _PREFILL_COSTS, hits, prompt_pages)
        prefill_tokens = prompt_length - int(PAGE_TOKENS * hits.saved_pages(prefill))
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
            decode_holder=hits.holder_for(decode) if max_local_prefill else None,
            prefill_holder=hits.holder_for(prefill),
        )

    def _cheapest(
        self, workers: Sequence[WorkerT], costs: _Costs, hits: "_Hits[WorkerT]", prompt_pages: int
    ) -> WorkerT:
        if self._round_robin:
            return min(workers, key=lambda worker: worker.last_chosen)
        small_hit_pages = prompt_pages // _SMALL_HIT_DIVISOR
        cost_per_load = costs.per_load
        saving_per_page = costs.per_uncached_token * PAGE_TOKENS
        # This loop runs over every worker for every request, so it avoids calls to min and max.
        best = workers[0]
        best_cost = math.inf
        for worker in workers:
            hit_pages = hits.saved_pages(worker)
            if hit_pages < small_hit_pages:
                hit_pages = small_hit_pages
            cost = worker.total_load * cost_per_load - hit_pages * saving_per_page
            if cost < best_cost or (cost == best_cost and worker.last_chosen < best.last_chosen):
                best = worker
                best_cost = cost
        return best


class _Hits(Generic[WorkerT]):
    """What each worker could have of one prompt without computing it."""

    def __init__(self, held: Holdings, soon_held: Holdings, lenders: Mapping[str, WorkerT]) -> None:
        self._held = held
        self._soon_held = soon_held
        self._lenders = lenders
        lent_pages = (count for worker_id, count in held.pages.items() if worker_id in lenders)
        self._fetchable_pages = max(lent_pages, default=0)

    def saved_pages(self, worker: WorkerT) -> float:
        """Returns the pages that it need not compute, less the cost of loading or fetching them."""
        own_pages = self._soon_held.pages.get(worker.id, 0)
        saved: float = own_pages
        if in_tiers := self._held.in_tiers.get(worker.id):
            saved -= in_tiers[Tier.HOST] * worker.rates.host_cost
            saved -= in_tiers[Tier.DISK] * worker.rates.disk_cost
        if own_pages < self._fetchable_pages and worker.can_fetch:
            saved += (self._fetchable_pages - own_pages) * (1 - worker.rates.peer_cost)
        return saved

    def holder_for(self, fetcher: WorkerT) -> WorkerT | None:
        """Returns the worker that it should fetch from, if any."""
        lacking_pages = self._fetchable_pages - self._held.pages.get(fetcher.id, 0)
        if lacking_pages <= 0 or not fetcher.can_fetch:
            return None
        holders = [
            self._lenders[worker_id]
            for worker_id, count in self._held.pages.items()
            if count == self._fetchable_pages and worker_id in self._lenders
        ]
        for holder in sorted(holders, key=partial(self._rank, fetcher)):
            tokens_on_disk = PAGE_TOKENS * min(lacking_pages, self._pages_on_disk(holder))
            tokens = PAGE_TOKENS * lacking_pages
            if is_worth_fetching(tokens, tokens_on_disk, fetcher.rates, holder.rates):
                return holder
        return None

    def _rank(self, fetcher: WorkerT, holder: WorkerT) -> tuple[bool, bool, bool, int, int]:
        """Orders holders of the same pages, with the best first.

        A prefill worker has computed its pages, so it also has the windows and the recurrent
        snapshots from within the prompt. A handoff gives a decode worker only those at the end.
        """
        return (
            holder.arithmetic != fetcher.arithmetic,
            holder.role != "prefill",
            holder.draining,
            self._pages_on_disk(holder),
            holder.total_load,
        )

    def _pages_on_disk(self, worker: WorkerT) -> int:
        in_tiers = self._held.in_tiers.get(worker.id)
        return in_tiers[Tier.DISK] if in_tiers else 0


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
