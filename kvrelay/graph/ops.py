"""The ops that models are built from.

An op names its weights and holds no data. So a model can be checked against a checkpoint and
sized without torch, and a back end can record it once and replay it at every step. Every op's
result is a matrix with one row for each token of the step, or for each sampled token.

The set is open. A new op is a subclass of `Op`, and a handler in each back end that runs it. A
back end lists its ops in `kvrelay/kernels/<back end>/supported_ops.py`, and a model that needs
any other is refused before its weights are read.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias, TypeVar

from kvrelay.graph.cache_specs import CacheGroup, KvGroup, StateGroup, padded

_T = TypeVar("_T")


def _present(*values: _T | None) -> tuple[_T, ...]:
    return tuple(value for value in values if value is not None)


# The parameters of ops. These are plain values, which are equal if their fields are.


@dataclass(frozen=True)
class Weight:
    """A tensor of the checkpoint, or some of its rows and columns."""

    name: str
    stored_shape: tuple[int, ...]
    rows: tuple[range, ...] | None = None  # in the order in which they are used
    columns: range | None = None
    float32: bool = False  # a matrix that is neither rounded to the model's dtype nor quantized

    def dtype(self, model_dtype: str) -> str:
        """Returns the dtype that this matrix has in memory, unless it is quantized."""
        return "float32" if self.float32 else model_dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the selected rows and columns."""
        num_rows, *other_sizes = self.stored_shape
        if self.rows is not None:
            num_rows = sum(map(len, self.rows))
        if self.columns is not None:
            other_sizes = [len(self.columns)]
        return (num_rows, *other_sizes)

    @property
    def whole(self) -> Weight:
        """The tensor that this weight is taken from."""
        return Weight(self.name, self.stored_shape)


@dataclass(frozen=True)
class Projection:
    """x @ weight.T + bias"""

    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(self.weight, self.bias)


