"""How the planner divides memory among the pools, and how it follows a size in bytes."""

import re
import shlex

import pytest

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.scheduler import Scheduler
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.preflight.memory.host import GIB
from kvrelay.preflight.memory.worker import size_worker
from support.reports import plan_output, planned
from support.shapes import save_shape
from support.stepping import all_rows_give

# A token's KV is layers x heads x width of K and V x bytes.
GEMMA_FULL_BYTES = 5 * 2 * 1024 * 2
GEMMA_WINDOW_BYTES = 25 * 8 * 512 * 2
GPT_OSS_HALF_BYTES = 18 * 8 * 128 * 2
LLAMA_BYTES = 32 * 8 * 256 * 2


@pytest.fixture
def shape(tmp_path):
    return lambda name, **changes: save_shape(tmp_path / name, name, **changes)


def decode_worker(*args):
    report = planned(*args)
    assert report["fits"], report["problems"]
    return report["workers"]["decode"]


def sized(folder, **options):
    model = describe_model(folder)
    return size_worker(model, EngineOptions(device="cpu", **options), open_weights(model))


def follow_suggestions(command):
    """Checks that each suggestion for this hardware fits, and returns their flags."""
    report = planned(*command)
    assert not report["fits"]
    changes = [
        re.match(r"(.*?) fits", each) for each in report["suggestions"] if " on " not in each
    ]
    for change in changes:
        assert planned(*command, *shlex.split(change[1]))["fits"]
    return [change[1] for change in changes]


@pytest.mark.parametrize(
    ("name", "full_bytes", "window_bytes", "least_gain"),
    [
        ("gemma-4-26b-a4b", GEMMA_FULL_BYTES, GEMMA_WINDOW_BYTES, 4),
        ("gpt-oss-120b", GPT_OSS_HALF_BYTES, GPT_OSS_HALF_BYTES, 1.7),
    ],
)
def test_full_attention_gets_the_memory_that_windows_cannot_use(
    shape, name, full_bytes, window_bytes, least_gain
):
    worker = decode_worker(shape(name), "--gpus", "1xH200")
    tokens = worker["kv_cache_tokens"]
    window_tokens = worker["window_cache_tokens"]
    # Each pool has a null page of 16 tokens.
    assert worker["kv_bytes"] == (tokens + 16) * full_bytes + (window_tokens + 16) * window_bytes
    tokens_in_equal_pools = worker["kv_bytes"] / (full_bytes + window_bytes)
    assert tokens > least_gain * tokens_in_equal_pools


def test_a_windowed_pool_has_a_window_for_each_sequence_two_steps_and_a_cache(shape):
    command = [shape("gpt-oss-120b"), "--gpus", "1xH200"]
    command += ["--max-num-seqs", 50, "--max-num-batched-tokens", 4096]
    # A window of 128 tokens touches nine pages, a handoff has two more, and one is kept free.
    running_tokens = 50 * 12 * 16 + 2 * 4096
    worker = decode_worker(*command)
    cached_tokens = worker["window_cache_tokens"] - running_tokens
    assert cached_tokens == pytest.approx(worker["kv_cache_tokens"] / 8, abs=16)
    uncached = decode_worker(*command, "--no-enable-prefix-caching")
    assert uncached["window_cache_tokens"] == running_tokens


def test_windows_leave_full_attention_a_third_of_a_small_memory(shape):
    worker = decode_worker(shape("gemma-4-26b-a4b"), "--gpus", "1xH100")
    full_share = worker["kv_cache_tokens"] * GEMMA_FULL_BYTES / worker["kv_bytes"]
    assert full_share == pytest.approx(1 / 3, abs=0.001)


def test_the_output_shows_the_windowed_pool_and_its_part_of_a_token(shape):
    command = [shape("gemma-4-26b-a4b"), "--gpus", "1xH100", "--max-model-len", "64K"]
    command += ["--kv-cache-memory-bytes", 80_016 * GEMMA_FULL_BYTES + 16_016 * GEMMA_WINDOW_BYTES]
    _, table = plan_output(*command)
    assert re.search(r"Tokens of KV +80,000\n +Tokens of KV, windowed layers +16,000\n", table)
    assert planned(*command)["windowed_kv_bytes_per_token"] == GEMMA_WINDOW_BYTES


