"""The router's audits, in the seeded world of support.audit_simulator."""

import itertools
import random

import pytest

from kvrelay.services.router.routing.audits import auditor
from kvrelay.services.router.routing.audits.auditor import AuditCounts, Picker
from kvrelay.services.router.routing.audits.evidence import Evidence, PagePlace, first_difference
from kvrelay.services.router.routing.audits.purges import KNOWN_FAULT_S
from kvrelay.services.router.routing.audits.verdicts import Side
from support.audit_simulator import AuditWorld

SEEDS = range(30)


def worlds(num_workers, **state):
    for seed in SEEDS:
        world = AuditWorld(seed)
        yield world, [world.start(**state) for _ in range(num_workers)]


@pytest.mark.parametrize("fraction", [0, 0.001, 0.25, 0.9, 1])
def test_the_share_that_is_picked_is_the_fraction(fraction):
    picker = Picker(fraction, random.Random(0))
    picked = sum(picker.picks_next() for _ in range(20_000))
    assert picked == 20_000 * fraction


@pytest.mark.parametrize("gap", [1, 2, 10, 100, 1000])
def test_the_first_pick_comes_after_one_whole_gap(gap):
    picker = Picker(1 / gap, random.Random(0))
    assert [picker.picks_next() for _ in range(gap)] == [False] * (gap - 1) + [True]


def test_the_default_share_spares_no_worker_of_a_rotation():
    picker = Picker(0.001, random.Random(0))
    picked = [index for index in range(60_000) if picker.picks_next()]
    assert {index % 4 for index in picked} == {0, 1, 2, 3}


def test_only_what_both_runs_have_is_compared_and_the_earliest_difference_is_named():
    served = Evidence([5, 6, 7], [1, 2, 3], {PagePlace(0, 16): 10, PagePlace(1, 32): 11})
    shorter = Evidence([5, 6], [1, 2], {PagePlace(0, 16): 10, PagePlace(1, 31): 12})
    assert not first_difference(served, shorter, start=30)
    diverged = Evidence([5, 9, 9], [1, 8, 8], {PagePlace(0, 16): 10, PagePlace(1, 32): 12})
    assert first_difference(served, diverged, 30) == "the token that was sampled after 31 tokens"
    damaged = Evidence([9], [8], {PagePlace(0, 16): 13})
    assert first_difference(served, damaged, 30).endswith("group 0 that ends at token 16")


def test_sound_workers_of_every_kind_that_come_and_go_raise_no_alarm():
    matched = skipped = 0
    for seed in SEEDS:
        world = AuditWorld(seed)
        rng = world.rng
        world.start()
        for _ in range(400):
            worker = rng.choice(world.workers)
            luck = rng.random()
            if luck < 0.1:
                world.serve(worker)
            elif luck < 0.12:
                world.start(
                    role=rng.choice(["prefill", "decode"]),
                    arithmetic=rng.choice(["avx2", "avx512"]),
                    max_tokens=rng.choice([19, 100]),
                    is_exact=rng.random() < 0.95,
                )
            elif luck < 0.13:
                worker.draining = True
            elif luck < 0.145 and len(world.workers) > 1:
                world.lose(worker)
            else:
                world.step()
        counts = world.settle()
        assert not world.counts["suspected"]
        assert counts.matched + counts.skipped == world.counts["served"]
        matched += counts.matched
        skipped += counts.skipped
    assert matched > skipped > 0


@pytest.mark.parametrize("num_workers", [1, 2, 3, 6])
def test_a_wrong_page_is_gone_after_its_purge_however_it_has_spread(num_workers):
    for seed in SEEDS:
        world = AuditWorld(seed)
        folders = [{}, {}]
        workers = [world.start(folders[index % 2]) for index in range(num_workers)]
        world.pages_spread = True
        world.damage_page(workers[0])
        world.serve(workers[0])
        assert world.settle() == AuditCounts(mismatched=1)
        (mismatch,) = world.mismatches
        assert (mismatch.verdict.wrong_side, mismatch.verdict.faulty) == (Side.SERVED, [])
        assert not world.wrong_pages()
        assert not len(world.recent)


