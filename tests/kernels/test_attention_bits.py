"""Attention under the interpreter: it is right, and a row's bits depend only on its sequence.

The pools start full of NaN, and so does every page that a table lists beyond a row's reach.
"""

import functools
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS
from support.interpreter import interpreted

pytestmark = pytest.mark.triton

PROMPT = 270  # It ends in the third of the largest blocks of keys.
REPLY = 5
LENGTH = PROMPT + REPLY
POOL_PAGES = 600
NAN_PAGE = POOL_PAGES
NAN_BYTE = 0xFF
TOP_K = 250  # Only a prompt's last rows are sparse, since the interpreter is slow for those.
CASES = ["grouped heads", "window", "chunks", "fp8", "latent", "latent, fp8"]
CASES += ["sinks, shared KV", "sparse latent, fp8"]


def probe_of(case):
    # The kernels are imported here, in the process that interprets them.
    from kvrelay.kernels.cuda.probe import Probe, after_its_cache_owner, random_input

    rope = ops.Rope((1.0, 0.3, 0.05, 0.01))
    is_fp8 = "fp8" in case
    if "latent" in case:
        node = ops.LatentAttention(
            x=random_input("x", 2 * (20 + 8)),
            latent=random_input("c", 72 + 8),
            heads=2,
            qk_nope_head_dim=20,
            value_dim=14,
            latent_dim=72,
            rope=rope,
            norm=ops.Norm(None, eps=1e-5),
            kv_b_proj=ops.Weight("kv_b_proj", (2 * (20 + 14), 72)),
            scale=0.2,
            selection=indexer_of(rope) if "sparse" in case else None,
        )
    elif case == "sinks, shared KV":
        sinks = ops.Weight("sinks", (2,))
        queries = random_input("x", 2 * 24)
        node = after_its_cache_owner(ops.Attention(queries, 2, 1, 24, rope, sinks=sinks))
    else:
        heads, kv_heads = (6, 2) if case == "grouped heads" else (1, 1)
        x = random_input("x", (heads + 2 * kv_heads) * 24)
        reach = {"window": {"window": 230}, "chunks": {"chunk": 135}}.get(case, {})
        node = ops.Attention(x, heads, kv_heads, 24, rope, **reach)
    if is_fp8:
        node = replace(node, kv_scales=ops.KvScales("kv", heads=range(1), all_heads=1))
    return Probe(node, fp8_kv=is_fp8)


def indexer_of(rope):
    from kvrelay.kernels.cuda.probe import random_input

    return ops.Indexer(
        x=random_input("index queries", 3 * 20),
        key=random_input("index key", 20),
        head_weights=random_input("head weights", 3),
        heads=3,
        head_dim=20,
        rope=rope,
        key_norm=ops.LayerNorm(ops.Weight("norm_weight", (20,)), ops.Weight("bias", (20,)), 1e-5),
        top_k=TOP_K,
    )


def program_of(case, dtype="float16", max_positions=LENGTH):
    program = probe_of(case).program(dtype)
    pages = (POOL_PAGES,) * len(program.layout.groups)
    settings = replace(
        program.settings, pages=pages, max_positions=max_positions, max_tokens=3 * LENGTH
    )
    return replace(program, settings=settings)


def backend_of(program, candidate=0, sm_count=1):
    from kvrelay.kernels.cuda.backend import TritonBackend
    from kvrelay.kernels.cuda.device import Device

    device = Device(program.settings.dtype, sm_count=sm_count)
    device.tile = lambda kind, tiles: tiles[min(candidate, len(tiles) - 1)]
    backend = TritonBackend(program, device, max_sequences=3)
    for pages in backend.pages:
        pages.fill_(NAN_BYTE)
    return backend


class Stream:
    """One sequence of random tokens, on scattered pages that no other index has."""

    def __init__(self, program, index=0, seed=0):
        pages = range(1 + index, POOL_PAGES, 3)
        self._pages = random.Random(index).sample(pages, len(pages))
        self._tokens = random.Random(seed).choices(range(100), k=LENGTH)
        self._groups = program.layout.groups
        self._computed = 0

    def take(self, count, is_reply):
        from kvrelay.kernels.cuda.backend import DummySegment

        start = self._computed
        self._computed += count
        first_page = self._groups[0].first_page(start)
        last_page = (self._computed - 1) // PAGE_TOKENS
        table = [NAN_PAGE] * first_page + self._pages[first_page : last_page + 1] + [NAN_PAGE] * 8
        tables = [table] * len(self._groups)
        return DummySegment(start, self._tokens[start : self._computed], tables, count, is_reply)


def run_alone(backend, program, chunks=(PROMPT,), replies=(1,) * REPLY):
    stream = Stream(program)
    steps = [stream.take(count, is_reply=False) for count in chunks]
    steps += [stream.take(count, is_reply=True) for count in replies]
    return np.concatenate([backend.forward([segment]) for segment in steps])


