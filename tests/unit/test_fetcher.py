"""Fetches and paused replies between two workers, whose messages and writes the test delivers."""

from dataclasses import replace

import pytest

from kvrelay.engine.batch import StepResults
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.pages import PageRef
from kvrelay.engine.request import Finish, Holder, Request, Sampling
from kvrelay.engine.scheduler import Scheduler
from kvrelay.graph.cache_specs import KvGroup
from kvrelay.kvtransfer import messages
from kvrelay.kvtransfer.fetcher import Fetcher, Outcome
from kvrelay.kvtransfer.receiver import SHUT_OUT_TIMEOUT_S, Receiver
from kvrelay.kvtransfer.sender import Sender
from support.stepping import all_rows_give, each_output

PAGE = 2
PROMPT = tuple(range(21))  # It has ten whole pages.


class Worker:
    """It is the I/O of its own sender, receiver and fetcher."""

    def __init__(self, name, pages=32, *, can_fence=True, separates_replies=False):
        groups = [KvGroup(1, 1, 1, page_tokens=PAGE)]
        self.name = name
        self.cache = KvCache(groups, [pages], b"", separates_replies=separates_replies)
        self.pool = self.cache.pools[0]
        self.scheduler = Scheduler(self.cache, max_sequences=8, max_step_tokens=64)
        self.sender = Sender(self.scheduler, self)
        self.receiver = Receiver(self.scheduler, self, drain_timeout_s=1)
        self.fetcher = Fetcher(name, self.scheduler, self.receiver, self, can_fence=can_fence)
        self.peer = None
        self.inbox = []
        self.writes = []
        self.asked = []
        self.outcomes = []
        self.outputs = []
        self.commits = {}

    def send(self, _, message):
        self.peer.inbox.append(message)

    def write(self, write):
        self.writes.append(write)

    def done(self, request_id, committed):
        self.commits[request_id] = committed

    def quarantined(self, writer, epoch):
        pass

    def deliver(self, output):
        self.outputs.append(output)

    def is_worth_asking(self, holder):
        return True

    def ask(self, fetch):
        self.asked.append(fetch)
        self.peer.sender.offer(fetch.id, self.name, fetch.block_hashes)

    def pages_granted(self, fetch):
        pass

    def ended(self, fetch, outcome):
        self.outcomes.append(outcome)

    def read(self):
        while self.inbox:
            message = self.inbox.pop(0)
            machine = self.sender if isinstance(message, messages.ToSender) else self.receiver
            machine.receive(self.peer.name, message)
        self.fetcher.decline_unneeded()
        self.receiver.grant_pending()
        self.sender.ask_ahead()

    def step(self):
        """Returns how many tokens each request had in the step."""
        batch = self.scheduler.schedule()
        if batch:
            self.outputs += each_output(self.scheduler.complete(batch, all_rows_give(batch, 9)))
        return {each.request_id: each.end - each.start for each in batch}

    def land_write(self):
        write = self.writes.pop(0)
        self.sender.write_ended(write, len(write.sources))
        self.read()

    def compute(self, request_id, prompt, max_tokens=1):
        self.scheduler.add(Request(request_id, tuple(prompt), Sampling(max_tokens)))
        return self.step()


def linked(first, second, *, has_same_arithmetic=True):
    for worker, peer in [(first, second), (second, first)]:
        worker.peer = peer
        worker.receiver.link_opened(peer.name, has_same_arithmetic=has_same_arithmetic)
    return first, second


def holder_and_fetcher(fetcher=None, **link):
    holder, fetcher = linked(Worker("holder"), fetcher or Worker("fetcher"), **link)
    holder.compute("earlier", PROMPT)
    return holder, fetcher


def request_with_holder(prompt=PROMPT):
    return Request("r", prompt, Sampling(1), holder=Holder("holder"))


def grant(fetcher):
    fetcher.scheduler.add(request_with_holder())
    fetcher.read()
    assert fetcher.step() == {}


def land_all(holder):
    holder.read()
    while holder.writes:
        holder.land_write()
    holder.peer.read()


def test_only_the_pages_beyond_a_workers_own_hit_are_asked_about():
    holder, fetcher = holder_and_fetcher()
    fetcher.compute("opening", PROMPT[:7])
    grant(fetcher)
    assert len(fetcher.asked[0].block_hashes) == 7
    land_all(holder)
    assert fetcher.step() == {"r": 1}
    assert fetcher.outputs[-1].cached_tokens == 20
    assert not fetcher.pool.mixed


