"""Services started one by one and joined through a real Redis server."""

import pytest

from kvrelay.directory import schema
from support.processes import Front, Services, eventually
from support.tiny import random_ids

POOL = ["--kv-cache-tokens", 512]


@pytest.fixture(scope="module")
def services(tiny):
    with Services() as services:
        services.start_workers(
            *([role, tiny("llama"), *POOL] for role in ["prefill", "decode"] * 2)
        )
        yield services


@pytest.fixture(scope="module")
def front(services):
    return services.start_front("--disaggregate", "always")


def listed(services, worker):
    return services.redis.client.smembers(schema.blocks_key(worker["id"]))


def await_directory(services, front):
    front.settle()
    eventually(
        lambda: all(len(listed(services, w)) == w["blocks"]["cached"] for w in front.workers())
    )


def test_a_fresh_router_finds_a_prompts_holders_from_redis_alone(services, front):
    prompts = [random_ids(96, seed) for seed in range(4)]
    expected = [front.generate(prompt) for prompt in prompts]
    await_directory(services, front)
    before = front.workers()
    assert all(worker["blocks"]["cached"] == 12 for worker in before)

    fresh = services.start_front("--disaggregate", "always")
    for i in (0, 2, 3, 1):  # an order that taking turns would get wrong
        reply = fresh.generate(prompts[i])
        assert (reply, reply.cached_tokens) == (expected[i], 80)
    assert [w["transfer"] for w in fresh.workers()] == [w["transfer"] for w in before]


def test_evictions_remove_redis_entries(services, front):
    front.generate(random_ids(200, 5))
    await_directory(services, front)
    before = set().union(*(listed(services, worker) for worker in front.workers()))
    assert before
    for seed in range(10, 18):
        front.generate(random_ids(400, seed))
    eventually(lambda: not any(before & listed(services, worker) for worker in front.workers()))
    await_directory(services, front)


def test_auto_lets_decode_finish_a_prompt_that_it_mostly_holds(services, front):
    auto = services.start_front()

    def computed(role):
        return sum(worker["prompt_tokens_computed"] for worker in auto.workers(role))

    prompt = random_ids(100, 30)
    by_prefill, by_decode = computed("prefill"), computed("decode")
    assert auto.generate(prompt) == auto.generate(prompt)
    assert (computed("prefill") - by_prefill, computed("decode") - by_decode) == (100, 4)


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


def test_a_worker_of_another_dtype_is_named_and_never_used(services, front, tiny):
    (odd,) = services.start_workers(["prefill", tiny("llama"), *POOL, "--dtype", "float32"])
    (seen,) = eventually(lambda: [w for w in front.workers() if w["pid"] == odd.popen.pid])
    assert "dtype (float32 against bfloat16)" in seen["problem"]
    for seed in range(50, 54):
        front.generate(random_ids(20, seed))
    assert seen in front.workers()

    odd.popen.terminate()
    assert odd.popen.wait(10) == 0
    assert not services.redis.client.sismember(schema.MEMBERS, seen["id"])
    eventually(lambda: len(front.workers()) == 4)
