"""The handoff between real processes, over NIXL."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
import psutil
import pytest

from support.forks import forked
from support.front import eventually
from support.processes import Cluster, Services
from support.saboteur import SLOWED
from support.tiny import random_ids, save_model

REAL_PAGE_BYTES = 16 * 30 * 3 * 64 * 2 * 2  # tokens, layers, KV heads, head size, K and V, bf16
SMALL = ["--kv-cache-tokens", 2048]


LONG_CONTEXT = 8192


class Counters(NamedTuple):
    prefill_tokens: int
    bytes_sent: int
    bytes_received: int
    decode_tokens: int


@pytest.fixture(scope="module")
def slowed(tmp_path_factory):
    """A tiny model whose steps are short and slowed, so that a handoff is long and costs little."""
    model = save_model(
        tmp_path_factory.mktemp("long"), "llama", max_position_embeddings=LONG_CONTEXT
    )
    flags = [model, f"--kv-cache-tokens={LONG_CONTEXT}", "--max-num-batched-tokens=16"]
    with Services(launch=forked) as services:
        services.start_workers(["prefill", *flags], ["decode", *flags], program=SLOWED)
        front = services.start_front("--disaggregate=always")
        eventually(lambda: len(front.ready(None)) == 2)
        yield front


def counters(cluster):
    prefill = cluster.worker("prefill")
    decode = cluster.worker("decode")
    return Counters(
        prefill_tokens=prefill["prompt_tokens_computed"],
        bytes_sent=prefill["transfer"]["bytes_sent"],
        bytes_received=decode["transfer"]["bytes_received"],
        decode_tokens=decode["prompt_tokens_computed"],
    )


def growth(cluster, before):
    return Counters(*(now - then for now, then in zip(counters(cluster), before, strict=True)))


def test_decode_computes_no_prompt_and_only_the_pages_that_it_lacks_travel(served):
    prompt = random_ids(100, 10)
    for tokens, computed, pages in ((prompt, 100, 7), (prompt * 2, 104, 7), (prompt[:96], 16, 0)):
        before = counters(served)
        assert served.generate(tokens).cached_tokens == len(tokens) - computed
        assert growth(served, before) == (computed, *[pages * REAL_PAGE_BYTES] * 2, 0)


def test_the_first_chunk_arrives_before_the_last_is_computed(slowed):
    before = counters(slowed)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(slowed.generate, random_ids(2048, 11), max_tokens=1)
        eventually(lambda: growth(slowed, before).bytes_received > 0)
        computed_since = growth(slowed, before).prefill_tokens
        reply.result()
    assert 0 < computed_since < 2048


def test_cancelling_at_any_moment_leaks_no_page_and_disturbs_nobody(slowed):
    witness = {"prompt": random_ids(40, 12), "max_tokens": 250}
    expected = slowed.generate(**witness)
    started = time.monotonic()
    slowed.generate(random_ids(150, 13), max_tokens=1)
    handoff_s = time.monotonic() - started
    with ThreadPoolExecutor() as pool:
        undisturbed = pool.submit(slowed.generate, **witness)
        # The deadlines range from before the reservation to about twice the time of the commit.
        for i in range(24):
            prompt = random_ids(150, 100 + i)
            deadline_s = handoff_s * (i + 0.1) / 12
            with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
                list(slowed.client.generate(prompt, timeout_s=deadline_s, ignore_eos=True))
        past_the_commit = slowed.stream(random_ids(150, 99), max_tokens=5000)
        next(past_the_commit)
        past_the_commit.close()
        assert undisturbed.result() == expected
    slowed.settle()


def test_an_idle_cluster_sleeps(served):
    served.generate("Wake every part up once.")
    served.settle()
    supervisor = psutil.Process(served.process.popen.pid)

    def busy_s():
        times = [process.cpu_times() for process in (supervisor, *supervisor.children())]
        return sum(spent.user + spent.system for spent in times)

    before = busy_s()
    time.sleep(5)
    assert busy_s() - before < 0.2  # A thread that spins would take far more.


@pytest.mark.parametrize(
    ("variant", "flags", "env"),
    [
        ("qwen2-some-windows", [], {}),
        ("mistral-window", ["--kernels", "cpu-portable"], {"UCX_TLS": "tcp"}),
    ],
)
def test_every_boundary_length_equals_the_colocated_run(tiny, variant, flags, env):
    lengths = [1, 2, 15, 16, 17, 31, 32, 33, 47, 48, 49, 64, 65, 300]
    # With 42 tokens, even the shortest prompt's reply leaves a window of 40 behind.
    requests = [
        {"prompt": random_ids(length, seed), "max_tokens": count, "temperature": 1, "seed": length}
        for length in lengths
        for seed, count in ((length, 1), (length, 2), (0, 3), (0, 42))
    ]
    with Cluster(tiny(variant), *SMALL, *flags, prefill_workers=0) as colocated:
        expected = [colocated.generate(**request) for request in requests]
    assert [len(reply.ids) for reply in expected] == [request["max_tokens"] for request in requests]
    with Cluster(
        tiny(variant),
        *SMALL,
        *flags,
        "--max-num-batched-tokens=32",
        prefill_workers=2,
        decode_workers=2,
        router_flags=["--disaggregate=always"],
        env=env,
    ) as cluster:
        assert [cluster.generate(**request) for request in requests] == expected
        assert not any(worker["prompt_tokens_computed"] for worker in cluster.workers("decode"))
        assert cluster.generate_together(requests) == expected
        transfers = [worker["transfer"] for worker in cluster.workers()]
        assert all(transfer["bytes_sent"] or transfer["bytes_received"] for transfer in transfers)
        cluster.settle()
