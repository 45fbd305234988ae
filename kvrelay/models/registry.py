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
from kvrelay.models.family import Family, Multimodal
from kvrelay.models.files import ADAPTER
from kvrelay.models.loader.quant_config import read_scheme, read_scheme_file
from kvrelay.models.loader.scheme import Scheme
from kvrelay.models.overrides import with_overrides
from kvrelay.models.reading import read_json
from kvrelay.models.shard import UNSHARDED, Shard
from kvrelay.models.unknown_keys import DTYPE_KEYS, check_keys

# Where each model_type is declared. Its module is imported when it is needed.
FAMILIES = {
    "llama": "kvrelay.models.families.llama:LLAMA",
    "llama4": "kvrelay.models.families.llama4:LLAMA4",
    "llama4_text": "kvrelay.models.families.llama4:LLAMA4_TEXT",
    "mistral": "kvrelay.models.families.mistral:MISTRAL",
    "mistral3": "kvrelay.models.families.mistral:MISTRAL3",
    "ministral3": "kvrelay.models.families.mistral:MINISTRAL3",
    "mixtral": "kvrelay.models.families.mistral:MIXTRAL",
    "qwen2": "kvrelay.models.families.qwen:QWEN2",
    "qwen3": "kvrelay.models.families.qwen:QWEN3",
    "qwen3_moe": "kvrelay.models.families.qwen:QWEN3_MOE",
    "qwen3_vl": "kvrelay.models.families.qwen:QWEN3_VL",
    "qwen3_vl_moe": "kvrelay.models.families.qwen:QWEN3_VL_MOE",
    "qwen3_next": "kvrelay.models.families.qwen3_next:QWEN3_NEXT",
    "qwen3_5": "kvrelay.models.families.qwen3_next:QWEN3_5",
    "qwen3_5_text": "kvrelay.models.families.qwen3_next:QWEN3_5_TEXT",
    "qwen3_5_moe": "kvrelay.models.families.qwen3_next:QWEN3_5_MOE",
    "qwen3_5_moe_text": "kvrelay.models.families.qwen3_next:QWEN3_5_MOE_TEXT",
    "deepseek_v2": "kvrelay.models.families.deepseek:DEEPSEEK_V2",
    "deepseek_v3": "kvrelay.models.families.deepseek:DEEPSEEK_V3",
    "deepseek_v32": "kvrelay.models.families.deepseek_sparse:DEEPSEEK_V32",
    "kimi_k2": "kvrelay.models.families.deepseek:DEEPSEEK_V3",
    "kimi_k25": "kvrelay.models.families.deepseek:KIMI_K25",
    "glm4_moe": "kvrelay.models.families.glm:GLM4_MOE",
    "glm4_moe_lite": "kvrelay.models.families.glm:GLM4_MOE_LITE",
    "glm_moe_dsa": "kvrelay.models.families.glm:GLM_MOE_DSA",
    "gpt_oss": "kvrelay.models.families.gpt_oss:GPT_OSS",
    "gemma3": "kvrelay.models.families.gemma3:GEMMA3",
    "gemma3_text": "kvrelay.models.families.gemma3:GEMMA3_TEXT",
    "gemma4": "kvrelay.models.families.gemma4:GEMMA4",
    "gemma4_text": "kvrelay.models.families.gemma4:GEMMA4_TEXT",
    "gemma4_unified": "kvrelay.models.families.gemma4:GEMMA4_UNIFIED",
    "gemma4_unified_text": "kvrelay.models.families.gemma4:GEMMA4_UNIFIED_TEXT",
    "minimax_m2": "kvrelay.models.families.minimax:MINIMAX_M2",
    "phi3": "kvrelay.models.families.phi:PHI3",
}

