"""Which pages a sequence holds, across all cache groups. Nothing here knows a group's kind."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvrelay.engine.batch import Chunk
from kvrelay.engine.cache.block_hash import KeyChain
from kvrelay.engine.cache.pages import PageCounts, PagePool
from kvrelay.engine.cache.tables import tables_for
from kvrelay.engine.request import Request
from kvrelay.engine.sequence import Context
from kvrelay.graph.cache_specs import CacheGroup


class Slot(NamedTuple):
    """A page of one group's pool, and its place in a page table."""

    group: int
    place: int
    page: int


class KvCache:
    def __init__(
        self,
        groups: Sequence[CacheGroup],
        pages: Sequence[int],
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

    def open(self, request: Request) -> Context:
        chain = KeyChain(self._fingerprint, request.cache_salt, self.page_tokens)
        return Context(request, [*request.prompt, *request.resumed], chain, next(self._arrivals))

    def is_shut_out(self, context: Context) -> bool:
        """Whether quarantine leaves too few pages for it, even if nothing else were running."""
        return any(
            kind.least_pages(len(context.tokens)) > pool.total - len(pool.quarantined)
            for kind, pool in zip(self._kinds, self.pools, strict=True)
        )

    def hit_tokens(self, context: Context) -> int:
        """How many of its tokens would not have to be computed, if it started now."""
        return self._hits(context)[0]

    def key_after(self, context: Context, tokens: int) -> bytes | None:
        """Of the page that follows so many tokens, if that can be shared."""
        keys, place = self._keys(context), tokens // self.page_tokens
        return keys[place] if place < len(keys) else None

    def admit(self, context: Context, spare: int) -> bool:
        """Takes the longest prefix hit and pages for the rest, or nothing if they do not fit."""
        hit, context.shared_tokens = self._hits(context)
        keys = self._keys(context)[: hit // self.page_tokens]
        return self._claim(context, hit, keys, spare) is not None

    def reserve(self, context: Context, spare: int) -> list[Slot] | None:
        """Takes what is needed to go on after the prompt. Returns the pages that must be sent."""
        return self._claim(context, len(context.tokens), self._keys(context), spare)

    def grow(self, context: Context, further: int = 0) -> bool:
        """Makes room for the next token that is to be scheduled, and so many more. It adds at most
        a page to a table.
        """
        short = [
            (pool, table)
            for kind, pool, table in zip(self._kinds, self.pools, context.tables, strict=True)
            if kind.is_short(table, context.planned_length + further)
        ]
        if not all(pool.available for pool, _ in short):
            return False
        for pool, table in short:
            table.append(pool.allocate())
        return True

    def take(self, context: Context, end: int) -> tuple[int, tuple[tuple[int, ...], ...]]:
        """Schedules tokens up to `end` at most. Returns where they end, and the tables for their
        step, which holds a reference to every page in them.
        """
        end = min(kind.chunk_end(context, end) for kind in self._kinds)
        pairs, keys = zip(self._kinds, context.tables, strict=True), self._keys(context)
        context.scheduled = end
        return end, tuple(kind.take(context, table, end, keys) for kind, table in pairs)

    def is_finished(self, slot: Slot, chunk: Chunk) -> bool:
        """Whether the rest of the prompt will leave this place's page as this chunk left it."""
        return chunk.samples or self._kinds[slot.group].is_finished(slot.place, chunk.end)

    def advance(self, context: Context, computed: int, used: Sequence[Sequence[int]]) -> None:
        """Publishes the pages that are now full, and lets go of those that are now out of reach.

        `used` are the tables of the step that computed them, if that ran here.
        """
        keys = self._keys(context)
        for index, (kind, table) in enumerate(zip(self._kinds, context.tables, strict=True)):
            kind.advance(context, table, computed, keys, used[index] if used else ())
        context.computed, context.published_pages = computed, computed // self.page_tokens

    def close(self, context: Context) -> None:
        self.release_tables(context.tables)
        context.tables, context.scores = [], []
        context.scheduled = context.computed = context.published_pages = 0

    def release_tables(self, tables: Sequence[Sequence[int]]) -> None:
        for group, table in enumerate(tables):
            self.pools[group].release(reversed(table))  # so a prefix outlasts its continuations

    def retain(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self.pools[slot.group].retain([slot.page])

    def release(self, slots: Sequence[Slot]) -> None:
        for slot in reversed(slots):
            self.pools[slot.group].release([slot.page])

    def _keys(self, context: Context) -> list[bytes]:
        return context.chain.extend(context.tokens) if self._reuse else []

    def _hits(self, context: Context) -> tuple[int, int]:
        """The most tokens after which every group can go on, and after which the first can."""
        if context.scoring:
            return 0, 0
        # The last token is always computed, because its logits are needed.
        keys = self._keys(context)[: (len(context.tokens) - 1) // self.page_tokens]
        ends = [kind.resumable(keys) | {0} for kind in self._kinds]
        return max(set.intersection(*ends)) * self.page_tokens, max(ends[0]) * self.page_tokens

    def _claim(
        self, context: Context, computed: int, keys: Sequence[bytes], spare: int
    ) -> list[Slot] | None:
        length = len(context.tokens)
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
                fresh.append(Slot(index, place, claim.table[place]))
            self._kinds[index].settle(claim.table, received=computed == length)
            context.tables.append(claim.table)
        context.scheduled = context.computed = computed
        return fresh
