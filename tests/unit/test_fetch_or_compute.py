"""How a router counts the pages in tiers and on peers, and when it has them fetched."""

import random
import tracemalloc
from collections import Counter

import pytest

from kvrelay.directory.index import SHORT_HASH_BYTES, BlockIndex, Tier, TierIndex
from kvrelay.services.router.routing.costs import Rates
from kvrelay.services.router.routing.holdings import listed_holdings
from kvrelay.services.router.routing.placement import Placer
from kvrelay.services.router.routing.requests import Holder, Holders
from kvrelay.services.router.routing.worker_state import ModelPool, ModelSettings, WorkerState
from kvrelay.services.telemetry import rates

HASHES = [random.Random(page).randbytes(16) for page in range(256)]
PROMPT_TOKENS = 4096


def short(block_hashes):
    return b"".join(block_hash[:SHORT_HASH_BYTES] for block_hash in block_hashes)


def worker(name, **fields):
    return WorkerState(
        id=name,
        role="prefill" if name.startswith("p") else "decode",
        fingerprint={},
        settings=ModelSettings(("model",), digest=""),
        max_tokens=8192,
        **{"cache_pages": 512, "transfers_kv": True} | fields,
    )


def placer_of(*, pool=None, host=None, disk=None, round_robin=False):
    """Each place maps workers to how many of the prompt's first pages they have there."""
    pools = BlockIndex()
    for name, count in (pool or {}).items():
        pools.add(name, HASHES[:count])
    tiers = TierIndex()
    for tier, counts in ((Tier.HOST, host), (Tier.DISK, disk)):
        for name, count in (counts or {}).items():
            tiers.begin_listing(name, tier)
            tiers.add(name, tier, short(HASHES[:count]))
    return Placer(pools, tiers, always_disaggregate=False, round_robin=round_robin)


def place(placer, *workers):
    pool = ModelPool(workers)
    return placer.place(PROMPT_TOKENS, HASHES, pool.decoders, pool.prefillers, pool.lenders, 0)


def test_holdings_agree_with_plain_sets_as_tiers_change_and_workers_come_and_go():
    rng = random.Random(0)
    prompt = HASHES[:5]
    pools = BlockIndex()
    tiers = TierIndex()
    held = {}  # by worker and place
    for _ in range(1500):
        name = f"w{rng.randrange(5)}"
        tier = rng.choice([None, *Tier])
        hashes = rng.sample(prompt, rng.randrange(6))
        action = rng.random()
        if action < 0.1:
            pools.forget(name)
            tiers.forget(name)
            held = {key: blocks for key, blocks in held.items() if key[0] != name}
        elif action < 0.15:
            list(tiers.sweep())
        elif tier is None:
            pools.forget(name)
            pools.add(name, hashes)
            held[name, None] = set(hashes)
        elif action < 0.4 or (name, tier) not in held:
            tiers.begin_listing(name, tier)
            tiers.add(name, tier, short(hashes))
            tiers.end_listing(name, tier)
            held[name, tier] = set(hashes)
        elif action < 0.7:
            tiers.add(name, tier, short(hashes))
            held[name, tier] |= set(hashes)
        else:
            tiers.remove(name, tier, short(hashes))
            held[name, tier] -= set(hashes)

        holdings = listed_holdings(pools, tiers, prompt)
        for name in (f"w{number}" for number in range(5)):
            found_in = Counter()
            for block_hash in prompt:
                places = [at for at in (None, *Tier) if block_hash in held.get((name, at), ())]
                if not places:
                    break
                found_in[places[0]] += 1
            assert holdings.pages.get(name, 0) == found_in.total()
            del found_in[None]
            assert holdings.in_tiers.get(name, Counter()) == found_in


def test_a_tiers_earlier_listing_counts_until_the_new_one_is_whole():
    tiers = TierIndex()
    tiers.begin_listing("w", Tier.DISK)
    tiers.add("w", Tier.DISK, short(HASHES[:9]))
    tiers.begin_listing("w", Tier.DISK)
    tiers.add("w", Tier.DISK, short(HASHES[:4]))
    assert listed_holdings(BlockIndex(), tiers, HASHES).pages == {"w": 9}
    tiers.end_listing("w", Tier.DISK)
    assert listed_holdings(BlockIndex(), tiers, HASHES).pages == {"w": 4}


def test_workers_on_one_disk_cost_a_router_the_memory_of_one_until_they_leave():
    short_hashes = random.Random(0).randbytes(SHORT_HASH_BYTES * 10_000)
    tiers = TierIndex()
    used_bytes = []
    tracemalloc.start()
    try:
        for name in "abcdefghijkl":
            tiers.begin_listing(name, Tier.DISK)
            tiers.add(name, Tier.DISK, short_hashes)
            used_bytes.append(tracemalloc.get_traced_memory()[0])
        for name in "abcdefghijkl":
            tiers.forget(name)
        list(tiers.sweep())
        left_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert used_bytes[-1] < 1.1 * used_bytes[0] < 100 * 10_000
    assert left_bytes < used_bytes[0] / 10


def test_the_same_hit_is_worth_less_the_further_away_it_is():
    placer = placer_of(pool={"d-pool": 200}, host={"d-host": 200}, disk={"d-disk": 200})
    nearest_first = [worker(name) for name in ("d-pool", "d-host", "d-disk", "d-none")]
    for start, nearest in enumerate(nearest_first):
        assert place(placer, *reversed(nearest_first[start:])).decode is nearest


