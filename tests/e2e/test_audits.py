"""Audit by replay, with real workers whose memory the tests damage from outside."""

import re
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from safetensors.numpy import load_file

from support.audited_load import audits_when_idle, run_varied_load
from support.bit_flips import first_page, flip_bit
from support.forks import forked
from support.forward import NATIVE_HERE
from support.front import eventually
from support.processes import Cluster, Services
from support.tiny import random_ids

AUDIT_ALL = ["--audit-fraction", 1]
ALWAYS_HAND_OFF = ["--disaggregate", "always"]
SMALL_POOL = ["--kv-cache-tokens", 1024]
NGRAM = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}']
PROMPT = random_ids(100, seed=1)


@contextmanager
def audited_cluster(model, roles, *worker_flags):
    """Decode workers take turns, so a test knows which of them serves a request."""
    with Services(launch=forked) as services:
        commands = ([role, model, *SMALL_POOL, *worker_flags] for role in roles)
        workers = services.start_workers(*commands)
        cluster = services.start_front(*AUDIT_ALL, *ALWAYS_HAND_OFF, "--placement", "round-robin")
        eventually(lambda: len(cluster.ready(None)) == len(roles))
        cluster.services = services
        cluster.processes = {worker.popen.pid: worker for worker in workers}
        yield cluster


def generate_and_audit(cluster, prompt=PROMPT, **options):
    reply = cluster.generate(prompt, **options)
    return reply, audits_when_idle(cluster)


def test_one_flipped_bit_in_a_cached_page_is_found_and_the_next_reply_is_right(tiny):
    with audited_cluster(tiny("llama"), ["prefill", "decode"]) as cluster:
        right, audits = generate_and_audit(cluster)
        assert (audits["matched"], audits["mismatched"]) == (1, 0)
        prefill = cluster.worker("prefill")
        decode = cluster.worker("decode")
        # A replay is no client's work.
        assert prefill["prompt_tokens_computed"] == len(PROMPT)

        flip_bit(decode, first_page(decode))
        _, audits = generate_and_audit(cluster, request_id="the-client's-id")
        (mismatch,) = audits["recent_mismatches"]
        assert mismatch["wrong_side"] == "served"
        assert mismatch["difference"] == "the page of cache group 0 that ends at token 16"
        assert mismatch["replayed_by"] == prefill["id"]
        assert mismatch["dropped"] == [decode["id"], prefill["id"]]
        log = cluster.router.output
        assert f"""{mismatch["request_id"]}, in request "the-client's-id": """ in log
        assert "hardware" not in log
        assert not re.search(r"\d+, \d+, \d+", log), "tokens were logged"

        next_reply, audits = generate_and_audit(cluster)
        assert next_reply == right
        assert next_reply.cached_tokens == 0
        assert (audits["matched"], audits["mismatched"], audits["skipped"]) == (2, 1, 0)
        assert cluster.generate(PROMPT).cached_tokens == 96
        cluster.settle()


def test_a_flipped_bit_in_the_prefill_workers_cache_is_purged_from_every_tier(tiny, tmp_path):
    tiers = ["--kv-offloading-size", 0.01, "--kv-disk-cache", tmp_path]
    next_turn = PROMPT + random_ids(60, seed=2)
    with audited_cluster(tiny("llama"), ["prefill", "decode", "decode"], *tiers) as cluster:
        generate_and_audit(cluster)
        prefill = cluster.worker("prefill")
        # The next turn's new pages are computed from this one, handed off and stored.
        flip_bit(prefill, first_page(prefill), offset=1, bit=0)
        wrong, audits = generate_and_audit(cluster, next_turn)
        (mismatch,) = audits["recent_mismatches"]
        assert mismatch["wrong_side"] == "served"
        assert prefill["id"] in mismatch["served_by"]
        # The other decode worker holds pages of the request too, and cannot know if they are right.
        assert len(mismatch["dropped"]) == 3

        replies = [generate_and_audit(cluster, next_turn)[0] for _ in cluster.ready("decode")]
        right, audits = generate_and_audit(cluster, next_turn, cache_salt="cold")
        assert replies == [right, right]
        assert wrong != right
        assert replies[0].cached_tokens == 0
        assert (audits["matched"], audits["mismatched"]) == (4, 1)