def test_other_requests_pass_one_that_waits_for_an_offer():
    _, fetcher = holder_and_fetcher()
    fetcher.scheduler.add(request_with_holder())
    assert fetcher.compute("other", [50, 51]) == {"other": 2}


def test_an_offer_that_is_of_no_use_is_declined():
    holder, fetcher = holder_and_fetcher()
    fetcher.scheduler.add(request_with_holder(tuple(range(50, 71))))
    fetcher.read()
    assert fetcher.step() == {"r": 21}
    fetcher.read()
    holder.read()
    assert fetcher.outcomes == [Outcome.UNNEEDED]
    assert not holder.sender.handoffs and not fetcher.receiver.handoffs


def test_a_holder_that_loses_pages_in_a_fetch_delivers_the_prefix_before_them():
    holder, fetcher = holder_and_fetcher()
    grant(fetcher)
    holder.read()
    assert holder.cache.counts().used == 32 // 16
    holder.pool.unpublish(fetcher.asked[0].block_hashes[5])
    land_all(holder)
    assert fetcher.step() == {"r": 21 - 4 * PAGE}
    assert holder.scheduler.prompt_tokens_computed == len(PROMPT)
    assert holder.cache.counts().used == fetcher.cache.counts().used == 0


def test_a_holder_leaves_its_own_requests_their_room_and_keeps_no_fetcher_waiting():
    holder, fetcher = holder_and_fetcher()
    holder.compute("own", range(100, 161), max_tokens=3)  # It leaves the prefix's first page.
    grant(fetcher)
    holder.read()
    fetcher.read()
    assert not holder.writes
    assert fetcher.step() == {"r": 21}


def test_a_late_fetch_is_recomputed_at_once_in_other_pages():
    holder, fetcher = holder_and_fetcher()
    grant(fetcher)
    holder.read()
    granted = {ref.page for ref in fetcher.asked[0].load.pages.values()}
    fetcher.fetcher.give_up(fetcher.asked[0].id)
    assert fetcher.step() == {"r": 21}
    assert all(map(fetcher.pool.is_held, granted))
    assert granted.isdisjoint(map(fetcher.pool.find, fetcher.pool.block_hashes()))
    land_all(holder)
    assert fetcher.outcomes == [Outcome.FAILED]
    assert holder.cache.counts().used == fetcher.cache.counts().used == 0


@pytest.mark.parametrize(("pages", "fetches"), [(21, 0), (22, 1)])
def test_without_a_fence_only_a_prompt_that_fits_twice_is_fetched(pages, fetches):
    _, fetcher = holder_and_fetcher(Worker("fetcher", pages, can_fence=False))
    fetcher.scheduler.add(request_with_holder())
    assert len(fetcher.asked) == fetches


@pytest.mark.parametrize(("has_same_arithmetic", "num_mixed"), [(True, 3), (False, 10)])
def test_fetched_pages_are_mixed_if_the_holders_are_or_its_arithmetic_differs(
    has_same_arithmetic, num_mixed
):
    holder, fetcher = holder_and_fetcher(has_same_arithmetic=has_same_arithmetic)
    hashes = list(holder.pool.block_hashes())
    holder.pool.mixed.update(map(holder.pool.find, hashes[-3:]))
    grant(fetcher)
    land_all(holder)
    assert fetcher.pool.mixed == set(map(fetcher.pool.find, hashes[-num_mixed:]))
    assert fetcher.scheduler.running["r"].is_mixed


def holder_with_a_frozen_fetcher():
    """The holder has a request that needs the pages of the stalled piece."""
    holder, fetcher = holder_and_fetcher()
    grant(fetcher)
    holder.read()
    assert holder.compute("large", range(100, 162)) == {}
    holder.sender.write_stalled(holder.writes[0])
    assert holder.step() == {}
    return holder, fetcher


def test_a_fence_gives_a_holder_its_pages_back_and_the_piece_is_never_delivered():
    holder, fetcher = holder_with_a_frozen_fetcher()
    holder.sender.piece_fenced(holder.writes[0])
    assert holder.step() == {"large": 62}
    assert not fetcher.inbox
    land_all(holder)
    assert fetcher.outcomes == [Outcome.FAILED]
    assert fetcher.step() == {"r": 21}
    assert holder.cache.counts().used == holder.cache.counts().quarantined == 0


