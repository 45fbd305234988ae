"""Applies --hf-overrides to the contents of config.json."""

from collections.abc import Mapping
from typing import Any

from kvrelay.config.options import merged
from kvrelay.models.config import OUTER_ROPE_KEYS, ROPE_SECTIONS

# transformers saves each of these keys for every layer, and it then wins over the keys that it was
# made from. So an override of one of those must remove it.
_MADE_FROM = {
    "indexer_types": {"index_topk_freq", "index_topk_pattern", "index_skip_topk_offset"},
    "layer_types": {"full_attention_interval", "sliding_window_pattern", "max_window_layers"},
    "mlp_layer_types": {"first_k_dense_replace"},
    "per_layer_config": {"global_head_dim", "num_global_key_value_heads"},
}
# In Gemma's configs, each type of layer has a section in rope_parameters.
_THETA_BY_LAYER_TYPE = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}


def with_overrides(hf_config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, each override replaces a whole value, but text_config is merged at any depth."""
    changed = _ready_for(overrides, hf_config) | dict(overrides)
    text_config = hf_config.get("text_config")
    text_overrides = overrides.get("text_config")
    if isinstance(text_config, dict) and isinstance(text_overrides, dict):
        changed["text_config"] = merged(_ready_for(text_overrides, text_config), text_overrides)
    return changed


def _ready_for(overrides: Mapping[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields without what would win over an override by spelling it another way."""
    given = {key for key, value in overrides.items() if value is not None}
    outdated = {key for key, sources in _MADE_FROM.items() if sources & given}
    fields = _without(fields, outdated)

    parameters = fields.get("rope_parameters")
    if isinstance(parameters, dict) and "full_attention" in parameters:
        by_layer_type = dict(parameters)
        for layer_type, theta_key in _THETA_BY_LAYER_TYPE.items():
            if theta_key in given and isinstance(parameters.get(layer_type), dict):
                by_layer_type[layer_type] = _without(parameters[layer_type], {"rope_theta"})
        return fields | {"rope_parameters": by_layer_type}

    # These keys may lie inside RoPE's section or beside it, and the one inside wins.
    for name in ROPE_SECTIONS:
        if isinstance(fields.get(name), dict):
            fields[name] = _without(fields[name], given.intersection(OUTER_ROPE_KEYS))
    overridden = next((name for name in ROPE_SECTIONS if name in overrides), None)
    return _with_rope_named(overridden, fields) if overridden else fields


def _with_rope_named(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Moves RoPE's section, which has two names, to the name that an override uses."""
    parameters = fields.get("rope_parameters") or {}
    section = fields.get("rope_scaling") or parameters
    # These describe the model and not its scaling, so they outlive a section that is replaced.
    lasting = {
        key: old_section[key]
        for old_section in (parameters, section)
        for key in ("rope_theta", "partial_rotary_factor")
        if isinstance(old_section, dict) and key in old_section
    }
    return fields | lasting | {"rope_scaling": None, "rope_parameters": {}} | {name: section}


def _without(fields: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}
