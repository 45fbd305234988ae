"""Phi-3 and Phi-4: Llama's layers, with fused projections and LongRoPE."""

from typing import Any, ClassVar

from pydantic import PositiveInt

from kvrelay.graph import ops
from kvrelay.models.config import ModelConfig, rope_section
from kvrelay.models.family import Family
from kvrelay.models.layers import Decoder, Layer
from kvrelay.models.shard import Shard
from kvrelay.models.slices import projection, shifted

_EARLIER_NAMES_OF_LONGROPE = ("su", "yarn")


class Phi3Config(ModelConfig, frozen=True):
    HAS_PARTIAL_ROPE: ClassVar[bool] = True

    sliding_window: PositiveInt | None = None

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        key, rope = rope_section(raw)
        if rope.get("rope_type", rope.get("type")) in _EARLIER_NAMES_OF_LONGROPE:
            return raw | {key: rope | {"rope_type": "longrope"}}
        return raw

    @property
    def window(self) -> int | None:
        """The models with long contexts name a window that no sequence can outgrow."""
        if self.sliding_window and self.sliding_window < self.max_positions:
            return self.sliding_window
        return None


def phi3(config: Phi3Config, shard: Shard) -> ops.Node:
    decoder = Decoder(config, shard)
    x = decoder.embed()
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        x = layer.add(x, _attention(config, layer, normed))
        normed = layer.norm(x, "post_attention_layernorm")
        x = layer.add(x, layer.mlp(normed, config.intermediate_size, fused=True))
    return decoder.lm_head(decoder.final_norm(x))


def _attention(config: Phi3Config, layer: Layer, x: ops.Node) -> ops.Linear:
    heads = layer.heads()
    keys_start = heads.query_size
    values_start = keys_start + heads.kv_size
    qkv_proj = projection(
        f"{heads.module}.qkv_proj",
        outputs=values_start + heads.kv_size,
        inputs=config.hidden_size,
        rows=[
            heads.query_rows,
            shifted(heads.kv_rows, keys_start),
            shifted(heads.kv_rows, values_start),
        ],
    )
    qkv = ops.Linear(x, (qkv_proj,))
    return layer.o_proj(heads.attend(qkv, config.rope(heads.head_dim), window=config.window), heads)


PHI3 = Family(
    architecture="Phi3ForCausalLM",
    build=phi3,
    config=Phi3Config,
    defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    fixed_keys={"full_attn_mod": 1, "interpolate_factor": 1},
)