@pytest.mark.parametrize(
    ("name", "hardware"),
    [
        ("llama-4-scout", ["--gpus", "4xH100", "-tp", 4]),
        ("gemma-4-26b-a4b", ["--gpus", "1xH200"]),
    ],
)
def test_a_size_in_tokens_is_that_of_every_pool_if_memory_allows(shape, name, hardware):
    worker = decode_worker(shape(name), *hardware, "--kv-cache-tokens", 200_000)
    assert worker["pages"] == [12_500, 12_500]


@pytest.mark.parametrize(
    ("name", "flags", "tokens"),
    [
        ("gemma-4-26b-a4b", ["--gpus", "1xH100", "--kv-cache-tokens"], 200_000),
        ("llama-4-scout", ["--gpus", "4xH100", "-tp", 4, "--max-model-len"], 400_000),
    ],
)
def test_windowed_layers_get_all_that_is_left_if_equal_pools_do_not_fit(shape, name, flags, tokens):
    report = planned(shape(name), *flags, tokens)
    worker = report["workers"]["decode"]
    assert 0 < worker["window_cache_tokens"] < tokens
    assert worker["kv_cache_tokens"] == pytest.approx(tokens, abs=64)
    assert 0 <= report["usable_bytes"] - report["needed_bytes"] < 16 * GEMMA_WINDOW_BYTES


@pytest.mark.parametrize("flags", [[], ["--max-num-seqs", 4], ["--kv-cache-memory-bytes", "8G"]])
def test_chunks_that_most_requests_never_outgrow_have_a_pool_like_any_other(shape, flags):
    worker = decode_worker(shape("llama-4-scout"), "--gpus", "4xH100", "-tp", 4, *flags)
    assert len(set(worker["pages"])) == 1


def test_a_window_that_no_request_outgrows_has_a_pool_like_any_other(shape):
    worker = decode_worker(shape("gemma-4-26b-a4b"), "--gpus", "1xH100", "--max-model-len", 1024)
    assert worker["window_cache_tokens"] == 0
    assert len(set(worker["pages"])) == 1


def test_a_long_context_may_fit_with_fewer_windows(shape):
    command = [shape("gemma-4-31b-nvfp4"), "--gpus", "1xH100", "--max-model-len", "224K"]
    assert any(each.startswith("--max-num-seqs") for each in follow_suggestions(command))


def test_without_full_attention_the_context_is_longer_than_the_pool(tiny):
    options = {"max_model_len": 1000, "max_num_batched_tokens": 32}
    size = sized(tiny("mistral-window"), kv_cache_tokens=96, **options)
    assert (size.pages, size.context_tokens, size.full_requests) == ((6,), 1000, 1)
    # This pool has no room for a step beside a window of 37.
    assert sized(tiny("mistral-window"), kv_cache_tokens=80, **options).context_tokens == 80


def test_each_full_history_group_has_a_pool_of_the_size_that_was_given(tiny):
    size = sized(tiny("deepseek-v3.2"), kv_cache_tokens=640, max_model_len=320)
    assert (size.pages, size.window_cache_tokens, size.full_requests) == ((40, 40), 0, 2)


