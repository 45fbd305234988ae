"""Applies --hf-overrides to the contents of config.json."""

from collections.abc import Mapping
from typing import Any

from kvrelay.config.options import merged
from kvrelay.models.config import OUTER_ROPE_KEYS, ROPE_SECTIONS


def with_overrides(hf_config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, each override replaces a whole value, but text_config is merged at any depth."""
    changed = _ready_for(overrides, hf_config) | dict(overrides)
    text_config = hf_config.get("text_config")
    text_overrides = overrides.get("text_config")
    if isinstance(text_config, dict) and isinstance(text_overrides, dict):
        changed["text_config"] = merged(_ready_for(text_overrides, text_config), text_overrides)
    return changed


def _ready_for(overrides: Mapping[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Moves RoPE's keys to where an override of them looks.

    RoPE has one section with two names, and some of its keys may lie inside it or beside it.
    """
    fields = dict(fields)
    outer_keys = [key for key in OUTER_ROPE_KEYS if overrides.get(key) is not None]
    for name in ROPE_SECTIONS:
        if outer_keys and isinstance(fields.get(name), dict):
            # A key inside the section would win over the override beside it.
            fields[name] = {key: old for key, old in fields[name].items() if key not in outer_keys}

    overridden = next((name for name in ROPE_SECTIONS if name in overrides), None)
    parameters = fields.get("rope_parameters") or {}
    is_by_layer_type = isinstance(parameters, dict) and "full_attention" in parameters
    if overridden is None or is_by_layer_type:
        return fields
    section = fields.get("rope_scaling") or parameters
    for old_section in (parameters, section):
        for key in ("rope_theta", "partial_rotary_factor"):
            # These describe the model and not its scaling, so they outlive a replaced section.
            if isinstance(old_section, dict) and key in old_section:
                fields[key] = old_section[key]
    return fields | dict.fromkeys(ROPE_SECTIONS) | {overridden: section}
