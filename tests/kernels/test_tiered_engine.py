"""Every kind of cache group through both tiers, with real kernels, copies and files."""

import asyncio
import logging
import random

import pytest

from support.forward import NATIVE_HERE
from support.interpreter import interpreted
from support.tiered import TieredEngine
from support.tiny import random_ids

# These are dense, partly and wholly windowed, chunked, latent with indexer keys, and hybrid.
MODELS = ["qwen3", "gemma3", "mistral-window", "llama4-scout", "deepseek-v3.2", "qwen3.5"]
PROMPT = random_ids(300, seed=1)
WHOLE_PAGES = 288  # tokens
FILLERS = [random_ids(400, seed) for seed in range(100, 105)]
HOST = {"kv_offloading_size": 0.03}

some_models = pytest.mark.parametrize("name", ["gemma3", "deepseek-v3.2", "qwen3.5"])
each_tier = pytest.mark.parametrize("tier", ["host", "disk"])


def flags_for(tier, folder):
    return HOST if tier == "host" else {"kv_disk_cache": str(folder)}


def ids(reply):
    return [token.id for token in reply]


def page_files(folder):
    return sorted(folder.rglob("*.page"))


@pytest.mark.parametrize("name", MODELS)
@each_tier
def test_an_evicted_chat_is_not_computed_again_and_keeps_its_bits(tiny, tmp_path, name, tier):
    async def check():
        worker = TieredEngine(tiny(name), **flags_for(tier, tmp_path))
        await worker.generate(*FILLERS)  # From here on, each new page evicts another.
        (first,), _ = await worker.generate(PROMPT, max_tokens=100)
        await worker.generate(*FILLERS)
        computed_before = worker.scheduler.prompt_tokens_computed
        assert await worker.generate(PROMPT, max_tokens=100) == ([first], WHOLE_PAGES)
        computed = worker.scheduler.prompt_tokens_computed - computed_before
        assert computed == len(PROMPT) - WHOLE_PAGES

        # A sender needs a margin before the window too, when the next turn is this short.
        next_turn = [*PROMPT, *ids(first), 5, 6]
        cold, _ = await worker.generate(next_turn, max_tokens=3, cache_salt="another tenant")
        worker.empty_pools()
        assert await worker.generate(next_turn, max_tokens=3, is_sent=True) == (cold, 384)

    asyncio.run(check())


@some_models
@each_tier
def test_a_crowd_with_ten_times_the_pool_is_computed_only_once(tiny, tmp_path, name, tier):
    lengths = random.Random(0).choices(range(60, 300), k=28)
    prompts = [random_ids(length, seed) for seed, length in enumerate(lengths)]

    async def check():
        worker = TieredEngine(tiny(name), **flags_for(tier, tmp_path))
        first, _ = await worker.generate(*prompts, max_tokens=4)
        again, cached_tokens = await worker.generate(*prompts, max_tokens=4)
        assert again == first
        assert cached_tokens == sum((length - 1) // 16 * 16 for length in lengths)

    asyncio.run(check())


@some_models
def test_a_worker_finds_what_another_wrote_before_and_after_its_start(tiny, tmp_path, name):
    async def check():
        writer = TieredEngine(tiny(name), kv_disk_cache=str(tmp_path))
        before, _ = await writer.generate(PROMPT, max_tokens=5)
        reader = TieredEngine(tiny(name), kv_disk_cache=str(tmp_path), **HOST)
        assert await reader.generate(PROMPT, max_tokens=5) == (before, WHOLE_PAGES)
        after, _ = await writer.generate(FILLERS[0], max_tokens=5)
        assert await reader.generate(FILLERS[0], max_tokens=5) == (after, 384)

        # What came from the disk is in the host tier now.
        disk_hits = reader.tiers.disk.hit_pages
        reader.empty_pools()
        assert await reader.generate(PROMPT, max_tokens=5) == (before, WHOLE_PAGES)
        assert reader.tiers.disk.hit_pages == disk_hits
        assert (await reader.generate(PROMPT, cache_salt="another tenant"))[1] == 0

    asyncio.run(check())


def test_a_worker_of_other_kernels_takes_nothing_from_the_disk(tiny, tmp_path):
    async def check():
        for kernels in (NATIVE_HERE[0], "reference"):
            worker = TieredEngine(tiny("qwen3"), kv_disk_cache=str(tmp_path), kernels=kernels)
            assert (await worker.generate(PROMPT[:40]))[1] == 0

    asyncio.run(check())


@some_models
def test_damaged_pages_cost_one_recompute_and_one_log_line(tiny, tmp_path, caplog, name):
    async def check():
        worker = TieredEngine(tiny(name), kv_disk_cache=str(tmp_path))
        first, _ = await worker.generate(PROMPT, max_tokens=5)
        for path in page_files(tmp_path):
            content = bytearray(path.read_bytes())
            content[100] ^= 1
            path.write_bytes(content)

        for cached_tokens in (0, WHOLE_PAGES):
            worker.empty_pools()
            assert await worker.generate(PROMPT, max_tokens=5) == (first, cached_tokens)
        assert worker.tiers.disk.failures

    asyncio.run(check())
    (warning,) = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert "checksum" in warning.getMessage()


def test_dropping_all_empties_both_tiers_and_the_folder(tiny, tmp_path):
    async def check():
        worker = TieredEngine(tiny("qwen3.5"), kv_disk_cache=str(tmp_path), **HOST)
        await worker.generate(PROMPT)
        assert page_files(tmp_path)
        worker.scheduler.cache.drop_all()
        await worker.generate()
        assert not page_files(tmp_path)
        assert (await worker.generate(PROMPT))[1] == 0

    asyncio.run(check())


def through_the_gpus_copies(model, folder):
    async def run():
        prompt = PROMPT[:70]
        flags = {"kernels": "triton-interpreter", "dtype": "float32", "enforce_eager": True}
        worker = TieredEngine(model, kv_disk_cache=str(folder), **HOST, **flags)
        results = [await worker.generate(prompt)]
        for _ in ("from the host tier", "from the disk"):
            worker.empty_pools()
            for pages in worker.engine.runner.own.backend.pages:
                pages[1:] = 0x7F
            results.append(await worker.generate(prompt))
            worker.tiers.host.drop_all()
        return results, worker.tiers.host.hit_pages, worker.tiers.disk.hit_pages

    return asyncio.run(run())


def test_the_gpus_copies_keep_every_bit_under_the_interpreter(tiny, tmp_path):
    results, host_hits, disk_hits = interpreted(through_the_gpus_copies, tiny("qwen3.5"), tmp_path)
    first, _ = results[0]
    assert results == [(first, 0), (first, 64), (first, 64)]
    assert host_hits == disk_hits == 4 + 1  # pages of KV, and a snapshot
