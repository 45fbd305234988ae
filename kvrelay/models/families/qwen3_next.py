"""Qwen3-Next, Qwen3.5 and 3.6: gated delta nets, with gated attention in every few layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from kvrelay.graph import ops
from kvrelay.models.config import ModelConfig
from kvrelay.models.families.qwen import QwenMoeConfig, routed_experts
from kvrelay.models.family import Family, Multimodal
from kvrelay.models.layers import Decoder, Layer
from kvrelay.models.shard import Shard
from kvrelay.models.slices import head_rows, projection, shifted, weight


class HybridConfig(ModelConfig, frozen=True):
    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")
    HAS_PARTIAL_ROPE: ClassVar[bool] = True

    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_conv_kernel_dim: PositiveInt = 4
    output_gate_type: Literal["silu", "swish"] = "silu"  # of a delta net

    @model_validator(mode="after")
    def _check_heads_and_layers(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if not any(map(self.has_full_attention, range(self.num_hidden_layers))):
            raise ValueError("at least one layer must be of type full_attention")
        return self

    @property
    def values_per_key(self) -> int:
        return self.linear_num_value_heads // self.linear_num_key_heads

    @property
    def values_width(self) -> int:
        """The size of all the values that one key head serves."""
        return self.values_per_key * self.linear_value_head_dim

    @property
    def channels(self) -> int:
        """The size of one key head's query, key and values."""
        return 2 * self.linear_key_head_dim + self.values_width

    def has_full_attention(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_type(index) == "full_attention"
        return (index + 1) % self.full_attention_interval == 0


class HybridMoeConfig(HybridConfig, QwenMoeConfig, frozen=True):
    use_sliding_window: Literal[False] = False
    norm_topk_prob: bool = True
    shared_expert_intermediate_size: PositiveInt


# Gives the projections of a delta net's module for some key heads, in `ops.DeltaNet`'s order.
InProjections = Callable[[HybridConfig, str, range], tuple[ops.Projection, ...]]


def hybrid(config: HybridConfig, shard: Shard, in_projections: InProjections) -> ops.Node:
    decoder = Decoder(config, shard, norm_offset=1.0)
    x = decoder.embed()
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        if config.has_full_attention(layer.index):
            x = layer.add(x, _gated_attention(config, layer, normed))
        else:
            x = layer.add(x, _gated_delta_net(config, layer, normed, in_projections))
        normed = layer.norm(x, "post_attention_layernorm")
        if isinstance(config, HybridMoeConfig) and config.has_experts(layer.index):
            shared = _shared_expert(config, layer, normed)
            x = layer.add(x, shared, routed_experts(config, layer, normed))
        else:
            x = layer.add(x, layer.mlp(normed, config.intermediate_size))
    return decoder.lm_head(decoder.final_norm(x))


def _gated_attention(config: HybridConfig, layer: Layer, x: ops.Node) -> ops.Linear:
    bias = config.attention_bias
    return layer.attention(x, qkv_bias=bias, output_bias=bias, qk_norm=True, output_gate=True)


def _shared_expert(config: HybridMoeConfig, layer: Layer, x: ops.Node) -> ops.Linear:
    gate = projection(layer.path("mlp.shared_expert_gate"), 1, config.hidden_size)
    return layer.mlp(
        x,
        config.shared_expert_intermediate_size,
        name="mlp.shared_expert",
        output_gate=ops.Linear(x, (gate,)),
    )


def _gated_delta_net(
    config: HybridConfig, layer: Layer, x: ops.Node, in_projections: InProjections
) -> ops.Linear:
    """Returns linear attention. A rank holds some key heads, each with all its value heads."""
    module = layer.path("linear_attn")
    num_key_heads = config.linear_num_key_heads
    num_value_heads = config.linear_num_value_heads
    key_heads = layer.shard.heads(num_key_heads, "delta-net heads")
    value_heads = head_rows(key_heads, config.values_per_key)
    conv_shape = (num_key_heads * config.channels, 1, config.linear_conv_kernel_dim)
    conv_rows = _channels_by_head(config, key_heads)
    norm_weight = weight(f"{module}.norm.weight", config.linear_value_head_dim)
    delta_net = ops.DeltaNet(
        ops.Linear(x, in_projections(config, module, key_heads)),
        len(key_heads),
        config.values_per_key,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        convolution=weight(f"{module}.conv1d.weight", *conv_shape, rows=conv_rows),
        log_rate=weight(f"{module}.A_log", num_value_heads, rows=[value_heads]),
        decay_bias=weight(f"{module}.dt_bias", num_value_heads, rows=[value_heads]),
        norm=ops.Norm(norm_weight, config.rms_norm_eps),
    )
    return layer.attention_output(
        delta_net,
        "linear_attn.out_proj",
        inputs=num_key_heads * config.values_width,
        columns=head_rows(key_heads, config.values_width),
    )


def _paired_projections(
    config: HybridConfig, module: str, key_heads: range
) -> tuple[ops.Projection, ...]:
    """Qwen3-Next has two matrices. In each, a key head has two parts, one after the other."""

    def project(suffix: str, first_width: int, second_width: int) -> ops.Projection:
        stride = first_width + second_width
        parts = (range(first_width), range(first_width, stride))
        rows = [shifted(part, head * stride) for part in parts for head in key_heads]
        outputs = config.linear_num_key_heads * stride
        return projection(f"{module}.in_proj_{suffix}", outputs, config.hidden_size, rows=rows)

    return (
        project("qkvz", config.channels, config.values_width),
        project("ba", config.values_per_key, config.values_per_key),
    )


def _separate_projections(
    config: HybridConfig, module: str, key_heads: range
) -> tuple[ops.Projection, ...]:
    """Qwen3.5 has a matrix for each of the four parts."""

    def project(suffix: str, width: int, rows: list[range] | None = None) -> ops.Projection:
        outputs = config.linear_num_key_heads * width
        rows = rows or [head_rows(key_heads, width)]
        return projection(f"{module}.in_proj_{suffix}", outputs, config.hidden_size, rows=rows)

    return (
        project("qkv", config.channels, _channels_by_head(config, key_heads)),
        project("z", config.values_width),
        project("b", config.values_per_key),
        project("a", config.values_per_key),
    )


def _channels_by_head(config: HybridConfig, key_heads: range) -> list[range]:
    """Returns each head's q, k and values, of rows that are stored as [all q | all k | all v]."""
    key_dim = config.linear_key_head_dim
    keys_start = config.linear_num_key_heads * key_dim
    parts = ((0, key_dim), (keys_start, key_dim), (2 * keys_start, config.values_width))
    return [
        shifted(range(width), start + head * width) for head in key_heads for start, width in parts
    ]


QWEN3_NEXT = Family(
    architecture="Qwen3NextForCausalLM",
    build=partial(hybrid, in_projections=_paired_projections),
    config=HybridMoeConfig,
    defaults={"partial_rotary_factor": 0.25, "head_dim": 256},
    fixed_keys={"use_qk_norm": True, "qk_norm": True, "attn_output_gate": True},
    harmless_keys=("mamba_ssm_dtype",),  # The state is always kept in float32.
    unquantized_modules=("in_proj_ba",),  # too small to be worth the rounding
)
QWEN3_5_TEXT = replace(
    QWEN3_NEXT,
    architecture="Qwen3_5ForCausalLM",
    build=partial(hybrid, in_projections=_separate_projections),
    config=HybridConfig,
    unquantized_modules=("in_proj_a", "in_proj_b"),
)
QWEN3_5_MOE_TEXT = replace(
    QWEN3_5_TEXT,
    architecture="Qwen3_5MoeForCausalLM",
    config=HybridMoeConfig,
    # Every layer has experts, so the config gives no size for a dense MLP.
    defaults={**QWEN3_NEXT.defaults, "intermediate_size": 1},
)
QWEN3_5 = Multimodal(
    architecture="Qwen3_5ForConditionalGeneration", text_families={"qwen3_5_text": QWEN3_5_TEXT}
)
QWEN3_5_MOE = Multimodal(
    architecture="Qwen3_5MoeForConditionalGeneration",
    text_families={"qwen3_5_moe_text": QWEN3_5_MOE_TEXT},
)
