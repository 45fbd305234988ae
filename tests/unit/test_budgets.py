"""What one request may cost the others, tried without a cluster."""

import asyncio
import itertools
import json
import weakref
from types import SimpleNamespace

import pytest

from kvrelay import errors
from kvrelay.config.faults import RoutingOptions
from kvrelay.directory.index import BlockIndex
from kvrelay.engine.request import Constraint, Sampling
from kvrelay.engine.sampling import masks as masks_module
from kvrelay.engine.sampling.masks import GrammarState, Masks
from kvrelay.engine.sampling.metadata import SamplingMetadata
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.grpc import readers
from kvrelay.services.router.grpc.request_stream import RequestStream
from kvrelay.services.router.routing.requests import ParentRequest
from kvrelay.services.router.routing.worker_state import ModelSettings
from kvrelay.services.router.workers.transport import ChoiceDispatcher, GrpcTransport
from kvrelay.services.telemetry.monitor import RequestRecord
from kvrelay.text import grammar
from support.frontend import check_request_async, served_model
from support.tiny import byte_tokenizer

TOKENIZER = byte_tokenizer()


@pytest.fixture
def masks():
    return Masks(TOKENIZER.to_str(), 258, [257])


def constraint_of(body):
    return Constraint(grammar.assemble(body, {}))


def follows(masks, constraint, text):
    """Returns whether the masks allow each token of the text in turn."""
    ids = tuple(TOKENIZER.encode(text).ids)
    sampling = Sampling(max_tokens=9999, constraint=constraint)
    for position, token in enumerate(ids):
        if not masks.allowed(SamplingMetadata(sampling, 0, position, ids[:position]))[token]:
            return False
    return True


@pytest.mark.parametrize(
    ("costs_s", "passes"), [([0.05], False), ([0.2] + [0.001] * 39, True), ([0.009], True)]
)
def test_only_masks_that_stay_expensive_fail_their_request(masks, monkeypatch, costs_s, passes):
    clock = itertools.chain.from_iterable((0, cost_s) for cost_s in itertools.cycle(costs_s))
    monkeypatch.setattr(masks_module, "time", SimpleNamespace(thread_time=clock.__next__))
    assert follows(masks, constraint_of("start: /a+/"), "a" * 100) == passes


@pytest.mark.parametrize(("token_s", "passes"), [(0.009, True), (0.05, False)])
def test_a_resumed_reply_is_followed_in_slices_with_the_same_allowance(
    masks, monkeypatch, token_s, passes
):
    clock = itertools.count(0, token_s)
    monkeypatch.setattr(masks_module, "time", SimpleNamespace(thread_time=clock.__next__))
    ids = tuple(TOKENIZER.encode("a" * 1000).ids)
    constraint = constraint_of("start: /a+/")
    state = GrammarState(masks.prepare(constraint.grammar))
    assert not masks.catch_up(state, ids, for_s=0.1)
    assert 0 < state.num_consumed_tokens < 20
    while not masks.catch_up(state, ids, for_s=0.1):
        pass
    assert (state.num_consumed_tokens == len(ids)) == passes

    masks.keep(constraint, state)
    sampling = Sampling(max_tokens=9999, constraint=constraint)
    assert masks.allowed(SamplingMetadata(sampling, 0, len(ids), ids)).any() == passes


def test_a_long_json_reply_is_within_the_budget(masks):
    reply = json.dumps([{"a": [n, "text"]} for n in range(100)])
    assert follows(masks, constraint_of(grammar.from_json({"type": "array"})), reply)


def test_a_grammar_is_kept_for_as_long_as_its_request(masks):
    queued = constraint_of("start: /a+/")
    compiled = masks.prepare(queued.grammar)
    for n in range(200):
        masks.prepare(constraint_of(f'start: "{n}"').grammar)
    masks.keep(queued)
    compiled = weakref.ref(compiled)
    assert masks.prepare(queued.grammar) is compiled()
    assert follows(masks, queued, "aaa")
    del queued
    assert compiled() is None


