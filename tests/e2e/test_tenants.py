"""What the holder of one API key can learn about another's requests."""

import grpc
import pytest

from support.forks import forked
from support.front import Front
from support.processes import Services
from support.saboteur import SLOWED
from support.tiny import random_ids

KEYS = {"KVRELAY_API_KEY": "first\nsecond"}


@pytest.fixture(scope="module")
def services(tiny):
    with Services(KEYS, launch=forked) as services:
        roles = ("prefill", "decode")
        commands = ([role, tiny("llama"), "--kv-cache-tokens=2048"] for role in roles)
        services.start_workers(*commands, program=SLOWED)
        yield services


def two_clients(services, *router_flags):
    router = services.start("router", "--grpc-port=0", *router_flags)
    gateway = services.start("gateway", "--port=0", "--router", router.address, redis=False)
    return [
        services.enter_context(Front(router.address, f"http://{gateway.address}", key))
        for key in ("first", "second")
    ]


@pytest.fixture(scope="module")
def clients(services):
    return two_clients(services)


def cached_over_http(client, prompt, **body):
    body |= {"prompt": prompt, "max_tokens": 1}
    reply = client.http.post("/v1/completions", json=body).raise_for_status().json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_each_key_has_its_own_cache_over_http_and_grpc(clients):
    first, second = clients
    for owner, stranger, seed in ((first, second, 1), (second, first, 2)):
        secret = random_ids(65, seed)
        assert cached_over_http(owner, secret) == 0
        assert owner.generate(secret).cached_tokens == 64
        assert cached_over_http(stranger, secret) == 0

        secret = random_ids(65, seed + 10)
        assert owner.generate(secret, cache_salt="salt").cached_tokens == 0
        assert stranger.generate(secret, cache_salt="salt").cached_tokens == 0
        assert cached_over_http(owner, secret) == 0


def test_a_request_id_means_nothing_under_another_key(clients):
    first, second = clients
    stream = first.stream([5], request_id="mine", max_tokens=1000)
    next(stream)
    assert not second.client.abort("mine")
    assert len(second.generate([5], request_id="mine").ids) == 12
    with pytest.raises(grpc.RpcError, match="ALREADY_EXISTS"):
        first.generate([5], request_id="mine")
    assert first.client.abort("mine")


def test_the_operator_can_share_the_cache(services):
    first, second = two_clients(services, "--share-cache-across-keys")
    prompt = random_ids(65, 3)
    assert [cached_over_http(client, prompt) for client in (first, second)] == [0, 64]
