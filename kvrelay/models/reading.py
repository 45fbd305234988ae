"""Reads the text and JSON files that users bring, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from kvrelay.errors import StartError

# A clone that was made without git-lfs has a small file that begins like this for each large one.
LFS_POINTER = b"version https://git-lfs"
LFS_FIX = "Install git-lfs, then run `git lfs pull` in the model's folder."


def read_text(path: Path) -> str:
    """Returns a UTF-8 file's text, without a byte-order mark and with Unix line endings."""
    try:
        return _read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error) from None


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """Returns the object in a JSON file. A missing file that is not `required` counts as empty."""
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(_read_bytes(path))
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error) from None
    except json.JSONDecodeError as error:
        raise StartError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object.")
    return content


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith(LFS_POINTER):
        raise StartError(f"{path} is a Git LFS pointer. {LFS_FIX}")
    return data


def _not_utf8(path: Path, error: UnicodeDecodeError) -> StartError:
    return StartError(f"{path} is not UTF-8 text: {error}. Save it as UTF-8.")
