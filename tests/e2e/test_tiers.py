"""The host tier and the disk tier in real workers. tests/kernels/ tries them on more models."""

import itertools
import signal
import sys

from support import slow_disk
from support.forks import forked, forked_with_torch
from support.front import eventually
from support.processes import Cluster, Services, free_port
from support.tiny import random_ids

POOL = ["--kv-cache-tokens=512", "--max-model-len=500", "--max-num-seqs=2"]
PROMPT = random_ids(300, seed=1)
WHOLE_PAGES = 288  # tokens
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 40}
WITH_SLOW_DISK = [sys.executable, "-P", slow_disk.__file__]
SEEDS = itertools.count(100)


def serve_new_prompts(front, count):
    for _ in range(count):
        front.generate(random_ids(400, seed=next(SEEDS)), max_tokens=1)


def tokens_computed(front):
    return sum(worker["prompt_tokens_computed"] for worker in front.ready(None))


def test_a_prompt_that_left_the_pools_comes_from_host_memory_and_is_handed_off(tiny):
    flags = [*POOL, "--kv-offloading-size=0.05"]
    routing = ["--disaggregate=always", "--audit-fraction=0"]
    with Cluster(tiny("gemma3"), *flags, router_flags=routing) as cluster:
        first = cluster.generate(PROMPT, **SAMPLED)
        serve_new_prompts(cluster, 4)
        computed_before = tokens_computed(cluster)

        again = cluster.generate(PROMPT, **SAMPLED)

        assert again == first
        assert (first.cached_tokens, again.cached_tokens) == (0, WHOLE_PAGES)
        assert tokens_computed(cluster) - computed_before == len(PROMPT) - WHOLE_PAGES
        cluster.settle()
        tiers = cluster.worker("prefill")["tiers"]
        assert "disk" not in tiers
        assert tiers["host"]["hits"] >= WHOLE_PAGES // 16
        assert 0 < tiers["host"]["bytes_read"] < tiers["host"]["bytes"]
        assert tiers["host"]["capacity_bytes"] == int(0.05 * 2**30)
        assert 0 < tiers["pool"]["bytes"] <= tiers["pool"]["capacity_bytes"]


def test_a_chat_goes_on_from_the_disk_however_its_worker_ends(tiny, tmp_path):
    command = ["decode", tiny("qwen3.5"), "--colocated", *POOL, f"--kv-disk-cache={tmp_path}"]
    with Services(launch=forked) as services:
        front = services.start_front("--audit-fraction=0")

        def replace(old_worker=None, signum=None):
            if old_worker:
                old_worker.popen.send_signal(signum)
                old_worker.popen.wait(60)
            (worker,) = services.start_workers(command, program=WITH_SLOW_DISK)
            eventually(lambda: [each["pid"] for each in front.ready(None)] == [worker.popen.pid])
            return worker

        worker = replace()
        first = front.generate(PROMPT, **SAMPLED)
        worker = replace(worker, signal.SIGINT)
        again = front.generate(PROMPT, **SAMPLED)
        assert again == first
        assert again.cached_tokens == WHOLE_PAGES
        assert tokens_computed(front) == len(PROMPT) - WHOLE_PAGES

        next_turn = PROMPT + first.ids + random_ids(60, seed=2)
        second = front.generate(next_turn, max_tokens=1)
        assert second.cached_tokens == 336  # The reply's whole pages count too.
        worker = replace(worker, signal.SIGTERM)

        last_turn = next_turn + random_ids(64, seed=3)
        third = front.generate(last_turn, max_tokens=1)
        assert third.cached_tokens == 384
        pages = len(last_turn) // 16
        snapshots = 4  # Each of the three prompts and the first reply has left one.
        eventually(lambda: front.worker("decode")["tiers"]["disk"]["pages"] == pages + snapshots)
        replace(worker, signal.SIGKILL)
        again = front.generate(last_turn, max_tokens=1)
        assert again == third
        assert again.cached_tokens == 448
        assert front.generate(next_turn, cache_salt="another tenant").cached_tokens == 0


def test_two_ranks_each_keep_their_own_heads_and_need_each_others(tiny, tmp_path):
    """Each rank has a folder of its own, as it would on a host of its own."""
    command = ["decode", tiny("qwen3.5"), "--colocated", *POOL, "--kv-offloading-size=0.0015"]
    command += ["-tp=2", "--nnodes=2", f"--master-port={free_port()}"]
    with Services(launch=forked) as services:
        for rank in range(2):
            own_flags = [f"--node-rank={rank}", f"--kv-disk-cache={tmp_path / str(rank)}"]
            services.start(*command, *own_flags, launch=forked_with_torch)
        front = services.start_front("--audit-fraction=0")
        eventually(lambda: front.ready("decode"))

        first = front.generate(PROMPT, **SAMPLED)

        def again_after(new_prompts):
            """Returns the cached tokens, and all hits so far in the host tier and on the disk."""
            serve_new_prompts(front, new_prompts)
            again = front.generate(PROMPT, **SAMPLED)
            assert again == first
            tiers = front.worker("decode")["tiers"]
            return again.cached_tokens, tiers["host"]["hits"], tiers["disk"]["hits"]

        pages = WHOLE_PAGES // 16 + 1  # of KV, and a snapshot
        assert again_after(4) == (WHOLE_PAGES, pages, 0)
        assert again_after(10) == (WHOLE_PAGES, pages, pages)
        for path in list((tmp_path / "1").rglob("*.page")):
            path.unlink()
        assert again_after(10) == (0, pages, pages)
