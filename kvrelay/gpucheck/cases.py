"""A probe for every path through the kernels. Most sizes are no multiple of any tile."""

from dataclasses import replace
from typing import Any

from kvrelay.graph import ops
from kvrelay.graph.graph import Graph
from kvrelay.graph.weights import Codec, Encoding, InputScaling
from kvrelay.kernels.cuda.probe import Probe, RandomWeights, after_its_cache_owner, random_input
from kvrelay.kernels.cuda.sparse_probe import SparseProbe

_HIDDEN = 72
_X = random_input("x", _HIDDEN)
_INT4 = Encoding(Codec.INT4, group=32)
_INT8 = Encoding(Codec.INT8, group=_HIDDEN)


def _norm(name: str, width: int = _HIDDEN, eps: float = 1e-5) -> ops.Norm:
    return ops.Norm(ops.Weight(f"{name} norm_weight", (width,)), eps, offset=0.25)


def _rope(pairs: int) -> ops.Rope:
    return ops.Rope(tuple(500.0 ** (-pair / pairs) for pair in range(pairs)), magnitude=1.1)


def _projection(
    name: str, outputs: int, inputs: int = _HIDDEN, *, has_bias: bool = False
) -> ops.Projection:
    bias = ops.Weight(f"{name} bias", (outputs,)) if has_bias else None
    return ops.Projection(ops.Weight(name, (outputs, inputs)), bias)


def _quantized_matmul(
    codec: Codec, *, group: int, inputs: int = 200, reordered: bool = False
) -> Probe:
    node = ops.Linear(random_input("x", inputs), (_projection("w", 70, inputs),))
    reordered_names = frozenset(["w"] if reordered else [])
    return Probe(node, RandomWeights({"w": Encoding(codec, group)}, reordered_names))


def _w8a8(node: ops.Node, scaling: InputScaling, group: int | None = None) -> Probe:
    """Stores all the node's matrices in FP8, with a scale for each row unless a group is given."""
    encodings = {
        matrix.name: Encoding(Codec.FP8, group or matrix.shape[1], input_scaling=scaling)
        for matrix in node.matrices
    }
    return Probe(node, RandomWeights(encodings))


def _fp4(node: ops.Node, codec: Codec, group: int) -> Probe:
    encodings = {matrix.name: Encoding(codec, group) for matrix in node.matrices}
    return Probe(node, RandomWeights(encodings))


def _attention(
    *, heads: int, kv_heads: int, dim: int, rope_pairs: int, **fields: Any
) -> ops.Attention:
    x = random_input("x", (heads + 2 * kv_heads) * dim)
    rope = _rope(rope_pairs) if rope_pairs else None
    return ops.Attention(x, heads, kv_heads, dim, rope, **fields)


def _latent_attention(
    *, heads: int, dim: int, rope_pairs: int, **fields: Any
) -> ops.LatentAttention:
    nope_dim = 20
    value_dim = 14
    return ops.LatentAttention(
        x=random_input("x", heads * (nope_dim + 2 * rope_pairs)),
        latent=random_input("c", dim + 2 * rope_pairs),
        heads=heads,
        qk_nope_head_dim=nope_dim,
        value_dim=value_dim,
        latent_dim=dim,
        rope=_rope(rope_pairs),
        norm=_norm("c", dim),
        kv_b_proj=ops.Weight("kv_b_proj", (heads * (nope_dim + value_dim), dim)),
        scale=0.2,
        **fields,
    )


def _indexer(*, heads: int, dim: int, rope_pairs: int, top_k: int) -> ops.Indexer:
    return ops.Indexer(
        x=random_input("index queries", heads * dim),
        key=random_input("index key", dim),
        head_weights=random_input("head weights", heads),
        heads=heads,
        head_dim=dim,
        rope=_rope(rope_pairs),
        key_norm=ops.LayerNorm(
            ops.Weight("key norm_weight", (dim,)), ops.Weight("key bias", (dim,)), eps=0.1
        ),
        top_k=top_k,
    )


def _kv_scales(kv_heads: int) -> ops.KvScales:
    return ops.KvScales("kv", heads=range(kv_heads), all_heads=kv_heads)


