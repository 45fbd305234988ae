"""Builds the tokenizer that transformers 5 makes of a tokenizer.json and the files beside it.

The settings are tokenizer_config.json, which names one of transformers' tokenizer classes. The
generic class takes tokenizer.json as it is. The others take only the vocabulary, the merges and the
post-processor, and bring their own rules for the rest. All of them then add the tokens that the
settings list.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from kvrelay.errors import StartError
from kvrelay.models.reading import read_json

Settings = dict[str, Any]

# New tokens get their ids in this order.
_STANDARD_NAMES = tuple(f"{name}_token" for name in "bos eos unk sep pad cls mask".split())
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
# These patterns cut text into the words within which tokens are merged.
_QWEN2_PATTERN = "|".join(
    [_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACES]
)
_QWEN3_5_PATTERN = "|".join(  # Combining marks belong to their word.
    [_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES]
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
_TEKKEN_MIN_TOKENS = 100_000  # A Mistral model with fewer uses SentencePiece.
_TEKKEN_MODEL_TYPES = ("mistral", "mistral3")


@dataclass(frozen=True)
class TokenizerClass:
    """What one of transformers' tokenizer classes does beyond reading tokenizer.json."""

    default_tokens: dict[str, str]  # special tokens by name, unless the settings give others
    # This sets the normalizer, the pre-tokenizer and the decoder. None keeps those of the file.
    set_rules: Callable[[Tokenizer, Settings], None] | None = None
    byte_fallback: bool = False
    # The class flags every special token as such, even one that the settings list as ordinary.
    flags_special_tokens: bool = False


@dataclass(frozen=True)
class SpecialTokens:
    named: dict[str, AddedToken]  # by the name under which a chat template knows each
    unnamed: list[AddedToken]

    @property
    def all(self) -> list[AddedToken]:
        return [*self.named.values(), *self.unnamed]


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


def _qwen_rules(pattern: str, tokenizer: Tokenizer, settings: Settings) -> None:
    prefix_space = bool(settings.get("add_prefix_space"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()


def _gemma_rules(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = None
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    # A character that has no byte tokens either becomes the unknown token.
    unknown = special_tokens(settings, _GEMMA.default_tokens).named.get("unk_token")
    if unknown and tokenizer.token_to_id(unknown.content) is not None:
        tokenizer.model.unk_token = unknown.content
        tokenizer.model.fuse_unk = True


_GENERIC = TokenizerClass(default_tokens={})
_LLAMA = TokenizerClass(
    default_tokens={"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    set_rules=_llama_rules,
    byte_fallback=True,
)
_GPT2 = TokenizerClass(
    default_tokens=dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    set_rules=_gpt2_rules,
)
_QWEN2 = TokenizerClass(
    default_tokens=dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    set_rules=partial(_qwen_rules, _QWEN2_PATTERN),
    flags_special_tokens=True,
)
_QWEN3_5 = TokenizerClass(
    default_tokens=_QWEN2.default_tokens, set_rules=partial(_qwen_rules, _QWEN3_5_PATTERN)
)
_GEMMA = TokenizerClass(
    default_tokens={f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    set_rules=_gemma_rules,
    byte_fallback=True,
)
_BY_NAME = {
    "TokenizersBackend": _GENERIC,
    "PreTrainedTokenizer": _GENERIC,
    "LlamaTokenizer": _LLAMA,
    "GPT2Tokenizer": _GPT2,
    "Qwen2Tokenizer": _QWEN2,
    "Qwen3_5Tokenizer": _QWEN3_5,
    "GemmaTokenizer": _GEMMA,
}
# For these model types, transformers ignores the class that the settings name.
_FIXED_BY_MODEL_TYPE = {
    "qwen2": _QWEN2,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), _QWEN3_5),
    **dict.fromkeys(("mistral", "mistral3", "ministral3", "mixtral"), _GENERIC),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "kimi_k25", "minimax_m2", "phi3"), _GENERIC),
}
_DEFAULT_BY_MODEL_TYPE = {
    **_FIXED_BY_MODEL_TYPE,
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"), _QWEN2),
    **dict.fromkeys(("gemma3", "gemma3_text"), _GEMMA),
    "qwen3_5_text": _QWEN3_5,
}


def read_settings(folder: Path) -> Settings:
    """Reads tokenizer_config.json.

    One without `added_tokens_decoder` is from an older transformers, and special_tokens_map.json
    then completes and overrides it.
    """
    settings = read_json(folder / "tokenizer_config.json", required=False)
    if not settings.get("extra_special_tokens") and "additional_special_tokens" in settings:
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
    if "added_tokens_decoder" in settings:
        return settings
    for key, value in read_json(folder / "special_tokens_map.json", required=False).items():
        if key == "extra_special_tokens" and isinstance(value, list):
            earlier = settings.get(key)
            if isinstance(earlier, list):
                value = [*earlier, *value]
        elif key.endswith("_token") and isinstance(value, dict):
            value = value | {"special": True}
        settings[key] = value
    return settings


def pick_class(folder: Path, settings: Settings, tokenizer_json: str) -> TokenizerClass | None:
    """Returns the class that transformers would use, or None if that one is not built here."""
    config = read_json(folder / "config.json", required=False)
    model_type = str(config.get("model_type"))
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if not name:
        return _DEFAULT_BY_MODEL_TYPE.get(model_type, _GENERIC)
    has_remote_code = bool(settings.get("auto_map"))
    if model_type in _FIXED_BY_MODEL_TYPE and not has_remote_code:
        return _FIXED_BY_MODEL_TYPE[model_type]
    named_class = _BY_NAME.get(str(name).removesuffix("Fast"))
    if named_class is None and has_remote_code:
        return _GENERIC
    # DeepSeek's checkpoints name Llama's class, whose rules do not fit their vocabulary.
    is_misnamed = named_class is _LLAMA and '"ByteLevel"' in tokenizer_json
    return _GENERIC if is_misnamed else named_class


def special_tokens(settings: Settings, defaults: dict[str, str]) -> SpecialTokens:
    """Returns the special tokens that the settings give, over the class's `defaults`."""
    entries = dict.fromkeys(_STANDARD_NAMES) | defaults
    entries |= {name: entry for name, entry in settings.items() if name.endswith("_token")}
    extra = settings.get("extra_special_tokens", {})
    if isinstance(extra, dict):  # These have names, and the unnamed ones are under the older key.
        entries |= extra
        extra = settings.get("additional_special_tokens")
    named = {
        name: _parse_token(entry)
        for name, entry in entries.items()
        if isinstance(entry, str | dict)
    }
    return SpecialTokens(named, unnamed=[_parse_token(entry) for entry in extra or []])


def build_tokenizer(
    folder: Path, settings: Settings, tokenizer_json: str, tokenizer_class: TokenizerClass
) -> Tokenizer:
    tokenizer = Tokenizer.from_str(tokenizer_json)
    special = special_tokens(settings, tokenizer_class.default_tokens)
    listed = _listed_tokens(folder, settings, tokenizer.get_added_tokens_decoder())
    if tokenizer_class.set_rules:
        tokenizer = _without_rules(tokenizer_json, byte_fallback=tokenizer_class.byte_fallback)
        tokenizer_class.set_rules(tokenizer, settings)

    _add_tokens(tokenizer, listed, special)
    if tokenizer_class.flags_special_tokens:
        tokenizer.add_tokens([AddedToken(token.content, special=True) for token in special.all])

    # With tekken.json, vLLM tokenizes with Mistral's own library, which has the right pattern.
    wants_tekken_pattern = settings.get("fix_mistral_regex") or (folder / "tekken.json").exists()
    if wants_tekken_pattern and _has_outdated_tekken_pattern(folder, tokenizer):
        tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_TEKKEN_PATTERN), "isolated")
    return tokenizer