@dataclass(frozen=True)
class Norm:
    """x / sqrt(mean(x^2) + eps) * (weight + offset). Without a weight, the last factor is 1."""

    weight: Weight | None
    eps: float
    offset: float = 0.0


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, in the NeoX layout.

    With n frequencies, dimensions i and i + n are rotated together by position * frequencies[i],
    and multiplied by `magnitude`. Dimensions from 2n on pass through.
    """

    frequencies: tuple[float, ...]
    magnitude: float = 1.0


@dataclass(frozen=True)
class Temperature:
    """Multiplies a query by 1 + gain * log(1 + floor((position + shift) / step))."""

    step: int
    gain: float
    shift: int = 1  # Llama 4 counts positions from 1, and Ministral 3 from 0.


@dataclass(frozen=True)
class LayerNorm:
    """(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias"""

    weight: Weight
    bias: Weight
    eps: float


@dataclass(frozen=True)
class Glu:
    """How a gated linear unit combines the results of its gate and up projections.

    "silu" and "gelu_tanh" give that function of the gate, times up. "clamped" is gpt-oss's. It caps
    the gate at `limit`, clamps up to ±`limit`, and gives gate * sigmoid(alpha * gate) * (up + 1).
    """

    kind: Literal["silu", "gelu_tanh", "clamped"] = "silu"
    alpha: float = 0.0
    limit: float = 0.0


SWIGLU = Glu("silu")
GEGLU = Glu("gelu_tanh")


@dataclass(frozen=True)
class KvScales:
    """Says where a checkpoint may have the scales for one layer's FP8 cache."""

    module: str
    heads: range  # the KV heads that this rank holds
    all_heads: int


@dataclass(frozen=True)
class Routing:
    """How a token picks its experts.

    It picks `top_k` experts by score plus bias, and weighs them by score alone. Only the experts
    of the `top_groups` best groups compete. Among equals, the lower index wins.
    """

    top_k: int
    score: Literal["softmax", "sigmoid"]
    bias: Weight | None = None
    groups: int = 1
    top_groups: int = 1
    group_rank: int = 1  # a group's score is the sum of this many of its best experts' scores
    normalize: bool = False  # the weights of the picked experts sum to 1, before `scale`
    scale: float = 1.0
    weigh_input: bool = False  # the weight multiplies an expert's input, and not its output
    expert_scales: Weight | None = None  # [expert]; a last factor on each picked expert's weight


@dataclass(frozen=True)
class Expert:
    """down(glu(gate(x), up(x))). All the experts of a layer have the same biases, or none."""

    gate: Weight
    up: Weight
    down: Weight
    gate_bias: Weight | None = None
    up_bias: Weight | None = None  # present if `gate_bias` is
    down_bias: Weight | None = None  # If ranks share an expert, only one of them has this.

    @property
    def biases(self) -> tuple[Weight, ...]:
        return _present(self.gate_bias, self.up_bias, self.down_bias)

    @property
    def matrices(self) -> tuple[Weight, Weight, Weight]:
        return (self.gate, self.up, self.down)


# The base classes of ops.


@dataclass(frozen=True, eq=False)
class Op(ABC):
    """One operation, which states all that the graph, the loader and the planner must know of it.

    A subclass is a dataclass with `frozen=True, eq=False`. Ops are compared by identity, because
    two that look alike are still two nodes of the graph.
    """

    # Whether the op reads a row for every token and gives one for each sampled token.
    selects_sampled_rows: ClassVar[bool] = False

    @property
    @abstractmethod
    def inputs(self) -> tuple[Node, ...]:
        """The nodes whose results this op reads."""

    @abstractmethod
    def output_width(self, widths: Widths) -> int:
        """Returns the number of columns in the result. `widths` has those of the inputs."""

    @property
    def weights(self) -> tuple[Weight, ...]:
        """Everything that this op needs from the checkpoint."""
        return ()

    @property
    def matrices(self) -> tuple[Weight, ...]:
        """Those of the weights that a back end multiplies by as they are, and so can quantize."""
        return ()

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The rotary embeddings for which a back end must keep a table."""
        return ()

    @property
    def cache_spec(self) -> CacheGroup | None:
        """What this op keeps between steps, as a cache group of one layer."""
        return None

    @property
    def cache_owner(self) -> Node:
        """The op that writes the cache which this one reads."""
        return self


Node: TypeAlias = Op  # an op, seen as a place in a graph or as the result that it gives
Widths: TypeAlias = Mapping[Node, int]


@dataclass(frozen=True, eq=False)
class Transform(Op):
    """An op on `x`. Unless a subclass says otherwise, it reads only x and keeps x's width."""

    x: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.x,)

    def output_width(self, widths: Widths) -> int:
        return widths[self.x]


@dataclass(frozen=True, eq=False)
class Binary(Transform):
    """An elementwise op on two inputs of the same width."""

    y: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.x, self.y)

    def output_width(self, widths: Widths) -> int:
        if widths[self.x] != widths[self.y]:
            raise ValueError(
                f"The inputs of {type(self).__name__} must be equally wide, "
                f"but x has {widths[self.x]} columns and y has {widths[self.y]}."
            )
        return widths[self.x]


@dataclass(frozen=True, eq=False)
class Cached(Transform):
    """An op that looks back at a sequence's earlier tokens, through KV pages or a state."""

    @property
    @abstractmethod
    def cache_spec(self) -> CacheGroup: ...


@dataclass(frozen=True, eq=False)
class Collective(Transform):
    """An op in which all the ranks of a worker take part."""


# Ops that bring rows into a graph, and take them out.


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """Looks up each token's row. If the table is a shard, a token outside it gives zeros."""

    table: Weight

    @property
    def first_token(self) -> int:
        """The token of the table's first row."""
        return self.table.rows[0].start if self.table.rows else 0

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def output_width(self, widths: Widths) -> int:
        return self.table.shape[1]

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.table,)


@dataclass(frozen=True, eq=False)
class Input(Op):
    """Rows that the caller of `forward` passes under this name, one for each token of the step."""

    name: str
    width: int

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def output_width(self, widths: Widths) -> int:
        return self.width


