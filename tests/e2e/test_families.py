"""Every family, through real prefill and decode processes."""

import base64
import json
import os
import signal

import numpy as np
import pytest
import torch
import transformers

from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.runner.host import host_runner
from kvrelay.engine.stepping import generate, new_scheduler
from kvrelay.kernels.choice import open_backend
from kvrelay.models.registry import describe_model
from support.faults import mid_stream
from support.forks import forked
from support.forward import NATIVE_HERE, program_for
from support.front import eventually
from support.multimodal import MULTIMODAL
from support.processes import Cluster, Services
from support.quantize import load_tensors, save_tensors
from support.saboteur import SLOWED
from support.tiny import FAMILIES, edit_json, load_oracle, random_ids

ALWAYS_HAND_OFF = ["--disaggregate", "always"]
# A reply is longer than a chunk of 48, and six of them need over three times the cramped pool.
REPLY_TOKENS = 64
FP8_FAMILIES = ["deepseek-v3", "qwen3-next", "llama4-scout", "gemma4-small", "glm5"]
# What travels after a prompt of 200 tokens, in float32. Rows are padded to 16 numbers.
_PAGES = 13
# A handoff allows for a hit that ends two pages before the last, at token 160.
_CHUNK_PAGES = 4  # That token's chunk of 48 begins at token 144.
_WINDOW_PAGES = 6  # Its window of 37 begins at token 124.


def _kv(heads, head_dim):
    """Returns the bytes of one layer's page: tokens, KV heads, K and V, head size, bytes."""
    return 16 * heads * 2 * head_dim * 4


_KV = _kv(2, 32)
_LATENTS = 16 * (40 + 8) * 4
_INDEX_KEYS = 16 * 32 * 4
_STATE = 2 * (3 * 12 * 32 + 256) * 4  # key heads; three states, and three inputs of 84 channels
SENT = {
    "deepseek-v2": _PAGES * 3 * _LATENTS,
    "deepseek-v3": _PAGES * 3 * _LATENTS,
    "deepseek-v3.2": _PAGES * 3 * (_LATENTS + _INDEX_KEYS),
    "gemma3": _PAGES * _KV + _WINDOW_PAGES * 2 * _KV,
    "gemma4-moe": _PAGES * _kv(1, 48) + _WINDOW_PAGES * 2 * _KV,
    "gemma4-small": _PAGES * _kv(2, 48) + _WINDOW_PAGES * 2 * _KV,  # Two layers have no KV.
    "glm4-moe": _PAGES * 3 * _KV,
    "glm4.7-flash": _PAGES * 3 * _LATENTS,
    "glm5": _PAGES * (3 * _LATENTS + 2 * _INDEX_KEYS),
    "gpt-oss": _PAGES * _KV + _WINDOW_PAGES * 2 * _KV,
    "llama4-scout": _PAGES * _KV + _CHUNK_PAGES * 3 * _KV,
    "minimax-m2": _PAGES * 3 * _KV,
    "ministral3": _PAGES * 3 * _KV,
    "mixtral": _PAGES * 3 * _kv(2, 16),
    "phi3": _WINDOW_PAGES * 3 * _kv(2, 16),
    "qwen3-moe": _PAGES * 3 * _KV,
    "qwen3-next": _PAGES * _KV + 3 * _STATE,
    "qwen3.5": _PAGES * _KV + 3 * _STATE,
    "qwen3.5-moe": _PAGES * _KV + 3 * _STATE,
}


def as_kimi(plain, folder):
    save_tensors(folder, load_tensors(plain), plain)
    rope = json.loads((plain / "config.json").read_text())["rope_parameters"]
    older = {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": rope | {"type": rope.pop("rope_type")},
    }
    edit_json(folder / "config.json", model_type="kimi_k2", rope_parameters=..., **older)
    (folder / "tokenizer.json").unlink()
    ranks = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (folder / "tiktoken.model").write_text("".join(ranks))
    edit_json(
        folder / "tokenizer_config.json",
        auto_map={"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        added_tokens_decoder={"256": {"content": "<|start|>"}, "257": {"content": "<|end|>"}},
    )
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('this must not run')")
    return folder


def with_speculative_head(plain, folder):
    extra = {"model.layers.3.eh_proj.weight": torch.ones(2, 2)}
    save_tensors(folder, load_tensors(plain) | extra, plain)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return folder


def with_vision_tower(plain, folder):
    text = load_oracle(plain)
    vision = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "vision_output_dim": 16}
    vision |= {"projector_input_dim": 16, "projector_output_dim": 16}
    config = transformers.Llama4Config(text_config=text.config.to_dict(), vision_config=vision)
    model = transformers.Llama4ForConditionalGeneration(config)
    model.language_model.load_state_dict(text.state_dict())
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((plain / name).read_bytes())
    return folder


