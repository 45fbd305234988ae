"""The tiers' decisions and the scheduler's loading path, with copies that end when a test says."""

import itertools
import logging
import random
from functools import partial

import numpy as np
import pytest

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.pages import PageKey
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.scheduler import Scheduler
from kvrelay.graph.cache_specs import KvGroup, StateGroup
from kvrelay.tiers import disk_calls
from kvrelay.tiers.io import DiskNews, PageCopy
from kvrelay.tiers.memory import CellMemory
from kvrelay.tiers.sizes import TierSizes
from kvrelay.tiers.tiers import Tiers
from support.stepping import all_rows_give, each_output

CELL = 4096
FULL = KvGroup(layers=1, heads=1, head_dim=16)
STATE = StateGroup(layers=1, heads=1, state_floats=16)


def prompt(name, pages):
    """Returns so many whole pages, and the one token that is always computed."""
    return (ord(name),) * (pages * 16 + 1)


class Rig:
    """A scheduler with tiers. It is their I/O too, and holds back the kinds of work in `hung`."""

    def __init__(self, *, pool=8, state_pool=8, host=0, disk=False, ranks=1, groups=(FULL,)):
        pages = [state_pool if group is STATE else pool for group in groups]
        self.cache = KvCache(groups, pages, b"")
        self.scheduler = Scheduler(self.cache, max_sequences=4, max_step_tokens=1024)
        page_bytes = tuple(5 * CELL if group is STATE else CELL for group in groups)
        sizes = TierSizes(page_bytes, ranks, host * CELL * ranks, disk_bytes=int(disk))
        self.tiers = Tiers(self.cache, sizes, self, self if disk else None)
        self.files = [set() for _ in range(ranks)]
        self.hung = set()
        self.copies = []
        self.touches = []
        self.cached_tokens = {}  # of each request that has finished
        self._listed = [set() for _ in range(ranks)]
        self._pending = []
        self._num_requests = 0

    def submit(self, tokens, max_tokens=1):
        self._num_requests += 1
        request_id = f"r{self._num_requests}"
        self.scheduler.add(Request(request_id, tokens, Sampling(max_tokens)))
        return request_id

    def run(self, most_turns=10_000):
        """Goes on until only hung work is left. A turn is a step, or the end of some work."""
        for _ in range(most_turns):
            if not self._step() and not self._end_one():
                return
            self.tiers.advance()

    def serve(self, tokens):
        """Returns the pages that were not computed."""
        request_id = self.submit(tokens)
        self.run()
        return self.cached_tokens[request_id] // 16

    def release(self):
        self.hung.clear()
        self.run()

    def end_work(self):
        """Ends all work that is not hung, as if during one step."""
        while self._end_one():
            self.tiers.advance()

    def let_time_pass(self, seconds):
        for now_s in (0, seconds):
            self.tiers.tick(now_s)
            self.run()

    def empty_pools(self):
        for pool in self.cache.pools:
            for block_hash in list(pool.block_hashes()):
                pool.unpublish(block_hash)

    def keys(self, tokens):
        sequence = self.scheduler.new_sequence(Request("", tokens, Sampling(1)))
        return [PageKey(0, block_hash) for block_hash in self.cache.block_hashes(sequence)]

    def _step(self):
        if batch := self.scheduler.schedule():
            for output in each_output(self.scheduler.complete(batch, all_rows_give(batch, 1))):
                if output.finish:
                    self.cached_tokens[output.request_id] = output.cached_tokens
        return bool(batch)

    def _end_one(self):
        for work in self._pending:
            kind, end = work
            if kind not in self.hung:
                self._pending.remove(work)
                end()
                return True
        return False

    # The tiers call these.

    def now_s(self):
        return 0.0

    def copy(self, copies, on_end, *, is_urgent):
        self.copies += copies
        self._pending.append(("load" if is_urgent else "store", on_end))

    def poll(self, on_end):
        def end():
            pairs = zip(self.files, self._listed, strict=True)
            news = [DiskNews(list(now - before), list(before - now)) for now, before in pairs]
            self._listed = [set(files) for files in self.files]
            on_end(news)

        self._pending.append(("poll", end))

    def read(self, pages, on_end):
        keys = {page.key for page in pages}
        self._pending.append(("read", lambda: on_end(keys.intersection(*self.files))))

    def write(self, pages, on_end):
        keys = {page.key for page in pages}
        self._pending.append(("write", partial(self._change_files, set.update, on_end, keys)))

    def touch(self, keys, on_end):
        self.touches.append(keys)
        self._pending.append(("write", on_end))

    def drop_all(self, on_end):
        self._pending.append(("write", partial(self._change_files, set.clear, on_end)))

    def _change_files(self, change, on_end, *keys):
        for files in self.files:
            change(files, *keys)
        on_end(*keys)


