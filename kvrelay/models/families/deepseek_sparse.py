"""DeepSeek-V3.2, whose latent attention sees only the tokens that an indexer picks."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from kvrelay.graph import ops
from kvrelay.models.families.deepseek import (
    DEEPSEEK_V3,
    DeepseekConfig,
    latent_attention,
    query_input,
)
from kvrelay.models.families.deepseek_moe import mlp_or_experts
from kvrelay.models.layers import Decoder, Layer
from kvrelay.models.shard import Shard
from kvrelay.models.slices import deinterleaved_rows, projection, weight

_KEY_NORM_EPS = 1e-6
_INDEXER_TYPE_BY_LETTER = {"F": "full", "S": "shared"}


class SparseConfig(DeepseekConfig, frozen=True):
    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("indexed_attention", "deepseek_sparse_attention")

    q_lora_rank: PositiveInt
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    index_topk: PositiveInt = 2048
    indexer_rope_interleave: bool = False
    # A "shared" layer has no indexer, and takes the picks of the last layer that has one.
    indexer_types: tuple[Literal["full", "shared"], ...] | None = None
    # Without `indexer_types`, the first few layers have an indexer, and then every so many do.
    index_skip_topk_offset: int = 2
    index_topk_freq: PositiveInt = 1

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        fields = dict(raw)
        pattern = fields.pop("index_topk_pattern", None)
        if isinstance(pattern, str):
            pattern = [_INDEXER_TYPE_BY_LETTER.get(letter, letter) for letter in pattern]
        return fields | {"indexer_types": fields.get("indexer_types") or pattern}

    @model_validator(mode="after")
    def _check_indexers(self) -> Self:
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim must be at least qk_rope_head_dim")
        if self.indexer_types and len(self.indexer_types) != self.num_hidden_layers:
            raise ValueError("indexer_types must have num_hidden_layers entries")
        if not self.has_indexer(0):
            raise ValueError("the first layer must have an indexer of its own")
        return self

    @property
    def leftover_tensors(self) -> tuple[str, ...]:
        sharing = [index for index in range(self.num_hidden_layers) if not self.has_indexer(index)]
        return tuple(rf"model\.layers\.{index}\.self_attn\.indexer\..*" for index in sharing)

    def has_indexer(self, index: int) -> bool:
        if self.indexer_types:
            return self.indexer_types[index] == "full"
        return max(index + 1 - self.index_skip_topk_offset, 0) % self.index_topk_freq == 0


def deepseek_sparse(config: SparseConfig, shard: Shard) -> ops.Node:
    decoder = Decoder(config, shard)
    x = decoder.embed()
    selection = None
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        low_rank = query_input(config, layer, normed)
        if config.has_indexer(layer.index):
            selection = _indexer(config, layer, normed, low_rank)
        x = layer.add(x, latent_attention(config, layer, normed, low_rank, selection))
        normed = layer.norm(x, "post_attention_layernorm")
        x = layer.add(x, *mlp_or_experts(config, layer, normed))
    return decoder.lm_head(decoder.final_norm(x))


def _indexer(config: SparseConfig, layer: Layer, x: ops.Node, low_rank: ops.Node) -> ops.Indexer:
    """Returns the whole indexer. Every rank runs it, so that all pick the same tokens."""
    module = layer.path("self_attn.indexer")
    heads = config.index_n_heads
    head_dim = config.index_head_dim
    key_rows = _indexer_rows(config, heads=1)
    wq_b = projection(
        f"{module}.wq_b",
        outputs=heads * head_dim,
        inputs=config.q_lora_rank,
        rows=_indexer_rows(config, heads),
    )
    wk = projection(f"{module}.wk", head_dim, config.hidden_size, rows=key_rows)
    weights_proj = projection(f"{module}.weights_proj", heads, config.hidden_size)
    key_norm = ops.LayerNorm(
        weight(f"{module}.k_norm.weight", head_dim, rows=key_rows),
        weight(f"{module}.k_norm.bias", head_dim, rows=key_rows),
        _KEY_NORM_EPS,
    )
    # The model also multiplies the scores by positive constants, which changes no pick.
    return ops.Indexer(
        ops.Linear(low_rank, (wq_b,)),
        key=ops.Linear(x, (wk,)),
        head_weights=ops.Linear(x, (weights_proj,)),
        heads=heads,
        head_dim=head_dim,
        rope=config.rope(config.qk_rope_head_dim),
        key_norm=key_norm,
        top_k=config.index_topk,
    )


def _indexer_rows(config: SparseConfig, heads: int) -> list[range]:
    """Returns the rows of the indexer's heads. RoPE rotates the first dimensions of each."""
    head_dim = config.index_head_dim
    if not config.indexer_rope_interleave:
        return [range(heads * head_dim)]
    rotary_dim = config.qk_rope_head_dim
    rows = []
    for start in range(0, heads * head_dim, head_dim):
        rows += deinterleaved_rows(start, rotary_dim)
        rows.append(range(start + rotary_dim, start + head_dim))
    return rows


DEEPSEEK_V32 = replace(
    DEEPSEEK_V3,
    architecture="DeepseekV32ForCausalLM",
    build=deepseek_sparse,
    config=SparseConfig,
    defaults={**DEEPSEEK_V3.defaults, "first_k_dense_replace": 3},
    # The other keys say which layers share an indexer, so use_index_cache adds nothing.
    harmless_keys=("index_share_for_mtp_iteration", "use_index_cache"),
    unquantized_modules=(*DEEPSEEK_V3.unquantized_modules, "weights_proj"),
)
