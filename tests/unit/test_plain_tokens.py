"""Plain tokens bypass the router's queues and the gateway's formatter, to the same effect."""

import asyncio
import random
import socket

import pytest
from prometheus_client import CollectorRegistry, Histogram
from uvicorn.protocols.http.flow_control import FlowControl

from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.proto.v1.inference_pb2 import GenerateResponse
from kvrelay.services.gateway.apis.openai.formatters import ChatFormatter, CompletionFormatter
from kvrelay.services.gateway.apis.openai.requests import ReplyOptions, StreamOptions
from kvrelay.services.gateway.chunks import ChunkWriter
from kvrelay.services.router.grpc.choice_writer import ChoiceWriter
from kvrelay.services.router.routing.requests import ParentRequest
from kvrelay.services.router.routing.worker_state import ModelSettings
from kvrelay.services.router.workers.choice import Choice
from kvrelay.services.telemetry import metrics
from support.frontend import check_request_async, served_model

REPLY = "Grüße aus Zürich, 世界. " * 20 + "STO, STOP and more"


class Client:
    """Stands in for a stream on a feed, and keeps the text of deltas and of responses."""

    def __init__(self):
        self.credit = 0
        self.texts = []
        self.responses = []

    def send_delta(self, index, token_id, text, reasoning):
        assert self.credit > 0
        self.credit -= 1
        self.texts.append(text)

    async def send(self, response):
        self.responses.append(response)
        self.texts.append(response.text)
        await asyncio.sleep(0)


async def new_choice(**fields):
    request = await check_request_async(served_model(), text="Go", **fields)
    parent = ParentRequest(
        model_name="", identity=b"model", settings=ModelSettings(("m",), ""), arrived_at_s=0
    )
    return request, Choice(request, 0, parent)


async def relay_reply(client, **fields):
    """Delivers REPLY's tokens in runs of random lengths, while the client's credit varies."""
    rng = random.Random(0)
    request, choice = await new_choice(**fields)
    writer = ChoiceWriter("r", request, 0, client.send, client)
    first, *plain, last = request.model.vocabulary.encode(REPLY, add_special_tokens=False)

    choice.deliver(generation_pb2.Output(token={"id": first}), "decode")
    writing = asyncio.create_task(writer.write_until_finished(choice, await choice.next_event()))
    while plain:
        count = rng.choice([1, 1, 1, 2, 4, 20])
        client.credit = rng.choice([0, 1, 256, 256, 256])
        choice.deliver_plain_tokens(plain[:count], now_s=0.0)
        del plain[:count]
        for _ in range(rng.randrange(8)):
            await asyncio.sleep(0)
    length = inference_pb2.FINISH_REASON_LENGTH
    choice.deliver(generation_pb2.Output(token={"id": last}, finish_reason=length), "decode")
    await writing
    await client.send(writer.take_response())


@pytest.mark.parametrize("few_messages", [False, True])
@pytest.mark.parametrize("stops", [[], ["STOP"]])
def test_the_reply_does_not_depend_on_which_tokens_bypass_the_queue(few_messages, stops):
    client = Client()
    asyncio.run(relay_reply(client, few_messages=few_messages, sampling={"stop": stops}))
    text, stop, _ = REPLY.partition("STOP") if stops else (REPLY, "", "")
    last = client.responses[-1]
    assert "".join(client.texts) == text
    assert last.stop_string == stop
    assert last.usage.completion_tokens == len((text + stop).encode())
    if few_messages:
        assert [len(response.token_ids) for response in client.responses[:-1]] == [1, 256, 256]
    else:
        assert len(client.texts) > len(client.responses) > 2


def test_a_failure_outside_the_choices_task_is_raised_in_that_task():
    def fail(token_ids):
        raise ValueError("A parser is broken.")

    async def scenario():
        _, choice = await new_choice()
        choice.deliver(generation_pb2.Output(), "decode")
        await choice.next_event()
        waiting = asyncio.create_task(choice.next_event(fail))
        await asyncio.sleep(0)
        choice.deliver_plain_tokens([5], now_s=0.0)
        with pytest.raises(ValueError, match="broken"):
            await waiting

    asyncio.run(scenario())


def reply_options(**changes):
    flags = ("echo", "logprobs", "prompt_logprobs", "return_timeline", "return_token_ids")
    defaults = {"stream": True, "stream_options": StreamOptions(), "n": 2}
    return ReplyOptions(**dict.fromkeys(flags, False) | defaults | changes)


@pytest.mark.parametrize("formatter_class", [ChatFormatter, CompletionFormatter])
@pytest.mark.parametrize("include_usage", [False, True])
def test_a_delta_gives_the_bytes_of_the_whole_output(formatter_class, include_usage):
    options = reply_options(stream_options=StreamOptions(include_usage=include_usage))
    formatter = formatter_class('"sample text"', options, tokens_as_ids=False)
    assert formatter.takes_deltas
    for index in range(2):
        formatter.events(GenerateResponse(index=index, text="Hi", model="sample text"))
    for text, reasoning in [("a", ""), ("", ""), ('"\\\n\u2028é😀', ""), ("", "hm"), ("b", "so")]:
        for index in range(2):
            whole = GenerateResponse(index=index, text=text, reasoning=reasoning, token_ids=[5])
            whole.usage.completion_tokens = 9
            assert formatter.delta_events(index, text, reasoning) == formatter.events(whole)


@pytest.mark.parametrize(
    "changes",
    [
        {"logprobs": True},
        {"return_token_ids": True},
        {"stream_options": StreamOptions(include_usage=True, continuous_usage_stats=True)},
    ],
)
def test_a_client_that_wants_more_than_text_gets_whole_outputs(changes):
    assert not ChatFormatter("r", reply_options(**changes), tokens_as_ids=False).takes_deltas


def test_a_chunk_writer_waits_for_a_client_that_stops_reading_or_leaves():
    class Connection(asyncio.Protocol):
        def connection_made(self, transport):
            self.flow = FlowControl(transport)

        def pause_writing(self):
            self.flow.pause_writing()

        def resume_writing(self):
            self.flow.resume_writing()

    async def scenario():
        loop = asyncio.get_running_loop()
        server_end, client_end = socket.socketpair()
        client_end.setblocking(False)
        transport, connection = await loop.create_connection(Connection, sock=server_end)
        writer = ChunkWriter(transport, connection.flow)
        with client_end:
            for body in (b"sixteen bytes...", b"", b"a"):
                writer.write(body)
            assert client_end.recv(100) == b"10\r\nsixteen bytes...\r\n1\r\na\r\n"
            assert not writer.would_wait()

            writer.write(bytes(16 << 20))
            assert writer.would_wait()
            while writer.would_wait():
                await loop.sock_recv(client_end, 1 << 16)
                await asyncio.sleep(0)
            transport.abort()
            assert writer.would_wait()

    asyncio.run(scenario())


def test_the_token_histogram_reports_what_prometheus_would(monkeypatch):
    monkeypatch.setattr(metrics, "REGISTRY", CollectorRegistry())
    ours = metrics._TokenHistogram("gap", "Help.")
    theirs = Histogram("kvrelay_gap_seconds", "Help.", registry=None, buckets=metrics._BUCKETS_S)
    for seconds in (0, 0.001, 0.013, 0.015, 1, 700):
        ours.observe(seconds)
        theirs.observe(seconds)

    def series(histogram):
        (family,) = histogram.collect()
        samples = (sample for sample in family.samples if not sample.name.endswith("_created"))
        return [(sample.name, sample.labels, sample.value) for sample in samples]

    assert series(ours) == series(theirs)
