"""Both ends of the feed, over a real gRPC connection."""

import asyncio
import gc
import time
from collections import Counter
from contextlib import asynccontextmanager

import grpc
import pytest

from kvrelay.errors import UnavailableError
from kvrelay.proto.v1 import feed_pb2_grpc, inference_pb2_grpc
from kvrelay.proto.v1.inference_pb2 import GenerateRequest, GenerateResponse
from kvrelay.resume import ResumeLimits, Resumer
from kvrelay.services.gateway.feed import GenerateCalls
from kvrelay.services.gateway.outgoing import Attempt, OutgoingRequest
from kvrelay.services.router.grpc.feed import FeedService
from kvrelay.services.runtime.streams import FEED_WINDOW

OUTPUT_COUNT = 3 * FEED_WINDOW


class CountingRouter(inference_pb2_grpc.InferenceServicer):
    """Numbers its outputs. Every hundredth is large, and the request "fails" ends in an error."""

    def __init__(self):
        self.feeds = FeedService()
        self.sent_counts = Counter()
        self.on_feed = set()

    async def Generate(self, request, context):
        with self.feeds.sender(context) as (send, _):
            if send != context.write:
                self.on_feed.add(request.request_id)
            for index in range(OUTPUT_COUNT):
                is_large = index % 100 == 0
                await send(GenerateResponse(index=index, text="x" * 10_000 if is_large else "x"))
                self.sent_counts[request.request_id] += 1
        if request.request_id == "fails":
            await context.abort(grpc.StatusCode.INTERNAL, "at the end")


