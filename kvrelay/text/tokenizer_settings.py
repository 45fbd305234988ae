"""Builds the tokenizer that transformers 5 makes of a tokenizer.json and the files beside it.

Its generic class takes the file as it is. The others take only the vocabulary, the merges and the
post-processor, and bring their own rules for the rest. All of them then add the tokens that the
settings list.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from kvrelay.errors import StartError
from kvrelay.models.reading import read_json

Settings = dict[str, Any]

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
# Where each family cuts text before merging.
_QWEN2_PATTERN = "|".join(
    [_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACES]
)
_TEKKEN_PATTERN = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+",
        f"{_LEAD}{_UPPER}+{_LOWER}*",
        r"\p{N}",
        _SYMBOLS + r"[\r\n/]*",
        _SPACES,
    ]
)
_TEKKEN_MIN_TOKENS = 100_000  # a smaller vocabulary of Mistral's is SentencePiece


@dataclass(frozen=True)
class TokenizerClass:
    default_tokens: dict[str, str]
    set_rules: Callable[[Tokenizer, Settings], None] | None = None  # None keeps the file's rules
    byte_fallback: bool = False
    flags_special_tokens: bool = False  # even those that the settings list as ordinary


def _llama_rules(tokenizer: Tokenizer, settings: Settings) -> None:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        # A legacy tokenizer also puts a space after each added token.
        scheme = "always" if settings.get("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)


def _gpt2_rules(tokenizer: Tokenizer, settings: Settings) -> None:
    prefix_space = bool(settings.get("add_prefix_space"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = decoders.ByteLevel()


def _qwen2_rules(tokenizer: Tokenizer, settings: Settings) -> None:
    prefix_space = bool(settings.get("add_prefix_space"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN2_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()


_GENERIC = TokenizerClass({})
_LLAMA = TokenizerClass(
    {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    _llama_rules,
    byte_fallback=True,
)
_GPT2 = TokenizerClass(
    dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"), _gpt2_rules
)
_QWEN2 = TokenizerClass(
    dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    _qwen2_rules,
    flags_special_tokens=True,
)
_BY_NAME = {
    "TokenizersBackend": _GENERIC,
    "PreTrainedTokenizer": _GENERIC,
    "LlamaTokenizer": _LLAMA,
    "GPT2Tokenizer": _GPT2,
    "Qwen2Tokenizer": _QWEN2,
}
# For these, transformers does not believe the class that the settings name.
_FIXED_BY_MODEL_TYPE = {"qwen2": _QWEN2, "mistral": _GENERIC, "glm4_moe": _GENERIC}
_DEFAULT_BY_MODEL_TYPE = _FIXED_BY_MODEL_TYPE | dict.fromkeys(
    ("qwen3", "qwen3_moe", "qwen3_next"), _QWEN2
)


def pick_class(folder: Path, settings: Settings, tokenizer_json: str) -> TokenizerClass | None:
    """None if the settings name a class that is not built here."""
    config = read_json(folder / "config.json", required=False)
    model_type = str(config.get("model_type"))
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if not name:
        return _DEFAULT_BY_MODEL_TYPE.get(model_type, _GENERIC)
    has_code = bool(settings.get("auto_map"))
    if model_type in _FIXED_BY_MODEL_TYPE and not has_code:
        return _FIXED_BY_MODEL_TYPE[model_type]
    named = _BY_NAME.get(str(name).removesuffix("Fast"), _GENERIC if has_code else None)
    # DeepSeek's checkpoints name Llama's class, whose rules do not fit their vocabulary.
    is_misnamed = named is _LLAMA and '"ByteLevel"' in tokenizer_json
    return _GENERIC if is_misnamed else named


def build(folder: Path, settings: Settings, tokenizer_json: str, kind: TokenizerClass) -> Tokenizer:
    tokenizer = Tokenizer.from_str(tokenizer_json)
    special = special_tokens(settings, kind.default_tokens)
    listed = listed_tokens(folder, settings, tokenizer.get_added_tokens_decoder())
    if kind.set_rules:
        tokenizer = _without_rules(tokenizer_json, kind.byte_fallback)
        kind.set_rules(tokenizer, settings)

    present = tokenizer.get_added_tokens_decoder().values()
    known = {token.content for token in (*present, *listed)}
    all_special = [*special.named.values(), *special.unnamed]
    unlisted = {repr(token): token for token in all_special if token.content not in known}
    new = [*listed, *unlisted.values()]
    named = {token.content for token in special.named.values()}
    for token in new:
        if token.content in named:
            token.special = True
    tokenizer.add_tokens(new)
    if kind.flags_special_tokens:
        tokenizer.add_tokens([AddedToken(token.content, special=True) for token in all_special])

    if settings.get("fix_mistral_regex") and _has_outdated_tekken_pattern(folder, tokenizer):
        tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_TEKKEN_PATTERN), "isolated")
    return tokenizer


def _without_rules(tokenizer_json: str, byte_fallback: bool) -> Tokenizer:
    content = json.loads(tokenizer_json)
    model = content["model"]
    if "merges" not in model:
        raise StartError(
            "tokenizer_class names a BPE tokenizer, and tokenizer.json holds another kind. "
            'Set it to "TokenizersBackend" in tokenizer_config.json.'
        )
    content["model"] = {
        "type": "BPE",
        "vocab": model["vocab"],
        "merges": model["merges"],
        "byte_fallback": byte_fallback,
    }
    content |= {"added_tokens": [], "normalizer": None}
    return Tokenizer.from_str(json.dumps(content))


def _has_outdated_tekken_pattern(folder: Path, tokenizer: Tokenizer) -> bool:
    """transformers 4 wrote another family's pattern into Mistral's byte-level tokenizers."""
    config = read_json(folder / "config.json", required=False)
    saved_by = str(config.get("transformers_version") or "4.")
    return (
        config.get("model_type") == "mistral"
        and saved_by.startswith("4.")
        and tokenizer.get_vocab_size() > _TEKKEN_MIN_TOKENS
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence)
    )


# New tokens get their ids in this order.
_STANDARD_NAMES = tuple(f"{name}_token" for name in "bos eos unk sep pad cls mask".split())
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class SpecialTokens:
    named: dict[str, AddedToken]  # by the name under which a chat template knows each
    unnamed: list[AddedToken]


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json. One without `added_tokens_decoder` is from an older transformers, and
    special_tokens_map.json then completes and overrides it.
    """
    settings = read_json(folder / "tokenizer_config.json", required=False)
    if not settings.get("extra_special_tokens") and "additional_special_tokens" in settings:
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
    if "added_tokens_decoder" in settings:
        return settings
    for key, value in read_json(folder / "special_tokens_map.json", required=False).items():
        if key == "extra_special_tokens" and isinstance(value, list):
            earlier = settings.get(key)
            value = [*earlier, *value] if isinstance(earlier, list) else value
        elif key.endswith("_token") and isinstance(value, dict):
            value = value | {"special": True}
        settings[key] = value
    return settings


