"""Reads what a router needs from a model's folder. A worker reads it, and sends it on."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from tokenizers import Tokenizer

from kvrelay.config.api import SAMPLING_RANGES, TextOptions
from kvrelay.errors import StartError
from kvrelay.models.reading import read_json, read_text
from kvrelay.text import builtin_templates, harmony, parser_names, reasoning, tekken
from kvrelay.text.chat import ChatTemplate
from kvrelay.text.tokenizer_settings import Settings, pick_class, read_settings, special_tokens
from kvrelay.text.tools import registry

_TOKEN_IDS = TypeAdapter(list[int | None])  # This also takes "2" and 2.0 for 2.
# What generation_config.json may set, with the lowest and the highest value of each.
_GENERATION_CONFIG_RANGES = {
    "temperature": SAMPLING_RANGES["temperature"],
    "top_p": SAMPLING_RANGES["top_p"],
    "min_p": SAMPLING_RANGES["min_p"],
    "repetition_penalty": SAMPLING_RANGES["repetition_penalty"],
    "top_k": (-1, 2**31),
    "max_new_tokens": (1, 2**63),
}
# Fine-tuning often adds one of these without a row in the embedding. No prompt needs them.
_TOKENS_THAT_NEED_NO_ROW = ("pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
# Gemma 3's text models share a tokenizer with its image models, but have no rows for these.
_IMAGE_TOKENS = ("image_token", "boi_token", "eoi_token")


@dataclass(frozen=True, kw_only=True)
class TextAssets:
    """All that a router needs to handle a model's text, other than its tokenizer."""

    chat_template: str  # empty if the model has none
    tool_chat_template: str  # empty unless chats with tools have their own
    special_tokens: dict[str, str]  # by their names in a template, such as "bos_token"
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]
    model_type: str
    tool_call_parser: str  # empty if there is none
    reasoning_parser: str  # empty if there is none


def read_assets(
    folder: Path,
    tokenizer_json: str,
    vocab_size: int,
    options: TextOptions | None = None,
    *,
    tokenizer_folder: Path | None = None,
) -> TextAssets:
    """Reads and checks the model's files, and applies the flags that override them.

    The tokenizer's settings and the chat templates come from `tokenizer_folder`, if it is given.
    """
    tokenizer_folder = tokenizer_folder or folder
    options = options or TextOptions()
    if causes := parser_names.unknown_parser_causes(options):
        raise StartError("\n".join(causes))
    settings = read_settings(tokenizer_folder)
    named_tokens = _named_tokens(tokenizer_folder, settings, tokenizer_json)
    tokenizer = Tokenizer.from_str(tokenizer_json)
    _check_embedding_fits(tokenizer, vocab_size, named_tokens, tokenizer_folder)

    config = read_json(folder / "config.json")
    model_type = str(config.get("model_type"))
    chat_template, tool_chat_template = _read_templates(
        tokenizer_folder, settings, options.chat_template
    )
    chat_template = chat_template or builtin_templates.pick(model_type, tokenizer_folder, tokenizer)
    # Compiling them here makes a broken template stop the start, and not the first chat.
    ChatTemplate(chat_template, named_tokens)
    ChatTemplate(tool_chat_template, named_tokens)

    template = tool_chat_template or chat_template
    template_format = registry.pick_format(model_type, template)
    tool_call_parser = parser_names.resolve(options.tool_call_parser, automatic=template_format)
    tokenizer_eos_id = tokenizer.token_to_id(named_tokens.get("eos_token", ""))
    declared_eos_ids = _eos_token_ids(folder, config, tokenizer_eos_id, vocab_size)
    return TextAssets(
        chat_template=chat_template,
        tool_chat_template=tool_chat_template,
        special_tokens=named_tokens,
        eos_token_ids=_turn_ending_ids(
            declared_eos_ids, tokenizer, template_format, tool_call_parser
        ),
        sampling_defaults=_sampling_defaults(folder, options),
        model_type=model_type,
        tool_call_parser=tool_call_parser,
        reasoning_parser=parser_names.resolve(
            options.reasoning_parser, automatic=reasoning.pick_format(model_type, template)
        ),
    )


def _named_tokens(folder: Path, settings: Settings, tokenizer_json: str) -> dict[str, str]:
    tokenizer_class = pick_class(folder, settings, tokenizer_json)
    defaults = tokenizer_class.default_tokens if tokenizer_class else {}
    if tekken.is_only_tokenizer(folder):
        defaults = tekken.NAMED_TOKENS
    named = special_tokens(settings, defaults).named
    return {name: token.content for name, token in named.items()}


def _check_embedding_fits(
    tokenizer: Tokenizer, vocab_size: int, named_tokens: dict[str, str], folder: Path
) -> None:
    exempt = {named_tokens.get(name) for name in (*_TOKENS_THAT_NEED_NO_ROW, *_IMAGE_TOKENS)}
    needed_rows = tokenizer.get_vocab_size(with_added_tokens=False)
    for token_id, token in tokenizer.get_added_tokens_decoder().items():
        if token.content not in exempt:
            needed_rows = max(needed_rows, token_id + 1)
    if needed_rows > vocab_size:
        raise StartError(
            f"The tokenizer in {folder} has {needed_rows:,} tokens, but the embedding has only "
            f"{vocab_size:,} rows (vocab_size in config.json). Use the model's own tokenizer, or "
            "save the model again after resize_token_embeddings."
        )


