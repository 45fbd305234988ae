"""A prefill and a decode worker in two processes, with NIXL between them, against transformers."""

import tempfile
from pathlib import Path

import torch

from support.interpreter import quick_interpreter_environment
from support.processes import Served
from support.tiny import load_oracle, random_ids, save_model

LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
FLAGS = [
    *("--dtype", "float32"),
    *("--disaggregate", "always"),
    *("--prefill-workers", 1),  # Without this, a single GPU would get one colocated worker.
    *("--kv-cache-tokens", 512),
    *("--max-num-batched-tokens", 64),
    *("--max-num-seqs", 4),
    *("--hang-timeout", 60),
]
REPLY_TOKENS = 3
STAGING_NOTICE = "KV goes through pinned host memory"


def assert_reply_is_the_oracles(cluster, oracle, prompt):
    events = list(cluster.stream(prompt, max_tokens=REPLY_TOKENS))
    ids = [token for event in events for token in event.token_ids]
    logprobs = [entry.sampled.logprob for event in events for entry in event.logprobs]
    logits = oracle(torch.tensor([prompt + ids[:-1]])).logits[0, -REPLY_TOKENS:]
    best = logits.log_softmax(1).max(1)
    assert ids == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(logprobs), best.values, atol=2e-4, rtol=0)


def check_handoff(device, *, small, force_staging):
    """The workers open devices of their own, so `device` is not used."""
    device_flags = ["--kernels", "triton-interpreter"] if small else ["--device", "cuda"]
    # Without its CUDA transports, UCX refuses GPU memory.
    environment = {"UCX_TLS": "tcp"} if force_staging else {}
    two_chunks = random_ids(69, seed=0)
    first_chunk_cached = [*two_chunks[:64], 5, 6]
    with tempfile.TemporaryDirectory() as temporary:
        folder = save_model(Path(temporary), "qwen3-next", **LAYERS)
        oracle = load_oracle(folder)
        if small:
            environment |= quick_interpreter_environment(folder)
        with Served(folder, *device_flags, *FLAGS, env=environment) as cluster:
            assert_reply_is_the_oracles(cluster, oracle, two_chunks)
            assert_reply_is_the_oracles(cluster, oracle, first_chunk_cached)
            decode = cluster.worker("decode")
            assert decode["prompt_tokens_computed"] == 0
            cluster.settle()
            logs = Path(cluster.process.expect(r"Logs +(\S+)\n")[1])
            notices = [log.read_text().count(STAGING_NOTICE) for log in logs.glob("*-0.log")]
    if small or force_staging:
        assert notices == [1, 1]
    route = "through host memory" if any(notices) else "from GPU to GPU"
    return f"{decode['transfer']['bytes_received']:,} bytes of KV and state went {route}"
