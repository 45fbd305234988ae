"""The rules for a cache group whose layers see only a sliding window, or the current chunk.

A sequence holds the pages within reach, and those of its steps in flight. It takes a prompt's
pages step by step, so a prompt may be much longer than the pool.

A prefix hit needs the whole window that ends where the hit ends. So a page that has gone out of
reach is worth its place in the cache only near a point where another sequence is likely to start.
All other such pages are expendable once they are beyond a handoff's margin too: they stay cached,
but are the first to be reused.

A handoff carries a margin of pages before the last window, so that the receiver has a hit for a
next turn that drops the prompt's last few tokens. Both workers cache the margin and do not keep
holding it: the sender lets go of it once it is being written, and the receiver at the commit. A
reply that moves has no margin, because its sender may hold only what is within reach.
"""

import math
from collections import abc
from dataclasses import replace

from kvrelay.engine.cache.pages import NULL_PAGE, PagePool
from kvrelay.engine.cache.pins import StepPins
from kvrelay.engine.cache.tables import BlockHashes, Claim, KvTableManager, PageTable
from kvrelay.engine.sequence import Sequence
from kvrelay.graph.cache_specs import KvGroup

# The next prompt may part from this one shortly before its end: a chat template drops the opening
# of the reply, or another question follows the same document.
_PROMPT_TAIL_TOKENS = 256
# The sender and the receiver must agree on this, so PROTOCOL_VERSION changes with it.
HANDOFF_MARGIN_PAGES = 2
WINDOWS_BETWEEN_CHECKPOINTS = 16  # A long prompt keeps at most one window in so many.
_CHECKPOINTS_POOL_DIVISOR = 8  # One prompt's checkpoints take at most an eighth of a pool.
_OPENING_POOL_DIVISOR = 4


def reach_pages(group: KvGroup, step_tokens: int = 1) -> int:
    """Returns the most pages that a sequence holds while it computes so many tokens."""
    page_tokens = group.page_tokens
    pages_behind = math.ceil((group.history_tokens - 1) / page_tokens)
    # The step may begin with the last token of a page.
    pages_ahead = math.ceil((page_tokens - 1 + step_tokens) / page_tokens)
    return pages_behind + pages_ahead


def first_held_page(group: KvGroup, computed: int) -> int:
    """Reach counts from the start of the page, because only there can a sequence resume."""
    return group.first_page(computed - computed % group.page_tokens)


def first_handed_off_page(group: KvGroup, length: int) -> int:
    """Returns the first page that a handoff carries, for a sequence of this length."""
    return first_held_page(group, max(0, length - HANDOFF_MARGIN_PAGES * group.page_tokens))


