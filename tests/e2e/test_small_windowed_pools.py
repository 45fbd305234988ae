"""Prompts that are much longer than a windowed pool, through real prefill and decode processes."""

import pytest

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.runner.host import host_runner
from kvrelay.engine.stepping import generate, new_scheduler
from kvrelay.kernels.choice import open_backend
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.preflight.memory.worker import size_worker
from support.forward import NATIVE_HERE, program_for
from support.processes import Cluster
from support.tiny import random_ids

REPLY_TOKENS = 40
PROMPTS = [random_ids(length, length) for length in (960, 901, 623)]
SMALL_STEPS = {"max_num_batched_tokens": 32, "max_num_seqs": 2, "max_model_len": 1000}


def with_large_pools(folder):
    """Returns each reply's tokens and logprobs. Every prompt takes one step, with all its pages."""
    program = program_for(describe_model(folder), "bfloat16", threads=1)
    runner = host_runner(open_backend(NATIVE_HERE[0], program))
    expected = []
    for seed, prompt in enumerate(PROMPTS):
        sampling = Sampling(REPLY_TOKENS, seed=seed, temperature=1, logprobs=0)
        scheduler = new_scheduler(runner, program, max_sequences=1)
        replies, _ = generate(runner, scheduler, [Request("r", tuple(prompt), sampling)])
        expected.append(([t.id for t in replies["r"]], [t.logprob for t in replies["r"]]))
    return expected


@pytest.mark.parametrize(
    ("variant", "pool_tokens"), [("gemma4-small", 1008), ("mistral-window", 192)]
)
def test_a_prompt_far_longer_than_the_windowed_pool_gives_the_same_bits(tiny, variant, pool_tokens):
    expected = with_large_pools(tiny(variant))
    requests = [
        {"prompt": prompt, "max_tokens": REPLY_TOKENS, "temperature": 1, "seed": seed}
        for seed, prompt in enumerate(PROMPTS)
    ]
    model = describe_model(tiny(variant))
    smallest_pools = EngineOptions(
        device="cpu", kv_cache_tokens=pool_tokens, fitted_window_tokens=1, **SMALL_STEPS
    )
    size = size_worker(model, smallest_pools, open_weights(model))
    assert 2 * size.pages[-1] * 16 <= len(PROMPTS[0])
    flags = ["--kv-cache-memory-bytes", size.cache_bytes]
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in SMALL_STEPS.items()]
    with Cluster(tiny(variant), *flags, router_flags=["--disaggregate", "always"]) as cluster:
        for role in ("prefill", "decode"):
            assert cluster.worker(role)["blocks"]["total"] == sum(size.pages)

        first = cluster.generate(**requests[0])
        again = cluster.generate(**requests[0])
        assert (first.cached_tokens, again.cached_tokens) == (0, 944)
        replies = [first, again, *cluster.generate_together(requests)]
        got = [(reply.ids, reply.sampled_logprobs) for reply in replies]
        assert got == [expected[0], expected[0], *expected]
        assert cluster.worker("decode")["prompt_tokens_computed"] == 0
        cluster.settle()
