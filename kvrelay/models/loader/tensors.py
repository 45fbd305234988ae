"""The tensors in a folder's safetensors files, known from the headers alone."""

import functools
import hashlib
import itertools
import json
import math
import mmap
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from kvrelay.errors import CheckpointError, StartError
from kvrelay.graph.floats import BFLOAT16, Array, widen
from kvrelay.graph.packing import FileTable, Packing, file_shrank, file_unreadable
from kvrelay.models.files import weight_file_names
from kvrelay.models.reading import LFS_FIX, LFS_POINTER

FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
_NUMPY_DTYPES: dict[str, Any] = {
    "BF16": BFLOAT16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "F8_E4M3": np.uint8,
    "F8_E8M0": np.uint8,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}
# What a back end is told of a tensor's type. `Packing` says what its integers mean.
_TABLE_DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "uint8",
    "F8_E8M0": "uint8",
    "U8": "uint8",
    "I8": "uint8",
    "I32": "int32",
}
_ITEM_BYTES: dict[str, int] = {
    name: np.dtype(dtype).itemsize for name, dtype in _NUMPY_DTYPES.items()
}
_HEADER_LENGTH_BYTES = 8  # A file begins with the length of its JSON header.
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_IS_LFS_POINTER = "a Git LFS pointer"
_OTHER_FORMATS = ("bin", "gguf", "pth", "pt")
_MAX_FURTHER_NAMES = 2  # of files that have the same problem as the first
_BYTES_HASHED_AT_ONCE = 4 << 20
_HASHING_THREADS = 8
_HASHING_BUFFER_BYTES = 1 << 19  # of each thread. It is small enough to stay in a core's cache.
_RANGES_IN_A_TASK = 16
_VALUES_COMPARED_AT_ONCE = 1 << 20


class Tensor(NamedTuple):
    """Where a tensor's bytes lie in a file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    transposed: bool = False  # whether the file has the dimensions of `shape` in reverse order

    @property
    def has_known_dtype(self) -> bool:
        return self.dtype in _NUMPY_DTYPES

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    def open(self) -> Array:
        """Maps the file anew, so that only what is used is read, and none of it stays mapped."""
        try:
            with self.path.open("rb") as file:
                memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            dtype = _NUMPY_DTYPES[self.dtype]
            order: Literal["C", "F"] = "F" if self.transposed else "C"
            return np.ndarray(self.shape, dtype, memory, self.offset, order=order)
        except OSError as error:
            raise file_unreadable(self.path, error) from None
        except (TypeError, ValueError):  # The file is empty, or ends before the tensor does.
            raise file_shrank(self.path) from None

    def as_table(self, packing: Packing) -> FileTable:
        """Describes the tensor as a table, in which its later dimensions count as one."""
        stored_shape = self.shape
        if self.transposed:
            stored_shape = self.shape[::-1]
            packing = packing._replace(transposed=not packing.transposed)
        line_stride = math.prod(stored_shape[1:]) * self.item_bytes
        return FileTable(self.path, self.offset, line_stride, _TABLE_DTYPES[self.dtype], packing)


class _BadFile(Exception):
    """A weight file cannot be read. The `problem` completes the sentence "The file is ..."."""

    def __init__(self, file_name: str, problem: str, detail: str | None = None) -> None:
        super().__init__(f"{file_name} is {problem}" + ("" if detail is None else f": {detail}"))
        self.file_name = file_name
        self.problem = problem


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Reads every weight file's header. Raises one CheckpointError for all that cannot be read."""
    tensors: dict[str, Tensor] = {}
    bad_files: dict[str, list[_BadFile]] = defaultdict(list)  # by problem
    file_names = weight_file_names(folder)
    for file_name in file_names:
        try:
            for name, tensor in _read_header(folder, file_name).items():
                add_tensor(tensors, name, tensor)
        except _BadFile as error:
            bad_files[error.problem].append(error)
    if bad_files:
        count = sum(map(len, bad_files.values()))
        raise CheckpointError(
            f"{count} of the {len(file_names)} weight file(s) in {folder} cannot be read:",
            [_describe_bad_files(errors) for errors in bad_files.values()],
            _suggest_fix(folder, problems=bad_files.keys()),
        )
    return tensors


def add_tensor(tensors: dict[str, Tensor], name: str, tensor: Tensor) -> None:
    """Adds a tensor. Raises StartError if it would hide one with other values."""
    earlier = tensors.get(name)
    if earlier and not have_same_values(earlier, tensor):
        files = " and ".join(sorted({earlier.path.name, tensor.path.name}))
        raise StartError(
            f"{name} is stored twice with different values, in {files}. "
            "Remove what is out of date, or save the model again."
        )
    tensors[name] = tensor


