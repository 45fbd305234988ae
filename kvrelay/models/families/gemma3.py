"""Gemma 3: mostly windowed attention, and a norm before and after each part of a layer."""

from typing import Any, ClassVar, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.models.config import ModelConfig, section_of
from kvrelay.models.family import Family, Multimodal
from kvrelay.models.layers import Decoder, Layer
from kvrelay.models.rope import RopeConfig
from kvrelay.models.shard import Shard

_LOCAL_ROPE_THETA = 10_000.0


class GemmaConfig(ModelConfig, frozen=True):
    """What Gemma 3 and 4 have in common. `rope_parameters` are those of full attention."""

    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    DEFAULT_ROPE_THETA: ClassVar[float] = 1_000_000.0

    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    sliding_window: PositiveInt
    sliding_window_pattern: PositiveInt = 6  # Every so many layers, one has full attention.
    sliding_rope_parameters: RopeConfig
    final_logit_softcapping: PositiveFloat | None = None

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Gives each type of layer its own RoPE section, from the old or the new spelling."""
        fields = dict(raw)
        by_layer_type = section_of(fields, "rope_parameters")
        for key, value in by_layer_type.items():
            # Some versions of transformers save a null theta and a default type beside the two.
            if key not in cls.LAYER_TYPES and value not in (None, "default"):
                raise StartError(
                    f"rope_parameters.{key} is {value!r}. For Gemma it belongs inside "
                    f"{' or '.join(cls.LAYER_TYPES)}."
                )
        full = section_of(by_layer_type, "full_attention") | section_of(fields, "rope_scaling")
        sliding = {"rope_theta": fields.pop("rope_local_base_freq", _LOCAL_ROPE_THETA)}
        sliding |= section_of(by_layer_type, "sliding_attention")
        if "type" in sliding:
            sliding.setdefault("rope_type", sliding["type"])
        return fields | {
            "rope_scaling": None,
            "rope_parameters": full,
            "sliding_rope_parameters": sliding,
        }

    @model_validator(mode="after")
    def _check_sliding_rope(self) -> Self:
        rope = self.sliding_rope_parameters
        rope.check_head(self.head_dim)
        if rope.rotary_dim(self.head_dim) != self.head_dim:
            raise ValueError("sliding_attention has a partial_rotary_factor, which Gemma has not")
        return self

    @property
    def max_positions(self) -> int:
        """Gemma's max_position_embeddings already includes the factor of RoPE's scaling."""
        return self.max_position_embeddings

    def slides(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_type(index) == "sliding_attention"
        return (index + 1) % self.sliding_window_pattern != 0

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.slides(index) else None

    def layer_rope(self, index: int, head_dim: int) -> ops.Rope:
        return self.rope(head_dim, self.sliding_rope_parameters if self.slides(index) else None)


class Gemma3Config(GemmaConfig, frozen=True):
    query_pre_attn_scalar: PositiveFloat = 256


def gemma3(config: Gemma3Config, shard: Shard) -> ops.Node:
    decoder = Decoder(config, shard, norm_offset=1.0)
    x: ops.Node = ops.Scale(decoder.embed(), config.hidden_size**0.5)
    for layer in decoder.layers():
        attention = layer.attention(
            layer.norm(x, "input_layernorm"),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
            rope=config.layer_rope(layer.index, config.head_dim),
            window=config.window(layer.index),
            scale=config.query_pre_attn_scalar**-0.5,
        )
        x = add_attention(layer, x, attention)
        normed = layer.norm(x, "pre_feedforward_layernorm")
        mlp = layer.total(layer.mlp(normed, config.intermediate_size, glu=ops.GEGLU))
        x = ops.Add(x, layer.norm(mlp, "post_feedforward_layernorm"))
    return decoder.lm_head(decoder.final_norm(x), config.final_logit_softcapping)


def add_attention(layer: Layer, residual: ops.Node, attention: ops.Linear) -> ops.Node:
    """Returns the residual plus the normed output of attention."""
    normed = layer.norm(layer.total(attention), "post_attention_layernorm")
    return ops.Add(layer.kept_rows(residual), normed)


# Published configs leave out every key that has transformers' default, sizes included.
GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
GEMMA3_TEXT = Family(
    architecture="Gemma3ForCausalLM",
    build=gemma3,
    config=Gemma3Config,
    defaults=GEMMA_DEFAULTS
    | {"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096},
    overflows_float16=True,
)
GEMMA3 = Multimodal(
    architecture="Gemma3ForConditionalGeneration", text_families={"gemma3_text": GEMMA3_TEXT}
)
