from kvrelay.cli.host import share_cores
from kvrelay.directory.index import BlockIndex
from kvrelay.services.router.placement import Candidate, RecentPlacements, place


def worker(name, held=0, load=0, last=0):
    return Candidate(name, held, load, last)


def test_the_holder_wins_until_its_queue_costs_more_than_it_saves():
    def choose(load):
        decoders = [worker("d1"), worker("d2", held=512, load=load // 200)]
        prefillers = [worker("p1"), worker("p2", held=512, load=load)]
        return place(1000, decoders, prefillers, always_disaggregate=True)

    assert choose(load=200) == ("d2", "p2")
    assert choose(load=600) == ("d1", "p1")


def test_equal_workers_take_turns():
    decoders = [worker("d1", last=2), worker("d2", last=1)]
    assert place(10, decoders, [], always_disaggregate=True) == ("d2", None)


def test_auto_keeps_only_a_short_remainder_on_decode():
    def prefill(tokens, held, always=False):
        return place(tokens, [worker("d", held)], [worker("p")], always_disaggregate=always)[1]

    assert prefill(1, held=0) == "p"
    assert prefill(1000, held=992) is None
    assert prefill(1000, held=992, always=True) == "p"
    assert prefill(4000, held=3000) == "p"


def test_a_prefix_counts_only_up_to_its_first_gap():
    index, keys = BlockIndex(), [b"a", b"b", b"c"]
    index.add("all", keys)
    index.add("gap", keys)
    index.remove("gap", [b"b", b"unknown"])
    index.add("late", keys[1:])
    assert index.prefix_pages(keys) == {"all": 3, "gap": 1}
    index.forget("all")
    assert index.prefix_pages(keys) == {"gap": 1}


def test_recent_placements_age():
    recent = RecentPlacements()
    recent.note("first", [b"a", b"b"], now_s=1)
    recent.note("second", [b"a"], now_s=3)
    assert recent.prefix_pages([b"a", b"b"], since_s=0) == {"first": 2, "second": 1}
    assert recent.prefix_pages([b"a", b"b"], since_s=2) == {"second": 1}


def test_workers_get_whole_physical_cores_while_there_are_enough():
    cores = [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert share_cores(cores, 3) == [[0, 4], [1, 5], [2, 6, 3, 7]]
    assert share_cores(cores[:1], 2) == [[0], [4]]
    assert share_cores([[0], [1]], 3) == [[0], [1], [0]]
