"""Single ops against torch, named inputs and outputs, and how a graph checks its nodes."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import CacheLayout, KvGroup
from kvrelay.graph.graph import Graph
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.choice import REFERENCE, open_backend
from kvrelay.models.registry import describe_model
from support.forward import NATIVE_HERE, Segment, program_for
from support.tiny import load_oracle, random_ids

WIDTH = 77  # no multiple of a vector
ROWS = 70  # enough for several threads
X = ops.Input("x", WIDTH)
Y = ops.Input("y", WIDTH)

on_cpu_back_ends = pytest.mark.parametrize("kernels", [REFERENCE, *NATIVE_HERE])


def open_graph(kernels, graph, threads=1, ranks=None):
    """Opens a graph that has no weights."""
    layout = CacheLayout.of(graph)
    settings = Settings(
        dtype="float32",
        kv_dtype="float32",
        pages=(8,) * len(layout.groups),
        max_positions=ROWS,
        max_tokens=ROWS,
        threads=threads,
    )
    return open_backend(kernels, Program(graph, layout, NoWeights(), settings, ranks))


class NoWeights:
    def encoding(self, weight):
        raise AssertionError(f"{weight} was not expected")


def step_of(num_rows, wanted_rows=1, tables=()):
    return [Segment(start=0, tokens=[0] * num_rows, tables=tables, wanted_rows=wanted_rows)]


def random_rows(seed, width=WIDTH):
    return np.random.default_rng(seed).standard_normal((ROWS, width), np.float32)


def rows_of_every_size(seed):
    """Returns values from 1e-6 to 1e3 in size, so that activations meet both of their extremes."""
    sizes = np.logspace(-6, 3, ROWS, dtype=np.float32)
    return random_rows(seed) * sizes[:, None]


ELEMENTWISE = {
    "add": (ops.Add(X, Y), torch.add),
    "add to itself": (ops.Add(X, X), lambda x: x + x),
    "multiply": (ops.Multiply(X, Y), torch.mul),
    "scale": (ops.Scale(X, -0.22), lambda x: x * -0.22),
    "silu": (ops.Activation(X, "silu"), functional.silu),
    "gelu": (ops.Activation(X, "gelu"), functional.gelu),
    "gelu_tanh": (
        ops.Activation(X, "gelu_tanh"),
        functools.partial(functional.gelu, approximate="tanh"),
    ),
    "tanh": (ops.Activation(X, "tanh"), torch.tanh),
    "sigmoid": (ops.Activation(X, "sigmoid"), torch.sigmoid),
}


def inputs_for(graph):
    return {name: rows_of_every_size(seed) for seed, name in enumerate(sorted(graph.inputs))}


@on_cpu_back_ends
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_op_agrees_with_torch_in_float64(kernels, name):
    node, oracle = ELEMENTWISE[name]
    graph = Graph(node)
    inputs = inputs_for(graph)
    expected = oracle(*(torch.from_numpy(rows).double() for rows in inputs.values())).numpy()
    got = open_graph(kernels, graph).forward(step_of(ROWS), inputs)
    # Where an activation tends to zero, its error is a share of the input and not of the result.
    allowed = 2e-6 * np.abs(expected) + 5e-7 * np.minimum(np.abs(inputs["x"]), 4)
    assert (np.abs(got - expected) <= allowed).all()


def test_every_activation_is_compared_with_torch():
    assert set(ops.ACTIVATION_KINDS) <= ELEMENTWISE.keys()


@on_cpu_back_ends
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_op_gives_a_row_the_same_bits_in_any_batch(kernels, name):
    graph = Graph(ELEMENTWISE[name][0])
    inputs = inputs_for(graph)
    threads = 1 if kernels == REFERENCE else 2
    together = open_graph(kernels, graph, threads).forward(step_of(ROWS), inputs).copy()
    backend = open_graph(kernels, graph)
    for row in range(ROWS):
        one_row = {name: rows[row : row + 1] for name, rows in inputs.items()}
        assert backend.forward(step_of(1), one_row).tobytes() == together[row].tobytes()


@on_cpu_back_ends
@pytest.mark.parametrize("scale", [None, 0.9])
def test_attention_scales_its_scores_and_computes_every_row_that_is_read(kernels, scale):
    qkv = ops.Input("qkv", 3 * 2 * 20)
    attention = ops.Attention(qkv, heads=2, kv_heads=2, head_dim=20, rope=None, scale=scale)
    backend = open_graph(kernels, Graph(ops.SampledRows(attention), {"all rows": attention}))
    rows = random_rows(0, qkv.width)
    last_row = backend.forward(step_of(ROWS, tables=[[1, 2, 3, 4, 5]]), {"qkv": rows})

    q, k, v = torch.from_numpy(rows).view(ROWS, 3, 2, 20).permute(1, 2, 0, 3)
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    expected = heads.transpose(0, 1).flatten(1)
    np.testing.assert_allclose(backend.output("all rows"), expected, atol=2e-5)
    np.testing.assert_allclose(last_row, expected[-1:], atol=2e-5)


@on_cpu_back_ends
def test_named_outputs_and_logits_outlast_the_ops_that_follow_them(kernels):
    doubled = ops.Scale(X, 2)
    logits = ops.Add(ops.Scale(ops.Scale(doubled, 2), 2), Y)
    after_logits = ops.Scale(ops.Scale(ops.Scale(logits, 2), 2), 2)
    outputs = {"doubled": doubled, "sampled": ops.SampledRows(after_logits), "y": Y}
    backend = open_graph(kernels, Graph(logits, outputs))
    for seed in (0, 2):
        x = random_rows(seed)
        y = random_rows(seed + 1)
        got = backend.forward(step_of(ROWS, wanted_rows=3), {"x": x, "y": y})
        np.testing.assert_array_equal(got, 8 * x + y)
        np.testing.assert_array_equal(backend.output("doubled"), 2 * x)
        np.testing.assert_array_equal(backend.output("sampled"), 8 * (8 * x + y)[-3:])
        np.testing.assert_array_equal(backend.output("y"), y)


@on_cpu_back_ends
def test_one_graph_hands_its_hidden_states_to_another(tiny, kernels):
    tokens = random_ids(20, 0)
    model = describe_model(tiny("llama"))
    program = program_for(model, "float32", threads=1)
    lm_head = model.graph.logits
    batch = [Segment(start=0, tokens=tokens, tables=[[1, 2]], wanted_rows=len(tokens))]

    body = open_backend(kernels, replace(program, graph=Graph(lm_head, {"hidden": lm_head.x})))
    logits = body.forward(batch)
    oracle = load_oracle(tiny("llama")).model
    expected = oracle(torch.tensor([tokens])).last_hidden_state[0]
    np.testing.assert_allclose(body.output("hidden"), expected, atol=1e-4)

    head_graph = Graph(replace(lm_head, x=ops.Input("hidden", expected.shape[1])))
    head = open_backend(kernels, replace(program, graph=head_graph))
    assert head.forward(batch, {"hidden": body.output("hidden")}).tobytes() == logits.tobytes()


@on_cpu_back_ends
def test_inputs_that_the_graph_does_not_have_are_refused(kernels):
    backend = open_graph(kernels, Graph(ops.Scale(X, 2)))
    rows = random_rows(0)
    with pytest.raises(ValueError, match=r"inputs are \['x'\], not \[\]"):
        backend.forward(step_of(ROWS))
    with pytest.raises(ValueError, match=r"inputs are \['x'\], not \['x', 'y'\]"):
        backend.forward(step_of(ROWS), {"x": rows, "y": rows})
    with pytest.raises(ValueError, match=r"'x' has the shape \(1, 77\), not \(70, 77\)"):
        backend.forward(step_of(ROWS), {"x": rows[:1]})


class ThreadRank:
    """One of several ranks that run as threads of this process."""

    def __init__(self, rank, shared_rows, barrier):
        self._rank = rank
        self._shared_rows = shared_rows
        self._barrier = barrier

    def all_reduce(self, rows):
        np.asarray(rows)[:] = sum(self._exchange(rows))

    def all_gather(self, rows, widths):
        return torch.from_numpy(np.concatenate(self._exchange(rows), axis=1))

    def _exchange(self, rows):
        self._shared_rows[self._rank] = np.asarray(rows).copy()
        self._barrier.wait()
        everyones = list(self._shared_rows)
        self._barrier.wait()
        return everyones


@on_cpu_back_ends
def test_collectives_can_stand_anywhere_and_spare_their_inputs(kernels):
    doubled = ops.Scale(X, 2)
    own_plus_total = ops.Add(doubled, ops.AllReduce(doubled))
    graph = Graph(ops.Scale(ops.AllGather(own_plus_total, (WIDTH, WIDTH)), 0.5))
    inputs = [random_rows(0), random_rows(1)]
    shared_rows = [None, None]
    barrier = threading.Barrier(2, timeout=60)

    def run(rank):
        backend = open_graph(kernels, graph, ranks=ThreadRank(rank, shared_rows, barrier))
        return backend.forward(step_of(ROWS), {"x": inputs[rank]}).copy()

    expected = np.concatenate([x + sum(inputs) for x in inputs], axis=1)
    with ThreadPoolExecutor(2) as threads:
        for got in threads.map(run, range(2)):
            np.testing.assert_array_equal(got, expected)


def test_a_new_op_states_all_that_the_graph_needs_to_know():
    @dataclass(frozen=True, eq=False)
    class Pooling(ops.Cached):
        gate: ops.Node
        table: ops.Weight

        @property
        def inputs(self):
            return (self.x, self.gate)

        def output_width(self, widths):
            return widths[self.x] + 1

        @property
        def weights(self):
            return (self.table,)

        @property
        def cache_spec(self):
            return KvGroup(layers=1, heads=3, head_dim=5)

    table = ops.Weight("table", (4, 6))
    first = Pooling(X, Y, table)
    second = Pooling(first, Y, table)
    graph = Graph(second)
    assert set(graph.nodes) == {X, Y, first, second}
    assert graph.widths[second] == WIDTH + 2
    assert graph.parameters == 24
    assert CacheLayout.of(graph) == CacheLayout(
        groups=(KvGroup(layers=2, heads=3, head_dim=5),), places={first: (0, 0), second: (0, 1)}
    )


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (ops.Add(X, ops.Input("narrow", 5)), "Add must be equally wide, but x has 77 .* y has 5"),
        (ops.Multiply(X, ops.SampledRows(Y)), "Some inputs of Multiply have only the sampled rows"),
        (ops.SampledRows(ops.SampledRows(X)), "SampledRows needs a row for every token"),
        (ops.Attention(ops.SampledRows(X), 1, 1, 8, None), "Attention needs a row for every token"),
        (ops.Add(X, ops.Input("x", WIDTH)), "two inputs that are named 'x'"),
    ],
)
def test_nodes_that_do_not_fit_together_are_refused(node, message):
    with pytest.raises(ValueError, match=message):
        Graph(node)


def test_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match=r"no activation 'swish'\. There are: silu, gelu"):
        ops.Activation(X, "swish")