AS_PUBLISHED = {
    "deepseek-v3": as_kimi,
    "glm4-moe": with_speculative_head,
    "llama4-scout": with_vision_tower,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_logprobs_agree_with_transformers_cold_and_on_a_hit(
    tiny, tiny_multimodal, tmp_path, family
):
    folder = tiny_multimodal(family) if family in MULTIMODAL else tiny(family)
    oracle = load_oracle(folder)
    if family in AS_PUBLISHED:
        folder = AS_PUBLISHED[family](folder, tmp_path / "model")
    flags = ["--dtype", "float32", "--max-num-batched-tokens", 70, "--kv-cache-tokens", 2048]
    with Cluster(folder, *flags, router_flags=ALWAYS_HAND_OFF) as cluster:

        def cached_tokens(prompt):
            reply = cluster.generate(prompt, max_tokens=60, temperature=1, seed=1)
            rows = oracle(torch.tensor([prompt + reply.ids])).logits[0, len(prompt) - 1 : -1]
            expected = rows.log_softmax(-1)[range(60), reply.ids]
            np.testing.assert_allclose(reply.sampled_logprobs, expected, atol=1e-3)
            return reply.cached_tokens

        prompt = random_ids(200, 1)
        assert cached_tokens(prompt) == 0
        assert cluster.worker("prefill")["transfer"]["bytes_sent"] == SENT[family]
        assert cached_tokens(prompt) == 192
        assert cached_tokens(prompt + random_ids(90, 2)) == 192
        assert cluster.worker("decode")["prompt_tokens_computed"] == 0
        if family == "llama4-scout" or family in MULTIMODAL:
            image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
            body = {"messages": [{"role": "user", "content": [image]}]}
            response = cluster.http.post("/v1/chat/completions", json=body)
            assert response.status_code == 400
            assert "image" in response.json()["error"]["message"]
        cluster.settle()


def colocated(folder, kv_dtype, prompts):
    """One engine in this process, with room for all. Each reply's tokens and logprobs."""
    program = program_for(describe_model(folder), "bfloat16", kv_dtype, threads=1)
    requests = [
        Request(
            str(seed), tuple(prompt), Sampling(REPLY_TOKENS, seed=seed, temperature=1, logprobs=0)
        )
        for seed, prompt in enumerate(prompts)
    ]
    runner = host_runner(open_backend(NATIVE_HERE[0], program))
    replies, _ = generate(runner, new_scheduler(runner, program, max_sequences=8), requests)
    return [([t.id for t in reply], [t.logprob for t in reply]) for reply in replies.values()]


@pytest.mark.parametrize(
    ("family", "kv_dtype"),
    [
        *((family, "bfloat16") for family in FAMILIES),
        *((family, "fp8") for family in FP8_FAMILIES),
    ],
)
def test_handed_off_preempted_and_moved_replies_equal_the_colocated_ones(tiny, family, kv_dtype):
    prompts = [random_ids(length, length) for length in (1, 16, 33, 47, 48, 97)]
    expected = colocated(tiny(family), kv_dtype, prompts)
    requests = [
        {"prompt": prompt, "max_tokens": REPLY_TOKENS, "temperature": 1, "seed": seed}
        for seed, prompt in enumerate(prompts)
    ]
    flags = ["--kv-cache-tokens", 176, "--max-num-batched-tokens", 23]
    if kv_dtype == "fp8":
        flags.append("--kv-cache-dtype=fp8")
    decode = ["decode", tiny(family), *flags]
    with Services(launch=forked) as services:
        services.start_workers(["prefill", tiny(family), *flags], decode, program=SLOWED)
        front = services.start_front(*ALWAYS_HAND_OFF)
        eventually(lambda: front.ready("decode") and front.ready("prefill"))
        for _ in ("cold", "warm"):
            assert tokens_and_logprobs(front.generate_together(requests)) == expected
        first = front.worker("decode")
        if family != "phi3":  # All its layers have a window, so its sequences stop growing.
            assert first["preemptions"] > 0
        assert first["transfer"]["bytes_received"] > 0
        front.settle()

        with mid_stream(front, requests[-2:]) as replies:
            os.kill(first["pid"], signal.SIGKILL)
            services.start_workers(decode)
            assert tokens_and_logprobs(replies()) == expected[-2:]
        assert front.counts()["migrations"] > 0


def tokens_and_logprobs(replies):
    return [(reply.ids, reply.sampled_logprobs) for reply in replies]