def _add_tokens(tokenizer: Tokenizer, listed: list[AddedToken], special: SpecialTokens) -> None:
    """Adds the listed tokens, and then the special tokens that are still missing."""
    present = tokenizer.get_added_tokens_decoder().values()
    known_spellings = {token.content for token in (*present, *listed)}
    # Keying by repr drops a token only if it repeats both the text and the flags of another.
    missing = {repr(token): token for token in special.all if token.content not in known_spellings}
    new_tokens = [*listed, *missing.values()]
    named_spellings = {token.content for token in special.named.values()}
    for token in new_tokens:
        if token.content in named_spellings:
            token.special = True
    tokenizer.add_tokens(new_tokens)


def _without_rules(tokenizer_json: str, *, byte_fallback: bool) -> Tokenizer:
    """Returns the file's tokenizer with a plain BPE model, no added tokens and no normalizer."""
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
    """Detects a byte-level Mistral tokenizer to which transformers 4 gave the wrong pattern."""
    config = read_json(folder / "config.json", required=False)
    saved_by = str(config.get("transformers_version") or "4.")
    return (
        config.get("model_type") in _TEKKEN_MODEL_TYPES
        and saved_by.startswith("4.")
        and tokenizer.get_vocab_size() > _TEKKEN_MIN_TOKENS
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence)
    )


def _listed_tokens(
    folder: Path, settings: Settings, in_tokenizer_json: dict[int, AddedToken]
) -> list[AddedToken]:
    """Returns the added tokens that the model's files list, in the order of their ids."""
    if "added_tokens_decoder" in settings:
        entries = settings["added_tokens_decoder"]
        by_id = {int(token_id): _parse_token(entry) for token_id, entry in entries.items()}
    else:
        special_spellings = _special_spellings(settings)
        by_id = {}
        for text, token_id in read_json(folder / "added_tokens.json", required=False).items():
            is_special = text in special_spellings
            by_id[int(token_id)] = AddedToken(text, special=is_special, normalized=not is_special)
        by_id |= in_tokenizer_json
    return [by_id[token_id] for token_id in sorted(by_id)]


def _special_spellings(settings: Settings) -> set[str]:
    """Returns the spellings that make an entry of added_tokens.json special."""
    entries = [settings.get(name) for name in _STANDARD_NAMES]
    extra = settings.get("extra_special_tokens")
    if isinstance(extra, list):
        entries += extra
    spellings = set()
    for entry in entries:
        # transformers overlooks a token that the settings give as an object with a `__type`.
        is_overlooked = isinstance(entry, dict) and "__type" in entry
        if entry and not is_overlooked:
            spellings.add(_parse_token(entry).content)
    return spellings


def _parse_token(entry: object) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=True)
    if not isinstance(entry, dict) or not isinstance(entry.get("content"), str):
        raise StartError(f"The tokenizer's settings have {entry!r} in place of a token.")
    flags = {flag: bool(entry[flag]) for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **flags)