def _experts(
    routing: ops.Routing,
    *,
    count: int,
    local: range | None = None,
    hidden: int = _HIDDEN,
    inner: int = 24,
    has_biases: bool = False,
    glu: ops.Glu = ops.SWIGLU,
) -> ops.Experts:
    local = local or range(count)
    experts = tuple(
        ops.Expert(
            gate=ops.Weight(f"gate {index}", (inner, hidden)),
            up=ops.Weight(f"up {index}", (inner, hidden)),
            down=ops.Weight(f"down {index}", (hidden, inner)),
            gate_bias=ops.Weight(f"gate {index} bias", (inner,)) if has_biases else None,
            up_bias=ops.Weight(f"up {index} bias", (inner,)) if has_biases else None,
            down_bias=ops.Weight(f"down {index} bias", (hidden,)) if has_biases else None,
        )
        for index in local
    )
    return ops.Experts(
        x=random_input("x", hidden),
        logits=random_input("logits", count),
        routing=routing,
        experts=experts,
        first_expert=local.start,
        glu=glu,
        residual=random_input("residual", hidden),
    )


def _delta_net(
    *, key_heads: int, value_heads_per_key: int, key_dim: int, value_dim: int
) -> ops.DeltaNet:
    channels = 2 * key_dim + value_heads_per_key * value_dim
    return ops.DeltaNet(
        x=random_input(
            "x", key_heads * (channels + value_heads_per_key * value_dim + 2 * value_heads_per_key)
        ),
        key_heads=key_heads,
        value_heads_per_key=value_heads_per_key,
        key_dim=key_dim,
        value_dim=value_dim,
        convolution=ops.Weight("convolution", (key_heads * channels, 1, 4)),
        log_rate=ops.Weight("log_rate", (key_heads * value_heads_per_key,)),
        decay_bias=ops.Weight("decay_bias", (key_heads * value_heads_per_key,)),
        norm=_norm("y", value_dim),
    )


_FOUR_PROJECTIONS = tuple(_projection(name, 21, has_bias=name != "b") for name in "abcd")
_WIDE_LINEAR = ops.Linear(_X, _FOUR_PROJECTIONS, residual=random_input("residual", 4 * 21))
_RESIDUAL_BLOCK = ops.Linear(ops.RmsNorm(_X, _norm("x")), (_projection("w", _HIDDEN),), residual=_X)
_FLOAT32_LINEAR = ops.Linear(_X, (ops.Projection(ops.Weight("w", (21, _HIDDEN), float32=True)),))
# Its rows are long enough for a matmul to split their sums.
_LONG_X = random_input("x", 1152)
_LONG_LINEAR = ops.Linear(_LONG_X, (_projection("w", 70, 1152, has_bias=True),))
_LINEAR = ops.Linear(random_input("x", 256), (_projection("w", 70, 256),))
_SWIGLU = ops.SwiGlu(_LINEAR.x, gate=_projection("gate", 96, 256), up=_projection("up", 96, 256))
_WIDE_EXPERTS = _experts(ops.Routing(top_k=2, score="softmax"), count=3, hidden=256, inner=128)
_GROUPED_ROUTING = ops.Routing(
    top_k=3,
    score="sigmoid",
    bias=ops.Weight("bias", (12,)),
    groups=4,
    top_groups=2,
    group_rank=2,
    normalize=True,
    scale=2.5,
)
_SCALED_ROUTING = ops.Routing(
    top_k=2, score="softmax", normalize=True, expert_scales=ops.Weight("norm_weight", (5,))
)
_CLAMPED_GLU = ops.Glu("clamped", alpha=1.702, limit=0.8)
_MIXED_EXPERT_STORAGE = RandomWeights(
    encodings={
        **dict.fromkeys(["gate 0", "up 0", "gate 1", "up 1", "up 2"], _INT4),
        "down 1": Encoding(Codec.FP8, group=24),
    },
    reordered=frozenset(["gate 0", "up 0", "gate 1", "up 1"]),
)

