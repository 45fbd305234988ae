"""The fields of config.json that decide what a model computes, in old and new spellings."""

from functools import cache
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from kvrelay.graph.ops import Rope
from kvrelay.models.rope import RopeConfig

# Of the keys that describe RoPE, older configs keep these beside `rope_scaling`.
OUTER_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


class ModelConfig(BaseModel, frozen=True):
    """What every family has. A family with more fields has a subclass in its own file."""

    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention",)
    PARTIAL_ROPE: ClassVar[bool] = False
    DEFAULT_THETA: ClassVar[float] = 10_000.0

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_nextn_predict_layers: int = Field(  # a speculative head, which is not loaded
        0, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt
    rope_parameters: RopeConfig
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: tuple[str, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        fields = _without_nulls(raw)
        for name, field in cls.model_fields.items():
            if field.annotation is bool and name in raw and raw[name] is None:
                fields[name] = False  # transformers takes null for off, whatever the default is
            if isinstance(field.validation_alias, AliasChoices):
                given = [key for key in map(str, field.validation_alias.choices) if key in fields]
                if any(fields[key] != fields[given[0]] for key in given):
                    raise ValueError(f"{' and '.join(given)} mean the same, and differ")
        try:
            heads, hidden = int(fields["num_attention_heads"]), int(fields["hidden_size"])
            implied = {"num_key_value_heads": heads, "head_dim": hidden // heads}
        except (KeyError, TypeError, ValueError, ArithmeticError):
            implied = {"num_key_value_heads": 1, "head_dim": 2}  # the field at fault is named below
        fields = implied | fields
        return fields | {"rope_parameters": _gather_rope(fields, cls.DEFAULT_THETA)}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        share = self.rope_parameters.partial_rotary_factor
        if share != 1 and not self.PARTIAL_ROPE:
            raise ValueError(f"partial_rotary_factor is {share}, which this family does not have")
        if (rotated := int(self.head_dim * share)) % 2 or not rotated:
            raise ValueError(f"RoPE rotates pairs, and would get {rotated} dimensions of a head")
        if unknown := {*(self.layer_types or ())} - {*self.LAYER_TYPES}:
            raise ValueError(f"layer_types has {min(unknown)!r}, not one of {self.LAYER_TYPES}")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    @property
    def max_positions(self) -> int:
        return self.rope_parameters.max_positions(self.max_position_embeddings)

    def layer_type(self, index: int) -> str | None:
        return self.layer_types[index] if self.layer_types else None

    def rope(self, head_dim: int) -> Rope:
        return _rope(self.rope_parameters, head_dim, self.max_position_embeddings)


class WindowedConfig(ModelConfig, frozen=True):
    """Of a family whose attention may slide."""

    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")

    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28


def check_experts(picked: int, available: int) -> None:
    if picked > available:
        raise ValueError(f"num_experts_per_tok is {picked}, but there are {available} to pick from")


_rope = cache(RopeConfig.build)


def _gather_rope(fields: dict[str, Any], default_theta: float) -> Any:
    """Where a value is given in two places, the same one wins as in transformers."""
    newer = fields.get("rope_parameters")
    rope = fields.get("rope_scaling") or newer or {}
    if not isinstance(rope, dict):
        return rope
    gathered = {"rope_type": rope.get("type"), "rope_theta": default_theta}
    for source in (newer if isinstance(newer, dict) else {}, fields):
        for key in ("rope_theta", "partial_rotary_factor"):
            if source.get(key) is not None:
                gathered[key] = source[key]
    gathered = _without_nulls(gathered) | _without_nulls(rope)
    if "truncate" in rope and rope["truncate"] is None:
        gathered["truncate"] = False
    trained = fields.get("original_max_position_embeddings")
    if trained is not None and gathered.get("rope_type") in ("llama3", "yarn"):
        gathered["original_max_position_embeddings"] = trained
    return gathered


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
