"""Chooses a request's workers by predicted cost, which is counted in prompt tokens.

A worker's cost is its load, less the part of the prompt that it already has in its prefix cache.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from kvrelay.directory.index import BlockIndex
from kvrelay.graph.cache_specs import PAGE_TOKENS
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
    prefill_tokens: int = 0  # how many the prefill worker is expected to compute
    max_local_prefill: int = 0


class Placer:
    """Picks the cheapest worker of each role, among those that the dispatcher offers."""

    def __init__(
        self, directory_index: BlockIndex, *, always_disaggregate: bool, round_robin: bool
    ) -> None:
        self.recent = RecentPlacements()
        self._directory_index = directory_index
        self._always_disaggregate = always_disaggregate
        self._round_robin = round_robin
        self._turns = itertools.count(1)

    def place(
        self,
        prompt_length: int,
        block_hashes: Sequence[bytes],
        decoders: Sequence[WorkerT],
        prefillers: Sequence[WorkerT],
        now_s: float,
    ) -> RoutingDecision[WorkerT]:
        prompt_pages = (prompt_length - 1) // PAGE_TOKENS  # The last token is always computed.
        block_hashes = block_hashes[:prompt_pages]
        cached_pages = self._cached_pages(block_hashes)

        def uncached_tokens(worker: WorkerT) -> int:
            return prompt_length - PAGE_TOKENS * cached_pages.get(worker.id, 0)

        decode = self._cheapest(decoders, _DECODE_COSTS, cached_pages, prompt_pages)
        decode.last_chosen = next(self._turns)
        if not prefillers:
            return RoutingDecision(decode)

        alike = [worker for worker in prefillers if worker.arithmetic == decode.arithmetic]
        prefill = self._cheapest(alike or prefillers, _PREFILL_COSTS, cached_pages, prompt_pages)
        prefill_tokens = uncached_tokens(prefill)
        max_local_prefill = 0
        if not self._always_disaggregate:
            max_local_prefill = _max_local_prefill(prompt_length, decode, prefill, prefill_tokens)
        expects_handoff = uncached_tokens(decode) > max_local_prefill
        if expects_handoff:
            prefill.last_chosen = next(self._turns)
            self.recent.add(prefill, block_hashes, now_s)
        return RoutingDecision(decode, prefill, prefill_tokens, max_local_prefill)

    def _cached_pages(self, block_hashes: Sequence[bytes]) -> dict[str, int]:
        """Returns how many of the prompt's first pages each worker is believed to have."""
        pages = self._directory_index.prefix_pages(block_hashes)
        for worker_id, count in self.recent.prefix_pages(block_hashes).items():
            pages[worker_id] = max(count, pages.get(worker_id, 0))
        return pages

    def _cheapest(
        self,
        workers: Sequence[WorkerT],
        costs: _Costs,
        cached_pages: Mapping[str, int],
        prompt_pages: int,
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
            hit_pages = cached_pages.get(worker.id, 0)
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


class RecentPlacements:
    """The pages that this router has lately sent to each worker, up to the size of its cache.

    They stand in for the directory, which lags behind, and which a cluster may not have.
    """

    def __init__(self) -> None:
        self._index = BlockIndex()
        # For each worker, this holds when each block hash was placed, with the oldest first.
        self._placed_at_s: dict[str, OrderedDict[bytes, float]] = {}

    def __len__(self) -> int:
        return len(self._index)

    def prefix_pages(self, block_hashes: Sequence[bytes]) -> dict[str, int]:
        return self._index.prefix_pages(block_hashes)

    def add(self, worker: WorkerState, block_hashes: Sequence[bytes], now_s: float) -> None:
        block_hashes = block_hashes[: worker.cache_pages]
        placed_at_s = self._placed_at_s.setdefault(worker.id, OrderedDict())
        # In this order a prefix outlasts its continuations, as it does in the worker's cache.
        for block_hash in reversed(block_hashes):
            placed_at_s[block_hash] = now_s
            placed_at_s.move_to_end(block_hash)
        self._index.add(worker.id, block_hashes)
        excess = len(placed_at_s) - worker.cache_pages
        if excess > 0:
            self._drop_oldest(worker.id, excess)

    def expire(self, before_s: float) -> None:
        for worker_id, placed_at_s in list(self._placed_at_s.items()):
            expired = itertools.takewhile(lambda at_s: at_s < before_s, placed_at_s.values())
            self._drop_oldest(worker_id, len(list(expired)))
            if not placed_at_s:
                self.forget(worker_id)

    def forget(self, worker_id: str) -> None:
        self._placed_at_s.pop(worker_id, None)
        self._index.forget(worker_id)

    def _drop_oldest(self, worker_id: str, count: int) -> None:
        placed_at_s = self._placed_at_s[worker_id]
        oldest = [placed_at_s.popitem(last=False)[0] for _ in range(count)]
        self._index.remove(worker_id, oldest)
