"""The layers that model families share, as one tensor-parallel rank holds them.

A family's function starts a `Decoder`, loops over its layers, and returns the logits. Nothing is
computed here: each method returns a node of the graph, which names the weights that it needs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.graph import ops
from kvrelay.models.config import ModelConfig
from kvrelay.models.shard import Shard

# The output of attention, an MLP or routed experts. Under tensor parallelism each rank has only
# one term of it, so it must go through `Layer.add` before anything reads it.
PartialOutput = ops.Linear | ops.Experts


@dataclass(frozen=True)
class Decoder:
    """The parts of a decoder-only transformer that come before and after its layers."""

    config: ModelConfig
    shard: Shard
    norm_offset: float = 0.0  # 1 for a family whose norms multiply by (1 + weight)

    def embed(self) -> ops.Node:
        return self.all_reduce(ops.Embed(self._embedding_table()))

    def layers(self) -> list["Layer"]:
        return [Layer(self, index) for index in range(self.config.num_hidden_layers)]

    def final_norm(self, x: ops.Node) -> ops.Node:
        return ops.RmsNorm(x, self.norm_of("model.norm", self.config.hidden_size))

    def lm_head(self, x: ops.Node) -> ops.Node:
        """Returns the logits of the whole vocabulary."""
        config = self.config
        if config.tie_word_embeddings:
            head = ops.Projection(self._embedding_table())
        else:
            rows = [self._vocabulary_of(self.shard.rank)]
            head = projection("lm_head", config.vocab_size, config.hidden_size, rows=rows)
        logits = ops.Linear(x, (head,))
        if self.shard.size == 1:
            return logits
        widths = tuple(len(self._vocabulary_of(rank)) for rank in range(self.shard.size))
        return ops.AllGather(logits, widths)

    def norm_of(self, module: str, width: int) -> ops.Norm:
        """Returns the weight and the constants of the RMS norm with this full name."""
        norm_weight = weight(f"{module}.weight", width)
        return ops.Norm(norm_weight, self.config.rms_norm_eps, self.norm_offset)

    def all_reduce(self, x: ops.Node) -> ops.Node:
        return ops.AllReduce(x) if self.shard.size > 1 else x

    def _embedding_table(self) -> ops.Weight:
        shape = (self.config.vocab_size, self.config.hidden_size)
        rows = [self._vocabulary_of(self.shard.rank)]
        return weight("model.embed_tokens.weight", *shape, rows=rows)

    def _vocabulary_of(self, rank: int) -> range:
        return replace(self.shard, rank=rank).share(self.config.vocab_size, "tokens")


@dataclass(frozen=True)
class Layer:
    """Builds the parts of one decoder layer. Module names are relative to the layer."""

    decoder: Decoder
    index: int

    @property
    def config(self) -> ModelConfig:
        return self.decoder.config

    @property
    def shard(self) -> Shard:
        return self.decoder.shard

    def path(self, name: str) -> str:
        """Returns the name that the checkpoint has for a module or tensor of this layer."""
        return f"model.layers.{self.index}.{name}"

    def norm(self, x: ops.Node, name: str) -> ops.Node:
        return ops.RmsNorm(x, self.decoder.norm_of(self.path(name), self.config.hidden_size))

    def add(self, residual: ops.Node, *outputs: PartialOutput, scale: float = 1.0) -> ops.Node:
        """Returns the residual plus `scale` times the outputs, summed over all ranks."""
        if isinstance(outputs[0].x, ops.SampledRows):  # see attention_output
            residual = ops.SampledRows(residual)
        if scale != 1:
            return ops.Add(residual, ops.Scale(self._sum(outputs, residual=None), scale))
        # Only the first rank adds the residual, or the all-reduce would count it several times.
        return self._sum(outputs, residual if self.shard.rank == 0 else None)

    def attention(
        self,
        x: ops.Node,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        interleaved_rope: bool = False,
        output_gate: bool = False,
        **op_fields: Any,
    ) -> ops.Linear:
        """Returns grouped-query attention with RoPE, from q_proj to o_proj.

        With `interleaved_rope`, the checkpoint expects RoPE to rotate neighbouring dimensions.
        With `output_gate`, q_proj holds a gate after each head's query. `op_fields` set fields of
        `ops.Attention`, such as `window` or `scale`.
        """
        config = self.config
        head_dim = config.head_dim
        heads = self.shard.heads(config.num_attention_heads, "attention heads")
        kv_heads = self.shard.shared_heads(config.num_key_value_heads, "KV heads")

        def project(name: str, outputs: int, starts: range, interleaved: bool) -> ops.Projection:
            module = self.path(f"self_attn.{name}")
            rows = _rows_from(starts, head_dim, interleaved)
            return projection(module, outputs, config.hidden_size, rows=rows, bias=qkv_bias)

        q_stride = 2 * head_dim if output_gate else head_dim
        q_size = config.num_attention_heads * q_stride
        kv_size = config.num_key_value_heads * head_dim
        q_rows = head_rows(heads, q_stride)
        kv_starts = head_rows(kv_heads, head_dim)[::head_dim]
        q_proj = project("q_proj", q_size, q_rows[::q_stride], interleaved=interleaved_rope)
        k_proj = project("k_proj", kv_size, kv_starts, interleaved=interleaved_rope)
        v_proj = project("v_proj", kv_size, kv_starts, interleaved=False)

        attention = ops.Attention(
            ops.Linear(x, (q_proj, k_proj, v_proj)),
            heads=len(heads),
            kv_heads=len(kv_heads),
            head_dim=head_dim,
            rope=config.rope(head_dim),
            kv_scales=ops.KvScales(self.path("self_attn"), kv_heads, config.num_key_value_heads),
        )
        if qk_norm:
            q_norm = self.decoder.norm_of(self.path("self_attn.q_norm"), head_dim)
            k_norm = self.decoder.norm_of(self.path("self_attn.k_norm"), head_dim)
            attention = replace(attention, q_norm=q_norm, k_norm=k_norm)
        attended: ops.Node = replace(attention, **op_fields)
        if output_gate:
            gate_proj = project("q_proj", q_size, q_rows[head_dim::q_stride], interleaved=False)
            attended = ops.Gate(attended, ops.Linear(x, (gate_proj,)))
        return self.attention_output(
            attended,
            "self_attn.o_proj",
            inputs=config.num_attention_heads * head_dim,
            columns=head_rows(heads, head_dim),
            bias=output_bias,
        )

    def attention_output(
        self, attended: ops.Node, name: str, *, inputs: int, columns: range, bias: bool = False
    ) -> ops.Linear:
        """Projects the heads of any kind of attention back to the hidden size.

        After the last layer's attention, everything is cached. So from there on, only the rows
        whose logits are wanted are computed.
        """
        if self.index == self.config.num_hidden_layers - 1:
            attended = ops.SampledRows(attended)
        return self._row_parallel(attended, name, inputs=inputs, columns=columns, bias=bias)

    def mlp(
        self,
        x: ops.Node,
        intermediate_size: int,
        *,
        name: str = "mlp",
        bias: bool = False,
        activation: ops.ActivationKind = "silu",
        output_gate: ops.Node | None = None,
    ) -> ops.Linear:
        """Returns down_proj(activation(gate_proj(x)) * up_proj(x)).

        With an `output_gate`, the input of down_proj is also multiplied by that gate's sigmoid.
        """
        units = self.shard.share(intermediate_size, "MLP units")
        shape = (intermediate_size, self.config.hidden_size)
        gate_proj = projection(self.path(f"{name}.gate_proj"), *shape, rows=[units], bias=bias)
        up_proj = projection(self.path(f"{name}.up_proj"), *shape, rows=[units], bias=bias)
        hidden: ops.Node
        if activation == "silu":
            hidden = ops.SwiGlu(x, gate_proj, up_proj)  # Back ends have a fused kernel for this.
        else:
            activated = ops.Activation(ops.Linear(x, (gate_proj,)), activation)
            hidden = ops.Multiply(activated, ops.Linear(x, (up_proj,)))
        if output_gate is not None:
            hidden = ops.Gate(hidden, output_gate)
        return self._row_parallel(
            hidden, f"{name}.down_proj", inputs=intermediate_size, columns=units, bias=bias
        )

    def experts(
        self,
        x: ops.Node,
        routing: ops.Routing,
        *,
        num_experts: int,
        intermediate_size: int,
        name: str = "mlp",
        router: str = "gate",
        float32_router: bool = False,
    ) -> ops.Experts:
        """Returns a mixture of experts. A rank holds a slice of each, or some of them whole."""
        module = self.path(name)
        hidden_size = self.config.hidden_size
        if self.shard.expert_parallel:
            held = self.shard.share(num_experts, "experts", units=(1,))
            units = range(intermediate_size)
        else:
            held = range(num_experts)
            units = self.shard.share(intermediate_size, "units in an expert")

        def expert(number: int) -> ops.Expert:
            prefix = f"{module}.experts.{number}"
            shape = (intermediate_size, hidden_size)
            return ops.Expert(
                gate=weight(f"{prefix}.gate_proj.weight", *shape, rows=[units]),
                up=weight(f"{prefix}.up_proj.weight", *shape, rows=[units]),
                down=weight(f"{prefix}.down_proj.weight", *shape[::-1], columns=units),
            )

        listed = held[:1] if self.shard.sketch else held
        router_weight = ops.Weight(
            f"{module}.{router}.weight", (num_experts, hidden_size), float32=float32_router
        )
        router_logits = ops.Linear(x, (ops.Projection(router_weight),))
        return ops.Experts(
            x, router_logits, routing, tuple(map(expert, listed)), first_expert=held.start
        )

    def _sum(self, outputs: Sequence[PartialOutput], residual: ops.Node | None) -> ops.Node:
        """Adds up the outputs of all ranks. Each addition on this rank is fused into a matmul."""
        total = replace(outputs[0], residual=residual)
        for output in outputs[1:]:
            total = replace(output, residual=total)
        return self.decoder.all_reduce(total)

    def _row_parallel(
        self, x: ops.Node, name: str, *, inputs: int, columns: range, bias: bool
    ) -> ops.Linear:
        """Projects this rank's `columns` of the inputs back to the hidden size."""
        module = self.path(name)
        hidden_size = self.config.hidden_size
        matrix = weight(f"{module}.weight", hidden_size, inputs, columns=columns)
        adds_bias = bias and self.shard.rank == 0  # the all-reduce must count it once
        bias_vector = weight(f"{module}.bias", hidden_size) if adds_bias else None
        return ops.Linear(x, (ops.Projection(matrix, bias_vector),))