def stored(tokens, **options):
    """Returns a rig whose tiers have a prompt, and whose pool has not."""
    rig = Rig(**options)
    rig.serve(tokens)
    rig.empty_pools()
    return rig


# A sequence waits for its loads.


def test_requests_with_one_prefix_load_it_once_while_others_pass_them():
    rig = stored(prompt("a", 3), pool=16, host=16)
    rig.hung = {"load"}
    twins = [rig.submit(prompt("a", 3)) for _ in range(2)]
    assert rig.serve(prompt("b", 1)) == 0
    assert not rig.cached_tokens.keys() & twins
    rig.release()
    assert [rig.cached_tokens[each] for each in twins] == [48, 48]
    assert rig.tiers.host.hit_pages == 3


def test_a_cancelled_requests_pages_stay_held_until_their_load_ends_and_are_then_cached():
    rig = stored(prompt("a", 3), host=16)
    rig.hung = {"load"}
    request_id = rig.submit(prompt("a", 3))
    rig.run()
    rig.scheduler.cancel(request_id)
    assert rig.cache.counts().used == 3
    rig.release()
    assert (rig.cache.counts().used, rig.cache.counts().cached) == (0, 3)
    assert request_id not in rig.cached_tokens


def test_one_hit_draws_on_the_pool_and_on_both_tiers():
    rig = stored(prompt("a", 6), host=4, disk=True)
    rig.serve(prompt("a", 2))
    hits_before = rig.tiers.host.hit_pages
    assert rig.serve(prompt("a", 6)) == 6
    assert (rig.tiers.host.hit_pages - hits_before, rig.tiers.disk.hit_pages) == (2, 2)


def test_a_page_that_fails_to_load_is_computed_with_all_after_it_and_is_written_again():
    rig = stored(prompt("a", 5), disk=True)
    rig.hung = {"read"}
    request_id = rig.submit(prompt("a", 5))
    rig.run()
    rig.files[0].remove(rig.keys(prompt("a", 5))[2])
    rig.release()
    assert rig.cached_tokens[request_id] == 2 * 16
    assert rig.files[0] == set(rig.keys(prompt("a", 5)))


def test_pages_are_lent_from_a_tier_only_if_all_are_held_and_there_is_room():
    rig = stored(prompt("a", 3), host=16)
    answers = []
    assert rig.cache.loads.lend(rig.keys(prompt("a", 4)), 0, answers.append)
    assert not rig.cache.loads.lend(rig.keys(prompt("a", 3)), 6, answers.append)
    assert rig.cache.loads.lend(rig.keys(prompt("a", 3)), 5, answers.append)
    assert answers == [None]
    rig.run()
    pool = rig.cache.pools[0]
    expected = [pool.find(key.block_hash) for key in rig.keys(prompt("a", 3))]
    assert [ref.page for ref in answers[1]] == expected
    rig.cache.release(answers[1])
    assert rig.cache.counts().used == 0


# The host tier keeps what is most likely to be needed.


def test_a_prefix_outlasts_its_continuations():
    rig = stored(prompt("a", 6), host=8)
    rig.serve(prompt("b", 4))
    rig.empty_pools()
    assert rig.serve(prompt("a", 6)) == 4


def test_a_prompt_that_is_longer_than_the_tier_leaves_its_opening():
    assert stored(prompt("a", 7), host=3).serve(prompt("a", 7)) == 3


def test_a_hit_in_the_pool_keeps_a_prefix_in_the_tier():
    rig = Rig(pool=16, host=4)
    for name in "abac":
        rig.serve(prompt(name, 2))
    rig.empty_pools()
    assert [rig.serve(prompt(name, 2)) for name in "ab"] == [2, 0]


def test_a_replys_pages_are_stored_together_at_a_tick_and_at_its_end():
    rig = Rig(pool=16, host=16, disk=True)
    rig.submit(prompt("a", 1), max_tokens=100)
    rig.run(most_turns=70)
    assert not rig.copies
    rig.tiers.tick(0)
    assert len(rig.copies) == 2 * 5  # Each tier takes the five pages so far.
    rig.run()
    assert rig.tiers.host.held_pages == len(rig.files[0]) == 7


