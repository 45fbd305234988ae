"""A real scheduler, whose steps read and write simulated pages."""

import math
from collections import Counter, deque
from itertools import takewhile
from operator import eq

from kvrelay.engine.batch import StepResults
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.windows import HANDOFF_MARGIN_PAGES
from kvrelay.engine.fairness import youngest_replay
from kvrelay.engine.queue_policy import QueuePolicy
from kvrelay.engine.runner.page_tables import HostPageTables
from kvrelay.engine.scheduler import Scheduler
from kvrelay.graph.cache_specs import StateGroup
from kvrelay.kernels.step_arrays import PLACEHOLDER
from support.simulator.memory import Kv, PoolMemory, context_of, is_mixed
from support.simulator.model import (
    PAGE,
    PROMPT_CHUNK,
    DelayedByReplayError,
    ForeignReadError,
    UnmarkedMixError,
    is_windowed,
    next_token,
    undisturbed,
)
from support.simulator.reach import ReachCheck

# A replay that has a step in flight is preempted only after that step.
_STEPS_TO_GIVE_WAY = 2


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
    """A real scheduler, whose steps run against the simulated memory of its pages.

    A subclass completes the steps, reacts to changes, and says which pages are being moved.
    """

    def __init__(self, world, name, arithmetic, queue_policy):
        self.name = name
        self.arithmetic = arithmetic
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
        self.memory = PoolMemory(self, cache.pools)
        self.steps = deque()
        self.is_idle = True  # As in a real worker, it schedules again only after some change.
        self._reach = ReachCheck(self) if any(map(is_windowed, world.groups)) else None
        self._overtakings = Counter()  # This is keyed by a replay and a request that it passed.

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
        if len(self.steps) < 2 and not self.is_idle:
            yield 3, self.launch
        if self.steps:
            yield 3, self.collect

    def launch(self):
        batch = self.scheduler.schedule()
        self.is_idle = not batch
        if batch:
            assert len(batch.arrays().token_ids()) <= self.scheduler.max_step_tokens
            assert not any(each.request_id in self.scheduler.loading for each in batch)
            self.steps.append(batch)
            self._check_that_replays_give_way(batch)
            if self._reach:
                self._reach.step_launched(batch)

    def _check_that_replays_give_way(self, batch):
        """The youngest replay does not go on while a request waits for its slot or its pages."""
        scheduler = self.scheduler
        replay = youngest_replay(scheduler.running.values())
        first = scheduler.next_in_line() if replay else None
        if first is None or first.request.is_replay or replay.last_step != batch.number:
            return
        tokens_of_requests = sum(
            each.end - each.start for each in batch if not each.sequence.request.is_replay
        )
        # A replay's next token takes a row of the budget, as that of any stream does.
        tokens_left = scheduler.max_step_tokens - tokens_of_requests - len(scheduler.running)
        if tokens_left >= scheduler.cache.fewest_step_tokens(first):
            self._overtakings[replay, first] += 1
            if self._overtakings[replay, first] > _STEPS_TO_GIVE_WAY:
                raise DelayedByReplayError(f"{first.request_id} waits for {replay.request_id}")

    def collect(self):
        batch = self.steps.popleft()
        token_ids = []
        proposals = {}
        for scheduled, segment in zip(batch, self.tables.segments(batch.arrays()), strict=True):
            request = self.world.router.requests[scheduled.request_id]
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
            marks = self._compute(request, segment, start, tokens)
            if is_mixed(marks, self.arithmetic):
                self.world.counts["steps on mixed pages"] += 1
                if not scheduled.sequence.is_mixed:
                    raise UnmarkedMixError(f"{request.id} has read mixed pages")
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
        if self._reach:
            self._reach.step_ended()
        self.world.step_ended()
        self.changed()

    def _compute(self, request, segment, start, tokens):
        """Checks all that a segment reads, and writes what it computes. Returns its marks."""
        prompt_length = len(request.prompt)
        separates = self.world.separates_replies
        if separates:
            assert segment.is_reply == (start >= prompt_length) == (len(tokens) > prompt_length)

        def context(length):
            return context_of(request, tokens[:length], separates)

        # Every layer's output goes into the next, so all that is read shapes all that is written.
        marks = {self.arithmetic}
        written = []
        for index, (group, table) in enumerate(zip(self.world.groups, segment.tables, strict=True)):
            if isinstance(group, StateGroup):
                assert not separates or segment.is_reply or start % PROMPT_CHUNK == 0
                read = [(table[0], 0, start)] if start else []
                written.append((index, table[1], 0, len(tokens)))
            else:
                slots = [
                    (table[position // PAGE], position % PAGE, position + 1)
                    for position in range(group.first_key(start), len(tokens))
                ]
                read = [each for each in slots if each[2] <= start]
                written += [(index, *each) for each in slots[len(read) :]]
            for page, slot, length in read:
                kv = self.memory.get((index, page), {}).get(slot)
                if kv is None or kv.context != context(length):
                    raise ForeignReadError(f"{request.id} reads {kv} in group {index} at {length}")
                marks |= kv.marks
        marks = frozenset(marks)
        for index, page, slot, length in written:
            self.memory[index, page][slot] = Kv(context(length), marks)
        return marks
