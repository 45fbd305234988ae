"""Finds each expert's matrices in tensors that hold all of a layer's experts.

This takes two steps. A view of each expert is cut from the codes, the scales and the biases, and
is named as a module of its own would name it. Then the gate and up projections are found as rows of
an expert's gate_up_proj, which stays whole because a block of scales may have rows of both.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kvrelay.graph.ops import Weight
from kvrelay.models.family import Family
from kvrelay.models.loader.tensors import Tensor, add_tensor

_FUSED_NAME = re.compile(
    r"(?P<layer>.*\.experts)\.(?P<projection>(gate_up|gate|up|down)_proj)([._](?P<suffix>\w+))?"
)
_HALF_NAME = re.compile(r"(?P<expert>.*\.experts\.\d+)\.(?P<half>gate|up)_proj\.(?P<suffix>\w+)")
# What follows the projection in a fused tensor's name, if a module's own tensor has another suffix.
_SUFFIXES = {
    None: "weight",
    "blocks": "weight",  # gpt-oss's codes: [expert, output, group, byte]
    "scales": "weight_scale",
    "scale": "weight_scale",
    "scale_inv": "weight_scale_inv",
}
_CODE_SUFFIXES = ("weight", "weight_packed")


class Part(NamedTuple):
    """Says which rows of a stored tensor make up one of the graph's."""

    whole: Weight
    rows: range


def with_experts_unfused(
    tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], family: Family
) -> dict[str, Tensor]:
    """Replaces each tensor that holds all of a layer's experts with a view of each expert.

    `shapes` are those of the graph's tensors. The experts of a layer that it lacks stay fused.
    """
    unfused: dict[str, Tensor] = {}
    layers: dict[str, dict[tuple[str, str], Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        match = _FUSED_NAME.fullmatch(name)
        if match and f"{match['layer']}.0.down_proj.weight" in shapes and tensor.has_known_dtype:
            suffix = _SUFFIXES.get(match["suffix"], match["suffix"])
            key = (match["projection"], suffix)
            if key not in layers[match["layer"]]:
                layers[match["layer"]][key] = tensor
                continue
        unfused[name] = tensor
    for layer, fused in layers.items():
        hidden_size, units = shapes[f"{layer}.0.down_proj.weight"]
        layer_tensors = _FusedLayer(fused, hidden_size, units, family.experts_are_transposed)
        for name, view in layer_tensors.views():
            add_tensor(unfused, f"{layer}.{name}", view)
    return unfused


def part_of_gate_up(weight: Weight, tensors: Mapping[str, Tensor], family: Family) -> Part | None:
    """Returns where an expert's gate or up projection is, if the checkpoint has them as one."""
    match = _HALF_NAME.fullmatch(weight.name)
    if not match:
        return None
    module = f"{match['expert']}.gate_up_proj"
    if not any(f"{module}.{suffix}" in tensors for suffix in _CODE_SUFFIXES):
        return None
    units, *inputs = weight.stored_shape
    whole = Weight(f"{module}.{match['suffix']}", (2 * units, *inputs))
    half = 0 if match["half"] == "gate" else 1
    if family.experts_are_interleaved:
        return Part(whole, range(half, 2 * units, 2))
    return Part(whole, range(half * units, (half + 1) * units))


class _FusedLayer:
    """One layer's fused tensors, by their projections and suffixes."""

    def __init__(
        self,
        tensors: Mapping[tuple[str, str], Tensor],
        hidden_size: int,
        units: int,
        usually_transposed: bool,
    ) -> None:
        self._tensors = tensors
        self._outputs = {
            "gate_up_proj": 2 * units,
            "gate_proj": units,
            "up_proj": units,
            "down_proj": hidden_size,
        }
        self._usually_transposed = usually_transposed
        self._codes = {
            projection: tensor
            for (projection, suffix), tensor in tensors.items()
            if suffix in _CODE_SUFFIXES and len(tensor.shape) >= 3
        }

    def views(self) -> Iterator[tuple[str, Tensor]]:
        """Yields each expert's tensors, with the outputs as their first dimension."""
        for (projection, suffix), tensor in self._tensors.items():
            codes = self._codes.get(projection)
            is_shared = math.prod(tensor.shape) == 1
            if codes is None or not (is_shared or tensor.shape[0] == codes.shape[0]):
                yield f"{projection}.{suffix}", tensor  # It will be reported as unexpected.
                continue
            if is_shared:
                first = tensor._replace(shape=())
            else:
                outputs = self._outputs[projection]
                is_one_for_each_row = tensor.shape[1:] == (outputs, 1)
                transposed = self._is_transposed(projection) and not is_one_for_each_row
                first = _first_expert(tensor, transposed)
            expert_bytes = 0 if is_shared else first.size_bytes
            for expert in range(codes.shape[0]):
                view = first._replace(offset=first.offset + expert * expert_bytes)
                yield f"{expert}.{projection}.{suffix}", view

    def _is_transposed(self, projection: str) -> bool:
        """Says whether a projection's codes, and its scales with them, are [expert, input, output].

        One family's checkpoints come in both layouts, so the shapes decide. A square matrix follows
        the layer's other matrices.
        """
        for judged in (projection, *self._codes):
            _, first, second, *bytes_of_a_group = self._codes[judged].shape
            if bytes_of_a_group:
                return False
            if first != second and self._outputs[judged] in (first, second):
                return second == self._outputs[judged]
        return self._usually_transposed


def _first_expert(fused: Tensor, transposed: bool) -> Tensor:
    shape = fused.shape[1:]
    if len(shape) > 2:
        return fused._replace(shape=(shape[0], math.prod(shape[1:])))
    if transposed and len(shape) == 2:
        return fused._replace(shape=shape[::-1], transposed=True)
    return fused._replace(shape=shape)
