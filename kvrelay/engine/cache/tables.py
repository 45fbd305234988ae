"""One group's page table, in the two forms that there are. `keys` name a context's full pages."""

from collections import abc
from dataclasses import dataclass

from kvrelay.engine.cache.pages import NULL_PAGE, PagePool
from kvrelay.engine.sequence import Sequence
from kvrelay.graph.cache_specs import CacheGroup, KvGroup, StateGroup

Keys = abc.Sequence[bytes]


@dataclass(frozen=True)
class Claim:
    """A table before it is taken."""

    table: list[int]  # with the pages that the pool has already
    missing: list[int]  # the places that need a new page
    spare: int  # pages to leave available


class TokenTables:
    """A page for every `page_tokens` tokens, and the null page where none is needed any more."""

    def __init__(self, group: KvGroup, pool: PagePool) -> None:
        self._group, self._pool, self._size = group, pool, group.page_tokens

    def least_pages(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def resumable(self, keys: Keys) -> set[int]:
        """The numbers of pages after which the pool has all that is needed to go on."""
        ends, run_start = set(), 0  # where the unbroken run of hits began
        for end, key in enumerate(keys, start=1):
            if self._pool.find(key) is None:
                run_start = end
            if run_start <= self._group.first_page(end * self._size):
                ends.add(end)
        return ends

    def claim(self, length: int, computed: int, keys: Keys, spare: int) -> Claim:
        table, first = [NULL_PAGE] * self.least_pages(length), self._group.first_page(computed)
        table[first : len(keys)] = [self._pool.find(key) or NULL_PAGE for key in keys[first:]]
        return Claim(table, [at for at in range(first, len(table)) if not table[at]], spare)

    def settle(self, table: list[int], received: bool) -> None:
        """Called once the missing pages are in the table."""

    def is_short(self, table: list[int], length: int) -> bool:
        return length > len(table) * self._size

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        return end

    def take(self, sequence: Sequence, table: list[int], end: int, keys: Keys) -> tuple[int, ...]:
        self._pool.retain(table)
        return tuple(table)

    def is_finished(self, place: int, computed: int) -> bool:
        return place < computed // self._size

    def advance(
        self,
        sequence: Sequence,
        table: list[int],
        computed: int,
        keys: Keys,
        used: abc.Sequence[int],
    ) -> None:
        for place in range(sequence.published_pages, min(computed // self._size, len(keys))):
            self._pool.publish(table[place], keys[place])
        first_page = self._group.first_page
        for place in range(first_page(sequence.computed), first_page(computed)):
            self._pool.release([table[place]])
            table[place] = NULL_PAGE


class StateTables:
    """Two places: the page that holds the state now, and the request's own page.

    A step reads the state from one page and writes it to another, which is mostly the same. To
    leave a snapshot, it writes to a new page that nothing changes afterwards, so neither taking a
    snapshot nor starting from one costs a copy.
    """

    def __init__(self, group: StateGroup, pool: PagePool, *, snapshots: bool) -> None:
        self._group, self._pool, self._size = group, pool, group.page_tokens
        self._snapshots = snapshots

    def least_pages(self, tokens: int) -> int:
        return 2  # its own, and a snapshot that it may start from

    def resumable(self, keys: Keys) -> set[int]:
        return {end for end, key in enumerate(keys, start=1) if self._pool.find(key)}

    def claim(self, length: int, computed: int, keys: Keys, spare: int) -> Claim:
        starts_from_snapshot = 0 < computed < length
        source = self._pool.find(keys[-1]) if starts_from_snapshot else None
        return Claim([source or NULL_PAGE, NULL_PAGE], [1], spare=0)  # it never grows

    def settle(self, table: list[int], received: bool) -> None:
        if received:
            self._move(table, table[1])

    def is_short(self, table: list[int], length: int) -> bool:
        return False

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """A state exists only where a step ends, so steps end where snapshots are wanted."""
        if not self._snapshots:
            return end
        every = self._group.snapshot_tokens
        marks = (*self._marks(sequence), sequence.scheduled // every * every + every)
        return min([end, *(mark for mark in marks if mark > sequence.scheduled)])

    def take(self, sequence: Sequence, table: list[int], end: int, keys: Keys) -> tuple[int, ...]:
        used = (table[0], self._new_snapshot(sequence, end, keys) or table[1])
        self._pool.retain(used if used[1] == table[1] else used[:1])
        self._move(table, used[1])
        return used

    def is_finished(self, place: int, computed: int) -> bool:
        return False  # not before the last token

    def advance(
        self,
        sequence: Sequence,
        table: list[int],
        computed: int,
        keys: Keys,
        used: abc.Sequence[int],
    ) -> None:
        if used and used[1] != table[1]:
            self._pool.publish(used[1], keys[computed // self._size - 1])
            self._forget_previous(sequence, computed, keys)

    def _marks(self, sequence: Sequence) -> tuple[int, int]:
        """Where the same prompt would start again, and where another has parted from it."""
        return (len(sequence.request.prompt) - 1) // self._size * self._size, sequence.shared_tokens

    def _is_lasting(self, sequence: Sequence, tokens: int) -> bool:
        return tokens in self._marks(sequence) or tokens % self._group.snapshot_tokens == 0

    def _new_snapshot(self, sequence: Sequence, end: int, keys: Keys) -> int | None:
        if not self._snapshots or end % self._size:
            return None
        if end <= len(sequence.request.prompt) and not self._is_lasting(sequence, end):
            return None
        # A step that runs ahead has no key yet, and will be dropped if the request stops first.
        if end <= len(sequence.tokens):
            if self._pool.find(keys[end // self._size - 1]):
                return None
            self._forget_previous(sequence, end, keys)
        return self._pool.allocate() if self._pool.available else None

    def _forget_previous(self, sequence: Sequence, end: int, keys: Keys) -> None:
        """A reply keeps only its latest snapshot, for the chat's next turn."""
        previous = end - self._size
        if previous > len(sequence.request.prompt) and not self._is_lasting(sequence, previous):
            self._pool.forget(keys[previous // self._size - 1])

    def _move(self, table: list[int], page: int) -> None:
        self._pool.retain([page])
        self._pool.release([table[0]])
        table[0] = page


def tables_for(group: CacheGroup, pool: PagePool, reuse: bool) -> TokenTables | StateTables:
    if isinstance(group, StateGroup):
        return StateTables(group, pool, snapshots=reuse)
    return TokenTables(group, pool)
