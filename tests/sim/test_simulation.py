"""The handoff of prompts in the seeded simulator, and proof that the simulator can see faults."""

from collections import Counter

import pytest

from kvrelay.engine.cache.pins import StepPins
from kvrelay.engine.cache.windows import WindowTableManager
from kvrelay.kvtransfer import receiver, sender
from support.simulator.model import ForeignReadError, OutOfReachError
from support.simulator.network import Link
from support.simulator.world import World


class Watched(dict):
    def __init__(self, table):
        super().__init__(table)
        self.unused = set(table)

    def __getitem__(self, key):
        self.unused.discard(key)
        return super().__getitem__(key)


@pytest.mark.slow
def test_no_foreign_read_one_outcome_and_no_lost_page_through_every_transition(monkeypatch):
    tables = []
    for machine in (receiver, sender):
        tables.append(Watched(machine.TRANSITIONS))
        monkeypatch.setattr(machine, "TRANSITIONS", tables[-1])
    counts = Counter()
    wanted = Counter({"no room": 1, "preemptions": 50, "resumed": 50})
    wanted.update({"late pages fenced": 50, "steps after drafts": 20})
    # Any change to the engine changes what a seed does, so seeds are added until all has happened.
    for seed in range(2000):
        world = World(seed).run()
        counts += world.counts
        counts.update(world.router.outcomes.values())
        counts["preemptions"] += sum(each.scheduler.preemptions for each in world.workers)
        missing = [*(wanted - counts), *(each for table in tables for each in table.unused)]
        if seed >= 200 and not missing:
            break
    assert not missing


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_cancellation_at_every_step(seed):
    moves = World(seed, faults=False, requests=3).run().eventful_moves
    worlds = [World(seed, faults=False, requests=3, cancel_at=at).run() for at in moves]
    assert {"finished", "cancelled"} <= {
        o for world in worlds for o in world.router.outcomes.values()
    }


@pytest.mark.slow
def test_without_faults_every_request_finishes():
    for seed in range(40):
        assert set(World(seed, faults=False).run().router.outcomes.values()) == {"finished"}


@pytest.mark.slow
@pytest.mark.parametrize(("faults", "seeds"), [(True, 50), (False, 25)])
def test_prompts_longer_than_a_windowed_pool_hold_only_their_reach_and_finish(faults, seeds):
    counts = Counter()
    wanted = Counter()
    wanted["steps of a prompt longer than its pool"] = 2000
    wanted["steps with two prompts past their window"] = 20
    for seed in range(400):
        world = World(seed, faults=faults, long_prompts=True).run()
        counts += world.counts
        assert faults or set(world.router.outcomes.values()) == {"finished"}
        if seed >= seeds and counts >= wanted:
            break
    assert counts >= wanted


def test_the_simulator_catches_windowed_pages_that_are_taken_early(monkeypatch):
    def extend_further(self, sequence, length):
        extend(self, sequence, length)
        if self.pool.available > 1:
            extend(self, sequence, min(len(sequence.tokens), length + 4))

    extend = WindowTableManager.extend
    monkeypatch.setattr(WindowTableManager, "extend", extend_further)
    with pytest.raises(OutOfReachError):
        for seed in range(20):
            World(seed, faults=False, long_prompts=True).run()


def test_the_simulator_catches_a_windowed_page_freed_under_a_step(monkeypatch):
    monkeypatch.setattr(WindowTableManager, "hide_out_of_reach", lambda *_: None)
    with pytest.raises(ForeignReadError):
        for seed in range(20):
            World(seed, faults=False, long_prompts=True).run()


def test_the_simulator_catches_pages_freed_on_a_timeout(monkeypatch):
    key = (receiver.State.DRAINING, receiver.Event.UNSURE)
    monkeypatch.setitem(
        receiver.TRANSITIONS, key, (receiver.State.CLOSED, receiver.Receiver._unpin)
    )
    with pytest.raises(ForeignReadError):
        for seed in range(500):
            World(seed).run()


def test_the_simulator_catches_pages_freed_under_a_step(monkeypatch):
    monkeypatch.setattr(
        StepPins, "release", lambda self, sequence, pool, pages: pool.release(pages)
    )
    with pytest.raises(ForeignReadError):
        for world in map(World, range(500)):
            if not world.has_state:  # A state's page that is freed early trips the pool itself.
                world.run()


def test_the_simulator_catches_a_fence_that_lets_a_commit_follow(monkeypatch):
    def fence_early(self):
        if self.open_at_target and self.target.fences and self.world.rng.random() < 0.01:
            self.fenced = True
        return moves(self)

    moves = Link.moves
    monkeypatch.setattr(Link, "moves", fence_early)
    with pytest.raises(ForeignReadError):
        for seed in range(50):
            World(seed, faults=False).run()


def test_the_simulator_catches_a_commit_that_overtakes_its_writes(monkeypatch):
    key = (sender.State.PUSHING, sender.Event.ALL_PUSHED)
    monkeypatch.setitem(sender.TRANSITIONS, key, (sender.State.CLOSED, sender.Sender._commit))
    monkeypatch.setattr(
        sender.Sender, "write_ended", lambda self, write, _: self._cache.release(write.sources)
    )
    with pytest.raises(ForeignReadError):
        for seed in range(50):
            World(seed, faults=False).run()