ELEMENTWISE_CASES: dict[str, Probe] = {
    "add": Probe(ops.Add(_X, random_input("y", _HIDDEN))),
    "add, to a float32 matmul": Probe(ops.Add(_FLOAT32_LINEAR, random_input("y", 21))),
    "multiply": Probe(ops.Multiply(_X, random_input("y", _HIDDEN))),
    "gate": Probe(ops.Gate(_X, random_input("gate", 1))),
    "scale": Probe(ops.Scale(_X, factor=-0.37)),
    "scale by a weight": Probe(ops.Scale(_X, factor=2.0, weight=ops.Weight("factor", (1,)))),
    "soft cap": Probe(ops.SoftCap(_X, cap=1.5)),
    **{str(kind): Probe(ops.Activation(_X, kind)) for kind in ops.ACTIVATION_KINDS},
}
CASES = {
    **ELEMENTWISE_CASES,
    "embedding, a run of rows": Probe(
        ops.Embed(ops.Weight("input", (300, _HIDDEN), rows=(range(50, 150),)))
    ),
    "rms norm": Probe(ops.RmsNorm(_X, _norm("x"))),
    "section norm": Probe(
        ops.SectionNorm(
            _X, ops.SumSquares(_X, (40, 12)), (_norm("q", 40), _norm("k", 12, eps=0.3)), ranks=2
        )
    ),
    "concat": Probe(ops.Concat(((_X, range(5, 30)), (_FLOAT32_LINEAR, range(21)), (_X, range(3))))),
    "swiglu": Probe(ops.SwiGlu(_X, gate=_FOUR_PROJECTIONS[0], up=_FOUR_PROJECTIONS[1])),
    "geglu": Probe(replace(_SWIGLU, glu=ops.GEGLU)),
    "dense matmul": Probe(_WIDE_LINEAR),
    "a residual that is read again": Probe(ops.Gate(_RESIDUAL_BLOCK, _X)),
    "float32 matmul": Probe(_FLOAT32_LINEAR),
    "mixed matmul": Probe(_WIDE_LINEAR, RandomWeights({"a": _INT4, "b": _INT4, "d": _INT8})),
    "int4, groups of 32": _quantized_matmul(Codec.INT4, group=32),
    "int4, groups of 128, reordered": _quantized_matmul(
        Codec.INT4, group=128, inputs=384, reordered=True
    ),
    "int4 by row": _quantized_matmul(Codec.INT4, group=101, inputs=101),
    "int8, groups of 24": _quantized_matmul(Codec.INT8, group=24),
    "int8 by row": _quantized_matmul(Codec.INT8, group=200),
    "fp8, groups of 128": _quantized_matmul(Codec.FP8, group=128),
    "fp8 by row": _quantized_matmul(Codec.FP8, group=200),
    "dense matmul, long rows": Probe(_LONG_LINEAR),
    "int4, long rows": Probe(_LONG_LINEAR, RandomWeights({"w": Encoding(Codec.INT4, group=128)})),
    "w8a8, static": _w8a8(_LINEAR, InputScaling.STATIC),
    "w8a8 by token": _w8a8(_LINEAR, InputScaling.PER_TOKEN),
    "w8a8, one output": _w8a8(
        ops.Linear(random_input("x", 256), (_projection("w", 1, 256),)), InputScaling.PER_TOKEN
    ),
    "w8a8 by group": _w8a8(_LONG_LINEAR, InputScaling.PER_GROUP, group=128),
    "w8a8, swiglu with two static scales": _w8a8(_SWIGLU, InputScaling.STATIC),
    "nvfp4, long rows": _fp4(_LONG_LINEAR, Codec.NVFP4, group=16),
    "nvfp4, swiglu with two tensor scales": _fp4(_SWIGLU, Codec.NVFP4, group=16),
    "mxfp4": _quantized_matmul(Codec.MXFP4, group=32),
    "mxfp4, groups of 8": _quantized_matmul(Codec.MXFP4, group=8),
    "nf4": _quantized_matmul(Codec.NF4, group=64),
    "attention": Probe(_attention(heads=6, kv_heads=2, dim=24, rope_pairs=12)),
    "attention, wide heads": Probe(_attention(heads=2, kv_heads=1, dim=256, rope_pairs=32)),
    "attention, more heads than a tile": Probe(
        _attention(heads=18, kv_heads=1, dim=16, rope_pairs=8)
    ),
    "attention, window and norms": Probe(
        _attention(
            heads=2,
            kv_heads=2,
            dim=40,
            rope_pairs=6,
            window=37,
            q_norm=_norm("q", 40),
            k_norm=_norm("k", 40, eps=0.3),
        )
    ),
    "attention, chunks and temperature": Probe(
        _attention(
            heads=5,
            kv_heads=1,
            dim=16,
            rope_pairs=0,
            chunk=69,
            k_norm=ops.Norm(None, eps=1e-5),
            temperature=ops.Temperature(step=20, gain=0.3),
        )
    ),
    "attention, its own score scale": Probe(
        _attention(heads=1, kv_heads=1, dim=16, rope_pairs=0, scale=0.6)
    ),
    "attention, sinks": Probe(
        _attention(
            heads=6, kv_heads=2, dim=16, rope_pairs=8, window=100, sinks=ops.Weight("sinks", (6,))
        )
    ),
    "attention, widest heads, normed values": Probe(
        _attention(heads=2, kv_heads=1, dim=512, rope_pairs=256, v_norm=_norm("v", 512, eps=0.3))
    ),
    "attention, another layer's fp8 KV": Probe(
        after_its_cache_owner(
            replace(
                _attention(heads=2, kv_heads=1, dim=16, rope_pairs=4, kv_scales=_kv_scales(1)),
                x=random_input("queries", 2 * 16),
                q_norm=_norm("q", 16),
                temperature=ops.Temperature(step=3, gain=0.3, shift=0),
            )
        ),
        fp8_kv=True,
    ),
    "attention, fp8 KV": Probe(
        _attention(heads=2, kv_heads=2, dim=128, rope_pairs=64, kv_scales=_kv_scales(2)),
        fp8_kv=True,
    ),
    "latent attention": Probe(_latent_attention(heads=3, dim=40, rope_pairs=4)),
    "latent attention, full width, fp8 KV": Probe(
        _latent_attention(heads=2, dim=512, rope_pairs=32, kv_scales=_kv_scales(1)), fp8_kv=True
    ),
    "sparse attention": SparseProbe(
        _latent_attention(
            heads=3,
            dim=40,
            rope_pairs=4,
            selection=_indexer(heads=5, dim=24, rope_pairs=4, top_k=31),
        )
    ),
    "sparse attention, full width, fp8 KV": SparseProbe(
        _latent_attention(
            heads=2,
            dim=512,
            rope_pairs=32,
            kv_scales=_kv_scales(1),
            selection=_indexer(heads=4, dim=128, rope_pairs=32, top_k=128),
        ),
        fp8_kv=True,
    ),
    "experts, softmax": Probe(_experts(ops.Routing(top_k=2, score="softmax"), count=5)),
    "experts, weighed inputs": Probe(
        _experts(ops.Routing(top_k=1, score="sigmoid", weigh_input=True), count=3)
    ),
    "experts, groups, some local": Probe(_experts(_GROUPED_ROUTING, count=12, local=range(4, 9))),
    "experts, clamped, with biases and scales": Probe(
        _experts(_SCALED_ROUTING, count=5, local=range(1, 4), has_biases=True, glu=_CLAMPED_GLU)
    ),
    "experts, stored differently": Probe(
        _experts(ops.Routing(top_k=2, score="softmax", normalize=True), count=3),
        _MIXED_EXPERT_STORAGE,
    ),
    "experts, mxfp4": _fp4(_WIDE_EXPERTS, Codec.MXFP4, group=32),
    "experts, w8a8": _w8a8(_WIDE_EXPERTS, InputScaling.PER_GROUP, group=128),
    "experts, w8a8, static": _w8a8(_WIDE_EXPERTS, InputScaling.STATIC),
    "delta net": Probe(_delta_net(key_heads=2, value_heads_per_key=3, key_dim=12, value_dim=20)),
    "delta net, wide heads": Probe(
        _delta_net(key_heads=1, value_heads_per_key=1, key_dim=128, value_dim=48)
    ),
}


