from support.processes import REAL_MODEL, Cluster
from support.tiny import random_ids

NGRAM = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 7}']
PASSAGE = (
    "The lighthouse keeper climbed the stairs at dusk, counted the ships in the bay, and wrote "
    "their names in a green book that nobody else was allowed to read. "
)


def test_the_real_models_replies_do_not_change_and_take_fewer_steps(served):
    copy = {"prompt": PASSAGE * 2, "max_tokens": 40}
    schema = '{"type": "array", "items": {"const": "ship"}, "minItems": 8}'
    requests = [
        copy,
        copy | {"temperature": 0.7, "seed": 1, "frequency_penalty": 0.2},
        copy | {"stop": ["green"]},
        *(copy | {"max_tokens": count} for count in (2, 3, 9)),
        {
            "prompt": "A list:",
            "max_tokens": 50,
            "ignore_eos": False,
            "structured_output": {"json_schema": schema},
        },
    ]
    served.generate(copy["prompt"], max_tokens=1)  # The requests then find it in the cache.
    expected = served.generate_together(requests)
    with Cluster(REAL_MODEL, *NGRAM, "--kv-cache-tokens", 2048) as cluster:
        assert cluster.generate(**copy) == expected[0]
        assert cluster.worker("decode")["accepted_tokens"] > 25
        assert cluster.generate_together(requests) == expected


def test_rejected_draft_tokens_leave_no_trace_in_chunks_or_under_preemption(tiny):
    few = dict.fromkeys(range(10, 14), 30.0)  # so that a random model repeats itself
    requests = [
        {
            "prompt": random_ids(n, n),
            "max_tokens": 100,
            "temperature": 0.3,
            "seed": n,
            "logit_bias": few,
        }
        for n in (5, 16, 40, 47)
    ]
    with Cluster(tiny("llama4-maverick"), "--kv-cache-tokens", 2048, prefill_workers=0) as plain:
        expected = plain.generate_together(requests)
    with Cluster(tiny("llama4-maverick"), *NGRAM, "--kv-cache-tokens", 208) as cluster:
        for _ in ("cold", "warm"):
            assert cluster.generate_together(requests) == expected
        worker = cluster.worker("decode")
        assert worker["preemptions"] and 0 < worker["accepted_tokens"] < worker["drafted_tokens"]
        cluster.settle()
