"""The reference back end's handler for each op. A handler returns its node's result.

Results may share memory, so no handler writes to its inputs.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.kernels.reference.attention import attention, indexer, latent_attention
from kvrelay.kernels.reference.delta import delta_net
from kvrelay.kernels.reference.experts import apply_glu, experts
from kvrelay.kernels.reference.step import Step

_ACTIVATIONS: dict[ops.ActivationKind, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def _embed(node: ops.Embed, step: Step) -> Tensor:
    table = step.weights[node.table]
    tokens = torch.tensor([token for segment in step.batch for token in segment.tokens])
    rows = tokens - node.first_token
    nearest_rows = rows.clamp(0, len(table) - 1)
    is_in_table = nearest_rows == rows
    return table[nearest_rows].float() * is_in_table[:, None]


def _input(node: ops.Input, step: Step) -> Tensor:
    return torch.tensor(step.inputs[node.name], dtype=torch.float32)


def _output(node: ops.Output, step: Step) -> Tensor:
    return step.values[node.x]


def _sampled_rows(node: ops.SampledRows, step: Step) -> Tensor:
    x = step.values[node.x]
    return torch.cat(
        [x[rows.stop - segment.wanted_rows : rows.stop] for segment, rows in step.segments()]
    )


def _concat(node: ops.Concat, step: Step) -> Tensor:
    parts = [step.values[source][:, run.start : run.stop] for source, run in node.parts]
    return torch.cat(parts, dim=1)


def _add(node: ops.Add, step: Step) -> Tensor:
    return step.values[node.x] + step.values[node.y]


def _multiply(node: ops.Multiply, step: Step) -> Tensor:
    return step.values[node.x] * step.values[node.y]


def _scale(node: ops.Scale, step: Step) -> Tensor:
    scaled = step.values[node.x] * node.factor
    return scaled if node.weight is None else scaled * step.weights[node.weight]


def _soft_cap(node: ops.SoftCap, step: Step) -> Tensor:
    return (step.values[node.x] / node.cap).tanh() * node.cap


def _activation(node: ops.Activation, step: Step) -> Tensor:
    # torch rounds the last few elements of a tensor differently from the rest. A call for each row
    # keeps a row's result independent of the rows beside it.
    x = step.values[node.x]
    result = torch.empty_like(x)
    for row in range(len(x)):
        result[row] = _ACTIVATIONS[node.kind](x[row])
    return result


def _gate(node: ops.Gate, step: Step) -> Tensor:
    return step.values[node.x] * step.values[node.gate].sigmoid()


def _rms_norm(node: ops.RmsNorm, step: Step) -> Tensor:
    return step.weights.norm(step.values[node.x], node.norm)


def _sum_squares(node: ops.SumSquares, step: Step) -> Tensor:
    *sections, _ = _cut_sections(step.values[node.x], node.sections)
    return torch.stack([section.square().sum(-1) for section in sections], dim=1)


def _section_norm(node: ops.SectionNorm, step: Step) -> Tensor:
    *sections, rest = _cut_sections(step.values[node.x], node.sections)
    normed = []
    for index, (section, norm) in enumerate(zip(sections, node.norms, strict=True)):
        mean_square = step.values[node.sums][:, index, None] / (node.ranks * section.shape[1])
        normed.append(step.weights.norm(section, norm, mean_square))
    return torch.cat([*normed, rest], dim=1)


def _cut_sections(x: Tensor, widths: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Returns the sections, and after them the columns that are left."""
    return x.tensor_split(list(itertools.accumulate(widths)), dim=1)


def _linear(node: ops.Linear, step: Step) -> Tensor:
    x = step.values[node.x]
    parts = [step.weights.project(x, part.weight, part.bias) for part in node.projections]
    result = torch.cat(parts, dim=1)
    return result if node.residual is None else result + step.values[node.residual]


def _swiglu(node: ops.SwiGlu, step: Step) -> Tensor:
    x = step.values[node.x]
    gate = step.weights.project(x, node.gate.weight, node.gate.bias)
    up = step.weights.project(x, node.up.weight, node.up.bias)
    return apply_glu(node.glu, gate, up)


def _all_reduce(node: ops.AllReduce, step: Step) -> Tensor:
    assert step.ranks
    total = step.values[node.x].clone()
    step.ranks.all_reduce(total)
    return total


def _all_gather(node: ops.AllGather, step: Step) -> Tensor:
    assert step.ranks
    return torch.as_tensor(step.ranks.all_gather(step.values[node.x], node.widths))


HANDLERS: dict[type[ops.Op], Callable[[Any, Step], Tensor]] = {
    ops.Embed: _embed,
    ops.Input: _input,
    ops.Output: _output,
    ops.SampledRows: _sampled_rows,
    ops.Concat: _concat,
    ops.Add: _add,
    ops.Multiply: _multiply,
    ops.Scale: _scale,
    ops.SoftCap: _soft_cap,
    ops.Activation: _activation,
    ops.Gate: _gate,
    ops.RmsNorm: _rms_norm,
    ops.SumSquares: _sum_squares,
    ops.SectionNorm: _section_norm,
    ops.Linear: _linear,
    ops.SwiGlu: _swiglu,
    ops.Experts: experts,
    ops.Attention: attention,
    ops.Indexer: indexer,
    ops.LatentAttention: latent_attention,
    ops.DeltaNet: delta_net,
    ops.AllReduce: _all_reduce,
    ops.AllGather: _all_gather,
}
