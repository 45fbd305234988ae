"""The native kernels' ops, each with its options, against the reference back end."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from kvrelay.graph import ops
from kvrelay.graph.graph import Graph
from kvrelay.kernels.choice import REFERENCE
from support.forward import NATIVE_HERE
from support.small_graphs import RandomWeights, assert_close, random_inputs, run_sequences

TOKENS = 70
WIDTH = 77  # no multiple of a vector
HIDDEN = 90  # more than one panel of a matrix
EXPERTS = 6
X = ops.Input("x", WIDTH)
Y = ops.Input("y", WIDTH)
CLAMPED = ops.Glu("clamped", alpha=1.702, limit=0.9)

on_native_kernels = pytest.mark.parametrize("kernels", NATIVE_HERE)


def weight(name, *shape):
    return ops.Weight(name, shape)


def norm(name, width):
    return ops.Norm(weight(name, width), eps=1e-6)


def rope(count, zeros=0, base=1e4):
    return ops.Rope(tuple(base ** (-i / count) for i in range(count)) + (0.0,) * zeros)


def swiglu(glu):
    gate = ops.Projection(weight("gate", HIDDEN, WIDTH), weight("gate bias", HIDDEN))
    return ops.SwiGlu(X, gate, ops.Projection(weight("up", HIDDEN, WIDTH)), glu)


def expert(index, biases):
    shapes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    matrices = {name: weight(f"{name} {index}", *shape) for name, shape in shapes.items()}
    vectors = {f"{name}_bias": weight(f"{name} bias {index}", shapes[name][0]) for name in biases}
    return ops.Expert(**matrices, **vectors)


def experts(glu, biases=(), held=range(EXPERTS), expert_scales=None):
    routing = ops.Routing(top_k=3, score="softmax", normalize=True, expert_scales=expert_scales)
    return ops.Experts(
        X,
        logits=ops.Input("logits", EXPERTS),
        routing=routing,
        experts=tuple(expert(index, biases) for index in held),
        first_expert=held.start,
        residual=Y,
        glu=glu,
    )


def attention(name="qkv", head_dim=20, **options):
    options.setdefault("rope", rope(head_dim // 2))
    qkv = ops.Input(name, (6 + 2 * 2) * head_dim)
    return ops.Attention(qkv, heads=6, kv_heads=2, head_dim=head_dim, **options)


def attention_with_shared_kv():
    """A layer with its own cache lies between the layer that writes and the one that reads."""
    scales = ops.KvScales("writer", range(2), 2)
    writer = attention(window=24, kv_scales=scales)
    widen = ops.Projection(weight("qkv", writer.x.width, 6 * 20))
    between = replace(writer, x=ops.Linear(writer, (widen,)))
    return replace(writer, x=between, kv_from=writer, q_norm=norm("q", 20))


def section_norm():
    """Norms as the first of three ranks would, if the others' sums were half of its own."""
    sums = ops.Scale(ops.SumSquares(X, (37, 21)), 2)
    return ops.SectionNorm(X, sums, (norm("q", 37), norm("k", 21)), ranks=3)


def two_embeddings():
    first = ops.Embed(weight("first", TOKENS, WIDTH))
    second = ops.Embed(weight("second", TOKENS, 3 * WIDTH))
    return ops.Concat(((ops.Add(first, X), range(WIDTH)), (second, range(WIDTH, 2 * WIDTH))))


def latent_attention_of_glm5():
    return ops.LatentAttention(
        ops.Input("queries", 3 * (192 + 64)),
        latent=ops.Input("latent", 512 + 64),
        heads=3,
        qk_nope_head_dim=192,
        value_dim=256,
        latent_dim=512,
        rope=rope(32),
        norm=norm("latent", 512),
        kv_b_proj=weight("kv_b_proj", 3 * (192 + 256), 512),
        scale=256**-0.5,
    )


