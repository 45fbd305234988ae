"""How much host memory a worker's KV tiers take, and about how many tokens they hold."""

import math
from dataclasses import dataclass, replace

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.cache.windows import WINDOWS_BETWEEN_CHECKPOINTS, first_handed_off_page
from kvrelay.graph.cache_specs import CacheGroup, StateGroup, page_bytes
from kvrelay.preflight.memory.footprint import Footprint
from kvrelay.preflight.memory.host import GIB, gib
from kvrelay.preflight.memory.pools import pages_for
from kvrelay.tiers.disk.folder import MAX_FILES, MEMORY_BYTES_PER_FILE
from kvrelay.tiers.disk.page_file import file_bytes
from kvrelay.tiers.sizes import TierSizes

_GIB_DECIMALS = 3


@dataclass(frozen=True)
class WorkerTiers:
    """One worker's tiers, over all its ranks. `kvrelay plan --json` prints these fields by name."""

    host_bytes: int
    overhead_bytes: int  # of host memory, for the tiers' indices and the disk's bounce buffers
    host_tokens: int
    disk_tokens: int


class TierSizer:
    """Sizes the tiers of one kind of worker."""

    def __init__(self, footprint: Footprint, options: EngineOptions) -> None:
        self._groups = footprint.groups
        self._sizes = TierSizes(
            page_bytes=tuple(page_bytes(group, options.kv_dtype) for group in footprint.groups),
            ranks=footprint.ranks,
            host_bytes=options.host_tier_bytes,
            disk_bytes=options.disk_tier_bytes,
        )

    @property
    def memory_bytes(self) -> int:
        """All the host memory that the tiers take."""
        sizes = self._sizes
        # The folder has a limit on its files too, which small pages reach first.
        indexed = replace(
            sizes, disk_bytes=min(sizes.disk_bytes, MAX_FILES * min(sizes.page_bytes))
        )
        files = min(sizes.disk_bytes // file_bytes(min(sizes.page_bytes)), MAX_FILES)
        rank_bytes = sizes.bounce_bytes + files * MEMORY_BYTES_PER_FILE
        return sizes.host_bytes + rank_bytes * sizes.ranks + indexed.index_bytes

    def size(self, context_tokens: int) -> WorkerTiers:
        """Counts tokens in prompts of this length. Shorter ones need more windows and states."""
        pages = [_stored_pages(group, context_tokens) for group in self._groups]
        sizes = self._sizes
        by_bytes = context_tokens * sizes.disk_bytes // self._bytes_on_disk(pages)
        by_files = context_tokens * MAX_FILES // (sum(pages) * sizes.ranks)
        return WorkerTiers(
            host_bytes=sizes.host_bytes,
            overhead_bytes=self.memory_bytes - sizes.host_bytes,
            host_tokens=context_tokens * sizes.host_bytes // self._bytes_on_host(pages),
            disk_tokens=min(by_bytes, by_files),
        )

    def problems(self) -> list[str]:
        """Names each tier that could never give a hit, which needs a page of every cache group."""
        one_of_each = [1] * len(self._groups)
        tiers = (
            ("--kv-offloading-size", self._sizes.host_bytes, self._bytes_on_host(one_of_each)),
            ("--kv-disk-cache-size", self._sizes.disk_bytes, self._bytes_on_disk(one_of_each)),
        )
        return [
            f"{flag} is too little: it gives {gib(given_bytes)}, and one page of this model's "
            f"cache takes {gib(least_bytes)}. Give at least {_rounded_up_gib(least_bytes):g}."
            for flag, given_bytes, least_bytes in tiers
            if 0 < given_bytes < least_bytes
        ]

    def _bytes_on_host(self, pages: list[int]) -> int:
        sizes = self._sizes
        cells = sum(count * each for count, each in zip(pages, sizes.page_cells, strict=True))
        return cells * sizes.cell_bytes * sizes.ranks

    def _bytes_on_disk(self, pages: list[int]) -> int:
        counted = zip(pages, self._sizes.page_bytes, strict=True)
        return sum(count * file_bytes(each) for count, each in counted) * self._sizes.ranks


def _stored_pages(group: CacheGroup, prompt_tokens: int) -> int:
    """Returns about how many pages of a group a prompt leaves in a tier."""
    if isinstance(group, StateGroup):
        return math.ceil(prompt_tokens / group.snapshot_tokens)
    out_of_reach = first_handed_off_page(group, prompt_tokens)
    checkpoint_pages = out_of_reach // WINDOWS_BETWEEN_CHECKPOINTS
    return pages_for(prompt_tokens) - out_of_reach + checkpoint_pages


def _rounded_up_gib(size_bytes: int) -> float:
    scale: int = 10**_GIB_DECIMALS
    return math.ceil(size_bytes / GIB * scale) / scale
