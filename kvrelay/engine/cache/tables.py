"""The rules for one cache group's page tables: a page for every few tokens, or a recurrent state.

Every cache group answers the same question: which pages are needed to go on after n tokens? So
allocation, prefix hits and transfers never have to know the model.
"""

from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass

from kvrelay.engine.cache.pages import NULL_PAGE, PagePool
from kvrelay.engine.sequence import Sequence
from kvrelay.graph.cache_specs import CacheGroup, KvGroup, StateGroup

BlockHashes = abc.Sequence[bytes]  # There is one for each of a sequence's full pages.
PageTable = list[int]


@dataclass(frozen=True)
class Claim:
    """The page table that a sequence would get, before any page is taken."""

    table: PageTable  # It has the pages that the prefix cache holds, and else the null page.
    missing: list[int]  # These indices of the table need a new page.
    watermark: int  # This many pages must be left available.


class TableManager(ABC):
    """Keeps the page tables of one cache group."""

    def __init__(self, pool: PagePool, page_tokens: int) -> None:
        self.pool = pool
        self._page_tokens = page_tokens

    @abstractmethod
    def least_pages(self, length: int) -> int:
        """Returns how many pages a sequence of this length needs, to be able to run."""

    @abstractmethod
    def hit_ends(self, hashes: BlockHashes) -> set[int]:
        """Returns each count of pages after which the prefix cache has all that is needed."""

    @abstractmethod
    def claim(self, length: int, computed: int, hashes: BlockHashes, watermark: int) -> Claim:
        """Returns the table for `length` tokens, of which `computed` need no step here."""

    @abstractmethod
    def expect_transfer(self, table: PageTable) -> None:
        """Notes that a new table's missing pages are filled by a transfer, and not by steps."""

    @abstractmethod
    def needs_page(self, table: PageTable, length: int) -> bool:
        """Says whether the table must grow to hold this many tokens."""

    @abstractmethod
    def step_end(self, sequence: Sequence, furthest_end: int) -> int:
        """Returns the position at which the sequence's next step has to end."""

    @abstractmethod
    def pin_for_step(
        self, sequence: Sequence, table: PageTable, end: int, hashes: BlockHashes
    ) -> tuple[int, ...]:
        """Returns the table for a step, which then holds a reference to each of its pages."""

    @abstractmethod
    def is_final(self, table_index: int, computed: int) -> bool:
        """Says whether later prompt tokens leave this entry's page as it is now."""

    @abstractmethod
    def advance(
        self,
        sequence: Sequence,
        table: PageTable,
        computed: int,
        hashes: BlockHashes,
        step_table: abc.Sequence[int],
    ) -> None:
        """Publishes the pages that are now complete, and releases those that are out of reach."""


