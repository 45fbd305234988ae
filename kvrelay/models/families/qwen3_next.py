"""Qwen3-Next: gated delta nets, with gated attention in every few layers."""

from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from kvrelay.graph import ops
from kvrelay.models.families.qwen import QwenMoeConfig, routed_experts
from kvrelay.models.family import Family
from kvrelay.models.layers import Decoder, Layer, head_rows, projection, weight
from kvrelay.models.shard import Shard


class Qwen3NextConfig(QwenMoeConfig, frozen=True):
    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")
    HAS_PARTIAL_ROPE: ClassVar[bool] = True

    use_sliding_window: Literal[False] = False
    norm_topk_prob: bool = True
    shared_expert_intermediate_size: PositiveInt
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_conv_kernel_dim: PositiveInt = 4

    @model_validator(mode="after")
    def _check_heads_and_layers(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if not any(map(self.has_full_attention, range(self.num_hidden_layers))):
            raise ValueError("at least one layer must be of type full_attention")
        return self

    def has_full_attention(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_type(index) == "full_attention"
        return (index + 1) % self.full_attention_interval == 0


def qwen3_next(config: Qwen3NextConfig, shard: Shard) -> ops.Node:
    decoder = Decoder(config, shard, norm_offset=1.0)
    x = decoder.embed()
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        if config.has_full_attention(layer.index):
            x = layer.add(x, _gated_attention(config, layer, normed))
        else:
            x = layer.add(x, _gated_delta_net(config, layer, normed))
        normed = layer.norm(x, "post_attention_layernorm")
        if config.has_experts(layer.index):
            shared = _shared_expert(config, layer, normed)
            x = layer.add(x, shared, routed_experts(config, layer, normed))
        else:
            x = layer.add(x, layer.mlp(normed, config.intermediate_size))
    return decoder.lm_head(decoder.final_norm(x))


def _gated_attention(config: Qwen3NextConfig, layer: Layer, x: ops.Node) -> ops.Linear:
    bias = config.attention_bias
    return layer.attention(x, qkv_bias=bias, output_bias=bias, qk_norm=True, output_gate=True)


def _shared_expert(config: Qwen3NextConfig, layer: Layer, x: ops.Node) -> ops.Linear:
    gate = projection(layer.path("mlp.shared_expert_gate"), 1, config.hidden_size)
    return layer.mlp(
        x,
        config.shared_expert_intermediate_size,
        name="mlp.shared_expert",
        output_gate=ops.Linear(x, (gate,)),
    )


def _gated_delta_net(config: Qwen3NextConfig, layer: Layer, x: ops.Node) -> ops.Linear:
    """Returns linear attention. A rank holds some key heads, each with all its value heads."""
    module = layer.path("linear_attn")
    num_key_heads = config.linear_num_key_heads
    num_value_heads = config.linear_num_value_heads
    key_heads = layer.shard.heads(num_key_heads, "delta-net heads")
    values_per_key = num_value_heads // num_key_heads
    value_heads = head_rows(key_heads, values_per_key)
    key_dim = config.linear_key_head_dim
    values_width = values_per_key * config.linear_value_head_dim  # for one key head

    def in_proj(suffix: str, width: int) -> ops.Projection:
        name = f"{module}.in_proj_{suffix}"
        rows = [head_rows(key_heads, width)]
        return projection(name, num_key_heads * width, config.hidden_size, rows=rows)

    qkvz = in_proj("qkvz", 2 * key_dim + 2 * values_width)
    ba = in_proj("ba", 2 * values_per_key)
    norm_weight = weight(f"{module}.norm.weight", config.linear_value_head_dim)
    delta_net = ops.DeltaNet(
        ops.Linear(x, (qkvz, ba)),
        len(key_heads),
        values_per_key,
        key_dim,
        config.linear_value_head_dim,
        convolution=_convolution(config, module, key_heads, values_width),
        log_rate=weight(f"{module}.A_log", num_value_heads, rows=[value_heads]),
        decay_bias=weight(f"{module}.dt_bias", num_value_heads, rows=[value_heads]),
        norm=ops.Norm(norm_weight, config.rms_norm_eps),
    )
    return layer.attention_output(
        delta_net,
        "linear_attn.out_proj",
        inputs=num_key_heads * values_width,
        columns=head_rows(key_heads, values_width),
    )


def _convolution(
    config: Qwen3NextConfig, module: str, key_heads: range, values_width: int
) -> ops.Weight:
    """Returns the channels head by head. They are stored as [all q | all k | all v]."""
    key_dim = config.linear_key_head_dim
    keys_start = config.linear_num_key_heads * key_dim
    values_start = 2 * keys_start
    channels = []
    for head in key_heads:
        for start, width in ((0, key_dim), (keys_start, key_dim), (values_start, values_width)):
            channels.append(range(start + head * width, start + (head + 1) * width))
    num_channels = values_start + config.linear_num_key_heads * values_width
    shape = (num_channels, 1, config.linear_conv_kernel_dim)
    return weight(f"{module}.conv1d.weight", *shape, rows=channels)


QWEN3_NEXT = Family(
    architecture="Qwen3NextForCausalLM",
    build=qwen3_next,
    config=Qwen3NextConfig,
    defaults={"partial_rotary_factor": 0.25, "head_dim": 256},
    fixed_keys={"use_qk_norm": True, "qk_norm": True, "attn_output_gate": True},
    unquantized_modules=("in_proj_ba",),  # too small to be worth the rounding
)
