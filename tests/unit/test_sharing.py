"""A request with many choices gives way to other requests, on both kinds of worker."""

from collections import Counter, deque
from types import SimpleNamespace

import pytest

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.queue_policy import ShortestPromptFirst
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.scheduler import Scheduler
from kvrelay.graph.cache_specs import KvGroup
from kvrelay.kvtransfer.messages import Abort, Grant, Reserve
from kvrelay.kvtransfer.receiver import Receiver
from kvrelay.kvtransfer.sender import Sender
from support.stepping import all_rows_give, each_output


class Stepper:
    """Keeps `depth` steps in flight, as a worker does."""

    def __init__(self, *, slots=64, pages=4000, depth=1):
        cache = KvCache([KvGroup(1, 1, 1, page_tokens=2)], [pages], b"")
        self.scheduler = Scheduler(cache, slots, 256, overlap_scheduling=depth > 1, least_share=4)
        self.tokens = Counter()
        self.rows = []
        self._depth = depth
        self._in_flight = deque()

    def add_choices(self, parent_id, count, max_tokens=50):
        for index in range(count):
            sampling = Sampling(max_tokens)
            request = Request(f"{parent_id}{index}", (index, 1), sampling, parent_id=parent_id)
            self.scheduler.add(request)

    def step(self, times=1):
        for _ in range(times):
            while len(self._in_flight) < self._depth and (batch := self.scheduler.schedule()):
                self._in_flight.append(batch)
            batch = self._in_flight.popleft()
            self.rows.append(len(batch))
            outputs = each_output(self.scheduler.complete(batch, all_rows_give(batch, 9)))
            self.tokens.update(output.request_id for output in outputs)

    def finish(self):
        while self.scheduler.running or self.scheduler.waiting or self._in_flight:
            self.step()


FULL = {"no slot is free": {"slots": 6}, "no page is free": {"pages": 30}}


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("scarcity", FULL)
def test_another_request_starts_at_once_and_every_choice_still_ends(scarcity, depth):
    stepper = Stepper(**FULL[scarcity], depth=depth)
    stepper.add_choices("greedy", 20)
    stepper.step(5)
    stepper.scheduler.add(Request("other", tuple(range(100, 106)), Sampling(10)))
    stepper.step(25)
    assert stepper.tokens["other"] == 10

    stepper.finish()
    assert sorted(stepper.tokens.values()) == [10] + [50] * 20
    assert stepper.scheduler.cache.counts().used == 0


@pytest.mark.parametrize("scarcity", FULL)
def test_a_handoff_is_granted_before_further_choices_that_asked_earlier(scarcity):
    stepper = Stepper(**FULL[scarcity])
    sent = []
    io = SimpleNamespace(send=lambda writer, message: sent.append(message))
    receiver = Receiver(stepper.scheduler, io, drain_timeout_s=5)
    receiver.link_opened("prefill")
    stepper.add_choices("greedy", 20)
    stepper.step(5)
    for name, parent_id in (("further", "greedy"), ("other", "list"), ("its sibling", "list")):
        request = Request(name, tuple(range(100, 110)), Sampling(1), parent_id=parent_id)
        receiver.expect(request, "prefill", max_local_tokens=0)
        receiver.receive("prefill", Reserve(name))
    receiver.grant_pending()
    assert [message.request_id for message in sent if isinstance(message, Grant)] == ["other"]


def test_choices_take_turns_in_a_small_share_only_while_a_smaller_request_runs():
    stepper = Stepper()
    stepper.add_choices("first", 20)
    stepper.add_choices("second", 20)
    stepper.step(3)
    assert stepper.rows[-1] == 40

    stepper.scheduler.add(Request("other", (7, 7), Sampling(11)))
    stepper.step()
    before = stepper.tokens.copy()
    stepper.step(10)
    assert stepper.rows[-10:] == [4 + 4 + 1] * 10
    assert sorted((stepper.tokens - before).values()) == [2] * 40 + [10]

    stepper.step(9)  # The share lingers, in case that client has a further request.
    assert stepper.rows[-9:] == [4 + 4] * 8 + [40]


def test_prefill_asks_for_another_request_while_decode_holds_further_choices_back():
    asked = []
    io = SimpleNamespace(
        send=lambda target, message: asked.append(message.request_id), done=lambda *_, **__: None
    )
    cache = KvCache([KvGroup(1, 1, 1, page_tokens=2)], [400], b"")
    sender = Sender(Scheduler(cache, 8, 32, queue_policy=ShortestPromptFirst()), io)
    for index in range(10):
        prompt = (index,) * 40
        sender.submit(Request(f"greedy{index}", prompt, Sampling(1), parent_id="greedy"), "decode")
    sender.ask_ahead()
    assert asked == ["greedy0", "greedy1"]

    sender.submit(Request("other", (99,) * 40, Sampling(1)), "decode")
    sender.ask_ahead()
    assert asked == ["greedy0", "greedy1", "other"]

    # Each prompt of another list is asked for in its turn, once the one before it has left.
    sender.receive("decode", Abort("other"))
    for index in range(2):
        prompt = (50 + index,) * 40
        sender.submit(Request(f"list{index}", prompt, Sampling(1), parent_id="list"), "decode")
    sender.ask_ahead()
    assert asked[-1] == "list0"
    sender.receive("decode", Abort("list0"))
    sender.ask_ahead()
    assert asked[-1] == "list1"
