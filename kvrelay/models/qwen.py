"""Qwen2 (and 2.5) and Qwen3, dense."""

from kvrelay.kernels.ops import Node
from kvrelay.models.config import ModelConfig
from kvrelay.models.decoder import dense_decoder


def qwen2(config: ModelConfig) -> Node:
    return dense_decoder(config, windows=_windows(config), qkv_bias=True)


def qwen3(config: ModelConfig) -> Node:
    bias = config.attention_bias
    return dense_decoder(
        config, windows=_windows(config), qkv_bias=bias, output_bias=bias, qk_norm=True
    )


def _windows(config: ModelConfig) -> list[int | None]:
    if config.layer_types is not None:
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
    else:
        sliding = [layer >= config.max_window_layers for layer in range(config.num_hidden_layers)]
    window = config.sliding_window if config.use_sliding_window else None
    return [window if slides else None for slides in sliding]