@asynccontextmanager
async def serving(router, *, with_feed=True, interceptors=None):
    """Yields a server for the router, and a gateway's calls to it."""
    server = grpc.aio.server()
    inference_pb2_grpc.add_InferenceServicer_to_server(router, server)
    if with_feed:
        feed_pb2_grpc.add_FeedServicer_to_server(router.feeds, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    async with (
        asyncio.timeout(60),
        grpc.aio.insecure_channel(address, interceptors=interceptors) as channel,
    ):
        yield server, GenerateCalls(channel)
        await server.stop(grace=None)


def new_resumer():
    return Resumer("", 1, ResumeLimits(1, 1, "", ""), now_s=0)


def outputs_of(calls, write_delta=None, resumer=None, **fields):
    request = GenerateRequest(**fields)
    attempt = Attempt(OutgoingRequest(request), request.SerializeToString(), lambda: None)
    return calls.generate(attempt, resumer or new_resumer(), write_delta)


async def read_indices(calls, request_id=""):
    return [output.index async for output in outputs_of(calls, request_id=request_id)]


def test_streams_keep_their_order_and_errors_and_a_stalled_one_holds_up_only_itself():
    async def check():
        router = CountingRouter()
        async with serving(router) as (server, calls):
            stalled = outputs_of(calls, request_id="stalled")
            await anext(stalled)

            before_error = []
            with pytest.raises(grpc.aio.AioRpcError, match="at the end"):
                async for output in outputs_of(calls, request_id="fails"):
                    before_error.append(output.index)
            others = await asyncio.gather(*(read_indices(calls, name) for name in "abc"))

            assert router.on_feed == {"stalled", "fails", "a", "b", "c"}
            assert [before_error, *others] == [list(range(OUTPUT_COUNT))] * 4
            assert router.sent_counts["stalled"] == 1 + FEED_WINDOW
            assert [output.index async for output in stalled] == list(range(1, OUTPUT_COUNT))
            await server.stop(grace=600)  # A feed that was left open would hold this up.

    asyncio.run(check())


class DeltaRouter(inference_pb2_grpc.InferenceServicer):
    """Numbers its outputs in their text. It sends most as deltas, and a few of them are large."""

    def __init__(self):
        self.feeds = FeedService()
        self.sent_count = 0
        self.is_out_of_credit = asyncio.Event()

    async def Generate(self, request, context):
        with self.feeds.sender(context) as (send, deltas):
            for number in range(OUTPUT_COUNT):
                if not deltas.credit:
                    self.is_out_of_credit.set()
                if number % 7 and deltas.credit:
                    deltas.send_delta(0, number, str(number), reasoning="")
                else:
                    padding = "x" * 10_000 if number % 49 == 0 else ""
                    output = GenerateResponse(token_ids=[number], text=str(number))
                    output.prompt_text = padding
                    await send(output)
                self.sent_count += 1
                await asyncio.sleep(0)


@pytest.mark.parametrize("mishap", ["none", "blocks", "raises"])
def test_deltas_and_whole_outputs_arrive_in_order(mishap):
    numbers = []
    written_at_once = []
    resumer = new_resumer()

    def write_delta(index, text, reasoning):
        if int(text) % 5 == 0 and mishap == "blocks":
            return False
        if int(text) % 5 == 0 and mishap == "raises":
            raise ValueError("This must not end the feed.")
        numbers.append(int(text))
        written_at_once.append(text)
        return True

    async def check():
        async with serving(DeltaRouter()) as (_, calls):
            async for output in outputs_of(calls, write_delta, resumer):
                numbers.append(int(output.text))

    asyncio.run(check())
    assert numbers == list(range(OUTPUT_COUNT))
    assert written_at_once
    resumer.on_router_lost(now_s=0)
    (progress,) = resumer.additions(now_s=0).resume.choices
    assert list(progress.token_ids) == numbers
    assert progress.output_chars == len("".join(map(str, numbers)))


def test_deltas_wait_for_a_stalled_reader_and_use_up_its_credit():
    async def check():
        router = DeltaRouter()
        async with serving(router) as (_, calls):
            written = []
            stalled = outputs_of(calls, lambda *delta: written.append(delta))
            await anext(stalled)
            await router.is_out_of_credit.wait()
            for _ in range(100):
                await asyncio.sleep(0)
            assert router.sent_count == 1 + FEED_WINDOW
            assert not written
            assert [int(output.text) async for output in stalled] == list(range(1, OUTPUT_COUNT))

    asyncio.run(check())


def test_a_router_that_is_gone_is_not_waited_for_twice():
    class CallCounter(grpc.aio.UnaryStreamClientInterceptor):
        count = 0

        async def intercept_unary_stream(self, continuation, details, request):
            self.count += 1
            return await continuation(details, request)

    async def check():
        generate_calls = CallCounter()
        async with serving(CountingRouter(), interceptors=[generate_calls]) as (server, calls):
            assert await read_indices(calls) == list(range(OUTPUT_COUNT))
            await server.stop(grace=600)
            with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                await read_indices(calls)
            assert generate_calls.count == 1

    asyncio.run(check())


def test_a_server_without_a_feed_is_named_as_the_cause():
    async def check():
        async with serving(CountingRouter(), with_feed=False) as (_, calls):
            with pytest.raises(UnavailableError, match="no feed"):
                await read_indices(calls)

    asyncio.run(check())


def test_a_closed_stream_frees_its_call_without_the_garbage_collector():
    def live_calls():
        return sum(type(item).__name__ == "UnaryStreamCall" for item in gc.get_objects())

    async def check():
        async with serving(CountingRouter()) as (server, calls):
            before = live_calls()
            for _ in range(50):
                outputs = outputs_of(calls, few_messages=True)
                await anext(outputs)
                await outputs.aclose()
            await server.stop(grace=None)
            assert live_calls() - before < 10  # The last few may still be winding down.

    gc.disable()
    try:
        asyncio.run(check())
    finally:
        gc.enable()


def test_a_feed_that_ends_as_it_begins_logs_no_error(caplog):
    async def scenario():
        server = grpc.aio.server()
        feed_pb2_grpc.add_FeedServicer_to_server(FeedService(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            stub = feed_pb2_grpc.FeedStub(channel)
            calls = [stub.Follow(iter(()), timeout=30) for _ in range(10)]
            # The router is frozen, and finds each call ended when it wakes.
            time.sleep(0.2)  # noqa: ASYNC251
            await asyncio.to_thread(lambda: [list(call) for call in calls])
            codes = {call.code() for call in calls}
        await server.stop(None)
        return codes

    assert asyncio.run(scenario()) == {grpc.StatusCode.OK}
    assert "ExecuteBatchError" not in caplog.text
