"""Llama, up to Llama 3."""

from kvrelay.graph.ops import Node
from kvrelay.models.config import ModelConfig
from kvrelay.models.family import Family
from kvrelay.models.layers import Decoder
from kvrelay.models.shard import Shard


def llama(config: ModelConfig, shard: Shard) -> Node:
    decoder = Decoder(config, shard)
    bias = config.attention_bias
    x = decoder.embed()
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        x = layer.add(x, layer.attention(normed, qkv_bias=bias, output_bias=bias))
        normed = layer.norm(x, "post_attention_layernorm")
        x = layer.add(x, layer.mlp(normed, config.intermediate_size, bias=config.mlp_bias))
    return decoder.lm_head(decoder.final_norm(x))


LLAMA = Family(
    architecture="LlamaForCausalLM",
    build=llama,
    defaults={"max_position_embeddings": 2048},
)