def weight(
    name: str, *shape: int, rows: Iterable[range] | None = None, columns: range | None = None
) -> ops.Weight:
    """Returns these rows and columns of a checkpoint's tensor, which has this whole shape."""
    row_ranges = None if rows is None else tuple(part for part in rows if part)
    has_all_rows = row_ranges == (range(shape[0]),)
    has_all_columns = columns == range(shape[-1])
    return ops.Weight(
        name,
        shape,
        rows=None if has_all_rows else row_ranges,
        columns=None if has_all_columns else columns,
    )


def projection(
    module: str,
    outputs: int,
    inputs: int,
    *,
    rows: Iterable[range] | None = None,
    bias: bool = False,
) -> ops.Projection:
    """Returns a linear module's weight and bias, or the `rows` of them that this rank holds."""
    matrix = weight(f"{module}.weight", outputs, inputs, rows=rows)
    bias_vector = weight(f"{module}.bias", outputs, rows=matrix.rows) if bias else None
    return ops.Projection(matrix, bias_vector)


def head_rows(heads: range, head_dim: int) -> range:
    """Returns the rows that belong to these heads, where the heads lie one after another."""
    return range(heads.start * head_dim, heads.stop * head_dim)


def deinterleaved_rows(start: int, count: int) -> list[range]:
    """Returns the even rows and then the odd ones.

    `ops.Rope` pairs the first half of a vector with the second. In this order, that gives the
    pairs of a checkpoint whose RoPE rotates neighbours.
    """
    return [range(start, start + count, 2), range(start + 1, start + count, 2)]


def _rows_from(starts: range, head_dim: int, interleaved: bool) -> list[range]:
    """Returns the rows of the heads that begin at `starts`."""
    if interleaved:
        return [rows for start in starts for rows in deinterleaved_rows(start, head_dim)]
    are_adjacent = starts.step == head_dim
    if are_adjacent:
        return [range(starts.start, starts.stop)]
    return [range(start, start + head_dim) for start in starts]
