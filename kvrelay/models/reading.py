"""Reads the text and JSON files that users bring, however they were saved."""

import json
from pathlib import Path
from typing import Any

from kvrelay.errors import StartError

LFS_POINTER = b"version https://git-lfs"
LFS_FIX = "Install git-lfs, then run `git lfs pull` in the model's folder."


def read_text(path: Path) -> str:
    try:
        # json tells UTF-8 from UTF-16 and drops a byte-order mark; any text file may have one.
        data = path.read_bytes()
        if data.startswith(LFS_POINTER):
            raise StartError(f"{path} is a Git LFS pointer. {LFS_FIX}")
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise StartError(f"{path} is not UTF-8 text: {error}.") from None


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object.")
    return content
