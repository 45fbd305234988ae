"""How much memory a worker takes with cache pools of a given size.

One number sets that size: the pages of the main pools. Those are the pools of the KV groups that
keep the longest history, which is full attention if the model has any. The pools of shorter windows
and of recurrent states follow from it. The planner may also set a floor for the windowed pools.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.cache.windows import HANDOFF_MARGIN_PAGES, first_handed_off_page, reach_pages
from kvrelay.graph.cache_specs import (
    PAGE_TOKENS,
    PROMPT_CHUNK_TOKENS,
    CacheGroup,
    KvGroup,
    StateGroup,
    page_bytes,
)
from kvrelay.preflight.memory.footprint import Footprint
from kvrelay.preflight.memory.host import GIB

_HOST_POOL_BYTES = GIB  # A pool on the CPU is larger only to hold one request of full length.
_MAX_CACHED_BATCHES = 4  # A GPU's pool holds at most this many batches of full-length requests.
_MIN_STATES = 8
_STATES_PER_SEQUENCE = 2  # A step reads one state and writes another.
_GPU_STEPS_IN_FLIGHT = 2
# A windowed pool has a page for cached prefixes to every so many main pages.
_MAIN_PAGES_PER_CACHED_PAGE = 8
# These two limit the bytes of the windowed pools, as multiples of those of the main pools.
_MAX_CACHED_WINDOWS_RATIO = 0.5
_MAX_WINDOWS_RATIO = 2.0
# Many requests never outgrow a window or a chunk of this length, and so fill all pools alike.
_LONG_WINDOW_TOKENS = 4096


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class WorkerSize:
    """One worker's memory and pools. `kvrelay plan --json` prints these fields by name.

    The bytes are those of one rank, and all but the offloaded ones are on its device.
    """

    ranks: int
    weight_bytes: int
    offloaded_bytes: int
    working_bytes: int  # activations, CUDA graphs and the process itself
    kv_bytes: int  # of all KV pools, the windowed ones included
    state_bytes: int  # recurrent states
    pages: tuple[int, ...]  # in each cache group's pool, not counting the null page
    kv_cache_tokens: int  # in the main pools
    window_cache_tokens: int  # in the smallest windowed pool, or 0 if all KV pools are equal
    context_tokens: int  # the longest request that can be served
    full_requests: int  # how many of those the pools hold at once
    handoff_bytes: int  # that all ranks together receive for a prompt of that length

    @property
    def cache_bytes(self) -> int:
        return self.kv_bytes + self.state_bytes

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes + self.cache_bytes


class WorkerSizer:
    """Sizes one kind of worker, for any number of pages in its main pools."""

    def __init__(self, footprint: Footprint, options: EngineOptions, window_floor: int = 0) -> None:
        """No windowed pool has fewer pages than `window_floor`, unless the main pools do."""
        self._footprint = footprint
        self._options = options
        self._window_floor = window_floor
        self._step_pages = pages_for(options.step_tokens)
        self._page_bytes = {
            group: page_bytes(group, options.kv_dtype) for group in footprint.groups
        }
        self._kv_groups = [group for group in footprint.groups if isinstance(group, KvGroup)]
        self._main_history = max((each.history_tokens for each in self._kv_groups), default=0)
        self._main_groups = [
            group for group in self._kv_groups if group.history_tokens == self._main_history
        ]
        self._main_page_bytes = sum(self._page_bytes[group] for group in self._main_groups)
        self._kv_page_bytes = self._page_bytes_of_all(KvGroup)
        self._state_page_bytes = self._page_bytes_of_all(StateGroup)

    def with_window_floor(self, pages: int) -> "WorkerSizer":
        return WorkerSizer(self._footprint, self._options, pages)

    @property
    def has_long_window(self) -> bool:
        return any(
            _LONG_WINDOW_TOKENS <= group.history_tokens < self._main_history
            for group in self._kv_groups
        )

    def request_pages(self, context_tokens: int) -> int:
        """Returns the fewest main pages that can serve a request of this length."""
        return max(
            (self._request_pages(group, context_tokens) for group in self._main_groups),
            default=pages_for(context_tokens),
        )

    def longest_context(self, pages: int, max_model_len: int) -> int:
        """Without full attention, a pool that holds one window serves a request of any length."""
        return max_model_len if pages >= self.request_pages(max_model_len) else pages * PAGE_TOKENS

    def max_pages(self, max_model_len: int) -> int:
        """Returns how far the main pools may grow, if no flag gives their size.

        A GPU is there to be filled, but a host has other uses for its memory.
        """
        request_pages = self.request_pages(max_model_len)
        batch_pages = request_pages * self._options.max_num_seqs
        if self._footprint.backend == "cuda":
            return batch_pages * _MAX_CACHED_BATCHES

        def worker_bytes(pages: int) -> int:
            return self._kv_bytes(self._pools(pages, max_model_len)) * self._footprint.ranks

        host_pages = bisect_right(range(1, batch_pages + 1), _HOST_POOL_BYTES, key=worker_bytes)
        return max(request_pages, host_pages)

    def pages_within(self, cache_bytes: int, max_model_len: int) -> int:
        """Returns the most main pages with which all of a rank's pools fit into so many bytes."""

        def rank_bytes(pages: int) -> int:
            return self.size(pages, self.longest_context(pages, max_model_len)).cache_bytes

        most_pages = cache_bytes // max(1, self._main_page_bytes)
        return bisect_right(range(1, most_pages + 1), cache_bytes, key=rank_bytes)

    def size(self, pages: int, context_tokens: int) -> WorkerSize:
        footprint = self._footprint
        options = self._options
        cache_tokens = pages * PAGE_TOKENS
        step_tokens = min(options.step_tokens, cache_tokens)
        offloaded_bytes = min(int(options.cpu_offload_gb * GIB), footprint.offloadable_bytes)
        pools = self._pools(pages, context_tokens)
        smaller_pools = [pools[group] for group in self._kv_groups if pools[group] < pages]
        return WorkerSize(
            ranks=footprint.ranks,
            weight_bytes=footprint.weight_bytes - offloaded_bytes,
            offloaded_bytes=offloaded_bytes,
            working_bytes=footprint.working_bytes(options, step_tokens, context_tokens),
            # Every pool also has a null page.
            kv_bytes=self._kv_bytes(pools) + self._kv_page_bytes,
            state_bytes=(self._states_for(pages) + 1) * self._state_page_bytes,
            pages=tuple(pools[group] for group in footprint.groups),
            kv_cache_tokens=cache_tokens,
            window_cache_tokens=min(smaller_pools, default=0) * PAGE_TOKENS,
            context_tokens=context_tokens,
            full_requests=min(
                count // self._running_pages(group, context_tokens)
                for group, count in pools.items()
            ),
            handoff_bytes=self._handoff_bytes(context_tokens) * footprint.ranks,
        )

    def _pools(self, main_pages: int, context_tokens: int) -> dict[CacheGroup, int]:
        """Returns the pages of each group's pool."""
        pools: dict[CacheGroup, int] = {}
        for group in self._footprint.groups:
            if isinstance(group, StateGroup):
                pools[group] = self._states_for(main_pages)
            elif group in self._main_groups or group.history_tokens >= context_tokens:
                pools[group] = main_pages
            else:
                pools[group] = self._window_pages(group, main_pages, context_tokens)
        return pools

    def _window_pages(self, group: KvGroup, main_pages: int, context_tokens: int) -> int:
        """Gives a windowed group the pages that it can use, unless the main pools need them more.

        The split is fixed at the start. Long requests fill the main pools first, and short ones
        the windowed pools, so neither kind may take nearly all the memory.
        """
        window_page_bytes = self._kv_page_bytes - self._main_page_bytes
        as_large_as_main = main_pages * self._main_page_bytes / window_page_bytes
        steps_in_flight = _GPU_STEPS_IN_FLIGHT if self._footprint.backend == "cuda" else 1
        step_pages = steps_in_flight * self._step_pages
        # The scheduler leaves each sequence one page free.
        sequence_pages = self._reach_pages(group) + HANDOFF_MARGIN_PAGES + 1

        cached_pages = 0.0
        if self._options.enable_prefix_caching:
            cached_pages = min(
                main_pages / _MAIN_PAGES_PER_CACHED_PAGE,
                as_large_as_main * _MAX_CACHED_WINDOWS_RATIO,
            )
        useful_pages = self._options.max_num_seqs * sequence_pages + step_pages + cached_pages
        # However large a windowed page is, requests of full length must be able to fill the main
        # pools.
        full_requests = min(
            main_pages / self.request_pages(context_tokens), self._options.max_num_seqs
        )
        least_pages = max(1, full_requests) * sequence_pages + step_pages
        affordable_pages = max(least_pages, as_large_as_main * _MAX_WINDOWS_RATIO)
        pages = math.ceil(min(useful_pages, affordable_pages))
        return min(main_pages, max(pages, self._window_floor))

    def _reach_pages(self, group: KvGroup) -> int:
        # Beside a recurrent state, a GPU cuts a prompt only into whole chunks.
        return reach_pages(group, PROMPT_CHUNK_TOKENS if self._state_page_bytes else 1)

    def _request_pages(self, group: KvGroup, context_tokens: int) -> int:
        """Returns what a request needs in a group, with room for its steps and its handoff."""
        running_pages = self._running_pages(group, context_tokens)
        step_pages = min(self._step_pages, running_pages)
        return min(pages_for(context_tokens), running_pages + max(step_pages, HANDOFF_MARGIN_PAGES))

    def _running_pages(self, group: CacheGroup, context_tokens: int) -> int:
        """Returns what a request of this length holds in a group, as its reply ends."""
        if isinstance(group, StateGroup):
            return 1
        if group.history_tokens >= context_tokens:
            return pages_for(context_tokens)
        return min(pages_for(context_tokens), self._reach_pages(group))

    def _kv_bytes(self, pools: dict[CacheGroup, int]) -> int:
        return sum(pools[group] * self._page_bytes[group] for group in self._kv_groups)

    def _page_bytes_of_all(self, kind: type[KvGroup | StateGroup]) -> int:
        return sum(size for group, size in self._page_bytes.items() if isinstance(group, kind))

    def _states_for(self, pages: int) -> int:
        """Gives recurrent states about as much memory as KV, and no more than they can use."""
        snapshots = pages * PAGE_TOKENS // StateGroup.snapshot_tokens
        usable_states = _STATES_PER_SEQUENCE * self._options.max_num_seqs + snapshots
        as_large_as_kv = pages * self._kv_page_bytes // max(1, self._state_page_bytes)
        return min(usable_states, max(_MIN_STATES, as_large_as_kv))

    def _handoff_bytes(self, prompt_tokens: int) -> int:
        """Returns what one rank receives: a state, and the pages within reach with their margin."""
        total = self._state_page_bytes
        for group, size in self._page_bytes.items():
            if isinstance(group, KvGroup):
                live_pages = pages_for(prompt_tokens) - first_handed_off_page(group, prompt_tokens)
                total += live_pages * size
        return total
