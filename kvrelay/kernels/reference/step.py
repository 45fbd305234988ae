"""What the reference back end's handlers work with during one step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import NamedRows, Program, Ranks, Segment
from kvrelay.kernels.memory import Pool
from kvrelay.kernels.reference.weights import Weights


class Caches:
    """The pools' memory, seen as a tensor for each node that has a cache."""

    def __init__(self, program: Program, pools: Sequence[Pool]) -> None:
        self._places = program.layout.places
        self._groups = []
        for pool, group in zip(pools, program.layout.groups, strict=True):
            dtype = _torch_dtype(group.dtype(program.settings.kv_dtype))
            memory = torch.from_numpy(pool.memory).view(dtype)
            self._groups.append(memory.view(-1, *group.page_shape))
        self.kv_scales: dict[ops.Node, Floats | None] = {
            node: program.kv_scales(node)
            for node in self._places
            if isinstance(node, ops.Attention | ops.LatentAttention | ops.Indexer)
        }

    def pages(self, node: ops.Cached) -> Tensor:
        """Returns the node's layer of every page in its group: [page, head, ...]."""
        group_index, layer = self._places[node]
        return self._groups[group_index][:, :, layer]

    def page_table(self, node: ops.Cached, segment: Segment) -> Sequence[int]:
        group_index, _ = self._places[node]
        return segment.tables[group_index]


@dataclass(frozen=True)
class Step:
    """One call of `forward`."""

    batch: Sequence[Segment]
    inputs: NamedRows
    weights: Weights
    caches: Caches
    ranks: Ranks | None
    values: dict[ops.Node, Tensor] = field(default_factory=dict)  # the results still needed

    def segments(self) -> Iterator[tuple[Segment, slice]]:
        """Yields each segment of the batch with the rows that its tokens have."""
        first_row = 0
        for segment in self.batch:
            end_row = first_row + len(segment.tokens)
            yield segment, slice(first_row, end_row)
            first_row = end_row


def _torch_dtype(name: str) -> torch.dtype:
    return torch.float8_e4m3fn if name == "fp8" else getattr(torch, name)
