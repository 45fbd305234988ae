"""The seeded loop, which makes one move at a time, and the checks at its end."""

import random
from collections import Counter

from kvrelay.graph.cache_specs import KvGroup, StateGroup
from support.simulator.faults import Faults
from support.simulator.memory import Contents
from support.simulator.model import LONGEST, PAGE, RANKS, StuckError, kind_of
from support.simulator.router import Router
from support.simulator.storage import Folder
from support.simulator.workers import Worker

_MOST_MOVES_WITHOUT_OUTPUT = 5000


class World:
    """`cancel_at` cancels every open request at that move.

    With `long_prompts`, the model has a window, and most prompts are several times as long.
    With `beyond_pool`, workers have tiers, fetch from each other, drain, replay and drop their
    caches, and prompts come back.
    """

    def __init__(
        self,
        seed,
        *,
        faults=True,
        cancel_at=None,
        requests=14,
        long_prompts=False,
        beyond_pool=False,
    ):
        self.rng = rng = random.Random(seed)
        self.cancel_at = cancel_at
        self.long_prompts = long_prompts
        self.beyond_pool = beyond_pool
        self.longest = 3 * LONGEST if long_prompts else LONGEST
        self.separates_replies = rng.random() < 0.4
        self.has_state = rng.random() < (0.4 if beyond_pool else 0.3)
        self.groups = self._choose_groups()
        self.arithmetics = list(RANKS) if beyond_pool and rng.random() < 0.3 else ["tp1"]
        self.contents = Contents(self.groups, self.separates_replies)
        self.faults = Faults(self, faults)
        self.router = Router(self, requests)

        self.links = []
        self.ended_links = []  # Their receivers have closed them, and have yet to cut them off.
        self.transfers = []
        self.counts = Counter()
        self.eventful_moves = []
        self.moves_made = 0
        self._ticks_since_step = 0
        self._moves_at_last_output = 0
        self.now_s = 0.0

        self.workers = []  # These are alive.
        self.every_worker = {}  # This is keyed by name.
        self._shared_folders = {each: self._new_folder() for each in self.arithmetics}
        for role in ("decode", "prefill"):
            for _ in range(rng.randint(1, 3 if beyond_pool else 2)):
                self.add_worker(role)

    def _choose_groups(self):
        rng = self.rng
        windowed_models = [[None, 3], [4], [None, 5, 2], [None, None, 4], [6, 3]]
        full_models = [] if self.long_prompts else [[None], [None], [None, None]]
        windows = rng.choice(windowed_models + full_models)
        groups = [KvGroup(1, 1, 1, window, page_tokens=PAGE) for window in windows]
        if rng.random() < 0.2:
            groups.append(KvGroup(1, 1, 1, chunk=5, page_tokens=PAGE))
        groups.sort(key=lambda group: group.history_tokens, reverse=True)
        if self.has_state:
            groups.append(StateGroup(1, 1, 1, page_tokens=PAGE, snapshot_tokens=3 * PAGE))
        return groups

    def run(self):
        router = self.router
        while router.unsent or router.open or not all(each.is_quiet for each in self.workers):
            if self.moves_made - self._moves_at_last_output > _MOST_MOVES_WITHOUT_OUTPUT:
                raise StuckError(f"{list(router.open)} are open")
            if self.moves_made == self.cancel_at:
                for request_id in list(router.open):
                    router.cancel(request_id)
            weights, moves = zip(*self._moves(), strict=True)
            (move,) = self.rng.choices(moves, weights)
            move()
            self.moves_made += 1
            if move != self._tick:
                self.eventful_moves.append(self.moves_made)
        router.check_outcomes()
        for worker in self.workers:
            worker.check_at_rest()
        return self

    def step_ended(self):
        self._ticks_since_step = 0

    def output_arrived(self):
        self._moves_at_last_output = self.moves_made

    def count_direction(self, direction, worker, groups):
        """Counts the pages that have gone some way, under each trait of theirs and the worker's."""
        overlaps = worker.scheduler.overlap_scheduling
        for group in groups:
            self.counts[direction, kind_of(self.groups[group])] += 1
            self.counts[direction, "overlap" if overlaps else "no overlap"] += 1
            self.counts[direction, "replies apart" if self.separates_replies else "as one"] += 1

    # Workers come and go.

    def ready(self, role):
        return [each for each in self.workers if each.role == role and not each.draining]

    def add_worker(self, role):
        arithmetic = self.rng.choice(self.arithmetics)
        folder = self.rng.choice([None, self._shared_folders[arithmetic], self._new_folder()])
        self._start_worker(role, arithmetic, folder)

    def kill(self, worker):
        """Unless it was draining, the worker is started again on the same disk."""
        worker.alive = False
        worker.frozen = False
        self.workers.remove(worker)
        if not worker.draining:
            self._start_worker(worker.role, worker.arithmetic, worker.folder)
        self.counts["fetchers that died"] += any(x.load for x in worker.fetching.open.values())
        self.counts["givers that died"] += bool(worker.scheduler.paused)
        for link in self.links:
            if worker in (link.source, link.target):
                link.cut()
        self.router.worker_lost(worker)

    def _start_worker(self, role, arithmetic, folder):
        name = f"{role}-{len(self.every_worker)}"
        self.every_worker[name] = Worker(self, name, role, arithmetic, folder)
        self.workers.append(self.every_worker[name])

    def _new_folder(self):
        return Folder(capacity=self.rng.choice([10, 60, 300]))

    def _awake(self):
        return [each for each in self.workers if not each.frozen]

    # The moves are listed, each with its weight.

    def _moves(self):
        self.links = [x for x in self.links if not x.broken or x.open_at_target or x.open_at_source]
        self.transfers = [each for each in self.transfers if each.pages or each.is_pending]
        for part in (*self._awake(), *self.links, *self.transfers, self.router, self.faults):
            yield from part.moves()
        for link in self.ended_links:
            yield from link.moves_after_end()
        # While everything waits for a slow move, a few ticks are as good as many.
        yield 0.5 if self._ticks_since_step < 5 else 0.02, self._tick

    def _tick(self):
        self._ticks_since_step += 1
        self.now_s += self.rng.choice([0.1, 10])
        for worker in self._awake():
            worker.tick(self.now_s)
