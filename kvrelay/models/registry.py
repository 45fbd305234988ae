"""From a model folder to the graph that it describes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvrelay.errors import StartError
from kvrelay.graph.cache_specs import CacheLayout
from kvrelay.graph.graph import Graph
from kvrelay.graph.ops import Node
from kvrelay.models.config import ModelConfig, WindowedConfig
from kvrelay.models.families.deepseek import DeepseekConfig, deepseek
from kvrelay.models.families.glm import GlmConfig, glm4_moe
from kvrelay.models.families.llama import llama, mistral
from kvrelay.models.families.llama4 import Llama4Config, llama4
from kvrelay.models.families.qwen import QwenMoeConfig, qwen2, qwen3
from kvrelay.models.families.qwen3_next import Qwen3NextConfig, qwen3_next
from kvrelay.models.files import ADAPTER
from kvrelay.models.loader.scheme import Scheme, read_scheme, read_scheme_file
from kvrelay.models.reading import read_json
from kvrelay.models.shard import UNSHARDED, Shard
from kvrelay.models.unknown_keys import DTYPE_KEYS, check_keys


@dataclass(frozen=True)
class Family:
    architecture: str
    build: Callable[[Any, Shard], Node]
    config: type[ModelConfig] = ModelConfig
    defaults: dict[str, Any] = field(default_factory=dict)  # for keys that a config leaves out
    fixed: dict[str, Any] = field(default_factory=dict)  # keys that can have only this value
    nested: bool = False  # the text model's keys are in text_config
    inputs_first: bool = False  # fused experts are stored as [expert, input, output]


# Defaults that no tensor's shape would contradict must be those of transformers' config classes.
_LLAMA = {"max_position_embeddings": 2048}
_WINDOW = {"sliding_window": 4096}
_QWEN3 = _WINDOW | {"head_dim": 128}
_NEXT = {"partial_rotary_factor": 0.25, "head_dim": 256}
_DEEPSEEK = {"head_dim": 64}  # unused, and must not be derived from sizes that need not divide
_DEEPSEEK_V2 = _DEEPSEEK | {
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "norm_topk_prob": False,
}
_DEEPSEEK_V3 = _DEEPSEEK | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
_GLM = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5}
_LLAMA4 = {"rms_norm_eps": 1e-5, "head_dim": 128, "attention_chunk_size": 8192}

_QK_NORM = {"use_qk_norm": True, "qk_norm": True}
_GATED = _QK_NORM | {"attn_output_gate": True}
_FLOAT32_ROUTER = {"moe_router_dtype": "float32"}
_V3 = Family("DeepseekV3ForCausalLM", deepseek, DeepseekConfig, _DEEPSEEK_V3, _FLOAT32_ROUTER)
_LLAMA4_TEXT = Family("Llama4ForCausalLM", llama4, Llama4Config, _LLAMA4, inputs_first=True)

FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama, ModelConfig, _LLAMA),
    "mistral": Family("MistralForCausalLM", mistral, WindowedConfig, _WINDOW),
    "qwen2": Family("Qwen2ForCausalLM", qwen2, WindowedConfig, _WINDOW),
    "qwen3": Family("Qwen3ForCausalLM", qwen3, WindowedConfig, _QWEN3, _QK_NORM),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen3, QwenMoeConfig, _WINDOW, _QK_NORM),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen3_next, Qwen3NextConfig, _NEXT, _GATED),
    "deepseek_v2": Family(
        "DeepseekV2ForCausalLM", deepseek, DeepseekConfig, _DEEPSEEK_V2, _FLOAT32_ROUTER
    ),
    "deepseek_v3": _V3,
    "kimi_k2": _V3,
    "glm4_moe": Family("Glm4MoeForCausalLM", glm4_moe, GlmConfig, _GLM, _FLOAT32_ROUTER),
    "llama4": replace(_LLAMA4_TEXT, architecture="Llama4ForConditionalGeneration", nested=True),
    "llama4_text": _LLAMA4_TEXT,
}


@dataclass(frozen=True)
class Model:
    folder: Path
    family: Family
    config: ModelConfig
    scheme: Scheme | None  # how the checkpoint says that it is quantized
    dtype: str | None  # that config.json says it was saved in
    remarks: tuple[str, ...]
    shard: Shard = UNSHARDED

    @cached_property
    def graph(self) -> Graph:
        """Raises StartError if the model cannot be split that way."""
        return Graph(self.family.build(self.config, self.shard))

    @cached_property
    def layout(self) -> CacheLayout:
        return CacheLayout.of(self.graph)

    def on_rank(self, shard: Shard) -> "Model":
        if shard == self.shard:
            return self
        return replace(self, shard=shard)


def describe_model(folder: Path, overrides: Mapping[str, Any] | None = None) -> Model:
    """Reads config.json, and no weights. `overrides` are those of --hf-overrides."""
    path = folder / "config.json"
    raw = _overridden(read_json(path), overrides or {})
    family = _family(raw, path)
    if (folder / ADAPTER).exists():
        raise StartError(
            f"{folder} has an {ADAPTER}, and adapters are not applied. Merge the adapter into "
            "the weights. If that has been done, serve a folder without that file. For a hub's "
            "model, `hf download MODEL --exclude 'adapter_*' --local-dir FOLDER` makes one."
        )
    text = raw.get("text_config") if family.nested else raw
    if not isinstance(text, dict):
        raise StartError(f"{path} cannot be served: text_config is missing.")
    try:
        config = family.config.model_validate(family.defaults | text)
        remarks = check_keys(raw, text, family.config, family.fixed)
        scheme = read_scheme(_quantization_config(raw, text))
    except ValidationError as error:
        raise StartError("\n  ".join([f"{path} cannot be served:", *_problems(error)])) from None
    except StartError as error:
        raise StartError(f"{path} cannot be served: {error}") from None
    dtypes = (fields.get(key) for fields in (raw, text) for key in DTYPE_KEYS)
    dtype = next((str(dtype) for dtype in dtypes if dtype), None)
    return Model(folder, family, config, scheme or read_scheme_file(folder), dtype, remarks)


def _overridden(raw: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, an override replaces a key's whole value, but reaches into text_config."""
    changed = {**raw, **overrides}
    stored, given = raw.get("text_config"), overrides.get("text_config")
    if isinstance(stored, dict) and isinstance(given, dict):
        changed["text_config"] = stored | given
    return changed


