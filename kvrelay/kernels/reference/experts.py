"""Gated linear units, and a mixture of them that runs one expert at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.kernels.reference.step import Step
from kvrelay.kernels.reference.weights import Weights

_NORMALIZE_EPS = 1e-20  # as in transformers


def experts(node: ops.Experts, step: Step) -> Tensor:
    x = step.values[node.x]
    topk_ids, topk_weights = _route(node.routing, step.values[node.logits], step.weights)
    held_ids = range(node.first_expert, node.first_expert + len(node.experts))
    result = torch.zeros_like(x)
    for expert_id in sorted(set(topk_ids.flatten().tolist())):
        if expert_id not in held_ids:
            continue
        expert = node.experts[expert_id - node.first_expert]
        rows, picks = torch.where(topk_ids == expert_id)
        weight = topk_weights[rows, picks, None]
        if node.routing.weigh_input:
            result[rows] += _mlp(expert, node.glu, x[rows] * weight, step.weights)
        else:
            result[rows] += _mlp(expert, node.glu, x[rows], step.weights) * weight
    return result if node.residual is None else result + step.values[node.residual]


def apply_glu(glu: ops.Glu, gate: Tensor, up: Tensor) -> Tensor:
    if glu.kind == "silu":
        return functional.silu(gate) * up
    if glu.kind == "gelu_tanh":
        return functional.gelu(gate, approximate="tanh") * up
    gate = gate.clamp(max=glu.limit)
    return gate * (glu.alpha * gate).sigmoid() * (up.clamp(-glu.limit, glu.limit) + 1)


def _mlp(expert: ops.Expert, glu: ops.Glu, x: Tensor, weights: Weights) -> Tensor:
    gate = weights.project(x, expert.gate, expert.gate_bias)
    up = weights.project(x, expert.up, expert.up_bias)
    return weights.project(apply_glu(glu, gate, up), expert.down, expert.down_bias)


def _route(routing: ops.Routing, logits: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    """Returns each row's experts, and their weights. Both are [row, top_k]."""
    scores = logits.softmax(-1) if routing.score == "softmax" else logits.sigmoid()
    if routing.bias:
        selection_scores = scores + weights[routing.bias]
    elif routing.score == "sigmoid" and routing.groups == 1:
        # Logits are in the same order as scores, but lack the ties of a saturated sigmoid.
        selection_scores = logits
    else:
        selection_scores = scores
    if routing.groups > 1:
        selection_scores = _mask_losing_groups(routing, selection_scores)

    topk_ids = _top_indices(selection_scores, routing.top_k)
    topk_weights = scores.gather(1, topk_ids)
    if routing.normalize:
        topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + _NORMALIZE_EPS)
    if routing.expert_scales:
        topk_weights = topk_weights * weights[routing.expert_scales][topk_ids]
    return topk_ids, topk_weights * routing.scale


def _mask_losing_groups(routing: ops.Routing, scores: Tensor) -> Tensor:
    """Returns the scores with -inf for every expert outside the `top_groups` best groups."""
    rows, num_experts = scores.shape
    grouped = scores.view(rows, routing.groups, num_experts // routing.groups)
    group_scores = grouped.topk(routing.group_rank).values.sum(-1)
    best_groups = _top_indices(group_scores, routing.top_groups)
    has_lost = torch.ones(rows, routing.groups, dtype=torch.bool).scatter(1, best_groups, False)
    return grouped.masked_fill(has_lost[..., None], -torch.inf).flatten(1)


def _top_indices(values: Tensor, count: int) -> Tensor:
    """Returns the columns of each row's largest values. Unlike in `topk`, ties go to the first."""
    return values.argsort(dim=-1, descending=True, stable=True)[:, :count]
