"""Writes a model's settings as texts that a later release writes in the same way.

Block hashes start from these texts, and pages on disk outlive a release. So fields are sorted, and
one that has its default is left out: a release may add or reorder fields and keep every hash.
"""

import json
from dataclasses import fields
from enum import Enum
from typing import Any

from kvrelay.models.loader.scheme import Rule, Scheme
from kvrelay.models.registry import Model


def config_text(model: Model) -> str:
    """Covers all that config.json says of the computation, but for RoPE's section."""
    config = model.config.model_dump(
        mode="json", exclude={"rope_parameters"}, exclude_defaults=True
    )
    return _text([model.family.architecture, config, scheme_text(model.scheme)])


def rope_text(model: Model) -> str:
    return _text(model.config.rope_parameters.model_dump(mode="json", exclude_defaults=True))


def scheme_text(scheme: Scheme | None) -> str:
    """The same tensors give other KV under other rules, such as with their inputs quantized too."""
    return _text(_plain(scheme))


def _plain(value: object) -> Any:
    if isinstance(value, Scheme | Rule):
        given = (each for each in fields(value) if getattr(value, each.name) != each.default)
        return {each.name: _plain(getattr(value, each.name)) for each in given}
    if isinstance(value, tuple):
        are_module_names = all(isinstance(each, str) for each in value)
        return sorted(value) if are_module_names else [_plain(each) for each in value]
    return value.name if isinstance(value, Enum) else value


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