@dataclass(frozen=True, eq=False)
class Output(Transform):
    """Hands x to the caller of `forward` under this name. `Graph` makes one for each output."""

    name: str


@dataclass(frozen=True, eq=False)
class SampledRows(Transform):
    """Keeps only the rows whose logits are wanted."""

    selects_sampled_rows: ClassVar[bool] = True


@dataclass(frozen=True, eq=False)
class Concat(Op):
    """Runs of columns from other nodes, side by side."""

    parts: tuple[tuple[Node, range], ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(node for node, _ in self.parts)

    def output_width(self, widths: Widths) -> int:
        return sum(len(columns) for _, columns in self.parts)


# Elementwise ops and norms.


@dataclass(frozen=True, eq=False)
class Add(Binary):
    """x + y"""


@dataclass(frozen=True, eq=False)
class Multiply(Binary):
    """x * y"""


@dataclass(frozen=True, eq=False)
class Scale(Transform):
    """x * factor, and times `weight` if there is one."""

    factor: float
    weight: Weight | None = None  # [1]

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(self.weight)


@dataclass(frozen=True, eq=False)
class SoftCap(Transform):
    """cap * tanh(x / cap), which Gemma applies to its logits."""

    cap: float


ActivationKind: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "tanh", "sigmoid"]
ACTIVATION_KINDS: tuple[ActivationKind, ...] = ("silu", "gelu", "gelu_tanh", "tanh", "sigmoid")


@dataclass(frozen=True, eq=False)
class Activation(Transform):
    """A function of each element. "gelu" uses erf, and "gelu_tanh" is its tanh approximation."""

    kind: ActivationKind

    def __post_init__(self) -> None:
        if self.kind not in ACTIVATION_KINDS:
            known = ", ".join(ACTIVATION_KINDS)
            raise ValueError(f"There is no activation {self.kind!r}. There are: {known}.")


@dataclass(frozen=True, eq=False)
class Gate(Transform):
    """x * sigmoid(gate). The gate is as wide as x, or has one column."""

    gate: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.x, self.gate)


@dataclass(frozen=True, eq=False)
class RmsNorm(Transform):
    """Applies `norm` to each row."""

    norm: Norm

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(self.norm.weight)


@dataclass(frozen=True, eq=False)
class SumSquares(Transform):
    """A float32 column for each section of x, with the sum of that section's squares."""

    sections: tuple[int, ...]  # their widths, from x's first column on

    def output_width(self, widths: Widths) -> int:
        return len(self.sections)


@dataclass(frozen=True, eq=False)
class SectionNorm(Transform):
    """RMS norms of vectors that are sharded across ranks, as MiniMax-M2's queries and keys are.

    Each norm takes the next section of x, which is as wide as its weight. Columns after the last
    section pass through. `sums` is the `SumSquares` of x, added up over `ranks` ranks. So the mean
    square of a section is its sum divided by `ranks` times its width.
    """

    sums: Node
    norms: tuple[Norm, ...]
    ranks: int = 1

    @property
    def sections(self) -> tuple[int, ...]:
        return tuple(weight.shape[0] for weight in self.weights)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.x, self.sums)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(*(norm.weight for norm in self.norms))


# Matmuls.


@dataclass(frozen=True, eq=False)
class Linear(Transform):
    """The projections of x side by side, plus the residual."""

    projections: tuple[Projection, ...]
    residual: Node | None = None

    @property
    def float32(self) -> bool:
        """Whether it is computed in float32, and its result is not rounded to the model's dtype."""
        return self.projections[0].weight.float32

    @property
    def inputs(self) -> tuple[Node, ...]:
        return _present(self.x, self.residual)

    def output_width(self, widths: Widths) -> int:
        return sum(matrix.shape[0] for matrix in self.matrices)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weight for projection in self.projections for weight in projection.weights)

    @property
    def matrices(self) -> tuple[Weight, ...]:
        return tuple(projection.weight for projection in self.projections)


