"""Reads what a router needs from a model's folder, so that workers can hand it over."""

import json
import math
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from kvrelay.config.api import TextOptions
from kvrelay.errors import StartError
from kvrelay.models.reading import read_json, read_text
from kvrelay.text import reasoning
from kvrelay.text.chat import ChatTemplate
from kvrelay.text.ranges import SAMPLING_RANGES
from kvrelay.text.tokenizer_settings import pick_class, read_settings, special_tokens
from kvrelay.text.tools import registry

_SAMPLING_DEFAULTS = {
    **{n: SAMPLING_RANGES[n] for n in ("temperature", "top_p", "min_p", "repetition_penalty")},
    "top_k": (-1, 2**31),
    "max_new_tokens": (1, 2**63),
}


@dataclass(frozen=True)
class TextAssets:
    chat_template: str  # empty if the model has none
    tool_chat_template: str  # empty unless chats with tools have their own
    special_tokens: dict[str, str]
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]
    model_type: str
    tool_call_parser: str  # empty if there is none
    reasoning_parser: str


def read_assets(
    folder: Path, tokenizer_json: str, vocab_size: int, options: TextOptions | None = None
) -> TextAssets:
    options = options or TextOptions()
    settings = read_settings(folder)
    named_tokens = _named_tokens(folder, settings, tokenizer_json)
    tokenizer = Tokenizer.from_str(tokenizer_json)
    _check_size(tokenizer, vocab_size, named_tokens, folder)
    templates = _templates(folder, settings, options.chat_template)
    for template in templates:
        ChatTemplate(template, named_tokens)  # a broken one stops the start, not the first chat

    config = read_json(folder / "config.json")
    generation = read_json(folder / "generation_config.json", required=False)
    sources = (generation, config, config.get("text_config") or {})
    named = [source.get("eos_token_id") for source in sources]
    named.append(tokenizer.token_to_id(named_tokens.get("eos_token", "")))
    ids = [x for entry in named for x in (entry if isinstance(entry, list) else [entry])]

    model_type, source = str(config.get("model_type")), templates[1] or templates[0]
    tools, thoughts = (kind.pick_format(model_type, source) for kind in (registry, reasoning))
    return TextAssets(
        *templates,
        named_tokens,
        sorted({x for x in ids if isinstance(x, int) and 0 <= x < vocab_size}),
        _sampling_defaults(folder, options),
        model_type,
        _parser("--tool-call-parser", options.tool_call_parser, registry.FORMATS, tools),
        _parser("--reasoning-parser", options.reasoning_parser, reasoning.FORMATS, thoughts),
    )


def _named_tokens(folder: Path, settings: dict[str, Any], tokenizer_json: str) -> dict[str, str]:
    kind = pick_class(folder, settings, tokenizer_json)
    special = special_tokens(settings, kind.default_tokens if kind else {})
    return {name: token.content for name, token in special.named.items()}


def _check_size(
    tokenizer: Tokenizer, vocab_size: int, named_tokens: dict[str, str], folder: Path
) -> None:
    """Fine-tuning often adds a padding token or the like without a row, which no prompt needs."""
    unneeded = {named_tokens.get(f"{name}_token") for name in ("pad", "unk", "sep", "cls", "mask")}
    added = tokenizer.get_added_tokens_decoder()
    ids = [index for index, token in added.items() if token.content not in unneeded]
    count = max([tokenizer.get_vocab_size(with_added_tokens=False), *(index + 1 for index in ids)])
    if count > vocab_size:
        raise StartError(
            f"The tokenizer in {folder} has {count:,} tokens, but the embedding has only "
            f"{vocab_size:,} rows (vocab_size in config.json). Use the model's own tokenizer, or "
            "save the model again after resize_token_embeddings."
        )


def _parser(flag: str, given: str, known: Collection[str], picked: str) -> str:
    if given not in ("auto", "none", "", *known):
        raise StartError(f"{flag} {given} is not one of auto, none, {', '.join(known)}.")
    return {"auto": picked, "none": ""}.get(given, given)


def _templates(folder: Path, settings: dict[str, Any], given: str | None) -> tuple[str, str]:
    """The plain template, and the one for tools."""
    jinja, wrapped = folder / "chat_template.jinja", folder / "chat_template.json"
    if given is not None and not os.path.exists(given):  # noqa: PTH110  (it may be far too long)
        if "{{" not in given and "{%" not in given:
            raise StartError(f"--chat-template {given} is neither a file nor a Jinja template.")
        return given, ""
    path = Path(given) if given else next(filter(Path.exists, (jinja, wrapped)), None)
    found: Any = settings.get("chat_template")
    if path:
        found = read_json(path).get("chat_template") if path.suffix == ".json" else read_text(path)
        if given and not found:
            raise StartError(f"--chat-template {given} holds no template.")
    for_tools = folder / "additional_chat_templates" / "tool_use.jinja"
    if not given and for_tools.exists() and isinstance(found, str | None):
        return found or "", read_text(for_tools)
    if isinstance(found, list):
        found = {entry["name"]: entry["template"] for entry in found}
    if isinstance(found, dict):
        return str(found.get("default", "")), str(found.get("tool_use", ""))
    return str(found or ""), ""


def _sampling_defaults(folder: Path, options: TextOptions) -> dict[str, float]:
    where = options.generation_config
    path = (folder if where == "auto" else Path(where)) / "generation_config.json"
    found = {} if where == "vllm" else read_json(path, required=where != "auto")
    changes = json.loads(options.override_generation_config or "{}")
    if unknown := changes.keys() - _SAMPLING_DEFAULTS.keys():
        raise StartError(
            f"--override-generation-config has {min(unknown)}, "
            f"and can set only {', '.join(_SAMPLING_DEFAULTS)}."
        )
    defaults = {}
    for key, (low, high) in _SAMPLING_DEFAULTS.items():
        if (value := (found | changes).get(key)) is None:
            continue
        source = "--override-generation-config" if key in changes else path
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise StartError(f"{source}: {key} is {value!r}, not a number.")
        if not low <= value <= high:
            raise StartError(f"{source}: {key} is {value}, outside {low} to {high}.")
        defaults[key] = value
    return defaults
