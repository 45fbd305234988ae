"""Keeps tuned tiles between starts, in a JSON file for each card and set of versions.

    {"version": 1, "tuned_for": {"card": "...", ...}, "tiles": {"KIND": {"rows": 16, ...}}}

Nothing about the file stops a start. What cannot be used is tuned again.
"""

import ctypes
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch
import triton

from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.tiles import TileConfig

FORMAT_VERSION = 1
_DIGEST_CHARS = 16

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    # With no home folder, Path.expanduser would raise. This leaves the path as it is.
    home = os.path.expanduser("~")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache", "kvrelay", "tiles")


def describe_setup(device: Device) -> dict[str, str]:
    """Returns all that the best tile depends on, besides what its kind names."""
    return {
        "card": f"{device.name}, sm_{device.arch}, {device.sm_count} multiprocessors",
        "driver": _driver_version(),
        "torch": str(torch.__version__),
        "triton": str(triton.__version__),
        "kernels": _digest(b"".join(map(Path.read_bytes, _kernel_sources()))),
        "dtype": device.dtype_name,
    }


def _driver_version() -> str:
    """Returns the driver's version. Where that is hidden, it returns the newest CUDA it serves."""
    with suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip()
    cuda_version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda_version))
    return f"for CUDA {cuda_version.value}"


def _kernel_sources() -> list[Path]:
    return sorted(Path(__file__).parent.rglob("*.py"))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_CHARS]


class TileCache:
    """The tiles of one setup. Several workers may use it at once."""

    def __init__(self, folder: Path, setup: Mapping[str, str]) -> None:
        self._header = {"version": FORMAT_VERSION, "tuned_for": dict(setup)}
        self.path = folder / f"{_digest(json.dumps(self._header, sort_keys=True).encode())}.json"
        self._is_writable = True

    def read(self) -> dict[str, TileConfig]:
        """Returns the tiles by kind. The caller must check that each is one of its candidates."""
        try:
            return self._parse()
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError) as error:
            logger.warning(
                "The tiles in %s cannot be used, and are tuned again: %s", self.path, error
            )
            return {}

    def add(self, kind: str, tile: TileConfig) -> None:
        """Adds to what the file has by now. Of two writes at once, one is lost and tuned again."""
        if not self._is_writable:
            return
        try:
            tiles = self._parse()
        except (OSError, ValueError):
            tiles = {}
        tiles[kind] = tile
        fields = {name: asdict(tiles[name]) for name in sorted(tiles)}
        try:
            self._replace(json.dumps(self._header | {"tiles": fields}, indent=2) + "\n")
        except OSError as error:
            self._is_writable = False
            logger.warning(
                "The tuned tiles cannot be saved in %s (%s), so the next start tunes them again. "
                "XDG_CACHE_HOME can name another folder.",
                self.path.parent,
                error.strerror,
            )

    def _parse(self) -> dict[str, TileConfig]:
        """Raises ValueError if the file is damaged, or was written for something else."""
        try:
            content = json.loads(self.path.read_bytes())
            if any(content[key] != value for key, value in self._header.items()):
                raise ValueError("they are for another card or other versions")
            tiles = {kind: TileConfig(**fields) for kind, fields in content["tiles"].items()}
        except (TypeError, KeyError, AttributeError, RecursionError):
            raise ValueError("this is not a file of tiles") from None
        # 16.0 equals 16, and so would pass for a candidate, but Triton does not take it.
        if not all(type(size) is int for tile in tiles.values() for size in vars(tile).values()):
            raise ValueError("a size is not an integer")
        return tiles

    def _replace(self, text: str) -> None:
        """Writes beside the file and renames, so that no reader ever sees a part of the text."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
            draft = Path(scratch, self.path.name)
            draft.write_text(text)
            draft.replace(self.path)
