"""The key that a gateway presents to its router, as a router of our own making sees it."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from kvrelay.proto.v1 import feed_pb2_grpc, inference_pb2, inference_pb2_grpc
from support.forks import forked
from support.instant_router import InstantRouter
from support.processes import KVRELAY, Process


class Recording(inference_pb2_grpc.InferenceServicer):
    def __init__(self):
        self.presented = []

    def _record(self, context):
        metadata = context.invocation_metadata()
        self.presented.append([value for name, value in metadata if name == "authorization"])

    def Generate(self, request, context):
        self._record(context)
        yield inference_pb2.GenerateResponse(finish_reason=inference_pb2.FINISH_REASON_STOP)

    def Tokenize(self, request, context):
        self._record(context)
        return inference_pb2.TokenizeResponse()


@pytest.mark.parametrize("flags", [["--api-key", "first", "second"], []], ids=["keys", "no keys"])
def test_a_gateway_presents_its_clients_key_and_no_other(flags):
    router = Recording()
    server = grpc.server(ThreadPoolExecutor(8))
    inference_pb2_grpc.add_InferenceServicer_to_server(router, server)
    feed_pb2_grpc.add_FeedServicer_to_server(InstantRouter(), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    command = [*KVRELAY, "gateway", "--port", 0, "--router", address, *flags]
    with (
        Process(command, launch=forked) as gateway,
        httpx.Client(base_url=f"http://{gateway.address}", timeout=60) as http,
    ):
        # All these requests share one connection.
        for key in ("second", "first", "second"):
            for path, fields in [
                ("/v1/completions", {}),
                ("/v1/completions", {"stream": True}),
                ("/tokenize", {}),
            ]:
                body = {"model": "m", "prompt": "a"} | fields
                headers = {"authorization": f"bearer  {key}"}
                http.post(path, json=body, headers=headers).raise_for_status()
                assert router.presented.pop() == ([f"Bearer {key}"] if flags else [])
    server.stop(None)
