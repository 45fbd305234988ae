"""Requests of every kind that an audit must replay without a false alarm."""

import random
from concurrent.futures import ThreadPoolExecutor

from support.front import eventually

_CLIENTS = 8
_BYTE_TOKENS = 256


def audits_when_idle(cluster):
    """Waits until no audit is open, and returns the counts."""

    def counts():
        audits = cluster.cluster()["audits"]
        return not audits["open"] and audits

    return eventually(counts, timeout_s=300)


def varied_request(rng, openings, longest_reply):
    opening = rng.choice(openings)
    request = {
        "prompt": opening[: rng.randint(1, len(opening))] + _tokens(rng, rng.randint(0, 20)),
        "max_tokens": rng.randint(1, longest_reply),
        "logprobs": rng.choice([None, None, 0, 3]),
    }
    features = [
        {"temperature": 0.9, "top_p": 0.9, "top_k": 40},  # The router picks the seed.
        {"temperature": 1.2, "seed": rng.randrange(1000), "n": 3},
        {"presence_penalty": 0.7, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
        {"logit_bias": {rng.randrange(_BYTE_TOKENS): 30}},  # Draft tokens are then accepted.
        {"prompt_logprobs": 1},
        rng.choice(
            [
                {"stop": list("aeiou0123456789")},  # The router ends such a reply.
                {"structured_output": {"regex": "[a-f]{2,30}"}, "ignore_eos": False},
                {"stop_token_ids": _tokens(rng, 40), "min_tokens": 1},
            ]
        ),
    ]
    for feature in features:
        if rng.random() < 0.25:
            request |= feature
    return request


def run_varied_load(cluster, choices, *, longest_prompt, longest_reply, seed=0):
    """Sends requests with at least so many choices in all, and returns how many they had."""
    rng = random.Random(seed)
    openings = [_tokens(rng, longest_prompt) for _ in range(4)]
    requests = []
    while sum(request.get("n", 1) for request in requests) < choices:
        requests.append(varied_request(rng, openings, longest_reply))
    with ThreadPoolExecutor(_CLIENTS) as pool:
        list(pool.map(lambda request: list(cluster.stream(**request)), requests))
    return sum(request.get("n", 1) for request in requests)


def _tokens(rng, count):
    return [rng.randrange(_BYTE_TOKENS) for _ in range(count)]
