"""Interprets a graph, node by node. Everything between weights and KV is float32."""

from collections.abc import Sequence
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import KvGroup
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import Program, Segment
from kvrelay.kernels.reference.attention import Pages, attention, latent_attention
from kvrelay.kernels.reference.delta import delta_net
from kvrelay.kernels.reference.experts import mix_experts
from kvrelay.kernels.reference.weights import Weights

Values = dict[ops.Node, Tensor]


def torch_dtype(name: str) -> torch.dtype:
    return torch.float8_e4m3fn if name == "fp8" else getattr(torch, name)


class ReferenceBackend:
    def __init__(self, program: Program) -> None:
        torch.set_num_threads(program.settings.threads)
        self._program = program
        self._weights = Weights(program)
        self._kv_scales = {
            node: program.kv_scales(node)
            for node in program.layout.places
            if not isinstance(node, ops.DeltaNet)
        }
        self.pools = program.host_pools()
        self._caches = [
            torch.from_numpy(pool.memory)
            .view(torch_dtype(group.dtype(program.settings.kv_dtype)))
            .view(-1, *group.page_shape)
            for pool, group in zip(self.pools, program.layout.groups, strict=True)
        ]

    def forward(self, batch: Sequence[Segment]) -> Floats:
        graph = self._program.graph
        values: Values = {}
        for node in graph.nodes:
            values[node] = self.evaluate(node, values, batch)
            for spent in graph.spent_after(node):
                del values[spent]
        return values[graph.nodes[-1]].numpy()

    def evaluate(self, node: ops.Node, values: Values, batch: Sequence[Segment]) -> Tensor:
        weights, ranks = self._weights, self._program.ranks
        if isinstance(node, ops.Embed):
            table, first = weights[node.table], node.table.rows[0].start if node.table.rows else 0
            rows = torch.tensor([token for segment in batch for token in segment.tokens]) - first
            held = rows.clamp(0, len(table) - 1)
            return table[held].float() * (held == rows)[:, None]
        x = values[node.x]
        match node:
            case ops.RmsNorm():
                return weights.norm(x, node.norm)
            case ops.Linear():
                y = torch.cat([weights.project(x, p.weight, p.bias) for p in node.projections], 1)
                return y if node.residual is None else y + values[node.residual]
            case ops.SwiGlu():
                gate, up = (weights.project(x, p.weight, p.bias) for p in (node.gate, node.up))
                return functional.silu(gate) * up
            case ops.Gate():
                return x * values[node.gate].sigmoid()
            case ops.Experts():
                y = mix_experts(node, x, values[node.logits], weights)
                return y if node.residual is None else y + values[node.residual]
            case ops.Attention() | ops.LatentAttention() | ops.DeltaNet():
                pieces = zip(batch, _rows_of(batch), strict=True)
                return torch.cat([self._mix(node, values, *piece) for piece in pieces])
            case ops.SampledRows():
                pieces = zip(batch, _rows_of(batch), strict=True)
                return torch.cat([x[rows.stop - s.wanted_rows : rows.stop] for s, rows in pieces])
            case ops.AllReduce():
                assert ranks
                ranks.sum(total := x.clone())
                return total
            case ops.AllGather():
                assert ranks
                return torch.as_tensor(ranks.join(x, node.widths))
            case _:
                assert_never(node)

    def _mix(self, node: ops.Cached, values: Values, segment: Segment, rows: slice) -> Tensor:
        index, layer = self._program.layout.places[node]
        group, cache = self._program.layout.groups[index], self._caches[index][:, :, layer]
        x, table = values[node.x][rows], segment.tables[index]
        if isinstance(node, ops.DeltaNet):
            source, target = table
            cache[target] = cache[source] if segment.start else 0
            return delta_net(node, x, cache[target], self._weights)
        assert isinstance(group, KvGroup)
        pages = Pages(cache, group, table, segment.start, len(x), self._kv_scales[node])
        if isinstance(node, ops.Attention):
            return attention(node, x, pages, self._weights)
        return latent_attention(node, x, values[node.latent][rows], pages, self._weights)


def _rows_of(batch: Sequence[Segment]) -> list[slice]:
    rows = [slice(0, 0)]
    for segment in batch:
        rows.append(slice(rows[-1].stop, rows[-1].stop + len(segment.tokens)))
    return rows[1:]
