"""GLM-4.5 to 4.7."""

from functools import partial
from typing import ClassVar

from kvrelay.graph.ops import Node
from kvrelay.models.families.deepseek_moe import DeepseekMoeConfig
from kvrelay.models.layers import Blocks, Mixed
from kvrelay.models.shard import Shard


class GlmConfig(DeepseekMoeConfig, frozen=True):
    PARTIAL_ROPE: ClassVar[bool] = True

    use_qk_norm: bool = False


def glm4_moe(config: GlmConfig, shard: Shard) -> Node:
    blocks, bias = Blocks(config, shard), config.attention_bias

    def mix(x: Node, layer: str, index: int) -> Mixed:
        return blocks.attention(x, f"{layer}.self_attn", qkv_bias=bias, qk_norm=config.use_qk_norm)

    return blocks.decoder(mix, partial(config.feed, blocks))
