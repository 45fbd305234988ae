"""Qwen2 and 2.5, Qwen3, Qwen3-MoE, and the text models of Qwen3-VL."""

from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from kvrelay.graph import ops
from kvrelay.models.config import SlidingWindowConfig, check_experts_per_token
from kvrelay.models.family import Family, Multimodal
from kvrelay.models.layers import Decoder, Layer
from kvrelay.models.shard import Shard


class QwenMoeConfig(SlidingWindowConfig, frozen=True):
    num_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    @model_validator(mode="after")
    def _check_routing(self) -> Self:
        check_experts_per_token(self.num_experts_per_tok, self.num_experts)
        return self

    @model_validator(mode="after")
    def _check_all_layers_slide_or_none(self) -> Self:
        if self.use_sliding_window and "full_attention" in (self.layer_types or ()):
            raise ValueError("layer_types has full_attention, which use_sliding_window rules out")
        return self

    def has_experts(self, index: int) -> bool:
        is_sparse_step = (index + 1) % self.decoder_sparse_step == 0
        return is_sparse_step and index not in self.mlp_only_layers


class Qwen3VlConfig(SlidingWindowConfig, frozen=True):
    """For text, the three axes of Qwen3-VL's RoPE have one position, which makes it Qwen3's."""

    DEFAULT_ROPE_THETA: ClassVar[float] = 500_000.0

    use_sliding_window: Literal[False] = False


class Qwen3VlMoeConfig(Qwen3VlConfig, QwenMoeConfig, frozen=True):
    norm_topk_prob: Literal[True] = True


def qwen2(config: SlidingWindowConfig, shard: Shard) -> ops.Node:
    decoder = Decoder(config, shard)
    x = decoder.embed()
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        x = layer.add(x, layer.attention(normed, qkv_bias=True, window=_window(config, layer)))
        normed = layer.norm(x, "post_attention_layernorm")
        x = layer.add(x, layer.mlp(normed, config.intermediate_size))
    return decoder.lm_head(decoder.final_norm(x))


def qwen3(config: SlidingWindowConfig, shard: Shard) -> ops.Node:
    decoder = Decoder(config, shard)
    x = decoder.embed()
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        attention = layer.attention(
            normed,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
            window=_window(config, layer),
        )
        x = layer.add(x, attention)
        normed = layer.norm(x, "post_attention_layernorm")
        if isinstance(config, QwenMoeConfig) and config.has_experts(layer.index):
            x = layer.add(x, routed_experts(config, layer, normed))
        else:
            x = layer.add(x, layer.mlp(normed, config.intermediate_size))
    return decoder.lm_head(decoder.final_norm(x))


def routed_experts(config: QwenMoeConfig, layer: Layer, x: ops.Node) -> ops.Experts:
    routing = ops.Routing(config.num_experts_per_tok, "softmax", normalize=config.norm_topk_prob)
    router = layer.router(x, config.num_experts)
    return layer.experts(x, router, routing, intermediate_size=config.moe_intermediate_size)


def _window(config: SlidingWindowConfig, layer: Layer) -> int | None:
    if not config.use_sliding_window:
        return None
    if config.layer_types:
        slides = config.layer_type(layer.index) == "sliding_attention"
    elif isinstance(config, QwenMoeConfig):
        slides = True  # transformers ignores max_window_layers for this family
    else:
        slides = layer.index >= config.max_window_layers
    return config.sliding_window if slides else None


QWEN2 = Family(
    architecture="Qwen2ForCausalLM",
    build=qwen2,
    config=SlidingWindowConfig,
    defaults={"sliding_window": 4096},
)
QWEN3 = Family(
    architecture="Qwen3ForCausalLM",
    build=qwen3,
    config=SlidingWindowConfig,
    defaults={"sliding_window": 4096, "head_dim": 128},
    fixed_keys={"use_qk_norm": True, "qk_norm": True},
)
QWEN3_MOE = Family(
    architecture="Qwen3MoeForCausalLM",
    build=qwen3,
    config=QwenMoeConfig,
    defaults={"sliding_window": 4096},
    fixed_keys=QWEN3.fixed_keys,
)
QWEN3_VL = Multimodal(
    architecture="Qwen3VLForConditionalGeneration",
    text_families={"qwen3_vl_text": replace(QWEN3, config=Qwen3VlConfig)},
)
QWEN3_VL_MOE = Multimodal(
    architecture="Qwen3VLMoeForConditionalGeneration",
    text_families={
        "qwen3_vl_moe_text": replace(
            QWEN3_MOE, config=Qwen3VlMoeConfig, experts_are_transposed=True
        )
    },
)
