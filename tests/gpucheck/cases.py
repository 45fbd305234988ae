"""A trial for every path through the kernels. Most sizes are no multiple of any tile."""

from dataclasses import replace

from kvrelay.graph import ops
from kvrelay.graph.graph import Graph
from kvrelay.graph.weights import Codec, Encoding
from kvrelay.kernels.cuda.probe import Noise, Probe, random_input


def _norm(name, width, eps=1e-5):
    return ops.Norm(ops.Weight(f"{name} gains", (width,)), eps, offset=0.25)


def _rope(pairs):
    return ops.Rope(tuple(500.0 ** (-i / pairs) for i in range(pairs)), magnitude=1.1)


def _projection(name, outputs, inputs, bias=False):
    biases = ops.Weight(f"{name} bias", (outputs,)) if bias else None
    return ops.Projection(ops.Weight(name, (outputs, inputs)), biases)


def _matmul(codec, group, inputs=200, *, reordered=False):
    node = ops.Linear(random_input("x", inputs), (_projection("w", 70, inputs),))
    return Probe(node, Noise({"w": Encoding(codec, group)}, frozenset("w" if reordered else "")))


def _attention(heads, kv_heads, dim, pairs):
    x = random_input("x", (heads + 2 * kv_heads) * dim)
    return ops.Attention(x, heads, kv_heads, dim, _rope(pairs) if pairs else None)


def _latent(heads, dim, pairs):
    x, latent = random_input("x", heads * (20 + 2 * pairs)), random_input("c", dim + 2 * pairs)
    kv_b_proj = ops.Weight("expansion", (heads * (20 + 14), dim))
    rope, norm = _rope(pairs), _norm("c", dim)
    return ops.LatentAttention(x, latent, heads, 20, 14, dim, rope, norm, kv_b_proj, scale=0.2)


def _scaled(node, kv_heads):
    return replace(node, kv_scales=ops.KvScales("kv", range(kv_heads), kv_heads))


def _experts(routing, total, held):
    shapes = {"gate": (24, 72), "up": (24, 72), "down": (72, 24)}
    experts = tuple(
        ops.Expert(*(ops.Weight(f"{part} {e}", shape) for part, shape in shapes.items()))
        for e in held
    )
    inputs = random_input("x", 72), random_input("logits", total)
    return ops.Experts(*inputs, routing, experts, held.start, random_input("residual", 72))


def _delta_net(key_heads, fan, key_dim, value_dim):
    channels = 2 * key_dim + fan * value_dim
    return ops.DeltaNet(
        random_input("x", key_heads * (channels + fan * value_dim + 2 * fan)),
        *(key_heads, fan, key_dim, value_dim),
        ops.Weight("convolution", (key_heads * channels, 1, 4)),
        ops.Weight("log_rate", (key_heads * fan,)),
        ops.Weight("decay_bias", (key_heads * fan,)),
        _norm("y", value_dim),
    )


_X = random_input("x", 72)
_MIXED = tuple(_projection(name, 21, 72, bias=name != "b") for name in "abcd")
_INT4, _INT8 = Encoding(Codec.INT4, 32), Encoding(Codec.INT8, 72)
_GROUPED = ops.Routing(
    3, "sigmoid", ops.Weight("bias", (12,)), 4, 2, group_rank=2, normalize=True, scale=2.5
)

