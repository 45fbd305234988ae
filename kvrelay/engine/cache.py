"""Page tables: which pages a sequence holds. Every choice follows from CacheGroup.first_page."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.engine.keys import KeyChain
from kvrelay.engine.pages import NULL_PAGE, PageCounts, PagePool
from kvrelay.engine.request import Request
from kvrelay.kernels.groups import CacheGroup


class Slot(NamedTuple):
    """A page of one group's pool, and its place in a page table."""

    group: int
    place: int
    page: int


@dataclass(eq=False)
class Context:
    """A request's tokens so far, and the pages that hold their KV."""

    request: Request
    tokens: list[int]
    chain: KeyChain
    arrival: int  # lower is earlier
    tables: list[list[int]] = field(default_factory=list)  # empty while it holds no pages
    scheduled: int = 0  # runs ahead of `computed` while a step is in flight
    computed: int = 0
    published_pages: int = 0
    cached_tokens: int | None = None  # the prefix hit when it first started


class KvCache:
    def __init__(
        self, groups: Sequence[CacheGroup], pages: int, fingerprint: bytes, *, reuse: bool = True
    ) -> None:
        self.groups = groups
        self.pools = [PagePool(pages) for _ in groups]
        self.page_tokens = groups[0].page_tokens
        self._fingerprint = fingerprint
        self._reuse = reuse
        self._arrivals = itertools.count()

    def counts(self) -> PageCounts:
        return sum((pool.counts() for pool in self.pools), PageCounts())

    def open(self, request: Request) -> Context:
        chain = KeyChain(self._fingerprint, request.cache_salt, self.page_tokens)
        return Context(request, list(request.prompt), chain, next(self._arrivals))

    def is_shut_out(self, context: Context) -> bool:
        """Whether quarantine leaves too few pages for it, even if nothing else were running."""
        pages = min(pool.total - len(pool.quarantined) for pool in self.pools)
        return len(context.tokens) > pages * self.page_tokens

    def admit(self, context: Context, spare: int) -> bool:
        """Takes the longest prefix hit and pages for the rest, or nothing if they do not fit."""
        # The last token is always computed, because its logits are needed.
        keys = self._keys(context)[: (len(context.tokens) - 1) // self.page_tokens]
        hit = self._longest_hit(keys)
        return self._claim(context, hit * self.page_tokens, keys[:hit], spare) is not None

    def reserve(self, context: Context, spare: int) -> list[Slot] | None:
        """Takes what is needed to go on after the prompt. Returns the pages that must be sent."""
        return self._claim(context, len(context.tokens), self._keys(context), spare)

    def grow(self, context: Context) -> bool:
        """Makes room for the token that was appended last."""
        if len(context.tokens) <= len(context.tables[0]) * self.page_tokens:
            return True
        if not all(pool.available for pool in self.pools):
            return False
        for pool, table in zip(self.pools, context.tables, strict=True):
            table.append(pool.allocate())
        return True

    def advance(self, context: Context, computed: int) -> None:
        """Publishes the pages that are now full, and lets go of those that are now out of reach."""
        keys, full = self._keys(context), computed // self.page_tokens
        for group, pool, table in zip(self.groups, self.pools, context.tables, strict=True):
            for place in range(context.published_pages, min(full, len(keys))):
                pool.publish(table[place], keys[place])
            for place in range(group.first_page(context.computed), group.first_page(computed)):
                pool.release([table[place]])
                table[place] = NULL_PAGE
        context.computed, context.published_pages = computed, full

    def close(self, context: Context) -> None:
        self.release_tables(context.tables)
        context.tables = []
        context.scheduled = context.computed = context.published_pages = 0

    def retain_tables(self, tables: Sequence[Sequence[int]]) -> None:
        for group, table in enumerate(tables):
            self.pools[group].retain(table)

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

    def _longest_hit(self, keys: Sequence[bytes]) -> int:
        """The most pages after which every group can go on. A window may miss a shorter hit."""
        best = 0
        run_starts = [0] * len(self.groups)  # where each group's unbroken run of hits began
        for end, key in enumerate(keys, start=1):
            for index, pool in enumerate(self.pools):
                if pool.find(key) is None:
                    run_starts[index] = end
            runs = zip(self.groups, run_starts, strict=True)
            if all(start <= group.first_page(end * self.page_tokens) for group, start in runs):
                best = end
        return best

    def _claim(
        self, context: Context, computed: int, reusable: Sequence[bytes], spare: int
    ) -> list[Slot] | None:
        length = -(-len(context.tokens) // self.page_tokens)
        found: list[dict[int, int]] = []
        for group, pool in zip(self.groups, self.pools, strict=True):
            first = group.first_page(computed)
            places = range(first, len(reusable))
            found.append({place: page for place in places if (page := pool.find(reusable[place]))})
            shared = sum(map(pool.is_held, found[-1].values()))
            if length - first - shared + spare > pool.available:
                return None
        fresh = []
        for index, (group, pool) in enumerate(zip(self.groups, self.pools, strict=True)):
            pool.retain(found[index].values())  # before allocating, which could evict them
            table = [found[index].get(place, NULL_PAGE) for place in range(length)]
            for place in range(group.first_page(computed), length):
                if table[place] == NULL_PAGE:
                    table[place] = pool.allocate()
                    fresh.append(Slot(index, place, table[place]))
            context.tables.append(table)
        context.scheduled = context.computed = computed
        return fresh
