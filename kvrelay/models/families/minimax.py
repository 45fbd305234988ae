"""MiniMax-M2: experts in every layer, and a norm over all the heads' queries, and their keys."""

from typing import Any, ClassVar, Literal

from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.models.families.mistral import MIXTRAL_NAMES, MixtralConfig
from kvrelay.models.family import Family
from kvrelay.models.layers import Decoder, Layer
from kvrelay.models.shard import Shard
from kvrelay.models.slices import weight


class MiniMaxConfig(MixtralConfig, frozen=True):
    HAS_PARTIAL_ROPE: ClassVar[bool] = True
    DEFAULT_ROPE_THETA: ClassVar[float] = 5_000_000.0

    sliding_window: None = None
    attn_type_list: tuple[Literal[1], ...] = ()  # 0 would be MiniMax-M1's linear attention.

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        fields = dict(raw)
        rotary_dim = fields.pop("rotary_dim", None)
        if rotary_dim is not None:
            try:
                fields.setdefault("partial_rotary_factor", rotary_dim / fields["head_dim"])
            except (TypeError, ZeroDivisionError):
                raise StartError("rotary_dim and head_dim must be positive numbers.") from None
        return fields


def minimax_m2(config: MiniMaxConfig, shard: Shard) -> ops.Node:
    decoder = Decoder(config, shard)
    x = decoder.embed()
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        x = layer.add(x, _attention(config, layer, normed))
        normed = layer.norm(x, "post_attention_layernorm")
        x = layer.add(x, _experts(config, layer, normed))
    return decoder.lm_head(decoder.final_norm(x))


def _attention(config: MiniMaxConfig, layer: Layer, x: ops.Node) -> ops.Linear:
    heads = layer.heads()
    q_weight = weight(f"{heads.module}.q_norm.weight", heads.query_size, rows=[heads.query_rows])
    k_weight = weight(f"{heads.module}.k_norm.weight", heads.kv_size, rows=[heads.kv_rows])
    norms = (ops.Norm(q_weight, config.rms_norm_eps), ops.Norm(k_weight, config.rms_norm_eps))

    qkv = heads.qkv(x)
    # If ranks hold copies of the KV heads, each head has equally many, so the mean is the same.
    sums = ops.SumSquares(qkv, (len(heads.query_rows), len(heads.kv_rows)))
    normed = ops.SectionNorm(qkv, layer.decoder.all_reduce(sums), norms, layer.shard.size)
    return layer.o_proj(heads.attend(normed, config.rope(heads.head_dim)), heads)


def _experts(config: MiniMaxConfig, layer: Layer, x: ops.Node) -> ops.Experts:
    num_experts = config.num_local_experts
    bias = weight(layer.path("mlp.e_score_correction_bias"), num_experts)
    return layer.experts(
        x,
        layer.router(x, num_experts, float32=True),  # The checkpoint stores it in float32.
        ops.Routing(config.num_experts_per_tok, "sigmoid", bias=bias, normalize=True),
        intermediate_size=config.intermediate_size,
    )


MINIMAX_M2 = Family(
    architecture="MiniMaxM2ForCausalLM",
    build=minimax_m2,
    config=MiniMaxConfig,
    defaults={"head_dim": 128, "num_experts_per_tok": 8},
    fixed_keys={
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "use_routing_bias": True,
        "scoring_func": "sigmoid",
        # The first release has these too, from the code that MiniMax-M1 shares with it.
        "layernorm_full_attention_beta": 1,
        "layernorm_mlp_beta": 1,
        "shared_moe_mode": "sigmoid",
    },
    harmless_keys=("use_mtp", "layernorm_linear_attention_beta", "mlp_intermediate_size"),
    tensor_renames=MIXTRAL_NAMES,
)
