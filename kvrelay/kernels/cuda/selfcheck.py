"""Compares the kernels that a model uses with the reference, before any request depends on them."""

import itertools
from dataclasses import is_dataclass, replace
from typing import Any

from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.graph.graph import matrices_of
from kvrelay.graph.weights import DENSE, Encoding
from kvrelay.kernels.backend import Program
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.probe import Noise, Probe, random_input

_LONGEST_SIDE = 256  # of a matrix, about
_DISTINCT_MATRICES = 23  # experts share them. No multiple of 3, so that neighbours differ
_REACH = 70  # so that windows, chunks and temperature steps end within a trial


def check_kernels(program: Program, device: Device) -> None:
    for probe in probes_for(program):
        error, tolerance = probe.error(device), probe.tolerance(device)
        if error > tolerance and isinstance(probe.node, ops.Experts):
            error = probe.error(device, seed=1)  # the last bit may have decided between two experts
        if error > tolerance:
            raise StartError(
                f"The GPU kernels for {type(probe.node).__name__} in {device.dtype_name} are off "
                f"by {error:.2g} against the reference, and {tolerance:g} is allowed. This worker "
                "would give wrong answers, so it does not start. Please report that with the "
                "output of `make gpu-check`. --device cpu does not use these kernels."
            )


def probes_for(program: Program) -> list[Probe]:
    """One for each kind of node in the model, with its heads, routing and encodings."""
    probes = {}
    for node in program.graph.nodes:
        if not isinstance(node, ops.Embed | ops.SampledRows | ops.Gate | ops.Collective):
            probe = _Miniature(program, node).probe()
            probes[repr(probe)] = probe
    return list(probes.values())


def _shrunk(size: int) -> int:
    """Triton compiles one kernel for sizes that are multiples of 16, and another for the rest."""
    return min(size, _LONGEST_SIDE + size % 32)


class _Miniature:
    def __init__(self, program: Program, node: ops.Node) -> None:
        self._program, self._node, self._matrices = program, node, set(matrices_of(node))
        self._numbers = itertools.cycle(range(_DISTINCT_MATRICES))
        self._encodings: dict[str, Encoding] = {}
        self._reordered: set[str] = set()

    def probe(self) -> Probe:
        node = self._copy(self._node, "")
        if isinstance(node, ops.Linear) and node.residual:
            width = sum(part.weight.shape[0] for part in node.projections)
            node = replace(node, residual=random_input("residual", width))
        fp8_kv = self._program.settings.kv_dtype == "fp8" and isinstance(node, ops.Cached)
        return Probe(node, Noise(self._encodings, frozenset(self._reordered)), fp8_kv)

    def _copy(self, value: Any, role: str) -> Any:
        if role in ("x", "residual", "logits", "latent") and value is not None:
            width = self._program.graph.widths[value]
            multiplied = self._matrices and role != "logits"
            return random_input(role, _shrunk(width) if multiplied else width)
        if isinstance(value, ops.Weight):
            return self._weight(value, role)
        if isinstance(value, ops.KvScales):  # without its name, so that layers share a trial
            return ops.KvScales("kv", range(len(value.heads)), len(value.heads))
        if role in ("window", "chunk", "step") and value:
            return min(value, _REACH)
        if isinstance(value, tuple):
            return tuple(self._copy(part, role) for part in value)
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{name: self._copy(v, name) for name, v in vars(value).items()})
        return value

    def _weight(self, weight: ops.Weight, role: str) -> ops.Weight:
        number, source = next(self._numbers), self._program.source
        if weight not in self._matrices:
            of_projection = isinstance(self._node, ops.Linear | ops.SwiGlu)
            shape = (_shrunk(weight.shape[0]),) if of_projection else weight.shape
            return ops.Weight(f"{number} {role}", shape)
        (rows, inputs), encoding = map(_shrunk, weight.shape), source.encoding(weight)
        encoding = replace(encoding, group=min(encoding.group, inputs))
        reordered = source.order(weight) is not None
        name = f"{number} {rows}x{inputs} {encoding.codec.name} {encoding.group} {reordered}"
        if encoding != DENSE:
            self._encodings[name] = encoding
        if reordered:
            self._reordered.add(name)
        return ops.Weight(name, (rows, inputs), float32=weight.float32)