def test_stalled_fetchers_hold_a_quarter_of_a_pool_at_most_and_keep_no_other_waiting():
    holder, _ = linked(Worker("holder"), Worker("fetcher"))
    for number in range(6):
        prompt = (100 + number, *range(8))
        holder.compute("earlier", prompt)
        block_hashes = holder.cache.block_hasher(Request("", prompt, Sampling(1))).extend(prompt)
        holder.sender.offer(f"fetch-{number}", f"peer-{number}", block_hashes)
    for number in range(6):
        pages = tuple(PageRef(0, position, 1 + position) for position in range(4))
        holder.sender.receive(f"peer-{number}", messages.Grant(f"fetch-{number}", pages))
    holder.sender.ask_ahead()
    for write in holder.writes:
        holder.sender.write_stalled(write)
    holder.sender.ask_ahead()
    assert holder.cache.counts().quarantined == 32 // 4
    assert not holder.receiver.quarantined_pages()  # Only these count towards --max-quarantine.
    assert holder.peer.inbox[-2:] == [messages.Delivered(f"fetch-{each}", 0) for each in (4, 5)]


def test_a_stalled_piece_costs_no_prompt_its_handoff():
    holder, fetcher = holder_and_fetcher()
    grant(fetcher)
    request = Request("sent", (50, 51, 52), Sampling(5))
    fetcher.receiver.expect(request, "holder", max_local_tokens=0)
    holder.sender.submit(request, "fetcher")
    for worker in (holder, fetcher, holder):
        worker.read()
    holder.sender.write_stalled(holder.writes[0])
    assert holder.step() == {"sent": 3}


def test_without_a_fence_all_fetches_together_are_granted_half_a_pool_at_most():
    holder, fetcher = holder_and_fetcher(Worker("fetcher", 40, can_fence=False))
    other_prompt = tuple(range(50, 71))
    holder.compute("other", other_prompt)
    fetcher.scheduler.add(request_with_holder())
    fetcher.scheduler.add(replace(request_with_holder(other_prompt), id="second"))
    fetcher.read()
    assert fetcher.step() == {"second": 21}
    fetcher.receiver.link_lost("holder")
    assert fetcher.receiver.quarantined_pages() == {0: 10}
    assert fetcher.step() == {"r": 21}


def test_without_a_fence_a_request_does_not_wait_for_ever_for_a_stalled_piece():
    holder, _ = holder_with_a_frozen_fetcher()
    for now_s in (0, SHUT_OUT_TIMEOUT_S):
        holder.receiver.tick(now_s)
    assert holder.outputs[-1].finish is Finish.NO_ROOM  # Its router moves it.
    holder.land_write()
    counts = holder.cache.counts()
    assert counts.free + counts.cached == counts.total and not counts.quarantined


def give_away(giver, taker, request):
    """Returns the tokens that the giver computes for it."""
    taker.receiver.expect(request, giver.name, max_local_tokens=0)
    giver.sender.submit(replace(request, replaces="old"), taker.name)
    for worker in (giver, taker, giver):
        worker.read()
    computed = 0
    while tokens := giver.step():
        computed += tokens[request.id]
    land_all(giver)
    assert giver.commits == {request.id: True}
    assert giver.cache.counts().used == 0
    return computed


def giver_and_taker(**link):
    """The giver has paused a reply of five tokens, and the request goes on from there."""
    workers = [Worker(name, separates_replies=True) for name in ("giver", "taker")]
    giver, taker = linked(*workers, **link)
    giver.compute("old", PROMPT, max_tokens=20)
    for _ in range(4):
        giver.step()
    giver.scheduler.pause("old")
    assert giver.scheduler.paused.take_settled() == ["old"]
    return giver, taker, Request("new", PROMPT, Sampling(20), resumed=(9,) * 5)


@pytest.mark.parametrize("has_same_arithmetic", [True, False])
def test_a_reply_whose_pages_are_withheld_from_the_cache_moves_with_one_token(has_same_arithmetic):
    giver, taker, request = giver_and_taker(has_same_arithmetic=has_same_arithmetic)
    assert give_away(giver, taker, request) == 1
    assert taker.scheduler.running["new"].is_mixed != has_same_arithmetic
    assert taker.step() == {"new": 1}


def test_a_reply_that_may_have_read_a_wrong_page_is_computed_again_before_it_moves():
    giver, taker, request = giver_and_taker()
    giver.cache.drop_all()
    assert give_away(giver, taker, request) == len(PROMPT) + 5


