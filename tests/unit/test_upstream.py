"""How long a gateway waits for a router, tried against a small gRPC server in this process."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest

from kvrelay import resume
from kvrelay.config.faults import ResumeOptions
from kvrelay.errors import UnavailableError
from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from kvrelay.services.gateway import routers
from kvrelay.services.gateway import upstream as upstream_module
from kvrelay.services.gateway.budget import SMALL_BYTES
from kvrelay.services.gateway.outgoing import OutgoingRequest
from kvrelay.services.gateway.upstream import Upstream
from kvrelay.services.runtime.streams import RECEIPT


class HoldingRouter(inference_pb2_grpc.InferenceServicer):
    """Takes each request up, and never answers it."""

    def __init__(self):
        self.calls = 0

    async def Generate(self, request, context):
        await context.send_initial_metadata([RECEIPT])
        self.calls += 1
        await asyncio.Event().wait()

    async def GetModelInfo(self, request, context):
        return inference_pb2.ModelInfo(name="m")

    async def Tokenize(self, request, context):
        return inference_pb2.TokenizeResponse(token_ids=[7])


class ProxyWithoutRouters(HoldingRouter):
    async def Generate(self, request, context):
        self.calls += 1
        await context.abort(grpc.StatusCode.UNAVAILABLE, "no healthy upstream")


@asynccontextmanager
async def serving(router, address="127.0.0.1:0"):
    server = grpc.aio.server()
    inference_pb2_grpc.add_InferenceServicer_to_server(router, server)
    port = server.add_insecure_port(address)
    await server.start()
    try:
        async with asyncio.timeout(60):
            yield f"127.0.0.1:{port}"
    finally:
        await server.stop(grace=None)


async def first_output(upstream, text="Go", release_memory=lambda: None):
    request = inference_pb2.GenerateRequest(text=text, few_messages=True)
    return await anext(upstream.generate(OutgoingRequest(request, release_memory=release_memory)))


def test_large_requests_with_no_router_time_out_together_and_not_in_turns(monkeypatch):
    count = 40
    channels = []
    open_channel = routers.open_channel

    def open_and_note(address):
        channels.append(address)
        return open_channel(address)

    monkeypatch.setattr(routers, "open_channel", open_and_note)

    async def scenario():
        async with serving(HoldingRouter()) as address:
            upstream = Upstream([address], None, ResumeOptions(resume_timeout=0))
            receipts = [asyncio.Event() for _ in range(count)]
            requests = [
                asyncio.create_task(first_output(upstream, "a" * 2 * SMALL_BYTES, receipt.set))
                for receipt in receipts
            ]
            for receipt in receipts:
                await receipt.wait()
        return await asyncio.gather(*requests, return_exceptions=True)

    assert all("--resume-timeout" in str(error) for error in asyncio.run(scenario()))
    assert len(channels) <= 3  # Each attempt to connect takes a second.


def test_a_new_request_that_no_router_takes_up_fails_after_a_few_calls(monkeypatch):
    monkeypatch.setattr(resume, "_LONGEST_PAUSE_S", 0.001)
    proxy = ProxyWithoutRouters()

    async def scenario():
        async with serving(proxy) as address:
            await first_output(Upstream([address], None, ResumeOptions(resume_timeout=600)))

    with pytest.raises(grpc.aio.AioRpcError, match="no healthy upstream"):
        asyncio.run(scenario())
    assert 1 < proxy.calls < 10


def test_time_spent_on_routers_that_were_lost_before_their_receipt_is_no_timeout(monkeypatch):
    class BusyRouter(HoldingRouter):
        async def Generate(self, request, context):
            self.calls += 1
            if self.calls <= 3:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "lost")
            await context.write(inference_pb2.GenerateResponse(text="At last."))

    router = BusyRouter()
    monkeypatch.setattr(upstream_module, "monotonic", lambda: 40.0 * router.calls)

    async def scenario():
        async with serving(router) as address:
            return await first_output(Upstream([address], None, ResumeOptions(resume_timeout=60)))

    assert asyncio.run(scenario()).text == "At last."


def test_a_clients_queries_wait_for_a_restart_and_a_readiness_probe_does_not(monkeypatch):
    monkeypatch.setattr(routers, "_RESTART_S", 600)

    async def scenario():
        async with serving(HoldingRouter()) as address:
            upstream = Upstream([address], None, ResumeOptions())
            await upstream.model_info()
        queries = asyncio.gather(upstream.model_info(), upstream.call_serialized("Tokenize", b""))
        with pytest.raises(UnavailableError):
            await upstream.check_serving()
        async with serving(HoldingRouter(), address):
            return await queries

    info, tokenized = asyncio.run(scenario())
    assert info.name == "m"
    assert inference_pb2.TokenizeResponse.FromString(tokenized).token_ids == [7]
