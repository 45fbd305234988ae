"""Copies a model's nodes as probes, and compares those with the reference before a start.

A probe has random inputs and weights. It keeps all that decides which kernel is compiled, such as
heads, routing and encodings. In a miniature, matrices and windows are small enough for the
reference. At full size, a probe asks for the same tiles as its node.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.graph.weights import DENSE, Encoding
from kvrelay.kernels.backend import Program
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.probe import (
    Probe,
    RandomWeights,
    RepeatedWeights,
    after_its_cache_owner,
    random_input,
)
from kvrelay.kernels.cuda.sparse_probe import SparseProbe

# A miniature's matrices are cut to about these sizes: see `_RandomParts.shrunk`.
_MAX_MATRIX_SIDE = 1024  # It is long enough for a matmul to split its sums.
_MAX_EXPERT_SIDE = 256
# Experts share this many random matrices. It is no multiple of 3, so that neighbours differ.
_DISTINCT_MATRICES = 23
# Windows, chunks, top_k and temperature steps are cut to this, so that they end within a probe.
_MAX_REACH = 70


@dataclass(frozen=True)
class LayerKind:
    """Nodes of a model that run the same kernels at the same sizes."""

    probe: Probe  # at full size
    nodes: list[ops.Node]


def check_kernels(program: Program, device: Device) -> None:
    """Raises a StartError if a kernel that this model needs disagrees with the reference."""
    for probe in probes_for(program):
        tolerance = probe.tolerance(device)
        error = probe.error(device)
        if error > tolerance and isinstance(probe.node, ops.Experts):
            # Rounding may have decided a near tie between two experts, so try other tokens.
            error = probe.error(device, seed=1)
        if error > tolerance:
            raise wrong_numbers(
                f"The GPU kernels for {type(probe.node).__name__} in {device.dtype_name} are off "
                f"by {error:.2g} against the reference, and {tolerance:g} is allowed."
            )


def wrong_numbers(finding: str) -> StartError:
    return StartError(
        f"{finding} This worker would give wrong answers, so it does not start. Please report "
        "that with the output of `kvrelay doctor --gpu`. --device cpu does not use these kernels."
    )


def probes_for(program: Program) -> list[Probe]:
    """Returns a probe for each different miniature of the model's nodes."""
    # Nodes are compared by identity, so it is their text that tells which ones are alike.
    probes = {repr(probe): probe for _, probe in _copies(program, full_size=False)}
    return list(probes.values())


def layer_kinds(program: Program) -> list[LayerKind]:
    kinds: dict[str, LayerKind] = {}
    for node, probe in _copies(program, full_size=True):
        kinds.setdefault(repr(probe), LayerKind(probe, [])).nodes.append(node)
    return list(kinds.values())


def _copies(program: Program, *, full_size: bool) -> Iterator[tuple[ops.Node, Probe]]:
    for node in program.graph.nodes:
        build_copy = MINIATURE_BUILDERS[type(node)]
        if build_copy is None:
            continue
        parts = _RandomParts(program, node, full_size=full_size)
        copy = build_copy(node, parts)
        fp8_kv = program.settings.kv_dtype == "fp8" and isinstance(node, ops.Cached)
        is_sparse = isinstance(node, ops.LatentAttention) and node.selection
        probe_type = SparseProbe if is_sparse else Probe
        yield node, probe_type(copy, parts.source(), fp8_kv)


