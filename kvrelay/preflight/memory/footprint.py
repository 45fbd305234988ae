"""How much memory a model's weights and steps take on each rank, as the back end counts it.

The largest models have 70,000 expert matrices, and a plan tries many parallel layouts. So each
layout is sized from a sketch: a graph that lists only one expert in each layer. The other experts
are counted, and not built.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from kvrelay.config.engine import EngineOptions
from kvrelay.config.parallel import RankOptions
from kvrelay.graph import ops
from kvrelay.graph.cache_specs import ITEM_BYTES, CacheGroup
from kvrelay.graph.graph import Graph
from kvrelay.kernels.cpu import sizes as cpu
from kvrelay.kernels.cuda import sizes as cuda
from kvrelay.kernels.op_support import BackendName, check_ops
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.registry import Model
from kvrelay.models.shard import Shard

# Allowances for a process's code and Python objects, the tokenizer included.
PROCESS_BYTES: dict[BackendName, int] = {
    "native": 256 << 20,
    "reference": 512 << 20,
    "cuda": 2 << 30,  # This has room for the pinned buffers through which weights are loaded.
}
_FLOAT_BYTES = ITEM_BYTES["float32"]
_LONG_CONTEXT = 1 << 20  # positions
_BUFFERS_PER_WIDTH = 3  # how many results of one width a CPU back end holds at once


@dataclass(frozen=True, eq=False)
class Footprint:
    """The memory that a worker's largest rank needs."""

    backend: BackendName
    ranks: int
    weight_bytes: int
    offloadable_bytes: int  # of the weights, which --cpu-offload-gb could move to the host
    groups: tuple[CacheGroup, ...]
    sketch: Graph
    # For each size of step, the working bytes with no context and with _LONG_CONTEXT.
    _working_bytes: dict[object, tuple[int, int]] = field(default_factory=dict)

    def working_bytes(self, options: EngineOptions, tokens: int, positions: int) -> int:
        """Returns an estimate of all but the weights and pools, for steps of this many tokens."""
        # A search asks about many context lengths. The size is linear in them, so two suffice.
        key = (
            tokens,
            options.max_num_seqs,
            options.speculative_config,
            options.enforce_eager,
            options.cpu_offload_gb > 0,
        )
        if key not in self._working_bytes:
            self._working_bytes[key] = (
                self._estimate(options, tokens, positions=0),
                self._estimate(options, tokens, positions=_LONG_CONTEXT),
            )
        base_bytes, long_context_bytes = self._working_bytes[key]
        return base_bytes + (long_context_bytes - base_bytes) * positions // _LONG_CONTEXT

    def _estimate(self, options: EngineOptions, tokens: int, positions: int) -> int:
        if self.backend == "cuda":
            return cuda.working_bytes(
                self.sketch,
                options.storage_dtype,
                max_tokens=tokens,
                max_sequences=options.max_num_seqs,
                max_positions=positions,
                max_draft_tokens=options.max_draft_tokens,
                graphs=not options.enforce_eager,
                offloads=options.cpu_offload_gb > 0,
            )
        floats = _cpu_working_floats(self.sketch, tokens, options.max_num_seqs, positions)
        total = PROCESS_BYTES[self.backend] + floats * _FLOAT_BYTES
        if self.backend == "native":
            # A rank has at most one thread for each core, counting those that it borrows.
            total += cpu.sparse_scratch_bytes(self.sketch, threads=len(os.sched_getaffinity(0)))
        return total


@dataclass(frozen=True)
class _ExpertMatrix:
    """A matrix of the one expert that a sketch lists for a layer."""

    weight: ops.Weight
    expert: int
    layer_experts: int  # how many the whole layer has, on all ranks

    def of_expert(self, expert: int) -> ops.Weight:
        """Returns the same matrix of another expert."""
        name = self.weight.name.replace(f".experts.{self.expert}.", f".experts.{expert}.")
        return replace(self.weight, name=name)