@pytest.mark.parametrize("variant", ["mistral-window", "gemma4-small", "llama4-scout", "gpt-oss"])
@pytest.mark.parametrize("max_model_len", [60, 150, 1000])
def test_as_many_full_requests_as_the_plan_says_run_together(tiny, variant, max_model_len):
    options = {"max_model_len": max_model_len, "max_num_batched_tokens": 32, "max_num_seqs": 8}
    options["fitted_window_tokens"] = 1  # This leaves the windowed pools their smallest size.
    size = sized(tiny(variant), kv_cache_tokens=4 * max_model_len + 64, **options)
    groups = describe_model(tiny(variant)).layout.groups
    scheduler = Scheduler(KvCache(groups, size.pages, b""), 8, 32)
    requests = min(8, size.full_requests)
    assert requests >= 4
    for number in range(requests):
        scheduler.add(Request(str(number), (number,), Sampling(max_model_len - 1)))
    steps = 0
    while batch := scheduler.schedule():
        scheduler.complete(batch, all_rows_give(batch, 9))
        steps += 1
    assert steps == max_model_len - 1 and not scheduler.running


@pytest.mark.parametrize("variant", ["mistral-window", "gemma4-small", "qwen3-next"])
@pytest.mark.parametrize("cache_bytes", [700_000, 30_000_000])
def test_a_worker_comes_to_the_pools_that_serve_planned_for_it(tiny, variant, cache_bytes):
    size = sized(tiny(variant), kv_cache_memory_bytes=cache_bytes)
    settled = {
        "kv_cache_tokens": size.kv_cache_tokens,
        "fitted_window_tokens": size.window_cache_tokens or size.kv_cache_tokens,
    }
    assert sized(tiny(variant), max_model_len=size.context_tokens, **settled) == size
    settled["kv_cache_tokens"] += 16
    one_page_more = sized(tiny(variant), **settled)
    assert size.cache_bytes <= cache_bytes < one_page_more.cache_bytes


def test_cache_bytes_are_for_each_gpu_and_override_the_utilization(shape):
    command = [shape("llama-3.1-8b"), "--gpus", "3xH100", "--decode-tensor-parallel-size", 2]
    report = planned(*command, "--kv-cache-memory-bytes", "60G", "--gpu-memory-utilization", 0.5)
    assert report["fits"] and report["needed_bytes"] > 0.9 * report["usable_bytes"]
    for worker in report["workers"].values():
        assert worker["kv_bytes"] == 60 * GIB
        assert worker["kv_cache_tokens"] == 60 * GIB * worker["ranks"] // LLAMA_BYTES - 16


def test_few_cache_bytes_shorten_the_context_unless_a_length_was_asked_for(shape):
    command = [shape("llama-3.1-8b"), "--gpus", "1xH100", "--kv-cache-memory-bytes", "1G"]
    assert decode_worker(*command)["context_tokens"] == GIB // LLAMA_BYTES - 16
    command += ["--max-model-len", "16K"]
    (problem,) = planned(*command)["problems"]
    assert problem.startswith(f"--kv-cache-memory-bytes {GIB} is too little: a request of 16,384")
    assert follow_suggestions(command)[:2] == [
        f"--kv-cache-memory-bytes {(16384 + 16) * LLAMA_BYTES}",
        "--max-model-len 7168",
    ]


@pytest.mark.parametrize("flags", [["1M"], ["4M"], ["8M", "--max-model-len", "32K"]])
def test_too_few_cache_bytes_bring_no_suggestion_that_cuts_the_context_short(shape, flags):
    command = [shape("gemma-4-26b-a4b"), "--gpus", "1xH100", "--kv-cache-memory-bytes", *flags]
    (suggestion,) = planned(*command)["suggestions"]
    size = re.fullmatch(r"--kv-cache-memory-bytes (\d+) fits, colocated\.", suggestion)[1]
    assert decode_worker(*command, "--kv-cache-memory-bytes", size)["full_requests"] == 1


@pytest.mark.parametrize(("size", "cause"), [("70G", "Not enough GPU"), ("1000", "is too little")])
def test_cache_bytes_that_cannot_be_had_come_with_a_size_that_can(shape, size, cause):
    command = [shape("llama-3.1-8b"), "--gpus", "1xH100", "--kv-cache-memory-bytes", size]
    assert cause in planned(*command)["problems"][0]
    changes = follow_suggestions(command)
    assert changes[0].startswith("--kv-cache-memory-bytes")
    assert not any("--gpu-memory-utilization" in change for change in changes)
