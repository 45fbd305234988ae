"""Windowed and chunked layers in small pools. The simulator covers them under faults."""

import random
from collections import deque
from types import SimpleNamespace

import pytest

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.pages import NULL_PAGE
from kvrelay.engine.queue_policy import ShortestPromptFirst
from kvrelay.engine.request import Request, Sampling, Token
from kvrelay.engine.scheduler import Scheduler
from kvrelay.graph.cache_specs import KvGroup
from kvrelay.kvtransfer.messages import Commit, Grant, Reserve
from kvrelay.kvtransfer.receiver import Receiver
from kvrelay.kvtransfer.sender import Sender
from support.stepping import all_rows_give, each_output

PAGE = 4
FULL = KvGroup(1, 1, 1, page_tokens=PAGE)
WINDOW = KvGroup(1, 1, 1, window=16, page_tokens=PAGE)
CHUNK = KvGroup(1, 1, 1, chunk=16, page_tokens=PAGE)
REACH_PAGES = 5  # A window of 16 tokens can touch five pages.
MARGIN_PAGES = 2
LEAST_PAGES = REACH_PAGES + MARGIN_PAGES
STEP_PAGES = 4
REPLY_TOKEN = 9


def make(window_pages, groups=(FULL, WINDOW), **options):
    pages = [5000 if group is FULL else window_pages for group in groups]
    return Scheduler(KvCache(groups, pages, b""), 8, STEP_PAGES * PAGE, **options)


def text(length, seed):
    return tuple(random.Random(seed).choices(range(10, 1000), k=length))


def held_window_pages(scheduler):
    return scheduler.cache.pools[-1].counts().used


def step(scheduler):
    batch = scheduler.schedule()
    return each_output(scheduler.complete(batch, all_rows_give(batch, REPLY_TOKEN)))


def run(scheduler, steps_in_flight=1):
    """Steps until nothing is left to do, and returns what was seen on the way."""
    seen = SimpleNamespace(outputs=[], steps=0, most_held=0)
    in_flight = deque()
    while True:
        while len(in_flight) < steps_in_flight and (batch := scheduler.schedule()):
            in_flight.append(batch)
            seen.steps += 1
            seen.most_held = max(seen.most_held, held_window_pages(scheduler))
        if not in_flight:
            assert not scheduler.running and not scheduler.waiting
            assert scheduler.cache.counts().used == 0
            return seen
        batch = in_flight.popleft()
        seen.outputs += each_output(scheduler.complete(batch, all_rows_give(batch, REPLY_TOKEN)))


def cached_tokens(scheduler, prompt, reply_tokens=1):
    scheduler.add(Request("r", prompt, Sampling(reply_tokens)))
    return run(scheduler).outputs[0].cached_tokens


# These tests are about the pages that a sequence holds.


@pytest.mark.parametrize("groups", [(FULL, WINDOW), (FULL, FULL, CHUNK), (WINDOW,)])
@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_prompt_holds_its_reach_and_its_steps_in_flight(groups, steps_in_flight):
    scheduler = make(1000, groups, overlap_scheduling=steps_in_flight > 1)
    scheduler.add(Request("r", text(400, 1), Sampling(1)))
    seen = run(scheduler, steps_in_flight)
    assert seen.steps == 400 // (STEP_PAGES * PAGE)
    assert seen.most_held < REACH_PAGES + steps_in_flight * STEP_PAGES


def test_the_usage_for_operators_is_that_of_the_fullest_pool():
    scheduler = make(10)
    assert scheduler.cache.usage() == 0
    scheduler.add(Request("r", text(15, 1), Sampling(5)))
    step(scheduler)
    assert scheduler.cache.usage() == pytest.approx(4 / 10)
    scheduler.add(Request("long", text(19_000, 2), Sampling(1)))
    while "long" not in scheduler.running:
        step(scheduler)
    assert scheduler.cache.usage() >= 19_000 / PAGE / 5000


def test_a_reply_holds_only_its_reach():
    scheduler = make(1000)
    scheduler.add(Request("r", (1, 2), Sampling(100)))
    assert run(scheduler).most_held == REACH_PAGES


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_pool_of_one_window_serves_long_requests_in_turn(steps_in_flight):
    scheduler = make(LEAST_PAGES, overlap_scheduling=steps_in_flight > 1)
    for seed in range(3):
        scheduler.add(Request(str(seed), text(101, seed), Sampling(30)))
    outputs = run(scheduler, steps_in_flight).outputs
    assert [output.request_id for output in outputs] == [name for name in "012" for _ in range(30)]
    assert scheduler.preemptions == 0


