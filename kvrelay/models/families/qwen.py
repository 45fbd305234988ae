"""Qwen2 (and 2.5), Qwen3 and Qwen3-MoE."""

from typing import Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from kvrelay.graph.ops import Node, Routing
from kvrelay.models.config import WindowedConfig, check_experts
from kvrelay.models.layers import Blocks, Mixed
from kvrelay.models.shard import Shard


class QwenMoeConfig(WindowedConfig, frozen=True):
    num_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    @model_validator(mode="after")
    def _can_route(self) -> Self:
        check_experts(self.num_experts_per_tok, self.num_experts)
        return self

    @model_validator(mode="after")
    def _slides_in_all_layers_or_none(self) -> Self:
        if self.use_sliding_window and "full_attention" in (self.layer_types or ()):
            raise ValueError("layer_types has full_attention, which use_sliding_window rules out")
        return self

    def is_dense(self, index: int) -> bool:
        return index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step != 0

    def experts(self, blocks: Blocks, x: Node, name: str, residual: Node | None) -> Node:
        routing = Routing(self.num_experts_per_tok, "softmax", normalize=self.norm_topk_prob)
        inner = self.moe_intermediate_size
        return blocks.experts(x, name, self.num_experts, inner, routing, residual)


def qwen2(config: WindowedConfig, shard: Shard) -> Node:
    return _qwen(config, shard, qkv_bias=True)


def qwen3(config: WindowedConfig, shard: Shard) -> Node:
    bias = config.attention_bias
    return _qwen(config, shard, qkv_bias=bias, output_bias=bias, qk_norm=True)


def _qwen(config: WindowedConfig, shard: Shard, **attention: bool) -> Node:
    blocks, sparse = Blocks(config, shard), isinstance(config, QwenMoeConfig)

    def mix(x: Node, layer: str, index: int) -> Mixed:
        slides = sparse or index >= config.max_window_layers
        if kind := config.layer_type(index):
            slides = kind == "sliding_attention"
        window = config.sliding_window if slides and config.use_sliding_window else None
        return blocks.attention(x, f"{layer}.self_attn", window=window, **attention)

    def feed(x: Node, layer: str, index: int, residual: Node | None) -> Node:
        if isinstance(config, QwenMoeConfig) and not config.is_dense(index):
            return config.experts(blocks, x, f"{layer}.mlp", residual)
        return blocks.mlp(x, f"{layer}.mlp", config.intermediate_size, residual)

    return blocks.decoder(mix, feed)