@functools.cache
def plain_run(case):
    program = program_of(case)
    return run_alone(backend_of(program), program)


def assert_same_bits(got, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(got.view(np.uint32), expected.view(np.uint32))


def check_against_the_reference(case):
    from kvrelay.kernels.reference.backend import ReferenceBackend

    program = program_of(case)
    expected = run_alone(ReferenceBackend(program), program)
    errors = np.linalg.norm(plain_run(case) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 4e-3


def check_chunks_and_drafts(case):
    program = program_of(case)
    got = run_alone(backend_of(program), program, chunks=(1, 126, 1, 13, 118, 11), replies=(3, 2))
    assert_same_bits(got, plain_run(case))


def check_a_batch(case):
    program = program_of(case)
    backend = backend_of(program, sm_count=7)
    before = Stream(program, index=0, seed=1)
    stream = Stream(program, index=1)
    after = Stream(program, index=2, seed=2)
    first = backend.forward(
        [before.take(37, False), stream.take(PROMPT, False), after.take(3, False)]
    )
    second = backend.forward([before.take(2, True), stream.take(REPLY, True), after.take(9, False)])
    got = np.concatenate([first[37 : 37 + PROMPT], second[2 : 2 + REPLY]])
    assert_same_bits(got, plain_run(case))


def check_the_last_tiles(case):
    program = program_of(case)
    assert_same_bits(run_alone(backend_of(program, candidate=3), program), plain_run(case))


# Rounding may change a pick, so sparse attention meets the reference through its own probe.
@pytest.mark.parametrize("case", [case for case in CASES if "sparse" not in case])
def test_attention_agrees_with_the_reference(case):
    interpreted(check_against_the_reference, case)


@pytest.mark.parametrize("case", CASES)
def test_chunks_of_a_prompt_and_segments_of_a_reply_change_no_bit(case):
    interpreted(check_chunks_and_drafts, case)


@pytest.mark.parametrize("case", ["grouped heads", "window", "latent"])
def test_other_sequences_and_the_number_of_sms_change_no_bit(case):
    interpreted(check_a_batch, case)


@pytest.mark.parametrize("case", ["window", "chunks", "fp8", "latent"])
def test_a_tile_with_other_rows_changes_no_bit(case):
    # Stages mean nothing to the interpreter. The last tiles are the ones with other rows.
    interpreted(check_the_last_tiles, case)


def check_small_budgets(case):
    from kvrelay.kernels.cuda import attention_sizes

    expected = plain_run(case)
    with mock.patch.multiple(
        attention_sizes,
        _EXPANSION_BUDGET_BYTES=1,
        _INDEX_BUDGET_BYTES=30 * LENGTH,  # room for three rows
        MAX_DECODE_SLICE_ROWS=2,
    ):
        program = program_of(case)
        got = run_alone(backend_of(program), program, chunks=(100, 170), replies=(REPLY,))
        assert_same_bits(got, expected)
        check_a_batch(case)


@pytest.mark.parametrize("case", ["chunks", "latent", "sparse latent, fp8"])
def test_many_passes_and_slices_give_the_bits_of_one(case):
    interpreted(check_small_budgets, case)


def check_a_long_context():
    from kvrelay.kernels.cuda import attention_sizes
    from kvrelay.kernels.cuda.backend import DummySegment
    from kvrelay.kernels.cuda.probe import Probe, random_input

    position = 9000
    x = random_input("x", 3 * 16)
    probe = Probe(ops.Attention(x, heads=1, kv_heads=1, head_dim=16, rope=None))
    program = probe.program("float16")
    settings = replace(program.settings, pages=(POOL_PAGES,), max_positions=position + 1)
    # With no more than 32 splits, they are longer than usual, and more than one step of the merge.
    with mock.patch.object(attention_sizes, "_MAX_SPLITS_RANGE", (32, 32)):
        backend = backend_of(replace(program, settings=settings))
    cache = backend.pages[0].view(torch.float16).view(-1, 2, PAGE_TOKENS, 16)
    cache.normal_(generator=torch.Generator().manual_seed(0))
    table = list(range(1, POOL_PAGES))

    [got] = backend.forward([DummySegment(position, [7], [table], 1, True)])

    query = torch.from_numpy(probe.source.floats(x.table)[7, :16])
    keys, values = cache[table].transpose(0, 1).flatten(1, 2)[:, : position + 1].float()
    expected = (keys @ query / 4).softmax(0) @ values
    assert np.linalg.norm(got - expected.numpy()) < 4e-3 * expected.norm()


def test_the_many_splits_of_a_long_context_add_up():
    interpreted(check_a_long_context)