class _RandomParts:
    """Makes random stand-ins for one node's inputs and weights.

    Their names say nothing of the layer that they came from, so that equal layers share a probe.
    """

    def __init__(self, program: Program, node: ops.Node, *, full_size: bool) -> None:
        self._program = program
        self._full_size = full_size
        self._max_side = _MAX_EXPERT_SIDE if isinstance(node, ops.Experts) else _MAX_MATRIX_SIDE
        self._numbers = itertools.cycle(range(_DISTINCT_MATRICES))
        self._encodings: dict[str, Encoding] = {}
        self._reordered: set[str] = set()

    def source(self) -> RandomWeights:
        """Returns the source of all the weights that have been made."""
        source_type = RepeatedWeights if self._full_size else RandomWeights
        return source_type(self._encodings, frozenset(self._reordered))

    def shrunk(self, size: int) -> int:
        """Shrinks a size, but keeps its remainder: Triton compiles multiples of 16 differently."""
        return size if self._full_size else min(size, self._max_side + size % 32)

    def shortened(self, reach: int) -> int:
        return reach if self._full_size else min(reach, _MAX_REACH)

    def input(self, name: str, node: ops.Node) -> ops.Node:
        return random_input(name, self._program.graph.widths[node])

    def shrunk_input(self, name: str, node: ops.Node) -> ops.Node:
        return random_input(name, self.shrunk(self._program.graph.widths[node]))

    def weight(self, name: str, shape: tuple[int, ...]) -> ops.Weight:
        return ops.Weight(f"{next(self._numbers)} {name}", shape)

    def matrix(self, weight: ops.Weight) -> ops.Weight:
        """Returns a shrunk matrix that is stored in the same way as this one."""
        outputs, inputs = map(self.shrunk, weight.shape)
        encoding = self._program.source.encoding(weight)
        encoding = replace(encoding, group=min(encoding.group, inputs))
        is_reordered = self._program.source.order(weight) is not None
        storage = f"{encoding.codec.name} {encoding.group} {encoding.input_scaling} {is_reordered}"
        name = f"{next(self._numbers)} {outputs}x{inputs} {storage}"
        if encoding != DENSE:
            self._encodings[name] = encoding
        if is_reordered:
            self._reordered.add(name)
        return ops.Weight(name, (outputs, inputs), float32=weight.float32)

    def bias(self, bias: ops.Weight | None) -> ops.Weight | None:
        """Returns a bias that is shrunk as its matrix's outputs are."""
        return self.weight("bias", (self.shrunk(bias.shape[0]),)) if bias else None

    def projection(self, projection: ops.Projection) -> ops.Projection:
        matrix = self.matrix(projection.weight)
        return replace(projection, weight=matrix, bias=self.bias(projection.bias))

    def norm(self, norm: ops.Norm) -> ops.Norm:
        if norm.weight is None:
            return norm
        return replace(norm, weight=self.weight("norm_weight", norm.weight.shape))

    def kv_scales(self, scales: ops.KvScales | None) -> ops.KvScales | None:
        if scales is None:
            return None
        heads = len(scales.heads)
        return ops.KvScales("kv", heads=range(heads), all_heads=heads)


def _binary(node: ops.Binary, parts: _RandomParts) -> ops.Node:
    return replace(node, x=parts.shrunk_input("x", node.x), y=parts.shrunk_input("y", node.y))


def _gate(node: ops.Gate, parts: _RandomParts) -> ops.Node:
    return ops.Gate(parts.shrunk_input("x", node.x), parts.shrunk_input("gate", node.gate))


def _unary(node: ops.SoftCap | ops.Activation, parts: _RandomParts) -> ops.Node:
    return replace(node, x=parts.shrunk_input("x", node.x))


def _scale(node: ops.Scale, parts: _RandomParts) -> ops.Node:
    weight = parts.weight("norm_weight", (1,)) if node.weight else None
    return replace(node, x=parts.shrunk_input("x", node.x), weight=weight)


def _rms_norm(node: ops.RmsNorm, parts: _RandomParts) -> ops.Node:
    return replace(node, x=parts.input("x", node.x), norm=parts.norm(node.norm))


def _sum_squares(node: ops.SumSquares, parts: _RandomParts) -> ops.Node:
    return replace(node, x=parts.input("x", node.x))


def _section_norm(node: ops.SectionNorm, parts: _RandomParts) -> ops.Node:
    x = parts.input("x", node.x)
    norms = tuple(parts.norm(norm) for norm in node.norms)
    return replace(node, x=x, sums=ops.SumSquares(x, node.sections), norms=norms)


def _linear(node: ops.Linear, parts: _RandomParts) -> ops.Node:
    projections = tuple(parts.projection(projection) for projection in node.projections)
    width = sum(projection.weight.shape[0] for projection in projections)
    return replace(
        node,
        x=parts.shrunk_input("x", node.x),
        projections=projections,
        residual=random_input("residual", width) if node.residual else None,
    )


def _swiglu(node: ops.SwiGlu, parts: _RandomParts) -> ops.Node:
    return replace(
        node,
        x=parts.shrunk_input("x", node.x),
        gate=parts.projection(node.gate),
        up=parts.projection(node.up),
    )


