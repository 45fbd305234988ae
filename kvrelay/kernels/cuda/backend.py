"""Runs a graph with Triton kernels and cuBLAS. Nothing in a step waits for the device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import assert_never

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup, page_bytes
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import Program, Segment
from kvrelay.kernels.cuda import rowwise, sizes
from kvrelay.kernels.cuda.attention import Attention, LatentAttention
from kvrelay.kernels.cuda.batch import DeviceBatch, InputBuffer
from kvrelay.kernels.cuda.delta import DeltaNet
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.experts import Experts
from kvrelay.kernels.cuda.flash import PagedKv
from kvrelay.kernels.cuda.linear import Linear
from kvrelay.kernels.cuda.tiles import cdiv
from kvrelay.kernels.cuda.weights import WeightLoader
from kvrelay.kernels.memory import Pool

Values = dict[ops.Node, Tensor]
Layer = Callable[[DeviceBatch, Values], Tensor]
OnLayer = Callable[[], object] | None


@dataclass(frozen=True)
class DummySegment:
    """A Segment that no request stands behind."""

    start: int
    tokens: Sequence[int]
    tables: Sequence[Sequence[int]]
    wanted_rows: int


class TritonBackend:
    def __init__(
        self, program: Program, device: Device, max_sequences: int, offload_bytes: int = 0
    ) -> None:
        self.device, self._program = device, program
        graph, settings = program.graph, program.settings
        self.max_sequences = min(max_sequences, settings.max_tokens)
        shapes = [
            (pages + 1, page_bytes(group, settings.kv_dtype))
            for group, pages in zip(program.layout.groups, settings.pages, strict=True)
        ]
        stored = (graph, program.source.encoding, settings.dtype)
        size_bytes = sizes.weight_bytes(*stored) + sum(pages * size for pages, size in shapes)
        size_bytes -= min(offload_bytes, sizes.offloadable_bytes(*stored))
        with device.room_for("the weights and the KV pools", size_bytes, exact=True):
            self.pages = [device.zeros(*shape, dtype=torch.uint8) for shape in shapes]  # by group
            # The tokens that the last step drew. Whoever samples writes them.
            self.drawn = device.zeros(self.max_sequences, dtype=torch.int32)
            self.inputs = InputBuffer(program, device, self.max_sequences)
            weights = WeightLoader(program, device, offload_bytes)
            self._layers = [
                (node, self._layer(node, weights), graph.spent_after(node)) for node in graph.nodes
            ]
        self.pools = [
            Pool(pages.data_ptr(), size, count, np.empty(0, np.uint8), gpu=device.index)
            for pages, (count, size) in zip(self.pages, shapes, strict=True)
        ]
        self._graphs: dict[int, Callable[[], Tensor]] = {}  # by bucket

    def warm_up(self) -> None:
        """Runs the largest step on the null pages, so that a lack of memory shows at the start,
        and smaller ones, so that no request has to wait for the compiler.
        """
        settings = self._program.settings
        rows = settings.max_tokens
        with self.device.room_for("a step's activations", self.working_bytes()):
            while rows:
                self.launch(self._idle_step(rows))
                rows //= 4
            self.device.mark()()

    def record_graphs(self) -> None:
        # The largest first: the others then fit in the memory that it has let go of.
        with self.device.room_for("activations and CUDA graphs", self.working_bytes()):
            for bucket in reversed(sizes.buckets(self.max_sequences)):
                batch = self.inputs.write([], padding=bucket)
                self._graphs[bucket] = self.device.record(functools.partial(self.run, batch))

    def forward(self, batch: Sequence[Segment]) -> Floats:
        return self.launch(batch).float().cpu().numpy()

    def launch(self, segments: Sequence[Segment], on_layer: OnLayer = None) -> Tensor:
        """The wanted logits. They are valid for what is launched before the next step.

        `on_layer` is called as each layer is launched, unless the step is replayed as a graph.
        """
        count = len(segments)
        bucket = min((size for size in self._graphs if size >= count), default=0)
        if bucket and all(len(s.tokens) == s.wanted_rows == 1 for s in segments):
            self.inputs.write(segments, padding=bucket - count)
            return self._graphs[bucket]()[:count]
        return self.run(self.inputs.write(segments), on_layer)

    def run(self, batch: DeviceBatch, on_layer: OnLayer = None) -> Tensor:
        graph = self._program.graph
        values: Values = {}
        for node, layer, spent in self._layers:
            if node in graph.sampled and not len(batch.wanted):
                values[node] = self.device.empty(0, graph.widths[node])
            else:
                values[node] = layer(batch, values)
            for read in spent:
                del values[read]
            if on_layer and node in self._program.layout.places:
                on_layer()
        return values[graph.nodes[-1]]

    def _layer(self, node: ops.Node, weights: WeightLoader) -> Layer:
        """Every result is contiguous, and shares its memory with no other that is still needed."""
        device, ranks = self.device, self._program.ranks
        match node:
            case ops.Embed():
                table = weights.table(node.table)
                first = node.table.rows[0].start if node.table.rows else 0
                return lambda batch, _: rowwise.embed(
                    device, table, first, batch.tokens, self.drawn
                )
            case ops.RmsNorm():
                weight = weights.norm_weight(node.norm, self._program.graph.widths[node])
                return lambda _, v: rowwise.rms_norm(device, v[node.x], weight, node.norm.eps)
            case ops.Linear():
                linear = Linear(node.projections, weights)
                if (residual := node.residual) is None:
                    return lambda _, v: linear(v[node.x])
                if residual is not node.x and residual in self._program.graph.spent_after(node):
                    return lambda _, v: linear(v[node.x], onto=v[residual])
                return lambda _, v: linear(v[node.x], onto=v[residual].clone())
            case ops.SwiGlu():
                linear = Linear((node.gate, node.up), weights)
                return lambda _, v: rowwise.swiglu(device, linear(v[node.x]))
            case ops.Gate():
                return lambda _, v: v[node.x] * v[node.gate].sigmoid()
            case ops.Experts():
                experts = Experts(node, weights)
                return lambda _, v: experts(
                    v[node.x], v[node.logits], v[node.residual] if node.residual else None
                )
            case ops.Attention():
                attention = Attention(node, self._paged_kv(node), weights)
                return lambda batch, v: attention(batch, v[node.x])
            case ops.LatentAttention():
                latent = LatentAttention(node, self._paged_kv(node), weights)
                return lambda batch, v: latent(batch, v[node.x], v[node.latent])
            case ops.DeltaNet():
                index = self._program.layout.places[node][0]
                delta = DeltaNet(node, self._cache(node), index, weights)
                return lambda batch, v: delta(batch, v[node.x])
            case ops.SampledRows():
                return lambda batch, v: v[node.x].index_select(0, batch.wanted)
            case ops.AllReduce():
                return lambda _, v: self._sum_ranks(v[node.x])
            case ops.AllGather():
                assert ranks
                return lambda _, v: ranks.join(v[node.x], node.widths).contiguous()
            case _:
                assert_never(node)

    def _sum_ranks(self, x: Tensor) -> Tensor:
        assert self._program.ranks
        self._program.ranks.sum(total := x.clone())
        return total

    def _cache(self, node: ops.Cached) -> Tensor:
        index, layer = self._program.layout.places[node]
        group = self._program.layout.groups[index]
        name = group.dtype(self._program.settings.kv_dtype)
        memory = self.pages[index].view(getattr(torch, name.replace("fp8", "uint8")))
        return memory.view(-1, *group.page_shape)[:, :, layer]

    def _paged_kv(self, node: ops.Attention | ops.LatentAttention) -> PagedKv:
        index = self._program.layout.places[node][0]
        group = self._program.layout.groups[index]
        assert isinstance(group, KvGroup)
        scales = self._program.kv_scales(node)
        on_device = None if scales is None else self.device.constant(scales)
        return PagedKv(self._cache(node), group, index, on_device)

    def _idle_step(self, rows: int) -> list[DummySegment]:
        """Single tokens for all the sequences that the rows leave room for, and prompts."""
        longest, groups = self._program.settings.max_positions, len(self.pools)
        counts = [1] * min(self.max_sequences - cdiv(rows, longest), rows // 2)
        while sum(counts) < rows and len(counts) < self.max_sequences:
            counts.append(min(longest, rows - sum(counts)))
        return [
            DummySegment(0, [0] * n, [[0] * max(2, cdiv(n, PAGE_TOKENS))] * groups, 1)
            for n in counts
        ]

    def working_bytes(self) -> int:
        settings = self._program.settings
        estimate = sizes.working_bytes(
            self._program.graph,
            settings.dtype,
            max_tokens=settings.max_tokens,
            max_sequences=self.max_sequences,
            max_positions=settings.max_positions,
        )
        return estimate - sizes.CONTEXT_BYTES
