"""A model's tokenizer, as the text of a tokenizer.json."""

import base64
from pathlib import Path

from tokenizers import Tokenizer

from kvrelay.errors import StartError
from kvrelay.models.reading import read_json, read_text
from kvrelay.text.tiktoken_ranks import KIMI_PATTERN, KIMI_RESERVED_TOKENS, from_ranks
from kvrelay.text.tokenizer_settings import build, pick_class, read_settings

_UNSUPPORTED_SETTINGS = ("split_special_tokens", "fast_tokenizer_files")


def read_tokenizer(folder: Path, trusted_source: str | None = None) -> str:
    """`trusted_source` names the model whose tokenizer code may be run, if nothing else will do."""
    path = folder / "tokenizer.json"
    if path.exists():
        return _from_file(path)
    settings = read_json(folder / "tokenizer_config.json", required=False)
    if (folder / "tiktoken.model").exists() and "tokenization_kimi" in str(
        settings.get("auto_map")
    ):
        return _kimi(folder / "tiktoken.model", settings.get("added_tokens_decoder") or {})
    if not settings.get("auto_map"):
        raise StartError(
            f"{path} is missing. transformers writes it: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
        )
    if trusted_source is None:
        raise StartError(
            f"{folder} has no tokenizer.json, and its tokenizer is Python code. "
            "If you trust that code, pass --trust-remote-code."
        )
    return _from_code(trusted_source, folder)


def _from_file(path: Path) -> str:
    folder = path.parent
    tokenizer_json = read_text(path)
    try:
        unchanged = Tokenizer.from_str(tokenizer_json).to_str()
    except Exception as error:  # tokenizers raises nothing narrower
        raise StartError(f"{path} is not a valid tokenizer: {error}.") from None
    settings = read_settings(folder)
    for key in _UNSUPPORTED_SETTINGS:
        if settings.get(key):
            raise StartError(
                f"{folder / 'tokenizer_config.json'} sets {key}, which changes the token ids and "
                "is not supported. Remove it to use tokenizer.json without it."
            )
    kind = pick_class(folder, settings, tokenizer_json)
    if kind is None:
        return _from_transformers(folder)
    try:
        built = str(build(folder, settings, tokenizer_json, kind).to_str())
    except (ValueError, TypeError, AttributeError) as error:
        raise StartError(f"The added tokens that {folder} lists are not valid: {error}.") from None
    return tokenizer_json if built == unchanged else built


def _from_transformers(folder: Path) -> str:
    """For the rarer of its own classes. None of the model's code runs."""
    try:
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return str(loaded.backend_tokenizer.to_str())
    except Exception as error:
        raise StartError(
            f"The tokenizer_class of {folder} has rules of its own, which only transformers can "
            f"supply, and that failed: {error!r}. Install transformers, or set tokenizer_class to "
            '"TokenizersBackend" in tokenizer_config.json to use tokenizer.json as it is.'
        ) from None


def _kimi(path: Path, added: dict[str, dict[str, object]]) -> str:
    try:
        lines = (line.split() for line in read_text(path).splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        named = {int(index): entry for index, entry in added.items()}
        extra = {}
        for index in range(len(ranks), max(named, default=0) + 1)[:KIMI_RESERVED_TOKENS]:
            entry = named.get(index, {"content": f"<|reserved_token_{index}|>"})
            extra[str(entry["content"])] = bool(entry.get("special", True))
        return from_ranks(ranks, KIMI_PATTERN, extra)
    except (ValueError, KeyError, AttributeError) as error:
        raise StartError(f"{path} is not a valid tiktoken file: {error}.") from None


def _from_code(source: str, folder: Path) -> str:
    # A hub model's further files must join its snapshot, CACHE/models--NAME/snapshots/COMMIT.
    on_hub = not Path(source).expanduser().is_dir()
    where = {"cache_dir": folder.parents[2], "revision": folder.name} if on_hub else {}
    try:
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(
            source if on_hub else folder, trust_remote_code=True, **where
        )
    except ImportError as error:
        raise StartError(f"This model's tokenizer needs a package: {error}.") from None
    except Exception as error:
        raise StartError(f"This model's tokenizer code failed: {error!r}.") from None
    if backend := getattr(loaded, "backend_tokenizer", None):
        return str(backend.to_str())
    for encoding in vars(loaded).values():
        if type(encoding).__module__ == "tiktoken.core":
            ranks, names = encoding._mergeable_ranks, encoding._special_tokens
            by_id = {index: name for name, index in names.items()}
            ids = range(len(ranks), encoding.n_vocab)
            extra = {by_id.get(index, f"<|reserved_token_{index}|>"): True for index in ids}
            return from_ranks(ranks, encoding._pat_str, extra)
    raise StartError(
        f"{type(loaded).__name__} cannot be used: it is built on neither tokenizers nor tiktoken."
    )
