"""Faults in the middle of streams, with two real workers of each role.

The model has both KV and recurrent state.
"""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvrelay.directory import schema
from support import saboteur
from support.faults import Fragile, busy, mid_stream, sampled, signalled
from support.front import eventually

EOS = 257


@pytest.fixture(scope="module")
def fragile(tiny):
    with Fragile(
        tiny("qwen3-next"), ["prefill", "decode"] * 2, env=saboteur.SLOWER_STEPS
    ) as fragile:
        yield fragile


@pytest.fixture
def front(fragile):
    yield fragile.recovered()
    assert fragile.recovered().counts()["open"] == 0


@pytest.fixture(scope="module")
def undisturbed(fragile):
    """Requests and their replies. Each kind comes twice, so that each decode worker gets one."""
    text = fragile.front.generate(**sampled(1, max_tokens=50)).text
    # The whole reply could be the start of the first stop string, and so is held back.
    stopped = sampled(1, stop=[text[:-12] + "never", text[-9:-3]])
    eager_to_end = sampled(2, min_tokens=45, ignore_eos=False, logit_bias={EOS: 50})
    requests = [stopped, eager_to_end, sampled(3)]
    copies = [{"max_tokens": 50, "cache_salt": str(copy)} for copy in range(2)]
    requests = [request | copy for request in requests for copy in copies]
    replies = fragile.front.generate_together(requests)
    assert (replies[0].text, len(replies[2].ids)) == (text[:-9], 46)
    return requests, replies


def cold(requests, salt):
    """Returns the requests with salts that no cache has seen."""
    return [request | {"cache_salt": f"{salt}{i}"} for i, request in enumerate(requests)]


@pytest.mark.parametrize(
    "fault",
    [signal.SIGKILL, signal.SIGSTOP, saboteur.HANG, signal.SIGTERM],
    ids=lambda fault: fault.name,
)
def test_streams_outlive_their_decode_worker(fragile, front, undisturbed, fault):
    requests, expected = undisturbed

    def moves():
        counts = front.counts()
        return counts["migrations"] + counts["handovers"]

    before = moves()
    with (
        mid_stream(front, cold(requests, fault)) as replies,
        signalled(busy(front, "decode"), fault),
    ):
        assert replies() == expected
    assert [reply.cached_tokens for reply in replies()] == [0] * len(requests)
    assert moves() > before
    if fault == saboteur.HANG:
        eventually(lambda: "A step has made no progress for 2 s" in fragile.output)
    if fault == signal.SIGTERM:
        assert "exit status 0" in fragile.output


def test_choices_keep_their_place_in_a_schema_and_their_usage(front):
    digits = {"type": "array", "items": {"enum": list(range(10))}, "minItems": 20, "maxItems": 20}
    body = sampled(5, max_tokens=400, n=3, stream=True, stream_options={"include_usage": True})
    body["response_format"] = {
        "type": "json_schema",
        "json_schema": {"name": "digits", "schema": digits},
    }

    def ask(salt, kill):
        texts = ["", "", ""]
        with front.http.stream("POST", "/v1/completions", json=body | {"cache_salt": salt}) as sse:
            for line in sse.iter_lines():
                if not line.startswith("data: {"):
                    continue
                event = json.loads(line.removeprefix("data: "))
                for choice in event["choices"]:
                    texts[choice["index"]] += choice["text"]
                if kill and all(texts):
                    os.kill(busy(front, "decode")["pid"], signal.SIGKILL)
                    kill = False
        return texts, event["usage"]

    texts, usage = ask("undisturbed", kill=False)
    assert [len(json.loads(text)) for text in set(texts)] == [20] * 3
    before = front.counts()["migrations"]
    assert ask("moved", kill=True) == (texts, usage)
    assert front.counts()["migrations"] > before