def test_a_worker_that_holds_no_page_of_the_request_keeps_its_cache():
    for world, (decode, prefill, other) in worlds(3):
        world.serve(other, world.new_request(token=1))
        world.damage_page(decode)
        world.serve(decode, prefill=prefill)
        world.settle()
        assert world.mismatches[0].dropped == [decode.id, prefill.id]
        assert other.pages


def test_a_worker_that_restarts_during_a_purge_does_not_bring_the_page_back_from_its_disk():
    for world, (decode, *_) in worlds(3):
        world.damage_page(decode)
        decode.folder |= decode.pages
        world.serve(decode)
        world.run_until(lambda world=world: world.counts["suspected"])
        world.lose(decode)
        world.settle()
        world.start(decode.folder)
        assert world.wrong_pages()
        world.settle()
        assert not world.wrong_pages()


def test_all_the_replies_that_one_page_has_spoilt_share_one_purge():
    for world, (decode, _) in worlds(2):
        for round_number in (1, 2):
            world.damage_page(decode)
            for _ in range(20):
                world.serve(decode)
            assert world.settle() == AuditCounts(mismatched=20 * round_number)
            assert world.counts["drops"] == round_number
            assert not world.wrong_pages()


@pytest.mark.parametrize("num_workers", [3, 4])
def test_a_broken_worker_exits_wherever_it_takes_part_and_no_other_is_blamed(num_workers):
    sides = set()
    for world, workers in worlds(num_workers):
        broken = world.rng.choice(workers)
        broken.is_broken = True
        for decode, prefill in itertools.permutations(workers, 2):
            world.serve(decode, prefill=world.rng.choice([prefill, None]))
        world.settle()
        assert set(workers) - set(world.workers) == {broken}
        assert all(worker.stores_pages for worker in workers)
        for mismatch in world.mismatches:
            assert set(mismatch.verdict.faulty) <= {broken.id}
            was_served_wrongly = mismatch.served_by[0] == broken.id
            side = mismatch.verdict.wrong_side
            assert side is (Side.SERVED if was_served_wrongly else Side.REPLAY) or (
                side is Side.UNKNOWN and not mismatch.verdict.faulty  # The exit has cut it short.
            )
            sides.add(side)
    assert sides >= {Side.SERVED, Side.REPLAY}


def test_every_worker_that_a_broken_one_could_have_given_pages_to_drops_its_own():
    for world, (broken, *others) in worlds(4, transfers_kv=True):
        broken.is_broken = True
        world.damage_page(others[-1], token=1)
        world.serve(broken)
        world.settle()
        assert world.mismatches[0].stopped == [broken.id]
        assert not world.wrong_pages()


@pytest.mark.parametrize("num_workers", [1, 2, 3])
def test_a_bit_that_flips_during_one_replay_makes_no_worker_faulty(num_workers):
    for world, workers in worlds(num_workers):
        replayer = workers[1 % num_workers]
        replayer.flips_in_replays = 1
        world.serve(workers[0])
        world.settle()
        (mismatch,) = world.mismatches
        assert mismatch.verdict == (Side.REPLAY, [], {replayer.id})
        assert world.workers == workers


def test_the_last_decode_worker_stays_though_broken_and_exits_once_there_is_another():
    world = AuditWorld(0)
    broken = world.start()
    broken.is_broken = True
    for _ in range(2):
        world.start(role="prefill")
    world.serve(broken)
    world.settle()
    assert world.mismatches[0].verdict.faulty == [broken.id]
    assert broken in world.workers
    assert not broken.stores_pages

    world.start()
    world.run_until(lambda: world.now_s > KNOWN_FAULT_S + 60)
    world.serve(broken)
    world.settle()
    assert broken not in world.workers


