"""The real model gives one answer, wherever and however it is computed."""

import torch
import transformers

from support.processes import REAL_MODEL, Cluster
from support.tiny import load_oracle, random_ids

STORY = "The lighthouse keeper climbed the stairs, counted the ships, and wrote them down. "
REPLY_TOKENS = 40  # A reply outgrows the page that is kept free for it, so a full pool preempts.
SEEDED = {
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 0.95,
    "min_p": 0.01,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.2,
    "repetition_penalty": 1.1,
    "logit_bias": {30: 2.0},
    "min_tokens": 5,
}


def test_float32_greedy_tokens_equal_transformers(real_folder):
    oracle = load_oracle(real_folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_folder)
    chat = [{"role": "user", "content": "Name one primary colour."}]
    prompts = [
        (chat, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]),
        *((text, tokenizer.encode(text)) for text in ("def fibonacci(n):", STORY * 20)),
    ]
    with Cluster(REAL_MODEL, "--dtype", "float32", "--kv-cache-tokens", 2048) as cluster:
        for prompt, ids in prompts:
            output = oracle.generate(torch.tensor([ids]), max_new_tokens=32, do_sample=False)
            expected = output[0, len(ids) :].tolist()
            reply = cluster.generate(prompt, max_tokens=32, ignore_eos=False)
            assert reply.ids == expected
            assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert cluster.worker("decode")["prompt_tokens_computed"] == 0


def test_bfloat16_is_bit_identical_in_every_placement(served):
    # The first prompt takes two steps, and the third ends where a page does.
    prompts = [STORY * 16, "Once upon a time", random_ids(64, 1), random_ids(97, 2)]
    requests = [
        {"prompt": prompt, "max_tokens": REPLY_TOKENS, **sampling}
        for seed, prompt in enumerate(prompts)
        for sampling in ({}, SEEDED | {"seed": seed})
    ]
    plain = ["--kv-cache-tokens", 2048, "--max-num-batched-tokens", 2048]
    with Cluster(REAL_MODEL, *plain, "--no-enable-prefix-caching", prefill_workers=0) as colocated:
        expected = [colocated.generate(**request) for request in requests]
        assert colocated.worker("decode")["kernels"].startswith("cpu-")
        assert not any(reply.cached_tokens for reply in expected)
        assert colocated.generate_together(requests) == expected
    assert len({tuple(reply.ids) for reply in expected}) == len(requests)

    salted = [request | {"cache_salt": f"exact-{i}"} for i, request in enumerate(requests)]
    cold = served.generate_together(salted)
    assert cold == expected
    assert not any(reply.cached_tokens for reply in cold)
    cached = served.generate_together(salted)
    assert cached == expected
    assert [reply.cached_tokens for reply in cached[4:]] == [48, 48, 96, 96]

    cramped = ["--kv-cache-tokens", 320, "--max-num-batched-tokens", 23]
    with Cluster(REAL_MODEL, *cramped) as small:
        twice = [request | {"cache_salt": str(i)} for i, request in enumerate(requests * 2)]
        assert small.generate_together(twice) == expected * 2
        assert small.worker("decode")["preemptions"] > 0
        small.settle()