def have_same_values(first: Tensor, second: Tensor) -> bool:
    """Compares two tensors, which may be stored in different float types."""
    are_readable = first.has_known_dtype and second.has_known_dtype
    if first.shape != second.shape or not are_readable:
        return False
    rows = first.shape[0] if first.shape else 1
    row_values = max(1, math.prod(first.shape[1:]))
    rows_at_once = max(1, _VALUES_COMPARED_AT_ONCE // row_values)
    for start in range(0, rows, rows_at_once):
        first_rows = np.atleast_1d(first.open())[start : start + rows_at_once]
        second_rows = np.atleast_1d(second.open())[start : start + rows_at_once]
        if first.dtype != second.dtype:
            first_rows = widen(first_rows)
            second_rows = widen(second_rows)
        if first_rows.tobytes() != second_rows.tobytes():
            return False
    return True


def digest_share(tensors: Mapping[str, Tensor], part: int, parts: int) -> int:
    """Hashes one of `parts` shares of the tensors' bytes, so that ranks can share the work.

    The sum of all shares identifies every byte, however the tensors are spread over files.
    """
    ranges = list(itertools.islice(_byte_ranges(tensors), part, None, parts))
    firsts = range(0, len(ranges), _RANGES_IN_A_TASK)
    tasks = [ranges[first : first + _RANGES_IN_A_TASK] for first in firsts]
    # Reading and hashing both release the GIL.
    with ThreadPoolExecutor(_HASHING_THREADS, thread_name_prefix="weight-hasher") as threads:
        return sum(threads.map(functools.partial(_hash_ranges, tensors), tasks))


def _hash_ranges(tensors: Mapping[str, Tensor], ranges: list[tuple[str, range]]) -> int:
    total = 0
    # Unlike the allocator's memory, a mapping goes back to the system when the task ends.
    buffer = memoryview(mmap.mmap(-1, _HASHING_BUFFER_BYTES, flags=mmap.MAP_PRIVATE))
    for name, byte_range in ranges:
        tensor = tensors[name]
        digest = hashlib.sha256()
        for block in _blocks(tensor, byte_range, buffer):
            digest.update(block)
        digest.update(f"{name} {tensor.dtype} {byte_range.start}".encode())
        total += int.from_bytes(digest.digest()[:16])
    return total


def _blocks(tensor: Tensor, byte_range: range, buffer: memoryview) -> Iterator[memoryview]:
    """Yields some of a tensor's bytes, as many at a time as the buffer holds."""
    try:
        with tensor.path.open("rb", buffering=0) as file:
            file.seek(tensor.offset + byte_range.start)
            remaining = len(byte_range)
            while remaining:
                count = file.readinto(buffer[:remaining])
                if not count:
                    raise file_shrank(tensor.path)
                yield buffer[:count]
                remaining -= count
    except OSError as error:
        raise file_unreadable(tensor.path, error) from None


def _byte_ranges(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, range]]:
    for name in sorted(tensors):
        size_bytes = tensors[name].size_bytes
        for start in range(0, size_bytes, _BYTES_HASHED_AT_ONCE):
            yield name, range(start, min(size_bytes, start + _BYTES_HASHED_AT_ONCE))


def _read_header(folder: Path, file_name: str) -> dict[str, Tensor]:
    path = folder / file_name
    if not path.is_file():
        problem = "a link to a file that is gone" if path.is_symlink() else "missing"
        raise _BadFile(file_name, problem)

    def require_size(needed_bytes: int) -> None:
        size_bytes = path.stat().st_size
        if size_bytes < needed_bytes:
            detail = f"it has {size_bytes:,} bytes of {needed_bytes:,}"
            raise _BadFile(file_name, "truncated", detail)

    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise _BadFile(file_name, _IS_LFS_POINTER)
            file.seek(0)
            header_bytes = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
            if header_bytes > _MAX_HEADER_BYTES:
                raise ValueError("it does not begin with a safetensors header")
            data_start = _HEADER_LENGTH_BYTES + header_bytes
            require_size(data_start)
            entries = dict(json.loads(file.read(header_bytes)))
        entries.pop("__metadata__", None)
        data_bytes = max((int(entry["data_offsets"][1]) for entry in entries.values()), default=0)
        require_size(data_start + data_bytes)
        return {name: _parse_entry(path, data_start, entry) for name, entry in entries.items()}
    except OSError as error:
        raise _BadFile(file_name, "unreadable", error.strerror) from None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise _BadFile(file_name, "damaged", str(error)) from None


def _parse_entry(path: Path, data_start: int, entry: dict[str, Any]) -> Tensor:
    start, stop = map(int, entry["data_offsets"])
    shape = tuple(map(int, entry["shape"]))
    tensor = Tensor(path, data_start + start, shape, str(entry["dtype"]))
    is_negative = min((start, *shape)) < 0
    # A tensor of an unknown type is refused only later, and only if the model needs it.
    has_wrong_size = tensor.has_known_dtype and stop - start != tensor.size_bytes
    if is_negative or has_wrong_size:
        raise ValueError("a tensor's shape does not fit its bytes")
    return tensor


def _describe_bad_files(errors: list[_BadFile]) -> str:
    """Returns one line for files that have the same problem."""
    first, *others = errors
    if not others:
        return str(first)
    names = [error.file_name for error in others]
    if len(names) > _MAX_FURTHER_NAMES:
        names[_MAX_FURTHER_NAMES:] = ["..."]
    verb = "is" if len(others) == 1 else "are"
    return f"{first}. So {verb} {len(others)} more: {', '.join(names)}"


def _suggest_fix(folder: Path, problems: Collection[str]) -> str:
    if _IS_LFS_POINTER in problems:
        return LFS_FIX
    others = [path for suffix in _OTHER_FORMATS for path in folder.glob(f"*.{suffix}")]
    if others and not any(folder.glob("*.safetensors")):
        return f"Weights must be in safetensors files, so {others[0].name} has to be converted."
    return "Download them again, and check that the disk is not full."