class Footprints:
    """Sizes one model, with its weights stored in one way, for any parallel layout and back end."""

    def __init__(self, model: Model, weights: WeightLoader) -> None:
        self._weights = weights
        self._known: dict[tuple[RankOptions, BackendName, str], Footprint] = {}
        self._encoding = cache(weights.encoding)
        self._unsharded = model.on_rank(Shard(sketch=True))

    @cached_property
    def parameters(self) -> int:
        sketch = self._unsharded.graph
        unlisted = sum(
            (matrix.layer_experts - 1) * math.prod(matrix.weight.shape)
            for matrix in _expert_matrices(sketch)
        )
        return sketch.parameters + unlisted + _unlisted_bias_floats(sketch, Shard())

    @property
    def has_experts(self) -> bool:
        return bool(self._experts_by_encoding)

    def of(self, options: RankOptions, backend: BackendName, dtype: str) -> Footprint:
        """Returns the footprint of the largest rank.

        Raises StartError if the model cannot be split that way, or needs an op that the back end
        lacks. `plan`, `serve` and a starting worker all come through here before they read weights.
        """
        key = (options, backend, dtype)
        if key not in self._known:
            self._known[key] = self._largest_rank(options, backend, dtype)
        return self._known[key]

    def _largest_rank(self, options: RankOptions, backend: BackendName, dtype: str) -> Footprint:
        size = options.tensor_parallel_size

        def footprints_of(ranks: Iterable[int]) -> Iterator[Footprint]:
            for rank in ranks:
                shard = Shard(rank, size, options.enable_expert_parallel, sketch=True)
                yield self._of_rank(shard, backend, dtype)

        # An uneven split shows between the first rank and the last, and one that cuts groups of
        # quantized inputs shows in the second or third. Only then are the others worth sizing.
        footprints = list(footprints_of({0, 1 % size, 2 % size, size - 1}))
        is_uneven = len({footprint.weight_bytes for footprint in footprints}) > 1
        has_mixed_encodings = any(len(sets) > 1 for sets in self._experts_by_encoding.values())
        if is_uneven or has_mixed_encodings:
            footprints += footprints_of(range(3, size - 1))
        return max(footprints, key=lambda footprint: footprint.weight_bytes)

    def _of_rank(self, shard: Shard, backend: BackendName, dtype: str) -> Footprint:
        model = self._unsharded.on_rank(shard)
        sketch = model.graph
        check_ops(sketch, backend)
        unlisted_bytes = self._unlisted_expert_bytes(sketch, shard, backend, dtype)
        offloadable_bytes = 0
        if backend == "cuda":
            offloadable_bytes = cuda.offloadable_bytes(sketch, self._encoding, dtype)
            offloadable_bytes += unlisted_bytes
        unlisted_bytes += _unlisted_bias_floats(sketch, shard) * _FLOAT_BYTES
        return Footprint(
            backend=backend,
            ranks=shard.size,
            weight_bytes=self._listed_bytes(sketch, backend, dtype) + unlisted_bytes,
            offloadable_bytes=offloadable_bytes,
            groups=model.layout.groups,
            sketch=sketch,
        )

    def _listed_bytes(self, sketch: Graph, backend: BackendName, dtype: str) -> int:
        """Returns the size of the weights that the sketch lists."""
        if backend == "cuda":
            return cuda.weight_bytes(sketch, self._encoding, dtype)
        if backend == "native":
            return cpu.weight_bytes(sketch, self._encoding, dtype)
        return sum(_reference_bytes(weight, dtype) for weight in sketch.weights)

    def _unlisted_expert_bytes(
        self, sketch: Graph, shard: Shard, backend: BackendName, dtype: str
    ) -> int:
        """Returns the size of the experts that this rank holds and that the sketch leaves out."""
        total = 0
        for matrix in _expert_matrices(sketch):
            local_experts = _local_experts(matrix.layer_experts, shard)
            for experts in self._experts_by_encoding[matrix.of_expert(0).name]:
                each_bytes = self._matrix_bytes(matrix.of_expert(min(experts)), backend, dtype)
                total += len(experts.intersection(local_experts)) * each_bytes
            total -= self._matrix_bytes(matrix.weight, backend, dtype)  # This one is listed.
        return total

    def _matrix_bytes(self, weight: ops.Weight, backend: BackendName, dtype: str) -> int:
        if backend == "cuda":
            return cuda.matrix_bytes(weight, self._encoding(weight), dtype)
        if backend == "native":
            encoding = self._encoding(weight)
            packed_bytes = cpu.matrix_bytes(weight.shape, encoding, weight.dtype(dtype))
            return packed_bytes + cpu.input_order_bytes(weight, encoding)
        return _reference_bytes(weight, dtype)

    @cached_property
    def _experts_by_encoding(self) -> dict[str, list[set[int]]]:
        """A layer's experts, in sets that store one matrix alike, by the name of expert 0's."""
        sets_by_name = {}
        for matrix in _expert_matrices(self._unsharded.graph):
            by_encoding = defaultdict(set)
            for expert in range(matrix.layer_experts):
                by_encoding[self._weights.encoding(matrix.of_expert(expert).whole)].add(expert)
            sets_by_name[matrix.weight.name] = list(by_encoding.values())
        return sets_by_name


def _expert_matrices(sketch: Graph) -> Iterator[_ExpertMatrix]:
    for node in sketch.nodes:
        if isinstance(node, ops.Experts):
            (expert,) = node.experts
            for weight in expert.matrices:
                yield _ExpertMatrix(
                    weight, node.first_expert, layer_experts=sketch.widths[node.logits]
                )


def _local_experts(layer_experts: int, shard: Shard) -> range:
    """Returns the experts of a layer of which this rank holds all or a part."""
    if shard.expert_parallel:
        return shard.share(layer_experts, "experts", (1,))
    return range(layer_experts)


def _unlisted_bias_floats(sketch: Graph, shard: Shard) -> int:
    """Counts the biases of this rank's experts that the sketch leaves out."""
    total = 0
    for node in sketch.nodes:
        if isinstance(node, ops.Experts):
            (expert,) = node.experts
            unlisted_experts = len(_local_experts(sketch.widths[node.logits], shard)) - 1
            total += unlisted_experts * sum(math.prod(bias.shape) for bias in expert.biases)
    return total


def _reference_bytes(weight: ops.Weight, dtype: str) -> int:
    """Returns a weight's size in the reference back end, which keeps nothing quantized."""
    is_matrix = len(weight.shape) == 2
    item_bytes = ITEM_BYTES[weight.dtype(dtype)] if is_matrix else _FLOAT_BYTES
    return math.prod(weight.shape) * item_bytes


def _cpu_working_floats(graph: Graph, tokens: int, sequences: int, positions: int) -> int:
    """Returns how many floats a CPU back end's activations, logits and RoPE tables take."""
    widths = {graph.widths[node] for node in graph.nodes if node not in graph.sampled}
    buffer_floats = tokens * _BUFFERS_PER_WIDTH * sum(widths)

    # Each pick of an expert has a row of the expert's hidden units, and a row of its result.
    expert_floats = 0
    for node in graph.nodes:
        if isinstance(node, ops.Experts):
            pick_floats = node.experts[0].gate.shape[0] + graph.widths[node]
            expert_floats = max(expert_floats, tokens * node.routing.top_k * pick_floats)

    logit_floats = min(tokens, sequences) * graph.widths[graph.logits]
    rope_floats = sum(positions * 2 * len(rope.frequencies) for rope in graph.ropes)
    return buffer_floats + expert_floats + logit_floats + rope_floats