class RouterWithoutWorkers:
    """Its choices wait in the dispatcher until the test gives them tokens."""

    def __init__(self, **options):
        options = RoutingOptions(**options)
        self.dispatcher = ChoiceDispatcher(
            GrpcTransport(), options, directory_index=BlockIndex(), has_listed_workers=False
        )
        self.counts = self.dispatcher.counts
        self.slow_readers = readers.SlowReaders(options.reader_timeout, self.counts)

    async def start(self, prompt_count, send, *, is_resumed=False):
        prompts = {"prompts": [{"text": "Go"}] * prompt_count}
        request = await check_request_async(served_model(), prompts=prompts)
        parent = ParentRequest(
            model_name="", identity=b"model", settings=ModelSettings(("m",), ""), arrived_at_s=0
        )
        parent.is_resumed = is_resumed
        stream = RequestStream(
            request, parent, self.dispatcher, self.slow_readers, RequestRecord("r")
        )
        task = asyncio.create_task(stream.run(send, check_again=None))
        await let_tasks_run()
        return task

    async def finish_choices(self):
        for choice in list(self.dispatcher.open):
            last = generation_pb2.Output(finish_reason=inference_pb2.FINISH_REASON_STOP)
            choice.deliver(last, "decode")
            self.dispatcher.finish(choice)
        await let_tasks_run()

    async def tick(self, now_s):
        self.dispatcher.tick(now_s)
        self.slow_readers.tick(now_s)
        await let_tasks_run()


async def let_tasks_run():
    """Nothing here waits for a thread or a socket, so a few turns of the loop settle everything."""
    for _ in range(20):
        await asyncio.sleep(0)


async def never_read(response):
    await asyncio.Event().wait()


@pytest.mark.parametrize("prompt_count", [1, 3])
def test_a_stalled_readers_call_ends_though_its_choices_have_finished(prompt_count):
    async def scenario():
        router = RouterWithoutWorkers(reader_timeout=30)
        call = await router.start(prompt_count, never_read)
        await router.finish_choices()
        for now_s in (1, 30, 32):
            assert not call.done()
            await router.tick(now_s)
        with pytest.raises(errors.DeadlineError, match="--reader-timeout"):
            await asyncio.wait_for(call, 30)
        assert router.counts.timed_out == 1

    asyncio.run(scenario())


def test_a_reader_that_falls_far_behind_is_ended_before_any_timeout(monkeypatch):
    async def scenario():
        monkeypatch.setattr(readers, "MAX_UNREAD_TOKENS", 10)
        router = RouterWithoutWorkers()
        call = await router.start(3, never_read)
        choices = list(router.dispatcher.open)
        for backlog_is_small in (True, False):
            for choice in choices * 3:
                choice.deliver(generation_pb2.Output(), "decode")
            await let_tasks_run()
            await router.tick(0)
            assert call.done() != backlog_is_small
        with pytest.raises(errors.DeadlineError, match="more than 10 tokens behind"):
            await call
        assert not router.dispatcher.open

    asyncio.run(scenario())


def test_resumed_requests_have_as_much_room_again_in_a_full_queue():
    async def scenario():
        router = RouterWithoutWorkers(max_queued_requests=2)
        calls = [await router.start(1, never_read) for _ in range(3)]
        calls += [await router.start(1, never_read, is_resumed=True) for _ in range(3)]
        refused = [call.done() and call.exception() is not None for call in calls]
        assert refused == [False, False, True] * 2
        assert router.counts.resumed == 2

    asyncio.run(scenario())


def test_only_refusals_that_reach_the_client_are_counted():
    async def scenario():
        router = RouterWithoutWorkers(max_queued_requests=1)
        batch = await router.start(3, never_read)
        assert router.counts.refused == 0
        refused = await router.start(2, never_read)
        with pytest.raises(errors.OverloadedError):
            await refused
        assert router.counts.refused == 1
        batch.cancel()

    asyncio.run(scenario())