@pytest.mark.parametrize("window_pages", range(LEAST_PAGES, 4 * REACH_PAGES))
def test_prompts_that_pass_each_other_all_finish_and_none_is_computed_twice(window_pages):
    scheduler = make(window_pages, queue_policy=ShortestPromptFirst())
    lengths = [400, 150, 60, 25]
    for length in lengths:
        scheduler.add(Request(str(length), text(length, length), Sampling(1)))
        step(scheduler)
    run(scheduler)
    assert scheduler.prompt_tokens_computed == sum(lengths)


def test_a_newcomer_leaves_a_begun_prompt_the_rest_of_its_window():
    wide = KvGroup(1, 1, 1, window=64, page_tokens=PAGE)
    scheduler = make(22, (FULL, wide), queue_policy=ShortestPromptFirst())
    scheduler.add(Request("long", text(400, 1), Sampling(1)))
    step(scheduler)
    # The first has 4 of its 17 pages. Of the 18 that are free, only 5 are for others.
    scheduler.add(Request("too large", text(40, 2), Sampling(1)))
    step(scheduler)
    assert list(scheduler.running) == ["long"]
    scheduler.cancel("too large")
    scheduler.add(Request("small", text(12, 3), Sampling(1)))
    assert [output.request_id for output in step(scheduler)] == ["small"]


def test_a_prompt_beside_many_streams_starts_only_with_room_for_long_steps():
    scheduler = make(17)
    for stream in range(2):
        scheduler.add(Request(str(stream), text(18, stream), Sampling(40)))
    for _ in range(3):
        step(scheduler)
    scheduler.add(Request("long", text(400, 3), Sampling(1)))
    steps_with_the_prompt = 0
    for _ in range(100):
        step(scheduler)
        steps_with_the_prompt += "long" in scheduler.running
    assert not scheduler.running and not scheduler.waiting
    assert steps_with_the_prompt <= 400 // (STEP_PAGES * PAGE - 2)


def test_a_prompt_that_lacks_pages_preempts_nobody_while_a_stream_goes_on():
    scheduler = make(30, queue_policy=ShortestPromptFirst())
    scheduler.add(Request("stream", (1,), Sampling(4)))
    scheduler.add(Request("older", text(400, 1), Sampling(1)))
    step(scheduler)
    scheduler.add(Request("younger", text(200, 2), Sampling(1)))
    step(scheduler)
    pool = scheduler.cache.pools[1]
    lost_pages = [pool.allocate() for _ in range(pool.available)]
    for _ in range(2):
        assert [output.request_id for output in step(scheduler)] == ["stream"]
    pool.release(lost_pages)
    run(scheduler)
    assert scheduler.preemptions == 0


def test_choices_that_share_a_prompt_share_its_window():
    wide = KvGroup(1, 1, 1, window=200, page_tokens=PAGE)
    scheduler = make(80, (FULL, wide))
    prompt = text(161, 1)
    cached_tokens(scheduler, prompt)
    for choice in range(8):
        scheduler.add(Request(str(choice), prompt, Sampling(4), parent_id="parent"))
    step(scheduler)
    assert len(scheduler.running) == 8


def test_a_resumed_request_needs_no_more_than_a_window_either():
    scheduler = make(LEAST_PAGES)
    scheduler.add(Request("r", text(50, 1), Sampling(300), resumed=text(290, 2)))
    assert len(run(scheduler).outputs) == 10


def test_a_receiver_grants_a_long_prompt_only_its_last_window_and_the_margin():
    scheduler = make(LEAST_PAGES)
    sent = []
    io = SimpleNamespace(send=lambda _, message: sent.append(message), deliver=lambda _: None)
    receiver = Receiver(scheduler, io, drain_timeout_s=1)
    receiver.link_opened("prefill")
    receiver.expect(Request("r", text(402, 1), Sampling(20)), "prefill", max_local_tokens=0)
    receiver.receive("prefill", Reserve("r"))
    receiver.grant_pending()
    (grant,) = sent
    assert [ref.table_index for ref in grant.pages if ref.group == 1] == list(range(94, 101))
    receiver.receive("prefill", Commit("r", Token(1), cached_tokens=0))
    assert len(run(scheduler).outputs) == 19


class Prefill:
    """A sender whose receiver always has room, and whose writes end when the test says so."""

    def __init__(self, window_pages):
        self.scheduler = make(window_pages, queue_policy=ShortestPromptFirst())
        self.sender = Sender(self.scheduler, self)
        self.writes = []
        self.committed = {}

    def send(self, target, message):
        pass

    def write(self, write):
        self.writes.append(write)

    def done(self, request_id, committed):
        self.committed[request_id] = committed

    def begin(self, request_id, prompt, priority):
        request = Request(request_id, prompt, Sampling(1))
        self.sender.submit(request, "decode")
        self.sender.handoffs[request_id].sequence.priority = priority
        self.sender.ask_ahead()
        decode = make(100)
        pages = decode.reserve(decode.new_sequence(request))
        self.sender.receive("decode", Grant(request_id, tuple(pages)))
        step(self.scheduler)

    def finish(self):
        for _ in range(200):
            while self.writes:
                self.sender.write_ended(self.writes.pop(), size_bytes=1)
            step(self.scheduler)


