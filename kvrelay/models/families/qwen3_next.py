"""Qwen3-Next: gated delta nets, with gated attention in every few layers."""

from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from kvrelay.graph import ops
from kvrelay.models.families.qwen import QwenMoeConfig
from kvrelay.models.layers import Blocks, Mixed, projection, span, weight
from kvrelay.models.shard import Shard


class Qwen3NextConfig(QwenMoeConfig, frozen=True):
    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")
    PARTIAL_ROPE: ClassVar[bool] = True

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
    def _heads_pair_up(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if not any(map(self.attends, range(self.num_hidden_layers))):
            raise ValueError("at least one layer must be of type full_attention")
        return self

    def attends(self, index: int) -> bool:
        if kind := self.layer_type(index):
            return kind == "full_attention"
        return (index + 1) % self.full_attention_interval == 0


def qwen3_next(config: Qwen3NextConfig, shard: Shard) -> ops.Node:
    blocks, bias = Blocks(config, shard, norm_offset=1.0), config.attention_bias

    def mix(x: ops.Node, layer: str, index: int) -> Mixed:
        if not config.attends(index):
            return _delta_net(config, blocks, x, f"{layer}.linear_attn")
        return blocks.attention(
            x, f"{layer}.self_attn", qkv_bias=bias, output_bias=bias, qk_norm=True, gated=True
        )

    def feed(x: ops.Node, layer: str, index: int, residual: ops.Node | None) -> ops.Node:
        name, inner = f"{layer}.mlp", config.shared_expert_intermediate_size
        if config.is_dense(index):
            return blocks.mlp(x, name, config.intermediate_size, residual)
        gate = ops.Linear(x, (projection(f"{name}.shared_expert_gate", 1, config.hidden_size),))
        shared = blocks.mlp(x, f"{name}.shared_expert", inner, residual, gate=gate)
        return config.experts(blocks, x, name, shared)

    return blocks.decoder(mix, feed)


def _delta_net(config: Qwen3NextConfig, blocks: Blocks, x: ops.Node, name: str) -> Mixed:
    total, hidden = config.linear_num_key_heads, config.hidden_size
    heads, fan = (
        blocks.shard.heads(total, "delta-net heads"),
        config.linear_num_value_heads // total,
    )
    keys, values = config.linear_key_head_dim, fan * config.linear_value_head_dim  # of a key head
    inputs = tuple(
        projection(f"{name}.in_proj_{part}", total * width, hidden, [span(heads, width)])
        for part, width in (("qkvz", 2 * keys + 2 * values), ("ba", 2 * fan))
    )
    # The convolution is stored as [all queries | all keys | all values].
    channels = [
        range(start + head * width, start + (head + 1) * width)
        for head in heads
        for start, width in ((0, keys), (total * keys, keys), (2 * total * keys, values))
    ]
    shape = (total * (2 * keys + values), 1, config.linear_conv_kernel_dim)
    node = ops.DeltaNet(
        ops.Linear(x, inputs),
        len(heads),
        fan,
        keys,
        config.linear_value_head_dim,
        convolution=weight(f"{name}.conv1d.weight", *shape, rows=channels),
        log_rate=weight(f"{name}.A_log", total * fan, rows=[span(heads, fan)]),
        decay_bias=weight(f"{name}.dt_bias", total * fan, rows=[span(heads, fan)]),
        norm=ops.Norm(weight(f"{name}.norm.weight", values // fan), config.rms_norm_eps),
    )
    return node, blocks.output(f"{name}.out_proj", total * values, span(heads, values))