def special_tokens(settings: dict[str, Any], defaults: dict[str, str]) -> SpecialTokens:
    given = dict.fromkeys(_STANDARD_NAMES) | defaults
    given |= {name: value for name, value in settings.items() if name.endswith("_token")}
    extra = settings.get("extra_special_tokens", {})
    if isinstance(extra, dict):
        given |= extra
        extra = settings.get("additional_special_tokens")
    named = {name: _token(value) for name, value in given.items() if isinstance(value, str | dict)}
    return SpecialTokens(named, [_token(value) for value in extra or []])


def listed_tokens(
    folder: Path, settings: dict[str, Any], own: dict[int, AddedToken]
) -> list[AddedToken]:
    """The added tokens in the order of their ids. `own` are those of tokenizer.json."""
    if "added_tokens_decoder" in settings:
        entries = settings["added_tokens_decoder"]
        by_id = {int(index): _token(entry) for index, entry in entries.items()}
    else:
        spellings = _special_spellings(settings)
        by_id = {}
        for text, index in read_json(folder / "added_tokens.json", required=False).items():
            is_special = text in spellings
            by_id[int(index)] = AddedToken(text, special=is_special, normalized=not is_special)
        by_id |= own
    return [by_id[index] for index in sorted(by_id)]


def _special_spellings(settings: dict[str, Any]) -> set[str]:
    """Which entries of added_tokens.json are special. transformers overlooks those that the
    settings give as objects with a `__type`.
    """
    extra = settings.get("extra_special_tokens")
    entries = [*map(settings.get, _STANDARD_NAMES), *(extra if isinstance(extra, list) else [])]
    return {
        _token(entry).content
        for entry in entries
        if entry and not (isinstance(entry, dict) and "__type" in entry)
    }


def _token(entry: object) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=True)
    if not isinstance(entry, dict) or not isinstance(entry.get("content"), str):
        raise StartError(f"The tokenizer's settings have {entry!r} in place of a token.")
    flags = {flag: bool(entry[flag]) for flag in _FLAGS if flag in entry}
    return AddedToken(entry["content"], **flags)
