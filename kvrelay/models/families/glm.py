"""GLM, which has DeepSeek's experts.

GLM-4.5 to 4.7 have attention with partial RoPE. GLM-4.7-Flash is built like DeepSeek-V3, and GLM-5
like DeepSeek-V3.2.
"""

from dataclasses import replace
from typing import ClassVar

from kvrelay.graph.ops import Node
from kvrelay.models.families.deepseek import DEEPSEEK_V3
from kvrelay.models.families.deepseek_moe import DeepseekMoeConfig, mlp_or_experts
from kvrelay.models.families.deepseek_sparse import DEEPSEEK_V32
from kvrelay.models.family import Family
from kvrelay.models.layers import Decoder
from kvrelay.models.shard import Shard


class GlmConfig(DeepseekMoeConfig, frozen=True):
    HAS_PARTIAL_ROPE: ClassVar[bool] = True

    use_qk_norm: bool = False


def glm4_moe(config: GlmConfig, shard: Shard) -> Node:
    decoder = Decoder(config, shard)
    bias = config.attention_bias
    x = decoder.embed()
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        x = layer.add(x, layer.attention(normed, qkv_bias=bias, qk_norm=config.use_qk_norm))
        normed = layer.norm(x, "post_attention_layernorm")
        x = layer.add(x, *mlp_or_experts(config, layer, normed))
    return decoder.lm_head(decoder.final_norm(x))


GLM4_MOE = Family(
    architecture="Glm4MoeForCausalLM",
    build=glm4_moe,
    config=GlmConfig,
    defaults={"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5},
    fixed_keys={"moe_router_dtype": "float32"},
)
_LATENT_DEFAULTS = {**DEEPSEEK_V3.defaults, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}
GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    architecture="Glm4MoeLiteForCausalLM",
    defaults=_LATENT_DEFAULTS | {"first_k_dense_replace": 1, "routed_scaling_factor": 1.8},
)
GLM_MOE_DSA = replace(
    DEEPSEEK_V32,
    architecture="GlmMoeDsaForCausalLM",
    defaults=_LATENT_DEFAULTS | {"first_k_dense_replace": 3, "indexer_rope_interleave": True},
)
