"""Finds a temporary folder that takes files, or says why there is none."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvrelay.errors import StartError

TEMP_FOLDER_ADVICE = "Make room there, or set TMPDIR to a folder that this user can write to."
_MEMORY_FOLDER = "/dev/shm"


def temp_folder() -> Path:
    """Returns TMPDIR or, if that takes no file, the first of Python's other choices that does."""
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:
        folder = os.environ.get("TMPDIR") or "/tmp"
        problem = why_unwritable(folder) or "is unusable"
        raise StartError(f"The temporary folder {folder} {problem}. {TEMP_FOLDER_ADVICE}") from None


def why_unwritable(folder: str) -> str | None:
    """Returns the end of a sentence about the folder, or None if it takes a file."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"kvrelay")
    except OSError as error:
        return f"cannot be written to ({error.strerror})"
    return None


def make_private_folder() -> Path:
    """Makes a folder that only this user can enter: in memory if it can, so it needs no disk."""
    if not why_unwritable(_MEMORY_FOLDER):
        with suppress(OSError):
            return Path(tempfile.mkdtemp(prefix="kvrelay-", dir=_MEMORY_FOLDER))
    return Path(tempfile.mkdtemp(prefix="kvrelay-", dir=temp_folder()))


@contextmanager
def private_folder() -> Iterator[Path]:
    """Yields a new private folder, and removes it afterwards."""
    folder = make_private_folder()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
