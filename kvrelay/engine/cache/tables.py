"""The rules for one cache group's page tables: a page for every few tokens, or a recurrent state.

Every cache group answers the same question: which pages are needed to go on after n tokens? So
allocation, prefix hits and transfers never have to know the model.
"""

import math
from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass

from kvrelay.engine.cache.loads import Holdings
from kvrelay.engine.cache.pages import NULL_PAGE, PagePool
from kvrelay.engine.cache.pins import StepPins
from kvrelay.engine.sequence import Sequence
from kvrelay.graph.cache_specs import KvGroup, StateGroup

BlockHashes = abc.Sequence[bytes]  # There is one for each of a sequence's full pages.
PageTable = list[int]


@dataclass(frozen=True)
class Claim:
    """The page table that a sequence would get, before any page is taken."""

    table: PageTable  # It has the pages that the prefix cache holds, and else the null page.
    missing: list[int]  # These indices of the table need a new page.
    watermark: int  # This many pages must be left available.

    def pages_taken_from(self, pool: PagePool) -> int:
        """A cached page that nobody holds counts as available until a claim takes it."""
        unheld_hits = [page for page in self.table if page != NULL_PAGE and not pool.is_held(page)]
        return len(self.missing) + len(unheld_hits)

    def fits(self, pool: PagePool) -> bool:
        return self.pages_taken_from(pool) + self.watermark <= pool.available


def _missing(hashes: BlockHashes, holdings: Holdings) -> set[bytes]:
    missing = set(hashes)
    for held in holdings:
        missing = {block_hash for block_hash in missing if block_hash not in held}
    return missing


class TableManager(ABC):
    """Keeps the page tables of one cache group."""

    def __init__(self, index: int, pool: PagePool, pins: StepPins, page_tokens: int) -> None:
        self.index = index  # of the cache group
        self.pool = pool
        self._pins = pins
        self._page_tokens = page_tokens

    @abstractmethod
    def least_pages(self, length: int) -> int:
        """Returns how many pages a sequence of this length needs, to be able to run."""

    @abstractmethod
    def hit_ends(self, sequence: Sequence, hashes: BlockHashes, holdings: Holdings) -> set[int]:
        """Returns each count of pages after which the holdings have all that is needed."""

    @abstractmethod
    def hash_in_hit(self, table_index: int, hashes: BlockHashes) -> bytes | None:
        """Returns the hash of an entry's content, if the hit with these hashes supplies it."""

    @abstractmethod
    def full_entries(self, sequence: Sequence) -> range:
        """Returns the entries whose every byte follows from the computed tokens."""

    @abstractmethod
    def claim(
        self,
        sequence: Sequence,
        computed: int,
        hashes: BlockHashes,
        watermark: int,
        step_tokens: int,
    ) -> Claim:
        """Returns the table for a sequence of whose tokens `computed` need no step here.

        The rest are computed in steps of up to `step_tokens`.
        """

    @abstractmethod
    def begin(self, sequence: Sequence, *, is_transferred: bool) -> None:
        """Takes note of a sequence's new table, which a transfer or else its steps will fill."""

    @abstractmethod
    def is_final(self, table_index: int, computed: int) -> bool:
        """Says whether later prompt tokens leave this entry's page as it is now."""

    @abstractmethod
    def page_to_send(self, sequence: Sequence, table_index: int) -> int:
        """Returns the page that has the content of an entry that is final."""


