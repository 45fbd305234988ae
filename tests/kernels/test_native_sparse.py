"""The native kernels' indexer and sparse attention."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.graph.graph import Graph
from kvrelay.kernels.choice import REFERENCE
from support.forward import NATIVE_HERE, Segment
from support.small_graphs import (
    RandomWeights,
    assert_close,
    open_graph,
    random_inputs,
    run_sequences,
)

TOP_K = 21  # Position 21 lies inside a page.
TOKENS = 400
# These chunks end just before top_k, straddle it, and end in single tokens with many keys.
CUTS = [5, 19, 24, 25, 190, 191, 380, 398, 399, TOKENS]
FORMATS = [("float32", "float32"), ("bfloat16", "bfloat16"), ("bfloat16", "fp8")]

on_native_kernels = pytest.mark.parametrize("kernels", NATIVE_HERE)


def rope(count):
    return ops.Rope(tuple(1e4 ** (-i / count) for i in range(count)))


def indexer(heads=7, head_dim=24, rotary_dim=8, top_k=TOP_K):
    return ops.Indexer(
        ops.Input("index queries", heads * head_dim),
        key=ops.Input("index key", head_dim),
        head_weights=ops.Input("head weights", heads),
        heads=heads,
        head_dim=head_dim,
        rope=rope(rotary_dim // 2),
        key_norm=ops.LayerNorm(
            ops.Weight("key weight", (head_dim,)), ops.Weight("key bias", (head_dim,)), eps=1e-6
        ),
        top_k=top_k,
    )


def attention(selection, name="first", heads=18, nope_dim=12, latent_dim=36, rotary_dim=8):
    return ops.LatentAttention(
        ops.Input(f"{name} queries", heads * (nope_dim + rotary_dim)),
        latent=ops.Input(f"{name} latent", latent_dim + rotary_dim),
        heads=heads,
        qk_nope_head_dim=nope_dim,
        value_dim=nope_dim,
        latent_dim=latent_dim,
        rope=rope(rotary_dim // 2),
        norm=ops.Norm(ops.Weight(f"{name} norm", (latent_dim,)), eps=1e-6),
        kv_b_proj=ops.Weight(f"{name} kv_b_proj", (heads * 2 * nope_dim, latent_dim)),
        scale=(nope_dim + rotary_dim) ** -0.5,
        kv_scales=ops.KvScales(name, range(1), 1),
        selection=selection,
    )


def two_layers_with_one_indexer(top_k):
    selection = indexer(top_k=top_k)
    return Graph(ops.Add(attention(selection), attention(selection, "second")))


def picks_of(kernels, node, inputs, **options):
    """Returns the positions that each token from top_k on picks, in rising order."""
    (rows,) = run_sequences(kernels, Graph(node), [inputs], **options)
    picks = np.sort(rows) if kernels == REFERENCE else rows.view(np.int32)
    return picks[node.top_k :]


@functools.cache
def result_of(kernels, top_k, dtype, kv_dtype):
    graph = two_layers_with_one_indexer(top_k)
    inputs = random_inputs(graph, TOKENS)
    return run_sequences(kernels, graph, [inputs], dtype=dtype, kv_dtype=kv_dtype)[0]


@on_native_kernels
@pytest.mark.parametrize("kv_dtype", ["float32", "fp8"])
@pytest.mark.parametrize("top_k", [1, TOP_K, 301, TOKENS + 1])
def test_sparse_attention_agrees_with_the_reference(kernels, top_k, kv_dtype):
    expected = result_of(REFERENCE, top_k, "float32", kv_dtype)
    # Now and then a last bit decides how a number is rounded to FP8.
    tolerance = 0.02 if kv_dtype == "fp8" else 2e-5
    assert_close(result_of(kernels, top_k, "float32", kv_dtype), expected, tolerance)


@on_native_kernels
@pytest.mark.parametrize(("dtype", "kv_dtype"), FORMATS)
@pytest.mark.parametrize("top_k", [TOP_K, 301])
def test_a_token_has_the_same_bits_in_any_batch_and_chunk(kernels, top_k, dtype, kv_dtype):
    graph = two_layers_with_one_indexer(top_k)
    sequences = [random_inputs(graph, 90, seed=1), random_inputs(graph, TOKENS)]
    cuts = [[20, 21, 22, 88, 89, 90], CUTS]
    _, in_company = run_sequences(kernels, graph, sequences, cuts, dtype, kv_dtype, threads=3)
    assert in_company.tobytes() == result_of(kernels, top_k, dtype, kv_dtype).tobytes()


@on_native_kernels
@pytest.mark.parametrize(("dtype", "kv_dtype"), FORMATS)
def test_picking_the_first_positions_is_dense_attention_over_them(kernels, dtype, kv_dtype):
    """All scores are zero here. The last token then sees what dense attention at top_k - 1 sees."""
    top_k = 301
    sparse = replace(attention(indexer(top_k=top_k)), rope=ops.Rope((0.0,) * 4))
    inputs = random_inputs(Graph(sparse), TOKENS)
    inputs["head weights"][:] = 0
    inputs["first queries"][-1] = inputs["first queries"][top_k - 1]
    formats = {"dtype": dtype, "kv_dtype": kv_dtype}
    (got,) = run_sequences(kernels, Graph(sparse), [inputs], **formats)
    (dense,) = run_sequences(kernels, Graph(replace(sparse, selection=None)), [inputs], **formats)
    assert got[:top_k].tobytes() == dense[:top_k].tobytes()
    assert got[-1].tobytes() == dense[top_k - 1].tobytes()


@on_native_kernels
@pytest.mark.parametrize("kv_dtype", ["bfloat16", "fp8"])
def test_picks_in_bfloat16_are_nearly_those_in_float32(kernels, kv_dtype):
    node = indexer()
    inputs = random_inputs(Graph(node), TOKENS)
    expected = picks_of(REFERENCE, node, inputs, kv_dtype=kv_dtype)
    got = picks_of(kernels, node, inputs, dtype="bfloat16", kv_dtype=kv_dtype)
    in_common = [len(np.intersect1d(*rows)) for rows in zip(got, expected, strict=True)]
    assert min(in_common) >= TOP_K - 2


@on_native_kernels
@pytest.mark.parametrize("threads", [1, 3])
def test_among_equal_scores_the_lower_position_wins(kernels, threads):
    """There are only five different keys, and zeros of both signs among the heads' weights."""
    node = replace(indexer(), rope=ops.Rope((0.0,)))
    inputs = random_inputs(Graph(node), TOKENS)
    generator = np.random.default_rng(0)
    inputs["index key"] = inputs["index key"][generator.integers(5, size=TOKENS)]
    inputs["head weights"] = generator.choice(np.float32([-1, -0.0, 0, 0, 1]), (TOKENS, node.heads))
    inputs["head weights"][-2] = -0.0
    got = picks_of(kernels, node, inputs, cuts=[CUTS], threads=threads)
    np.testing.assert_array_equal(got, picks_of(REFERENCE, node, inputs))
    np.testing.assert_array_equal(got[-2], np.arange(TOP_K))


