"""From a model folder to the graph that it describes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvrelay.errors import StartError
from kvrelay.kernels.graph import Graph
from kvrelay.kernels.groups import CacheLayout
from kvrelay.kernels.ops import Node
from kvrelay.models.config import ModelConfig
from kvrelay.models.deepseek import DeepseekConfig, deepseek
from kvrelay.models.glm import GlmConfig, glm4_moe
from kvrelay.models.llama import llama, mistral
from kvrelay.models.llama4 import Llama4Config, llama4
from kvrelay.models.qwen import QwenMoeConfig, qwen2, qwen3
from kvrelay.models.qwen_next import QwenNextConfig, qwen3_next
from kvrelay.models.reading import read_json
from kvrelay.models.split import WHOLE, Split
from kvrelay.models.weights.scheme import Scheme, read_scheme


@dataclass(frozen=True)
class Family:
    architecture: str
    build: Callable[[Any, Split], Node]
    config: type[ModelConfig] = ModelConfig
    defaults: dict[str, Any] = field(default_factory=dict)  # for keys that a config leaves out
    inputs_first: bool = False  # fused experts are stored as [expert, input, output]


_WINDOW = {"sliding_window": 4096}
_DEEPSEEK = {"head_dim": 64}  # unused, and must not be derived from sizes that need not divide
_V2_ROUTER = {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False}
_V3 = Family("DeepseekV3ForCausalLM", deepseek, DeepseekConfig, _DEEPSEEK)
_GLM = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5}
_NEXT = {"partial_rotary_factor": 0.25, "head_dim": 256}
_LLAMA4 = {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "head_dim": 128, "attention_chunk_size": 8192}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama, defaults={"max_position_embeddings": 2048}),
    "mistral": Family("MistralForCausalLM", mistral, defaults=_WINDOW),
    "qwen2": Family("Qwen2ForCausalLM", qwen2, defaults=_WINDOW),
    "qwen3": Family("Qwen3ForCausalLM", qwen3, defaults=_WINDOW | {"head_dim": 128}),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen3, QwenMoeConfig, _WINDOW),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen3_next, QwenNextConfig, _NEXT),
    "deepseek_v2": Family(
        "DeepseekV2ForCausalLM", deepseek, DeepseekConfig, _DEEPSEEK | _V2_ROUTER
    ),
    "deepseek_v3": _V3,
    "kimi_k2": _V3,
    "glm4_moe": Family("Glm4MoeForCausalLM", glm4_moe, GlmConfig, _GLM),
    "llama4": Family("Llama4ForConditionalGeneration", llama4, Llama4Config, _LLAMA4, True),
    "llama4_text": Family("Llama4ForCausalLM", llama4, Llama4Config, _LLAMA4, True),
}


@dataclass(frozen=True)
class Model:
    folder: Path
    family: Family
    config: ModelConfig
    scheme: Scheme | None  # how config.json says that the checkpoint is quantized
    split: Split = WHOLE

    @cached_property
    def graph(self) -> Graph:
        """Raises StartError if the model cannot be split that way."""
        return Graph(self.family.build(self.config, self.split))

    @cached_property
    def layout(self) -> CacheLayout:
        return CacheLayout.of(self.graph)

    def on_rank(self, split: Split) -> "Model":
        if split == self.split:
            return self
        return Model(self.folder, self.family, self.config, self.scheme, split)


def describe_model(folder: Path) -> Model:
    """Reads config.json, and no weights."""
    path = folder / "config.json"
    raw = read_json(path)
    family = _family(raw, path)
    text = raw["text_config"] if isinstance(raw.get("text_config"), dict) else raw
    try:
        config = family.config.model_validate(family.defaults | text)
        scheme = read_scheme(raw.get("quantization_config") or text.get("quantization_config"))
    except ValidationError as error:
        raise StartError("\n  ".join([f"{path} cannot be served:", *_problems(error)])) from None
    except StartError as error:
        raise StartError(f"{path} cannot be served: {error}") from None
    return Model(folder, family, config, scheme)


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
