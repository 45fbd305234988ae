"""Checks that windowed pools hold what a sequence, a step or a transfer can reach, and no more."""

import math
from collections import deque

from kvrelay.engine.cache.windows import HANDOFF_MARGIN_PAGES
from kvrelay.engine.runner.page_tables import HostPageTables
from kvrelay.engine.sequence import NO_SLOT
from support.simulator.model import PAGE, ForeignReadError, OutOfReachError, is_windowed


def _handed_off_pages(sequence, index, group):
    """Returns the pages that a sequence holds of its last window and the margin before that."""
    length = len(sequence.tokens)
    margin_start = max(0, length - HANDOFF_MARGIN_PAGES * PAGE)
    first = _needed_indices(group, margin_start, length).start
    return {(index, page) for page in sequence.page_tables[index][first:] if page}


def _needed_indices(group, start, end):
    """Returns the table entries that the tokens up to `end` read, if they resume at a page."""
    return range(group.first_key(start - start % PAGE) // PAGE, math.ceil(end / PAGE))


class ReachCheck:
    """Follows one engine's steps. Pages are given as (group, page)."""

    def __init__(self, engine):
        groups = engine.world.groups
        self._engine = engine
        self._scheduler = engine.scheduler
        self._windowed = [(i, group) for i, group in enumerate(groups) if is_windowed(group)]
        # These tables are as of the last step that was launched, where the engine's lag behind.
        self._launched_tables = HostPageTables(len(groups))
        self._pages_of_steps = deque()  # For each step in flight, this has its windowed pages.
        self._pages_of_last_step = set()

    def step_launched(self, batch):
        self._pages_of_steps.append(self._pages_of(batch))
        self._check()

    def step_ended(self):
        self._pages_of_last_step = self._pages_of_steps.popleft()
        self._check()

    def _pages_of(self, batch):
        segments = self._launched_tables.segments(batch.arrays())
        pages = {
            (index, page)
            for index, _ in self._windowed
            for segment in segments
            for page in segment.tables[index]
            if page
        }
        for scheduled in batch:
            sequence = scheduled.sequence
            # After a hit, a sender holds the margin until its first step ends, even if cancelled.
            if sequence.is_sent and scheduled.start == sequence.num_computed_tokens:
                for index, group in self._windowed:
                    pages |= _handed_off_pages(sequence, index, group)
        return pages

    def _check(self):
        in_steps = set().union(*self._pages_of_steps)
        # A sequence that ends keeps the pages of both its steps until the second has ended.
        needed = in_steps | (self._pages_of_last_step if self._pages_of_steps else set())
        needed |= self._engine.pages_of_transfers()
        held = set()
        for index, group in self._windowed:
            pool = self._scheduler.cache.pools[index]
            held |= {(index, page) for page in range(1, pool.total + 1) if pool.is_held(page)}
            needed |= self._pages_of_sequences(index, group)
            self._count_sliding_prompts(group, pool)
        if not in_steps <= held:
            raise ForeignReadError(f"a step can touch {in_steps - held}, which nobody holds")
        # Nothing shows which pages a lent piece holds, until the tiers have brought the rest.
        if not held <= needed and not self._engine.is_loading_for_peer:
            raise OutOfReachError(f"{held - needed}")

    def _pages_of_sequences(self, index, group):
        scheduler = self._scheduler
        receiving = [each for connector in scheduler.connectors for each in connector.receiving()]
        paused = [each for each in scheduler.paused.values() if each.page_tables]
        # Rejected draft tokens leave their pages, and a start takes those of a prompt's chunk.
        tokens_ahead = 2 * scheduler.max_draft_tokens + scheduler.cache.prompt_chunk_tokens - 1
        pages = set()
        for sequence in (
            *scheduler.running.values(),
            *scheduler.loading.values(),
            *paused,
            *receiving,
        ):
            awaits_first_step = sequence.slot == NO_SLOT
            end = sequence.num_scheduled_tokens + tokens_ahead + (1 if awaits_first_step else 0)
            reach = _needed_indices(group, sequence.num_computed_tokens, end)
            table = sequence.page_tables[index]
            pages |= {(index, page) for page in table[reach.start : reach.stop]}
            if sequence in receiving or (sequence.is_sent and awaits_first_step):
                pages |= _handed_off_pages(sequence, index, group)
        return pages

    def _count_sliding_prompts(self, group, pool):
        counts = self._engine.world.counts
        sliding = [
            each
            for each in self._scheduler.running.values()
            if each.is_prefilling and _needed_indices(group, each.num_computed_tokens, 0).start > 0
        ]
        longer_than_pool = [each for each in sliding if len(each.tokens) > pool.total * PAGE]
        counts["steps of a prompt longer than its pool"] += len(longer_than_pool)
        counts["steps with two prompts past their window"] += len(sliding) > 1
