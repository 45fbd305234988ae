import random
import tracemalloc

from kvrelay.directory.index import BlockIndex
from kvrelay.launch.host import share_cores
from kvrelay.services.router.routing.placement import Candidate, Placer, RecentPlacements

HASHES = [b"%d" % page for page in range(256)]


def worker(name, **fields):
    return Candidate(name, max_tokens=4096, cache_pages=256, **fields)


def place(tokens, decoders, prefillers, held, *, always=False):
    listed = BlockIndex()
    for name, count in held.items():
        listed.add(name, HASHES[: count // 16])
    placer = Placer(listed, always_disaggregate=always, round_robin=False)
    return placer.place(tokens, HASHES, decoders, prefillers, now_s=0)


def test_the_holder_wins_until_its_queue_costs_more_than_it_saves():
    def choose(streams, queued):
        decoders = [worker("d1"), worker("d2", other_load=streams)]
        prefillers = [worker("p1"), worker("p2", load=queued)]
        placed = place(1000, decoders, prefillers, {"d2": 512, "p2": 512})
        return placed.decode.id, placed.prefill.id, placed.prefill_tokens

    assert choose(streams=1, queued=1000) == ("d2", "p2", 488)
    assert choose(streams=2, queued=10_000) == ("d1", "p1", 1000)


def test_workers_take_turns_when_only_a_short_opening_is_held():
    decoders = [worker("d1", last_chosen=2), worker("d2", last_chosen=1)]
    assert place(1000, decoders, [], {"d1": 64}).decode.id == "d2"


def test_what_auto_lets_decode_keep():
    def keeps(tokens, by_decode, by_prefill, *, streams=1, queued=0, always=False):
        workers = [worker("d", load=streams)], [worker("p", load=queued)]
        placed = place(tokens, *workers, {"d": by_decode, "p": by_prefill}, always=always)
        return tokens - by_decode <= placed.max_local_prefill

    assert not keeps(1, 0, 0, streams=0)
    assert not keeps(1000, 0, 0, streams=0)
    assert keeps(1000, 0, 0, streams=0, queued=500)
    assert not keeps(1000, 0, 0, queued=500)
    assert keeps(1000, 992, 992)
    assert not keeps(1000, 992, 992, always=True)
    assert keeps(2000, 1600, 96)  # a long answer, then a question of 400 tokens
    assert not keeps(4000, 3008, 2896)


def test_a_prefix_counts_only_up_to_its_first_gap():
    index, keys = BlockIndex(), [b"a", b"b", b"c"]
    index.add("all", keys)
    index.add("gap", keys)
    index.remove("gap", [b"b", b"unknown"])
    index.add("late", keys[1:])
    assert index.prefix_pages(keys) == {"all": 3, "gap": 1}
    index.forget("all")
    assert index.prefix_pages(keys) == {"gap": 1}


def test_the_index_agrees_with_plain_sets_as_workers_come_and_go():
    rng, index, held = random.Random(0), BlockIndex(), {}
    for _ in range(3000):
        name, keys = f"w{rng.randrange(70)}", rng.sample(HASHES[:6], rng.randrange(7))
        if (action := rng.random()) < 0.5:
            index.add(name, keys)
            held[name] = held.get(name, set()) | set(keys)
        elif action < 0.8:
            index.remove(name, keys)
            held[name] = held.get(name, set()) - set(keys)
        else:
            index.forget(name)
            held.pop(name, None)
        runs = {name: next(i for i in range(7) if HASHES[i] not in held[name]) for name in held}
        assert index.prefix_pages(HASHES[:6]) == {name: run for name, run in runs.items() if run}
        assert len(index) == len(set().union(*held.values()))


def test_the_indexs_memory_follows_the_blocks_that_exist():
    keys, index = [b"%d" % page for page in range(50_000)], BlockIndex()
    tracemalloc.start()
    try:
        index.add("w", keys)
        full = tracemalloc.get_traced_memory()[0]
        for start in range(500, len(keys), 500):
            index.remove("w", keys[start : start + 500])
        assert tracemalloc.get_traced_memory()[0] < full / 20
    finally:
        tracemalloc.stop()


def test_recent_placements_age_and_never_outgrow_a_pool():
    recent = RecentPlacements()
    recent.note(worker("first"), HASHES, now_s=1)
    recent.note(worker("second"), HASHES[:1], now_s=3)
    recent.note(worker("first"), [b"other"], now_s=1)
    assert recent.prefix_pages(HASHES) == {"first": 255, "second": 1}
    recent.expire(before_s=2)
    assert (recent.prefix_pages(HASHES), len(recent)) == ({"second": 1}, 1)


def test_workers_get_whole_physical_cores_while_there_are_enough():
    cores = [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert share_cores(cores, 3) == [[0, 4], [1, 5], [2, 6, 3, 7]]
    assert share_cores(cores[:1], 2) == [[0], [4]]
    assert share_cores([[0], [1]], 3) == [[0], [1], [0]]
