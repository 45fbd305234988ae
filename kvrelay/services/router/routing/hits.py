"""Works out what each worker could have of one prompt without computing it, and from whom."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Generic

from kvrelay.directory.index import Tier
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.services.router.routing.costs import is_worth_fetching
from kvrelay.services.router.routing.holdings import Holdings
from kvrelay.services.router.routing.requests import Holder, Holders
from kvrelay.services.router.routing.worker_state import WorkerT

# Every worker may hold a common opening, so only this many of the longest holders are compared.
_MOST_HOLDERS_COMPARED = 16


class Hits(Generic[WorkerT]):
    """One prompt's hits on every worker, in its pool, in its tiers and on its peers."""

    def __init__(self, held: Holdings, soon_held: Holdings, lenders: Mapping[str, WorkerT]) -> None:
        """`soon_held` adds the pages that are about to be computed, which cannot be fetched yet."""
        self._held = held
        self._soon_held = soon_held
        lender_ids = filter(lenders.__contains__, held.pages)
        longest_first = sorted(lender_ids, key=held.pages.__getitem__, reverse=True)
        self._holders = [lenders[each] for each in longest_first[:_MOST_HOLDERS_COMPARED]]
        self._fetchable_pages = self._pages_of(self._holders[0]) if self._holders else 0

    def saved_pages(self, workers: Sequence[WorkerT]) -> list[float]:
        """Returns the pages that each need not compute, less the cost of loading or fetching them.

        This runs over every worker for every request, so its loop calls no method of ours.
        """
        pages_of = self._soon_held.pages
        in_tiers = self._held.in_tiers
        fetchable_pages = self._fetchable_pages
        savings = []
        for worker in workers:
            saved: float = pages_of.get(worker.id, 0)
            if saved < fetchable_pages and worker.can_fetch:
                saved += (fetchable_pages - saved) * (1 - worker.rates.peer_cost)
            if worker.id in in_tiers:
                saved -= in_tiers[worker.id][Tier.HOST] * worker.rates.host_cost
                saved -= in_tiers[worker.id][Tier.DISK] * worker.rates.disk_cost
            savings.append(saved)
        return savings

    def holders_for(self, fetcher: WorkerT) -> Holders[WorkerT]:
        """Returns the workers that it should fetch from."""
        if not fetcher.can_fetch:
            return Holders()
        others = [worker for worker in self._holders if worker is not fetcher]
        others.sort(key=partial(self._rank, fetcher))
        own_pages = self._pages_of(fetcher)
        best = self._first_worth_fetching(fetcher, own_pages, others)
        if best:
            others.remove(best.worker)
        # The fallback is for a fetcher whose own pages turn out to be of no use.
        return Holders(best, fallback=self._first_worth_fetching(fetcher, 0, others))

    def _first_worth_fetching(
        self, fetcher: WorkerT, own_pages: int, workers: list[WorkerT]
    ) -> Holder[WorkerT] | None:
        for worker in workers:
            gained_pages = self._pages_of(worker) - own_pages
            if gained_pages <= 0:
                break
            tokens = PAGE_TOKENS * gained_pages
            tokens_on_disk = PAGE_TOKENS * min(gained_pages, self._pages_on_disk(worker))
            if is_worth_fetching(tokens, tokens_on_disk, fetcher.rates, worker.rates):
                return Holder(worker, PAGE_TOKENS * self._pages_of(worker))
        return None

    def _rank(self, fetcher: WorkerT, holder: WorkerT) -> tuple[int, ...]:
        """Orders holders, with the best first.

        A prefill worker has computed its pages, so it also has the windows and the recurrent
        snapshots from within the prompt. A handoff gives a decode worker only those at the end.
        """
        return (
            -self._pages_of(holder),
            holder.arithmetic != fetcher.arithmetic,
            holder.role != "prefill",
            holder.draining,
            self._pages_on_disk(holder),
            holder.total_load,
        )

    def _pages_of(self, worker: WorkerT) -> int:
        return self._held.pages.get(worker.id, 0)

    def _pages_on_disk(self, worker: WorkerT) -> int:
        in_tiers = self._held.in_tiers.get(worker.id)
        return in_tiers[Tier.DISK] if in_tiers else 0