def test_a_stalled_write_gives_up_a_begun_prompt_that_waits_for_its_pages():
    prefill = Prefill(REACH_PAGES + 3)
    prompt = text(400, 1)
    prefill.begin("long", prompt, priority=9)
    # This one shares the long prompt's window, and its write then holds on to those pages.
    prefill.begin("short", (*prompt[:16], 1), priority=1)
    for _ in range(10):
        step(prefill.scheduler)
    assert not prefill.scheduler.schedule() and list(prefill.scheduler.running) == ["long"]
    (stalled,) = [write for write in prefill.writes if write.request_id == "short"]
    prefill.sender.write_stalled(stalled)
    assert prefill.committed == {"short": False, "long": False}


def test_a_sender_preempts_a_prompt_only_if_none_can_go_on_and_still_hands_both_off():
    prefill = Prefill(3 * REACH_PAGES)
    scheduler = prefill.scheduler
    prefill.begin("older", text(400, 1), priority=9)
    prefill.begin("younger", text(200, 2), priority=1)
    assert list(scheduler.running) == ["older", "younger"]
    pool = scheduler.cache.pools[1]
    lost_pages = [pool.allocate() for _ in range(pool.available)]
    step(scheduler)
    assert scheduler.preemptions == 1 and list(scheduler.running) == ["older"]
    pool.release(lost_pages)
    prefill.finish()
    assert prefill.committed == {"older": True, "younger": True}
    assert scheduler.cache.counts().used == 0


def test_a_prompt_that_is_preempted_and_starts_again_in_one_step_has_one_place_in_it():
    wide = KvGroup(1, 1, 1, window=32, page_tokens=PAGE)
    scheduler = make(200, (FULL, wide), queue_policy=ShortestPromptFirst())
    cache = scheduler.cache

    def start(name, prompt, priority, step_tokens):
        sequence = scheduler.new_sequence(Request(name, prompt, Sampling(1)))
        sequence.priority = priority
        scheduler.enqueue(sequence)
        scheduler.max_step_tokens = step_tokens
        step(scheduler)
        return sequence

    first = start("first", text(17, 1), priority=9, step_tokens=4)
    victim = start("victim", text(100, 2), priority=8, step_tokens=24)
    last = start("last", text(17, 3), priority=7, step_tokens=4)
    # This one leaves the end of the victim's prompt in the cache.
    start("sibling", text(100, 2), priority=1, step_tokens=76)
    for sequence in (first, last):
        end, _ = cache.begin_step(sequence, 0, furthest_end=16, watermark=0)
        cache.advance(sequence, end)
    first.priority, victim.priority, last.priority = 1, 2, 3
    # Writes in flight hold the last one's pages, the sibling's window, and all that is left.
    pool = cache.pools[1]
    pool.retain(last.page_tables[1])
    pool.retain(map(pool.find, victim.block_hasher.extend(victim.tokens)[16:]))
    for _ in range(pool.available):
        pool.allocate()

    scheduler.max_step_tokens = 16
    batch = scheduler.schedule()
    assert scheduler.preemptions == 2
    places = [(each.start, each.end) for each in batch if each.request_id == "victim"]
    assert places == [(96, 100)]


# These tests are about the hits that a handoff leaves on both workers.


def receive(scheduler, prompt, reply_tokens):
    sequence = scheduler.new_sequence(Request("r", prompt, Sampling(reply_tokens)))
    scheduler.reserve(sequence)
    scheduler.adopt(sequence, Token(REPLY_TOKEN), cached_tokens=0)
    assert held_window_pages(scheduler) <= REACH_PAGES
    run(scheduler)


@pytest.mark.parametrize("group", [WINDOW, CHUNK, KvGroup(1, 1, 1, window=14, page_tokens=PAGE)])
@pytest.mark.parametrize("separates_replies", [False, True])
def test_a_receiver_hits_on_a_next_turn_that_drops_up_to_two_pages(group, separates_replies):
    for length in range(96, 112):
        cache = KvCache((FULL, group), [5000, 60], b"", separates_replies=separates_replies)
        scheduler = Scheduler(cache, 8, STEP_PAGES * PAGE)
        prompt = text(length, 1)
        receive(scheduler, prompt, reply_tokens=30)
        cached_tokens(scheduler, text(600, 2))

        turns = [(prompt, length - 1)]
        for kept in range(length - MARGIN_PAGES * PAGE, length + 1):
            turns.append((prompt[:kept] + text(20, 3), kept))
        for turn, shared in turns:
            sequence = scheduler.new_sequence(Request("next", turn, Sampling(1)))
            assert cache.hit_tokens(sequence) == shared // PAGE * PAGE