@on_native_kernels
@pytest.mark.parametrize("name", ["index queries", "index key", "head weights"])
@pytest.mark.parametrize("bad_value", [np.nan, np.inf, -np.inf])
def test_scores_that_are_not_finite_still_give_valid_picks(kernels, name, bad_value):
    node = indexer()
    inputs = random_inputs(Graph(node), TOKENS)
    inputs[name][1::2, 0] = bad_value
    picks = picks_of(kernels, node, inputs)
    assert (np.diff(picks) > 0).all()
    assert (picks[:, 0] >= 0).all()
    assert (picks[:, -1] <= np.arange(TOP_K, TOKENS)).all()
    np.testing.assert_array_equal(picks_of(kernels, node, inputs, cuts=[CUTS], threads=3), picks)


@on_native_kernels
def test_attention_reads_no_latent_that_was_not_picked(kernels):
    graph = Graph(attention(indexer()))
    inputs = random_inputs(graph, TOKENS)
    (expected,) = run_sequences(kernels, graph, [inputs])
    selection = graph.logits.selection
    last_picks = picks_of(kernels, selection, inputs)[-1]
    inputs["first latent"][np.setdiff1d(np.arange(TOKENS), last_picks)] = np.nan
    (got,) = run_sequences(kernels, graph, [inputs])
    assert got[-1].tobytes() == expected[-1].tobytes()


def test_deepseeks_widths_agree_with_the_reference():
    selection = indexer(heads=64, head_dim=128, rotary_dim=64, top_k=256)
    graph = Graph(attention(selection, heads=2, nope_dim=128, latent_dim=512, rotary_dim=64))
    inputs = random_inputs(graph, TOKENS)
    (expected,) = run_sequences(REFERENCE, graph, [inputs])
    (got,) = run_sequences(NATIVE_HERE[0], graph, [inputs], [CUTS], threads=2)
    assert_close(got, expected, 1e-4)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_best_keys_are_found_among_a_million(threads):
    """The page table repeats a page of poor keys, except where a page of good keys stands."""
    top_k = 2048
    num_pages = (1 << 20) // PAGE_TOKENS
    node = replace(indexer(heads=1, head_dim=16, top_k=top_k), rope=ops.Rope((0.0,)))
    weights = RandomWeights({"key weight": np.ones(16), "key bias": np.zeros(16)})
    backend = open_graph(
        NATIVE_HERE[0], Graph(node), pages=3, positions=1 << 20, threads=threads, weights=weights
    )
    poor_page, good_page, last_page = 1, 2, 3
    query = np.tile(np.float32([1, -1]), (PAGE_TOKENS, 8))

    def run_page(index, table, key):
        batch = [Segment(index * PAGE_TOKENS, [0] * PAGE_TOKENS, [table])]
        inputs = {"index queries": query, "index key": key, "head weights": query[:, :1]}
        return backend.forward(batch, inputs).view(np.int32)

    run_page(0, [poor_page], -query)
    run_page(0, [good_page], query)
    good_indices = np.random.default_rng(0).choice(num_pages - 1, top_k // PAGE_TOKENS, False)
    table = np.full(num_pages, poor_page)
    table[good_indices] = good_page
    table[-1] = last_page
    expected = np.flatnonzero(np.repeat(table == good_page, PAGE_TOKENS))
    assert (run_page(num_pages - 1, table.tolist(), -query) == expected).all()
