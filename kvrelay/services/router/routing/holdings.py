"""Estimates how much of a prompt each worker holds, and in which of its tiers."""

import itertools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvrelay.directory.index import BlockIndex, Tier, TierIndex
from kvrelay.services.router.routing.worker_state import WorkerState

# This bounds a router's memory for each worker, since without a directory no placement expires.
_MOST_RECENT_TIER_PAGES = 1 << 17


@dataclass
class Holdings:
    """Who holds one prompt's first pages. Both fields are by worker id, and leave out zeros."""

    pages: dict[str, int]  # how many it holds, in its pool and its tiers together
    in_tiers: Mapping[str, Counter[Tier]] = field(default_factory=dict)  # how many it must load

    def including(self, pages: Mapping[str, int]) -> "Holdings":
        """Returns the holdings with what else is known. Any further pages count as in the pool."""
        longer = {
            worker_id: count
            for worker_id, count in pages.items()
            if count > self.pages.get(worker_id, 0)
        }
        return Holdings(self.pages | longer, self.in_tiers) if longer else self


def listed_holdings(pools: BlockIndex, tiers: TierIndex, block_hashes: Sequence[bytes]) -> Holdings:
    """Returns what the directory says. A prefix may be spread over a worker's tiers."""
    if not tiers.has_listings:
        return Holdings(pools.prefix_pages(block_hashes))
    pages: dict[str, int] = {}
    in_tiers = defaultdict[str, Counter[Tier]](Counter)
    matching: set[str] = set()  # the workers with every page so far
    matched = 0
    # Neighbouring pages mostly have the same holders, so those are looked at once for each run.
    holders = zip(
        map(pools.holder_bits, block_hashes), map(tiers.holder_bits, block_hashes), strict=True
    )
    for (pool_bits, tier_bits), run in itertools.groupby(holders):
        in_pool = set(pools.workers_in(pool_bits))
        tier_of = tiers.fastest_tiers(tier_bits)
        holding = in_pool.union(tier_of)
        pages |= dict.fromkeys(matching - holding, matched)
        matching = matching & holding if matched else holding
        if not matching:
            break
        run_pages = len(list(run))
        matched += run_pages
        for worker_id in matching - in_pool:
            in_tiers[worker_id][tier_of[worker_id]] += run_pages
    return Holdings(pages | dict.fromkeys(matching, matched), dict(in_tiers))


class RecentPlacements:
    """The pages that this router has lately sent to each worker, up to the size of its caches.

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
        capacity = max(worker.cache_pages, min(worker.tier_pages, _MOST_RECENT_TIER_PAGES))
        block_hashes = block_hashes[:capacity]
        placed_at_s = self._placed_at_s.setdefault(worker.id, OrderedDict())
        # In this order a prefix outlasts its continuations, as it does in the worker's cache.
        for block_hash in reversed(block_hashes):
            placed_at_s[block_hash] = now_s
            placed_at_s.move_to_end(block_hash)
        self._index.add(worker.id, block_hashes)
        excess = len(placed_at_s) - capacity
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
