"""Thousands of requests at once, at a cluster that was started with the usual 1,024 open files."""

import asyncio
import itertools
import os
import signal
from collections import Counter

import grpc
import pytest

from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from kvrelay.services.runtime import open_files
from support.crowds import all_at_once, get, post
from support.faults import signalled
from support.launcher import forked_into
from support.processes import Served

# This is beyond the 1,024 open files, and beyond the 3,000 pending calls at which a gRPC server
# with default settings cancels new ones.
BURST = 3300
QUEUE = 256  # The default would only take longer.
ANSWERS_BEFORE_DECODE_WAKES = BURST - 3 * QUEUE  # The queue and the workers hold the rest.


@pytest.fixture(scope="module")
def cluster(tiny):
    open_files.raise_limit()  # This process needs as many sockets.
    usual_limit = forked_into(file_limits=(1024, open_files.limit()))
    flags = ["--served-model-name=m", "--kv-cache-tokens=4096", f"--max-queued-requests={QUEUE}"]
    flags += ["--crash-timeout=600", "--hang-timeout=600"]  # A stopped worker is only slow here.
    with Served(tiny("llama"), *flags, launch=usual_limit) as cluster:
        yield cluster


@pytest.fixture
def count_answer(cluster):
    """Stops the decode worker for most of the burst, so that the queue overflows on any machine.

    Gives a function to call for each answer. The rest of the burst meets a worker that serves.
    """
    decode = cluster.worker("decode")
    answers = itertools.count(1)

    def count_answer():
        if next(answers) == ANSWERS_BEFORE_DECODE_WAKES:
            os.kill(decode["pid"], signal.SIGCONT)

    with signalled(decode, signal.SIGSTOP):
        yield count_answer


def test_every_http_request_is_served_or_told_to_wait(cluster, count_answer):
    kinds = [
        post("/v1/completions", {"prompt": [5, 6], "max_tokens": 2, "stream": stream} | named)
        for stream in (False, True)
        for named in ({}, {"model": "m"})
    ]
    queries = [get("/health"), get("/ready"), get("/v1/models")] * 100
    answers = all_at_once(cluster.url, kinds * (BURST // len(kinds)) + queries, count_answer)

    statuses = Counter(answer.status for answer in answers[:BURST])
    assert statuses.keys() <= {200, 429} and statuses[200] >= QUEUE
    for answer in answers[:BURST]:
        if answer.status == 429:
            assert answer.headers["retry-after"] and b"--max-queued-requests" in answer.body
        else:
            assert b'"model":"m"' in answer.body and b'"error"' not in answer.body
    assert {answer.status for answer in answers[BURST:]} == {200}
    cluster.settle()
    assert cluster.counts()["open"] == 0


def test_every_grpc_call_is_served_or_told_to_wait(cluster, count_answer):
    request = inference_pb2.GenerateRequest(token_ids={"ids": [5, 6]}, sampling={"max_tokens": 2})

    async def generate(stub):
        try:
            responses = [response async for response in stub.Generate(request, timeout=300)]
        except grpc.aio.AioRpcError as error:
            return "wait" if error.trailing_metadata().get("retry-after") else error.code()
        finally:
            count_answer()
        return "served" if responses[-1].finish_reason else "cut off"

    async def burst():
        async with grpc.aio.insecure_channel(cluster.grpc_address) as channel:
            stub = inference_pb2_grpc.InferenceStub(channel)
            return await asyncio.gather(*(generate(stub) for _ in range(BURST)))

    outcomes = Counter(asyncio.run(burst()))
    assert outcomes.keys() <= {"served", "wait"} and outcomes["served"] >= QUEUE
    cluster.settle()
    assert cluster.counts()["open"] == 0