def _residual_block(name: str, x: ops.Node, layer: ops.Node) -> ops.Node:
    """Returns x plus the layer's projected output. Projections of x replace its random inputs."""
    normed = ops.RmsNorm(x, _norm(name))
    projected_inputs = {
        field: ops.Linear(normed, (_projection(f"{name} {field}", value.table.shape[1]),))
        for field, value in vars(layer).items()
        if isinstance(value, ops.Embed)
    }
    output = _projection(f"{name} output", _HIDDEN, inputs=Graph(layer).widths[layer])
    return ops.Linear(replace(layer, **projected_inputs), (output,), residual=x)


def every_kind_of_layer() -> ops.Node:
    """Returns the logits of a small model with each kind of cache, and with experts."""
    x = random_input("x", _HIDDEN)
    x = _residual_block("0", x, _attention(heads=2, kv_heads=1, dim=16, rope_pairs=8))
    x = _residual_block(
        "1", x, _delta_net(key_heads=1, value_heads_per_key=2, key_dim=12, value_dim=20)
    )
    x = _residual_block("2", x, _latent_attention(heads=2, dim=40, rope_pairs=4))
    indexer = _indexer(heads=2, dim=16, rope_pairs=4, top_k=9)
    sparse_attention = _latent_attention(heads=2, dim=40, rope_pairs=4, selection=indexer)
    x = _residual_block("3", x, sparse_attention)
    x = ops.SampledRows(x)
    router_logits = ops.Linear(x, (_projection("router", 3),))
    experts = _experts(ops.Routing(top_k=2, score="softmax"), count=3)
    x = replace(experts, x=x, logits=router_logits, residual=x)
    return ops.Linear(ops.RmsNorm(x, _norm("last")), (_projection("head", 150),))
