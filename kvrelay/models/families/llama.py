"""Llama and Mistral."""

from kvrelay.graph.ops import Node
from kvrelay.models.config import ModelConfig, WindowedConfig
from kvrelay.models.layers import Blocks, Mixed
from kvrelay.models.shard import Shard


def llama(config: ModelConfig, shard: Shard) -> Node:
    blocks, bias = Blocks(config, shard), config.attention_bias

    def mix(x: Node, layer: str, index: int) -> Mixed:
        return blocks.attention(x, f"{layer}.self_attn", qkv_bias=bias, output_bias=bias)

    def feed(x: Node, layer: str, index: int, residual: Node | None) -> Node:
        inner = config.intermediate_size
        return blocks.mlp(x, f"{layer}.mlp", inner, residual, bias=config.mlp_bias)

    return blocks.decoder(mix, feed)


def mistral(config: WindowedConfig, shard: Shard) -> Node:
    blocks = Blocks(config, shard)

    def mix(x: Node, layer: str, index: int) -> Mixed:
        slides = config.layer_type(index) != "full_attention"
        window = config.sliding_window if slides else None
        return blocks.attention(x, f"{layer}.self_attn", window=window)

    def feed(x: Node, layer: str, index: int, residual: Node | None) -> Node:
        return blocks.mlp(x, f"{layer}.mlp", config.intermediate_size, residual)

    return blocks.decoder(mix, feed)