def test_snapshots_and_kv_share_the_budget():
    rig = Rig(host=2 * (2 + 5), groups=(FULL, STATE))
    for name in "abc":
        rig.serve(prompt(name, 2))
    rig.empty_pools()
    assert [rig.serve(prompt(name, 2)) for name in "cba"] == [2, 2, 0]


def test_cells_that_a_load_reads_are_not_given_to_another_page():
    rig = stored(prompt("a", 3), pool=16, host=4)
    rig.hung = {"load"}
    rig.copies.clear()
    rig.submit(prompt("a", 3))
    rig.serve(prompt("b", 3))
    being_read = {copy.source for copy in rig.copies if isinstance(copy.target, int)}
    written = {copy.target for copy in rig.copies if isinstance(copy.source, int)}
    assert len(being_read) == 3
    assert written
    assert not being_read & written


def test_nobody_is_preempted_for_pages_that_only_a_store_holds():
    rig = Rig(pool=9, host=16)
    rig.hung = {"store"}
    replies = [rig.submit((token,) * 15, max_tokens=40) for token in (2, 3)]
    rig.serve(prompt("a", 4))
    assert rig.cache.counts().used == 9
    rig.release()
    assert rig.cached_tokens.keys() >= set(replies)
    assert rig.scheduler.preemptions == 0


@pytest.mark.parametrize("tier", [{"host": 100}, {"disk": True}])
def test_a_preempted_sequence_resumes_from_a_tier(tier):
    rig = Rig(pool=8, groups=(FULL, STATE), **tier)
    replies = [rig.submit(prompt(name, 2), max_tokens=90) for name in "ab"]
    rig.end_work()  # Both have had their poll, and start together.
    rig.run()
    assert rig.cached_tokens.keys() == set(replies)
    assert rig.scheduler.preemptions == 1
    assert rig.scheduler.prompt_tokens_computed == 2 * len(prompt("a", 2))


@pytest.mark.parametrize("starts_early", [False, True])
def test_a_prompt_waits_for_a_snapshots_page_that_only_a_store_holds(starts_early):
    rig = Rig(pool=64, state_pool=3, host=100, groups=(FULL, STATE))
    rig.scheduler.max_step_tokens = 16
    rig.hung = {"store"}
    if starts_early:
        rig.submit(prompt("a", 1), max_tokens=10)
    else:
        rig.serve(prompt("a", 1))
        rig.submit(prompt("b", 1))
    rig.submit(prompt("c", 4))
    rig.run()
    rig.release()
    rig.empty_pools()
    assert rig.serve(prompt("c", 4)) == 4


def test_a_mixed_page_stays_mixed_in_the_host_tier_and_never_reaches_the_disk():
    rig = Rig(host=16, disk=True)
    rig.scheduler.waiting[rig.submit(prompt("a", 3))].is_mixed = True
    rig.run()
    rig.empty_pools()
    assert rig.serve(prompt("a", 5)) == 3
    rig.empty_pools()
    sequence = rig.scheduler.waiting[rig.submit(prompt("a", 5))]
    rig.run()
    assert sequence.is_mixed
    assert rig.files == [set()]


@pytest.mark.parametrize("kind", ["store", "write"])
def test_dropping_all_covers_the_stores_in_flight(kind):
    rig = Rig(host=16, disk=True)
    rig.hung = {kind}
    rig.serve(prompt("a", 3))
    rig.cache.drop_all()
    rig.release()
    assert rig.files == [set()]
    assert len(rig.tiers.host.free_cells) == 16
    assert rig.serve(prompt("a", 3)) == 0


@pytest.mark.parametrize("tier", [{"host": 16}, {"disk": True}])
def test_a_load_in_flight_brings_nothing_after_a_drop(tier):
    rig = stored(prompt("a", 3), **tier)
    rig.hung = {"load"}
    request_id = rig.submit(prompt("a", 3))
    rig.run()
    rig.cache.drop_all()
    rig.release()
    assert rig.cached_tokens[request_id] == 0


# The disk may be slow, and is shared.


