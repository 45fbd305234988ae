"""Llama and Mistral."""

from kvrelay.kernels.ops import Node
from kvrelay.models.config import ModelConfig
from kvrelay.models.decoder import dense_decoder


def llama(config: ModelConfig) -> Node:
    return dense_decoder(
        config,
        windows=[None] * config.num_hidden_layers,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def mistral(config: ModelConfig) -> Node:
    kinds = config.layer_types or ["sliding_attention"] * config.num_hidden_layers
    windows = [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]
    return dense_decoder(config, windows=windows)
