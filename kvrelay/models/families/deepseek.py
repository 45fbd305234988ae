"""DeepSeek-V2, DeepSeek-V3 and Kimi-K2: latent attention, with shared and routed experts."""

from functools import partial

from pydantic import Field, PositiveInt

from kvrelay.graph import ops
from kvrelay.models.families.deepseek_moe import DeepseekMoeConfig
from kvrelay.models.layers import Blocks, Mixed, projection, span, unpaired, weight
from kvrelay.models.shard import Shard

_INNER_EPS = 1e-6  # the norms inside attention do not follow rms_norm_eps


class DeepseekConfig(DeepseekMoeConfig, frozen=True):
    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt = Field(multiple_of=2)
    v_head_dim: PositiveInt
    rope_interleave: bool = True


def deepseek(config: DeepseekConfig, shard: Shard) -> ops.Node:
    blocks, hidden, bias = Blocks(config, shard), config.hidden_size, config.attention_bias
    total, rank, value = config.num_attention_heads, config.kv_lora_rank, config.v_head_dim
    plain, rotary = config.qk_nope_head_dim, config.qk_rope_head_dim
    heads = shard.heads(total, "attention heads")

    def rows(start: int, kept: int) -> list[range]:
        """Those of a vector that ends in a rotary part."""
        if config.rope_interleave:
            return [range(start, start + kept), *unpaired(start + kept, rotary)]
        return [range(start, start + kept + rotary)]

    def queries(x: ops.Node, name: str) -> ops.Node:
        held = [run for head in heads for run in rows(head * (plain + rotary), plain)]
        last, inputs = "q_proj", hidden
        if config.q_lora_rank:
            last, inputs = "q_b_proj", config.q_lora_rank
            x = ops.Linear(x, (projection(f"{name}.q_a_proj", inputs, hidden, bias=bias),))
            x = ops.RmsNorm(x, ops.Norm(weight(f"{name}.q_a_layernorm.weight", inputs), _INNER_EPS))
        return ops.Linear(
            x, (projection(f"{name}.{last}", total * (plain + rotary), inputs, held),)
        )

    def mix(x: ops.Node, layer: str, index: int) -> Mixed:
        name, width = f"{layer}.self_attn", plain + value
        latent = projection(
            f"{name}.kv_a_proj_with_mqa", rank + rotary, hidden, rows(0, rank), bias
        )
        node = ops.LatentAttention(
            queries(x, name),
            ops.Linear(x, (latent,)),
            len(heads),
            plain,
            value,
            rank,
            config.rope(rotary),
            ops.Norm(weight(f"{name}.kv_a_layernorm.weight", rank), _INNER_EPS),
            weight(f"{name}.kv_b_proj.weight", total * width, rank, rows=[span(heads, width)]),
            scale=config.rope_parameters.score_gain() / (plain + rotary) ** 0.5,
            kv_scales=ops.KvScales(name, range(1), 1),
        )
        return node, blocks.output(f"{name}.o_proj", total * value, span(heads, value), bias)

    return blocks.decoder(mix, partial(config.feed, blocks))
