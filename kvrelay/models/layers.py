"""The layers that the families share, as one rank holds them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.graph import ops
from kvrelay.models.config import ModelConfig
from kvrelay.models.shard import Shard

Mixed = tuple[ops.Node, ops.Projection]  # a token mixer's heads, and the projection that follows


def span(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)


def weight(
    name: str, *shape: int, rows: Iterable[range] | None = None, columns: range | None = None
) -> ops.Weight:
    runs = None if rows is None else tuple(run for run in rows if run)
    return ops.Weight(
        name,
        shape,
        None if runs == (range(shape[0]),) else runs,
        None if columns == range(shape[-1]) else columns,
    )


def projection(
    name: str, outputs: int, inputs: int, rows: Iterable[range] | None = None, bias: bool = False
) -> ops.Projection:
    matrix = weight(f"{name}.weight", outputs, inputs, rows=rows)
    return ops.Projection(
        matrix, weight(f"{name}.bias", outputs, rows=matrix.rows) if bias else None
    )


def unpaired(start: int, width: int) -> list[range]:
    """Reorders rows for a RoPE that rotates neighbours, since ours rotates halves."""
    return [range(start, start + width, 2), range(start + 1, start + width, 2)]


@dataclass(frozen=True)
class Blocks:
    config: ModelConfig
    shard: Shard
    norm_offset: float = 0.0

    def norm(self, name: str, width: int) -> ops.Norm:
        return ops.Norm(weight(f"{name}.weight", width), self.config.rms_norm_eps, self.norm_offset)

    def output(self, name: str, inputs: int, held: range, bias: bool = False) -> ops.Projection:
        """Back to the hidden size. Each rank makes one term of the sum; the first has the bias."""
        hidden = self.config.hidden_size
        return ops.Projection(
            weight(f"{name}.weight", hidden, inputs, columns=held),
            weight(f"{name}.bias", hidden) if bias and self.shard.rank == 0 else None,
        )

    def attention(
        self,
        x: ops.Node,
        name: str,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        paired_rope: bool = False,
        gated: bool = False,
        **particular: Any,
    ) -> Mixed:
        """`gated`: q_proj also holds a gate for each head. `particular` are fields of the node."""
        config, dim = self.config, self.config.head_dim
        all_heads, all_kv_heads = config.num_attention_heads, config.num_key_value_heads
        heads = self.shard.heads(all_heads, "attention heads")
        kv_heads = self.shard.shared_heads(all_kv_heads, "KV heads")
        stride = 2 * dim if gated else dim

        def part(letter: str, total: int, starts: range, paired: bool) -> ops.Projection:
            runs = [unpaired(at, dim) if paired else [range(at, at + dim)] for at in starts]
            rows = [run for head in runs for run in head]
            if starts.step == dim and not paired:
                rows = [range(starts.start, starts.stop)]
            return projection(f"{name}.{letter}_proj", total, config.hidden_size, rows, qkv_bias)

        queries, keys = span(heads, stride), span(kv_heads, dim)[::dim]
        qkv = (
            part("q", all_heads * stride, queries[::stride], paired_rope),
            part("k", all_kv_heads * dim, keys, paired_rope),
            part("v", all_kv_heads * dim, keys, False),
        )
        node = ops.Attention(ops.Linear(x, qkv), len(heads), len(kv_heads), dim, config.rope(dim))
        node = replace(node, kv_scales=ops.KvScales(name, kv_heads, all_kv_heads))
        if qk_norm:
            q_norm, k_norm = (self.norm(f"{name}.{letter}_norm", dim) for letter in "qk")
            node = replace(node, q_norm=q_norm, k_norm=k_norm)
        mixed: ops.Node = replace(node, **particular)
        if gated:
            gates = part("q", all_heads * stride, queries[dim::stride], False)
            mixed = ops.Gate(mixed, ops.Linear(x, (gates,)))
        return mixed, self.output(f"{name}.o_proj", all_heads * dim, span(heads, dim), output_bias)

    def mlp(
        self,
        x: ops.Node,
        name: str,
        inner: int,
        residual: ops.Node | None,
        *,
        bias: bool = False,
        gate: ops.Node | None = None,
    ) -> ops.Node:
        held = self.shard.run(inner, "MLP units")
        parts = (
            projection(f"{name}.{part}_proj", inner, self.config.hidden_size, [held], bias)
            for part in ("gate", "up")
        )
        units: ops.Node = ops.SwiGlu(x, *parts)
        down = self.output(f"{name}.down_proj", inner, held, bias)
        return ops.Linear(ops.Gate(units, gate) if gate else units, (down,), residual)

    def experts(
        self,
        x: ops.Node,
        name: str,
        count: int,
        inner: int,
        routing: ops.Routing,
        residual: ops.Node | None,
        *,
        router: str = "gate",
        float32_router: bool = False,
    ) -> ops.Node:
        hidden, held, units = self.config.hidden_size, range(count), range(inner)
        if self.shard.expert_parallel:
            held = self.shard.run(count, "experts", units=(1,))
        else:
            units = self.shard.run(inner, "units in an expert")
        experts = tuple(
            ops.Expert(
                weight(f"{name}.experts.{index}.gate_proj.weight", inner, hidden, rows=[units]),
                weight(f"{name}.experts.{index}.up_proj.weight", inner, hidden, rows=[units]),
                weight(f"{name}.experts.{index}.down_proj.weight", hidden, inner, columns=units),
            )
            for index in (held[:1] if self.shard.sketch else held)
        )
        scores = ops.Weight(f"{name}.{router}.weight", (count, hidden), float32=float32_router)
        logits = ops.Linear(x, (ops.Projection(scores),))
        return ops.Experts(x, logits, routing, experts, held.start, residual)

    def decoder(
        self,
        mix: Callable[[ops.Node, str, int], Mixed],
        feed: Callable[[ops.Node, str, int, ops.Node | None], ops.Node],
    ) -> ops.Node:
        """The logits of a pre-norm decoder. `mix` and `feed` are given their input, the layer's
        name and its index. `feed` also gets the residual to add.
        """
        config, shard, hidden = self.config, self.shard, self.config.hidden_size

        def normed(x: ops.Node, name: str) -> ops.Node:
            return ops.RmsNorm(x, self.norm(name, hidden))

        def summed(x: ops.Node) -> ops.Node:
            return ops.AllReduce(x) if shard.size > 1 else x

        def once(x: ops.Node) -> ops.Node | None:
            return x if shard.rank == 0 else None

        shares = [
            replace(shard, rank=r).run(config.vocab_size, "tokens") for r in range(shard.size)
        ]
        tokens = [shares[shard.rank]]
        table = weight("model.embed_tokens.weight", config.vocab_size, hidden, rows=tokens)
        x = summed(ops.Embed(table))
        for index in range(config.num_hidden_layers):
            layer = f"model.layers.{index}"
            heads, output = mix(normed(x, f"{layer}.input_layernorm"), layer, index)
            if index == config.num_hidden_layers - 1:  # all is cached, so the other rows are done
                x, heads = ops.SampledRows(x), ops.SampledRows(heads)
            x = summed(ops.Linear(heads, (output,), once(x)))
            x = summed(feed(normed(x, f"{layer}.post_attention_layernorm"), layer, index, once(x)))

        head = projection("lm_head", config.vocab_size, hidden, tokens)
        logits = ops.Linear(
            normed(x, "model.norm"),
            (ops.Projection(table) if config.tie_word_embeddings else head,),
        )
        return ops.AllGather(logits, tuple(map(len, shares))) if shard.size > 1 else logits
