"""Finds the family of a model's folder, and reads the folder's config.json as that family does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pydantic import ValidationError

from kvrelay.errors import StartError
from kvrelay.graph.cache_specs import CacheLayout
from kvrelay.graph.graph import Graph
from kvrelay.models.config import ModelConfig
from kvrelay.models.family import Family
from kvrelay.models.files import ADAPTER
from kvrelay.models.loader.quant_config import read_scheme, read_scheme_file
from kvrelay.models.loader.scheme import Scheme
from kvrelay.models.reading import read_json
from kvrelay.models.shard import UNSHARDED, Shard
from kvrelay.models.unknown_keys import DTYPE_KEYS, check_keys

# Where the `Family` of each model_type is declared. Its module is imported when it is needed.
FAMILIES = {
    "llama": "kvrelay.models.families.llama:LLAMA",
    "mistral": "kvrelay.models.families.llama:MISTRAL",
    "qwen2": "kvrelay.models.families.qwen:QWEN2",
    "qwen3": "kvrelay.models.families.qwen:QWEN3",
    "qwen3_moe": "kvrelay.models.families.qwen:QWEN3_MOE",
    "qwen3_next": "kvrelay.models.families.qwen3_next:QWEN3_NEXT",
    "deepseek_v2": "kvrelay.models.families.deepseek:DEEPSEEK_V2",
    "deepseek_v3": "kvrelay.models.families.deepseek:DEEPSEEK_V3",
    "kimi_k2": "kvrelay.models.families.deepseek:DEEPSEEK_V3",
    "glm4_moe": "kvrelay.models.families.glm:GLM4_MOE",
    "llama4": "kvrelay.models.families.llama4:LLAMA4",
    "llama4_text": "kvrelay.models.families.llama4:LLAMA4_TEXT",
}

_MAX_LISTED_ERRORS = 10


@dataclass(frozen=True)
class Model:
    """A model as its config.json describes it, for one rank. It holds no weights."""

    folder: Path
    family: Family
    config: ModelConfig
    scheme: Scheme | None  # how the checkpoint says that it is quantized
    dtype: str | None  # that config.json says it was saved in
    remarks: tuple[str, ...]  # for the user, on what is odd in the config and does not stop it
    shard: Shard = UNSHARDED

    @cached_property
    def graph(self) -> Graph:
        """Builds this rank's graph. Raises StartError if the model cannot be sharded that way."""
        return Graph(self.family.build(self.config, self.shard))

    @cached_property
    def layout(self) -> CacheLayout:
        return CacheLayout.of(self.graph)

    def on_rank(self, shard: Shard) -> "Model":
        if shard == self.shard:
            return self  # This keeps the graph, if it has been built.
        return replace(self, shard=shard)


def describe_model(
    folder: Path, overrides: Mapping[str, Any] | None = None, max_model_len: int | None = None
) -> Model:
    """Reads config.json, and no weights.

    `overrides` are those of --hf-overrides. `max_model_len` is that flag's value, if it is a number.
    """
    path = folder / "config.json"
    hf_config = _with_overrides(read_json(path), overrides or {})
    family = _find_family(hf_config, path)
    _refuse_adapter(folder)
    text_config = hf_config.get("text_config") if family.has_text_config else hf_config
    if not isinstance(text_config, dict):
        raise StartError(f"{path} cannot be served: text_config is missing.")
    try:
        config = family.config.model_validate({**family.defaults, **text_config})
        remarks = check_keys(hf_config, text_config, family)
        scheme = read_scheme(_quantization_config(hf_config, text_config))
    except ValidationError as error:
        lines = [f"{path} cannot be served:", *_describe_errors(error)]
        raise StartError("\n  ".join(lines)) from None
    except StartError as error:
        raise StartError(f"{path} cannot be served: {error}") from None
    return Model(
        folder=folder,
        family=family,
        config=config,
        scheme=scheme or read_scheme_file(folder),
        dtype=_saved_dtype(hf_config) or _saved_dtype(text_config),
        remarks=remarks,
    )


def _with_overrides(hf_config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies overrides as vLLM does: each replaces a whole value, but text_config is merged."""
    changed = {**hf_config, **overrides}
    text_config = hf_config.get("text_config")
    text_overrides = overrides.get("text_config")
    if isinstance(text_config, dict) and isinstance(text_overrides, dict):
        changed["text_config"] = text_config | text_overrides
    return changed


def _find_family(hf_config: dict[str, Any], path: Path) -> Family:
    model_type = str(hf_config.get("model_type"))
    listed = hf_config.get("architectures") or []
    architectures = list(map(str, listed if isinstance(listed, list) else [listed]))
    if model_type in FAMILIES:
        family = _import_family(model_type)
        if not architectures or family.architecture in architectures:
            return family
    supported = ", ".join(f"{_import_family(name).architecture} ({name})" for name in FAMILIES)
    raise StartError(
        f"Unsupported architecture {', '.join(architectures) or '(unnamed)'} "
        f"(model_type {model_type}) in {path}.\nSupported: {supported}."
    )


def _import_family(model_type: str) -> Family:
    family: Family = resolve_name(FAMILIES[model_type])
    return family


def _refuse_adapter(folder: Path) -> None:
    if (folder / ADAPTER).exists():
        raise StartError(
            f"{folder} has an {ADAPTER}, and adapters are not applied. Merge the adapter into "
            "the weights. If that has been done, serve a folder without that file. For a hub's "
            "model, `hf download MODEL --exclude 'adapter_*' --local-dir FOLDER` makes one."
        )


def _quantization_config(hf_config: dict[str, Any], text_config: dict[str, Any]) -> object:
    if section := hf_config.get("quantization_config") or text_config.get("quantization_config"):
        return section
    # Early versions of compressed-tensors used this name, and did not always give their method.
    section = hf_config.get("compression_config") or text_config.get("compression_config")
    if isinstance(section, dict):
        return {"quant_method": "compressed-tensors"} | section
    return section


def _saved_dtype(fields: dict[str, Any]) -> str | None:
    return next((str(fields[key]) for key in DTYPE_KEYS if fields.get(key)), None)


def _describe_errors(error: ValidationError) -> list[str]:
    lines = []
    for problem in error.errors()[:_MAX_LISTED_ERRORS]:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            lines.append(f"{key} is missing")
        elif problem["type"] == "value_error":
            lines.append(problem["msg"].removeprefix("Value error, "))
        else:
            lines.append(f"{key} is {problem['input']!r}. {problem['msg']}")
    return lines