@dataclass(frozen=True, eq=False)
class SwiGlu(Transform):
    """silu(gate(x)) * up(x), or another `glu` of the two."""

    gate: Projection
    up: Projection
    glu: Glu = SWIGLU

    def output_width(self, widths: Widths) -> int:
        return self.gate.weight.shape[0]

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (*self.gate.weights, *self.up.weights)

    @property
    def matrices(self) -> tuple[Weight, ...]:
        return (self.gate.weight, self.up.weight)


@dataclass(frozen=True, eq=False)
class Experts(Transform):
    """A mixture of experts: the weighted sum of the picked experts, plus the residual.

    `logits` has a column for every expert of the layer. This rank holds only `experts`, which are
    numbered from `first_expert`. A picked expert that it does not hold adds nothing.
    """

    logits: Node
    routing: Routing
    experts: tuple[Expert, ...]
    first_expert: int = 0
    residual: Node | None = None
    glu: Glu = SWIGLU

    @property
    def inputs(self) -> tuple[Node, ...]:
        return _present(self.x, self.logits, self.residual)

    @property
    def weights(self) -> tuple[Weight, ...]:
        biases = (bias for expert in self.experts for bias in expert.biases)
        return (*_present(self.routing.bias, self.routing.expert_scales), *self.matrices, *biases)

    @property
    def matrices(self) -> tuple[Weight, ...]:
        return tuple(matrix for expert in self.experts for matrix in expert.matrices)


# Ops with a cache.


@dataclass(frozen=True, eq=False)
class Attention(Cached):
    """Norms and rotates x = [queries | keys | values], caches the keys and values, and attends.

    With `kv_from`, x has only the queries. The op then caches nothing, and attends to what that
    earlier op has cached, this step's tokens included. The two have equal cache specs and scales.
    """

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None  # how many keys a query sees, its own included
    chunk: int | None = None  # a query sees only the keys in its own chunk of this many positions
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    temperature: Temperature | None = None
    kv_scales: KvScales | None = None
    scale: float | None = None  # of the scores, if it is not 1 / sqrt(head_dim)
    v_norm: Norm | None = None
    # [head]. A sink joins the softmax as one more score, which is not scaled and has no value.
    sinks: Weight | None = None
    kv_from: Attention | None = None

    @property
    def score_scale(self) -> float:
        """The factor on query @ key, before the softmax."""
        return self.head_dim**-0.5 if self.scale is None else self.scale

    def output_width(self, widths: Widths) -> int:
        return self.heads * self.head_dim

    @property
    def weights(self) -> tuple[Weight, ...]:
        norms = _present(self.q_norm, self.k_norm, self.v_norm)
        return _present(*(norm.weight for norm in norms), self.sinks)

    @property
    def cache_owner(self) -> Node:
        return self.kv_from or self

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return _present(self.rope)

    @property
    def cache_spec(self) -> KvGroup:
        return KvGroup(
            layers=1,
            heads=self.kv_heads,
            head_dim=self.head_dim,
            window=self.window,
            chunk=self.chunk,
        )


@dataclass(frozen=True, eq=False)
class Indexer(Cached):
    """Picks the earlier tokens that each token attends to, in DeepSeek's sparse attention.

    x has a query of `head_dim` for each head. `key` has the one key that all heads share, which is
    normed, rotated and cached. The queries are only rotated. A token scores each position up to
    its own by the sum over heads of head_weight * relu(query @ key), and picks the `top_k` best.
    Among equals, the lower position wins. An FP8 cache holds these keys with a scale of 1.

    Only `LatentAttention` reads the result, so its form is up to the back end. It has room for
    `top_k` positions of 32 bits.
    """

    key: Node
    head_weights: Node  # [heads]
    heads: int
    head_dim: int
    rope: Rope
    key_norm: LayerNorm
    top_k: int

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.x, self.key, self.head_weights)

    def output_width(self, widths: Widths) -> int:
        return self.top_k

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.key_norm.weight, self.key_norm.bias)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def cache_spec(self) -> KvGroup:
        return KvGroup(layers=1, heads=1, head_dim=self.head_dim, planes=1)


