"""From a model folder to the graph that it describes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvrelay.errors import StartError
from kvrelay.kernels.groups import CacheLayout
from kvrelay.kernels.ops import Graph, Node
from kvrelay.models.config import ModelConfig
from kvrelay.models.files import read_json
from kvrelay.models.llama import llama, mistral
from kvrelay.models.qwen import qwen2, qwen3


@dataclass(frozen=True)
class Family:
    architecture: str
    build: Callable[[ModelConfig], Node]
    defaults: dict[str, Any] = field(default_factory=dict)  # for keys that a config leaves out


FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama, {"max_position_embeddings": 2048}),
    "mistral": Family("MistralForCausalLM", mistral, {"sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", qwen2, {"sliding_window": 4096}),
    "qwen3": Family("Qwen3ForCausalLM", qwen3, {"sliding_window": 4096, "head_dim": 128}),
}


@dataclass(frozen=True)
class Model:
    folder: Path
    config: ModelConfig
    graph: Graph
    layout: CacheLayout


def describe_model(folder: Path) -> Model:
    """Reads config.json, and no weights."""
    path = folder / "config.json"
    raw = read_json(path)
    family = _family(raw, path)
    if raw.get("quantization_config"):
        raise StartError(
            f"{path} describes a quantized checkpoint, which is not supported. "
            "Use one in bfloat16, float16 or float32."
        )
    try:
        config = ModelConfig.model_validate(family.defaults | raw)
    except ValidationError as error:
        raise StartError("\n  ".join([f"{path} cannot be served:", *_problems(error)])) from None
    graph = Graph(family.build(config))
    return Model(folder, config, graph, CacheLayout.of(graph))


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
