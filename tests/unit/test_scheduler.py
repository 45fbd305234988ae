from types import SimpleNamespace

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.queue_policy import ShortestPromptFirst
from kvrelay.engine.request import Finish, Request, Sampling, Token
from kvrelay.engine.scheduler import Scheduler
from kvrelay.graph.cache_specs import KvGroup
from kvrelay.kvtransfer.messages import Commit, Grant, Reserve
from kvrelay.kvtransfer.receiver import Receiver
from kvrelay.kvtransfer.sender import Sender
from support.stepping import all_rows_give, each_output


def make(windows=(None,), pages=20, step_tokens=64, fingerprint=b"", queue_policy=None):
    groups = [KvGroup(1, 1, 1, window, page_tokens=2) for window in windows]
    return Scheduler(
        KvCache(groups, [pages] * len(groups), fingerprint),
        8,
        step_tokens,
        queue_policy=queue_policy,
    )


def step(scheduler):
    batch = scheduler.schedule()
    return batch, each_output(scheduler.complete(batch, all_rows_give(batch, 9)))


def cached_tokens(scheduler, prompt, salt=""):
    scheduler.add(Request("r", tuple(prompt), Sampling(1), salt))
    return step(scheduler)[1][0].cached_tokens


def test_a_hit_covers_whole_pages_and_leaves_the_last_token():
    scheduler = make()
    assert cached_tokens(scheduler, range(8)) == 0
    assert cached_tokens(scheduler, range(8)) == 6
    assert cached_tokens(scheduler, range(11)) == 8
    assert cached_tokens(scheduler, [0, 1, 2, 7, 4, 5, 6]) == 2
    assert cached_tokens(scheduler, range(8), salt="other") == 0


def test_two_models_share_no_block_hash():
    first = make(fingerprint=b"a")
    second = make(fingerprint=b"b")
    cached_tokens(first, range(8)), cached_tokens(second, range(8))
    assert len({*first.cache.pools[0].block_hashes(), *second.cache.pools[0].block_hashes()}) == 8


def test_eviction_takes_the_end_of_a_prompt_first():
    scheduler = make(pages=5)
    cached_tokens(scheduler, range(8))
    cached_tokens(scheduler, range(20, 26))
    assert cached_tokens(scheduler, range(8)) == 4


def test_a_hit_is_the_longest_that_every_group_can_serve():
    scheduler = make(windows=(None, 3))
    cached_tokens(scheduler, range(12))
    window = scheduler.cache.pools[1]
    hashes = list(window.block_hashes())
    held = [window.find(hashes[index]) for index in (2, 5)]
    window.retain(held)
    window.release([window.allocate() for _ in range(window.available)] + held)
    assert cached_tokens(scheduler, range(13)) == 12
    assert cached_tokens(scheduler, [*range(10), 99]) == 6


def test_a_long_prompt_is_chunked_and_never_takes_a_streams_turn():
    scheduler = make(step_tokens=5)
    scheduler.add(Request("stream", (1,), Sampling(10)))
    step(scheduler)
    scheduler.add(Request("long", tuple(range(10)), Sampling(1)))
    sizes = [
        [scheduled.end - scheduled.start for scheduled in step(scheduler)[0]] for _ in range(4)
    ]
    assert sizes == [[1, 4], [1, 4], [1, 2], [1]]


def test_a_stop_token_ends_a_request_and_frees_its_pages():
    scheduler = make()
    scheduler.add(Request("r", (1, 2, 3), Sampling(10, stop_token_ids=frozenset([9]))))
    assert step(scheduler)[1][0].finish is Finish.STOP
    assert scheduler.cache.counts().used == 0


def test_handoffs_and_local_requests_get_room_in_order_of_arrival():
    scheduler = make(step_tokens=1)  # A step of one token leaves one batch slot.
    sent = []
    io = SimpleNamespace(send=lambda _, message: sent.append(message))
    receiver = Receiver(scheduler, io, drain_timeout_s=1)
    receiver.link_opened("prefill")
    scheduler.add(Request("early", (1,), Sampling(1)))
    receiver.expect(Request("handoff", (2,), Sampling(1)), "prefill", max_local_tokens=0)
    receiver.receive("prefill", Reserve("handoff"))
    scheduler.add(Request("late", (3,), Sampling(1)))
    receiver.grant_pending()
    assert not sent
    assert [scheduled.request_id for scheduled in step(scheduler)[0]] == ["early"]
    assert not scheduler.schedule()
    receiver.grant_pending()
    assert [type(message) for message in sent] == [Grant]