class WindowTableManager(KvTableManager):
    """A table ends with the last scheduled token, and has the null page where it is out of reach.

    A prompt that has begun is owed the pages that it still lacks for a whole window. No newcomer
    is admitted on those, so two prompts do not wait for each other's pages. A long step borrows
    whatever is available, and gives as much back when it ends.
    """

    def __init__(
        self, index: int, group: KvGroup, pool: PagePool, pins: StepPins, prompt_chunk_tokens: int
    ) -> None:
        """A prompt's step has at least `prompt_chunk_tokens` tokens, unless it is the last."""
        super().__init__(index, group, pool, pins)
        self.window_tokens = int(group.history_tokens)
        self.reach_pages = reach_pages(group, prompt_chunk_tokens)
        self._group = group
        self._prompt_chunk_tokens = prompt_chunk_tokens
        self._unfinished_tables: set[Sequence] = set()  # These do not reach their last token yet.

    # A sequence takes its pages.

    def least_pages(self, length: int) -> int:
        return min(self.pages_for(length), self.reach_pages + HANDOFF_MARGIN_PAGES)

    def claim(
        self,
        sequence: Sequence,
        computed: int,
        hashes: BlockHashes,
        watermark: int,
        step_tokens: int,
    ) -> Claim:
        """Claims the pages of the shortest first step, and asks that there be room for the rest."""
        claim = super().claim(sequence, computed, hashes, watermark, step_tokens)
        # Without room for a long step, a prompt would crawl along at one page a step.
        room_beside_window = max(0, self.pool.usable - self.reach_pages)
        step_pages = min(self.pages_for(step_tokens), room_beside_window // 2)
        lacking = self.reach_pages + step_pages - claim.pages_taken_from(self.pool)
        still_to_take = self.pages_for(len(sequence.tokens)) - len(claim.table)
        owed = max(0, min(lacking, still_to_take))
        owed_to_others = sum(map(self._owed_to, self._unfinished_tables))
        return replace(claim, watermark=watermark + owed + owed_to_others)

    def _first_needed(self, sequence: Sequence, computed: int) -> int:
        """A sender's prefix hit must include those pages of the handoff that it skips."""
        first_held = self._first_held(computed)
        length = len(sequence.tokens)
        is_received = computed == length
        if (sequence.is_sent or is_received) and not sequence.request.resumed:
            return min(first_held, first_handed_off_page(self._group, length))
        return first_held

    def _claimed_tokens(self, sequence: Sequence, computed: int) -> int:
        return min(len(sequence.tokens), computed + self._prompt_chunk_tokens)

    def begin(self, sequence: Sequence, *, is_transferred: bool) -> None:
        super().begin(sequence, is_transferred=is_transferred)
        if self.missing_pages(sequence, len(sequence.tokens)):
            self._unfinished_tables.add(sequence)

    def extend(self, sequence: Sequence, length: int) -> None:
        super().extend(sequence, length)
        if not self.missing_pages(sequence, len(sequence.tokens)):
            self._unfinished_tables.discard(sequence)

    def furthest_end(self, sequence: Sequence, watermark: int) -> int:
        """Returns how far a step can go on the pages that are available above the watermark."""
        further_pages = max(0, self.pool.available - watermark)
        return (len(self._table(sequence)) + further_pages) * self._page_tokens

    def _owed_to(self, sequence: Sequence) -> int:
        """A page that has another holder too does not come back when it goes out of reach."""
        held = self._table(sequence)[self._first_held(sequence.num_computed_tokens) :]
        lacking = self.reach_pages - sum(map(self.pool.has_one_holder, held))
        return max(0, min(lacking, self.missing_pages(sequence, len(sequence.tokens))))

    # A sequence gives up its pages.

    def hide_out_of_reach(self, sequence: Sequence, start: int) -> None:
        """Takes the pages that only the step in flight needs out of the next step's table."""
        for table_index in range(self._first_in_table(sequence), self._first_held(start)):
            sequence.table_writes[self.index, table_index] = NULL_PAGE

    def release_out_of_reach(self, sequence: Sequence, computed: int) -> None:
        table = self._table(sequence)
        for table_index in range(self._first_in_table(sequence), self._first_held(computed)):
            is_hidden_from_steps = table_index < self._first_held(sequence.num_hidden_tokens)
            if is_hidden_from_steps:
                self.pool.release([table[table_index]])
            else:
                self._pins.release(sequence, self.pool, [table[table_index]])
                sequence.table_writes[self.index, table_index] = NULL_PAGE
            table[table_index] = NULL_PAGE

    def end(self, sequence: Sequence, hashes: BlockHashes) -> None:
        """Keeps a sequence's last window cached, for its next turn or for when it resumes.

        That includes the margin, which a sender needs if the next turn adds only a few tokens.
        """
        self._unfinished_tables.discard(sequence)
        first_kept = first_handed_off_page(self._group, sequence.num_computed_tokens)
        for block_hash in reversed(hashes[first_kept : sequence.num_published_pages]):
            self.pool.keep(block_hash)

    def publish(self, sequence: Sequence, computed: int, hashes: BlockHashes) -> None:
        table = self._table(sequence)
        first_new = sequence.num_published_pages
        full_pages = min(computed // self._page_tokens, len(hashes))
        for table_index in range(first_new, full_pages):
            self.pool.publish(
                table[table_index],
                hashes[table_index],
                is_provisional=True,
                is_mixed=sequence.is_mixed,
            )
        for earliest, latest in sequence.likely_starts:
            first_kept = max(first_new, self._first_held(earliest))
            for block_hash in hashes[first_kept : min(full_pages, latest // self._page_tokens)]:
                self.pool.keep(block_hash)
        margin_before = first_handed_off_page(self._group, first_new * self._page_tokens)
        for block_hash in hashes[margin_before : first_handed_off_page(self._group, computed)]:
            self.pool.expend(block_hash)

    def _first_held(self, computed: int) -> int:
        return first_held_page(self._group, computed)

    def _first_in_table(self, sequence: Sequence) -> int:
        """Returns the first page that it holds, which at its start may be of a handoff's margin."""
        table = self._table(sequence)
        first = self._first_held(sequence.num_computed_tokens)
        while first > 0 and table[first - 1] != NULL_PAGE:
            first -= 1
        return first

    def _table(self, sequence: Sequence) -> PageTable:
        return sequence.page_tables[self.index]


def likely_starts(
    sequence: Sequence, managers: abc.Sequence[WindowTableManager], page_tokens: int
) -> list[tuple[int, int]]:
    """Returns the spans of positions at which a later prompt is likely to part from this one.

    `sequence` has just taken its prefix hit, and `managers` begins with the widest window.
    """
    widest = managers[0]
    prompt_length = sequence.prompt_length
    margin_tokens = HANDOFF_MARGIN_PAGES * page_tokens
    tail_tokens = max(margin_tokens, min(_PROMPT_TAIL_TOKENS, widest.window_tokens))
    spans = [(max(0, prompt_length - 1 - tail_tokens), prompt_length)]

    # Earlier prompts have parted from this one at these two points, as they do after a system
    # prompt. The second is known from the full-attention pages, even if its window was evicted.
    # If a prompt ends soon after such a point, its handoff needs the margin too.
    for point in (sequence.num_computed_tokens, sequence.num_shared_tokens):
        spans.append((max(0, point - margin_tokens), point))
    interval = _checkpoint_interval(prompt_length, managers, page_tokens)
    spans += [(point, point) for point in range(interval, prompt_length, interval)]

    has_full_attention = widest.index > 0
    if not has_full_attention:
        # Nothing else would show where prompts part, and routers follow a prompt from its first
        # page. So a sequence's opening is kept whole, and only what follows is expendable.
        spans.append((0, widest.pool.total // _OPENING_POOL_DIVISOR * page_tokens))
    return spans


def _checkpoint_interval(
    prompt_length: int, managers: abc.Sequence[WindowTableManager], page_tokens: int
) -> int:
    """Returns how often a prompt keeps a window, for a later one that parts from it anywhere."""
    most_checkpoints = min(
        each.pool.total // _CHECKPOINTS_POOL_DIVISOR // each.reach_pages for each in managers
    )
    least_interval = WINDOWS_BETWEEN_CHECKPOINTS * managers[0].window_tokens
    # With powers of two, prompts of different lengths have checkpoints in common.
    interval = page_tokens
    while interval < least_interval or prompt_length // interval > most_checkpoints:
        interval *= 2
    return interval