@pytest.mark.parametrize("broken_index", [0, 1])
def test_two_workers_that_differ_with_no_cache_are_named_and_purged_once(broken_index):
    world = AuditWorld(0)
    workers = [world.start(), world.start()]
    workers[broken_index].is_broken = True
    for count in range(1, 10):
        world.serve(workers[count % 2])
        assert world.settle() == AuditCounts(mismatched=count)
    (mismatch,) = world.mismatches
    assert mismatch.verdict.wrong_side is Side.UNKNOWN
    assert mismatch.verdict.faulty == mismatch.dropped == [worker.id for worker in workers]
    assert world.workers == workers
    assert not any(worker.stores_pages for worker in workers)

    # Once the broken one has been replaced, a wrong page is purged again.
    world.lose(workers.pop(broken_index))
    world.start()
    world.damage_page(workers[0])
    world.serve(workers[0])
    world.settle()
    assert not world.wrong_pages()


def test_both_sides_are_purged_if_the_third_run_never_gets_its_turn():
    world = AuditWorld(0)
    workers = [world.start(), world.start()]
    world.damage_page(workers[0])
    world.serve(workers[0])
    world.run_until(lambda: world.counts["suspected"])
    world.replays_run = False
    assert world.settle() == AuditCounts(mismatched=1)
    assert world.mismatches[0].verdict.wrong_side is Side.UNKNOWN
    assert world.now_s < 60
    assert world.mismatches[0].dropped == [worker.id for worker in workers]


def test_a_worker_that_never_answers_a_purge_does_not_keep_the_others_paused():
    world = AuditWorld(0)
    decode, _, hung = (world.start() for _ in range(3))
    hung.purge = lambda purge_id, *_: hung.pauses.add(purge_id)
    world.damage_page(decode)
    world.serve(decode)
    assert world.settle() == AuditCounts(mismatched=1)


def test_evidence_is_awaited_while_a_reply_goes_on_and_not_long_after_it():
    world = AuditWorld(0)
    decode = world.start()
    request = world.new_request()
    world.serve(decode, request)
    decode.reports.clear()
    world.run_until(lambda: world.now_s > 3600)
    assert world.auditor.open_count == 1
    request.attempt = None
    assert world.settle() == AuditCounts(skipped=1)


def test_a_replay_that_kills_its_worker_is_not_tried_again():
    for world, (decode, *_) in worlds(4):
        world.serve(decode, message="kills")
        assert world.settle() == AuditCounts(skipped=1)
        assert world.counts["killed by a replay"] == 1


def test_a_replay_moves_away_from_a_worker_that_drains():
    world = AuditWorld(0)
    decode, leaving = world.start(), world.start()
    world.replays_run = False
    world.serve(decode)
    world.run_until(lambda: leaving.replays)
    leaving.draining = True
    world.run_until(lambda: decode.replays and not leaving.replays)
    world.replays_run = True
    assert world.settle() == AuditCounts(matched=1)


@pytest.mark.parametrize("history", [{"blamed_losses": 1}, {"arithmetic": "avx512"}])
def test_a_request_that_has_lost_a_worker_or_changed_arithmetic_is_skipped(history):
    world = AuditWorld(0)
    decode = world.start()
    request = world.new_request()
    vars(request).update(history)
    world.serve(decode, request)
    assert world.settle() == AuditCounts(skipped=1)


@pytest.mark.parametrize(
    ("message_bytes", "kept"), [(0, auditor.MAX_OPEN_AUDITS), (auditor.MAX_OPEN_BYTES // 10, 9)]
)
def test_audits_beyond_the_limits_are_skipped_and_counted(message_bytes, kept):
    world = AuditWorld(0)
    decode = world.start()
    for _ in range(kept + 5):
        world.serve(decode, message_bytes=message_bytes)
    assert (world.auditor.open_count, world.auditor.counts.skipped) == (kept, 5)
