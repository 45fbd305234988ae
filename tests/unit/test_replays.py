"""A worker's part in audits: replays give way to everything, and a purge pauses the cache."""

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.sources import PageSource
from kvrelay.engine.request import Output, Request, Sampling, Token
from kvrelay.engine.scheduler import Scheduler
from kvrelay.graph.cache_specs import KvGroup
from kvrelay.proto.v1 import inference_pb2, worker_pb2
from kvrelay.services.worker.evidence import EvidenceKeeper
from kvrelay.services.worker.purges import Purges
from kvrelay.services.worker.sessions import RouterSession
from support.stepping import all_rows_give


def make(pages=100, max_sequences=16):
    return Scheduler(KvCache([KvGroup(1, 1, 1)], [pages], b""), max_sequences, 512)


def request(name, prompt_tokens, max_tokens=50, **fields):
    return Request(name, tuple(range(prompt_tokens)), Sampling(max_tokens), **fields)


def step(scheduler):
    """Returns how many tokens each request has had in the step."""
    batch = scheduler.schedule()
    if batch:
        scheduler.complete(batch, all_rows_give(batch, 9))
    return {each.request_id: each.end - each.start for each in batch}


def test_replays_share_a_few_tokens_of_each_step():
    scheduler = make()
    for name in ("first", "second"):
        scheduler.add(request(name, 300, is_replay=True))
    assert step(scheduler) == {"first": 64}
    scheduler.add(request("client", 200))
    assert step(scheduler) == {"client": 200, "first": 16}
    assert step(scheduler) == {"client": 1, "first": 16}
    assert scheduler.prompt_tokens_computed == 200


def test_a_replay_gives_up_its_pages_or_its_slot_at_once():
    for scheduler in (make(pages=20), make(max_sequences=1)):
        scheduler.add(request("replay", 200, is_replay=True))
        step(scheduler)
        scheduler.add(request("client", 200))
        assert step(scheduler) == {"client": 200}
        assert list(scheduler.waiting) == ["replay"]
        assert scheduler.preemptions == 0


def test_a_replay_that_keeps_being_preempted_waits_until_the_worker_is_idle():
    scheduler = make(pages=40)
    scheduler.add(request("stream", 5, max_tokens=100))
    scheduler.add(request("replay", 400, max_tokens=1, is_replay=True))
    replayed = 0
    for index in range(30):
        replayed += step(scheduler).get("replay", 0)
        scheduler.add(request(f"client-{index}", 300, max_tokens=1, cache_salt=str(index)))
        assert step(scheduler) == {"stream": 1, f"client-{index}": 300}
    assert replayed == 3 * 16
    scheduler.cancel("stream")
    assert sum(step(scheduler)["replay"] for _ in range(7)) == 400


def test_a_replay_does_not_slow_a_request_with_many_choices():
    scheduler = make()
    scheduler.add(request("replay", 5, is_replay=True))
    for index in range(10):
        scheduler.add(request(f"choice-{index}", 5, parent_id="parent"))
    step(scheduler)
    assert len(step(scheduler)) == 11


def test_a_replay_neither_reads_nor_fills_the_cache():
    scheduler = make()
    scheduler.add(request("client", 40, max_tokens=1))
    step(scheduler)
    before = scheduler.cache.counts()
    scheduler.add(request("replay", 60, max_tokens=1, is_replay=True))
    assert step(scheduler) == {"replay": 60}
    assert scheduler.cache.counts() == before


def test_autoscalers_see_no_replay_and_a_lost_router_leaves_none_behind():
    scheduler = make()
    keeper = EvidenceKeeper(scheduler, checksums=None, tasks=None, on_change=None)
    session = RouterSession("router")
    scheduler.add(request("client", 160))
    for name in ("runs", "waits"):
        keeper.start_replay(request(name, 300, is_replay=True), session)
    step(scheduler)
    status = inference_pb2.WorkerInfo(running=2, waiting=1)
    keeper.hide_replays(status)
    assert (status.running, status.waiting, session.load) == (1, 0, {})
    assert keeper.usage_without_replays() == 1 - 90 / 100

    keeper.end_session(session)
    assert [*scheduler.running, *scheduler.waiting] == ["client"]