class KvTableManager(TableManager):
    """A table has a page for every `page_tokens` tokens. `windows.py` adds the rules of reach."""

    def __init__(self, index: int, group: KvGroup, pool: PagePool, pins: StepPins) -> None:
        super().__init__(index, pool, pins, group.page_tokens)

    def pages_for(self, length: int) -> int:
        return (length + self._page_tokens - 1) // self._page_tokens

    def least_pages(self, length: int) -> int:
        return self.pages_for(length)

    def hit_ends(self, sequence: Sequence, hashes: BlockHashes, holdings: Holdings) -> set[int]:
        missing = _missing(hashes, holdings)
        ends = set()
        run_start = 0  # The current unbroken run of cached pages begins here.
        for end, block_hash in enumerate(hashes, start=1):
            if block_hash in missing:
                run_start = end
            if run_start <= self._first_needed(sequence, end * self._page_tokens):
                ends.add(end)
        return ends

    def hash_in_hit(self, table_index: int, hashes: BlockHashes) -> bytes | None:
        return hashes[table_index] if table_index < len(hashes) else None

    def full_entries(self, sequence: Sequence) -> range:
        return range(sequence.num_computed_tokens // self._page_tokens)

    def claim(
        self,
        sequence: Sequence,
        computed: int,
        hashes: BlockHashes,
        watermark: int,
        step_tokens: int,
    ) -> Claim:
        table = [NULL_PAGE] * self.pages_for(self._claimed_tokens(sequence, computed))
        first_needed = self._first_needed(sequence, computed)
        for index in range(first_needed, len(hashes)):
            table[index] = self.pool.find(hashes[index]) or NULL_PAGE
        missing = [index for index in range(first_needed, len(table)) if table[index] == NULL_PAGE]
        return Claim(table, missing, watermark)

    def _first_needed(self, sequence: Sequence, computed: int) -> int:
        """Returns the first page that a sequence must have, to start after so many tokens."""
        return 0

    def _claimed_tokens(self, sequence: Sequence, computed: int) -> int:
        """Returns how many tokens a sequence's table covers at its start."""
        return len(sequence.tokens)

    def begin(self, sequence: Sequence, *, is_transferred: bool) -> None:
        for table_index, page in enumerate(sequence.page_tables[self.index]):
            sequence.table_writes[self.index, table_index] = page

    def is_final(self, table_index: int, computed: int) -> bool:
        return table_index < computed // self._page_tokens

    def page_to_send(self, sequence: Sequence, table_index: int) -> int:
        return sequence.page_tables[self.index][table_index]

    def missing_pages(self, sequence: Sequence, length: int) -> int:
        """Returns how many more pages a sequence's table needs, to cover this many tokens."""
        return max(0, self.pages_for(length) - len(sequence.page_tables[self.index]))

    def extend(self, sequence: Sequence, length: int) -> None:
        """Makes a table cover this many tokens. The caller has checked that there are pages."""
        table = sequence.page_tables[self.index]
        for table_index in range(len(table), self.pages_for(length)):
            page = self.pool.allocate()
            sequence.table_writes[self.index, table_index] = page
            table.append(page)

    def publish(self, sequence: Sequence, computed: int, hashes: BlockHashes) -> None:
        """Offers the prefix cache the pages that have become full."""
        table = sequence.page_tables[self.index]
        full_pages = min(computed // self._page_tokens, len(hashes))
        for table_index in range(sequence.num_published_pages, full_pages):
            self.pool.publish(table[table_index], hashes[table_index], is_mixed=sequence.is_mixed)


# These are the two entries of a recurrent state's page table.
_CURRENT = 0
_OWN = 1
# These are the two entries of the table that a step gets.
_READ = 0
_WRITTEN = 1


class StateTableManager(TableManager):
    """A table has two entries: the page that holds the state now, and the sequence's own page.

    A step reads the state from one page and writes it to another, which is mostly the same page.
    To leave a snapshot for the prefix cache, a step writes to a new page that nothing changes
    afterwards. So neither taking a snapshot nor starting from one costs a copy.
    """

    def __init__(
        self,
        index: int,
        group: StateGroup,
        pool: PagePool,
        pins: StepPins,
        *,
        takes_snapshots: bool,
        prompt_chunk_tokens: int,
    ) -> None:
        """A prompt is cut only at multiples of `prompt_chunk_tokens`."""
        super().__init__(index, pool, pins, group.page_tokens)
        self._prompt_chunk_tokens = prompt_chunk_tokens
        self._snapshot_alignment = math.lcm(prompt_chunk_tokens, group.page_tokens)
        self._snapshot_interval = group.snapshot_tokens
        self._takes_snapshots = takes_snapshots

    def least_pages(self, length: int) -> int:
        return 2  # It needs its own page, and the snapshot that it may start from.

    def hit_ends(self, sequence: Sequence, hashes: BlockHashes, holdings: Holdings) -> set[int]:
        missing = _missing(hashes, holdings)
        return {end for end, block_hash in enumerate(hashes, start=1) if block_hash not in missing}

    def hash_in_hit(self, table_index: int, hashes: BlockHashes) -> bytes | None:
        return hashes[-1] if table_index == _CURRENT else None

    def full_entries(self, sequence: Sequence) -> range:
        """A step in flight is about to change the state."""
        return range(0) if sequence.is_in_flight else range(_CURRENT, _CURRENT + 1)

    def claim(
        self,
        sequence: Sequence,
        computed: int,
        hashes: BlockHashes,
        watermark: int,
        step_tokens: int,
    ) -> Claim:
        starts_from_snapshot = 0 < computed < len(sequence.tokens)
        snapshot = self.pool.find(hashes[-1]) if starts_from_snapshot else None
        missing = [_CURRENT, _OWN] if starts_from_snapshot and snapshot is None else [_OWN]
        # A state never grows, so it needs no watermark.
        return Claim(table=[snapshot or NULL_PAGE, NULL_PAGE], missing=missing, watermark=0)

    def begin(self, sequence: Sequence, *, is_transferred: bool) -> None:
        if is_transferred:
            own_page = sequence.page_tables[self.index][_OWN]
            self.pool.retain([own_page])
            self._set_current(sequence, own_page)

    def is_final(self, table_index: int, computed: int) -> bool:
        return False  # Every token changes the state.

    def page_to_send(self, sequence: Sequence, table_index: int) -> int:
        return sequence.page_tables[self.index][_CURRENT]

    def step_end(self, sequence: Sequence, furthest_end: int) -> int:
        """A state exists only where a step ends, so steps end where snapshots are wanted."""
        end = furthest_end
        if self._takes_snapshots:
            start = sequence.num_scheduled_tokens
            next_periodic = (start // self._snapshot_interval + 1) * self._snapshot_interval
            branch_points = [point for point in self._branch_points(sequence) if point > start]
            end = min(end, next_periodic, *branch_points)
        cuts_prompt = end < sequence.prompt_length
        return end - end % self._prompt_chunk_tokens if cuts_prompt else end

    def begin_step(self, sequence: Sequence, end: int, hashes: BlockHashes) -> int:
        """Chooses the pages that a step reads and writes. Returns the one that it writes."""
        table = sequence.page_tables[self.index]
        # A new snapshot page comes with the reference that the current state needs.
        written = self._allocate_snapshot(sequence, end, hashes)
        if written is None:
            written = table[_OWN]
            self.pool.retain([written])
        sequence.table_writes[self.index, _READ] = table[_CURRENT]
        sequence.table_writes[self.index, _WRITTEN] = written
        self._set_current(sequence, written)
        return written

    def end_step(
        self, sequence: Sequence, written: int, computed: int, hashes: BlockHashes
    ) -> None:
        """Offers the prefix cache the snapshot that a step has left, if it has left one."""
        if written != sequence.page_tables[self.index][_OWN]:
            self.pool.publish(
                written,
                self._hash_at(computed, hashes),
                is_provisional=self._is_passing_snapshot(sequence, computed),
                is_mixed=sequence.is_mixed,
            )
            self._drop_previous_snapshot(sequence, computed, hashes)

    def end(self, sequence: Sequence, hashes: BlockHashes) -> None:
        """Keeps a sequence's last snapshot cached, for its next turn or for when it resumes."""
        for block_hash in hashes[: sequence.num_published_pages][-1:]:
            self.pool.keep(block_hash)

    def _branch_points(self, sequence: Sequence) -> tuple[int, int]:
        """Returns where the same prompt would start again, and where another parted from it."""
        last_position = sequence.prompt_length - 1
        shared = sequence.num_shared_tokens
        alignment = self._snapshot_alignment
        return last_position - last_position % alignment, shared - shared % alignment

    def _keeps_snapshot_at(self, sequence: Sequence, position: int) -> bool:
        return position in self._branch_points(sequence) or position % self._snapshot_interval == 0

    def _allocate_snapshot(self, sequence: Sequence, end: int, hashes: BlockHashes) -> int | None:
        """Returns a new page if a step that ends here is to leave a snapshot."""
        ends_with_page = end % self._page_tokens == 0
        if not self._takes_snapshots or not ends_with_page:
            return None
        is_in_prompt = end <= sequence.prompt_length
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
        """A reply keeps only its latest snapshot. A resumed reply starts from that.

        So does a chat's next turn, unless replies are hashed apart from prompts.
        """
        previous = end - self._page_tokens
        if self._is_passing_snapshot(sequence, previous):
            self.pool.unpublish(self._hash_at(previous, hashes))

    def _is_passing_snapshot(self, sequence: Sequence, position: int) -> bool:
        is_in_reply = position > sequence.prompt_length
        return is_in_reply and not self._keeps_snapshot_at(sequence, position)

    def _hash_at(self, end: int, hashes: BlockHashes) -> bytes:
        return hashes[end // self._page_tokens - 1]

    def _set_current(self, sequence: Sequence, page: int) -> None:
        """Takes over one of the caller's references to the page."""
        table = sequence.page_tables[self.index]
        self._pins.release(sequence, self.pool, [table[_CURRENT]])
        table[_CURRENT] = page
