"""The native back end's handler for each op.

A handler runs once, as the back end opens. It packs its node's weights, records the native ops
that compute the node, and returns the buffer that will hold the result.
"""

from itertools import pairwise

import numpy as np

from kvrelay.graph import ops
from kvrelay.graph.floats import Floats
from kvrelay.kernels.cpu import abi
from kvrelay.kernels.cpu.abi import Kind
from kvrelay.kernels.cpu.recorder import Buffer, Handler, Recorder

_ACTIVATIONS: dict[ops.ActivationKind, Kind] = {
    "silu": Kind.SILU,
    "gelu": Kind.GELU,
    "gelu_tanh": Kind.GELU_TANH,
    "tanh": Kind.TANH,
    "sigmoid": Kind.SIGMOID,
}
_GLU_KINDS = {
    "silu": abi.GluKind.SILU,
    "gelu_tanh": abi.GluKind.GELU_TANH,
    "clamped": abi.GluKind.CLAMPED,
}


def _embed(node: ops.Embed, recorder: Recorder) -> Buffer:
    table = recorder.weights.matrix(node.table)
    table.in_offset = node.first_token
    return recorder.emit(node, Kind.EMBED, inputs=[], params=[table])


def _input(node: ops.Input, recorder: Recorder) -> Buffer:
    # `forward` fills the buffer before any op runs, so no op may share it.
    buffer = recorder.new_buffer(node.width)
    recorder.pin(buffer)
    return buffer


def _output(node: ops.Output, recorder: Recorder) -> Buffer:
    buffer = recorder.buffers[node.x]
    recorder.pin(buffer)
    return buffer


def _sampled_rows(node: ops.SampledRows, recorder: Recorder) -> Buffer:
    return recorder.emit(node, Kind.SAMPLED_ROWS, [node.x])


def _concat(node: ops.Concat, recorder: Recorder) -> Buffer:
    runs = [recorder.buffers[source].columns(run) for source, run in node.parts]
    return recorder.emit(node, Kind.CONCAT, inputs=[], params=runs)


def _add(node: ops.Add, recorder: Recorder) -> Buffer:
    return recorder.emit(node, Kind.ADD, [node.x, node.y])


def _multiply(node: ops.Multiply, recorder: Recorder) -> Buffer:
    return recorder.emit(node, Kind.MULTIPLY, [node.x, node.y])


def _scale(node: ops.Scale, recorder: Recorder) -> Buffer:
    params = abi.ScaleParams(factor=node.factor, weight=recorder.weights.vector(node.weight))
    return recorder.emit(node, Kind.SCALE, [node.x], [params])


def _soft_cap(node: ops.SoftCap, recorder: Recorder) -> Buffer:
    return recorder.emit(node, Kind.SOFT_CAP, [node.x], [abi.SoftCapParams(cap=node.cap)])


def _activation(node: ops.Activation, recorder: Recorder) -> Buffer:
    return recorder.emit(node, _ACTIVATIONS[node.kind], [node.x])


def _gate(node: ops.Gate, recorder: Recorder) -> Buffer:
    return recorder.emit(node, Kind.GATE, [node.x, node.gate])


def _rms_norm(node: ops.RmsNorm, recorder: Recorder) -> Buffer:
    norm = recorder.weights.norm(node.norm, recorder.program.graph.widths[node])
    return recorder.emit(node, Kind.RMS_NORM, [node.x], [norm])


def _sum_squares(node: ops.SumSquares, recorder: Recorder) -> Buffer:
    sections = [abi.Section(width=width) for width in node.sections]
    return recorder.emit(node, Kind.SUM_SQUARES, [node.x], sections)


def _section_norm(node: ops.SectionNorm, recorder: Recorder) -> Buffer:
    sections = [
        abi.Section(
            norm=recorder.weights.norm(norm, width), width=width, whole_width=node.ranks * width
        )
        for norm, width in zip(node.norms, node.sections, strict=True)
    ]
    return recorder.emit(node, Kind.SECTION_NORM, [node.x, node.sums], sections)