def test_a_request_that_never_reached_the_scheduler_is_answered_with_no_tokens():
    keeper = EvidenceKeeper(make(), checksums=None, tasks=None, on_change=None)
    session = RouterSession("router")
    for name in ("open", "closed"):
        keeper.watch(request(name, 5), session)
    keeper.note_output(Output("open", Token(1), finish=None, cached_tokens=0))
    keeper.sweep({"open"})
    assert list(session.report().evidence) == [worker_pb2.Evidence(request_id="closed")]


class SharedFolder(PageSource):
    def __init__(self, block_hashes):
        self.block_hashes = block_hashes
        self.dropping = False

    def holdings(self, group, sequence):
        return self.block_hashes

    def load(self, load):
        raise AssertionError("A page was read during a purge.")

    def drop_all(self):
        self.dropping = True

    def is_dropping(self):
        return self.dropping


def hashes_of(scheduler, prompt_tokens):
    return scheduler.cache.block_hashes(scheduler.new_sequence(request("", prompt_tokens)))


def test_during_a_purge_no_tier_is_read_and_nothing_new_is_cached():
    scheduler = make()
    folder = SharedFolder(hashes_of(scheduler, 40))
    scheduler.cache.loads.sources.append(folder)
    purges = Purges(scheduler)
    session = RouterSession("router")
    purges.begin(session, worker_pb2.Purge(id=1, block_hashes=folder.block_hashes[1:]))
    purges.send_answers()
    assert not session.report().purged
    folder.dropping = False
    purges.send_answers()
    assert list(session.report().purged) == [worker_pb2.Purged(id=1, has_dropped=True)]

    # Another worker, which has yet to drop its pages, keeps them in the folder.
    scheduler.add(request("during", 40))
    assert step(scheduler) == {"during": 40}
    folder.block_hashes = ()
    purges.end_session(session)
    while step(scheduler):
        pass
    assert scheduler.cache.counts().cached == 0
    scheduler.add(request("after", 40, max_tokens=1))
    step(scheduler)
    assert scheduler.cache.counts().cached == 2


def test_a_sequence_that_is_about_to_cache_a_suspect_page_makes_its_worker_drop():
    scheduler = make()
    scheduler.add(request("running", 40))
    batch = scheduler.schedule()
    purges = Purges(scheduler)
    session = RouterSession("router")
    purges.begin(session, worker_pb2.Purge(id=1, block_hashes=[b"another request's"]))
    purges.begin(session, worker_pb2.Purge(id=2, block_hashes=hashes_of(scheduler, 40)))
    purges.send_answers()
    assert [answer.has_dropped for answer in session.report().purged] == [False, True]
    scheduler.complete(batch, all_rows_give(batch, 9))
    assert not scheduler.cache.pools[0].block_hashes()


def test_a_worker_is_paused_until_every_routers_purge_has_ended_or_is_overdue():
    scheduler = make()
    purges = Purges(scheduler)
    quick, frozen = RouterSession("quick"), RouterSession("frozen")
    for session in (quick, frozen):
        purges.begin(session, worker_pb2.Purge(id=1))
    purges.end(quick, 1)
    assert purges.tick(59) is None
    assert scheduler.cache.loads.is_paused
    assert purges.tick(61) is None
    assert not scheduler.cache.loads.is_paused


def test_a_faulty_worker_exits_only_after_it_has_emptied_its_folder_and_answered():
    scheduler = make()
    folder = SharedFolder(())
    scheduler.cache.loads.sources.append(folder)
    purges = Purges(scheduler)
    session = RouterSession("router")
    purges.begin(session, worker_pb2.Purge(id=1, must_drop=True, must_exit=True))
    assert purges.tick(1) is None
    folder.dropping = False
    assert purges.tick(2) is None
    assert session.report().purged
    assert "computes wrong bits" in str(purges.tick(3))


def test_a_worker_that_may_be_faulty_offers_no_page_to_its_tiers():
    scheduler = make()
    folder = SharedFolder(())
    offers = []
    folder.page_cached = folder.prefix_used = offers.append
    scheduler.cache.loads.sources.append(folder)
    purges = Purges(scheduler)
    session = RouterSession("router")
    purges.begin(session, worker_pb2.Purge(id=1, must_drop=True, must_stop_storing=True))
    purges.end(session, 1)
    scheduler.add(request("after", 40, max_tokens=1))
    step(scheduler)
    assert scheduler.cache.counts().cached == 2
    assert not offers
