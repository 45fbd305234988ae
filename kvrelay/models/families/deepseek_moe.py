"""The feed-forward layers of DeepSeek and GLM: a few dense ones, then shared and routed experts."""

from typing import Literal, Self

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from kvrelay.graph.ops import Node, Routing
from kvrelay.models.config import ModelConfig, check_experts
from kvrelay.models.layers import Blocks, weight


class DeepseekMoeConfig(ModelConfig, frozen=True):
    first_k_dense_replace: NonNegativeInt
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt = Field(
        validation_alias=AliasChoices("n_routed_experts", "num_experts", "num_local_experts")
    )
    n_shared_experts: NonNegativeInt = 0
    num_experts_per_tok: PositiveInt
    scoring_func: Literal["softmax", "sigmoid"] = "sigmoid"
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "noaux_tc"
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _can_route(self) -> Self:
        groups = self._groups
        if self.n_routed_experts % groups or (groups > 1 and self.topk_group > groups):
            raise ValueError("n_group must divide n_routed_experts, and be at least topk_group")
        if self.topk_method == "noaux_tc" and 1 < groups == self.n_routed_experts:
            raise ValueError("n_group must leave two experts in a group")
        open_experts = self.n_routed_experts // groups * min(groups, self.topk_group)
        check_experts(self.num_experts_per_tok, open_experts)
        return self

    @property
    def _groups(self) -> int:
        return 1 if self.topk_method == "greedy" else self.n_group

    def feed(self, blocks: Blocks, x: Node, layer: str, index: int, residual: Node | None) -> Node:
        name, count, inner = f"{layer}.mlp", self.n_routed_experts, self.moe_intermediate_size
        if index < self.first_k_dense_replace:
            return blocks.mlp(x, name, self.intermediate_size, residual, bias=self.mlp_bias)
        if units := inner * self.n_shared_experts:
            residual = blocks.mlp(x, f"{name}.shared_experts", units, residual, bias=self.mlp_bias)
        biased = self.topk_method == "noaux_tc"
        routing = Routing(
            self.num_experts_per_tok,
            self.scoring_func,
            weight(f"{name}.gate.e_score_correction_bias", count) if biased else None,
            self._groups,
            min(self._groups, self.topk_group),
            group_rank=2 if biased else 1,
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )
        # Among hundreds of experts, scores that were rounded to 16 bits would pick other ones.
        return blocks.experts(x, name, count, inner, routing, residual, float32_router=True)
