"""A mixture of experts. The host never learns which were picked."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.kernels.cuda.linear import fuse_matrices
from kvrelay.kernels.cuda.matmul import Picks, matmul
from kvrelay.kernels.cuda.rowwise import ELEMENTS, elements, sigmoid, swiglu
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2
from kvrelay.kernels.cuda.weights import FusedMatrices, WeightLoader


@triton.jit
def _best(values, eligible, index, BLOCK: tl.constexpr):
    """Each row's largest eligible value, and the lowest index that has it."""
    best = tl.max(tl.where(eligible, values, -float("inf")), 1)[:, None]
    return best, tl.min(tl.where(eligible & (values == best), index, BLOCK), 1)[:, None]


@triton.jit
def _in_best_groups(
    merit,
    expert,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_RANK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    group = tl.broadcast_to(expert // (EXPERTS // GROUPS), merit.shape)
    worth = tl.full(merit.shape, 0.0, tl.float32)  # of each expert's group
    for g in range(GROUPS):
        left = group == g
        for _ in tl.static_range(GROUP_RANK):
            best, index = _best(merit, left, expert, BLOCK)
            worth += tl.where(group == g, best, 0.0)
            left &= expert != index
    passed_over = group < GROUPS
    for _ in range(TOP_GROUPS):
        passed_over &= group != _best(worth, passed_over, group, BLOCK)[1]
    return ~passed_over


@triton.jit(do_not_specialize=["rows", "first", "held"])
def _route(
    picked,
    shares,
    counts,
    members,
    logits,
    bias,
    rows,
    first,
    held,
    scale,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_BLOCK: tl.constexpr,
):
    """`picked` gets each pick's place among the experts that are held, or -1."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, BLOCK)[None, :]
    free = tl.broadcast_to(expert < EXPERTS, (ROWS, BLOCK))
    x = tl.load(logits + row * EXPERTS + expert, free & (row < rows), 0.0).to(tl.float32)
    if SOFTMAX:
        x = tl.where(free, x, -float("inf"))
        scores = tl.exp(x - tl.max(x, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    else:
        scores = sigmoid(x)
    if bias is not None:
        merit = scores + tl.load(bias + expert, expert < EXPERTS, 0.0)
    elif GROUPS > 1:
        merit = scores
    else:
        merit = x  # the same order, and exact
    merit = tl.where(merit == merit, merit, -float("inf"))  # NaN must still pick real experts
    if GROUPS > 1:
        competes = _in_best_groups(merit, expert, EXPERTS, GROUPS, TOP_GROUPS, GROUP_RANK, BLOCK)
        merit = tl.where(competes, merit, -float("inf"))

    choice = tl.arange(0, TOP_BLOCK)[None, :]
    chosen = tl.full([ROWS, TOP_BLOCK], 0, tl.int32)
    share = tl.full([ROWS, TOP_BLOCK], 0.0, tl.float32)
    for k in range(TOP_K):
        index = _best(merit, free, expert, BLOCK)[1]
        score = tl.sum(tl.where(expert == index, scores, 0.0), 1)[:, None]
        chosen = tl.where(choice == k, index, chosen)
        share = tl.where(choice == k, score, share)
        free &= expert != index
    if NORMALIZE:
        share /= tl.sum(share, 1)[:, None] + 1e-20

    pick, inside = row * TOP_K + choice, (row < rows) & (choice < TOP_K)
    chosen -= first
    here = inside & (chosen >= 0) & (chosen < held)
    tl.store(picked + pick, tl.where(here, chosen, -1), inside)
    tl.store(shares + pick, share * scale, inside)
    rank = tl.atomic_add(counts + chosen, 1, here, sem="relaxed")
    tl.store(members + chosen * rows + rank, pick, here)


@triton.jit(do_not_specialize=["rows"])
def _combine(
    out,
    results,
    picked,
    shares,
    residual,
    rows,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, column, inside = elements(rows, WIDTH, BLOCK)
    total = tl.full([BLOCK], 0.0, tl.float32)
    for k in tl.static_range(TOP_K):
        pick = row * TOP_K + k
        here = tl.load(picked + pick, inside, -1) >= 0
        result = tl.load(results + pick * WIDTH + column, here, 0.0).to(tl.float32)
        if shares is not None:
            result *= tl.load(shares + pick, here, 0.0)
        total += result
    if residual is not None:
        total += tl.load(residual + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), inside)


class _Grouped:
    """Every expert's projections side by side. One product, unless they are stored differently."""

    def __init__(self, matrices: Sequence[Sequence[ops.Weight]], weights: WeightLoader) -> None:
        self._device, source = weights.device, weights.source
        self._width = sum(weight.shape[0] for weight in matrices[0])
        alike: defaultdict[tuple[range, Hashable], dict[int, FusedMatrices]] = defaultdict(dict)
        for expert, parts in enumerate(matrices):
            for columns, stack in fuse_matrices(source, parts):
                storage = source.encoding(stack[0]), source.order(stack[0]) is None
                alike[columns, storage][expert] = stack
        self._column_ranges = []
        for (columns, _), stacks in alike.items():
            places = np.full(len(matrices), -1, np.int32)
            places[list(stacks)] = range(len(stacks))
            stacked = weights.stacked(list(stacks.values()), experts=True)
            self._column_ranges.append((columns, stacked, self._device.constant(places)))

    def __call__(self, x: Tensor, picks: Picks, count: int) -> Tensor:
        out = self._device.empty(count, self._width)
        for columns, stacked, places in self._column_ranges:
            part = out[:, columns.start : columns.stop]
            matmul(self._device, part, x, stacked, picks=picks, places=places)
        return out


class Experts:
    def __init__(self, node: ops.Experts, weights: WeightLoader) -> None:
        self._node, self._device = node, weights.device
        self._bias = weights.floats(node.routing.bias) if node.routing.bias else None
        self._gate_and_up = _Grouped([(e.gate, e.up) for e in node.experts], weights)
        self._down = _Grouped([(e.down,) for e in node.experts], weights)

    def __call__(self, x: Tensor, logits: Tensor, residual: Tensor | None) -> Tensor:
        device, routing = self._device, self._node.routing
        picked, shares, picks = self._route(logits)
        # The first products are linear, so weighing their results is weighing their input.
        before, after = (shares, None) if routing.weigh_input else (None, shares)
        inner = swiglu(device, self._gate_and_up(x, picks, len(picked)), before)
        results, out = self._down(inner, picks, len(picked)), torch.empty_like(x)
        arguments = (out, results, picked, after, residual, len(x), routing.top_k, x.shape[1])
        device.launch(_combine, (cdiv(x.numel(), ELEMENTS),), *arguments, ELEMENTS)
        return out

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor, Picks]:
        device, node, routing = self._device, self._node, self._node.routing
        (rows, experts), held = logits.shape, len(node.experts)
        picked = device.empty(rows * routing.top_k, dtype=torch.int32)
        shares = device.empty(rows * routing.top_k, dtype=torch.float32)
        counts = device.zeros(held, dtype=torch.int32)
        members = device.empty(held, rows, dtype=torch.int32)
        each = max(1, 256 // next_power_of_2(experts))
        device.launch(
            _route,
            (cdiv(rows, each),),
            *(picked, shares, counts, members, logits, self._bias),
            *(rows, node.first, held, float(routing.scale)),
            EXPERTS=experts,
            TOP_K=routing.top_k,
            SOFTMAX=routing.score == "softmax",
            NORMALIZE=routing.normalize,
            GROUPS=routing.groups,
            TOP_GROUPS=routing.top_groups,
            GROUP_RANK=routing.group_rank,
            ROWS=each,
            BLOCK=next_power_of_2(experts),
            TOP_BLOCK=next_power_of_2(routing.top_k),
            num_warps=1,
        )
        return picked, shares, Picks(counts, members, len(picked) // experts)