@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, signal.SIGSTOP, saboteur.HANG], ids=lambda fault: fault.name
)
def test_another_prefill_worker_takes_the_prompt_of_a_lost_one(front, fault):
    request = sampled(4, length=900, max_tokens=3)
    expected = front.generate(**request, cache_salt=f"undisturbed {fault}")
    retries = front.counts()["prefill_retries"]
    computed = [worker["prompt_tokens_computed"] for worker in front.workers("decode")]
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(front.generate, **request, cache_salt=str(fault))
        with signalled(busy(front, "prefill"), fault):
            assert reply.result() == expected
    assert front.counts()["prefill_retries"] == retries + 1
    assert [worker["prompt_tokens_computed"] for worker in front.workers("decode")] == computed


def test_a_long_healthy_step_is_no_hang(front):
    before = front.counts()
    assert len(front.generate(saboteur.LABORIOUS).ids) == 12
    assert front.counts() == before


def test_a_request_that_kills_workers_fails_and_its_neighbours_do_not(front, undisturbed):
    requests, expected = undisturbed
    with mid_stream(front, requests) as replies:
        with pytest.raises(grpc.RpcError, match=r"(?s)UNAVAILABLE.*--max-migrations is 3"):
            front.generate(saboteur.POISON)
        assert replies() == expected


@pytest.mark.parametrize("fault", ["stopped", "flushed", "restarted"])
def test_streams_and_moves_need_no_redis(fragile, front, undisturbed, fault):
    requests, expected = undisturbed
    redis = fragile.redis
    before = front.counts()["migrations"]
    begin, end = {
        "stopped": (lambda: redis.signal(signal.SIGSTOP), lambda: redis.signal(signal.SIGCONT)),
        "flushed": (redis.client.flushall, lambda: None),
        "restarted": (lambda: redis.signal(signal.SIGKILL), redis.start),
    }[fault]
    with mid_stream(front, requests) as replies:
        begin()
        try:
            os.kill(busy(front, "decode")["pid"], signal.SIGKILL)
            assert replies() == expected
            assert front.generate(**requests[0]) == expected[0]
        finally:
            end()
    assert front.counts()["migrations"] > before
    ids = {worker["id"].encode() for worker in fragile.recovered().workers()}
    eventually(lambda: ids <= redis.client.smembers(schema.MEMBERS))


def worker_ids(front):
    return [worker["id"] for worker in front.workers()]


def test_a_rolling_restart_under_load_fails_nothing(fragile, front, undisturbed):
    requests, expected = undisturbed
    for worker in front.workers():
        with mid_stream(front, requests) as replies:
            os.kill(worker["pid"], signal.SIGTERM)
            assert front.generate(**requests[0]) == expected[0]
            assert replies() == expected
        eventually(lambda old=worker["id"]: old not in worker_ids(front))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fault: fault.name)
def test_workers_release_a_lost_routers_requests(fragile, front, fault):
    doomed = fragile.start_front(fragile.hang_flag)
    stream = doomed.stream([5], max_tokens=1000)
    next(stream)
    busy(front, "decode")
    releases = fragile.output.count("Released 1 requests of router-")
    doomed.router.popen.send_signal(fault)
    try:
        eventually(lambda: fragile.output.count("Released 1 requests of router-") > releases)
        front.settle()
    finally:
        doomed.router.popen.kill()


def test_a_router_avoids_anothers_load_and_finishes_its_streams_on_sigterm(fragile, front):
    leaving = fragile.start_front()
    with mid_stream(leaving, [sampled(6, max_tokens=220)]) as replies:
        loaded = busy(front, "decode")
        key = schema.member_key(loaded["id"])
        eventually(
            lambda: 1 in json.loads(fragile.redis.client.hget(key, "member"))["load"].values()
        )
        # Round-robin placement would send one of these to the loaded worker.
        for seed in range(2):
            front.generate(**sampled(50 + seed, max_tokens=1))
        assert busy(front, "decode")["transfer"] == loaded["transfer"]
        leaving.router.popen.terminate()
        assert len(replies()[0].ids) == 220
    assert leaving.router.popen.wait(20) == 0
