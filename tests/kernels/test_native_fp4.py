"""NVFP4 and MXFP4 weights on the native kernels, against their dequantized values."""

from dataclasses import replace

import numpy as np
import pytest

from kvrelay.graph import ops
from kvrelay.graph.floats import FP8_LEVELS
from kvrelay.graph.graph import Graph
from kvrelay.graph.weights import ROW_CHUNK_UNIT, Codec, Encoding, Quantized
from kvrelay.kernels.choice import REFERENCE
from kvrelay.kernels.cpu import sizes
from support.forward import NATIVE_HERE
from support.small_graphs import (
    RandomWeights,
    assert_close,
    generator_for,
    open_graph,
    random_inputs,
    run_sequences,
)

TOKENS = 40
WIDTH = 600  # Its last group is short, and many rows decode it in several passes.
HIDDEN = 136
X = ops.Input("x", WIDTH)
NVFP4 = Encoding(Codec.NVFP4, group=16)
MXFP4 = Encoding(Codec.MXFP4, group=32)
ENCODINGS = {
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
    "a shard that cuts groups": replace(MXFP4, group=8),
    "a shard within one group": replace(NVFP4, group=WIDTH),
}
EVERY_SCALE = {
    Codec.NVFP4: FP8_LEVELS[:0x7F],  # from zero, through the subnormals, to 448
    Codec.MXFP4: np.exp2(np.arange(-125, 126)).astype(np.float32),
}

on_native_kernels = pytest.mark.parametrize("kernels", NATIVE_HERE)


class Fp4Weights(RandomWeights):
    """Every matrix has random codes, and for NVFP4 a tensor scale of its own."""

    def __init__(self, encoding, scales=None):
        super().__init__()
        self._encoding = encoding
        self._scales = scales

    def encoding(self, weight):
        return self._encoding

    def row_chunks(self, weight):
        whole = self._matrix(weight)
        for start in range(0, len(whole), 2 * ROW_CHUNK_UNIT):
            rows = slice(start, start + 2 * ROW_CHUNK_UNIT)
            yield replace(
                whole, codes=whole.codes[rows], scales=whole.scales[rows], zeros=whole.zeros[rows]
            )

    def floats(self, weight):
        return self._matrix(weight).values() if len(weight.shape) == 2 else super().floats(weight)

    def _matrix(self, weight):
        generator = generator_for(weight.name)
        outputs, inputs = weight.shape
        shape = (outputs, self._encoding.groups(inputs))
        if self._encoding.codec is Codec.NVFP4:
            scales = generator.choice(EVERY_SCALE[Codec.NVFP4], shape)
            tensor_scale = generator.uniform(5e-5, 2e-4)
        else:
            scales = np.exp2(generator.integers(-9, -5, shape)).astype(np.float32)
            tensor_scale = 1.0
        if self._scales is not None:
            scales[:] = self._scales[:, None]
        codes = generator.integers(16, size=weight.shape, dtype=np.uint8)
        return Quantized(self._encoding, codes, scales, np.zeros(shape, np.uint8), tensor_scale)


def projection(name, outputs, inputs=WIDTH):
    return ops.Projection(
        ops.Weight(name, (outputs, inputs)), ops.Weight(f"{name} bias", (outputs,))
    )


def expert(index):
    gate = projection(f"gate {index}", HIDDEN)
    up = projection(f"up {index}", HIDDEN)
    down = projection(f"down {index}", WIDTH, HIDDEN)
    return ops.Expert(gate.weight, up.weight, down.weight, gate.bias, up.bias, down.bias)


NODES = {
    "linear": ops.Linear(X, (projection("q", 200), projection("k", 40), projection("v", 40))),
    "swiglu": ops.SwiGlu(X, projection("gate", HIDDEN), projection("up", HIDDEN)),
    "experts": ops.Experts(
        X, ops.Input("logits", 3), ops.Routing(2, "softmax"), tuple(map(expert, range(3)))
    ),
}


@on_native_kernels
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", NODES)
def test_fp4_agrees_with_the_reference_and_keeps_its_bits_in_any_batch(kernels, name, encoding):
    graph = Graph(NODES[name])
    sequences = [random_inputs(graph, TOKENS)]
    weights = Fp4Weights(ENCODINGS[encoding])
    (expected,) = run_sequences(REFERENCE, graph, sequences, weights=weights)
    chunks_of_every_height = [[1, 3, 6, 10, 15, 21, 28, TOKENS]]
    for dtype, tolerance in (("float32", 1e-5), ("bfloat16", 0.02)):
        (whole,) = run_sequences(kernels, graph, sequences, dtype=dtype, weights=weights)
        assert_close(whole, expected, tolerance)
        (chunked,) = run_sequences(
            kernels, graph, sequences, chunks_of_every_height, dtype, threads=3, weights=weights
        )
        assert chunked.tobytes() == whole.tobytes()


@on_native_kernels
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("encoding", [NVFP4, MXFP4], ids=["nvfp4", "mxfp4"])
def test_every_code_and_scale_is_decoded_exactly(kernels, encoding, dtype):
    scales = EVERY_SCALE[encoding.codec]
    matrix = ops.Weight("matrix", (len(scales), 64))
    graph = Graph(ops.Linear(ops.Input("x", 64), (ops.Projection(matrix),)))
    weights = Fp4Weights(encoding, scales)
    identity = {"x": np.eye(64, dtype=np.float32)}
    (got,) = run_sequences(kernels, graph, [identity], [[1, 64]], dtype, weights=weights)
    # Only the product with NVFP4's tensor scale is rounded.
    np.testing.assert_allclose(got.T, weights.floats(matrix), rtol=2e-7, atol=0)


@pytest.mark.parametrize(("encoding", "bits"), [(NVFP4, 4.5), (MXFP4, 4.25)])
def test_a_matrix_takes_four_bits_a_code_and_one_byte_a_scale(encoding, bits):
    matrix = ops.Weight("matrix", (128, 2880))
    graph = Graph(ops.Linear(ops.Input("x", 2880), (ops.Projection(matrix),)))
    weights = Fp4Weights(encoding)
    backend = open_graph(NATIVE_HERE[0], graph, pages=1, positions=1, weights=weights)
    assert backend.weight_bytes == 128 * 2880 * bits / 8
    assert backend.weight_bytes == sizes.weight_bytes(graph, weights.encoding, "float32")
