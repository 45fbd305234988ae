"""The tensors in a folder's safetensors files, known from the headers alone."""

import hashlib
import json
import math
import mmap
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvrelay.errors import CheckpointError, StartError
from kvrelay.graph.floats import BFLOAT16, Array, widen
from kvrelay.models.files import weight_file_names
from kvrelay.models.reading import LFS_FIX, LFS_POINTER

_DTYPES: dict[str, Any] = {
    "BF16": BFLOAT16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "F8_E4M3": np.uint8,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}
_ITEM_BYTES: dict[str, int] = {name: np.dtype(kind).itemsize for name, kind in _DTYPES.items()}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_POINTER = "a Git LFS pointer"
_OTHER_FORMATS = ("bin", "gguf", "pth", "pt")
_HASHED_BYTES = 4 << 20  # at a time
_COMPARED_VALUES = 1 << 20  # likewise


class Tensor(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None  # in bytes, for a part of a larger tensor

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    def open(self) -> Array:
        """Mapped anew each time, so that only what is used is read, and none of it piles up."""
        with self.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        return np.ndarray(self.shape, _DTYPES[self.dtype], memory, self.offset, self.strides)


class _BadFile(Exception):
    """What is wrong with a file, and any detail."""


def have_same_values(one: Tensor, other: Tensor) -> bool:
    """Whichever float type each is stored in."""
    if one.shape != other.shape or not {one.dtype, other.dtype} <= _DTYPES.keys():
        return False
    step = max(1, _COMPARED_VALUES // max(1, math.prod(one.shape[1:])))
    for start in range(0, one.shape[0] if one.shape else 1, step):
        ours, theirs = (np.atleast_1d(t.open())[start : start + step] for t in (one, other))
        if one.dtype != other.dtype:
            ours, theirs = widen(ours), widen(theirs)
        if ours.tobytes() != theirs.tobytes():
            return False
    return True


def add_tensor(tensors: dict[str, Tensor], name: str, tensor: Tensor) -> None:
    """Raises StartError if it would hide another."""
    if (earlier := tensors.get(name)) and not have_same_values(earlier, tensor):
        files = " and ".join(sorted({earlier.path.name, tensor.path.name}))
        raise StartError(
            f"{name} is stored twice with different values, in {files}. "
            "Remove what is out of date, or save the model again."
        )
    tensors[name] = tensor


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Raises CheckpointError, with every shard that is at fault."""
    tensors: dict[str, Tensor] = {}
    faults: dict[str, list[tuple[str, str]]] = defaultdict(list)
    shards = weight_file_names(folder)
    for shard in shards:
        try:
            for name, tensor in _read_header(folder / shard).items():
                add_tensor(tensors, name, tensor)
        except _BadFile as error:
            faults[error.args[0]].append((shard, "".join(error.args[1:])))
    if not faults:
        return tensors
    lines = []
    for fault, ((first, detail), *others) in faults.items():
        names = ", ".join(name for name, _ in others[:2]) + ", ..." * (len(others) > 2)
        also = f". So {'are' if others[1:] else 'is'} {len(others)} more: {names}" * bool(others)
        lines.append(f"{first} is {fault}{detail}{also}")
    count = sum(map(len, faults.values()))
    heading = f"{count} of the {len(shards)} weight file(s) in {folder} cannot be read:"
    raise CheckpointError(heading, lines, _fix(folder, faults))


def _fix(folder: Path, faults: Collection[str]) -> str:
    if _POINTER in faults:
        return LFS_FIX
    other = next((p for end in _OTHER_FORMATS for p in folder.glob(f"*.{end}")), None)
    if other and not any(folder.glob("*.safetensors")):
        return f"Weights must be in safetensors files, so {other.name} has to be converted."
    return "Download them again, and check that the disk is not full."


def _read_header(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise _BadFile("a link to a file that is gone" if path.is_symlink() else "missing")
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise _BadFile(_POINTER)
            file.seek(0)
            header_bytes, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
            if header_bytes > _MAX_HEADER_BYTES:
                raise ValueError("it does not begin with a safetensors header")
            _check_length(size, 8 + header_bytes)
            entries = dict(json.loads(file.read(header_bytes)))
        entries.pop("__metadata__", None)
        data_bytes = max((int(entry["data_offsets"][1]) for entry in entries.values()), default=0)
        _check_length(size, 8 + header_bytes + data_bytes)
        return {name: _tensor(path, 8 + header_bytes, entry) for name, entry in entries.items()}
    except OSError as error:
        raise _BadFile("unreadable", f": {error.strerror}") from None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise _BadFile("damaged", f": {error}") from None


def _check_length(size_bytes: int, needed_bytes: int) -> None:
    if size_bytes < needed_bytes:
        raise _BadFile("truncated", f": it has {size_bytes:,} bytes of {needed_bytes:,}")


def _tensor(path: Path, data_start: int, entry: dict[str, Any]) -> Tensor:
    start, stop = map(int, entry["data_offsets"])
    tensor = Tensor(path, data_start + start, tuple(map(int, entry["shape"])), str(entry["dtype"]))
    if min((start, *tensor.shape)) < 0 or (
        tensor.dtype in _DTYPES and stop - start != math.prod(tensor.shape) * tensor.item_bytes
    ):
        raise ValueError("a tensor's shape does not fit its bytes")
    return tensor


def digest_share(tensors: Mapping[str, Tensor], part: int, parts: int) -> int:
    """The sum of all parts identifies every byte, however the files were sharded."""
    total = 0
    for number, (name, tensor, start, stop) in enumerate(_pieces(tensors)):
        if number % parts == part:
            with tensor.path.open("rb") as file:
                piece = hashlib.sha256(os.pread(file.fileno(), stop - start, tensor.offset + start))
            piece.update(f"{name} {tensor.dtype} {start}".encode())
            total += int.from_bytes(piece.digest()[:16])
    return total


def _pieces(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, int, int]]:
    for name, tensor in sorted(tensors.items()):
        size_bytes = math.prod(tensor.shape) * tensor.item_bytes
        for start in range(0, size_bytes, _HASHED_BYTES):
            yield name, tensor, start, min(size_bytes, start + _HASHED_BYTES)
