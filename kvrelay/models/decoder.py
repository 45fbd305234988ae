"""The pre-norm decoder that the dense families share."""

from collections.abc import Sequence

from kvrelay.kernels import ops
from kvrelay.models.config import ModelConfig


def projection(name: str, outputs: int, inputs: int, bias: bool = False) -> ops.Projection:
    return ops.Projection(
        ops.Weight(f"{name}.weight", (outputs, inputs)),
        ops.Weight(f"{name}.bias", (outputs,)) if bias else None,
    )


def dense_decoder(
    config: ModelConfig,
    *,
    windows: Sequence[int | None],
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
) -> ops.Node:
    """The logits of a model with one layer for each entry of `windows`."""
    hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    rope = config.rope_parameters.build(dim, config.max_position_embeddings)

    def norm(x: ops.Node, name: str) -> ops.Node:
        return ops.RmsNorm(x, ops.Weight(f"{name}.weight", (hidden,)), config.rms_norm_eps)

    def attention(x: ops.Node, name: str, window: int | None) -> ops.Node:
        qkv = tuple(
            projection(f"{name}.{part}_proj", count * dim, hidden, qkv_bias)
            for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        return ops.Attention(
            ops.Linear(x, qkv),
            heads,
            kv_heads,
            dim,
            rope,
            window,
            q_norm=ops.Weight(f"{name}.q_norm.weight", (dim,)) if qk_norm else None,
            k_norm=ops.Weight(f"{name}.k_norm.weight", (dim,)) if qk_norm else None,
            eps=config.rms_norm_eps,
        )

    def mlp(x: ops.Node, name: str, residual: ops.Node) -> ops.Node:
        gate = projection(f"{name}.gate_proj", inner, hidden, mlp_bias)
        up = projection(f"{name}.up_proj", inner, hidden, mlp_bias)
        down = projection(f"{name}.down_proj", hidden, inner, mlp_bias)
        return ops.Linear(ops.SwiGlu(x, gate, up), (down,), residual)

    embedding = ops.Weight("model.embed_tokens.weight", (config.vocab_size, hidden))
    x: ops.Node = ops.Embed(embedding)
    for index, window in enumerate(windows):
        layer = f"model.layers.{index}"
        attended = attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", window)
        if index == len(windows) - 1:  # all KV is cached now, so the other rows have done their job
            x, attended = ops.SampledRows(x), ops.SampledRows(attended)
        output = projection(f"{layer}.self_attn.o_proj", hidden, heads * dim, output_bias)
        x = ops.Linear(attended, (output,), residual=x)
        x = mlp(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp", residual=x)

    head = projection("lm_head", config.vocab_size, hidden)
    if config.tie_word_embeddings:
        head = ops.Projection(embedding)
    return ops.Linear(norm(x, "model.norm"), (head,))
