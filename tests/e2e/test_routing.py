"""Services started one by one and joined through a real Redis server."""

import itertools
import signal
import threading
from collections import Counter

import pytest

from kvrelay.directory import schema
from support.forks import forked
from support.front import Front, eventually
from support.processes import Services
from support.tiny import random_ids

POOL = ["--kv-cache-tokens", 512]


@pytest.fixture(scope="module")
def services(tiny):
    with Services(launch=forked) as services:
        services.workers = services.start_workers(
            *([role, tiny("llama"), *POOL] for role in ["prefill", "decode"] * 2)
        )
        yield services


@pytest.fixture(scope="module")
def front(services):
    return services.start_front("--disaggregate", "always")


@pytest.fixture(scope="module")
def auto(services):
    return services.start_front()


def computed(front):
    """Returns the prompt tokens that the workers of each role have computed."""
    tokens = Counter()
    for worker in front.workers():
        tokens[worker["role"]] += worker["prompt_tokens_computed"]
    return tokens


def listed(services, worker):
    return services.redis.client.smembers(schema.blocks_key(worker["id"]))


def await_directory(services, front):
    """Waits until Redis lists as many blocks as each worker has cached."""

    def is_up_to_date(worker):
        return len(listed(services, worker)) == worker["blocks"]["cached"]

    front.settle()
    eventually(lambda: all(map(is_up_to_date, front.workers())))


def test_a_fresh_router_finds_a_prompts_holders_from_redis_alone(services, front):
    prompts = [random_ids(96, seed) for seed in range(4)]
    expected = [front.generate(prompt) for prompt in prompts]
    await_directory(services, front)
    before = front.workers()
    assert all(worker["blocks"]["cached"] == 12 for worker in before)

    fresh = services.start_front("--disaggregate", "always")
    # Round-robin placement would get this order wrong.
    for i in (0, 2, 3, 1):
        reply = fresh.generate(prompts[i])
        assert (reply, reply.cached_tokens) == (expected[i], 80)
    assert [worker["transfer"] for worker in fresh.workers()] == [
        worker["transfer"] for worker in before
    ]


def test_evictions_remove_redis_entries(services, front):
    front.generate(random_ids(200, 5))
    await_directory(services, front)
    before = set().union(*(listed(services, worker) for worker in front.workers()))
    assert before
    for seed in range(10, 18):
        front.generate(random_ids(400, seed))
    eventually(lambda: not any(before & listed(services, worker) for worker in front.workers()))
    await_directory(services, front)


def test_auto_lets_decode_finish_a_prompt_that_it_mostly_holds(auto):
    prompt = random_ids(100, 30)
    before = computed(auto)
    assert auto.generate(prompt) == auto.generate(prompt)
    assert computed(auto) - before == {"prefill": 100, "decode": 4}


def test_a_chats_next_turn_recomputes_nothing_of_the_answer(front, auto):
    question = random_ids(30, 31)
    turn = question + auto.generate(question, max_tokens=200).ids + random_ids(20, 32)
    before = computed(auto)
    reply = auto.generate(turn)
    assert (computed(auto) - before, reply.cached_tokens) == ({"decode": 26}, 224)
    assert reply == front.generate(turn, cache_salt="cold")


def test_decode_hands_off_what_the_router_wrongly_takes_it_to_hold(services, front):
    blind = services.start_front(
        *(f"--worker={worker.address}" for worker in services.workers), redis=False
    )
    prompt = random_ids(100, 33)
    expected = blind.generate(prompt)
    seeds = itertools.count(60)
    untouched = front.workers("decode")
    while any(
        worker["transfer"] == old["transfer"]
        for worker, old in zip(front.workers("decode"), untouched, strict=True)
    ):
        # Another router's requests fill each pool.
        front.generate(random_ids(500, next(seeds)))
    before = computed(blind)
    assert blind.generate(prompt) == expected
    assert list(computed(blind) - before) == ["prefill"]


def test_a_gateway_finds_a_router_through_redis(services, front):
    gateway = services.start("gateway", "--port", 0)
    with Front(front.grpc_address, f"http://{gateway.address}") as found:
        assert found.cluster()["redis"] == "connected"
        assert len(found.workers()) == 4


def test_serving_goes_on_without_redis_and_the_directory_comes_back(services, front):
    prompt = random_ids(64, 40)
    expected = front.generate(prompt)
    services.redis.stop()
    eventually(lambda: front.cluster()["redis"] == "down")
    assert front.generate(prompt) == expected
    services.redis.start()
    eventually(lambda: front.cluster()["redis"] == "connected")
    await_directory(services, front)
    services.redis.client.flushall()
    await_directory(services, front)


def test_a_router_that_starts_on_an_emptied_redis_serves_its_first_request(services, front):
    prompt = random_ids(20, 41)
    expected = front.generate(prompt)

    def signal_workers(signum):
        for worker in services.workers:
            worker.popen.send_signal(signum)

    signal_workers(signal.SIGSTOP)  # They register again only after the router has looked.
    threading.Timer(1.5, signal_workers, [signal.SIGCONT]).start()
    services.redis.client.flushall()
    assert services.start_front().generate(prompt) == expected
    await_directory(services, front)


def test_a_worker_of_another_dtype_is_named_and_never_used(services, front, tiny):
    (odd,) = services.start_workers(["prefill", tiny("llama"), *POOL, "--dtype", "float32"])
    (seen,) = eventually(
        lambda: [worker for worker in front.workers() if worker["pid"] == odd.popen.pid]
    )
    assert "dtype (float32 against bfloat16)" in seen["problem"]
    assert seen["problem"] in front.router.output
    for seed in range(50, 54):
        front.generate(random_ids(20, seed))
    assert seen in front.workers()

    odd.popen.terminate()
    assert odd.popen.wait(10) == 0
    assert not services.redis.client.sismember(schema.MEMBERS, seen["id"])
    eventually(lambda: len(front.workers()) == 4)
