"""What one request may cost the others, tried without a cluster."""

import asyncio
import itertools
import json
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvrelay import errors
from kvrelay.config.faults import RoutingOptions
from kvrelay.engine.batch import SamplingMetadata
from kvrelay.engine.request import Constraint, Sampling
from kvrelay.engine.sampling import masks as masks_module
from kvrelay.engine.sampling.masks import Masks
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.grpc import readers, request_stream
from kvrelay.services.router.routing.requests import ParentRequest
from kvrelay.services.router.routing.worker_state import ModelSettings
from kvrelay.services.router.workers.connections import WorkerConnections
from kvrelay.services.telemetry.monitor import Call
from kvrelay.text import grammar
from support.tiny import byte_tokenizer

TOKENIZER = byte_tokenizer()


@pytest.fixture
def masks():
    return Masks(TOKENIZER.to_str(), 258, [257])


def constraint_of(body):
    return Constraint(grammar.assemble(body, {}))


def follows(masks, constraint, text):
    ids, sampling = tuple(TOKENIZER.encode(text).ids), Sampling(9999, constraint=constraint)
    draws = (SamplingMetadata(sampling, 0, at, ids[:at]) for at in range(len(ids)))
    return all(masks.allowed("r", draw)[ids[draw.position]] for draw in draws)


@pytest.mark.parametrize(
    ("costs_s", "passes"), [([0.05], False), ([0.2] + [0.001] * 39, True), ([0.009], True)]
)
def test_only_masks_that_stay_dear_fail_their_request(masks, monkeypatch, costs_s, passes):
    clock = itertools.chain.from_iterable((0, cost_s) for cost_s in itertools.cycle(costs_s))
    monkeypatch.setattr(masks_module, "time", SimpleNamespace(thread_time=clock.__next__))
    assert follows(masks, constraint_of("start: /a+/"), "a" * 100) == passes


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


class Bench:
    """A dispatcher without workers, so that its flights wait until the test ends them."""

    def __init__(self, monkeypatch, **options):
        self.connections = WorkerConnections(
            "router", (), None, None, RoutingOptions(**options), hang_timeout_s=8
        )
        self.dispatcher = self.connections.dispatcher

        def add(output, response):
            response.finish_reason = output.finish_reason

        reply = Mock(add=add)
        monkeypatch.setattr(request_stream, "OutputProcessor", lambda *_: reply)

    async def start(self, prompts, send):
        prompt = SimpleNamespace(request=generation_pb2.Request(id="r", prompt=[1]))
        given = inference_pb2.GenerateRequest(model="m")
        admitted = SimpleNamespace(given=given, n=1, prompts=[prompt] * prompts)
        parent = ParentRequest("", b"model", ModelSettings(("m",), ""), arrived_at_s=0)
        run = request_stream.RequestStream(admitted, parent, self.connections, Call("r")).run(
            send, None
        )
        task = asyncio.create_task(run)
        await asyncio.sleep(0.01)
        return task

    async def finish_choices(self):
        while self.dispatcher.open:
            choice = next(iter(self.dispatcher.open))
            choice.deliver(generation_pb2.Output(finish_reason=1), "decode")
            self.dispatcher.finish(choice)
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("prompts", [1, 3])
def test_a_stalled_readers_call_ends_though_its_flights_have_finished(monkeypatch, prompts):
    async def scenario():
        bench = Bench(monkeypatch, reader_timeout=30)
        call = await bench.start(prompts, lambda _: asyncio.Event().wait())
        await bench.finish_choices()
        for now_s in (1, 30, 32):
            await asyncio.sleep(0.01)
            assert not call.done()
            bench.connections.tick(now_s)
        with pytest.raises(errors.DeadlineError, match="--reader-timeout"):
            await asyncio.wait_for(call, 30)
        assert bench.connections.counts().timed_out == 1

    asyncio.run(scenario())


def test_a_reader_that_falls_far_behind_is_ended_before_any_timeout(monkeypatch):
    async def scenario():
        monkeypatch.setattr(readers, "MAX_UNREAD_TOKENS", 10)
        bench = Bench(monkeypatch)
        call = await bench.start(3, lambda _: asyncio.Event().wait())
        choices = list(bench.dispatcher.open)
        for backlog_is_small in (True, False):
            for choice in choices * 3:
                choice.deliver(generation_pb2.Output(), "decode")
            await asyncio.sleep(0.01)
            bench.connections.tick(0)
            await asyncio.sleep(0.01)
            assert call.done() != backlog_is_small
        with pytest.raises(errors.DeadlineError, match="more than 10 tokens behind"):
            await call
        assert not bench.dispatcher.open

    asyncio.run(scenario())


def test_only_refusals_that_reach_the_client_are_counted(monkeypatch):
    async def scenario():
        bench = Bench(monkeypatch, max_queued_requests=1)
        batch = await bench.start(3, lambda _: asyncio.sleep(0))
        assert bench.connections.counts().refused == 0
        with pytest.raises(errors.OverloadedError):
            await (await bench.start(2, None))
        assert bench.connections.counts().refused == 1
        batch.cancel()

    asyncio.run(scenario())