class KvTableManager(TableManager):
    """A table has a page for every `page_tokens` tokens.

    Under a sliding window or chunked attention, a page that is out of reach is replaced with the
    null page.
    """

    def __init__(self, group: KvGroup, pool: PagePool) -> None:
        super().__init__(pool, group.page_tokens)
        self._group = group

    def least_pages(self, length: int) -> int:
        return (length + self._page_tokens - 1) // self._page_tokens

    def hit_ends(self, hashes: BlockHashes) -> set[int]:
        ends = set()
        run_start = 0  # The current unbroken run of cached pages begins here.
        for end, block_hash in enumerate(hashes, start=1):
            if self.pool.find(block_hash) is None:
                run_start = end
            if run_start <= self._group.first_page(end * self._page_tokens):
                ends.add(end)
        return ends

    def claim(self, length: int, computed: int, hashes: BlockHashes, watermark: int) -> Claim:
        table = [NULL_PAGE] * self.least_pages(length)
        first_needed = self._group.first_page(computed)
        for index in range(first_needed, len(hashes)):
            table[index] = self.pool.find(hashes[index]) or NULL_PAGE
        missing = [index for index in range(first_needed, len(table)) if table[index] == NULL_PAGE]
        return Claim(table, missing, watermark)

    def expect_transfer(self, table: PageTable) -> None:
        """A transfer writes to the same pages as steps would."""

    def needs_page(self, table: PageTable, length: int) -> bool:
        return length > len(table) * self._page_tokens

    def step_end(self, sequence: Sequence, furthest_end: int) -> int:
        return furthest_end

    def pin_for_step(
        self, sequence: Sequence, table: PageTable, end: int, hashes: BlockHashes
    ) -> tuple[int, ...]:
        self.pool.retain(table)
        return tuple(table)

    def is_final(self, table_index: int, computed: int) -> bool:
        return table_index < computed // self._page_tokens

    def advance(
        self,
        sequence: Sequence,
        table: PageTable,
        computed: int,
        hashes: BlockHashes,
        step_table: abc.Sequence[int],
    ) -> None:
        full_pages = min(computed // self._page_tokens, len(hashes))
        for index in range(sequence.num_published_pages, full_pages):
            self.pool.publish(table[index], hashes[index])

        first_needed_before = self._group.first_page(sequence.num_computed_tokens)
        first_needed_now = self._group.first_page(computed)
        for index in range(first_needed_before, first_needed_now):
            self.pool.release([table[index]])
            table[index] = NULL_PAGE


# These are the two entries of a recurrent state's page table.
_CURRENT = 0
_OWN = 1


class StateTableManager(TableManager):
    """A table has two entries: the page that holds the state now, and the sequence's own page.

    A step reads the state from one page and writes it to another, which is mostly the same page.
    To leave a snapshot for the prefix cache, a step writes to a new page that nothing changes
    afterwards. So neither taking a snapshot nor starting from one costs a copy.
    """

    def __init__(self, group: StateGroup, pool: PagePool, *, takes_snapshots: bool) -> None:
        super().__init__(pool, group.page_tokens)
        self._snapshot_interval = group.snapshot_tokens
        self._takes_snapshots = takes_snapshots

    def least_pages(self, length: int) -> int:
        return 2  # It needs its own page, and the snapshot that it may start from.

    def hit_ends(self, hashes: BlockHashes) -> set[int]:
        return {end for end, block_hash in enumerate(hashes, start=1) if self.pool.find(block_hash)}

    def claim(self, length: int, computed: int, hashes: BlockHashes, watermark: int) -> Claim:
        starts_from_snapshot = 0 < computed < length
        snapshot = self.pool.find(hashes[-1]) if starts_from_snapshot else None
        # A state never grows, so it needs no watermark.
        return Claim(table=[snapshot or NULL_PAGE, NULL_PAGE], missing=[_OWN], watermark=0)

    def expect_transfer(self, table: PageTable) -> None:
        self._set_current(table, table[_OWN])

    def needs_page(self, table: PageTable, length: int) -> bool:
        return False

    def step_end(self, sequence: Sequence, furthest_end: int) -> int:
        """A state exists only where a step ends, so steps end where snapshots are wanted."""
        if not self._takes_snapshots:
            return furthest_end
        start = sequence.num_scheduled_tokens
        next_periodic = (start // self._snapshot_interval + 1) * self._snapshot_interval
        branch_points = [point for point in self._branch_points(sequence) if point > start]
        return min(furthest_end, next_periodic, *branch_points)

    def pin_for_step(
        self, sequence: Sequence, table: PageTable, end: int, hashes: BlockHashes
    ) -> tuple[int, ...]:
        source = table[_CURRENT]
        # A new snapshot page comes with one reference, which becomes the step's.
        target = self._allocate_snapshot(sequence, end, hashes)
        if target is None:
            target = table[_OWN]
            self.pool.retain([target])
        self.pool.retain([source])
        self._set_current(table, target)
        return source, target

    def is_final(self, table_index: int, computed: int) -> bool:
        return False  # Every token changes the state.

    def advance(
        self,
        sequence: Sequence,
        table: PageTable,
        computed: int,
        hashes: BlockHashes,
        step_table: abc.Sequence[int],
    ) -> None:
        if not step_table:
            return
        _, target = step_table
        wrote_snapshot = target != table[_OWN]
        if wrote_snapshot:
            self.pool.publish(target, self._hash_at(computed, hashes))
            self._drop_previous_snapshot(sequence, computed, hashes)

    def _branch_points(self, sequence: Sequence) -> tuple[int, int]:
        """Returns where the same prompt would start again, and where another parted from it."""
        last_position = len(sequence.request.prompt) - 1
        start_of_last_page = last_position // self._page_tokens * self._page_tokens
        return start_of_last_page, sequence.num_shared_tokens

    def _keeps_snapshot_at(self, sequence: Sequence, position: int) -> bool:
        return position in self._branch_points(sequence) or position % self._snapshot_interval == 0

    def _allocate_snapshot(self, sequence: Sequence, end: int, hashes: BlockHashes) -> int | None:
        """Returns a new page if a step that ends here is to leave a snapshot."""
        ends_with_page = end % self._page_tokens == 0
        if not self._takes_snapshots or not ends_with_page:
            return None
        is_in_prompt = end <= len(sequence.request.prompt)
        if is_in_prompt and not self._keeps_snapshot_at(sequence, end):
            return None
        # A step with a placeholder has no block hash yet, and is dropped if the request stops
        # first. So the previous snapshot has to stay until that step completes.
        has_placeholder = end > len(sequence.tokens)
        if not has_placeholder:
            if self.pool.find(self._hash_at(end, hashes)):
                return None
            self._drop_previous_snapshot(sequence, end, hashes)
        return self.pool.allocate() if self.pool.available else None

    def _drop_previous_snapshot(self, sequence: Sequence, end: int, hashes: BlockHashes) -> None:
        """A reply keeps only its latest snapshot, which the chat's next turn starts from."""
        previous = end - self._page_tokens
        is_in_reply = previous > len(sequence.request.prompt)
        if is_in_reply and not self._keeps_snapshot_at(sequence, previous):
            self.pool.unpublish(self._hash_at(previous, hashes))

    def _hash_at(self, end: int, hashes: BlockHashes) -> bytes:
        return hashes[end // self._page_tokens - 1]

    def _set_current(self, table: PageTable, page: int) -> None:
        self.pool.retain([page])
        self.pool.release([table[_CURRENT]])
        table[_CURRENT] = page


def table_manager(group: CacheGroup, pool: PagePool, *, prefix_caching: bool) -> TableManager:
    if isinstance(group, StateGroup):
        return StateTableManager(group, pool, takes_snapshots=prefix_caching)
    return KvTableManager(group, pool)