def _linear(node: ops.Linear, recorder: Recorder) -> Buffer:
    matrices = [recorder.weights.matrix(part.weight, part.bias) for part in node.projections]
    _place_side_by_side(matrices)
    return recorder.emit(node, Kind.LINEAR, [node.x, node.residual], matrices)


def _swiglu(node: ops.SwiGlu, recorder: Recorder) -> Buffer:
    params = abi.SwiGluParams(
        gate=recorder.weights.matrix(node.gate.weight, node.gate.bias),
        up=recorder.weights.matrix(node.up.weight, node.up.bias),
        glu=_glu_params(node.glu),
    )
    return recorder.emit(node, Kind.SWIGLU, [node.x], [params])


def _experts(node: ops.Experts, recorder: Recorder) -> Buffer:
    routing = node.routing
    matrices = []
    for expert in node.experts:
        matrices.append(recorder.weights.matrix(expert.gate, expert.gate_bias))
        matrices.append(recorder.weights.matrix(expert.up, expert.up_bias))
        matrices.append(recorder.weights.matrix(expert.down, expert.down_bias))
    params = abi.ExpertsParams(
        matrices=recorder.keep(matrices),
        bias=recorder.weights.vector(routing.bias),
        glu=_glu_params(node.glu),
        first_expert=node.first_expert,
        local_experts=len(node.experts),
        top_k=routing.top_k,
        softmax=routing.score == "softmax",
        groups=routing.groups,
        top_groups=routing.top_groups,
        group_rank=routing.group_rank,
        normalize=routing.normalize,
        weigh_input=routing.weigh_input,
        scale=routing.scale,
        expert_scales=recorder.weights.vector(routing.expert_scales),
    )
    return recorder.emit(node, Kind.EXPERTS, [node.x, node.residual, node.logits], [params])


def _attention(node: ops.Attention, recorder: Recorder) -> Buffer:
    params = _attention_params(node, recorder)
    params.q_norm = recorder.weights.norm(node.q_norm, node.head_dim)
    params.k_norm = recorder.weights.norm(node.k_norm, node.head_dim)
    params.v_norm = recorder.weights.norm(node.v_norm, node.head_dim)
    params.sinks = recorder.weights.vector(node.sinks)
    params.only_queries = node.kv_from is not None
    params.window = node.window or 0
    params.chunk = node.chunk or 0
    params.scale = node.score_scale
    if node.temperature:
        params.temperature_step = node.temperature.step
        params.temperature_shift = node.temperature.shift
        params.temperature_gain = node.temperature.gain

    # In a model's last layer, most tokens need their KV cached but no result.
    graph = recorder.program.graph
    is_read_sampled = all(reader.selects_sampled_rows for reader in graph.readers(node))
    params.only_sampled_rows = is_read_sampled and node is not graph.logits
    return recorder.emit(node, Kind.ATTENTION, [node.x], [params])


def _indexer(node: ops.Indexer, recorder: Recorder) -> Buffer:
    weights = recorder.weights
    params = abi.IndexerParams(
        cache=recorder.cache(node),
        key_norm=abi.Norm(weight=weights.vector(node.key_norm.weight), eps=node.key_norm.eps),
        key_bias=weights.vector(node.key_norm.bias),
        rope_table=recorder.rope_table(node.rope),
        rope_frequencies=len(node.rope.frequencies),
        heads=node.heads,
        head_dim=node.head_dim,
        top_k=node.top_k,
        is_fp8=recorder.program.settings.kv_dtype == "fp8",
    )
    return recorder.emit(node, Kind.INDEXER, [node.x, node.key, node.head_weights], [params])


