"""A router stops or dies with calls that it has not taken up. Its gateway gives them to another."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from kvrelay.proto.v1.inference_pb2 import GenerateRequest
from kvrelay.proto.v1.inference_pb2_grpc import InferenceStub
from kvrelay.services.runtime.streams import FEED_KEY, RECEIPT, ROUTER_ERROR_TRAILER
from support.faults import HANG_TIMEOUT_S, held_http_stream, signalled
from support.forks import forked
from support.front import eventually
from support.holding import Hold
from support.metrics import Scrape
from support.processes import Services

_COPIES = 8
_REFUSALS = 100  # gRPC drops the receipt of only a few refused calls, so the test makes many.
_SENDING_S = 0.5  # A call that takes longer to be sent only misses the fault.


def completion(prompt_bytes, *, stream):
    body = {
        "prompt": "a " * (prompt_bytes // 2),
        "truncate_prompt_tokens": 8,
        "max_tokens": 4,
        "temperature": 0,
        "stream": stream,
    }
    return "POST", "/v1/completions", body


# The middle size is over the gateway's SMALL_BYTES, and still fits in gRPC's buffers.
CALLS = [
    *(completion(size, stream=stream) for size in (8, 20_000, 200_000) for stream in (False, True)),
    ("POST", "/tokenize", {"prompt": "abc"}),
    ("POST", "/detokenize", {"tokens": [64, 65]}),
    ("GET", "/v1/models", None),
    ("GET", "/ready", None),
    ("GET", "/cluster", None),
    ("GET", "/metrics", None),
]


def has_failed(reply):
    """A stream that fails after its first token has the status 200, and an error as an event."""
    return not reply.is_success or 'data: {"error"' in reply.text


@pytest.fixture(scope="module")
def services(tiny):
    with Services(launch=forked) as services:
        services.start_workers(["decode", tiny("llama"), "--colocated", "--kv-cache-tokens=2048"])
        yield services


@pytest.fixture(scope="module")
def workerless():
    with Services(launch=forked) as services:
        yield services.start_front()


@pytest.mark.parametrize("fault", [signal.SIGTERM, signal.SIGKILL], ids=lambda fault: fault.name)
def test_no_call_fails_that_a_leaving_router_had_not_taken_up(services, fault):
    leaving = services.start("router", "--grpc-port=0")
    assert leaving.address
    gateway = services.start("gateway", "--port=0")
    calls = CALLS * _COPIES
    with (
        httpx.Client(base_url=f"http://{gateway.address}", timeout=60) as http,
        ThreadPoolExecutor(len(calls)) as pool,
    ):
        assert http.get("/ready").is_success  # The gateway now uses the only router there is.
        staying = services.start("router", "--grpc-port=0")
        assert staying.address

        leaving.popen.send_signal(signal.SIGSTOP)
        sent = [pool.submit(http.request, method, path, json=body) for method, path, body in calls]
        time.sleep(_SENDING_S)
        leaving.popen.send_signal(fault)
        leaving.popen.send_signal(signal.SIGCONT)
        replies = [call.result() for call in sent]

    staying.popen.terminate()
    assert staying.popen.wait(20) == 0
    assert [reply.text for reply in replies if has_failed(reply)] == []


def test_a_routers_own_refusal_is_not_sent_again(workerless):
    def refusals():
        return Scrape.of(workerless).total("requests_total", outcome="unavailable")

    before = refusals()
    for _ in range(_REFUSALS):
        assert workerless.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    assert refusals() == before + _REFUSALS


def refused_call(front, metadata):
    with grpc.insecure_channel(front.grpc_address) as channel:
        call = InferenceStub(channel).Generate(GenerateRequest(text="a"), metadata=metadata)
        assert call.code() == grpc.StatusCode.UNAVAILABLE
    return call


def test_a_router_gives_a_receipt_only_to_those_who_ask(workerless):
    """Early metadata would switch off a gRPC client's own retry policy."""
    assert RECEIPT in refused_call(workerless, [RECEIPT]).initial_metadata()
    assert RECEIPT not in refused_call(workerless, []).initial_metadata()


def test_a_call_with_another_routers_feed_is_not_taken_up(workerless):
    """Behind a load balancer, a gateway's channel can move between its feed and its call."""
    call = refused_call(workerless, [RECEIPT, (FEED_KEY, "another-routers-feed 0")])
    assert RECEIPT not in call.initial_metadata()
    assert ROUTER_ERROR_TRAILER not in dict(call.trailing_metadata())


def test_a_router_that_was_frozen_blames_no_request_for_the_workers_that_it_lost(tiny, tmp_path):
    hold = Hold(tmp_path)
    hang_flag = f"--hang-timeout={HANG_TIMEOUT_S}"
    command = ["decode", tiny("llama"), "--colocated", "--kv-cache-tokens=2048", hang_flag]
    with Services(launch=forked) as services:
        (worker,) = services.start_workers(command, program=hold.program)
        front = services.start_front(hang_flag, "--max-migrations=0")
        # The worker gives up on the router before the gateway does.
        with (
            held_http_stream(front, hold),
            signalled({"pid": front.router.popen.pid}, signal.SIGSTOP),
        ):
            eventually(lambda: "Released 1 requests" in worker.output)
        assert front.counts()["migrations"] == 1