def delta_net():
    channels = 2 * 12 + 2 * 10
    return ops.DeltaNet(
        ops.Input("x", 3 * channels + 6 * 10 + 2 * 6),
        key_heads=3,
        value_heads_per_key=2,
        key_dim=12,
        value_dim=10,
        convolution=weight("convolution", 3 * channels, 1, 4),
        log_rate=weight("log rate", 6),
        decay_bias=weight("decay bias", 6),
        norm=norm("norm", 10),
    )


NODES = {
    "concat": ops.Concat(((X, range(3, 40)), (Y, range(WIDTH)), (X, range(76, 77)), (X, range(5)))),
    "scale by a weight": ops.Scale(X, 0.3, weight("scalar", 1)),
    "soft cap": ops.SoftCap(ops.Scale(X, 20), cap=30),
    "sums of squares": ops.SumSquares(X, (37, 1, 21)),
    "section norm": section_norm(),
    "two embeddings": two_embeddings(),
    "geglu": swiglu(ops.GEGLU),
    "clamped glu": swiglu(CLAMPED),
    "experts with biases": experts(CLAMPED, biases=("gate", "up", "down")),
    "experts without the down bias": experts(CLAMPED, biases=("gate", "up")),
    "some experts, with scales": experts(
        ops.GEGLU, held=range(2, 5), expert_scales=weight("scales", EXPERTS)
    ),
    "delta net": delta_net(),
    "temperature from 0": attention(temperature=ops.Temperature(step=8, gain=0.5, shift=0)),
    "temperature from 1": attention(temperature=ops.Temperature(step=8, gain=0.5, shift=1)),
    "sinks": attention(sinks=weight("sinks", 6), window=9),
    "value norm": attention(v_norm=norm("v", 20), k_norm=norm("k", 20)),
    "value norm without a weight": attention(v_norm=ops.Norm(None, eps=1e-6)),
    "shared kv": attention_with_shared_kv(),
    "heads of 512, partly rotated": attention(head_dim=512, rope=rope(64, zeros=192)),
    "two ropes": ops.Add(attention("a", window=20), attention("b", rope=rope(4, base=1e6))),
    "latent attention of GLM-5": latent_attention_of_glm5(),
}
GRAPHS = {name: Graph(node) for name, node in NODES.items()}


def result_of(kernels, name, **options):
    graph = GRAPHS[name]
    return run_sequences(kernels, graph, [random_inputs(graph, TOKENS)], **options)[0]


reference_result_of = functools.cache(functools.partial(result_of, REFERENCE))


@on_native_kernels
@pytest.mark.parametrize("name", GRAPHS)
def test_an_op_agrees_with_the_reference(kernels, name):
    expected = reference_result_of(name)
    assert_close(result_of(kernels, name), expected, 2e-5)
    assert_close(result_of(kernels, name, dtype="bfloat16"), expected, 0.03)


@on_native_kernels
@pytest.mark.parametrize("name", ["sinks", "value norm", "shared kv"])
def test_attention_over_an_fp8_cache_agrees_with_the_reference(kernels, name):
    expected = reference_result_of(name, kv_dtype="fp8")
    assert_close(result_of(kernels, name, kv_dtype="fp8"), expected, 2e-5)


@on_native_kernels
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", GRAPHS)
def test_an_op_gives_a_token_the_same_bits_in_any_batch_and_chunk(kernels, dtype, name):
    graph = GRAPHS[name]
    sequences = [random_inputs(graph, 30, seed=1), random_inputs(graph, TOKENS)]
    cuts = [[7, 8, 30], [1, 17, 18, 19, 51, TOKENS]]
    _, in_company = run_sequences(kernels, graph, sequences, cuts, dtype, threads=3)
    assert in_company.tobytes() == result_of(kernels, name, dtype=dtype).tobytes()


@on_native_kernels
def test_a_sink_far_from_the_scores_takes_all_of_the_softmax_or_none(kernels):
    sinks = RandomWeights({"sinks": [-np.inf, -1e4, -100, 30, 100, 1e4]})
    expected = result_of(REFERENCE, "sinks", weights=sinks)
    assert_close(result_of(kernels, "sinks", weights=sinks), expected, 2e-5)
