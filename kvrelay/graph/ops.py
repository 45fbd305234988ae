"""The op interface. A model is a graph of these nodes, which every back end can run.

Nodes name their weights and hold no data. So a model can be checked against a checkpoint and
sized without torch, and a back end can record it once and replay it for every step.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class Weight:
    """A tensor of the checkpoint, or some of its rows and columns."""

    name: str
    stored_shape: tuple[int, ...]
    rows: tuple[range, ...] | None = None  # in the order in which they are used
    columns: range | None = None
    float32: bool = False  # a matrix that is neither rounded to the model's dtype nor kept packed

    def dtype(self, model_dtype: str) -> str:
        """Of this matrix in memory, where it is dense."""
        return "float32" if self.float32 else model_dtype

    @property
    def shape(self) -> tuple[int, ...]:
        rows, *rest = self.stored_shape
        return (
            rows if self.rows is None else sum(map(len, self.rows)),
            *(rest if self.columns is None else [len(self.columns)]),
        )

    @property
    def whole(self) -> Weight:
        return Weight(self.name, self.stored_shape)


@dataclass(frozen=True)
class Projection:
    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None


@dataclass(frozen=True)
class Norm:
    """x / sqrt(mean(x^2) + eps) * (gains + offset). Without gains, the last factor is 1."""

    weight: Weight | None
    eps: float
    offset: float = 0.0


@dataclass(frozen=True)
class Rope:
    """For n frequencies, rotates dimension i < n with dimension i + n, by position * frequency i.
    Dimensions from 2n on pass through.
    """

    frequencies: tuple[float, ...]
    magnitude: float = 1.0


@dataclass(frozen=True)
class Temperature:
    """Multiplies a query by 1 + gain * log(1 + floor((position + 1) / step))."""

    step: int
    gain: float


@dataclass(frozen=True)
class KvScales:
    """Where a checkpoint may have the scales for a layer's FP8 cache."""

    module: str
    heads: range  # the KV heads that this rank holds
    all_heads: int


@dataclass(frozen=True)
class Routing:
    """Picks `top_k` experts by score plus bias, and weighs them by score alone. Only the experts of
    the `top_groups` best groups compete. Among equals, the lower index wins.
    """

    top_k: int
    score: Literal["softmax", "sigmoid"]
    bias: Weight | None = None
    groups: int = 1
    top_groups: int = 1
    group_rank: int = 1  # a group is as good as the sum of this many of its best experts
    normalize: bool = False  # the weights of the picked experts sum to 1, before `scale`
    scale: float = 1.0
    weigh_input: bool = False  # the weight multiplies an expert's input, and not its output


@dataclass(frozen=True)
class Expert:
    """down(silu(gate(x)) * up(x))"""

    gate: Weight
    up: Weight
    down: Weight


@dataclass(frozen=True, eq=False)
class Embed:
    """A token's row. If the table is a run of rows, a token outside it gives zeros."""

    table: Weight


@dataclass(frozen=True, eq=False)
class RmsNorm:
    x: Node
    norm: Norm


@dataclass(frozen=True, eq=False)
class Linear:
    """The projections of x side by side, plus the residual."""

    x: Node
    projections: tuple[Projection, ...]
    residual: Node | None = None

    @property
    def float32(self) -> bool:
        """Whether it is computed in float32, and its result is not rounded to the model's dtype."""
        return self.projections[0].weight.float32


@dataclass(frozen=True, eq=False)
class SwiGlu:
    """silu(gate(x)) * up(x)"""

    x: Node
    gate: Projection
    up: Projection


@dataclass(frozen=True, eq=False)
class Gate:
    """x * sigmoid(gate). The gate is as wide as x, or one wide."""

    x: Node
    gate: Node


@dataclass(frozen=True, eq=False)
class Experts:
    """The weighted sum of the picked experts, plus the residual.

    `logits` has a column for every expert of the layer. `experts` are those from `first` on that
    this rank holds, and a picked expert that it does not hold adds nothing.
    """

    x: Node
    logits: Node
    routing: Routing
    experts: tuple[Expert, ...]
    first: int = 0
    residual: Node | None = None


@dataclass(frozen=True, eq=False)
class Attention:
    """Norms and rotates x = [queries | keys | values], caches the keys and values, and attends."""

    x: Node
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None  # how many keys a query sees, its own included
    chunk: int | None = None  # a query sees only the keys of its own run of this many positions
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    temperature: Temperature | None = None
    kv_scales: KvScales | None = None


@dataclass(frozen=True, eq=False)
class LatentAttention:
    """Multi-head latent attention. x is, for each head, [plain_dim | rotary part].

    `latent` is [latent_dim | rotary part], which is normed, rotated and cached. `kv_b_proj` maps
    the normed latent to each head's [plain part of its key | value].
    """

    x: Node
    latent: Node
    heads: int
    qk_nope_head_dim: int
    value_dim: int
    latent_dim: int
    rope: Rope
    norm: Norm
    kv_b_proj: Weight  # [heads * (plain_dim + value_dim), latent_dim]
    scale: float  # of the scores
    kv_scales: KvScales | None = None

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.rope.frequencies)


@dataclass(frozen=True, eq=False)
class DeltaNet:
    """The gated delta rule. Each key head serves `fan` value heads.

    x is [q | k | fan values | fan output gates] for each key head, and then [fan write strengths |
    fan decay inputs] for each. q, k and the values pass a causal convolution and SiLU first.
    """

    x: Node
    key_heads: int
    fan: int
    key_dim: int
    value_dim: int
    convolution: Weight  # [key head * (q | k | fan values), 1, taps]
    log_rate: Weight  # [value head]; a state decays by exp(-exp(log_rate) * softplus(input + bias))
    decay_bias: Weight  # [value head]
    norm: Norm  # of each head's output, which is then multiplied by silu(output gate)

    @property
    def channels(self) -> int:
        """Convolved inputs of one key head."""
        return 2 * self.key_dim + self.fan * self.value_dim

    @property
    def conv_kernel_size(self) -> int:
        return self.convolution.shape[-1]


@dataclass(frozen=True, eq=False)
class SampledRows:
    """Keeps only the rows whose logits are wanted."""

    x: Node


@dataclass(frozen=True, eq=False)
class AllReduce:
    """The sum of every rank's x."""

    x: Node


@dataclass(frozen=True, eq=False)
class AllGather:
    """Every rank's x, side by side."""

    x: Node
    widths: tuple[int, ...]


Cached: TypeAlias = Attention | LatentAttention | DeltaNet
Collective: TypeAlias = AllReduce | AllGather
Node: TypeAlias = (
    Embed | RmsNorm | Linear | SwiGlu | Gate | Experts | Cached | SampledRows | Collective
)
