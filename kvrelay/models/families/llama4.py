"""Llama 4's text model: chunked attention with RoPE, and in some layers full attention without."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import PositiveInt, model_validator

from kvrelay.graph import ops
from kvrelay.models.config import ModelConfig, check_experts_per_token
from kvrelay.models.family import Family, Multimodal
from kvrelay.models.layers import Decoder, Layer
from kvrelay.models.shard import Shard


class Llama4Config(ModelConfig, frozen=True):
    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "chunked_attention")
    DEFAULT_ROPE_THETA: ClassVar[float] = 500_000.0

    intermediate_size_mlp: PositiveInt
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt = 1
    interleave_moe_layer_step: PositiveInt = 1
    moe_layers: tuple[int, ...] | None = None
    no_rope_layers: tuple[bool, ...] = ()  # Despite its name, it is true where a layer has RoPE.
    no_rope_layer_interval: PositiveInt = 4
    attention_chunk_size: PositiveInt | None = None
    use_qk_norm: bool = True
    attn_temperature_tuning: int = 1  # Early configs give 4 for true.
    floor_scale: PositiveInt = 8192
    attn_scale: float = 0.1

    @model_validator(mode="after")
    def _check_experts_and_layers(self) -> Self:
        check_experts_per_token(self.num_experts_per_tok, self.num_local_experts)
        if 0 < len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must have num_hidden_layers entries")
        return self

    def has_experts(self, index: int) -> bool:
        if self.moe_layers is not None:
            return index in self.moe_layers
        return (index + 1) % self.interleave_moe_layer_step == 0

    def has_rope(self, index: int) -> bool:
        if self.no_rope_layers:
            return self.no_rope_layers[index]
        return (index + 1) % self.no_rope_layer_interval != 0

    def is_chunked(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_type(index) == "chunked_attention"
        return self.has_rope(index)


def llama4(config: Llama4Config, shard: Shard) -> ops.Node:
    decoder = Decoder(config, shard)
    x = decoder.embed()
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        x = layer.add(x, _attention(config, layer, normed))
        normed = layer.norm(x, "post_attention_layernorm")
        if config.has_experts(layer.index):
            shared = layer.mlp(normed, config.intermediate_size, name="feed_forward.shared_expert")
            x = layer.add(x, shared, _routed_experts(config, layer, normed))
        else:
            x = layer.add(x, layer.mlp(normed, config.intermediate_size_mlp, name="feed_forward"))
    return decoder.lm_head(decoder.final_norm(x))


def _attention(config: Llama4Config, layer: Layer, x: ops.Node) -> ops.Linear:
    op_fields: dict[str, Any] = {}
    if config.is_chunked(layer.index):
        op_fields["chunk"] = config.attention_chunk_size
    if not config.has_rope(layer.index):
        op_fields["rope"] = None
        if config.attn_temperature_tuning:
            op_fields["temperature"] = ops.Temperature(config.floor_scale, config.attn_scale)
    elif config.use_qk_norm:
        # The model norms after rotating, and the op norms before. The orders differ only in that
        # the model's norm undoes the rotation's magnitude.
        op_fields["q_norm"] = op_fields["k_norm"] = ops.Norm(None, config.rms_norm_eps)
        op_fields["rope"] = replace(config.rope(config.head_dim), magnitude=1.0)
    bias = config.attention_bias
    return layer.attention(x, qkv_bias=bias, output_bias=bias, interleaved_rope=True, **op_fields)


def _routed_experts(config: Llama4Config, layer: Layer, x: ops.Node) -> ops.Experts:
    return layer.experts(
        x,
        layer.router(x, config.num_local_experts, name="feed_forward.router"),
        ops.Routing(config.num_experts_per_tok, "sigmoid", weigh_input=True),
        intermediate_size=config.intermediate_size,
        name="feed_forward.experts",
    )


LLAMA4_TEXT = Family(
    architecture="Llama4ForCausalLM",
    build=llama4,
    config=Llama4Config,
    defaults={"rms_norm_eps": 1e-5, "head_dim": 128, "attention_chunk_size": 8192},
    experts_are_transposed=True,
)
LLAMA4 = Multimodal(
    architecture="Llama4ForConditionalGeneration",
    text_families={"llama4_text": LLAMA4_TEXT},
    owns_lm_head=False,
)