def _eos_token_ids(
    folder: Path, config: dict[str, Any], tokenizer_eos_id: int | None, vocab_size: int
) -> list[int]:
    """Returns every id that any of the model's files calls an EOS token."""
    generation_config = read_json(folder / "generation_config.json", required=False)
    declared = {
        "generation_config.json": generation_config.get("eos_token_id"),
        "config.json": config.get("eos_token_id"),
        "config.json's text_config": (config.get("text_config") or {}).get("eos_token_id"),
    }
    token_ids = [tokenizer_eos_id]
    for source, entry in declared.items():
        try:
            token_ids += _TOKEN_IDS.validate_python(entry if isinstance(entry, list) else [entry])
        except ValidationError:
            raise StartError(
                f"{folder}: eos_token_id is {entry!r} in {source}, and must be token ids."
            ) from None
    return sorted({each for each in token_ids if each is not None and 0 <= each < vocab_size})


def _turn_ending_ids(declared_ids: list[int], tokenizer: Tokenizer, *parsers: str) -> list[int]:
    """Corrects the EOS ids by what the formats of these tool-call parsers say of a turn's end."""
    token_ids: set[int | None] = set(declared_ids)
    for tool_format in filter(None, map(registry.FORMATS.get, parsers)):
        token_ids.update(map(tokenizer.token_to_id, tool_format.turn_enders))
        if (
            tool_format is harmony.TOOL_FORMAT
            and tokenizer.token_to_id(harmony.CHANNEL) is not None
        ):
            token_ids.discard(tokenizer.token_to_id(harmony.END))  # The answer comes after it.
    return sorted(token_id for token_id in token_ids if token_id is not None)


def _read_templates(folder: Path, settings: Settings, flag_value: str | None) -> tuple[str, str]:
    """Returns the chat template, and the one for chats with tools. Either may be empty."""
    if flag_value is not None:
        return _plain_and_tool_templates(_template_from_flag(flag_value))

    templates = settings.get("chat_template")
    if not templates:  # A multimodal checkpoint may keep it with its processor's settings.
        templates = read_json(folder / "processor_config.json", required=False).get("chat_template")
    for path in (folder / "chat_template.jinja", folder / "chat_template.json"):
        if path.exists():
            templates = _read_template_file(path)
            break
    tool_path = folder / "additional_chat_templates" / "tool_use.jinja"
    if tool_path.exists() and isinstance(templates, str | None):
        return templates or "", read_text(tool_path)
    return _plain_and_tool_templates(templates)


def _template_from_flag(value: str) -> Any:
    """Reads --chat-template, which is a file's path or the template itself."""
    # Path.exists would raise an error for a template that is too long to be a path.
    if os.path.exists(value):  # noqa: PTH110
        templates = _read_template_file(Path(value))
        if not templates:
            raise StartError(f"--chat-template {value} holds no template.")
        return templates
    if "{{" not in value and "{%" not in value:
        raise StartError(f"--chat-template {value} is neither a file nor a Jinja template.")
    return value


def _read_template_file(path: Path) -> Any:
    return read_json(path).get("chat_template") if path.suffix == ".json" else read_text(path)


def _plain_and_tool_templates(templates: Any) -> tuple[str, str]:
    """Takes any form that transformers saves: one template, or a list or a dict of named ones."""
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    if isinstance(templates, dict):
        return str(templates.get("default", "")), str(templates.get("tool_use", ""))
    return str(templates or ""), ""


def _sampling_defaults(folder: Path, options: TextOptions) -> dict[str, float]:
    """Returns the defaults that --generation-config and --override-generation-config give."""
    is_auto = options.generation_config == "auto"
    path = (folder if is_auto else Path(options.generation_config)) / "generation_config.json"
    ignores_file = options.generation_config == "vllm"
    from_file = {} if ignores_file else read_json(path, required=not is_auto)
    overrides = json.loads(options.override_generation_config or "{}")
    if unknown := overrides.keys() - _GENERATION_CONFIG_RANGES.keys():
        raise StartError(
            f"--override-generation-config has {min(unknown)}, "
            f"and can set only {', '.join(_GENERATION_CONFIG_RANGES)}."
        )

    values = from_file | overrides
    defaults = {}
    for key, (low, high) in _GENERATION_CONFIG_RANGES.items():
        value = values.get(key)
        if value is None:
            continue
        source = "--override-generation-config" if key in overrides else path
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise StartError(f"{source}: {key} is {value!r}, not a number.")
        if not low <= value <= high:
            raise StartError(f"{source}: {key} is {value}, outside {low} to {high}.")
        defaults[key] = value
    return defaults
