"""Tells one private cluster's model from another's, before either is loaded."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from kvrelay.config.commands import ServeConfig

_SAMPLES_OF_A_FILE = 64
_SAMPLE_BYTES = 1024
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
    name = _sample_weights(folder) or config.model
    settings = config.model_dump(include=_FLAGS_THAT_SHAPE_REPLIES, exclude_defaults=True)
    return " ".join([name, *(f"{key}={value}" for key, value in sorted(settings.items()))])


def _sample_weights(folder: Path) -> str | None:
    """Returns a hash that changes when a model is trained further, and not when it is moved."""
    digest = hashlib.sha256()
    paths = sorted(folder.glob("*.safetensors"))
    for path in paths:
        # The cluster reports a file that cannot be read.
        with suppress(OSError), path.open("rb") as file:
            size = path.stat().st_size
            for index in range(_SAMPLES_OF_A_FILE):
                start = size * index // _SAMPLES_OF_A_FILE
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest() if paths else None
