"""DeepSeekMoE, which GLM uses too: a few dense layers, and then shared and routed experts."""

from typing import Literal, Self

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from kvrelay.graph import ops
from kvrelay.models.config import ModelConfig, check_experts_per_token
from kvrelay.models.layers import Layer, PartialOutput
from kvrelay.models.slices import weight


class DeepseekMoeConfig(ModelConfig, frozen=True):
    first_k_dense_replace: NonNegativeInt
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None  # wins if it is given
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
    def _check_routing(self) -> Self:
        experts_per_group, left_over = divmod(self.n_routed_experts, self.expert_groups)
        is_grouped = self.expert_groups > 1
        if left_over or (is_grouped and self.topk_group > self.expert_groups):
            raise ValueError("n_group must divide n_routed_experts, and be at least topk_group")
        # This method ranks a group by its two best experts.
        if self.topk_method == "noaux_tc" and is_grouped and experts_per_group == 1:
            raise ValueError("n_group must leave two experts in a group")
        check_experts_per_token(self.num_experts_per_tok, experts_per_group * self.picked_groups)
        return self

    @model_validator(mode="after")
    def _check_mlp_layer_types(self) -> Self:
        if self.mlp_layer_types and len(self.mlp_layer_types) != self.num_hidden_layers:
            raise ValueError("mlp_layer_types must have num_hidden_layers entries")
        return self

    def has_experts(self, index: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[index] == "sparse"
        return index >= self.first_k_dense_replace

    @property
    def expert_groups(self) -> int:
        return 1 if self.topk_method == "greedy" else self.n_group

    @property
    def picked_groups(self) -> int:
        return min(self.expert_groups, self.topk_group)


def mlp_or_experts(config: DeepseekMoeConfig, layer: Layer, x: ops.Node) -> list[PartialOutput]:
    """Returns the output of a dense layer's MLP, or those of the shared and the routed experts."""
    if not config.has_experts(layer.index):
        return [layer.mlp(x, config.intermediate_size, bias=config.mlp_bias)]
    if not config.n_shared_experts:
        return [_routed_experts(config, layer, x)]
    shared_size = config.n_shared_experts * config.moe_intermediate_size
    shared = layer.mlp(x, shared_size, name="mlp.shared_experts", bias=config.mlp_bias)
    return [shared, _routed_experts(config, layer, x)]


def _routed_experts(config: DeepseekMoeConfig, layer: Layer, x: ops.Node) -> ops.Experts:
    has_bias = config.topk_method == "noaux_tc"
    bias = weight(layer.path("mlp.gate.e_score_correction_bias"), config.n_routed_experts)
    routing = ops.Routing(
        top_k=config.num_experts_per_tok,
        score=config.scoring_func,
        bias=bias if has_bias else None,
        groups=config.expert_groups,
        top_groups=config.picked_groups,
        group_rank=2 if has_bias else 1,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )
    # Among hundreds of experts, scores that were rounded to 16 bits would pick other ones.
    router = layer.router(x, config.n_routed_experts, float32=True)
    return layer.experts(x, router, routing, intermediate_size=config.moe_intermediate_size)
