"""Finds a model's files, in a folder or on the hub."""

import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from kvrelay.errors import StartError
from kvrelay.models.reading import read_json

INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
# Some tools say here, and not in config.json, how they quantized. Each with its tool's method.
QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
REVISION_OF_A_FOLDER = "--revision has no effect: the model is a folder."
_NUMBERED_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")
_SETTINGS = ["config.json", "generation_config.json", INDEX, ADAPTER, *QUANTIZATION_FILES]
_TOKENIZER = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tiktoken.model",
]
_TEMPLATES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"]

logger = logging.getLogger(__name__)


def weight_file_names(folder: Path) -> list[str]:
    if (folder / INDEX).exists():
        shards = read_json(folder / INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise StartError(f"{folder / INDEX} has no weight_map.")
        names = set(map(str, shards.values()))
        if (folder / "model.safetensors").exists() and "model.safetensors" not in names:
            raise StartError(
                f"{folder} has model.safetensors, and a {INDEX} that lists other files. "
                "Remove the one that is out of date."
            )
        return sorted(names)
    if (folder / "model.safetensors").exists():
        return ["model.safetensors"]
    names = {path.name for path in folder.glob("*.safetensors")}
    for stem, total in {m.groups() for m in map(_NUMBERED_SHARD.fullmatch, names) if m}:
        if f"{stem}-00000-of-{total}.safetensors" not in names:  # a few count from 0
            names |= {f"{stem}-{n + 1:05}-of-{total}.safetensors" for n in range(int(total))}
    return sorted(names) or ["model.safetensors"]


def fetch_settings(
    model: str, download_dir: str | None = None, revision: str | None = None
) -> Path:
    """The model's folder, with everything in it but perhaps the weights."""
    path = Path(model).expanduser()
    if path.is_dir():
        _check_level(path)
        return path
    if path.exists():
        raise StartError(f"{model} is a file. Give the folder that holds config.json.")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise StartError(f"There is no folder {model}.{_guess(model, download_dir)}")
    cache = download_dir and str(Path(download_dir).expanduser())
    return _download(
        model, _SETTINGS + _TOKENIZER + _TEMPLATES, cache, revision or None, progress=False
    )


def commit_of(model: str, folder: Path) -> str | None:
    """Of the folder that fetch_settings gave. None unless the model is from the hub."""
    return None if Path(model).expanduser().is_dir() else folder.name


def needs_download(model: str, folder: Path) -> bool:
    """Whether fetch_weights has anything to do."""
    from_hub = commit_of(model, folder) is not None
    return from_hub and not all((folder / name).exists() for name in weight_file_names(folder))


def has_weights(model: str, folder: Path) -> bool:
    """Whether there are files to check, sound or not."""
    kinds = (".safetensors", ".bin", ".gguf")
    found = any(path.name.endswith(kinds) for path in folder.iterdir())
    return found and not needs_download(model, folder)


def has_tokenizer(folder: Path) -> bool:
    """Whether there is a vocabulary to check, sound or not."""
    patterns = ("tokenizer.json", "*.model", "vocab.*", "tokenization_*.py")
    return any(any(folder.glob(pattern)) for pattern in patterns)


def fetch_weights(model: str, folder: Path) -> None:
    """Completes the folder that fetch_settings gave."""
    if needs_download(model, folder):
        logger.info("Downloading the weights of %s", model)
        missing = [name for name in weight_file_names(folder) if not (folder / name).exists()]
        # The folder is CACHE/models--NAME/snapshots/COMMIT.
        _download(model, missing, str(folder.parents[2]), folder.name, progress=True)


def _check_level(folder: Path) -> None:
    config = folder / "config.json"
    if config.is_symlink() and not config.exists():
        raise StartError(
            f"{config} is a link to a file that is gone. A folder of the hub's cache needs the "
            "blobs two levels above it: mount or copy the whole models--NAME folder."
        )
    if config.exists():
        return
    above = [p for p in [folder.absolute().parent] if (p / "config.json").exists()]
    patterns = ("*/config.json", "*/*/config.json", "*/snapshots/*/config.json")
    below = (sorted(path.parent for path in folder.glob(pattern)) for pattern in patterns)
    if near := above or next(filter(None, below), []):
        found = ", ".join(map(str, near[:3]))
        raise StartError(f"{folder} has no config.json. Give the folder that has one: {found}")
    raise StartError(
        f"{folder} has no config.json." + ("" if any(folder.glob("*")) else " It is empty.")
    )


def _guess(model: str, cache: str | None) -> str:
    """Among the folders beside it, and the models that were downloaded before."""
    from huggingface_hub.constants import HF_HUB_CACHE

    known = [str(path) for path in Path(model).expanduser().parent.glob("*/")]
    for path in Path(cache or HF_HUB_CACHE).glob("models--*/snapshots"):
        known.append(path.parent.name.removeprefix("models--").replace("--", "/"))
    close = get_close_matches(model, [name for name in known if name != model], 1, 0.8)
    return f" Did you mean {close[0]}?" if close else ""


def _download(
    model: str, names: Sequence[str], cache: str | None, revision: str | None, *, progress: bool
) -> Path:
    # Imported here because a start from a folder does not need it.
    from huggingface_hub import errors, snapshot_download
    from tqdm.asyncio import tqdm_asyncio

    bars = ExitStack()  # the hub leaves its bars open, and they would garble what is printed next

    class Bar(tqdm_asyncio):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)  # meant for the hub's own subclass
            kwargs.update(disable=not progress, leave=False)
            super().__init__(*args, **kwargs)
            bars.callback(self.close)

    try:
        with bars:
            folder = snapshot_download(
                model,
                revision=revision,
                cache_dir=cache,
                allow_patterns=list(names),
                tqdm_class=Bar,
            )
    except errors.GatedRepoError:
        raise StartError(
            f"{model} is gated. Accept its terms on the hub, then set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise StartError(
            f"--revision {revision}: {model} has no branch, tag or commit of that name."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartError(
            f"{model} is neither a folder nor a model on the hub.{_guess(model, cache)} "
            "Check the name; a private model needs HF_TOKEN."
        ) from None
    except Exception as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        what = f"its revision {revision}" if revision else "it"
        raise StartError(
            f"{model} is not a folder, and fetching {what} from the hub failed: {reason}\n"
            "Check the name, the network and the disk. A private or gated model needs HF_TOKEN."
            + _guess(model, cache)
        ) from None
    return Path(str(folder))
