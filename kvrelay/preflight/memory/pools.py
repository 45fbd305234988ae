"""How much memory a worker takes with cache pools of a given size."""

from dataclasses import dataclass

from kvrelay.config.engine import EngineOptions
from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup, StateGroup, page_bytes
from kvrelay.preflight.memory.footprint import Footprint
from kvrelay.preflight.memory.host import GIB

_HOST_POOL_BYTES = GIB  # A pool on the CPU is larger only to hold one request of full length.
_MAX_CACHED_BATCHES = 4  # A GPU's pool holds at most this many batches of full-length requests.
_MIN_STATES = 8
_STATES_PER_SEQUENCE = 2  # A step reads one state and writes another.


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
    kv_bytes: int
    state_bytes: int  # recurrent states
    pages: tuple[int, ...]  # in each cache group's pool, not counting the null page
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


class WorkerSizer:
    """Sizes one kind of worker, for any number of KV pages."""

    def __init__(self, footprint: Footprint, options: EngineOptions) -> None:
        self._footprint = footprint
        self._options = options
        self._page_bytes = {
            group: page_bytes(group, options.kv_dtype) for group in footprint.groups
        }
        self._kv_page_bytes = self._page_bytes_of_all(KvGroup)
        self._state_page_bytes = self._page_bytes_of_all(StateGroup)

    def max_pages(self, max_model_len: int) -> int:
        """Returns how far the KV pool may grow, if --kv-cache-tokens does not say.

        A GPU is there to be filled, but a host has other uses for its memory.
        """
        request_pages = pages_for(max_model_len)
        batch_pages = request_pages * self._options.max_num_seqs
        if self._footprint.backend == "cuda":
            return batch_pages * _MAX_CACHED_BATCHES
        host_pages = _HOST_POOL_BYTES // max(1, self._kv_page_bytes * self._footprint.ranks)
        return max(request_pages, min(batch_pages, host_pages))

    def size(self, pages: int, context_tokens: int) -> WorkerSize:
        footprint = self._footprint
        options = self._options
        cache_tokens = pages * PAGE_TOKENS
        step_tokens = min(options.step_tokens, cache_tokens)
        states = self._states_for(pages)
        offloaded_bytes = min(int(options.cpu_offload_gb * GIB), footprint.offloadable_bytes)
        full_requests = pages // pages_for(context_tokens)
        if self._state_page_bytes:
            full_requests = min(full_requests, states)
        return WorkerSize(
            ranks=footprint.ranks,
            weight_bytes=footprint.weight_bytes - offloaded_bytes,
            offloaded_bytes=offloaded_bytes,
            working_bytes=footprint.working_bytes(options, step_tokens, context_tokens),
            # Every pool also has a null page.
            kv_bytes=(pages + 1) * self._kv_page_bytes,
            state_bytes=(states + 1) * self._state_page_bytes,
            pages=tuple(
                states if isinstance(group, StateGroup) else pages for group in footprint.groups
            ),
            kv_cache_tokens=cache_tokens,
            context_tokens=context_tokens,
            full_requests=full_requests,
            handoff_bytes=self._handoff_bytes(context_tokens) * footprint.ranks,
        )

    def _page_bytes_of_all(self, kind: type[KvGroup | StateGroup]) -> int:
        return sum(size for group, size in self._page_bytes.items() if isinstance(group, kind))

    def _states_for(self, pages: int) -> int:
        """Gives recurrent states about as much memory as KV, and no more than they can use."""
        snapshots = pages * PAGE_TOKENS // StateGroup.snapshot_tokens
        usable_states = _STATES_PER_SEQUENCE * self._options.max_num_seqs + snapshots
        as_large_as_kv = pages * self._kv_page_bytes // max(1, self._state_page_bytes)
        return min(usable_states, max(_MIN_STATES, as_large_as_kv))

    def _handoff_bytes(self, prompt_tokens: int) -> int:
        """Returns what one rank receives: a state, and the pages that attention can still reach."""
        total = self._state_page_bytes
        for group, size in self._page_bytes.items():
            if isinstance(group, KvGroup):
                live_pages = pages_for(prompt_tokens) - group.first_page(prompt_tokens - 1)
                total += live_pages * size
        return total
