"""Workers of several ranks, as real processes that talk through Gloo and NIXL."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

from kvrelay.graph.ops import Experts
from kvrelay.models.registry import describe_model
from kvrelay.proto.v1 import worker_pb2, worker_pb2_grpc
from support.faults import mid_stream, sampled
from support.forked_children import WITH_FORKED_CHILDREN
from support.forks import forked, forked_with_torch
from support.forward import NATIVE_HERE, logits_at, open_model
from support.front import Front, eventually
from support.processes import Served, Services, free_port, is_gone
from support.quantize import GROUPED_SIZES, quantize
from support.tiny import random_ids, save_model

SMALL = ["--kv-cache-tokens=1024", "--max-num-batched-tokens=50", "--dtype=float32"]
# These shard something in a way of their own. The other families are built of the same parts.
SHARDED_ONCE = [
    "qwen3.5-moe",
    "gpt-oss",
    "gemma4-moe",
    "gemma4-small",
    "glm5",
    "minimax-m2",
    "phi3",
]


def assert_agrees_with_one_rank(front, folder, salt=""):
    one_rank = open_model(folder, NATIVE_HERE[0], "float32")
    for length in (70, 120):
        prompt = random_ids(length, 0)
        reply = front.generate(prompt, temperature=1, seed=length, cache_salt=salt)
        cuts = range(length, length + len(reply.ids))
        rows = logits_at(one_rank, [prompt + reply.ids], [cuts])
        logits = np.stack(list(rows.values()))
        expected = logits[range(len(cuts)), reply.ids] - np.log(np.exp(logits).sum(1))
        np.testing.assert_allclose(reply.sampled_logprobs, expected, atol=3e-4)
    assert reply.cached_tokens == 64


def start_ranks(services, size, *args):
    """Starts each rank of one worker as a node of its own, so that all of them can be forked."""
    if size == 1:
        return [services.start(*args, *SMALL)]
    flags = [*SMALL, f"-tp={size}", f"--nnodes={size}", f"--master-port={free_port()}"]
    return [
        services.start(*args, *flags, f"--node-rank={node}", launch=forked_with_torch)
        for node in range(size)
    ]


def between(services, prefill, decode):
    """Starts a router that knows these two workers alone."""
    workers = [f"--worker={worker.address}" for worker in (prefill, decode)]
    router = services.start(
        "router", "--grpc-port=0", "--disaggregate=always", *workers, redis=False
    )
    return services.enter_context(Front(router.address, url=""))


def computed_prompt_tokens(worker):
    with grpc.insecure_channel(worker.address) as channel:
        status = worker_pb2_grpc.WorkerStub(channel).GetStatus(worker_pb2.Empty())
    return status.prompt_tokens_computed


@pytest.mark.parametrize("name", ["llama4-maverick", "deepseek-v3", "qwen3-next", "4-bit"])
def test_every_pair_of_sizes_agrees_with_one_rank(tiny, tmp_path, name):
    """The prefill workers shard each expert, and the decode workers are expert parallel."""
    if name == "4-bit":
        plain = save_model(
            tmp_path / "plain", "glm4-moe", moe_intermediate_size=64, **GROUPED_SIZES
        )
        folder, _ = quantize(plain, tmp_path, "awq")
    else:
        folder = tiny(name)
    with Services(launch=forked) as services:
        prefill = {size: start_ranks(services, size, "prefill", folder)[0] for size in (1, 2)}
        decode = {size: start_ranks(services, size, "decode", folder, "-ep")[0] for size in (1, 2)}
        for prefill_size, decode_size in ((2, 1), (1, 2), (2, 2)):
            front = between(services, prefill[prefill_size], decode[decode_size])
            assert_agrees_with_one_rank(front, folder, salt=f"{prefill_size} to {decode_size}")
        assert not any(map(computed_prompt_tokens, decode.values()))


@pytest.mark.parametrize("name", SHARDED_ONCE)
def test_a_family_with_tensor_and_expert_parallelism_agrees_with_one_rank(tiny, name):
    folder = tiny(name)
    with Services(launch=forked) as services:
        prefill = start_ranks(services, 2, "prefill", folder)[0]
        has_experts = any(isinstance(node, Experts) for node in describe_model(folder).graph.nodes)
        decode = start_ranks(services, 2, "decode", folder, *(["-ep"] if has_experts else []))[0]
        assert_agrees_with_one_rank(between(services, prefill, decode), folder)
        assert not computed_prompt_tokens(decode)


def test_ranks_may_outnumber_kv_heads_and_one_ranks_death_moves_the_requests(tiny):
    folder = tiny("llama-dynamic")  # It has one KV head.
    flags = ["--prefill-tensor-parallel-size=3", "--decode-tensor-parallel-size=2"]
    flags += [*SMALL, "--disaggregate=always"]
    with Served(folder, *flags, command=WITH_FORKED_CHILDREN, launch=forked_with_torch) as cluster:
        assert_agrees_with_one_rank(cluster, folder)
        assert cluster.worker("decode")["prompt_tokens_computed"] == 0
        request = sampled(1, max_tokens=80)
        alone = cluster.generate(**request)
        assert cluster.generate_together([request, sampled(2, max_tokens=40)])[0] == alone

        worker = psutil.Process(cluster.worker("decode")["pid"])
        (rank,) = worker.children()
        with mid_stream(cluster, [request]) as replies:
            rank.kill()
            (moved,) = replies()
        assert moved.ids == alone.ids
        assert is_gone(worker)
        assert cluster.counts()["migrations"] == 1
        assert f"rank 1 (pid {rank.pid}) was killed by SIGKILL" in cluster.process.output
        everyone = psutil.Process(cluster.process.popen.pid).children(recursive=True)
    eventually(lambda: all(map(is_gone, everyone)))


def test_a_worker_spans_launchers_and_ends_with_any_of_them(tiny):
    folder = tiny("llama")
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun += ["--start-method=fork", "--run-path", find_spec("kvrelay.__main__").origin]
    with Services(launch=forked) as services:
        command = ["prefill", folder, *SMALL, "-tp=2"]
        prefill = services.start(*command, program=torchrun, launch=forked_with_torch)
        first, second = start_ranks(services, 2, "decode", folder)
        assert_agrees_with_one_rank(between(services, prefill, first), folder)
        assert computed_prompt_tokens(first) == 0
        second.popen.kill()
        assert first.popen.wait(60) == 1
        assert f"rank 1 (pid {second.popen.pid} on " in first.output


def test_data_parallel_copies_share_the_load(tiny):
    flags = ["--data-parallel-size=2", "--prefill-workers=0", *SMALL]
    with Served(tiny("llama"), *flags, command=WITH_FORKED_CHILDREN, launch=forked) as cluster:
        cluster.generate_together([sampled(seed) for seed in range(6)])
        assert [bool(worker["prompt_tokens_computed"]) for worker in cluster.workers()] == [
            True,
            True,
        ]


def test_a_ray_cluster_serves_recovers_and_says_what_it_lacks(tiny):
    scenario = [sys.executable, "-m", "support.ray_scenario", tiny("deepseek-v2")]
    isolated = ["unshare", "--map-root-user", "--net", "--pid"]
    isolated += ["--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("Ray looks for outside addresses, and no namespace can be made to confine it")
    subprocess.run([*isolated, *scenario], cwd=Path(__file__).parents[1], check=True, timeout=280)
