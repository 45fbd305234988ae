"""The fields of config.json that decide what a model computes, in old and new spellings.

Block hashes cover every field that differs from its default (`loader/canonical.py`). So renaming a
field orphans pages on disk, and changing a default calls for a new `ARITHMETIC_REVISION`.
"""

from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from pydantic.fields import FieldInfo

from kvrelay.errors import StartError
from kvrelay.graph.ops import Rope
from kvrelay.models.rope import RopeConfig

ROPE_SECTIONS = ("rope_scaling", "rope_parameters")  # an older and a newer name for one section
# Older configs keep these keys of RoPE beside `rope_scaling`, and not inside it.
OUTER_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")

_build_rope = cache(RopeConfig.build)  # Every layer of every rank asks for the same frequencies.


def _require_silu(name: object) -> object:
    if name not in ("silu", "swish"):
        raise ValueError(f"hidden_act is {name!r}. Input should be 'silu' or 'swish'")
    return name


class ModelConfig(BaseModel, frozen=True):
    """The fields that every family has. A family with more has a subclass in its own file."""

    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention",)  # that `layer_types` may name
    HAS_PARTIAL_ROPE: ClassVar[bool] = False
    DEFAULT_ROPE_THETA: ClassVar[float] = 10_000.0

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_nextn_predict_layers: int = Field(  # of a speculative head, which is not loaded
        0,
        validation_alias=AliasChoices(
            "num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"
        ),
    )
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt
    rope_parameters: RopeConfig
    # A family with another activation declares this field again, with the names that it accepts.
    hidden_act: Annotated[str, BeforeValidator(_require_silu)] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: tuple[str, ...] | None = None

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Rewrites keys that only this family spells that way, before any key is checked.

        Raises StartError for a value that has no other spelling.
        """
        return raw

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Resolves nulls, implied sizes and the spellings of RoPE as transformers does."""
        fields = _without_nulls(raw)
        for name, field in cls.model_fields.items():
            is_null = name in raw and raw[name] is None
            if is_null and field.annotation is bool:
                fields[name] = False  # transformers takes null for off, whatever the default is.
            _check_aliases_agree(field, fields)
        fields = _implied_head_sizes(fields) | fields
        fields["rope_parameters"] = _gather_rope(fields, cls.DEFAULT_ROPE_THETA)
        return fields

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        rope = self.rope_parameters
        rope.check_head(self.head_dim)
        is_partial = rope.rotary_dim(self.head_dim) != self.head_dim
        if is_partial and not self.HAS_PARTIAL_ROPE:
            factor = rope.partial_rotary_factor
            raise ValueError(f"partial_rotary_factor is {factor}, which this family does not have")
        return self

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is None:
            return self
        if unknown := set(self.layer_types) - set(self.LAYER_TYPES):
            raise ValueError(f"layer_types has {min(unknown)!r}, not one of {self.LAYER_TYPES}")
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    @property
    def max_positions(self) -> int:
        return self.rope_parameters.max_positions(self.max_position_embeddings)

    @property
    def leftover_tensors(self) -> tuple[str, ...]:
        """Patterns for tensors that this config makes unnecessary, and a checkpoint may have."""
        return ()

    def layer_type(self, index: int) -> str | None:
        return self.layer_types[index] if self.layer_types else None

    def rope(self, head_dim: int, parameters: RopeConfig | None = None) -> Rope:
        parameters = parameters or self.rope_parameters
        return _build_rope(parameters, head_dim, self.max_position_embeddings)


class SlidingWindowConfig(ModelConfig, frozen=True):
    """The config of a family whose attention may have a sliding window."""

    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")

    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28


def check_experts_per_token(picked: int, available: int) -> None:
    if picked > available:
        raise ValueError(f"num_experts_per_tok is {picked}, but there are {available} to pick from")


def rope_section(raw: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the key of the section that describes RoPE, and a copy of that section."""
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    return key, dict(section_of(raw, key))


def section_of(raw: dict[str, Any], key: str) -> dict[str, Any]:
    """Returns the object under a key, which is empty if the key is absent or null."""
    section = raw.get(key) or {}
    if not isinstance(section, dict):
        raise StartError(f"{key} is {section!r}, and must be a JSON object.")
    return section


def aliases_of(field: FieldInfo) -> list[str]:
    """Returns the keys that a field is read from, if it has several."""
    if isinstance(field.validation_alias, AliasChoices):
        return [str(choice) for choice in field.validation_alias.choices]
    return []


def _check_aliases_agree(field: FieldInfo, fields: dict[str, Any]) -> None:
    given = [key for key in aliases_of(field) if key in fields]
    if any(fields[key] != fields[given[0]] for key in given):
        raise ValueError(f"{' and '.join(given)} mean the same, and differ")


def _implied_head_sizes(fields: dict[str, Any]) -> dict[str, int]:
    try:
        heads = int(fields["num_attention_heads"])
        return {"num_key_value_heads": heads, "head_dim": int(fields["hidden_size"]) // heads}
    except (KeyError, TypeError, ValueError, ArithmeticError):
        # Any valid sizes will do, so that the error names only the field that is wrong.
        return {"num_key_value_heads": 1, "head_dim": 2}


def _gather_rope(fields: dict[str, Any], default_theta: float) -> Any:
    """Collects RoPE's keys. Where one is given twice, the same one wins as in transformers."""
    parameters = fields.get("rope_parameters")
    section = fields.get("rope_scaling") or parameters or {}
    if not isinstance(section, dict):
        return section  # Validation then says what is wrong with it.

    fallbacks = {"rope_type": section.get("type"), "rope_theta": default_theta}
    sources = [parameters, fields] if isinstance(parameters, dict) else [fields]
    for source in sources:
        for key in ("rope_theta", "partial_rotary_factor"):
            if source.get(key) is not None:
                fallbacks[key] = source[key]
    rope = _without_nulls(fallbacks) | _without_nulls(section)

    if "truncate" in section and section["truncate"] is None:
        rope["truncate"] = False
    trained_positions = fields.get("original_max_position_embeddings")
    if trained_positions is not None and rope.get("rope_type") in ("llama3", "yarn", "longrope"):
        rope["original_max_position_embeddings"] = trained_positions
    return rope


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