_TIE = "tie_word_embeddings"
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
    # The config says both that the LM head is tied and that it is not. The graph then has a head
    # of its own, for which the embedding stands in if the checkpoint has none.
    head_may_be_tied: bool = False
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

    `overrides` and `max_model_len` are those of the flags, and never a length that was fitted to
    the memory: workers that exchange KV must agree on it.
    """
    path = folder / "config.json"
    hf_config = with_overrides(read_json(path), overrides or {})
    declared = _find_family(hf_config, path)
    _refuse_adapter(folder)
    multimodal = declared if isinstance(declared, Multimodal) else None
    try:
        family, text_config = _text_model(declared, hf_config)
        text_config = family.config.respell(_with_defaults(text_config, family))
        config = family.config.model_validate(text_config)
        remarks = check_keys(hf_config, text_config, family, multimodal)
        scheme = read_scheme(_quantization_config(hf_config, text_config))
    except ValidationError as error:
        lines = [f"{path} cannot be served:", *_describe_errors(error)]
        raise StartError("\n  ".join(lines)) from None
    except StartError as error:
        raise StartError(f"{path} cannot be served: {error}") from None
    config, rope_remarks = _with_longrope_factors(config, max_model_len)
    skipped_tensors = family.skipped_tensors + config.leftover_tensors
    return Model(
        folder=folder,
        family=replace(family, skipped_tensors=skipped_tensors),
        config=config,
        scheme=scheme or read_scheme_file(folder),
        dtype=_saved_dtype(hf_config) or _saved_dtype(text_config),
        remarks=remarks + rope_remarks,
        head_may_be_tied=bool(hf_config.get(_TIE)) and not config.tie_word_embeddings,
    )


def _text_model(
    declared: Family | Multimodal, hf_config: dict[str, Any]
) -> tuple[Family, dict[str, Any]]:
    """Returns the family that is served, and its part of the config."""
    if isinstance(declared, Family):
        return declared, hf_config
    text_config = hf_config.get("text_config")
    if not isinstance(text_config, dict):
        raise StartError("text_config is missing.")
    families = declared.text_families
    text_type = str(text_config.get("model_type") or next(iter(families)))
    if text_type not in families:
        raise StartError(
            f"text_config.model_type is {text_type!r}. Supported inside "
            f"{declared.architecture}: {', '.join(families)}."
        )
    if declared.owns_lm_head and _TIE in hf_config:
        # transformers writes the outer key as true by default, also beside a head that differs.
        is_tied = hf_config[_TIE] and text_config.get(_TIE, True)
        text_config = text_config | {_TIE: is_tied}
    return families[text_type], text_config


def _with_defaults(text_config: dict[str, Any], family: Family) -> dict[str, Any]:
    fields = {**family.defaults, **text_config}
    if fields.get("rope_parameters") is None:  # For this key alone, null means the default.
        fields["rope_parameters"] = family.defaults.get("rope_parameters")
    return fields


def _with_longrope_factors(
    config: ModelConfig, max_model_len: int | None
) -> tuple[ModelConfig, tuple[str, ...]]:
    """Settles which factors LongRoPE uses, and returns the config with a remark for the user.

    transformers switches when a sequence grows past the trained length, which outdates every
    cached key. So, as in vLLM, one set of factors serves all sequences.
    """
    rope = config.rope_parameters
    if rope.rope_type != "longrope":
        return config, ()
    trained_positions = rope.original_max_position_embeddings or 0
    if (max_model_len or config.max_positions) <= trained_positions:
        return config.model_copy(update={"rope_parameters": rope.with_short_factors()}), ()
    remark = (
        "LongRoPE uses its long factors for sequences of every length, as in vLLM. With "
        f"--max-model-len {trained_positions} it uses the short ones, which suit short sequences."
    )
    return config, (remark,)


def _find_family(hf_config: dict[str, Any], path: Path) -> Family | Multimodal:
    model_type = str(hf_config.get("model_type"))
    listed = hf_config.get("architectures") or []
    architectures = list(map(str, listed if isinstance(listed, list) else [listed]))
    if model_type in FAMILIES:
        family = _import_family(model_type)
        # Publishers and transformers disagree on underscores, as in Kimi_K25.
        spellings = {name.replace("_", "") for name in architectures}
        if not architectures or family.architecture.replace("_", "") in spellings:
            return family
        supported = f"{family.architecture} is the one that is supported for this model_type."
    else:
        supported = f"Supported model types: {', '.join(sorted(FAMILIES))}."
    raise StartError(
        f"Unsupported architecture {', '.join(architectures) or '(unnamed)'} "
        f"(model_type {model_type}) in {path}.\n{supported}"
    )


def _import_family(model_type: str) -> Family | Multimodal:
    family: Family | Multimodal = resolve_name(FAMILIES[model_type])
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