@dataclass(frozen=True, eq=False)
class LatentAttention(Cached):
    """Multi-head latent attention (MLA), as in DeepSeek.

    x has the queries: [qk_nope_head_dim | rotary_dim] for each head. `latent` is [latent_dim |
    rotary_dim]. Its first part is normed and its second is rotated, and both are cached.
    `kv_b_proj` maps the normed part to each head's [key without its rotary part | value].
    """

    latent: Node
    heads: int
    qk_nope_head_dim: int
    value_dim: int
    latent_dim: int
    rope: Rope
    norm: Norm
    kv_b_proj: Weight  # [heads * (qk_nope_head_dim + value_dim), latent_dim]
    scale: float  # of the scores
    kv_scales: KvScales | None = None
    selection: Indexer | None = None  # If set, a token sees only the positions picked for it.

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return _present(self.x, self.latent, self.selection)

    def output_width(self, widths: Widths) -> int:
        return self.heads * self.value_dim

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(self.kv_b_proj, self.norm.weight)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def cache_spec(self) -> KvGroup:
        return KvGroup(layers=1, heads=1, head_dim=self.latent_dim + self.rotary_dim, planes=1)


@dataclass(frozen=True, eq=False)
class DeltaNet(Cached):
    """Linear attention by the gated delta rule. Each key head serves n value heads.

    x has [q | k | n values] for each key head, which pass through a causal convolution and SiLU.
    After those it has the output gates of all value heads, then their betas, and then their decay
    inputs. At each token, a value head's state is multiplied by
    exp(-exp(log_rate) * softplus(decay input + decay_bias)).
    """

    key_heads: int
    value_heads_per_key: int  # n
    key_dim: int
    value_dim: int
    convolution: Weight  # [key heads * channels, 1, conv kernel size]
    log_rate: Weight  # [value head]; checkpoints call it A_log
    decay_bias: Weight  # [value head]; checkpoints call it dt_bias
    norm: Norm  # of each head's output, which is then multiplied by silu(output gate)

    @property
    def channels(self) -> int:
        """How many of one key head's inputs are convolved."""
        return 2 * self.key_dim + self.value_heads_per_key * self.value_dim

    @property
    def conv_kernel_size(self) -> int:
        return self.convolution.shape[-1]

    @property
    def recurrent_state_floats(self) -> int:
        """The size of one key head's recurrent state: [value head][key dim][padded value dim]."""
        return self.value_heads_per_key * self.key_dim * padded(self.value_dim)

    @property
    def conv_state_floats(self) -> int:
        """The size of one key head's convolution state: [earlier token][channel]."""
        return (self.conv_kernel_size - 1) * self.channels

    def output_width(self, widths: Widths) -> int:
        return self.key_heads * self.value_heads_per_key * self.value_dim

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(self.convolution, self.log_rate, self.decay_bias, self.norm.weight)

    @property
    def cache_spec(self) -> StateGroup:
        """A key head's state is its recurrent state, followed by its convolution state."""
        floats = self.recurrent_state_floats + self.conv_state_floats
        row_floats = padded(self.value_dim)
        row_starts = range(0, self.recurrent_state_floats, row_floats)
        padding = [range(start + self.value_dim, start + row_floats) for start in row_starts]
        padding.append(range(floats, padded(floats)))
        return StateGroup(
            layers=1,
            heads=self.key_heads,
            state_floats=padded(floats),
            padding=tuple(filter(None, padding)),
        )


# Collectives.


@dataclass(frozen=True, eq=False)
class AllReduce(Collective):
    """The sum of every rank's x."""


@dataclass(frozen=True, eq=False)
class AllGather(Collective):
    """Every rank's x, side by side."""

    widths: tuple[int, ...]  # of each rank's x

    def output_width(self, widths: Widths) -> int:
        return sum(self.widths)