def test_a_pause_is_reported_only_after_the_token_of_its_step_in_flight():
    worker = Worker("w")
    scheduler = worker.scheduler
    worker.compute("goes on", [1, 2], max_tokens=9)
    worker.compute("ends", [3, 4], max_tokens=2)
    batch = scheduler.schedule()
    for request_id in ("goes on", "ends", "unknown"):
        scheduler.pause(request_id)
    assert scheduler.paused.take_settled() == []
    outputs = each_output(scheduler.complete(batch, all_rows_give(batch, 9)))
    assert [output.request_id for output in outputs] == ["goes on", "ends"]
    assert scheduler.paused.take_settled() == ["goes on"]
    assert scheduler.paused.take_settled() == [] and worker.step() == {}
    scheduler.cancel("goes on")
    assert worker.cache.counts().used == 0


def test_a_prompt_for_another_worker_is_given_up_if_quarantine_shuts_it_out():
    prefill, decode = linked(Worker("prefill", pages=12), Worker("decode"))
    prefill.pool.quarantined.update(prefill.pool.allocate() for _ in range(4))
    request = Request("r", PROMPT, Sampling(5))
    decode.receiver.expect(request, "prefill", max_local_tokens=0)
    prefill.sender.submit(request, "decode")
    for worker in (prefill, decode, prefill):
        worker.read()
    for now_s in (0, SHUT_OUT_TIMEOUT_S):
        prefill.receiver.tick(now_s)
    assert prefill.commits == {"r": False} and not prefill.outputs
    assert decode.inbox == [messages.Drained("r")]


def test_a_granted_reply_takes_its_room_from_paused_ones_that_wait_behind_it():
    giver, taker = linked(Worker("giver", pages=16), Worker("taker", pages=16))
    giver.compute("holds its pages", range(50, 71), max_tokens=9)
    giver.scheduler.add(Request("old", PROMPT, Sampling(9), resumed=(9,)))
    for request_id in ("holds its pages", "old"):
        giver.scheduler.pause(request_id)
    assert len(giver.scheduler.paused.take_settled()) == 2
    assert give_away(giver, taker, Request("new", PROMPT, Sampling(9), resumed=(9,))) == 22


def offer_from(fetcher, pages):
    """Answers the latest question with the prompt's first pages, and returns whom it went to."""
    fetch = fetcher.asked[-1]
    fetcher.receiver.receive(fetch.holder.id, messages.Offer(fetch.id, (tuple(range(pages)),)))
    return fetch.holder.id


@pytest.mark.parametrize(
    ("holders_pages", "fallbacks_pages", "source"),
    [(8, None, "holder"), (3, 8, "fallback"), (3, 2, "holder"), (3, "late", "holder")],
)
def test_the_fallback_is_asked_if_an_offer_falls_short_and_the_better_offer_is_taken(
    holders_pages, fallbacks_pages, source
):
    _, fetcher = holder_and_fetcher()
    fetcher.receiver.link_opened("fallback")
    fetcher.ask = fetcher.asked.append
    request = replace(request_with_holder(), fallback_holder=Holder("fallback", tokens=8 * PAGE))
    fetcher.scheduler.add(request)
    assert offer_from(fetcher, holders_pages) == "holder"
    if fallbacks_pages == "late":
        assert fetcher.step() == {}
        fetcher.fetcher.give_up(fetcher.asked[-1].id)
    elif fallbacks_pages:
        assert offer_from(fetcher, fallbacks_pages) == "fallback"
    fetcher.step()
    (fetch,) = fetcher.fetcher.fetches.values()
    assert fetch.holder.id == source
    assert len(fetch.granted) == (holders_pages if source == "holder" else fallbacks_pages)
    assert list(fetcher.receiver.handoffs) == [fetch.id]


def test_a_paused_reply_with_draft_tokens_goes_on_in_order():
    cache = KvCache([KvGroup(1, 1, 1, page_tokens=PAGE)], [32], b"")
    scheduler = Scheduler(cache, max_sequences=8, max_step_tokens=64, max_draft_tokens=2)
    scheduler.add(Request("old", PROMPT, Sampling(20)))
    batch = scheduler.schedule()
    (scheduled,) = batch
    scheduler.complete(batch, StepResults([1], proposals={scheduled.slot: [2, 3]}))
    scheduler.pause("old")
    assert scheduler.paused.take_settled() == ["old"]

    scheduler.add(Request("new", PROMPT, Sampling(20), resumed=(1,), replaces="old"))
    batch = scheduler.schedule()
    sampled = [2, 3, 4][: batch.num_rows]
    outputs = each_output(scheduler.complete(batch, StepResults(sampled)))
    assert [output.token.id for output in outputs] == sampled
