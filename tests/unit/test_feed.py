"""Both ends of the feed, over a real gRPC connection."""

import asyncio
import gc
from collections import Counter

import grpc
import pytest

from kvrelay.proto.v1 import feed_pb2_grpc, inference_pb2, inference_pb2_grpc
from kvrelay.services.gateway.feed import GenerateCalls
from kvrelay.services.router.grpc.feed import FeedService
from kvrelay.services.runtime.streams import FEED_WINDOW

PIECES = 3 * FEED_WINDOW


class Counting(inference_pb2_grpc.InferenceServicer):
    """Every hundredth piece is large. The request "fails" ends in an error."""

    def __init__(self):
        self.feeds, self.sent, self.fed = FeedService(), Counter(), set()

    async def Generate(self, request, context):
        with self.feeds.sender(context) as send:
            if send != context.write:
                self.fed.add(request.request_id)
            for n in range(PIECES):
                text = "x" * (1 if n % 100 else 10_000)
                await send(inference_pb2.GenerateResponse(index=n, text=text))
                self.sent[request.request_id] += 1
        if request.request_id == "fails":
            await context.abort(grpc.StatusCode.INTERNAL, "at the end")


async def scenario():
    server, router = grpc.aio.server(), Counting()
    inference_pb2_grpc.add_InferenceServicer_to_server(router, server)
    feed_pb2_grpc.add_FeedServicer_to_server(router.feeds, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        streams, received = GenerateCalls(channel), {}

        def start(name):
            return streams.generate(inference_pb2.GenerateRequest(request_id=name), ())

        async def read(name):
            received[name] = []
            async for piece in start(name):
                received[name].append(piece.index)

        await anext(stalled := start("stalled"))
        with pytest.raises(grpc.aio.AioRpcError, match="at the end"):
            await read("fails")
        await asyncio.gather(*map(read, "abc"))
        assert router.fed >= {"stalled", "fails", *"abc"}
        assert all(indices == list(range(PIECES)) for indices in received.values())
        assert router.sent["stalled"] == 1 + FEED_WINDOW
        assert [piece.index async for piece in stalled] == list(range(1, PIECES))
        await server.stop(grace=600)  # which an open feed would hold up


def test_streams_keep_their_order_and_errors_and_a_stalled_one_holds_up_only_itself():
    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_a_router_without_a_feed_still_streams_and_one_that_is_gone_is_not_waited_for_twice():
    async def read(streams):
        return [p.index async for p in streams.generate(inference_pb2.GenerateRequest(), ())]

    class Calls(grpc.aio.UnaryStreamClientInterceptor):
        count = 0

        async def intercept_unary_stream(self, continuation, details, request):
            self.count += 1
            return await continuation(details, request)

    async def check():
        server, calls = grpc.aio.server(), Calls()
        inference_pb2_grpc.add_InferenceServicer_to_server(Counting(), server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        async with grpc.aio.insecure_channel(address, interceptors=[calls]) as channel:
            streams = GenerateCalls(channel)
            assert await read(streams) == list(range(PIECES))
            await server.stop(grace=None)
            with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                await read(streams)
            assert calls.count == 1

    asyncio.run(asyncio.wait_for(check(), 60))


def test_a_closed_stream_frees_its_call_without_the_garbage_collector():
    def calls():
        return sum(type(item).__name__ == "UnaryStreamCall" for item in gc.get_objects())

    async def check():
        server = grpc.aio.server()
        inference_pb2_grpc.add_InferenceServicer_to_server(Counting(), server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        async with grpc.aio.insecure_channel(address) as channel:
            streams = GenerateCalls(channel)
            before = calls()
            for _ in range(50):
                pieces = streams.generate(inference_pb2.GenerateRequest(few_messages=True), ())
                await anext(pieces)
                await pieces.aclose()
            await server.stop(grace=None)
            assert calls() - before < 10  # The last few may still be winding down.

    gc.disable()
    try:
        asyncio.run(asyncio.wait_for(check(), 60))
    finally:
        gc.enable()
