"""Chooses a request's workers by predicted cost, which is counted in prompt tokens."""

import itertools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvrelay.directory.index import BlockIndex
from kvrelay.graph.cache_specs import PAGE_TOKENS

_STREAM_COST = 256  # what one more open stream on a decode worker is worth avoiding
# A token that is computed again costs more than one that is waited for: it also delays everybody
# behind it, and pushes another out of the cache.
_MISS_COST = 8
_SMALL_HIT_SHARE = 8  # a hit of less than a prompt's eighth decides nothing
_SHORT_PREFILL_TOKENS = 128  # so few that decode's streams hardly feel them


@dataclass(eq=False)
class Candidate:
    """Load is open requests on a decode worker, and tokens to compute on a prefill worker."""

    id: str
    max_tokens: int
    cache_pages: int
    load: int = 0  # from this router
    other_load: int = 0  # from the others, as the directory has it
    last_chosen: int = 0  # breaks ties, so that equal workers take turns
    arithmetic: str = ""  # Workers of one model give the same bits only if this is equal.

    @property
    def total_load(self) -> int:
        return self.load + self.other_load


WorkerT = TypeVar("WorkerT", bound=Candidate)


@dataclass(frozen=True)
class RoutingDecision(Generic[WorkerT]):
    decode: WorkerT
    prefill: WorkerT | None = None
    prefill_tokens: int = 0  # what prefill is expected to compute
    max_local_prefill: int = 0  # decode computes the prompt itself if it lacks no more than this


class Placer:
    def __init__(self, listed: BlockIndex, *, always_disaggregate: bool, round_robin: bool) -> None:
        self.recent = RecentPlacements()
        self._listed = listed
        self._always_disaggregate, self._round_robin = always_disaggregate, round_robin
        self._turns = itertools.count(1)

    def place(
        self,
        tokens: int,
        block_hashes: Sequence[bytes],
        decoders: Sequence[WorkerT],
        prefillers: Sequence[WorkerT],
        now_s: float,
    ) -> RoutingDecision[WorkerT]:
        block_hashes = block_hashes[
            : (tokens - 1) // PAGE_TOKENS
        ]  # the last token is always computed
        pages = self._listed.prefix_pages(block_hashes)
        for worker, count in self.recent.prefix_pages(block_hashes).items():
            pages[worker] = max(count, pages.get(worker, 0))
        decode = self._cheapest(decoders, pages, len(block_hashes), _STREAM_COST, PAGE_TOKENS)
        decode.last_chosen = next(self._turns)
        if not prefillers:
            return RoutingDecision(decode)
        alike = [worker for worker in prefillers if worker.arithmetic == decode.arithmetic]
        prefillers = alike or prefillers
        prefill = self._cheapest(prefillers, pages, len(block_hashes), 1, _MISS_COST * PAGE_TOKENS)
        missing = tokens - PAGE_TOKENS * pages.get(prefill.id, 0)
        keep = (
            0 if self._always_disaggregate else _max_local_prefill(tokens, decode, prefill, missing)
        )
        if tokens - PAGE_TOKENS * pages.get(decode.id, 0) > keep:
            prefill.last_chosen = next(self._turns)
            self.recent.note(prefill, block_hashes, now_s)
        return RoutingDecision(decode, prefill, missing, keep)

    def _cheapest(
        self,
        workers: Sequence[WorkerT],
        pages: Mapping[str, int],
        prompt_pages: int,
        load_cost: int,
        page_worth: int,
    ) -> WorkerT:
        if self._round_robin:
            return min(workers, key=lambda worker: worker.last_chosen)
        # Or a short opening that all prompts share would keep them all on the first to hold it.
        least = prompt_pages // _SMALL_HIT_SHARE
        best, best_cost = workers[0], None
        for worker in workers:
            held = pages.get(worker.id, 0)
            cost = worker.total_load * load_cost
            cost -= (held if held > least else least) * page_worth
            if (
                best_cost is None
                or cost < best_cost
                or (cost == best_cost and worker.last_chosen < best.last_chosen)
            ):
                best, best_cost = worker, cost
        return best


def _max_local_prefill(
    tokens: int, decode: Candidate, prefill: Candidate, prefill_tokens: int
) -> int:
    """Decode keeps a prompt that it mostly holds, if the rest is short or at most half of what
    prefill would compute. With no stream to stall, it keeps whatever it would finish sooner.
    """
    mostly_held = min(tokens // 2, max(_SHORT_PREFILL_TOKENS, prefill_tokens // 2))
    if decode.total_load:
        return mostly_held
    return max(mostly_held, min(tokens, prefill.total_load + prefill_tokens - 1))


class RecentPlacements:
    """What this router has lately given each worker, as far as that worker can keep it.

    The directory lags, or there may be none.
    """

    def __init__(self) -> None:
        self._index = BlockIndex()
        self._placed: dict[str, OrderedDict[bytes, float]] = {}  # the oldest first

    def __len__(self) -> int:
        return len(self._index)

    def prefix_pages(self, block_hashes: Sequence[bytes]) -> dict[str, int]:
        return self._index.prefix_pages(block_hashes)

    def note(self, worker: Candidate, block_hashes: Sequence[bytes], now_s: float) -> None:
        block_hashes = block_hashes[: worker.cache_pages]
        placed = self._placed.setdefault(worker.id, OrderedDict())
        for key in reversed(block_hashes):  # so a prefix outlasts its continuations, as in the pool
            placed[key] = now_s
            placed.move_to_end(key)
        self._index.add(worker.id, block_hashes)
        if (excess := len(placed) - worker.cache_pages) > 0:
            self._drop(worker.id, excess)

    def expire(self, before_s: float) -> None:
        for worker, placed in list(self._placed.items()):
            old = itertools.takewhile(lambda at_s: at_s < before_s, placed.values())
            self._drop(worker, sum(1 for _ in old))
            if not placed:
                self.forget(worker)

    def forget(self, worker: str) -> None:
        self._placed.pop(worker, None)
        self._index.forget(worker)

    def _drop(self, worker: str, count: int) -> None:
        placed = self._placed[worker]
        self._index.remove(worker, [placed.popitem(last=False)[0] for _ in range(count)])