def test_a_bit_that_flips_in_the_host_tier_is_found_and_no_restart_brings_it_back(tiny, tmp_path):
    flags = ["--kv-offloading-size", 0.01, "--kv-disk-cache", tmp_path]
    with audited_cluster(tiny("llama"), ["decode"], *flags) as cluster:
        right, _ = generate_and_audit(cluster)
        decode = cluster.worker("decode")
        page = first_page(decode)
        eventually(lambda: cluster.worker("decode")["tiers"]["disk"]["pages"] >= 6)
        generate_and_audit(cluster, random_ids(1010, seed=2), max_tokens=1)  # This fills the pool.
        assert first_page(decode) != page
        flip_bit(decode, page, offset=1, bit=0)

        _, audits = generate_and_audit(cluster)
        assert cluster.worker("decode")["tiers"]["host"]["hits"] == 6
        assert [each["wrong_side"] for each in audits["recent_mismatches"]] == ["served"]
        cluster.processes[decode["pid"]].popen.kill()
        cluster.services.start_workers(["decode", tiny("llama"), *SMALL_POOL, *flags])
        eventually(lambda: {each["id"] for each in cluster.ready("decode")} - {decode["id"]})
        next_reply, audits = generate_and_audit(cluster)
        assert (next_reply, next_reply.cached_tokens, audits["mismatched"]) == (right, 0, 1)


def test_a_lone_worker_finds_the_page_that_has_made_a_reply_fail(tiny):
    with audited_cluster(tiny("llama"), ["decode"], "--dtype", "float32") as cluster:
        right, _ = generate_and_audit(cluster)
        decode = cluster.worker("decode")
        page = first_page(decode)
        # With the top bit of its exponent set, a number from 1 to 2 becomes a NaN.
        keys = np.abs(np.frombuffer(page, np.float32))
        index = int(np.flatnonzero((keys > 1) & (keys < 2))[0])
        flip_bit(decode, page, offset=4 * index + 3, bit=6)
        with pytest.raises(grpc.RpcError, match="NaN"):
            cluster.generate(PROMPT)
        (mismatch,) = audits_when_idle(cluster)["recent_mismatches"]
        assert (mismatch["wrong_side"], mismatch["dropped"]) == ("served", [decode["id"]])
        assert cluster.generate(PROMPT) == right


def test_a_worker_with_a_damaged_weight_exits_and_the_others_keep_their_caches(tiny):
    model = tiny("llama")
    tensors = {}
    for path in model.glob("*.safetensors"):
        tensors |= load_file(path)
    with audited_cluster(model, ["decode"] * 3, "--colocated") as cluster:
        generate_and_audit(cluster)
        damaged, _ = (each for each in cluster.ready("decode") if not each["blocks"]["cached"])
        # The last norm shapes no page.
        flip_bit(damaged, tensors["model.norm.weight"].tobytes(), offset=2, bit=4)

        # It serves one of these, or replays one.
        for seed in range(20):
            _, audits = generate_and_audit(cluster, random_ids(40, seed=seed + 2), logprobs=None)
            if audits["mismatched"]:
                break
        (mismatch,) = audits["recent_mismatches"]
        assert "was sampled" in mismatch["difference"]
        assert mismatch["faulty"] == mismatch["dropped"] == [damaged["id"]]
        assert f"{damaged['id']} computes wrong bits with no cache" in cluster.router.output
        process = cluster.processes[damaged["pid"]]
        assert process.popen.wait(60) == 1
        assert "has found that this worker computes wrong bits" in process.output
        for _ in range(2):
            _, audits = generate_and_audit(cluster)
        assert audits["mismatched"] == 1


@pytest.mark.skipif(len(NATIVE_HERE) < 2, reason="this CPU runs only one build of the kernels")
def test_a_reply_that_another_arithmetic_has_shaped_is_not_compared(tiny):
    with Services(launch=forked) as services:
        prefill, _ = services.start_workers(
            ["prefill", tiny("llama"), *SMALL_POOL, "--kernels", NATIVE_HERE[0]],
            ["decode", tiny("llama"), *SMALL_POOL, "--kernels", NATIVE_HERE[-1]],
        )
        cluster = services.start_front(*AUDIT_ALL, *ALWAYS_HAND_OFF)
        eventually(lambda: len(cluster.ready(None)) == 2)
        generate_and_audit(cluster)
        prefill.popen.terminate()
        eventually(lambda: not cluster.ready("prefill"))
        # The decode worker now computes both prompts, but one of them from the other's pages.
        assert cluster.generate(PROMPT).cached_tokens
        _, audits = generate_and_audit(cluster, cache_salt="cold")
        assert (audits["matched"], audits["mismatched"], audits["skipped"]) == (1, 0, 2)


def test_a_thousand_audits_of_varied_requests_raise_no_alarm(tiny):
    flags = ["--kv-cache-tokens", 256, *NGRAM]
    with Cluster(tiny("gemma3"), *flags, router_flags=AUDIT_ALL) as cluster:
        choices = run_varied_load(cluster, 1000, longest_prompt=70, longest_reply=8)
        audits = audits_when_idle(cluster)
        assert (audits["matched"], audits["mismatched"], audits["skipped"]) == (choices, 0, 0)
        assert cluster.worker("decode")["accepted_tokens"]
        cluster.settle()
