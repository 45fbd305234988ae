"""Mistral, Ministral 3 and Mixtral: Llama's layers, with a sliding window and no biases."""

from typing import Any, ClassVar, Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from kvrelay.graph import ops
from kvrelay.models.config import SlidingWindowConfig, check_experts_per_token, rope_section
from kvrelay.models.family import Family, Multimodal
from kvrelay.models.layers import Decoder, Layer, PartialOutput
from kvrelay.models.shard import Shard

# Mixtral's names for its experts, which MiniMax-M2 has too.
MIXTRAL_NAMES = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
}


class Ministral3Config(SlidingWindowConfig, frozen=True):
    llama_4_scaling_beta: float

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        key, rope = rope_section(raw)
        rope.pop("max_position_embeddings", None)  # a copy, which nothing reads
        beta = rope.pop("llama_4_scaling_beta", None)
        return raw | {key: rope, "llama_4_scaling_beta": beta}

    @model_validator(mode="after")
    def _check_trained_length(self) -> Self:
        if self.rope_parameters.original_max_position_embeddings is None:
            raise ValueError("rope_parameters.original_max_position_embeddings is missing")
        return self

    @property
    def temperature(self) -> ops.Temperature:
        step = self.rope_parameters.original_max_position_embeddings
        assert step is not None
        return ops.Temperature(step, self.llama_4_scaling_beta, shift=0)


class MixtralConfig(SlidingWindowConfig, frozen=True):
    DEFAULT_ROPE_THETA: ClassVar[float] = 1_000_000.0

    num_local_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: PositiveInt = 2

    @model_validator(mode="after")
    def _check_routing(self) -> Self:
        check_experts_per_token(self.num_experts_per_tok, self.num_local_experts)
        return self


def mistral(config: SlidingWindowConfig, shard: Shard) -> ops.Node:
    decoder = Decoder(config, shard)
    temperature = config.temperature if isinstance(config, Ministral3Config) else None
    x = decoder.embed()
    for layer in decoder.layers():
        slides = config.layer_type(layer.index) != "full_attention"
        window = config.sliding_window if slides else None
        normed = layer.norm(x, "input_layernorm")
        x = layer.add(x, layer.attention(normed, window=window, temperature=temperature))
        normed = layer.norm(x, "post_attention_layernorm")
        x = layer.add(x, _mlp_or_experts(config, layer, normed))
    return decoder.lm_head(decoder.final_norm(x))


def _mlp_or_experts(config: SlidingWindowConfig, layer: Layer, x: ops.Node) -> PartialOutput:
    if not isinstance(config, MixtralConfig):
        return layer.mlp(x, config.intermediate_size)
    router = layer.router(x, config.num_local_experts)
    routing = ops.Routing(config.num_experts_per_tok, "softmax", normalize=True)
    return layer.experts(x, router, routing, intermediate_size=config.intermediate_size)


MISTRAL = Family(
    architecture="MistralForCausalLM",
    build=mistral,
    config=SlidingWindowConfig,
    defaults={"sliding_window": 4096},
)
MINISTRAL3 = Family(
    architecture="Ministral3ForCausalLM",
    build=mistral,
    config=Ministral3Config,
    defaults={"head_dim": 128, "rms_norm_eps": 1e-5},
)
MISTRAL3 = Multimodal(
    architecture="Mistral3ForConditionalGeneration",
    text_families={"mistral": MISTRAL, "ministral3": MINISTRAL3},
    harmless_keys=("multimodal_projector_bias", "projector_hidden_act", "spatial_merge_size"),
)
MIXTRAL = Family(
    architecture="MixtralForCausalLM",
    build=mistral,
    config=MixtralConfig,
    defaults={"rms_norm_eps": 1e-5},
    tensor_renames=MIXTRAL_NAMES,
)
