"""Turns each node of a graph into a layer: a call that launches the node's kernels.

A new op needs a builder in `LAYER_BUILDERS`, a line in `supported_ops`, and a probe in `selfcheck`.
Every layer's result is contiguous, and shares no memory with a result that is still needed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import KvGroup
from kvrelay.kernels.backend import Program
from kvrelay.kernels.cuda import rowwise, sections
from kvrelay.kernels.cuda.all_reduce import all_reduce
from kvrelay.kernels.cuda.attention import Attention, LatentAttention
from kvrelay.kernels.cuda.batch import DeviceBatch
from kvrelay.kernels.cuda.delta import DeltaNet
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.experts import Experts
from kvrelay.kernels.cuda.flash import PagedKv
from kvrelay.kernels.cuda.indexer import Indexer
from kvrelay.kernels.cuda.linear import Linear
from kvrelay.kernels.cuda.weights import DeviceWeights

Results = dict[ops.Node, Tensor]  # of the nodes that have run, and that a later node still reads
Layer = Callable[[DeviceBatch, Results], Tensor]


@dataclass(frozen=True)
class LayerContext:
    """All that a layer is built from, besides its node."""

    program: Program
    device: Device
    loader: DeviceWeights
    pages: Sequence[Tensor]  # for each cache group, [page, byte]
    last_sampled: Tensor  # the tokens that placeholders stand for

    def cache_of(self, node: ops.Cached) -> tuple[Tensor, int]:
        """Returns this layer's part of every page, as [page, head, ...], and its group's index."""
        group_index, layer = self.program.layout.places[node]
        group = self.program.layout.groups[group_index]
        dtype_name = group.dtype(self.program.settings.kv_dtype)
        dtype = torch.uint8 if dtype_name == "fp8" else getattr(torch, dtype_name)
        pages = self.pages[group_index].view(dtype).view(-1, *group.page_shape)
        return pages[:, :, layer], group_index

    def paged_kv(self, node: ops.Attention | ops.LatentAttention | ops.Indexer) -> PagedKv:
        cache, group_index = self.cache_of(node)
        group = self.program.layout.groups[group_index]
        assert isinstance(group, KvGroup)
        scales = self.program.kv_scales(node)
        device_scales = None if scales is None else self.device.constant(scales)
        return PagedKv(cache, group, group_index, device_scales)


def _embed(node: ops.Embed, context: LayerContext) -> Layer:
    table = context.loader.embedding(node.table)
    return lambda batch, _: rowwise.embed(
        context.device, table, node.first_token, batch.tokens, context.last_sampled
    )


def _sampled_rows(node: ops.SampledRows, context: LayerContext) -> Layer:
    return lambda batch, results: results[node.x].index_select(0, batch.sampled_rows)


def _concat(node: ops.Concat, context: LayerContext) -> Layer:
    return lambda _, results: sections.concat(
        context.device, [(results[source], columns) for source, columns in node.parts]
    )


def _add(node: ops.Add, context: LayerContext) -> Layer:
    return lambda _, results: rowwise.add(context.device, results[node.x], results[node.y])


def _multiply(node: ops.Multiply, context: LayerContext) -> Layer:
    return lambda _, results: rowwise.multiply(context.device, results[node.x], results[node.y])


def _scale(node: ops.Scale, context: LayerContext) -> Layer:
    factor = node.factor
    if node.weight:
        factor *= context.loader.source.floats(node.weight).item()
    return lambda _, results: rowwise.scale(context.device, results[node.x], factor)


def _soft_cap(node: ops.SoftCap, context: LayerContext) -> Layer:
    return lambda _, results: rowwise.soft_cap(context.device, results[node.x], node.cap)


def _activation(node: ops.Activation, context: LayerContext) -> Layer:
    return lambda _, results: rowwise.activation(context.device, results[node.x], node.kind)


def _gate(node: ops.Gate, context: LayerContext) -> Layer:
    return lambda _, results: rowwise.gate(context.device, results[node.x], results[node.gate])


def _rms_norm(node: ops.RmsNorm, context: LayerContext) -> Layer:
    weight = context.loader.norm_weight(node.norm, context.program.graph.widths[node])
    eps = node.norm.eps
    return lambda _, results: rowwise.rms_norm(context.device, results[node.x], weight, eps)


def _sum_squares(node: ops.SumSquares, context: LayerContext) -> Layer:
    return lambda _, results: sections.sum_squares(context.device, results[node.x], node.sections)


def _section_norm(node: ops.SectionNorm, context: LayerContext) -> Layer:
    norm = sections.SectionNorm(node, context.loader)
    return lambda _, results: norm(results[node.x], results[node.sums])


def _linear(node: ops.Linear, context: LayerContext) -> Layer:
    linear = Linear(node.projections, context.loader)
    residual = node.residual
    if residual is None:
        return lambda _, results: linear(results[node.x])
    is_last_reader = residual in context.program.graph.spent_after(node)
    may_overwrite_residual = is_last_reader and residual is not node.x
    if may_overwrite_residual:
        return lambda _, results: linear(results[node.x], add_to=results[residual])
    return lambda _, results: linear(results[node.x], add_to=results[residual].clone())


def _swiglu(node: ops.SwiGlu, context: LayerContext) -> Layer:
    gate_up = Linear((node.gate, node.up), context.loader)
    return lambda _, results: rowwise.swiglu(context.device, gate_up(results[node.x]), node.glu)


def _experts(node: ops.Experts, context: LayerContext) -> Layer:
    experts = Experts(node, context.loader)

    def layer(_: DeviceBatch, results: Results) -> Tensor:
        residual = None if node.residual is None else results[node.residual]
        return experts(results[node.x], results[node.logits], residual)

    return layer


def _attention(node: ops.Attention, context: LayerContext) -> Layer:
    attention = Attention(node, context.paged_kv(node), context.loader)
    return lambda batch, results: attention(batch, results[node.x])


def _indexer(node: ops.Indexer, context: LayerContext) -> Layer:
    max_positions = context.program.settings.max_positions
    indexer = Indexer(node, context.paged_kv(node), context.loader, max_positions)
    return lambda batch, results: indexer(
        batch, results[node.x], results[node.key], results[node.head_weights]
    )


def _latent_attention(node: ops.LatentAttention, context: LayerContext) -> Layer:
    attention = LatentAttention(node, context.paged_kv(node), context.loader)

    def layer(batch: DeviceBatch, results: Results) -> Tensor:
        picks = None if node.selection is None else results[node.selection]
        return attention(batch, results[node.x], results[node.latent], picks)

    return layer


def _delta_net(node: ops.DeltaNet, context: LayerContext) -> Layer:
    states, group_index = context.cache_of(node)
    delta_net = DeltaNet(node, states, group_index, context.loader)
    return lambda batch, results: delta_net(batch, results[node.x])


def _all_reduce(node: ops.AllReduce, context: LayerContext) -> Layer:
    ranks = context.program.ranks
    assert ranks
    return lambda _, results: all_reduce(context.device, ranks, results[node.x])


def _all_gather(node: ops.AllGather, context: LayerContext) -> Layer:
    ranks = context.program.ranks
    assert ranks
    return lambda _, results: ranks.all_gather(results[node.x], node.widths).contiguous()


LAYER_BUILDERS: Mapping[type[ops.Op], Callable[[Any, LayerContext], Layer]] = {
    ops.Embed: _embed,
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
    ops.Experts: _experts,
    ops.Attention: _attention,
    ops.Indexer: _indexer,
    ops.LatentAttention: _latent_attention,
    ops.DeltaNet: _delta_net,
    ops.AllReduce: _all_reduce,
    ops.AllGather: _all_gather,
}
