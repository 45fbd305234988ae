"""Limits on waiting: queues, deadlines, readers that stop, and a worker that never comes back."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from support.faults import Fragile, mid_stream, sampled, signalled
from support.front import Reply, eventually

ENDLESS = {"prompt": [5], "max_tokens": 1000}  # It takes four seconds or more.


@pytest.fixture(scope="module")
def fragile(tiny):
    flags = ["--max-num-seqs=1", "--shutdown-timeout=60"]
    with Fragile(tiny("llama"), ["decode"], decode_flags=flags) as fragile:
        yield fragile


@pytest.fixture(scope="module")
def strict(fragile):
    limits = ["--max-queued-requests=2", "--queue-timeout=1.5", "--reader-timeout=0.5"]
    return fragile.start_front(*limits)


@pytest.fixture(scope="module")
def impatient(fragile):
    return fragile.start_front("--request-timeout=2", "--recovery-timeout=0.5", fragile.hang_flag)


def test_a_full_queue_refuses_at_once_and_a_long_wait_ends(fragile, strict):
    running = fragile.front.stream(**ENDLESS)
    next(running)
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(strict.generate, [6]) for _ in range(2)]
        eventually(lambda: strict.counts()["queued"] == 2)
        response = strict.http.post("/v1/completions", json={"prompt": [7], "stream": True})
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            strict.generate([7])
        for reply in waiting:
            with pytest.raises(grpc.RpcError, match=r"(?s)DEADLINE_EXCEEDED.*--queue-timeout"):
                reply.result()
    running.close()
    assert len(strict.generate([7]).ids) == 12
    fragile.recovered()


def test_a_request_that_can_never_fit_is_refused_at_once(strict):
    with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*1024"):
        strict.generate([5] * 1000, max_tokens=100)


def test_a_reader_that_stops_is_cancelled(fragile, strict):
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    sampling = {"max_tokens": 1000, "ignore_eos": True, "logprobs": 20}
    request = inference_pb2.GenerateRequest(token_ids={"ids": [5]}, sampling=sampling)
    before = strict.counts()["timed_out"]
    with grpc.insecure_channel(strict.grpc_address, small_window) as channel:
        call = inference_pb2_grpc.InferenceStub(channel).Generate(request)
        next(call)
        eventually(lambda: strict.counts()["timed_out"] > before)
        fragile.recovered()
        with pytest.raises(grpc.RpcError, match=r"(?s)DEADLINE_EXCEEDED.*--reader-timeout"):
            list(call)


def test_a_request_ends_at_its_deadline(fragile, impatient):
    with pytest.raises(grpc.RpcError, match=r"(?s)DEADLINE_EXCEEDED.*--request-timeout"):
        impatient.generate(**ENDLESS)
    fragile.recovered()


def test_a_draining_worker_finishes_what_it_has(fragile):
    front = fragile.recovered()
    with mid_stream(front, [sampled(2, max_tokens=300)]) as replies:
        os.kill(front.worker("decode")["pid"], signal.SIGTERM)
        eventually(lambda: front.workers()[0]["state"] == "draining")
        assert front.http.get("/ready").status_code == 503
        assert len(replies()[0].ids) == 300
    eventually(lambda: "exit status 0" in fragile.output)
    assert fragile.recovered().counts()["migrations"] == 0


def test_requests_fail_when_no_replacement_comes(fragile, impatient):
    eventually(lambda: impatient.ready("decode"))
    stream = impatient.stream(**sampled(1))
    next(stream)
    with signalled({"pid": fragile.workers[0].popen.pid}, signal.SIGSTOP):
        with signalled(impatient.worker("decode"), signal.SIGKILL):
            pass
        with pytest.raises(grpc.RpcError, match=r"(?s)UNAVAILABLE.*--recovery-timeout"):
            Reply.of(stream)
        assert impatient.http.post("/v1/completions", json={"prompt": [7]}).status_code == 503
    fragile.recovered()