def test_a_late_read_costs_a_recompute_and_one_log_line_and_never_reaches_the_pool(caplog):
    rig = stored(prompt("a", 3), disk=True)
    for _ in range(2):
        rig.hung = {"read"}
        rig.copies.clear()
        request_id = rig.submit(prompt("a", 3))
        rig.run()
        rig.let_time_pass(disk_calls.TIMEOUT_S)
        assert rig.cached_tokens[request_id] == 0
        assert rig.cache.counts().used == 0
        rig.empty_pools()
        rig.release()
        assert not any(isinstance(copy.target, int) for copy in rig.copies)
    assert rig.serve(prompt("a", 3)) == 3
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_a_hung_disk_holds_no_page_and_stops_neither_the_host_tier_nor_a_drain():
    rig = Rig(host=4000, disk=True)
    rig.serve(prompt("a", 1))
    rig.hung = {"poll", "write", "read"}
    rig.let_time_pass(disk_calls.SLOW_S)
    prompts = [(token,) * 113 for token in range(200, 400)]  # These overfill the bounce buffers.
    assert {rig.serve(each) for each in prompts} == {0}
    assert rig.cache.counts().used == 0
    assert rig.serve(prompts[0]) == 7
    assert rig.tiers.disk.has_unsaved_pages
    rig.let_time_pass(disk_calls.WRITE_TIMEOUT_S)
    assert not rig.tiers.disk.has_unsaved_pages

    rig.release()  # What the pool has lost in the meantime is written from the host tier.
    assert rig.files[0].issuperset(key for each in prompts for key in rig.keys(each))


@pytest.mark.parametrize(("write_s", "cached_tokens"), [(0, 48), (disk_calls.SLOW_S, 0)])
def test_a_request_waits_a_moment_for_evicted_pages_that_are_being_written(write_s, cached_tokens):
    rig = Rig(disk=True)
    rig.hung = {"write"}
    rig.serve(prompt("a", 3))
    rig.empty_pools()
    request_id = rig.submit(prompt("a", 3))
    assert rig.serve(prompt("b", 1)) == 0
    rig.let_time_pass(write_s)
    rig.release()
    assert rig.cached_tokens[request_id] == cached_tokens


def test_requests_that_arrive_during_a_step_all_join_the_next():
    rig = Rig(disk=True)
    rig.submit(prompt("a", 1), max_tokens=100)
    rig.run(most_turns=5)
    for name in "bc":
        rig.submit(prompt(name, 1))
    rig.end_work()
    assert len(rig.scheduler.schedule()) == 3


def test_a_prefix_that_many_requests_share_is_touched_once_a_tick_and_outlasts_them_all():
    rig = Rig(pool=16, disk=True)
    turns = [prompt("a", 2)[:-1] + prompt(name, 1) for name in "xyz"]
    for turn in turns:
        rig.serve(turn)
    rig.let_time_pass(1)
    first, second, third = map(rig.keys, turns)
    assert rig.touches == [first, [*third, second[-1]]]


def test_a_page_counts_only_while_every_rank_has_it():
    rig = Rig(disk=True, ranks=2)
    keys = rig.keys(prompt("a", 4))
    rig.files = [set(keys), set(keys[:1])]
    rig.let_time_pass(0)
    assert rig.tiers.disk.held_pages == 1
    rig.files[1].update(keys)
    rig.files[0].remove(keys[3])
    assert rig.serve(prompt("a", 4)) == 3


# Pages lie in cells.


@pytest.mark.parametrize(
    "page_bytes",
    [(1_835_008,), (1_124_352, 249_856), (393_216, 77_856_768), (1_310_720, 6_815_744)],
)
def test_real_models_pages_waste_little_of_their_cells(page_bytes):
    sizes = TierSizes(page_bytes)
    for size, cells in zip(page_bytes, sizes.page_cells, strict=True):
        assert size <= cells * sizes.cell_bytes <= size * 1.07


def test_a_page_survives_scattered_cells_and_a_bounce_buffer():
    sizes = TierSizes((CELL, 5 * CELL + 100), host_bytes=20 * CELL)
    rng = np.random.default_rng(0)
    pools = [rng.integers(256, size=(3, size), dtype=np.uint8) for size in sizes.page_bytes]
    memory = CellMemory(sizes, pools, np.zeros(sizes.rank_bytes, np.uint8))
    for seed in range(20):
        pools[1][2] = 0
        scattered = tuple(random.Random(seed).sample(range(8), 6))
        places = [1, scattered, tuple(range(10, 16)), 2]
        for source, target in itertools.pairwise(places):
            memory.copy([PageCopy(1, source, target)], is_urgent=True).result()
        assert np.array_equal(pools[1][2], pools[1][1])
