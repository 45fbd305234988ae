"""The real model gives one answer, wherever and however it is computed."""

import torch
import transformers

from support.processes import REAL_MODEL, Cluster
from support.tiny import load_oracle, random_ids

ALWAYS_HAND_OFF = ["--disaggregate", "always"]
STORY = "The lighthouse keeper climbed the stairs, counted the ships, and wrote them down. "
LONG_STORY = STORY * 16  # It is one token more than the 256 tokens of one step.
REPLY_TOKENS = 34  # A reply outgrows the page that is kept free for it, so a full pool preempts.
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
        *((text, tokenizer.encode(text)) for text in ("def fibonacci(n):", LONG_STORY)),
    ]
    assert len(tokenizer.encode(LONG_STORY)) > 256
    requests = [{"prompt": prompt, "max_tokens": 32, "ignore_eos": False} for prompt, _ in prompts]
    flags = ["--dtype", "float32", "--kv-cache-tokens", 1024]
    with Cluster(REAL_MODEL, *flags, router_flags=ALWAYS_HAND_OFF) as cluster:
        replies = cluster.generate_together(requests)
        assert cluster.worker("decode")["prompt_tokens_computed"] == 0

    eos = tokenizer.eos_token_id
    for (_, ids), reply in zip(prompts, replies, strict=True):
        # One pass gives the likeliest token after every part of the reply, as generating would.
        output = oracle(torch.tensor([ids + reply.ids[:-1]]), logits_to_keep=len(reply.ids))
        expected = output.logits[0].argmax(-1).tolist()
        assert reply.ids == expected
        assert len(expected) == (expected.index(eos) + 1 if eos in expected else 32)
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_bfloat16_is_bit_identical_in_every_placement(served):
    # The second prompt ends where a page does, and the third just after.
    prompts = ["Once upon a time", random_ids(32, 1), random_ids(33, 2)]
    requests = [
        {"prompt": prompt, "max_tokens": REPLY_TOKENS, **sampling}
        for seed, prompt in enumerate(prompts)
        for sampling in ({}, SEEDED | {"seed": seed})
    ]
    # This prompt costs more than all the others, so it comes once. Its logprobs show any change.
    requests.append({"prompt": LONG_STORY, "max_tokens": 6, **SEEDED, "seed": 3})
    plain = ["--kv-cache-tokens", 2048, "--max-num-batched-tokens", 2048]
    with Cluster(REAL_MODEL, *plain, "--no-enable-prefix-caching", prefill_workers=0) as colocated:
        expected = colocated.generate_together(requests)
        assert colocated.worker("decode")["kernels"].startswith("cpu-")
        assert not any(reply.cached_tokens for reply in expected)
        # A step for one request costs nearly as much as one for all. So each prompt runs alone
        # once, and its logprobs would show any change.
        for index in (0, 3, 5, 6):
            assert colocated.generate(**requests[index]) == expected[index]
    assert len({tuple(reply.ids) for reply in expected}) == len(requests)

    salted = [request | {"cache_salt": f"exact-{i}"} for i, request in enumerate(requests)]
    cold = served.generate_together(salted)
    assert cold == expected
    assert not any(reply.cached_tokens for reply in cold)
    cached = served.generate_together(salted)
    assert cached == expected
    assert [reply.cached_tokens for reply in cached[2:]] == [16, 16, 32, 32, 256]

    # The long request just fits in these 17 pages. The others together would end with 26.
    cramped = ["--kv-cache-tokens", 272, "--max-num-batched-tokens", 23]
    with Cluster(REAL_MODEL, *cramped) as small:
        assert small.generate(**salted[-1]) == expected[-1]
        assert small.generate_together(salted[:-1]) == expected[:-1]
        assert small.worker("decode")["preemptions"] > 0
        small.settle()
