"""A prefill and a decode worker in two processes, with NIXL between them, against transformers."""

import tempfile
from pathlib import Path

import torch

from support.processes import Served
from support.tiny import load_oracle, random_ids, save_model

LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
STAGED = "KV goes through pinned host memory"


def check_handoff(gpu, without_cuda_transports):
    flags = ["--kernels", "triton-interpreter"] if gpu is None else ["--device", "cuda"]
    flags += ["--dtype", "float32", "--disaggregate", "always", "--kv-cache-tokens", 512]
    flags += ["--max-num-batched-tokens", 32, "--max-num-seqs", 4, "--hang-timeout", 60]
    flags += ["--prefill-workers", 1]  # on a single card too
    environment = {"UCX_TLS": "tcp"} if without_cuda_transports else {}
    with tempfile.TemporaryDirectory() as name:
        folder = save_model(Path(name), "qwen3-next", **LAYERS)
        oracle = load_oracle(folder)
        with Served(folder, *flags, env=environment) as cluster:
            # Two chunks, and then a prompt of which decode holds the first page.
            first = random_ids(37, seed=0)
            for prompt in (first, [*first[:16], 5, 6]):
                pieces = list(cluster.stream(prompt, max_tokens=3))
                ids = [token for piece in pieces for token in piece.token_ids]
                got = [entry.sampled.logprob for piece in pieces for entry in piece.logprobs]
                logits = oracle(torch.tensor([prompt + ids[:-1]])).logits[0, -3:]
                best = logits.log_softmax(1).max(1)
                assert ids == best.indices.tolist()
                torch.testing.assert_close(torch.tensor(got), best.values, atol=2e-4, rtol=0)
            decode = cluster.worker("decode")
            assert decode["prompt_tokens_computed"] == 0
            cluster.settle()
            logs = Path(cluster.process.expect(r"Logs +(\S+)\n")[1])
            notices = [log.read_text().count(STAGED) for log in logs.glob("*-0.log")]
    if gpu is None or without_cuda_transports:
        assert notices == [1, 1]
    way = "through host memory" if any(notices) else "from GPU to GPU"
    print(f"{decode['transfer']['bytes_received']:,} bytes of KV and state went {way}")
