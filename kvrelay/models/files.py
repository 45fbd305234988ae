"""Finds a model's files, in a folder or on the hub."""

import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from kvrelay.errors import StartError
from kvrelay.models.reading import read_json

INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
# Some tools say how they quantized in a file of their own. Its name gives the method away.
QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
REVISION_OF_A_FOLDER = "--revision has no effect: the model is a folder."
_SINGLE_FILE = "model.safetensors"
# Mistral publishes the same weights twice: also under its own names, in these files.
_MISTRAL_WEIGHTS = "consolidated*.safetensors"
_MISTRAL_CONFIG = "params.json"
_ONLY_MISTRAL_FORMAT = (
    "{} is only in Mistral's own format, which is not read. Use a copy in transformers' format, "
    "with config.json and model*.safetensors."
)
_NUMBERED_FILE = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<total>\d{5})\.safetensors")
_MAX_SUGGESTED_FOLDERS = 3
_MIN_NAME_SIMILARITY = 0.8
# What is fetched from the hub before any weights are. Only files at the top match these names,
# so the further copies of a model that some publishers keep in original/ or metal/ are left out.
_SETTINGS = ["generation_config.json", _MISTRAL_CONFIG, INDEX, ADAPTER, *QUANTIZATION_FILES]
_TOKENIZER = [
    "config.json",  # Its model_type may decide the tokenizer's class.
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tiktoken.model",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "additional_chat_templates/*.jinja",
]

logger = logging.getLogger(__name__)


class Revision(NamedTuple):
    """A branch, tag or commit on the hub."""

    flag: str  # The flag that gave it, which is blamed if the hub does not have it.
    name: str | None


def fetch_settings(
    model: str, download_dir: str | None = None, revision: str | None = None
) -> Path:
    """Returns the model's folder. For a model on the hub, it downloads all but the weights."""
    path = Path(model).expanduser()
    if path.is_file():
        raise StartError(f"{model} is a file. Give the folder that holds config.json.")
    folder = _fetch(model, _SETTINGS + _TOKENIZER, download_dir, Revision("--revision", revision))
    _check_has_config(model, folder)
    return folder


def fetch_tokenizer(name: str, download_dir: str | None, revision: Revision) -> Path:
    """Returns the folder of a tokenizer and its chat templates, which need have no model."""
    if Path(name).expanduser().is_file():
        raise StartError(f"{name} is a file. Give the folder that holds it.")
    return _fetch(name, _TOKENIZER, download_dir, revision)


def _fetch(
    name: str, patterns: Sequence[str], download_dir: str | None, revision: Revision
) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    can_only_be_a_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    if can_only_be_a_path:
        raise StartError(f"There is no folder {name}.{_did_you_mean(name, download_dir)}")
    cache_dir = str(Path(download_dir).expanduser()) if download_dir else None
    return _download(name, patterns, cache_dir=cache_dir, revision=revision, show_progress=False)


def fetch_weights(model: str, folder: Path) -> None:
    """Downloads the weights that are missing from a folder that `fetch_settings` returned."""
    if not needs_download(model, folder):
        return
    logger.info("Downloading the weights of %s", model)
    # The folder is CACHE/models--NAME/snapshots/COMMIT.
    _download(
        model,
        _missing_weight_files(folder),
        cache_dir=str(folder.parents[2]),
        revision=Revision("--revision", folder.name),
        show_progress=True,
    )


def commit_of(model: str, folder: Path) -> str | None:
    """Returns the hub's commit for the folder from `fetch_settings`, or None for a local model."""
    return None if Path(model).expanduser().is_dir() else folder.name


def needs_download(model: str, folder: Path) -> bool:
    """Says whether `fetch_weights` has anything to do."""
    is_from_hub = commit_of(model, folder) is not None
    return is_from_hub and bool(_missing_weight_files(folder))


def has_weights(model: str, folder: Path) -> bool:
    """Says whether there are weight files to check, be they sound or not."""
    suffixes = (".safetensors", ".bin", ".gguf")
    has_files = any(path.name.endswith(suffixes) for path in folder.iterdir())
    return has_files and not needs_download(model, folder)


def has_tokenizer(folder: Path) -> bool:
    """Says whether there is a vocabulary to check, be it sound or not."""
    patterns = ("tokenizer.json", "tekken.json", "*.model", "vocab.*", "tokenization_*.py")
    return any(any(folder.glob(pattern)) for pattern in patterns)


def weight_file_names(folder: Path) -> list[str]:
    """Returns the safetensors files that the folder should have, whether or not they are there."""
    names = _expected_file_names(folder)
    lacks_single_file = names == [_SINGLE_FILE] and not (folder / _SINGLE_FILE).exists()
    if lacks_single_file and any(folder.glob(_MISTRAL_WEIGHTS)):
        raise StartError(_ONLY_MISTRAL_FORMAT.format(folder))
    return names


def _expected_file_names(folder: Path) -> list[str]:
    if (folder / INDEX).exists():
        return _indexed_file_names(folder)
    if (folder / _SINGLE_FILE).exists():
        return [_SINGLE_FILE]
    # Without an index, a name such as model-00001-of-00004.safetensors implies the others.
    present = {
        path.name for path in folder.glob("*.safetensors") if not path.match(_MISTRAL_WEIGHTS)
    }
    numbered = filter(None, map(_NUMBERED_FILE.fullmatch, present))
    names = set(present)
    for stem, total in {(match["stem"], match["total"]) for match in numbered}:
        counts_from_zero = f"{stem}-00000-of-{total}.safetensors" in present
        if not counts_from_zero:
            numbers = range(1, int(total) + 1)
            names.update(f"{stem}-{number:05}-of-{total}.safetensors" for number in numbers)
    return sorted(names) or [_SINGLE_FILE]


def _indexed_file_names(folder: Path) -> list[str]:
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartError(f"{folder / INDEX} has no weight_map.")
    names = set(map(str, weight_map.values()))
    if (folder / _SINGLE_FILE).exists() and _SINGLE_FILE not in names:
        raise StartError(
            f"{folder} has {_SINGLE_FILE}, and a {INDEX} that lists other files. "
            "Remove the one that is out of date."
        )
    return sorted(names)


def _missing_weight_files(folder: Path) -> list[str]:
    return [name for name in _expected_file_names(folder) if not (folder / name).exists()]


def _check_has_config(model: str, folder: Path) -> None:
    config = folder / "config.json"
    if config.exists():
        return
    if config.is_symlink():
        raise StartError(
            f"{config} is a link to a file that is gone. A folder of the hub's cache needs the "
            "blobs two levels above it: mount or copy the whole models--NAME folder."
        )
    if (folder / _MISTRAL_CONFIG).exists() and (folder / "tekken.json").exists():
        raise StartError(_ONLY_MISTRAL_FORMAT.format(model))
    if commit_of(model, folder):
        raise StartError(f"{model} has no config.json on the hub, so it is not a model to serve.")
    if nearby := _nearby_model_folders(folder):
        listed = ", ".join(map(str, nearby[:_MAX_SUGGESTED_FOLDERS]))
        raise StartError(f"{folder} has no config.json. Give the folder that has one: {listed}")
    is_empty = not any(folder.glob("*"))
    raise StartError(f"{folder} has no config.json." + (" It is empty." if is_empty else ""))


def _nearby_model_folders(folder: Path) -> list[Path]:
    """Returns the parent if it has a config.json, or else the nearest folders below that do."""
    parent = folder.absolute().parent
    if (parent / "config.json").exists():
        return [parent]
    for pattern in ("*/config.json", "*/*/config.json", "*/snapshots/*/config.json"):
        if below := sorted(path.parent for path in folder.glob(pattern)):
            return below
    return []


def _did_you_mean(model: str, cache_dir: str | None) -> str:
    """Suggests a folder beside the one named, or a model that was downloaded before."""
    from huggingface_hub.constants import HF_HUB_CACHE

    known = [str(path) for path in Path(model).expanduser().parent.glob("*/")]
    for path in Path(cache_dir or HF_HUB_CACHE).glob("models--*/snapshots"):
        known.append(path.parent.name.removeprefix("models--").replace("--", "/"))
    others = [name for name in known if name != model]
    closest = get_close_matches(model, others, n=1, cutoff=_MIN_NAME_SIMILARITY)
    return f" Did you mean {closest[0]}?" if closest else ""


def _download(
    model: str,
    patterns: Sequence[str],
    *,
    cache_dir: str | None,
    revision: Revision,
    show_progress: bool,
) -> Path:
    # The hub's client is imported only when it is needed, because that slows a start.
    from huggingface_hub import snapshot_download
    from tqdm.asyncio import tqdm_asyncio

    # The hub leaves its progress bars open, and they would garble what is printed next.
    open_bars = ExitStack()

    class ProgressBar(tqdm_asyncio):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)  # Only the hub's own subclass takes this.
            kwargs.update(disable=not show_progress, leave=False)
            super().__init__(*args, **kwargs)
            open_bars.callback(self.close)

    try:
        with open_bars:
            folder = snapshot_download(
                model,
                revision=revision.name or None,
                cache_dir=cache_dir,
                allow_patterns=list(patterns),
                tqdm_class=ProgressBar,
            )
    except Exception as error:
        raise StartError(_describe_hub_error(error, model, cache_dir, revision)) from None
    return Path(str(folder))


def _describe_hub_error(
    error: Exception, model: str, cache_dir: str | None, revision: Revision
) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Accept its terms on the hub, then set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"{revision.flag} {revision.name}: {model} has no branch, tag or commit of that name."
        )
    suggestion = _did_you_mean(model, cache_dir)
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{model} is neither a folder nor a model on the hub.{suggestion} "
            "Check the name; a private model needs HF_TOKEN."
        )
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    what = f"its revision {revision.name}" if revision.name else "it"
    return (
        f"{model} is not a folder, and fetching {what} from the hub failed: {reason}\n"
        "Check the name, the network and the disk. A private or gated model needs HF_TOKEN."
        + suggestion
    )
