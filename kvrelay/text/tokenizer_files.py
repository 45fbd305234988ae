"""Reads a model's tokenizer from whichever files it has, as the text of a tokenizer.json."""

from pathlib import Path

from tokenizers import Tokenizer

from kvrelay.errors import StartError
from kvrelay.models.reading import read_json, read_text
from kvrelay.text import tekken
from kvrelay.text.tiktoken_ranks import convert_encoding, read_kimi_tokenizer
from kvrelay.text.tokenizer_settings import build_tokenizer, pick_class, read_settings

_UNSUPPORTED_SETTINGS = ("split_special_tokens", "fast_tokenizer_files")


def read_tokenizer(folder: Path, trusted_source: str | None = None) -> str:
    """Returns a tokenizer.json that gives the ids which transformers gives for this folder.

    With --trust-remote-code, `trusted_source` names the model. Its tokenizer's Python code is then
    run, but only if its files are not enough.
    """
    path = folder / "tokenizer.json"
    if path.exists():
        return _from_tokenizer_json(path)
    if tekken.is_only_tokenizer(folder):
        return tekken.read_tokenizer(folder)
    settings = read_json(folder / "tokenizer_config.json", required=False)
    remote_code = settings.get("auto_map")
    tiktoken_path = folder / "tiktoken.model"
    if tiktoken_path.exists() and "tokenization_kimi" in str(remote_code):
        return read_kimi_tokenizer(tiktoken_path, settings.get("added_tokens_decoder") or {})
    if not remote_code:
        raise StartError(
            f"{path} is missing. transformers writes it: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
        )
    if trusted_source is None:
        raise StartError(
            f"{folder} has no tokenizer.json, and its tokenizer is Python code. "
            "If you trust that code, pass --trust-remote-code."
        )
    return _from_remote_code(trusted_source, folder)


def _from_tokenizer_json(path: Path) -> str:
    folder = path.parent
    tokenizer_json = read_text(path)
    try:
        as_loaded = Tokenizer.from_str(tokenizer_json).to_str()
    except Exception as error:  # The library raises nothing narrower.
        raise StartError(f"{path} is not a valid tokenizer: {error}.") from None
    settings = read_settings(folder)
    for key in _UNSUPPORTED_SETTINGS:
        if settings.get(key):
            raise StartError(
                f"{folder / 'tokenizer_config.json'} sets {key}, which changes the token ids and "
                "is not supported. Remove it to use tokenizer.json without it."
            )
    tokenizer_class = pick_class(folder, settings, tokenizer_json)
    if tokenizer_class is None:
        return _from_transformers(folder)
    try:
        built = str(build_tokenizer(folder, settings, tokenizer_json, tokenizer_class).to_str())
    except (ValueError, TypeError, AttributeError) as error:
        raise StartError(f"The added tokens that {folder} lists are not valid: {error}.") from None
    # If the settings change nothing, clients are served the file byte for byte.
    return tokenizer_json if built == as_loaded else built


def _from_transformers(folder: Path) -> str:
    """Has transformers build one of its rarer classes. None of the model's code runs."""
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


def _from_remote_code(source: str, folder: Path) -> str:
    """Runs the model's own tokenizer code, and converts the tokenizer that it builds."""
    on_hub = not Path(source).expanduser().is_dir()
    # A hub model's further files must join its snapshot, CACHE/models--NAME/snapshots/COMMIT.
    snapshot = {"cache_dir": folder.parents[2], "revision": folder.name} if on_hub else {}
    try:
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(
            source if on_hub else folder, trust_remote_code=True, **snapshot
        )
    except ImportError as error:
        raise StartError(f"This model's tokenizer needs a package: {error}.") from None
    except Exception as error:
        raise StartError(f"This model's tokenizer code failed: {error!r}.") from None
    if backend := getattr(loaded, "backend_tokenizer", None):
        return str(backend.to_str())
    for attribute in vars(loaded).values():
        if type(attribute).__module__ == "tiktoken.core":
            return convert_encoding(attribute)
    raise StartError(
        f"{type(loaded).__name__} cannot be used: it is built on neither tokenizers nor tiktoken."
    )