def test_a_slow_disk_loses_to_a_shorter_hit_in_a_pool():
    def choose(from_disk):
        on_disk = worker("d1", rates=Rates(computed=1000, from_disk=from_disk), transfers_kv=False)
        in_pool = worker("d2", transfers_kv=False)
        return place(placer_of(pool={"d2": 120}, disk={"d1": 200}), on_disk, in_pool).decode.id

    assert choose(from_disk=0) == "d1"
    assert choose(from_disk=20_000) == "d1"
    assert choose(from_disk=2000) == "d2"


def test_a_busy_holder_is_fetched_from_and_not_waited_for():
    holder = worker("d1", load=6)
    decision = place(placer_of(pool={"d1": 200}), holder, worker("d2"))
    assert (decision.decode.id, decision.decode_holders.best.worker) == ("d2", holder)


@pytest.mark.parametrize(
    ("pages", "fetchers_rates", "holders_disk_rate", "is_fetched"),
    [
        (1, Rates(), 0, True),
        (200, Rates(computed=1e6), 0, True),
        (200, Rates(from_peers=10), 0, True),
        (200, Rates(computed=2000, from_peers=1500), 0, True),
        (200, Rates(computed=2000, from_peers=500), 0, False),
        (2, Rates(computed=2000, from_peers=500), 0, True),
        (200, Rates(computed=1e6, from_peers=1e5), 0, True),
        (200, Rates(computed=2000, from_peers=1e5), 500, False),
    ],
)
def test_a_prefix_is_fetched_unless_that_is_measured_to_be_much_slower(
    pages, fetchers_rates, holders_disk_rate, is_fetched
):
    holder = worker("d1", draining=True, rates=Rates(from_disk=holders_disk_rate))
    fetcher = worker("d2", rates=fetchers_rates)
    decision = place(placer_of(disk={"d1": pages}), holder, fetcher)
    assert (decision.decode_holders.best is not None) == is_fetched


@pytest.mark.parametrize(
    ("holders_fields", "fetchers_fields"),
    [
        ({"silent": True}, {}),
        ({"transfers_kv": False}, {}),
        ({}, {"transfers_kv": False}),
        ({}, {"cache_pages": 0}),
    ],
)
def test_no_holder_is_named_where_no_kv_can_move(holders_fields, fetchers_fields):
    holder = worker("d1", last_chosen=9, **holders_fields)
    fetcher = worker("d2", **fetchers_fields)
    decision = place(placer_of(pool={"d1": 200}, round_robin=True), holder, fetcher)
    assert (decision.decode, decision.decode_holders) == (fetcher, Holders())


def test_the_longest_holder_is_named_and_among_equals_one_of_the_same_arithmetic():
    def holder_among(pages):
        workers = [worker("d"), worker("p-odd", arithmetic="other"), worker("p-new")]
        workers.append(worker("p-old", draining=True))
        return place(placer_of(pool=pages), *workers).prefill_holders.best.worker.id

    assert holder_among({"d": 100, "p-old": 90}) == "d"
    assert holder_among({"d": 100, "p-odd": 100}) == "d"
    assert holder_among({"d": 100, "p-old": 100}) == "p-old"


def test_the_next_longest_holder_is_the_fallback_even_if_the_fetcher_seems_to_have_more():
    placer = placer_of(pool={"d1": 100, "d2": 20, "p2": 90}, round_robin=True)
    decode, _, _, earlier_prefill = workers = list(map(worker, ("d1", "d2", "p1", "p2")))
    decision = place(placer, *workers)
    assert decision.prefill_holders == Holders(Holder(decode, 1600), Holder(earlier_prefill, 1440))
    assert decision.decode_holders == Holders(fallback=Holder(earlier_prefill, 1440))


def test_a_shorter_holder_is_named_if_the_longest_has_too_slow_a_disk():
    placer = placer_of(pool={"d2": 150}, disk={"d1": 200})
    slow = worker("d1", draining=True, rates=Rates(from_disk=100))
    quick = worker("d2", draining=True)
    decision = place(placer, slow, quick, worker("d3", rates=Rates(computed=2000)))
    assert decision.decode_holders == Holders(Holder(quick, 2400))


def test_pages_that_are_yet_to_be_computed_hide_no_real_holder():
    placer = placer_of(pool={"d": 100}, round_robin=True)
    workers = [worker("d", load=1), worker("p1"), worker("p2")]
    decisions = [place(placer, *workers) for _ in range(3)]
    assert [each.prefill.id for each in decisions] == ["p1", "p2", "p1"]
    assert {each.prefill_holders.best.worker.id for each in decisions} == {"d"}


def test_a_transfer_rate_ignores_small_transfers_and_recovers_from_a_bad_spell(monkeypatch):
    now_s = 0
    monkeypatch.setattr(rates, "monotonic", lambda: now_s)
    rate = rates.TransferRate()
    for _ in range(20):
        rate.add(tokens=16, seconds=0.01)
    assert rate.per_second() == 0
    rate.add(tokens=1000, seconds=4)
    assert rate.per_second() == 0
    rate.add(tokens=1000, seconds=2)
    rate.add(tokens=1000, seconds=5)
    assert rate.per_second() == 500
    now_s = 60
    assert rate.per_second() == 0


def test_the_compute_rate_weighs_each_step_by_its_time_and_ignores_steps_of_replies():
    rate = rates.ComputeRate()
    rate.add(tokens=100, seconds=1)
    assert rate.per_second() == 0
    rate.add(tokens=0, seconds=9)
    rate.add(tokens=900, seconds=3)
    assert rate.per_second() == 250
