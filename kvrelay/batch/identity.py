"""Tells one private cluster's model from another's, before either is loaded."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kvrelay.config.commands import ServeConfig

_SAMPLES_OF_A_FILE = 64
_SAMPLE_BYTES = 1024
# A model's folder may hold other files too, such as a trainer's logs or the batch itself.
_FILES_THAT_SHAPE_REPLIES = (
    "*.safetensors",
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "chat_template.*",
)
# With another value for one of these, the same request may get another reply.
_FLAGS_THAT_SHAPE_REPLIES = {
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "hf_overrides",
    "load_format",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "chat_template",
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
    "tool_call_parser",
    "reasoning_parser",
    "allow_control_tokens",
    "return_tokens_as_token_ids",
}


def model_identity(config: ServeConfig) -> str:
    """A hub's model with default flags is known by its name alone, as on a running server."""
    folder = Path(config.model).expanduser()
    paths = [path for name in _FILES_THAT_SHAPE_REPLIES for path in sorted(folder.glob(name))]
    name = _sample(paths) if paths else config.model
    settings = config.model_dump(include=_FLAGS_THAT_SHAPE_REPLIES, exclude_defaults=True)
    # The flag may also be the template itself, for which Path.is_file would raise.
    if config.chat_template and os.path.isfile(config.chat_template):  # noqa: PTH113
        settings["chat_template"] = _sample([Path(config.chat_template)])
    return " ".join([name, *(f"{key}={value}" for key, value in sorted(settings.items()))])


def _sample(paths: Iterable[Path]) -> str:
    """Returns a hash that changes when a model is trained further, and not when it is moved.

    It covers all of a file of up to 64 KiB, such as a template.
    """
    digest = hashlib.sha256()
    for path in paths:
        # The cluster reports a file that cannot be read.
        with suppress(OSError), path.open("rb") as file:
            size = path.stat().st_size
            for index in range(_SAMPLES_OF_A_FILE):
                start = size * index // _SAMPLES_OF_A_FILE
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()
