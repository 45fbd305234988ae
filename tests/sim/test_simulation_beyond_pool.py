"""Tiers, fetches and give-aways in the seeded simulator, and proof that it can see their faults."""

from collections import Counter
from itertools import product

import pytest

from kvrelay.engine import fairness, scheduler
from kvrelay.engine.cache.pages import PagePool
from kvrelay.kvtransfer import fetcher, receiver, sender
from kvrelay.kvtransfer.pieces import PieceLender
from kvrelay.tiers.disk_reads import DiskReads
from kvrelay.tiers.host import HostTier
from support.simulator.model import (
    DelayedByReplayError,
    DroppedPageError,
    EarlyReuseError,
    ForeignReadError,
    LeakError,
    StuckError,
    UnmarkedMixError,
)
from support.simulator.world import World

DIRECTIONS = (
    "pool to host",
    "host to pool",
    "pool to disk",
    "host to disk",
    "disk to pool",
    "prefill from decode",
    "decode from decode",
    "decode from prefill",
    "lent from a lower tier",
    "given away",
)
TRAITS = ("full", "windowed", "recurrent", "overlap", "no overlap", "replies apart", "as one")
MISHAPS = (
    "pages read behind a fence",
    "cancelled while loading",
    "damaged pages read",
    "drops under a load",
    "fetched pages lost",
    "fetchers that died",
    "fetches from each other",
    "fetches that were cut short",
    "fetches whose holder died",
    "fetches whose holder froze",
    "givers that died",
    "late fetched pages fenced",
    "late fetched pages in quarantine",
    "paused streams that stayed",
    "reads that ended too late",
    "steps on mixed pages",
)


def run(seed, **options):
    return World(seed, beyond_pool=True, **{"requests": 20} | options).run()


def unused_by_fetches(monkeypatch, machine, cls, is_fetch):
    """Returns a machine's transitions, from which each is removed as a fetch takes it."""
    unused = set(machine.TRANSITIONS)
    fire = cls._fire

    def watched_fire(self, handoff, event):
        if is_fetch(handoff):
            unused.discard((handoff.state, event))
        fire(self, handoff, event)

    monkeypatch.setattr(cls, "_fire", watched_fire)
    return unused


@pytest.mark.slow
def test_no_wrong_leaked_or_reused_page_in_any_direction_under_faults(monkeypatch):
    of_receiver = unused_by_fetches(
        monkeypatch, receiver, receiver.Receiver, lambda handoff: handoff.listener
    )
    of_sender = unused_by_fetches(
        monkeypatch, sender, sender.Sender, lambda handoff: isinstance(handoff, sender.FetchHandoff)
    )
    counts = Counter()
    missing = ["everything"]
    # Any change to the engine changes what a seed does, so seeds are added until all has happened.
    for seed in range(1000):
        counts += run(seed).counts
        missing = [each for each in (*product(DIRECTIONS, TRAITS), *MISHAPS) if not counts[each]]
        missing += of_receiver - {(receiver.State.QUEUED, receiver.Event.SHUT_OUT)}
        missing += filter(_can_befall_a_fetch, of_sender)
        if seed >= 60 and not missing:
            break
    assert not missing


def _can_befall_a_fetch(transition):
    """A fetch never queues, no router cancels it, and it has only one write at a time."""
    state, event = transition
    if state is sender.State.QUEUED:
        return event is sender.Event.TURN
    if state is sender.State.FAILED:
        return event is sender.Event.QUIET
    return event is not sender.Event.CANCEL


@pytest.mark.slow
@pytest.mark.parametrize(("long_prompts", "seeds"), [(False, 30), (True, 6)])
def test_without_faults_or_deadlines_every_request_finishes(long_prompts, seeds):
    for seed in range(seeds):
        world = run(seed, faults=False, long_prompts=long_prompts)
        assert set(world.router.outcomes.values()) == {"finished"}


# Each of the following functions puts a fault into the product, which the simulator must find.


def copy_without_holding_the_page(patch):
    patch.setattr(PagePool, "retain_for_copy", lambda *_: None)
    patch.setattr(PagePool, "release_after_copy", lambda *_: None)


def evict_from_the_host_under_a_copy(patch):
    patch.setattr(HostTier, "pin", lambda self, key: self._pages[key])
    patch.setattr(HostTier, "unpin", lambda self, page: setattr(page, "pins", 0))


def trust_a_damaged_read(patch):
    def read_ended(self, call, open_load, pages, _):
        original(self, call, open_load, pages, [page.key for page in pages])

    original = DiskReads._read_ended
    patch.setattr(DiskReads, "_read_ended", read_ended)


def free_fetched_pages_at_the_deadline(patch):
    def give_up(self, fetch_id):
        original(self, fetch_id)
        if handoff := self._receiver.handoffs.get(fetch_id):
            self._receiver._unpin(handoff)
            handoff.granted = ()

    original = fetcher.Fetcher.give_up
    patch.setattr(fetcher.Fetcher, "give_up", give_up)


def count_a_short_fetch_as_whole(patch):
    def delivered(self, fetch_id, _, mixed):
        original(self, fetch_id, len(self.fetches[fetch_id].granted), mixed)

    original = fetcher.Fetcher.delivered
    patch.setattr(fetcher.Fetcher, "delivered", delivered)


def keep_a_piece_that_came_after_its_fetch_ended(patch):
    def piece_ready(self, fetch, pages):
        original(self, fetch, pages if fetch.state is sender.State.PUSHING else None)

    original = PieceLender._piece_ready
    patch.setattr(PieceLender, "_piece_ready", piece_ready)


def keep_the_host_tier_through_a_drop(patch):
    patch.setattr(HostTier, "drop_all", lambda _: None)


def forget_which_fetched_pages_are_mixed(patch):
    def delivered(self, fetch_id, num_pages, _):
        original(self, fetch_id, num_pages, ())

    original = fetcher.Fetcher.delivered
    patch.setattr(fetcher.Fetcher, "delivered", delivered)


def let_a_replay_keep_its_room(patch):
    patch.setattr(fairness, "youngest_replay", lambda _: None)


def let_paused_streams_keep_their_room(patch):
    patch.setattr(scheduler.Scheduler, "_evict_paused", lambda _: False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("break_product", "error", "faults"),
    [
        (copy_without_holding_the_page, EarlyReuseError, False),
        (evict_from_the_host_under_a_copy, EarlyReuseError, False),
        (trust_a_damaged_read, ForeignReadError, True),
        (free_fetched_pages_at_the_deadline, ForeignReadError, True),
        (count_a_short_fetch_as_whole, ForeignReadError, False),
        (keep_a_piece_that_came_after_its_fetch_ended, LeakError, True),
        (keep_the_host_tier_through_a_drop, DroppedPageError, True),
        (forget_which_fetched_pages_are_mixed, UnmarkedMixError, False),
        (let_a_replay_keep_its_room, DelayedByReplayError, False),
        (let_paused_streams_keep_their_room, StuckError, False),
    ],
)
def test_the_simulator_catches_a_broken_product(monkeypatch, break_product, error, faults):
    break_product(monkeypatch)
    with pytest.raises(error):
        for seed in range(300):
            run(seed, faults=faults)