def prefill(arrivals):
    """Submits a prompt before each step. Returns the order of commits, and the tokens computed."""
    scheduler = make(pages=200, step_tokens=4, queue_policy=ShortestPromptFirst())
    sent = []
    committed = []
    io = SimpleNamespace(send=lambda _, message: sent.append(message), done=lambda *_, **__: None)
    sender = Sender(scheduler, io)
    arrivals = list(enumerate(arrivals))
    while arrivals or sender.handoffs:
        if arrivals:
            number, prompt = arrivals.pop(0)
            sender.submit(Request(str(number), tuple(prompt), Sampling(1)), "decode")
        sender.ask_ahead()
        while sent:
            if isinstance(message := sent.pop(0), Commit):
                committed.append(int(message.request_id))
            else:
                sender.receive("decode", Grant(message.request_id, ()))
        step(scheduler)
    return committed + [int(m.request_id) for m in sent], scheduler.prompt_tokens_computed


def test_a_short_prompt_passes_a_long_one_that_has_begun():
    assert prefill([range(40), range(100, 140), range(200, 204)]) == ([2, 0, 1], 84)


def test_short_prompts_cannot_keep_a_long_one_waiting_for_ever():
    order, _ = prefill([range(20), *([100 + n] * 4 for n in range(60))])
    assert order.index(0) == 15  # those that came in its first 4 * (20 - 4) tokens of work


def test_a_prompt_waits_for_the_pages_that_it_shares_with_a_longer_one():
    assert prefill([range(40), [*range(16), 100, 101]]) == ([0, 1], 42)


def test_a_short_shared_opening_does_not_make_it_wait():
    assert prefill([range(40), [*range(6), *range(100, 110)]])[0] == [1, 0]


def test_prompts_that_come_longest_first_do_not_all_reserve_at_once():
    asked = []
    sender = Sender(
        make(step_tokens=4, queue_policy=ShortestPromptFirst()),
        SimpleNamespace(send=lambda _, m: asked.append(m)),
    )
    for length in range(40, 15, -1):
        sender.submit(Request(str(length), (length,) * length, Sampling(1)), "decode")
        sender.ask_ahead()
    assert asked == [Reserve("40"), Reserve("20")]


def test_one_scheduler_sends_receives_and_serves_its_own_requests_in_the_same_steps():
    scheduler = make()
    to_receiver = []
    to_sender = []
    delivered = []
    sender_io = SimpleNamespace(
        send=lambda _, message: to_receiver.append(message), done=lambda *_, **__: None
    )
    receiver_io = SimpleNamespace(
        send=lambda _, message: to_sender.append(message),
        deliver=delivered.append,
    )
    sender = Sender(scheduler, sender_io)
    receiver = Receiver(scheduler, receiver_io, drain_timeout_s=1)

    receiver.link_opened("peer")
    receiver.expect(Request("received", (1, 2, 3), Sampling(2)), "peer", max_local_tokens=0)
    receiver.receive("peer", Reserve("received"))
    receiver.grant_pending()
    receiver.receive("peer", Commit("received", Token(4), cached_tokens=0))
    sender.submit(Request("sent", (5, 6, 7), Sampling(8)), "peer")
    sender.ask_ahead()
    sender.receive("peer", Grant("sent", ()))
    scheduler.add(Request("own", (8,), Sampling(1)))

    batch, outputs = step(scheduler)
    assert [scheduled.request_id for scheduled in batch] == ["received", "sent", "own"]
    assert [output.request_id for output in outputs] == ["received", "own"]
    assert [output.token.id for output in delivered] == [4]
    assert to_receiver == [Reserve("sent"), Commit("sent", Token(9), cached_tokens=0)]
    assert scheduler.cache.counts().used == 0
