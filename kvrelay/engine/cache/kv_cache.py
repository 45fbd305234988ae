"""Which pages a sequence holds, across all cache groups. Nothing here knows a group's kind."""

from collections import abc
from typing import NamedTuple

from kvrelay.engine.batch import ScheduledSequence
from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.engine.cache.pages import NULL_PAGE, PageCounts, PagePool
from kvrelay.engine.cache.tables import BlockHashes, Claim, table_manager
from kvrelay.engine.sequence import Sequence
from kvrelay.graph.cache_specs import CacheGroup

StepTables = tuple[tuple[int, ...], ...]


class PageRef(NamedTuple):
    """A page of one group's pool, and where it stands in a sequence's page table."""

    group: int
    table_index: int
    page: int


class _PrefixHit(NamedTuple):
    usable_tokens: int  # Every cache group can go on after this many tokens.
    shared_tokens: int  # The group that keeps the most history can go on after this many.


class KvCache:
    """Gives sequences their pages, from the prefix cache where it can."""

    def __init__(
        self,
        groups: abc.Sequence[CacheGroup],
        pages: abc.Sequence[int],
        fingerprint: bytes,
        *,
        prefix_caching: bool = True,
    ) -> None:
        """`pages` has the size of each group's pool. `fingerprint` seeds every block hash."""
        self.pools = [PagePool(count) for count in pages]
        self.page_tokens = groups[0].page_tokens
        self._managers = [
            table_manager(group, pool, prefix_caching=prefix_caching)
            for group, pool in zip(groups, self.pools, strict=True)
        ]
        self._fingerprint = fingerprint
        self._prefix_caching = prefix_caching

    def counts(self) -> PageCounts:
        return sum((pool.counts() for pool in self.pools), PageCounts())

    def block_hasher(self, cache_salt: str) -> BlockHasher:
        return BlockHasher(self._fingerprint, cache_salt, self.page_tokens)

    def is_shut_out(self, sequence: Sequence) -> bool:
        """Says whether quarantine leaves too few pages for it, even if nothing else ran."""
        for manager in self._managers:
            usable_pages = manager.pool.total - len(manager.pool.quarantined)
            if manager.least_pages(len(sequence.tokens)) > usable_pages:
                return True
        return False

    def hit_tokens(self, sequence: Sequence) -> int:
        """Returns how many of its tokens would not have to be computed, if it started now."""
        return self._find_prefix(sequence).usable_tokens

    def block_hash_after(self, sequence: Sequence, num_tokens: int) -> bytes | None:
        """Returns the hash of the page that follows so many tokens, if that page can be shared."""
        hashes = self._block_hashes(sequence)
        index = num_tokens // self.page_tokens
        return hashes[index] if index < len(hashes) else None

    def allocate(self, sequence: Sequence, watermark: int) -> bool:
        """Takes the longest prefix hit and new pages for the rest, if all of them fit."""
        hit = self._find_prefix(sequence)
        sequence.num_shared_tokens = hit.shared_tokens
        hashes = self._block_hashes(sequence)[: hit.usable_tokens // self.page_tokens]
        return self._take_pages(sequence, hit.usable_tokens, hashes, watermark) is not None

    def reserve(self, sequence: Sequence, watermark: int) -> list[PageRef] | None:
        """Takes the pages that are needed to go on after the prompt, or nothing if they do not fit.

        Returns those of them that a transfer must fill.
        """
        hashes = self._block_hashes(sequence)
        return self._take_pages(sequence, len(sequence.tokens), hashes, watermark)

    def grow(self, sequence: Sequence, num_draft_tokens: int = 0) -> bool:
        """Makes room for the next token and its draft tokens, with at most a page in each group."""
        length = sequence.length_with_placeholder + num_draft_tokens
        too_short = [
            (manager.pool, table)
            for manager, table in zip(self._managers, sequence.page_tables, strict=True)
            if manager.needs_page(table, length)
        ]
        if not all(pool.available for pool, _ in too_short):
            return False
        for pool, table in too_short:
            table.append(pool.allocate())
        return True

    def pin_for_step(self, sequence: Sequence, furthest_end: int) -> tuple[int, StepTables]:
        """Schedules tokens up to `furthest_end` at most.

        Returns where they end, and the page tables for their step. The step holds a reference to
        every page in those, until `release_tables`.
        """
        end = min(manager.step_end(sequence, furthest_end) for manager in self._managers)
        hashes = self._block_hashes(sequence)
        sequence.num_scheduled_tokens = end
        step_tables = tuple(
            manager.pin_for_step(sequence, table, end, hashes)
            for manager, table in zip(self._managers, sequence.page_tables, strict=True)
        )
        return end, step_tables

    def is_final(self, page: PageRef, scheduled: ScheduledSequence) -> bool:
        """Says whether the rest of the prompt leaves this table entry as this step left it."""
        if scheduled.samples:
            return True
        return self._managers[page.group].is_final(page.table_index, scheduled.end)

    def advance(self, sequence: Sequence, computed: int, step_tables: StepTables) -> None:
        """Publishes the pages that are now full, and releases those that are now out of reach.

        `step_tables` is empty if the tokens were computed on another worker.
        """
        hashes = self._block_hashes(sequence)
        for group, manager in enumerate(self._managers):
            step_table = step_tables[group] if step_tables else ()
            manager.advance(sequence, sequence.page_tables[group], computed, hashes, step_table)
        sequence.num_computed_tokens = computed
        sequence.num_published_pages = computed // self.page_tokens

    def free(self, sequence: Sequence) -> None:
        """Releases a sequence's pages. If it runs again, it starts from the prefix cache."""
        self.release_tables(sequence.page_tables)
        sequence.page_tables = []
        sequence.prompt_logprobs = []
        sequence.num_scheduled_tokens = 0
        sequence.num_computed_tokens = 0
        sequence.num_published_pages = 0

    def release_tables(self, tables: abc.Sequence[abc.Sequence[int]]) -> None:
        # The last page is released first, so that a prefix is evicted after its continuations.
        for group, table in enumerate(tables):
            self.pools[group].release(reversed(table))

    def retain(self, pages: abc.Iterable[PageRef]) -> None:
        for ref in pages:
            self.pools[ref.group].retain([ref.page])

    def release(self, pages: abc.Sequence[PageRef]) -> None:
        for ref in reversed(pages):
            self.pools[ref.group].release([ref.page])

    def _block_hashes(self, sequence: Sequence) -> list[bytes]:
        return sequence.block_hasher.extend(sequence.tokens) if self._prefix_caching else []

    def _find_prefix(self, sequence: Sequence) -> _PrefixHit:
        if sequence.needs_prompt_logprobs:
            return _PrefixHit(usable_tokens=0, shared_tokens=0)
        # The last token is always computed, because its logits are needed.
        reusable_pages = (len(sequence.tokens) - 1) // self.page_tokens
        hashes = self._block_hashes(sequence)[:reusable_pages]
        ends_by_group = [manager.hit_ends(hashes) | {0} for manager in self._managers]
        return _PrefixHit(
            usable_tokens=max(set.intersection(*ends_by_group)) * self.page_tokens,
            shared_tokens=max(ends_by_group[0]) * self.page_tokens,
        )

    def _take_pages(
        self, sequence: Sequence, computed: int, hashes: BlockHashes, watermark: int
    ) -> list[PageRef] | None:
        """Gives a sequence its page tables, in all groups or in none. Returns the new pages."""
        length = len(sequence.tokens)
        claims = [manager.claim(length, computed, hashes, watermark) for manager in self._managers]
        if not all(map(_fits, claims, self.pools)):
            return None

        new_pages = []
        for group, (claim, manager) in enumerate(zip(claims, self._managers, strict=True)):
            # The cached pages are retained first, because allocating could evict them.
            manager.pool.retain(claim.table)
            for index in claim.missing:
                claim.table[index] = manager.pool.allocate()
                new_pages.append(PageRef(group, index, claim.table[index]))
            if computed == length:
                manager.expect_transfer(claim.table)
            sequence.page_tables.append(claim.table)
        sequence.num_scheduled_tokens = computed
        sequence.num_computed_tokens = computed
        return new_pages


def _fits(claim: Claim, pool: PagePool) -> bool:
    # A cached page that nobody holds counts as available until this claim takes it.
    unheld_hits = [page for page in claim.table if page != NULL_PAGE and not pool.is_held(page)]
    return len(claim.missing) + len(unheld_hits) + claim.watermark <= pool.available
