"""A mixture of experts. The host never learns which were picked, so a step can be a CUDA graph.

A pick is one row's choice of one expert: pick p is choice p % top_k of row p // top_k. The local
experts are those that this rank holds.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.kernels.cuda.matmul import PicksByExpert, matmul
from kvrelay.kernels.cuda.rowwise import (
    PROGRAM_ELEMENTS,
    elementwise_grid,
    program_elements,
    sigmoid,
    swiglu,
)
from kvrelay.kernels.cuda.stacked import FusedMatrices, StackedWeights
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2
from kvrelay.kernels.cuda.weights import DeviceWeights, fuse_matrices

_ROUTE_PROGRAM_LOGITS = 256  # how many logits one program routes, with its single warp


@triton.jit
def _max_and_index(values, eligible, index, EXPERT_BLOCK: tl.constexpr):
    """Returns each row's largest eligible value, and the lowest index that has it."""
    best = tl.max(tl.where(eligible, values, -float("inf")), 1)[:, None]
    best_index = tl.min(tl.where(eligible & (values == best), index, EXPERT_BLOCK), 1)[:, None]
    return best, best_index


@triton.jit
def _in_top_groups(
    choice_scores,
    expert,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_RANK: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
):
    """Returns whether each expert is in one of its row's TOP_GROUPS best groups.

    A group's score is the sum of its GROUP_RANK best experts' scores.
    """
    group = tl.broadcast_to(expert // (EXPERTS // GROUPS), choice_scores.shape)
    group_scores = tl.full(choice_scores.shape, 0.0, tl.float32)  # [row, expert]
    for scored_group in range(GROUPS):
        uncounted = group == scored_group
        for _ in tl.static_range(GROUP_RANK):
            best, best_expert = _max_and_index(choice_scores, uncounted, expert, EXPERT_BLOCK)
            group_scores += tl.where(group == scored_group, best, 0.0)
            uncounted &= expert != best_expert
    passed_over = group < GROUPS
    for _ in range(TOP_GROUPS):
        best_group = _max_and_index(group_scores, passed_over, group, EXPERT_BLOCK)[1]
        passed_over &= group != best_group
    return ~passed_over


@triton.jit(do_not_specialize=["rows", "first_local", "local_experts"])
def _route(
    topk_ids,
    topk_weights,
    pick_counts,
    expert_picks,
    logits,
    bias,
    expert_scales,
    rows,
    first_local,
    local_experts,
    scale,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_RANK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOP_K_BLOCK: tl.constexpr,
):
    """Picks each row's experts as `ops.Routing` says, and lists each local expert's picks.

    Grid: (blocks of ROW_BLOCK rows,)
    topk_ids: [rows, TOP_K]. It gets each pick's index among the local experts, or -1.
    topk_weights: [rows, TOP_K]
    pick_counts: [local_experts], which must start as zeros
    expert_picks: [local_experts, rows]
    logits: [rows, EXPERTS]
    bias, expert_scales: [EXPERTS] or None
    """
    row = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    expert = tl.arange(0, EXPERT_BLOCK)[None, :]
    unpicked = tl.broadcast_to(expert < EXPERTS, (ROW_BLOCK, EXPERT_BLOCK))
    logit = tl.load(logits + row * EXPERTS + expert, unpicked & (row < rows), 0.0).to(tl.float32)

    # `scores` weigh the experts, and `choice_scores` decide which are picked.
    if SOFTMAX:
        logit = tl.where(unpicked, logit, -float("inf"))
        scores = tl.exp(logit - tl.max(logit, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    else:
        scores = sigmoid(logit)
    if bias is not None:
        choice_scores = scores + tl.load(bias + expert, expert < EXPERTS, 0.0)
    elif GROUPS > 1:
        choice_scores = scores
    else:
        choice_scores = logit  # The logits have the scores' order, and no rounding.
    # A row of NaN must still pick experts that exist, or later kernels would read out of bounds.
    is_number = choice_scores == choice_scores
    choice_scores = tl.where(is_number, choice_scores, -float("inf"))
    if GROUPS > 1:
        competes = _in_top_groups(
            choice_scores, expert, EXPERTS, GROUPS, TOP_GROUPS, GROUP_RANK, EXPERT_BLOCK
        )
        choice_scores = tl.where(competes, choice_scores, -float("inf"))

    choice = tl.arange(0, TOP_K_BLOCK)[None, :]
    ids = tl.full([ROW_BLOCK, TOP_K_BLOCK], 0, tl.int32)
    weights = tl.full([ROW_BLOCK, TOP_K_BLOCK], 0.0, tl.float32)
    for k in range(TOP_K):
        best_expert = _max_and_index(choice_scores, unpicked, expert, EXPERT_BLOCK)[1]
        score = tl.sum(tl.where(expert == best_expert, scores, 0.0), 1)[:, None]
        ids = tl.where(choice == k, best_expert, ids)
        weights = tl.where(choice == k, score, weights)
        unpicked &= expert != best_expert
    if NORMALIZE:
        weights /= tl.sum(weights, 1)[:, None] + 1e-20
    if expert_scales is not None:
        weights *= tl.load(expert_scales + ids)

    pick = row * TOP_K + choice
    pick_mask = (row < rows) & (choice < TOP_K)
    local_ids = ids - first_local
    is_local = pick_mask & (local_ids >= 0) & (local_ids < local_experts)
    tl.store(topk_ids + pick, tl.where(is_local, local_ids, -1), pick_mask)
    tl.store(topk_weights + pick, weights * scale, pick_mask)
    pick_index = tl.atomic_add(pick_counts + local_ids, 1, is_local, sem="relaxed")
    tl.store(expert_picks + local_ids * rows + pick_index, pick, is_local)


@triton.jit(do_not_specialize=["rows"])
def _combine(
    out,
    pick_results,
    topk_ids,
    topk_weights,
    biases,
    residual,
    rows,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Sums the weighted results of each row's local picks, and adds the residual.

    Grid: (blocks of `out`,)
    out: [rows, WIDTH]
    pick_results: [rows, TOP_K, WIDTH]
    topk_ids: [rows, TOP_K]
    topk_weights: [rows, TOP_K], or None if they have been applied already
    biases: [local expert, WIDTH] or None. They are added to the results before those are weighed.
    residual: [rows, WIDTH] or None
    """
    row, column, mask = program_elements(rows, WIDTH, BLOCK)
    total = tl.full([BLOCK], 0.0, tl.float32)
    for k in tl.static_range(TOP_K):
        pick = row * TOP_K + k
        expert = tl.load(topk_ids + pick, mask, -1)
        is_local = expert >= 0
        result = tl.load(pick_results + pick * WIDTH + column, is_local, 0.0).to(tl.float32)
        if biases is not None:
            result += tl.load(biases + expert * WIDTH + column, is_local, 0.0)
        if topk_weights is not None:
            total = tl.fma(result, tl.load(topk_weights + pick, is_local, 0.0), total)
        else:
            total += result
    if residual is not None:
        total += tl.load(residual + row * WIDTH + column, mask, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), mask)


@dataclass(frozen=True)
class _ExpertStack:
    """The matrices that one launch serves. They are stored alike, and fill the same columns."""

    columns: slice  # of the result
    weights: StackedWeights
    expert_matrices: Tensor  # [local expert]: its index in `weights`, or -1


class _GroupedMatmul:
    """Multiplies each pick by its expert's matrices, side by side.

    That takes one launch, unless some of the matrices are stored differently from the others.
    """

    def __init__(self, by_expert: Sequence[Sequence[ops.Weight]], loader: DeviceWeights) -> None:
        self._device = loader.device
        self._width = sum(weight.shape[0] for weight in by_expert[0])

        source = loader.source
        alike: defaultdict[tuple[range, Hashable], dict[int, FusedMatrices]] = defaultdict(dict)
        for expert, matrices in enumerate(by_expert):
            for columns, fused in fuse_matrices(source, matrices):
                is_reordered = source.order(fused[0]) is not None
                storage = (source.encoding(fused[0]), is_reordered)
                alike[columns, storage][expert] = fused

        self._stacks = []
        for (columns, _), fused_by_expert in alike.items():
            expert_matrices = np.full(len(by_expert), -1, np.int32)
            expert_matrices[list(fused_by_expert)] = range(len(fused_by_expert))
            stack = _ExpertStack(
                columns=slice(columns.start, columns.stop),
                weights=loader.experts(list(fused_by_expert.values())),
                expert_matrices=self._device.constant(expert_matrices),
            )
            self._stacks.append(stack)

    def __call__(
        self, x: Tensor, by_expert: PicksByExpert, input_weights: Tensor | None = None
    ) -> Tensor:
        out = self._device.empty(len(by_expert.experts), self._width)
        for stack in self._stacks:
            matmul(
                self._device,
                out[:, stack.columns],
                x,
                stack.weights,
                by_expert=by_expert,
                expert_matrices=stack.expert_matrices,
                input_weights=input_weights,
            )
        return out


def _stacked_biases(
    by_expert: Sequence[Sequence[ops.Weight | None]], loader: DeviceWeights
) -> Tensor | None:
    """Returns [expert, column] with each expert's biases side by side, or None if it has none."""
    values = [loader.source.floats(bias) for biases in by_expert for bias in biases if bias]
    if not values:
        return None
    return loader.device.constant(np.stack(values).reshape(len(by_expert), -1), torch.float32)


class Experts:
    def __init__(self, node: ops.Experts, loader: DeviceWeights) -> None:
        self._node = node
        self._device = loader.device
        routing = node.routing
        self._bias = loader.floats(routing.bias) if routing.bias else None
        self._scales = loader.floats(routing.expert_scales) if routing.expert_scales else None
        self._gate_up = _GroupedMatmul([(each.gate, each.up) for each in node.experts], loader)
        self._down = _GroupedMatmul([(each.down,) for each in node.experts], loader)
        self._gate_up_biases = _stacked_biases(
            [(each.gate_bias, each.up_bias) for each in node.experts], loader
        )
        self._down_biases = _stacked_biases([(each.down_bias,) for each in node.experts], loader)

    def __call__(self, x: Tensor, logits: Tensor, residual: Tensor | None) -> Tensor:
        routing = self._node.routing
        rows, width = x.shape
        topk_weights, by_expert = self._route(logits)

        # The gate and up matmuls are linear, so weighing their results is weighing their input.
        input_weights = topk_weights if routing.weigh_input else None
        output_weights = None if routing.weigh_input else topk_weights
        hidden = swiglu(
            self._device,
            self._gate_up(x, by_expert, input_weights),
            self._node.glu,
            row_scales=input_weights,
            biases=self._gate_up_biases,
            row_experts=by_expert.experts,
        )
        pick_results = self._down(hidden, by_expert)

        out = torch.empty_like(x)
        self._device.launch(
            _combine,
            elementwise_grid(out),
            out=out,
            pick_results=pick_results,
            topk_ids=by_expert.experts,
            topk_weights=output_weights,
            biases=self._down_biases,
            residual=residual,
            rows=rows,
            TOP_K=routing.top_k,
            WIDTH=width,
            BLOCK=PROGRAM_ELEMENTS,
        )
        return out

    def _route(self, logits: Tensor) -> tuple[Tensor, PicksByExpert]:
        """Returns each pick's weight, and which picks go to which local expert."""
        device = self._device
        routing = self._node.routing
        rows, experts = logits.shape
        local_experts = len(self._node.experts)
        pick_count = rows * routing.top_k
        topk_weights = device.empty(pick_count, dtype=torch.float32)
        by_expert = PicksByExpert(
            counts=device.zeros(local_experts, dtype=torch.int32),
            picks=device.empty(local_experts, rows, dtype=torch.int32),
            experts=device.empty(pick_count, dtype=torch.int32),
            mean_count=pick_count // experts,
        )
        expert_block = next_power_of_2(experts)
        row_block = max(1, _ROUTE_PROGRAM_LOGITS // expert_block)
        device.launch(
            _route,
            (cdiv(rows, row_block),),
            topk_ids=by_expert.experts,
            topk_weights=topk_weights,
            pick_counts=by_expert.counts,
            expert_picks=by_expert.picks,
            logits=logits,
            bias=self._bias,
            expert_scales=self._scales,
            rows=rows,
            first_local=self._node.first_expert,
            local_experts=local_experts,
            scale=float(routing.scale),
            EXPERTS=experts,
            TOP_K=routing.top_k,
            SOFTMAX=routing.score == "softmax",
            NORMALIZE=routing.normalize,
            GROUPS=routing.groups,
            TOP_GROUPS=routing.top_groups,
            GROUP_RANK=routing.group_rank,
            ROW_BLOCK=row_block,
            EXPERT_BLOCK=expert_block,
            TOP_K_BLOCK=next_power_of_2(routing.top_k),
            num_warps=1,
        )
        return topk_weights, by_expert
