"""Gemma 4, dense and with experts.

Its layers of full attention have larger heads, whose keys may serve as values too. In the small
models, the last layers read the KV of earlier ones, and each layer gets an embedding of its own.
"""

from dataclasses import replace
from typing import Literal, Self

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from kvrelay.graph import ops
from kvrelay.models.config import check_experts_per_token
from kvrelay.models.families.gemma3 import GEMMA_DEFAULTS, GemmaConfig, add_attention
from kvrelay.models.family import Family, Multimodal
from kvrelay.models.heads import Heads
from kvrelay.models.layers import Decoder, Layer
from kvrelay.models.shard import Shard
from kvrelay.models.slices import projection, weight


class LayerSizes(BaseModel, frozen=True, extra="forbid"):
    """An entry of `per_layer_config`. A size that it lacks is the config's own."""

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4Config(GemmaConfig, frozen=True):
    # Published configs give the sizes of full attention by these two keys. transformers saves them
    # for each layer, and then ignores the two.
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, LayerSizes] | None = None
    attention_k_eq_v: bool = False  # in the layers of full attention
    use_bidirectional_attention: Literal["vision"] | None = None

    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False  # in those layers
    hidden_size_per_layer_input: NonNegativeInt = 0
    vocab_size_per_layer_input: NonNegativeInt = 262_144

    enable_moe_block: bool = False
    num_experts: NonNegativeInt = 0
    top_k_experts: NonNegativeInt = 0
    moe_intermediate_size: NonNegativeInt = Field(
        0, validation_alias=AliasChoices("moe_intermediate_size", "expert_intermediate_size")
    )

    @model_validator(mode="after")
    def _check_attention(self) -> Self:
        layers = range(self.num_hidden_layers)
        for index in layers:
            head_dim, kv_heads = self.attention_sizes(index)
            if head_dim % 2 or self.num_attention_heads % kv_heads:
                raise ValueError(f"layer {index} cannot have {kv_heads} KV heads of {head_dim}")
            owner = self.kv_owner(index)
            if self.attention_sizes(owner) != (head_dim, kv_heads):
                raise ValueError(f"layer {index} reads the KV of layer {owner}, with other sizes")
        return self

    @model_validator(mode="after")
    def _check_experts_and_embeddings(self) -> Self:
        if self.enable_moe_block:
            if not (self.top_k_experts and self.moe_intermediate_size):
                raise ValueError("enable_moe_block needs top_k_experts and moe_intermediate_size")
            check_experts_per_token(self.top_k_experts, self.num_experts)
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must equal vocab_size")
        return self

    @property
    def first_sharing_layer(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    @property
    def leftover_tensors(self) -> tuple[str, ...]:
        sharing = range(self.first_sharing_layer, self.num_hidden_layers)
        return tuple(
            rf"model\.layers\.{index}\.self_attn\.[kv]_(proj|norm)\..*" for index in sharing
        )

    def slides(self, index: int) -> bool:
        """The last layer has full attention, whatever `layer_types` says."""
        return index != self.num_hidden_layers - 1 and super().slides(index)

    def attention_sizes(self, index: int) -> tuple[int, int]:
        """Returns a layer's head size, and its number of KV heads."""
        sizes = LayerSizes()
        if self.per_layer_config is not None:
            sizes = self.per_layer_config.get(index, sizes)
        elif not self.slides(index):
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            sizes = LayerSizes(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        return (
            sizes.head_dim or self.head_dim,
            sizes.num_key_value_heads or self.num_key_value_heads,
        )

    def kv_owner(self, index: int) -> int:
        """Returns the layer whose KV this one reads: itself, or the last of its type with any."""
        if index < self.first_sharing_layer:
            return index
        for owner in reversed(range(self.first_sharing_layer)):
            if self.slides(owner) == self.slides(index):
                return owner
        raise ValueError(f"num_kv_shared_layers leaves layer {index} no KV of its type to read")


def gemma4(config: Gemma4Config, shard: Shard) -> ops.Node:
    decoder = Decoder(config, shard)
    embedded = ops.Scale(decoder.embed(), config.hidden_size**0.5)
    layer_inputs = _layer_inputs(config, decoder, embedded)
    attentions: dict[int, ops.Attention] = {}
    x: ops.Node = embedded
    for layer in decoder.layers():
        head_dim, kv_heads = config.attention_sizes(layer.index)
        heads = layer.heads(head_dim=head_dim, total_kv_heads=kv_heads, bias=config.attention_bias)
        kv_from = attentions.get(config.kv_owner(layer.index))
        attention = _attention(config, layer, heads, layer.norm(x, "input_layernorm"), kv_from)
        attentions[layer.index] = attention
        x = add_attention(layer, x, layer.o_proj(attention, heads, bias=config.attention_bias))

        x = ops.Add(x, layer.norm(_feed_forward(config, layer, x), "post_feedforward_layernorm"))
        if layer_inputs:
            x = ops.Add(x, _gated_input(config, layer, x, layer_inputs[layer.index]))
        x = ops.Scale(x, 1.0, weight(layer.path("layer_scalar"), 1))
    return decoder.lm_head(decoder.final_norm(x), config.final_logit_softcapping)


def _attention(
    config: Gemma4Config, layer: Layer, heads: Heads, x: ops.Node, kv_from: ops.Attention | None
) -> ops.Attention:
    rope = config.layer_rope(layer.index, heads.head_dim)
    q_norm = layer.decoder.norm_of(f"{heads.module}.q_norm", heads.head_dim)
    if kv_from:
        queries = ops.Linear(x, (heads.q_proj(),))
        return replace(
            kv_from, x=queries, rope=rope, q_norm=q_norm, k_norm=None, v_norm=None, kv_from=kv_from
        )
    keys_are_values = config.attention_k_eq_v and not config.slides(layer.index)
    return heads.attend(
        _keys_twice(heads, x) if keys_are_values else heads.qkv(x),
        rope,
        window=config.window(layer.index),
        scale=1.0,
        q_norm=q_norm,
        k_norm=layer.decoder.norm_of(f"{heads.module}.k_norm", heads.head_dim),
        v_norm=ops.Norm(None, config.rms_norm_eps),
    )


def _keys_twice(heads: Heads, x: ops.Node) -> ops.Node:
    """Returns [queries | keys | keys]. Attention then norms the two copies differently."""
    queries_and_keys = ops.Linear(x, (heads.q_proj(), heads.k_proj()))
    columns = range(len(heads.query_rows) + len(heads.kv_rows))
    key_columns = columns[len(heads.query_rows) :]
    return ops.Concat(((queries_and_keys, columns), (queries_and_keys, key_columns)))


def _feed_forward(config: Gemma4Config, layer: Layer, x: ops.Node) -> ops.Node:
    """Returns the MLP's output, or the sum of it and of the experts', each normed."""
    is_double = config.use_double_wide_mlp and layer.index >= config.first_sharing_layer
    size = 2 * config.intermediate_size if is_double else config.intermediate_size
    mlp = layer.total(layer.mlp(layer.norm(x, "pre_feedforward_layernorm"), size, glu=ops.GEGLU))
    if not config.enable_moe_block:
        return mlp
    return ops.Add(
        layer.norm(mlp, "post_feedforward_layernorm_1"),
        layer.norm(layer.total(_experts(config, layer, x)), "post_feedforward_layernorm_2"),
    )


def _experts(config: Gemma4Config, layer: Layer, x: ops.Node) -> ops.Experts:
    hidden_size = config.hidden_size
    router_norm = ops.Norm(weight(layer.path("router.scale"), hidden_size), config.rms_norm_eps)
    router_input = ops.Scale(ops.RmsNorm(x, router_norm), hidden_size**-0.5)
    expert_scales = weight(layer.path("router.per_expert_scale"), config.num_experts)
    return layer.experts(
        layer.norm(x, "pre_feedforward_layernorm_2"),
        layer.router(router_input, config.num_experts, name="router.proj"),
        ops.Routing(config.top_k_experts, "softmax", normalize=True, expert_scales=expert_scales),
        intermediate_size=config.moe_intermediate_size,
        name="experts",
        glu=ops.GEGLU,
    )


def _layer_inputs(config: Gemma4Config, decoder: Decoder, embedded: ops.Node) -> list[ops.Node]:
    """Returns each layer's own input, from a second table and from the token's embedding."""
    width = config.hidden_size_per_layer_input
    if not width:
        return []
    all_widths = config.num_hidden_layers * width
    looked_up = ops.Scale(
        decoder.embed_from("model.embed_tokens_per_layer", all_widths), width**0.5
    )
    model_projection = projection(
        "model.per_layer_model_projection", all_widths, config.hidden_size
    )
    projected = ops.Scale(ops.Linear(embedded, (model_projection,)), config.hidden_size**-0.5)
    norm = decoder.norm_of("model.per_layer_projection_norm", width)

    inputs: list[ops.Node] = []
    for start in range(0, all_widths, width):
        columns = range(start, start + width)
        normed = ops.RmsNorm(ops.Concat(((projected, columns),)), norm)
        inputs.append(ops.Scale(ops.Add(normed, ops.Concat(((looked_up, columns),))), 2**-0.5))
    return inputs


def _gated_input(
    config: Gemma4Config, layer: Layer, x: ops.Node, layer_input: ops.Node
) -> ops.Node:
    """Returns what a layer's own input adds to x. It is small, so every rank computes all of it."""
    width = config.hidden_size_per_layer_input
    gate_proj = projection(layer.path("per_layer_input_gate"), width, config.hidden_size)
    out_proj = projection(layer.path("per_layer_projection"), config.hidden_size, width)
    gate = ops.Activation(ops.Linear(x, (gate_proj,)), "gelu_tanh")
    gated = ops.Multiply(gate, layer.kept_rows(layer_input))
    return layer.norm(ops.Linear(gated, (out_proj,)), "post_per_layer_input_norm")


_DEFAULTS = GEMMA_DEFAULTS | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    },
}
GEMMA4_TEXT = Family(
    architecture="Gemma4ForCausalLM",
    build=gemma4,
    config=Gemma4Config,
    defaults=_DEFAULTS | {"sliding_window": 512, "hidden_size_per_layer_input": 256},
    overflows_float16=True,
)
GEMMA4_UNIFIED_TEXT = replace(
    GEMMA4_TEXT,
    architecture="Gemma4UnifiedForCausalLM",
    defaults=_DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262_144},
)
GEMMA4 = Multimodal(
    architecture="Gemma4ForConditionalGeneration", text_families={"gemma4_text": GEMMA4_TEXT}
)
GEMMA4_UNIFIED = Multimodal(
    architecture="Gemma4UnifiedForConditionalGeneration",
    text_families={"gemma4_unified_text": GEMMA4_UNIFIED_TEXT},
)
