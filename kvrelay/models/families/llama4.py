"""Llama 4's text model: chunked attention with RoPE, and in some layers full attention without."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import PositiveInt, model_validator

from kvrelay.graph import ops
from kvrelay.models.config import ModelConfig, check_experts
from kvrelay.models.layers import Blocks, Mixed
from kvrelay.models.shard import Shard


class Llama4Config(ModelConfig, frozen=True):
    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "chunked_attention")
    DEFAULT_THETA: ClassVar[float] = 500_000.0

    intermediate_size_mlp: PositiveInt
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt = 1
    interleave_moe_layer_step: PositiveInt = 1
    moe_layers: tuple[int, ...] | None = None
    no_rope_layers: tuple[bool, ...] = ()  # despite its name, true where a layer has RoPE
    no_rope_layer_interval: PositiveInt = 4
    attention_chunk_size: PositiveInt | None = None
    use_qk_norm: bool = True
    attn_temperature_tuning: int = 1  # early configs give 4 for true
    floor_scale: PositiveInt = 8192
    attn_scale: float = 0.1

    @model_validator(mode="after")
    def _covers_every_layer(self) -> Self:
        check_experts(self.num_experts_per_tok, self.num_local_experts)
        if 0 < len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must have num_hidden_layers entries")
        return self


def llama4(config: Llama4Config, shard: Shard) -> ops.Node:
    blocks, bias, step = (
        Blocks(config, shard),
        config.attention_bias,
        config.interleave_moe_layer_step,
    )
    every = range(config.num_hidden_layers)
    sparse = every[step - 1 :: step] if config.moe_layers is None else config.moe_layers
    rotates = config.no_rope_layers or [(i + 1) % config.no_rope_layer_interval > 0 for i in every]

    def mix(x: ops.Node, layer: str, index: int) -> Mixed:
        kind = config.layer_type(index)
        chunked = kind == "chunked_attention" if kind else rotates[index]
        fields: dict[str, Any] = {"chunk": config.attention_chunk_size if chunked else None}
        if not rotates[index]:
            fields["rope"] = None
            if config.attn_temperature_tuning:
                fields["temperature"] = ops.Temperature(config.floor_scale, config.attn_scale)
        elif config.use_qk_norm:
            # The model norms after rotating, which only undoes the rotation's magnitude.
            fields["q_norm"] = fields["k_norm"] = ops.Norm(None, config.rms_norm_eps)
            fields["rope"] = replace(config.rope(config.head_dim), magnitude=1.0)
        return blocks.attention(
            x, f"{layer}.self_attn", qkv_bias=bias, output_bias=bias, paired_rope=True, **fields
        )

    def feed(x: ops.Node, layer: str, index: int, residual: ops.Node | None) -> ops.Node:
        name, inner = f"{layer}.feed_forward", config.intermediate_size
        if index not in sparse:
            return blocks.mlp(x, name, config.intermediate_size_mlp, residual)
        shared = blocks.mlp(x, f"{name}.shared_expert", inner, residual)
        routing = ops.Routing(config.num_experts_per_tok, "sigmoid", weigh_input=True)
        count = config.num_local_experts
        return blocks.experts(x, name, count, inner, routing, shared, router="router")

    return blocks.decoder(mix, feed)
