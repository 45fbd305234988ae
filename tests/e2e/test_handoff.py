"""The handoff between real processes, over NIXL."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from support.front import eventually
from support.processes import Served
from support.tiny import random_ids

REAL_PAGE_BYTES = 16 * 30 * 3 * 64 * 2 * 2  # tokens, layers, KV heads, head size, K and V, bf16
SMALL = ["--kv-cache-tokens", 2048]


def counters(cluster):
    prefill, decode = cluster.worker("prefill"), cluster.worker("decode")
    return (
        prefill["prompt_tokens_computed"],
        prefill["transfer"]["bytes_sent"],
        decode["transfer"]["bytes_received"],
        decode["prompt_tokens_computed"],
    )


def growth(cluster, before):
    return tuple(now - then for now, then in zip(counters(cluster), before, strict=True))


def test_decode_computes_no_prompt_and_only_the_pages_that_it_lacks_travel(served):
    prompt = random_ids(100, 10)
    for tokens, computed, pages in ((prompt, 100, 7), (prompt * 2, 104, 7), (prompt[:96], 16, 0)):
        before = counters(served)
        assert served.generate(tokens).cached_tokens == len(tokens) - computed
        assert growth(served, before) == (computed, *[pages * REAL_PAGE_BYTES] * 2, 0)


def test_the_first_chunk_arrives_before_the_last_is_computed(served):
    before = counters(served)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(served.generate, random_ids(2048, 11), max_tokens=1)
        eventually(lambda: growth(served, before)[2] > 0)
        computed_since = growth(served, before)[0]
        reply.result()
    assert 0 < computed_since < 2048


def test_cancelling_at_any_moment_leaks_no_page_and_disturbs_nobody(served):
    witness = {"prompt": random_ids(40, 12), "max_tokens": 200}
    expected = served.generate(**witness)
    started = time.monotonic()
    served.generate(random_ids(300, 13), max_tokens=1)
    handoff_s = time.monotonic() - started
    with ThreadPoolExecutor() as pool:
        undisturbed = pool.submit(served.generate, **witness)
        for i in range(24):  # deadlines from before the reservation to about twice the commit
            prompt, deadline_s = random_ids(300, 100 + i), handoff_s * (i + 0.1) / 12
            with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
                list(served.client.generate(prompt, timeout_s=deadline_s, ignore_eos=True))
        past_the_commit = served.stream(random_ids(300, 99), max_tokens=5000)
        next(past_the_commit)
        past_the_commit.close()
        assert undisturbed.result() == expected
    served.settle()


def test_an_idle_cluster_sleeps(served):
    served.generate("Wake every part up once.")
    served.settle()
    supervisor = psutil.Process(served.process.popen.pid)

    def busy_s():
        return sum(sum(p.cpu_times()[:2]) for p in [supervisor, *supervisor.children()])

    before = busy_s()
    time.sleep(5)
    assert busy_s() - before < 0.2  # catches a spinning thread; docs/performance.md has the figure


@pytest.mark.parametrize(
    ("variant", "flags", "env"),
    [
        ("qwen2-some-windows", [], {}),
        ("mistral-window", ["--kernels", "cpu-portable"], {"UCX_TLS": "tcp"}),
    ],
)
def test_every_boundary_length_equals_the_colocated_run(tiny, variant, flags, env):
    lengths = [1, 2, 15, 16, 17, 31, 32, 33, 47, 48, 49, 64, 65, 300]
    requests = [
        {"prompt": random_ids(length, seed), "max_tokens": count, "temperature": 1, "seed": length}
        for length in lengths
        for seed, count in ((length, 1), (length, 2), (0, 3), (0, 70))
    ]
    with Served(tiny(variant), "--prefill-workers", 0, *SMALL, *flags) as colocated:
        expected = [colocated.generate(**request) for request in requests]
    assert [len(reply.ids) for reply in expected] == [r["max_tokens"] for r in requests]
    flags = [*flags, "--disaggregate", "always", "--max-num-batched-tokens", 32]
    workers = ["--prefill-workers", 2, "--decode-workers", 2]
    with Served(tiny(variant), *SMALL, *flags, *workers, env=env) as cluster:
        assert [cluster.generate(**request) for request in requests] == expected
        assert not any(worker["prompt_tokens_computed"] for worker in cluster.workers("decode"))
        assert cluster.generate_together(requests) == expected
        assert all(
            any(w["transfer"][k] for k in ("bytes_sent", "bytes_received"))
            for w in cluster.workers()
        )
        cluster.settle()
