"""DeepSeek-V2, DeepSeek-V3 and Kimi: latent attention, with shared and routed experts."""

from dataclasses import replace

from pydantic import Field, PositiveInt

from kvrelay.graph import ops
from kvrelay.models.families.deepseek_moe import DeepseekMoeConfig, mlp_or_experts
from kvrelay.models.family import Family, Multimodal
from kvrelay.models.layers import Decoder, Layer
from kvrelay.models.shard import Shard
from kvrelay.models.slices import deinterleaved_rows, head_rows, projection, weight

_LATENT_NORM_EPS = 1e-6  # The norms inside attention do not follow rms_norm_eps.


class DeepseekConfig(DeepseekMoeConfig, frozen=True):
    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt = Field(multiple_of=2)
    v_head_dim: PositiveInt
    rope_interleave: bool = True

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim


def deepseek(config: DeepseekConfig, shard: Shard) -> ops.Node:
    decoder = Decoder(config, shard)
    x = decoder.embed()
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        low_rank = query_input(config, layer, normed)
        x = layer.add(x, latent_attention(config, layer, normed, low_rank))
        normed = layer.norm(x, "post_attention_layernorm")
        x = layer.add(x, *mlp_or_experts(config, layer, normed))
    return decoder.lm_head(decoder.final_norm(x))


def query_input(config: DeepseekConfig, layer: Layer, x: ops.Node) -> ops.Node:
    """Returns what the queries are projected from: x, or its normed low-rank form."""
    if not config.q_lora_rank:
        return x
    module = layer.path("self_attn")
    q_a_proj = projection(
        f"{module}.q_a_proj", config.q_lora_rank, config.hidden_size, bias=config.attention_bias
    )
    q_a_norm = _latent_norm(f"{module}.q_a_layernorm", config.q_lora_rank)
    return ops.RmsNorm(ops.Linear(x, (q_a_proj,)), q_a_norm)


def latent_attention(
    config: DeepseekConfig,
    layer: Layer,
    x: ops.Node,
    low_rank: ops.Node,
    selection: ops.Indexer | None = None,
) -> ops.Linear:
    """Returns attention up to o_proj. `low_rank` is what `query_input` gives for x."""
    module = layer.path("self_attn")
    heads = layer.shard.heads(config.num_attention_heads, "attention heads")
    kv_a_proj = projection(
        f"{module}.kv_a_proj_with_mqa",
        outputs=config.kv_lora_rank + config.qk_rope_head_dim,
        inputs=config.hidden_size,
        rows=_rows_ending_in_rope(config, start=0, nope_dim=config.kv_lora_rank),
        bias=config.attention_bias,
    )
    kv_head_dim = config.qk_nope_head_dim + config.v_head_dim
    kv_b_shape = (config.num_attention_heads * kv_head_dim, config.kv_lora_rank)
    kv_b_rows = [head_rows(heads, kv_head_dim)]
    attention = ops.LatentAttention(
        _queries(config, module, low_rank, heads),
        latent=ops.Linear(x, (kv_a_proj,)),
        heads=len(heads),
        qk_nope_head_dim=config.qk_nope_head_dim,
        value_dim=config.v_head_dim,
        latent_dim=config.kv_lora_rank,
        rope=config.rope(config.qk_rope_head_dim),
        norm=_latent_norm(f"{module}.kv_a_layernorm", config.kv_lora_rank),
        kv_b_proj=weight(f"{module}.kv_b_proj.weight", *kv_b_shape, rows=kv_b_rows),
        scale=config.rope_parameters.softmax_mscale() / config.qk_head_dim**0.5,
        kv_scales=ops.KvScales(module, heads=range(1), all_heads=1),  # All heads share the latent.
        selection=selection,
    )
    return layer.attention_output(
        attention,
        "self_attn.o_proj",
        inputs=config.num_attention_heads * config.v_head_dim,
        columns=head_rows(heads, config.v_head_dim),
        bias=config.attention_bias,
    )


def _queries(config: DeepseekConfig, module: str, x: ops.Node, heads: range) -> ops.Node:
    outputs = config.num_attention_heads * config.qk_head_dim
    rows = []
    for head in heads:
        start = head * config.qk_head_dim
        rows += _rows_ending_in_rope(config, start, nope_dim=config.qk_nope_head_dim)
    name = "q_b_proj" if config.q_lora_rank else "q_proj"
    inputs = config.q_lora_rank or config.hidden_size
    return ops.Linear(x, (projection(f"{module}.{name}", outputs, inputs, rows=rows),))


def _rows_ending_in_rope(config: DeepseekConfig, start: int, nope_dim: int) -> list[range]:
    """Returns the rows of a vector of which RoPE rotates all but the first `nope_dim`."""
    rope_start = start + nope_dim
    if config.rope_interleave:
        return [range(start, rope_start), *deinterleaved_rows(rope_start, config.qk_rope_head_dim)]
    return [range(start, rope_start + config.qk_rope_head_dim)]


def _latent_norm(module: str, width: int) -> ops.Norm:
    return ops.Norm(weight(f"{module}.weight", width), _LATENT_NORM_EPS)


# Latent attention has no use for head_dim. The default keeps it from being derived from sizes
# that need not divide.
_UNUSED_HEAD_DIM = 64

DEEPSEEK_V2 = Family(
    architecture="DeepseekV2ForCausalLM",
    build=deepseek,
    config=DeepseekConfig,
    defaults={
        "head_dim": _UNUSED_HEAD_DIM,
        "scoring_func": "softmax",
        "topk_method": "greedy",
        "norm_topk_prob": False,
    },
    fixed_keys={"moe_router_dtype": "float32"},
    unquantized_modules=("kv_b_proj",),  # Back ends would only dequantize it again, to absorb it.
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V2,
    architecture="DeepseekV3ForCausalLM",
    defaults={
        "head_dim": _UNUSED_HEAD_DIM,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
)
# When transformers saves Kimi-K2.5, it gives the text model's layers the vision tower's name.
_KIMI_K25_TEXT = replace(DEEPSEEK_V3, tensor_renames={"model.blocks.": "model.layers."})
KIMI_K25 = Multimodal(
    architecture="KimiK25ForConditionalGeneration",
    text_families={"kimi_k2": _KIMI_K25_TEXT, "deepseek_v3": _KIMI_K25_TEXT},
    harmless_keys=(
        "ignore_index",
        "projection_hidden_size",
        "projection_layer_norm_eps",
        "use_unified_vision_chunk",
    ),
)
