"""What a model's weights and steps take on each rank, by the back end's own arithmetic.

The largest models have 70,000 expert matrices, and a plan tries many layouts. So each layout is
sized from a graph that lists one expert a layer, times how many are stored alike.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Literal

from kvrelay.config.engine import EngineOptions
from kvrelay.config.parallel import RankOptions
from kvrelay.graph import ops
from kvrelay.graph.cache_specs import ITEM_BYTES, CacheGroup
from kvrelay.graph.graph import Graph
from kvrelay.kernels.cpu import sizes as cpu
from kvrelay.kernels.cuda import sizes as cuda
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.registry import Model
from kvrelay.models.shard import Shard

Backend = Literal["cuda", "native", "reference"]

# Allowances for a process's code and Python objects, the tokenizer included.
PROCESS_BYTES: dict[Backend, int] = {"native": 256 << 20, "reference": 512 << 20, "cuda": 2 << 30}
_MANY_POSITIONS = 1 << 20
_LIVE_BUFFERS = 3  # of each width of activations


@dataclass(frozen=True, eq=False)
class Footprint:
    """Of a worker's largest rank."""

    backend: Backend
    ranks: int
    weight_bytes: int
    offloadable_bytes: int
    groups: tuple[CacheGroup, ...]
    sketch: Graph
    _working: dict[object, list[int]] = field(default_factory=dict)

    def working_bytes(self, options: EngineOptions, tokens: int, positions: int) -> int:
        """All but weights and pools, for steps of this many tokens. An estimate."""
        # It grows evenly with the positions, and a search asks for many.
        key = (tokens, options.max_num_seqs, options.enforce_eager, options.cpu_offload_gb > 0)
        if key not in self._working:
            self._working[key] = [self._measure(options, tokens, n) for n in (0, _MANY_POSITIONS)]
        none, many = self._working[key]
        return none + (many - none) * positions // _MANY_POSITIONS

    def _measure(self, options: EngineOptions, tokens: int, positions: int) -> int:
        graph, sequences = self.sketch, options.max_num_seqs
        if self.backend == "cuda":
            return cuda.working_bytes(
                graph,
                options.storage_dtype,
                max_tokens=tokens,
                max_sequences=sequences,
                max_positions=positions,
                graphs=not options.enforce_eager,
                offloads=options.cpu_offload_gb > 0,
            )
        widths = {graph.widths[node] for node in graph.nodes if node not in graph.sampled}
        experts = [node for node in graph.nodes if isinstance(node, ops.Experts)]
        picked = [n.routing.top_k * (n.experts[0].gate.shape[0] + graph.widths[n]) for n in experts]
        ropes = {rope for node in graph.nodes if (rope := getattr(node, "rope", None))}
        floats = tokens * (_LIVE_BUFFERS * sum(widths) + max(picked, default=0))
        floats += min(tokens, sequences) * graph.widths[graph.nodes[-1]]
        floats += sum(2 * positions * len(rope.frequencies) for rope in ropes)
        return PROCESS_BYTES[self.backend] + 4 * floats


class Footprints:
    """Of one model, with its weights stored in one way."""

    def __init__(self, model: Model, weights: WeightLoader) -> None:
        self._model, self._weights = model, weights
        self._known: dict[tuple[RankOptions, Backend, str], Footprint] = {}
        self._encoding = cache(weights.encoding)
        self.whole = model.on_rank(Shard(sketch=True))

    @cached_property
    def parameters(self) -> int:
        graph = self.whole.graph
        return graph.parameters + sum(
            (count - 1) * math.prod(matrix.shape) for matrix, _, count in _expert_matrices(graph)
        )

    @property
    def has_experts(self) -> bool:
        return bool(self._alike)

    def of(self, options: RankOptions, backend: Backend, dtype: str) -> Footprint:
        """Raises StartError if the model cannot be split that way."""
        if (key := (options, backend, dtype)) not in self._known:
            size, by_expert = options.tensor_parallel_size, options.enable_expert_parallel

            def sized(ranks: Iterable[int]) -> list[Footprint]:
                splits = (Shard(rank, size, by_expert, sketch=True) for rank in ranks)
                return [self._rank(shard, backend, dtype) for shard in splits]

            # An uneven split shows between the first rank and the last, and one that cuts groups of
            # quantized inputs shows in the second or third. Only then are the others worth sizing.
            found = sized({0, 1 % size, 2 % size, size - 1})
            uneven = len({footprint.weight_bytes for footprint in found}) > 1
            if uneven or any(len(kinds) > 1 for kinds in self._alike.values()):
                found += sized(range(3, size - 1))
            self._known[key] = max(found, key=lambda footprint: footprint.weight_bytes)
        return self._known[key]

    def _rank(self, shard: Shard, backend: Backend, dtype: str) -> Footprint:
        def matrix_bytes(weight: ops.Weight) -> int:
            if backend == "cuda":
                return cuda.matrix_bytes(weight, self._encoding(weight), dtype)
            if backend == "native":
                encoding = self._encoding(weight)
                order_bytes = 4 * weight.shape[1] * encoding.reordered
                return cpu.matrix_bytes(weight.shape, encoding, weight.dtype(dtype)) + order_bytes
            return math.prod(weight.shape) * ITEM_BYTES[weight.dtype(dtype)]

        model = self.whole.on_rank(shard)
        graph, unlisted_bytes = model.graph, 0
        for matrix, first, count in _expert_matrices(graph):
            held = shard.run(count, "experts", (1,)) if shard.expert_parallel else range(count)
            for numbers in self._alike[_renumbered(matrix.name, first, 0)]:
                example = replace(matrix, name=_renumbered(matrix.name, first, min(numbers)))
                unlisted_bytes += len(numbers.intersection(held)) * matrix_bytes(example)
            unlisted_bytes -= matrix_bytes(matrix)

        movable_bytes = 0
        if backend == "cuda":
            listed_bytes = cuda.weight_bytes(graph, self._encoding, dtype)
            movable_bytes = cuda.offloadable_bytes(graph, self._encoding, dtype) + unlisted_bytes
        elif backend == "native":
            listed_bytes = cpu.weight_bytes(graph, self._encoding, dtype)
        else:
            listed_bytes = sum(
                matrix_bytes(weight) if len(weight.shape) == 2 else 4 * math.prod(weight.shape)
                for weight in graph.weights
            )
        total_bytes = listed_bytes + unlisted_bytes
        return Footprint(
            backend, shard.size, total_bytes, movable_bytes, model.layout.groups, graph
        )

    @cached_property
    def _alike(self) -> dict[str, list[set[int]]]:
        """For each matrix of a layer's first expert: all the experts, by how they store it."""
        alike = {}
        for matrix, _, count in _expert_matrices(self.whole.graph):
            kinds = defaultdict(set)
            for number in range(count):
                weight = ops.Weight(_renumbered(matrix.name, 0, number), matrix.stored_shape)
                kinds[self._weights.encoding(weight)].add(number)
            alike[matrix.name] = list(kinds.values())
        return alike


def _expert_matrices(sketch: Graph) -> Iterator[tuple[ops.Weight, int, int]]:
    """Each that is listed, with its expert's number, and how many experts the layer has."""
    for node in sketch.nodes:
        if isinstance(node, ops.Experts):
            (expert,) = node.experts
            for matrix in (expert.gate, expert.up, expert.down):
                yield matrix, node.first, sketch.widths[node.logits]


def _renumbered(name: str, old: int, new: int) -> str:
    return name.replace(f".experts.{old}.", f".experts.{new}.")