def _experts(node: ops.Experts, parts: _RandomParts) -> ops.Node:
    routing = node.routing
    if routing.bias:
        routing = replace(routing, bias=parts.weight("bias", routing.bias.shape))
    if routing.expert_scales:
        expert_scales = parts.weight("norm_weight", routing.expert_scales.shape)
        routing = replace(routing, expert_scales=expert_scales)
    experts = tuple(
        replace(
            expert,
            gate=parts.matrix(expert.gate),
            up=parts.matrix(expert.up),
            down=parts.matrix(expert.down),
            gate_bias=parts.bias(expert.gate_bias),
            up_bias=parts.bias(expert.up_bias),
            down_bias=parts.bias(expert.down_bias),
        )
        for expert in node.experts
    )
    return replace(
        node,
        x=parts.shrunk_input("x", node.x),
        logits=parts.input("logits", node.logits),
        routing=routing,
        experts=experts,
        residual=parts.shrunk_input("residual", node.residual) if node.residual else None,
    )


def _attention(node: ops.Attention, parts: _RandomParts) -> ops.Node:
    temperature = node.temperature
    if temperature:
        temperature = replace(temperature, step=parts.shortened(temperature.step))
    copy = replace(
        node,
        x=parts.input("x", node.x),
        window=parts.shortened(node.window) if node.window else None,
        chunk=parts.shortened(node.chunk) if node.chunk else None,
        q_norm=parts.norm(node.q_norm) if node.q_norm else None,
        k_norm=parts.norm(node.k_norm) if node.k_norm else None,
        v_norm=parts.norm(node.v_norm) if node.v_norm else None,
        sinks=parts.weight("sinks", node.sinks.shape) if node.sinks else None,
        temperature=temperature,
        # A larger scale makes the softmax of random scores so sharp that rounding would fail it.
        scale=min(node.score_scale, node.head_dim**-0.5),
        kv_scales=parts.kv_scales(node.kv_scales),
    )
    return after_its_cache_owner(copy) if node.kv_from else copy


def _indexer(node: ops.Indexer, parts: _RandomParts) -> ops.Indexer:
    norm = node.key_norm
    return replace(
        node,
        x=parts.input("index queries", node.x),
        key=parts.input("index key", node.key),
        head_weights=parts.input("head weights", node.head_weights),
        key_norm=replace(
            norm,
            weight=parts.weight("norm_weight", norm.weight.shape),
            bias=parts.weight("bias", norm.bias.shape),
        ),
        top_k=parts.shortened(node.top_k),
    )


def _latent_attention(node: ops.LatentAttention, parts: _RandomParts) -> ops.Node:
    return replace(
        node,
        x=parts.input("x", node.x),
        latent=parts.input("latent", node.latent),
        norm=parts.norm(node.norm),
        kv_b_proj=parts.weight("kv_b_proj", node.kv_b_proj.shape),
        selection=_indexer(node.selection, parts) if node.selection else None,
        kv_scales=parts.kv_scales(node.kv_scales),
    )


def _delta_net(node: ops.DeltaNet, parts: _RandomParts) -> ops.Node:
    return replace(
        node,
        x=parts.input("x", node.x),
        convolution=parts.weight("convolution", node.convolution.shape),
        log_rate=parts.weight("log_rate", node.log_rate.shape),
        decay_bias=parts.weight("decay_bias", node.decay_bias.shape),
        norm=parts.norm(node.norm),
    )


MINIATURE_BUILDERS: Mapping[type[ops.Op], Callable[[Any, _RandomParts], ops.Node] | None] = {
    ops.Add: _binary,
    ops.Multiply: _binary,
    ops.Gate: _gate,
    ops.Scale: _scale,
    ops.SoftCap: _unary,
    ops.Activation: _unary,
    ops.RmsNorm: _rms_norm,
    ops.SumSquares: _sum_squares,
    ops.SectionNorm: _section_norm,
    ops.Linear: _linear,
    ops.SwiGlu: _swiglu,
    ops.Experts: _experts,
    ops.Attention: _attention,
    ops.LatentAttention: _latent_attention,
    ops.DeltaNet: _delta_net,
    # Every probe's inputs go through the embedding kernel, so it needs no probe of its own.
    ops.Embed: None,
    ops.Indexer: None,  # It is part of the probe of the attention that reads it.
    # These launch none of our kernels.
    ops.SampledRows: None,
    ops.Concat: None,
    ops.AllGather: None,
    # A probe has no other ranks. `kvrelay doctor --gpu` checks the kernel that sums their parts.
    ops.AllReduce: None,
}
