"""The layers that model families share, as one tensor-parallel rank holds them.

A family's function starts a `Decoder`, loops over its layers, and returns the logits. Nothing is
computed here: each method returns a node of the graph, which names the weights that it needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.graph import ops
from kvrelay.models.config import ModelConfig
from kvrelay.models.heads import Heads
from kvrelay.models.shard import Shard
from kvrelay.models.slices import projection, shifted, weight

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

    def embed_from(self, module: str, width: int) -> ops.Node:
        """Looks the tokens up in a second embedding table, which has this name and width."""
        return self.all_reduce(ops.Embed(self._table(module, width)))

    def layers(self) -> list["Layer"]:
        return [Layer(self, index) for index in range(self.config.num_hidden_layers)]

    def final_norm(self, x: ops.Node) -> ops.Node:
        return ops.RmsNorm(x, self.norm_of("model.norm", self.config.hidden_size))

    def lm_head(self, x: ops.Node, soft_cap: float | None = None) -> ops.Node:
        """Returns the logits of the whole vocabulary."""
        config = self.config
        if config.tie_word_embeddings:
            head = ops.Projection(self._embedding_table())
        else:
            rows = [self._vocabulary_of(self.shard.rank)]
            head = projection("lm_head", config.vocab_size, config.hidden_size, rows=rows)
        logits: ops.Node = ops.Linear(x, (head,))
        if soft_cap:
            logits = ops.SoftCap(logits, soft_cap)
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
        return self._table("model.embed_tokens", self.config.hidden_size)

    def _table(self, module: str, width: int) -> ops.Weight:
        rows = [self._vocabulary_of(self.shard.rank)]
        return weight(f"{module}.weight", self.config.vocab_size, width, rows=rows)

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
            return ops.Add(residual, ops.Scale(self.total(*outputs), scale))
        # Only the first rank adds the residual, or the all-reduce would count it several times.
        return self._sum(outputs, residual if self.shard.rank == 0 else None)

    def total(self, *outputs: PartialOutput) -> ops.Node:
        """Returns the sum of the outputs over all ranks, for a family that norms it first."""
        return self._sum(outputs, residual=None)

    def heads(self, **fields: Any) -> Heads:
        """Returns the heads of self_attn. `fields` replace the config's sizes, or set options."""
        config = self.config
        heads = Heads(
            module=self.path("self_attn"),
            shard=self.shard,
            hidden_size=config.hidden_size,
            head_dim=config.head_dim,
            total_heads=config.num_attention_heads,
            total_kv_heads=config.num_key_value_heads,
        )
        return replace(heads, **fields)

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

        `Heads` explains the options, and has the parts for a family that needs something else.
        `op_fields` set fields of `ops.Attention`, such as `window` or `scale`.
        """
        heads = self.heads(bias=qkv_bias, interleaved_rope=interleaved_rope, gated=output_gate)
        op_fields.setdefault("rope", self.config.rope(heads.head_dim))
        if qk_norm:
            op_fields["q_norm"] = self.decoder.norm_of(f"{heads.module}.q_norm", heads.head_dim)
            op_fields["k_norm"] = self.decoder.norm_of(f"{heads.module}.k_norm", heads.head_dim)
        attended: ops.Node = heads.attend(heads.qkv(x), **op_fields)
        if output_gate:
            attended = ops.Gate(attended, ops.Linear(x, (heads.gate_proj(),)))
        return self.o_proj(attended, heads, bias=output_bias)

    def o_proj(self, attended: ops.Node, heads: Heads, *, bias: bool = False) -> ops.Linear:
        return self.attention_output(
            attended,
            "self_attn.o_proj",
            inputs=heads.query_size,
            columns=heads.query_rows,
            bias=bias,
        )

    def attention_output(
        self, attended: ops.Node, name: str, *, inputs: int, columns: range, bias: bool = False
    ) -> ops.Linear:
        """Projects the heads of any kind of attention back to the hidden size.

        After the last layer's attention, everything is cached. So from there on, only the rows
        whose logits are wanted are computed.
        """
        attended = self.kept_rows(attended)
        return self._row_parallel(attended, name, inputs=inputs, columns=columns, bias=bias)

    def kept_rows(self, x: ops.Node) -> ops.Node:
        """Returns the rows of x that go on after this layer's attention."""
        is_last = self.index == self.config.num_hidden_layers - 1
        return ops.SampledRows(x) if is_last else x

    def mlp(
        self,
        x: ops.Node,
        intermediate_size: int,
        *,
        name: str = "mlp",
        bias: bool = False,
        glu: ops.Glu = ops.SWIGLU,
        fused: bool = False,
        output_gate: ops.Node | None = None,
    ) -> ops.Linear:
        """Returns down_proj(glu(gate_proj(x), up_proj(x))).

        If `fused`, the first two are the halves of one gate_up_proj. With an `output_gate`, the
        input of down_proj is also multiplied by that gate's sigmoid.
        """
        units = self.shard.share(intermediate_size, "MLP units")

        def project(module: str, outputs: int, rows: range) -> ops.Projection:
            path = self.path(f"{name}.{module}")
            return projection(path, outputs, self.config.hidden_size, rows=[rows], bias=bias)

        if fused:
            gate_proj = project("gate_up_proj", 2 * intermediate_size, units)
            up_rows = shifted(units, intermediate_size)
            up_proj = project("gate_up_proj", 2 * intermediate_size, up_rows)
        else:
            gate_proj = project("gate_proj", intermediate_size, units)
            up_proj = project("up_proj", intermediate_size, units)
        hidden: ops.Node = ops.SwiGlu(x, gate_proj, up_proj, glu)
        if output_gate is not None:
            hidden = ops.Gate(hidden, output_gate)
        return self._row_parallel(
            hidden, f"{name}.down_proj", inputs=intermediate_size, columns=units, bias=bias
        )

    def router(
        self,
        x: ops.Node,
        num_experts: int,
        *,
        name: str = "mlp.gate",
        bias: bool = False,
        float32: bool = False,
    ) -> ops.Linear:
        """Returns each expert's logit. Every rank computes all of them."""
        router = projection(self.path(name), num_experts, self.config.hidden_size, bias=bias)
        return ops.Linear(x, (replace(router, weight=replace(router.weight, float32=float32)),))

    def experts(
        self,
        x: ops.Node,
        router: ops.Linear,
        routing: ops.Routing,
        *,
        intermediate_size: int,
        name: str = "mlp.experts",
        glu: ops.Glu = ops.SWIGLU,
        bias: bool = False,
    ) -> ops.Experts:
        """Returns a mixture of experts. A rank holds a slice of each, or some of them whole."""
        num_experts, hidden_size = router.matrices[0].shape
        if self.shard.expert_parallel:
            held = self.shard.share(num_experts, "experts", units=(1,))
            units = range(intermediate_size)
        else:
            held = range(num_experts)
            units = self.shard.share(intermediate_size, "units in an expert")
        adds_down_bias = bias and units.start == 0  # The all-reduce must count it once.

        def expert(number: int) -> ops.Expert:
            prefix = self.path(f"{name}.{number}")
            shape = (intermediate_size, hidden_size)
            gate = projection(f"{prefix}.gate_proj", *shape, rows=[units], bias=bias)
            up = projection(f"{prefix}.up_proj", *shape, rows=[units], bias=bias)
            down = weight(f"{prefix}.down_proj.weight", *shape[::-1], columns=units)
            down_bias = weight(f"{prefix}.down_proj.bias", hidden_size) if adds_down_bias else None
            return ops.Expert(gate.weight, up.weight, down, gate.bias, up.bias, down_bias)

        listed = held[:1] if self.shard.sketch else held
        experts = tuple(map(expert, listed))
        return ops.Experts(x, router, routing, experts, first_expert=held.start, glu=glu)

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
