"""Which pages a sequence holds, across all cache groups. Nothing here knows a group's kind."""

import itertools
from collections import abc
from collections.abc import Iterable
from typing import NamedTuple

from kvrelay.engine.batch import ScheduledSequence
from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.engine.cache.pages import PageCounts, PagePool
from kvrelay.engine.cache.tables import tables_for
from kvrelay.engine.request import Request
from kvrelay.engine.sequence import Sequence
from kvrelay.graph.cache_specs import CacheGroup


class PageRef(NamedTuple):
    """A page of one group's pool, and its place in a page table."""

    group: int
    place: int
    page: int


class KvCache:
    def __init__(
        self,
        groups: abc.Sequence[CacheGroup],
        pages: abc.Sequence[int],
        fingerprint: bytes,
        *,
        reuse: bool = True,
    ) -> None:
        self.pools = [PagePool(count) for count in pages]
        self.page_tokens = groups[0].page_tokens
        self._kinds = [tables_for(*pair, reuse) for pair in zip(groups, self.pools, strict=True)]
        self._fingerprint = fingerprint
        self._reuse = reuse
        self._arrivals = itertools.count()

    def counts(self) -> PageCounts:
        return sum((pool.counts() for pool in self.pools), PageCounts())

    def open(self, request: Request) -> Sequence:
        chain = BlockHasher(self._fingerprint, request.cache_salt, self.page_tokens)
        return Sequence(request, [*request.prompt, *request.resumed], chain, next(self._arrivals))

    def is_shut_out(self, sequence: Sequence) -> bool:
        """Whether quarantine leaves too few pages for it, even if nothing else were running."""
        return any(
            kind.least_pages(len(sequence.tokens)) > pool.total - len(pool.quarantined)
            for kind, pool in zip(self._kinds, self.pools, strict=True)
        )

    def hit_tokens(self, sequence: Sequence) -> int:
        """How many of its tokens would not have to be computed, if it started now."""
        return self._hits(sequence)[0]

    def key_after(self, sequence: Sequence, tokens: int) -> bytes | None:
        """Of the page that follows so many tokens, if that can be shared."""
        keys, place = self._keys(sequence), tokens // self.page_tokens
        return keys[place] if place < len(keys) else None

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Takes the longest prefix hit and pages for the rest, or nothing if they do not fit."""
        hit, sequence.shared_tokens = self._hits(sequence)
        keys = self._keys(sequence)[: hit // self.page_tokens]
        return self._claim(sequence, hit, keys, spare) is not None

    def reserve(self, sequence: Sequence, spare: int) -> list[PageRef] | None:
        """Takes what is needed to go on after the prompt. Returns the pages that must be sent."""
        return self._claim(sequence, len(sequence.tokens), self._keys(sequence), spare)

    def grow(self, sequence: Sequence, further: int = 0) -> bool:
        """Makes room for the next token that is to be scheduled, and so many more. It adds at most
        a page to a table.
        """
        short = [
            (pool, table)
            for kind, pool, table in zip(self._kinds, self.pools, sequence.tables, strict=True)
            if kind.is_short(table, sequence.planned_length + further)
        ]
        if not all(pool.available for pool, _ in short):
            return False
        for pool, table in short:
            table.append(pool.allocate())
        return True

    def take(self, sequence: Sequence, end: int) -> tuple[int, tuple[tuple[int, ...], ...]]:
        """Schedules tokens up to `end` at most. Returns where they end, and the tables for their
        step, which holds a reference to every page in them.
        """
        end = min(kind.chunk_end(sequence, end) for kind in self._kinds)
        pairs, keys = zip(self._kinds, sequence.tables, strict=True), self._keys(sequence)
        sequence.scheduled = end
        return end, tuple(kind.take(sequence, table, end, keys) for kind, table in pairs)

    def is_finished(self, slot: PageRef, chunk: ScheduledSequence) -> bool:
        """Whether the rest of the prompt will leave this place's page as this chunk left it."""
        return chunk.samples or self._kinds[slot.group].is_finished(slot.place, chunk.end)

    def advance(
        self, sequence: Sequence, computed: int, used: abc.Sequence[abc.Sequence[int]]
    ) -> None:
        """Publishes the pages that are now full, and lets go of those that are now out of reach.

        `used` are the tables of the step that computed them, if that ran here.
        """
        keys = self._keys(sequence)
        for index, (kind, table) in enumerate(zip(self._kinds, sequence.tables, strict=True)):
            kind.advance(sequence, table, computed, keys, used[index] if used else ())
        sequence.computed, sequence.published_pages = computed, computed // self.page_tokens

    def close(self, sequence: Sequence) -> None:
        self.release_tables(sequence.tables)
        sequence.tables, sequence.scores = [], []
        sequence.scheduled = sequence.computed = sequence.published_pages = 0

    def release_tables(self, tables: abc.Sequence[abc.Sequence[int]]) -> None:
        for group, table in enumerate(tables):
            self.pools[group].release(reversed(table))  # so a prefix outlasts its continuations

    def retain(self, slots: Iterable[PageRef]) -> None:
        for slot in slots:
            self.pools[slot.group].retain([slot.page])

    def release(self, slots: abc.Sequence[PageRef]) -> None:
        for slot in reversed(slots):
            self.pools[slot.group].release([slot.page])

    def _keys(self, sequence: Sequence) -> list[bytes]:
        return sequence.chain.extend(sequence.tokens) if self._reuse else []

    def _hits(self, sequence: Sequence) -> tuple[int, int]:
        """The most tokens after which every group can go on, and after which the first can."""
        if sequence.scoring:
            return 0, 0
        # The last token is always computed, because its logits are needed.
        keys = self._keys(sequence)[: (len(sequence.tokens) - 1) // self.page_tokens]
        ends = [kind.resumable(keys) | {0} for kind in self._kinds]
        return max(set.intersection(*ends)) * self.page_tokens, max(ends[0]) * self.page_tokens

    def _claim(
        self, sequence: Sequence, computed: int, keys: abc.Sequence[bytes], spare: int
    ) -> list[PageRef] | None:
        length = len(sequence.tokens)
        claims = [kind.claim(length, computed, keys, spare) for kind in self._kinds]
        for claim, pool in zip(claims, self.pools, strict=True):
            revived = sum(not pool.is_held(page) for page in claim.table if page)
            if len(claim.missing) + revived + claim.spare > pool.available:
                return None
        fresh = []
        for index, (claim, pool) in enumerate(zip(claims, self.pools, strict=True)):
            pool.retain(claim.table)  # before allocating, which could evict them
            for place in claim.missing:
                claim.table[place] = pool.allocate()
                fresh.append(PageRef(index, place, claim.table[place]))
            self._kinds[index].settle(claim.table, received=computed == length)
            sequence.tables.append(claim.table)
        sequence.scheduled = sequence.computed = computed
        return fresh
