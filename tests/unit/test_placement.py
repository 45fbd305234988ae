"""The choice of workers, and the indexes of who has cached what."""

import random
import tracemalloc

from kvrelay.directory.index import BlockIndex, TierIndex
from kvrelay.launch.host import share_cores
from kvrelay.services.router.routing.holdings import RecentPlacements
from kvrelay.services.router.routing.placement import Placer
from kvrelay.services.router.routing.worker_state import ModelSettings, WorkerState

HASHES = [b"%d" % page for page in range(256)]


def worker(name, **fields):
    return WorkerState(
        id=name,
        role="prefill" if name.startswith("p") else "decode",
        fingerprint={},
        settings=ModelSettings(("model",), digest=""),
        max_tokens=4096,
        cache_pages=256,
        **fields,
    )


def place(tokens, decoders, prefillers, held, *, always=False):
    directory_index = BlockIndex()
    for name, count in held.items():
        directory_index.add(name, HASHES[: count // 16])
    placer = Placer(directory_index, TierIndex(), always_disaggregate=always, round_robin=False)
    return placer.place(tokens, HASHES, decoders, prefillers, lenders={}, now_s=0)


def test_the_holder_wins_until_its_queue_costs_more_than_it_saves():
    def choose(streams, queued):
        decoders = [worker("d1"), worker("d2", other_load=streams)]
        prefillers = [worker("p1"), worker("p2", load=queued)]
        decision = place(1000, decoders, prefillers, {"d2": 512, "p2": 512})
        return decision.decode.id, decision.prefill.id, decision.prefill_tokens

    assert choose(streams=1, queued=1000) == ("d2", "p2", 488)
    assert choose(streams=2, queued=10_000) == ("d1", "p1", 1000)


def test_workers_take_turns_when_only_a_short_opening_is_held():
    decoders = [worker("d1", last_chosen=2), worker("d2", last_chosen=1)]
    assert place(1000, decoders, [], {"d1": 64}).decode.id == "d2"


def test_when_the_decode_worker_computes_the_prompt_itself():
    def is_local(tokens, by_decode, by_prefill, *, streams=1, queued=0, always=False):
        decoders = [worker("d", load=streams)]
        prefillers = [worker("p", load=queued)]
        cached = {"d": by_decode, "p": by_prefill}
        decision = place(tokens, decoders, prefillers, cached, always=always)
        return tokens - by_decode <= decision.max_local_prefill

    assert not is_local(1, 0, 0, streams=0)
    assert not is_local(1000, 0, 0, streams=0)
    assert is_local(1000, 0, 0, streams=0, queued=500)
    assert not is_local(1000, 0, 0, queued=500)
    assert is_local(1000, 992, 992)
    assert not is_local(1000, 992, 992, always=True)
    assert is_local(2000, 1600, 96)  # a long answer, then a question of 400 tokens
    assert not is_local(4000, 3008, 2896)


def test_a_prefix_counts_only_up_to_its_first_gap():
    index = BlockIndex()
    hashes = [b"a", b"b", b"c"]
    index.add("all", hashes)
    index.add("gap", hashes)
    index.remove("gap", [b"b", b"unknown"])
    index.add("late", hashes[1:])
    assert index.prefix_pages(hashes) == {"all": 3, "gap": 1}
    index.forget("all")
    assert index.prefix_pages(hashes) == {"gap": 1}


def test_the_index_agrees_with_plain_sets_as_workers_come_and_go():
    rng = random.Random(0)
    index = BlockIndex()
    held = {}
    for _ in range(3000):
        name = f"w{rng.randrange(70)}"
        hashes = rng.sample(HASHES[:6], rng.randrange(7))
        action = rng.random()
        if action < 0.5:
            index.add(name, hashes)
            held[name] = held.get(name, set()) | set(hashes)
        elif action < 0.8:
            index.remove(name, hashes)
            held[name] = held.get(name, set()) - set(hashes)
        else:
            index.forget(name)
            held.pop(name, None)
        runs = {name: next(i for i in range(7) if HASHES[i] not in held[name]) for name in held}
        assert index.prefix_pages(HASHES[:6]) == {name: run for name, run in runs.items() if run}
        assert len(index) == len(set().union(*held.values()))


def test_the_indexs_memory_follows_the_blocks_that_exist():
    hashes = [b"%d" % page for page in range(50_000)]
    index = BlockIndex()
    tracemalloc.start()
    try:
        index.add("w", hashes)
        full = tracemalloc.get_traced_memory()[0]
        for start in range(500, len(hashes), 500):
            index.remove("w", hashes[start : start + 500])
        assert tracemalloc.get_traced_memory()[0] < full / 20
    finally:
        tracemalloc.stop()


def test_recent_placements_age_and_never_outgrow_a_pool():
    recent = RecentPlacements()
    recent.add(worker("first"), HASHES, now_s=1)
    recent.add(worker("second"), HASHES[:1], now_s=3)
    recent.add(worker("first"), [b"other"], now_s=1)
    assert recent.prefix_pages(HASHES) == {"first": 255, "second": 1}
    recent.expire(before_s=2)
    assert (recent.prefix_pages(HASHES), len(recent)) == ({"second": 1}, 1)


def test_workers_get_whole_physical_cores_while_there_are_enough():
    cores = [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert share_cores(cores, 3) == [[0, 4], [1, 5], [2, 6, 3, 7]]
    assert share_cores(cores[:1], 2) == [[0], [4]]
    assert share_cores([[0], [1]], 3) == [[0], [1], [0]]
