"""A real scheduler, whose steps read and write simulated pages."""

import math
from collections import deque
from itertools import takewhile
from operator import eq

from kvrelay.engine.batch import StepResults
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.windows import HANDOFF_MARGIN_PAGES
from kvrelay.engine.queue_policy import QueuePolicy
from kvrelay.engine.runner.page_tables import HostPageTables
from kvrelay.engine.scheduler import Scheduler
from kvrelay.graph.cache_specs import StateGroup
from kvrelay.kernels.step_arrays import PLACEHOLDER
from support.simulator.model import (
    PAGE,
    PROMPT_CHUNK,
    ForeignReadError,
    OutOfReachError,
    is_windowed,
    next_token,
    undisturbed,
)


def _handed_off_pages(sequence, index, group):
    """Returns the pages that a sequence holds of its last window and the margin before that."""
    length = len(sequence.tokens)
    margin_start = max(0, length - HANDOFF_MARGIN_PAGES * PAGE)
    first = _needed_indices(group, margin_start, length).start
    return {(index, page) for page in sequence.page_tables[index][first:] if page}


def _needed_indices(group, start, end):
    """Returns the table entries that the tokens up to `end` read, if they resume at a page."""
    return range(group.first_key(start - start % PAGE) // PAGE, math.ceil(end / PAGE))


class LatestFirst(QueuePolicy):
    """Has prompts start beside each other and take turns, so that they compete for pages."""

    def __init__(self, rng):
        self.rng = rng

    def priority(self, sequence, **_):
        return max(1, 1000 - sequence.arrival)

    def order(self, ready):
        self.rng.shuffle(ready)
        return sorted(ready, key=lambda sequence: sequence.is_prefilling)


class Engine:
    """A real scheduler, whose steps run against the simulated memory of its pages."""

    def __init__(self, world, queue_policy):
        self.world = world
        rng = world.rng
        pages = world.longest // PAGE + rng.randint(0, 12)
        sizes = [self._pool_size(group, pages) for group in world.groups]
        if world.long_prompts and rng.random() < 0.6:
            queue_policy = LatestFirst(rng)
        cache = KvCache(
            world.groups,
            sizes,
            b"",
            prefix_caching=rng.random() < 0.9,
            separates_replies=world.separates_replies,
            prompt_chunk_tokens=PROMPT_CHUNK,
        )
        self.scheduler = Scheduler(
            cache,
            max_sequences=rng.randint(1, 5),
            max_step_tokens=rng.randint(cache.prompt_chunk_tokens, 8),
            queue_policy=queue_policy,
            overlap_scheduling=rng.random() < 0.5,
            max_draft_tokens=0 if world.has_state else rng.choice([0, 1, 2, 2]),
            least_share=rng.randint(1, 2),
        )
        # As on a GPU, these three are kept by batch slot from step to step.
        self.tables = HostPageTables(len(world.groups))
        self.last_sampled = {}
        self.num_rejected = {}
        self.memory = {}  # This is keyed by (group, page).
        self.steps = deque()
        self.commands = deque()
        self.command_pace = rng.choice([3, 0.5])
        # These tables are as of the last step that was launched, where the others lag behind.
        self._launched_tables = HostPageTables(len(world.groups))
        self._windowed = [(i, group) for i, group in enumerate(world.groups) if is_windowed(group)]
        self._pages_of_steps = deque()  # For each step in flight, this has its windowed pages.
        self._pages_of_last_step = set()

    def _pool_size(self, group, pages):
        rng = self.world.rng
        if isinstance(group, StateGroup):
            return rng.randint(2, 8)
        if not is_windowed(group) or rng.random() < 0.2:
            return pages
        shortest_step = PROMPT_CHUNK if self.world.separates_replies and self.world.has_state else 1
        # The smallest pool that will do has a window and a step, with a part of a page at each end.
        least = math.ceil((group.history_tokens - 1) / PAGE) + math.ceil((shortest_step + 1) / PAGE)
        least += HANDOFF_MARGIN_PAGES
        return least + rng.choice([0, 0, 1, least, least + 3, 2 * least, 3 * least])

    def moves(self):
        sequences = (*self.scheduler.running.values(), *self.scheduler.waiting.values())
        backlog = any(each.num_scheduled_tokens < len(each.tokens) for each in sequences)
        if len(self.steps) < 2 and (backlog or self.steps):
            yield 3, self.launch
        if self.steps:
            yield 3, self.collect
        if self.commands:
            yield self.command_pace, lambda: self.commands.popleft()()

    def launch(self):
        if batch := self.scheduler.schedule():
            assert len(batch.arrays().token_ids()) <= self.scheduler.max_step_tokens
            self.steps.append(batch)
            if self._windowed:
                self._pages_of_steps.append(self._windowed_pages_of(batch))
                self._check_windowed_pages()

    def _windowed_pages_of(self, batch):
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

    def _check_windowed_pages(self):
        """The pools hold what is within reach of a sequence, a step or a transfer, and no more."""
        scheduler = self.scheduler
        receiving = [each for connector in scheduler.connectors for each in connector.receiving()]
        in_steps = set().union(*self._pages_of_steps)
        # A sequence that ends keeps the pages of both its steps until the second has ended.
        needed = in_steps | (self._pages_of_last_step if self.steps else set())
        needed |= {(ref.group, ref.page) for ref in self.pages_of_transfers()}
        # Rejected draft tokens leave their pages, and a start takes those of a prompt's chunk.
        tokens_ahead = 2 * scheduler.max_draft_tokens + scheduler.cache.prompt_chunk_tokens - 1
        held = set()
        for index, group in self._windowed:
            pool = scheduler.cache.pools[index]
            held |= {(index, page) for page in range(1, pool.total + 1) if pool.is_held(page)}
            sliding_prompts = 0
            for sequence in (*scheduler.running.values(), *receiving):
                end = sequence.num_scheduled_tokens + tokens_ahead
                table = sequence.page_tables[index]
                reach = _needed_indices(group, sequence.num_computed_tokens, end)
                needed |= {(index, page) for page in table[reach.start : reach.stop]}
                if sequence in receiving:
                    needed |= _handed_off_pages(sequence, index, group)
                if sequence.is_prefilling and reach.start > 0:
                    sliding_prompts += 1
                    is_longer = len(sequence.tokens) > pool.total * PAGE
                    self.world.counts["steps of a prompt longer than its pool"] += is_longer
            self.world.counts["steps with two prompts past their window"] += sliding_prompts > 1
        if not in_steps <= held:
            raise ForeignReadError(f"a step can touch {in_steps - held}, which nobody holds")
        if not held <= needed:
            raise OutOfReachError(f"{held - needed}")

    def collect(self):
        batch = self.steps.popleft()
        token_ids = []
        proposals = {}
        for scheduled, segment in zip(batch, self.tables.segments(batch.arrays()), strict=True):
            request = self.world.requests[scheduled.request_id]
            start = segment.start
            fed = tuple(segment.tokens)
            if fed[0] == PLACEHOLDER:
                start -= self.num_rejected[scheduled.slot]
                fed = (self.last_sampled[scheduled.slot], *fed[1:])
                self.world.counts["steps after drafts"] += start < segment.start
            truth = (*request.prompt, *undisturbed(request))
            num_known = start + len(fed) - len(scheduled.draft_tokens)
            tokens = truth[:start] + fed
            assert tokens[:num_known] == truth[:num_known]
            self._compute(request, segment, start, tokens)
            if not scheduled.samples:
                continue
            sampled = [next_token(tokens[:end]) for end in range(num_known, len(tokens) + 1)]
            token_ids += sampled
            accepted = sum(takewhile(bool, map(eq, sampled, scheduled.draft_tokens)))
            self.last_sampled[scheduled.slot] = sampled[accepted]
            self.num_rejected[scheduled.slot] = len(scheduled.draft_tokens) - accepted
            following = truth[num_known + accepted + 1 :][:5]
            proposals[scheduled.slot] = [x ^ (self.world.rng.random() < 0.2) for x in following]
        self.complete(batch, StepResults(token_ids, proposals=proposals))
        if self._windowed:
            self._pages_of_last_step = self._pages_of_steps.popleft()
            self._check_windowed_pages()

    def _compute(self, request, segment, start, tokens):
        """Checks all that a segment reads, and writes what it computes."""
        prompt_length = len(request.prompt)
        separates = self.world.separates_replies
        if separates:
            assert segment.is_reply == (start >= prompt_length) == (len(tokens) > prompt_length)

        def content(length):
            reply_start = prompt_length if separates and length > prompt_length else None
            return request.cache_salt, tokens[:length], reply_start

        for index, (group, table) in enumerate(zip(self.world.groups, segment.tables, strict=True)):
            if isinstance(group, StateGroup):
                assert not separates or segment.is_reply or start % PROMPT_CHUNK == 0
                if start and self.memory.get((index, table[0])) != {0: content(start)}:
                    raise ForeignReadError(f"{request.id}'s state at {start}")
                self.memory[index, table[1]] = {0: content(len(tokens))}
                continue
            for position in range(group.first_key(start), len(tokens)):
                assert table[position // PAGE] != 0
                page = self.memory.setdefault((index, table[position // PAGE]), {})
                if position >= start:
                    page[position % PAGE] = content(position + 1)
                elif page.get(position % PAGE) != content(position + 1):
                    raise ForeignReadError(f"{request.id} at {position}")
