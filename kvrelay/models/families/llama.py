"""Llama, and Mistral, which is Llama with a sliding window and no biases."""

from kvrelay.graph.ops import Node
from kvrelay.models.config import ModelConfig, SlidingWindowConfig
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


def mistral(config: SlidingWindowConfig, shard: Shard) -> Node:
    decoder = Decoder(config, shard)
    x = decoder.embed()
    for layer in decoder.layers():
        slides = config.layer_type(layer.index) != "full_attention"
        window = config.sliding_window if slides else None
        normed = layer.norm(x, "input_layernorm")
        x = layer.add(x, layer.attention(normed, window=window))
        normed = layer.norm(x, "post_attention_layernorm")
        x = layer.add(x, layer.mlp(normed, config.intermediate_size))
    return decoder.lm_head(decoder.final_norm(x))


LLAMA = Family(
    architecture="LlamaForCausalLM",
    build=llama,
    defaults={"max_position_embeddings": 2048},
)
MISTRAL = Family(
    architecture="MistralForCausalLM",
    build=mistral,
    config=SlidingWindowConfig,
    defaults={"sliding_window": 4096},
)
