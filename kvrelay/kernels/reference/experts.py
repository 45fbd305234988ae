"""A mixture of experts."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.kernels.reference.weights import Weights


def mix_experts(node: ops.Experts, x: Tensor, logits: Tensor, weights: Weights) -> Tensor:
    picked, shares = route(node.routing, logits, weights)
    y = torch.zeros_like(x)
    for index in sorted(set(picked.flatten().tolist())):
        if 0 <= index - node.first < len(node.experts):
            expert = node.experts[index - node.first]
            rows, places = torch.where(picked == index)
            share = shares[rows, places, None]
            before, after = (share, 1.0) if node.routing.weigh_input else (1.0, share)
            gate, up = (weights.project(x[rows] * before, w) for w in (expert.gate, expert.up))
            y[rows] += weights.project(functional.silu(gate) * up, expert.down) * after
    return y


def route(routing: ops.Routing, logits: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their weights."""
    scores = logits.softmax(-1) if routing.score == "softmax" else logits.sigmoid()
    merit = scores + weights[routing.bias] if routing.bias else scores
    if routing.score == "sigmoid" and not routing.bias and routing.groups == 1:
        merit = logits  # the same order, without the ties of a saturated sigmoid
    if routing.groups > 1:
        grouped = merit.view(len(merit), routing.groups, merit.shape[1] // routing.groups)
        best = _top(grouped.topk(routing.group_rank).values.sum(-1), routing.top_groups)
        closed = torch.ones(grouped.shape[:2], dtype=torch.bool).scatter(1, best, False)
        merit = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
    picked = _top(merit, routing.top_k)
    shares = scores.gather(1, picked)
    if routing.normalize:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return picked, shares * routing.scale


def _top(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)[:, :count]
