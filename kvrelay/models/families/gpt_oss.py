"""gpt-oss: attention with sinks, a window in every second layer, and experts with biases."""

from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from kvrelay.graph import ops
from kvrelay.models.families.mistral import MixtralConfig
from kvrelay.models.family import Family
from kvrelay.models.layers import Decoder, Layer
from kvrelay.models.shard import Shard
from kvrelay.models.slices import weight


class GptOssConfig(MixtralConfig, frozen=True):
    DEFAULT_ROPE_THETA: ClassVar[float] = 150_000.0

    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    def slides(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_type(index) == "sliding_attention"
        return index % 2 == 0


def gpt_oss(config: GptOssConfig, shard: Shard) -> ops.Node:
    decoder = Decoder(config, shard)
    x = decoder.embed()
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        x = layer.add(x, _attention(config, layer, normed))
        normed = layer.norm(x, "post_attention_layernorm")
        x = layer.add(x, _experts(config, layer, normed))
    return decoder.lm_head(decoder.final_norm(x))


def _attention(config: GptOssConfig, layer: Layer, x: ops.Node) -> ops.Linear:
    heads = layer.heads()
    return layer.attention(
        x,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        window=config.sliding_window if config.slides(layer.index) else None,
        sinks=weight(f"{heads.module}.sinks", heads.total_heads, rows=[heads.query_heads]),
    )


def _experts(config: GptOssConfig, layer: Layer, x: ops.Node) -> ops.Experts:
    return layer.experts(
        x,
        layer.router(x, config.num_local_experts, name="mlp.router", bias=True),
        ops.Routing(config.num_experts_per_tok, "softmax", normalize=True),
        intermediate_size=config.intermediate_size,
        glu=ops.Glu("clamped", config.swiglu_alpha, config.swiglu_limit),
        bias=True,
    )


GPT_OSS = Family(
    architecture="GptOssForCausalLM",
    build=gpt_oss,
    config=GptOssConfig,
    defaults={
        "attention_bias": True,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    # These are OpenAI's own names for what other keys say. transformers does not read them.
    harmless_keys=("experts_per_token", "initial_context_length"),
    experts_are_transposed=True,
    experts_are_interleaved=True,
)