def _quantization_config(raw: dict[str, Any], text: dict[str, Any]) -> object:
    if given := raw.get("quantization_config") or text.get("quantization_config"):
        return given
    older = raw.get("compression_config") or text.get("compression_config")
    return {"quant_method": "compressed-tensors"} | older if isinstance(older, dict) else older


def _family(raw: dict[str, Any], path: Path) -> Family:
    model_type, named = str(raw.get("model_type")), raw.get("architectures") or []
    named = [str(name) for name in named] if isinstance(named, list) else [str(named)]
    family = FAMILIES.get(model_type)
    if family is None or (named and family.architecture not in named):
        supported = ", ".join(f"{known.architecture} ({name})" for name, known in FAMILIES.items())
        raise StartError(
            f"Unsupported architecture {', '.join(named) or '(unnamed)'} "
            f"(model_type {model_type}) in {path}.\nSupported: {supported}."
        )
    return family


def _problems(error: ValidationError) -> list[str]:
    lines = []
    for problem in error.errors():
        where, message = ".".join(map(str, problem["loc"])), problem["msg"]
        if problem["type"] == "missing":
            lines.append(f"{where} is missing")
        elif problem["type"] == "value_error":
            lines.append(message.removeprefix("Value error, "))
        else:
            lines.append(f"{where} is {problem['input']!r}. {message}")
    return lines[:10]