CASES = {
    "embedding, a run of rows": Probe(ops.Embed(ops.Weight("input", (300, 72), (range(50, 150),)))),
    "rms norm": Probe(ops.RmsNorm(_X, _norm("x", 72))),
    "gate": Probe(ops.Gate(_X, random_input("gate", 1))),
    "swiglu": Probe(ops.SwiGlu(_X, *_MIXED[:2])),
    "dense product": Probe(ops.Linear(_X, _MIXED, random_input("residual", 84))),
    "a residual that is read again": Probe(
        ops.Gate(ops.Linear(ops.RmsNorm(_X, _norm("x", 72)), (_projection("w", 72, 72),), _X), _X)
    ),
    "float32 product": Probe(
        ops.Linear(_X, (ops.Projection(ops.Weight("w", (21, 72), float32=True)),))
    ),
    "mixed product": Probe(
        ops.Linear(_X, _MIXED, random_input("residual", 84)),
        Noise({"a": _INT4, "b": _INT4, "d": _INT8}),
    ),
    "int4, groups of 32": _matmul(Codec.INT4, 32),
    "int4, groups of 128, reordered": _matmul(Codec.INT4, 128, 384, reordered=True),
    "int4 by row": _matmul(Codec.INT4, 101, 101),
    "int8, groups of 24": _matmul(Codec.INT8, 24),
    "int8 by row": _matmul(Codec.INT8, 200),
    "fp8, groups of 128": _matmul(Codec.FP8, 128),
    "fp8 by row": _matmul(Codec.FP8, 200),
    "nf4": _matmul(Codec.NF4, 64),
    "attention": Probe(_attention(6, 2, 24, 12)),
    "attention, wide heads": Probe(_attention(2, 1, 256, 32)),
    "attention, more heads than a tile": Probe(_attention(18, 1, 16, 8)),
    "attention, window and norms": Probe(
        replace(
            _attention(2, 2, 40, 6), window=37, q_norm=_norm("q", 40), k_norm=_norm("k", 40, 0.3)
        )
    ),
    "attention, chunks and temperature": Probe(
        replace(
            _attention(5, 1, 16, 0),
            chunk=69,
            k_norm=ops.Norm(None, 1e-5),
            temperature=ops.Temperature(20, 0.3),
        )
    ),
    "attention, fp8 KV": Probe(_scaled(_attention(2, 2, 128, 64), 2), fp8_kv=True),
    "latent attention": Probe(_latent(3, 40, 4)),
    "latent attention, full width, fp8 KV": Probe(_scaled(_latent(2, 512, 32), 1), fp8_kv=True),
    "experts, softmax": Probe(_experts(ops.Routing(2, "softmax"), 5, range(5))),
    "experts, weighed inputs": Probe(
        _experts(ops.Routing(1, "sigmoid", weigh_input=True), 3, range(3))
    ),
    "experts, groups, some held": Probe(_experts(_GROUPED, 12, range(4, 9))),
    "experts, stored differently": Probe(
        _experts(ops.Routing(2, "softmax", normalize=True), 3, range(3)),
        Noise(
            dict.fromkeys(["gate 0", "up 0", "gate 1", "up 1", "up 2"], _INT4)
            | {"down 1": Encoding(Codec.FP8, 24)},
            frozenset(["gate 0", "up 0", "gate 1", "up 1"]),
        ),
    ),
    "delta net": Probe(_delta_net(2, 2, 12, 20)),
    "delta net, wide heads": Probe(_delta_net(1, 1, 128, 48)),
}


def every_kind_of_layer():
    """The logits of a model that no family has."""
    x = random_input("x", 72)
    for name, layer in enumerate(
        [_attention(2, 1, 16, 8), _delta_net(1, 2, 12, 20), _latent(2, 40, 4)]
    ):
        normed = ops.RmsNorm(x, _norm(f"{name}", 72))
        inputs = {
            role: ops.Linear(normed, (_projection(f"{name} {role}", stand_in.table.shape[1], 72),))
            for role, stand_in in vars(layer).items()
            if isinstance(stand_in, ops.Embed)
        }
        output = _projection(f"{name} output", 72, Graph(layer).widths[layer])
        x = ops.Linear(replace(layer, **inputs), (output,), residual=x)
    x = ops.SampledRows(x)
    router = ops.Linear(x, (_projection("router", 3, 72),))
    x = replace(_experts(ops.Routing(2, "softmax"), 3, range(3)), x=x, logits=router, residual=x)
    return ops.Linear(ops.RmsNorm(x, _norm("last", 72)), (_projection("head", 150, 72),))