def _latent_attention(node: ops.LatentAttention, recorder: Recorder) -> Buffer:
    """Absorbs `kv_b_proj` into the queries and the results, so that no latent is ever expanded."""
    kv_b_proj = recorder.program.source.floats(node.kv_b_proj)
    by_head = kv_b_proj.reshape(node.heads, -1, node.latent_dim)
    query_to_latent = _matrix_for_each_head(
        by_head[:, : node.qk_nope_head_dim].mT,
        input_stride=node.qk_nope_head_dim + node.rotary_dim,
        recorder=recorder,
    )
    latent_to_value = _matrix_for_each_head(
        by_head[:, node.qk_nope_head_dim :], input_stride=node.latent_dim, recorder=recorder
    )
    params = _attention_params(node, recorder)
    params.k_norm = recorder.weights.norm(node.norm, node.latent_dim)
    params.latent_dim = node.latent_dim
    params.top_k = node.selection.top_k if node.selection else 0
    params.scale = node.scale

    width = node.heads * node.latent_dim
    queries = recorder.emit(node, Kind.LINEAR, [node.x], query_to_latent, width)
    attended = recorder.emit(
        node, Kind.ATTENTION, [queries, node.x, node.latent, node.selection], [params], width
    )
    values = recorder.emit(node, Kind.LINEAR, [attended], latent_to_value)
    recorder.release(queries)
    recorder.release(attended)
    return values


def _delta_net(node: ops.DeltaNet, recorder: Recorder) -> Buffer:
    weights = recorder.weights
    source = recorder.program.source
    convolution = source.floats(node.convolution)
    convolution = convolution.reshape(node.key_heads, node.channels, node.conv_kernel_size)
    # In float32, the last bit would depend on NumPy's release and on the processor.
    decay_rate = np.exp(source.floats(node.log_rate), dtype=np.float64).astype(np.float32)
    params = abi.DeltaNetParams(
        cache=recorder.cache(node),
        norm=weights.norm(node.norm, node.value_dim),
        convolution=weights.keep(convolution.mT),
        decay_rate=weights.keep(decay_rate),
        decay_bias=weights.vector(node.decay_bias),
        key_heads=node.key_heads,
        value_heads_per_key=node.value_heads_per_key,
        key_dim=node.key_dim,
        value_dim=node.value_dim,
        conv_kernel_size=node.conv_kernel_size,
    )
    return recorder.emit(node, Kind.DELTA_NET, [node.x], [params])


def _all_reduce(node: ops.AllReduce, recorder: Recorder) -> Buffer:
    """Returns the buffer that `forward` sums in place: x's own, or a copy if x is still needed."""
    if recorder.may_overwrite(node, node.x):
        return recorder.buffers[node.x]
    return recorder.emit(node, Kind.SCALE, [node.x], [abi.ScaleParams(factor=1.0)])


def _all_gather(node: ops.AllGather, recorder: Recorder) -> Buffer:
    """Returns the buffer that `forward` gathers into."""
    return recorder.acquire(sum(node.widths))


def _glu_params(glu: ops.Glu) -> abi.Glu:
    return abi.Glu(kind=_GLU_KINDS[glu.kind], alpha=glu.alpha, limit=glu.limit)


def _attention_params(
    node: ops.Attention | ops.LatentAttention, recorder: Recorder
) -> abi.AttentionParams:
    """Returns the parameters that both kinds of attention have. The others are zero."""
    params = abi.AttentionParams(
        cache=recorder.cache(node),
        heads=node.heads,
        kv_heads=node.cache_spec.heads,
        head_dim=node.cache_spec.head_dim,
    )
    fp8_scales = recorder.program.kv_scales(node)
    if fp8_scales is not None:
        params.fp8_scales = recorder.weights.keep(fp8_scales)
    if node.rope:
        params.rope_table = recorder.rope_table(node.rope)
        params.rope_frequencies = len(node.rope.frequencies)
    return params


def _matrix_for_each_head(
    by_head: Floats, input_stride: int, recorder: Recorder
) -> list[abi.Matrix]:
    """Packs [head, output, input] as matrices that each read their own head's part of a row."""
    matrices = []
    for head, values in enumerate(by_head):
        matrix = recorder.weights.pack(values.shape, [values], recorder.program.settings.dtype)
        matrix.in_offset = head * input_stride
        matrices.append(matrix)
    _place_side_by_side(matrices)
    return matrices


def _place_side_by_side(matrices: list[abi.Matrix]) -> None:
    """Makes each matrix write its outputs just after those of the one before it."""
    for previous, matrix in pairwise(matrices):
        matrix.out_offset = previous.out_offset + previous.outputs


HANDLERS: dict[type[ops.Op], Handler] = {
    ops.Embed: _embed,
    ops.Input: _input,
    ops.Output: _output,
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