def send(prefill, prompt):
    """Hands a prompt off, checks that it sent real pages, and returns the sender's prefix hit."""
    computed_before = prefill.scheduler.prompt_tokens_computed
    prefill.begin("r", prompt, priority=1)
    while prefill.scheduler.running:
        step(prefill.scheduler)
    sources = [ref.page for write in prefill.writes for ref in write.sources if ref.group == 1]
    assert len(sources) >= REACH_PAGES + 1 and NULL_PAGE not in sources
    prefill.finish()
    assert prefill.committed.pop("r") and prefill.scheduler.cache.counts().used == 0
    return len(prompt) - (prefill.scheduler.prompt_tokens_computed - computed_before)


def test_a_sender_has_the_margin_after_its_own_hit():
    prefill = Prefill(80)
    system = text(200, 1)
    prompt = system + text(501, 2)
    assert send(prefill, prompt) == 0
    assert send(prefill, system + text(500, 3)) == 0
    assert send(prefill, prompt) == 700
    assert send(prefill, (*system, 1)) == 200


def test_a_sender_computes_a_margin_that_it_has_lost():
    prefill = Prefill(200)
    prompt = text(101, 1)
    send(prefill, prompt)
    cache = prefill.scheduler.cache
    block_hashes = cache.block_hasher(Request("r", prompt, Sampling(1))).extend(list(prompt))
    cache.pools[1].unpublish(block_hashes[19])  # The last window begins with page 21.
    assert send(prefill, prompt) == 19 * PAGE


# These tests are about the pages that stay cached. The pool has room for a dozen windows.


@pytest.fixture
def scheduler():
    return make(60)


def test_a_repeated_prompt_hits_after_a_much_longer_one_has_passed(scheduler):
    prompt = text(300, 1)
    cached_tokens(scheduler, prompt, reply_tokens=50)
    cached_tokens(scheduler, text(5000, 2), reply_tokens=500)
    assert cached_tokens(scheduler, prompt) == 296


@pytest.mark.parametrize("reply_tokens", range(41, 41 + PAGE))
def test_each_agents_next_turn_hits_up_to_the_end_of_its_reply(reply_tokens):
    scheduler = make(120)
    histories = [text(500, agent) for agent in range(3)]
    known_tokens = 0
    for turn in range(5):
        for agent, history in enumerate(histories):
            assert cached_tokens(scheduler, history, reply_tokens) == known_tokens // PAGE * PAGE
            tool_result = text(300, f"{agent} {turn}")
            histories[agent] = history + (REPLY_TOKEN,) * reply_tokens + tool_result
        known_tokens = len(history) + reply_tokens - 1


def test_a_turn_that_rewrites_the_end_of_the_last_prompt_still_hits(scheduler):
    prompt = text(300, 1)
    cached_tokens(scheduler, prompt, reply_tokens=50)
    cached_tokens(scheduler, text(1000, 2))
    assert cached_tokens(scheduler, prompt[:-10] + text(100, 3)) == 288


def test_a_system_prompt_hits_once_two_prompts_have_parted_after_it(scheduler):
    system = text(200, 1)
    hits = [cached_tokens(scheduler, system + text(1000, user)) for user in range(2, 30)]
    assert hits == [0, 0] + [200] * 26


def test_a_prompt_that_parts_in_the_middle_of_another_starts_from_a_checkpoint():
    scheduler = make(200)
    document = text(1200, 1)
    cached_tokens(scheduler, document)
    cached_tokens(scheduler, text(2000, 2))
    assert cached_tokens(scheduler, document[:900] + text(20, 3)) == 768


def test_the_middle_of_a_prompt_stays_cached_while_there_is_room():
    scheduler = make(200)
    prompt = text(400, 1)
    cached_tokens(scheduler, prompt)
    assert cached_tokens(scheduler, prompt[:150] + text(20, 2)) == 148


def test_without_full_attention_a_prompts_opening_and_end_outlast_its_middle():
    scheduler = make(200, groups=(WINDOW,))
    prompt = text(3000, 1)
    cached_tokens(scheduler, prompt)
    assert cached_tokens(scheduler, prompt) == 2996
    assert cached_tokens(scheduler, prompt[:100] + text(20, 2)) == 100
