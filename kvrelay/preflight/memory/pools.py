"""What a worker takes with pools of a given size."""

from dataclasses import dataclass

from kvrelay.config.engine import EngineOptions
from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup, StateGroup, page_bytes
from kvrelay.preflight.memory.footprint import Footprint
from kvrelay.preflight.memory.host import GIB

_HOST_POOL_BYTES = GIB  # exceeded only to hold one request of full length
_CACHED_BATCHES = 4  # a GPU's pool holds no more than this many batches of full-length requests
_LEAST_STATES = 8


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class WorkerSize:
    """The bytes are those of one rank, and all but the offloaded ones are on its device."""

    ranks: int
    weight_bytes: int
    offloaded_bytes: int
    working_bytes: int
    kv_bytes: int
    state_bytes: int
    pages: tuple[int, ...]  # in each group's pool, not counting the null page
    kv_cache_tokens: int
    context_tokens: int  # the longest request that can be served
    full_requests: int  # how many of those the pools hold at once
    handoff_bytes: int  # that all ranks together receive for a prompt of that length

    @property
    def cache_bytes(self) -> int:
        return self.kv_bytes + self.state_bytes

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes + self.cache_bytes


class Sizer:
    def __init__(self, footprint: Footprint, options: EngineOptions) -> None:
        self._footprint, self._options = footprint, options
        self._page_bytes = {g: page_bytes(g, options.kv_dtype) for g in footprint.groups}
        self._kv_page_bytes, self._state_page_bytes = (
            sum(size for group, size in self._page_bytes.items() if isinstance(group, kind))
            for kind in (KvGroup, StateGroup)
        )

    def most_pages(self, max_model_len: int) -> int:
        """Without --kv-cache-tokens. A GPU is there to be filled, and a host has other uses."""
        batch = pages_for(max_model_len) * self._options.max_num_seqs
        if self._footprint.backend == "cuda":
            return batch * _CACHED_BATCHES
        modest = _HOST_POOL_BYTES // max(1, self._kv_page_bytes * self._footprint.ranks)
        return max(pages_for(max_model_len), min(batch, modest))

    def size(self, pages: int, context_tokens: int) -> WorkerSize:
        footprint, options, tokens = self._footprint, self._options, pages * PAGE_TOKENS
        # Recurrent states get about as much memory as KV, and no more than can be used.
        useful = 2 * options.max_num_seqs + tokens // StateGroup.snapshot_tokens
        matching = pages * self._kv_page_bytes // max(1, self._state_page_bytes)
        states = min(useful, max(_LEAST_STATES, matching))
        offloaded_bytes = min(int(options.cpu_offload_gb * GIB), footprint.offloadable_bytes)
        one_request = pages_for(context_tokens)
        handoff_bytes = self._state_page_bytes + sum(
            size * (one_request - group.first_page(context_tokens - 1))
            for group, size in self._page_bytes.items()
            if isinstance(group, KvGroup)
        )
        return WorkerSize(
            footprint.ranks,
            footprint.weight_bytes - offloaded_bytes,
            offloaded_bytes,
            footprint.working_bytes(options, min(options.step_tokens, tokens), context_tokens),
            (pages + 1) * self._kv_page_bytes,
            (states + 1) * self._state_page_bytes,
            tuple(states if isinstance(g, StateGroup) else pages for g in footprint.groups),
            tokens,
            context_tokens,
            min(pages // one_request, states if self._state_page_bytes else pages),
            handoff_bytes * footprint.ranks,
        )
