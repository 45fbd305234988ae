"""Turns a graph into the native operations that are replayed at every step."""

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, assert_never

import numpy as np

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import padded
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import Program, rope_table
from kvrelay.kernels.cpu import abi
from kvrelay.kernels.cpu.abi import Kind
from kvrelay.kernels.cpu.weights import PackedWeights
from kvrelay.kernels.memory import Pool, allocate


@dataclass(frozen=True)
class Buffer:
    """Rows of activations."""

    memory: Floats
    width: int

    def rows(self) -> abi.Rows:
        return abi.Rows(self.memory.ctypes.data, self.width, self.memory.shape[1])


@dataclass(frozen=True)
class Stretch:
    """Operations that run in one call, and what the ranks then do with their result."""

    calls: ctypes.Array[abi.Op]
    bfloat16: bool  # the type of their dense weights and their KV, which is else float32
    result: Buffer
    sampled: bool
    then: ops.Collective | None


class Recorder:
    """Owns all that the recorded operations point to."""

    def __init__(self, program: Program, pools: Sequence[Pool]) -> None:
        self.weights = PackedWeights(program)
        self.stretches: list[Stretch] = []
        self._program, self._pools = program, pools
        self._ropes: dict[ops.Rope, Floats] = {}
        self._details: list[Any] = []
        self._pending: list[abi.Op] = []
        self._spare: defaultdict[int, list[Buffer]] = defaultdict(list)  # by width
        self._buffers: dict[ops.Node, Buffer] = {}
        graph = program.graph
        self._read_when_sampled = {n.x for n in graph.nodes if isinstance(n, ops.SampledRows)}
        for node, following in pairwise([*graph.nodes, None]):
            assert node
            if isinstance(node, ops.Collective):  # in place, since nothing else reads its input
                self._buffers[node] = self._buffers[node.x]
            else:
                self._buffers[node] = self._record(node)
                self._release(*(self._buffers[spent] for spent in graph.spent_after(node)))
            bfloat16 = self._runs_in_bfloat16(node)
            goes_on = following is not None and self._runs_in_bfloat16(following) == bfloat16
            if isinstance(node, ops.Collective) or not goes_on:
                recorded, self._pending = (abi.Op * len(self._pending))(*self._pending), []
                then = node if isinstance(node, ops.Collective) else None
                sampled = node in graph.sampled
                result = self._buffers[node]
                self.stretches.append(Stretch(recorded, bfloat16, result, sampled, then))

    def _runs_in_bfloat16(self, node: ops.Node) -> bool:
        if isinstance(node, ops.Linear) and node.float32:
            return False
        return self._program.settings.dtype == "bfloat16"

    def _record(self, node: ops.Node) -> Buffer:
        weights, width = self.weights, self._program.graph.widths[node]

        def emit(kind: Kind, inputs: Sequence[ops.Node | None], *details: Any) -> Buffer:
            buffers = [self._buffers[source] if source else None for source in inputs]
            return self._emit(kind, buffers, width, details, node in self._program.graph.sampled)

        match node:
            case ops.Embed(table):
                matrix = weights.matrix(table)
                matrix.in_offset = table.rows[0].start if table.rows else 0
                return emit(Kind.EMBED, [], matrix)
            case ops.RmsNorm(x, norm):
                return emit(Kind.RMS_NORM, [x], weights.norm(norm, width))
            case ops.Linear(x, parts, residual):
                matrices = [weights.matrix(part.weight, part.bias) for part in parts]
                return emit(Kind.LINEAR, [x, residual], *_side_by_side(matrices))
            case ops.SwiGlu(x, gate, up):
                return emit(
                    Kind.SWIGLU, [x], *(weights.matrix(p.weight, p.bias) for p in (gate, up))
                )
            case ops.Gate(x, gates):
                return emit(Kind.GATE, [x, gates])
            case ops.Experts():
                return emit(Kind.EXPERTS, [node.x, node.residual, node.logits], self._mixture(node))
            case ops.Attention():
                return emit(Kind.ATTENTION, [node.x], self._attention(node))
            case ops.LatentAttention():
                return self._latent_attention(node)
            case ops.DeltaNet():
                return emit(Kind.DELTA_NET, [node.x], self._recurrence(node))
            case ops.SampledRows(x):
                return emit(Kind.SAMPLED_ROWS, [x])
            case ops.AllReduce() | ops.AllGather():
                raise ValueError("a collective is no native operation")
            case _:
                assert_never(node)

    def _emit(
        self,
        kind: Kind,
        inputs: Sequence[Buffer | None],
        width: int,
        details: Sequence[Any],
        sampled: bool = False,
    ) -> Buffer:
        if not self._spare[width]:
            # A vector more than the width: room to read past a row, and off cache-set multiples.
            shape = (self._program.settings.max_tokens, padded(width) + 16)
            memory = allocate(shape[0] * shape[1] * 4).view(np.float32).reshape(shape)
            self._spare[width].append(Buffer(memory, width))
            self._details.append(memory)
        out = self._spare[width].pop()
        rows = tuple(buffer.rows() if buffer else abi.Rows() for buffer in inputs)
        self._pending.append(
            abi.Op(kind, sampled, rows, out.rows(), self._keep(details), len(details))
        )
        return out

    def _release(self, *buffers: Buffer) -> None:
        for buffer in buffers:
            self._spare[buffer.width].append(buffer)

    def _keep(self, structures: Sequence[Any]) -> int | None:
        if not structures:
            return None
        self._details.append((type(structures[0]) * len(structures))(*structures))
        return ctypes.addressof(self._details[-1])

    def _mixture(self, node: ops.Experts) -> abi.Mixture:
        matrices = [self.weights.matrix(w) for e in node.experts for w in (e.gate, e.up, e.down)]
        routing = node.routing
        return abi.Mixture(
            matrices=self._keep(matrices),
            bias=self.weights.vector(routing.bias),
            first=node.first,
            held=len(node.experts),
            top_k=routing.top_k,
            softmax=routing.score == "softmax",
            groups=routing.groups,
            top_groups=routing.top_groups,
            group_rank=routing.group_rank,
            normalize=routing.normalize,
            weigh_input=routing.weigh_input,
            scale=routing.scale,
        )

    def _cache(self, node: ops.Cached) -> abi.Cache:
        index, layer = self._program.layout.places[node]
        group, pool = self._program.layout.groups[index], self._pools[index]
        head_bytes = pool.page_bytes // group.heads
        at = pool.address + layer * (head_bytes // group.layers)
        return abi.Cache(at, index, pool.page_bytes, head_bytes)

    def _heads(self, node: ops.Attention | ops.LatentAttention, **fields: Any) -> abi.Heads:
        settings = self._program.settings
        heads = abi.Heads(self._cache(node), heads=node.heads, **fields)
        if (scales := self._program.kv_scales(node)) is not None:
            heads.fp8 = self.weights.keep(scales)
        if rope := node.rope:
            if rope not in self._ropes:
                self._ropes[rope] = rope_table(rope, settings.max_positions)
            heads.rope, heads.frequencies = self._ropes[rope].ctypes.data, len(rope.frequencies)
        return heads

    def _attention(self, node: ops.Attention) -> abi.Heads:
        temperature = node.temperature or ops.Temperature(0, 0)
        return self._heads(
            node,
            q_norm=self.weights.norm(node.q_norm, node.head_dim),
            k_norm=self.weights.norm(node.k_norm, node.head_dim),
            kv_heads=node.kv_heads,
            head_dim=node.head_dim,
            window=node.window or 0,
            chunk=node.chunk or 0,
            sampled_only=node in self._read_when_sampled,
            temperature_step=temperature.step,
            temperature_gain=temperature.gain,
            scale=node.head_dim**-0.5,
        )

    def _latent_attention(self, node: ops.LatentAttention) -> Buffer:
        """The expansion moves onto the queries and the results, so latents are never expanded."""
        queries, latents, rank = self._buffers[node.x], self._buffers[node.latent], node.latent_dim
        by_head = self._program.source.floats(node.kv_b_proj).reshape(node.heads, -1, rank)
        dtype = self._program.settings.dtype
        to_latent, to_value = (
            _side_by_side([self.weights.pack(part.shape, [part], dtype) for part in parts])
            for parts in (
                by_head[:, : node.qk_nope_head_dim].mT,
                by_head[:, node.qk_nope_head_dim :],
            )
        )
        for head in range(node.heads):
            to_latent[head].in_offset = head * (node.qk_nope_head_dim + node.rotary_dim)
            to_value[head].in_offset = head * rank
        heads = self._heads(
            node,
            k_norm=self.weights.norm(node.norm, rank),
            kv_heads=1,
            head_dim=rank + node.rotary_dim,
            latent_dim=rank,
            scale=node.scale,
        )
        absorbed = self._emit(Kind.LINEAR, [queries], node.heads * rank, to_latent)
        mixed = self._emit(Kind.ATTENTION, [absorbed, queries, latents], absorbed.width, [heads])
        out = self._emit(Kind.LINEAR, [mixed], node.heads * node.value_dim, to_value)
        self._release(absorbed, mixed)
        return out

    def _recurrence(self, node: ops.DeltaNet) -> abi.Recurrence:
        weights, floats = self.weights, self._program.source.floats
        return abi.Recurrence(
            self._cache(node),
            weights.norm(node.norm, node.value_dim),
            weights.keep(
                floats(node.convolution).reshape(node.key_heads, -1, node.conv_kernel_size).mT
            ),
            weights.keep(np.exp(floats(node.log_rate))),
            weights.vector(node.decay_bias),
            node.key_heads,
            node.fan,
            node.key_dim,
            node.value_dim,
            node.conv_kernel_size,
        )


def _side_by_side(matrices: list[abi.Matrix]) -> list[abi.Matrix]:
    for before, matrix in pairwise(matrices):
        matrix.out_offset = before.out_offset + before.outputs
    return matrices
