"""Cuts stored weights into the rows and columns that a rank's graph asks for."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt

from kvrelay.errors import StartError
from kvrelay.graph.floats import Array, Floats, widen
from kvrelay.graph.ops import Attention, KvScales, LatentAttention, Weight
from kvrelay.graph.packing import PackedMatrix, row_numbers
from kvrelay.graph.weights import DENSE, GROUP_UNIT, ROW_CHUNK_UNIT, Encoding, Quantized
from kvrelay.models.loader.quantized import QuantizedMatrix, ReadRows
from kvrelay.models.registry import Model
from kvrelay.models.shard import Shard

# A row chunk has about this many values, so that the copies made of it stay in the CPU's cache.
_ROW_CHUNK_VALUES = 1 << 18


class WeightLoader(ABC):
    """Implements `PackedSource` for a subclass that says how each whole tensor is stored."""

    def __init__(self, model: Model) -> None:
        # This is called with the fraction of the rank's weights that has been read.
        self.progress: Callable[[float], None] = lambda _: None
        self.remarks = list(model.remarks)  # for the user, on what is odd and still loads
        self._model = model
        self._scheme = model.scheme and model.scheme.for_family(model.family)
        self._parameters_read = 0
        self._encodings: dict[Weight, Encoding] = {}
        self._in_natural_order: set[str] = set()  # the matrices that are known to be, by name

    @abstractmethod
    def stored(self, weight: Weight) -> QuantizedMatrix | ReadRows:
        """Returns the reader of the whole tensor that this weight is a part of."""

    @abstractmethod
    def digest_share(self, part: int = 0, parts: int = 1) -> int:
        """Hashes one of `parts` shares of the weights. The sum of all shares identifies them."""

    @abstractmethod
    def input_scale(self, weight: Weight) -> float:
        """Returns what a matrix's inputs are divided by, if their scaling is STATIC."""

    @property
    def dtype(self) -> str | None:
        """The type that the model was saved in, if that is known."""
        return self._model.dtype

    def kv_scales(self, where: KvScales) -> Floats:
        return np.ones((len(where.heads), 2), np.float32)

    def all_kv_scales(self) -> Floats:
        """Returns the scales of all layers and ranks. Raises StartError if they cannot be used."""
        scheme = self._model.scheme
        if scheme and scheme.kv_format not in (None, "fp8"):
            raise StartError(
                f"--kv-cache-dtype fp8: this checkpoint's KV scales are for {scheme.kv_format}. "
                "Leave the flag out."
            )
        scales = []
        for node in self._model.on_rank(Shard(sketch=True)).graph.nodes:
            # A layer that reads another's cache uses that one's scales. An indexer has none.
            writes_a_cache = node.cache_owner is node
            if isinstance(node, Attention | LatentAttention) and writes_a_cache and node.kv_scales:
                scales.append(self.kv_scales(node.kv_scales))
        return np.concatenate(scales)

    def encoding(self, weight: Weight) -> Encoding:
        """Returns how this rank's part of a matrix is kept: quantized, where its groups allow."""
        encoding = self._encodings.get(weight)
        if encoding is None:
            encoding = self._encodings[weight] = self._choose_encoding(weight)
        return encoding

    def _choose_encoding(self, weight: Weight) -> Encoding:
        stored = self.stored(weight)
        if weight.float32 or not isinstance(stored, QuantizedMatrix):
            return DENSE
        if weight.columns and stored.reordered:
            return DENSE  # This rank would hold a different number of inputs from each group.
        codec = stored.encoding.codec
        group_size = stored.encoding.group
        input_scaling = stored.encoding.input_scaling
        columns = weight.columns or range(weight.stored_shape[1])
        lies_in_one_group = columns.start // group_size == (columns.stop - 1) // group_size
        if lies_in_one_group:
            return Encoding(codec, len(columns), input_scaling=input_scaling)
        # Columns that begin inside a group get smaller groups, which repeat the scales.
        group_size = math.gcd(group_size, columns.start)
        if group_size % GROUP_UNIT:
            return DENSE
        return Encoding(codec, group_size, stored.reordered, input_scaling)

    def order(self, weight: Weight) -> npt.NDArray[np.int32] | None:
        if self.encoding(weight) == DENSE:
            return None
        group_index = self._scattered_group_index(weight)
        if group_index is None:
            return None
        # NumPy sorts integers of up to 16 bits by radix, which is several times as fast.
        narrow_index = group_index.astype(np.min_scalar_type(group_index.max()))
        return np.argsort(narrow_index, kind="stable").astype(np.int32)

    def packed(self, weight: Weight) -> PackedMatrix | None:
        return None

    def count_as_read(self, weight: Weight) -> None:
        self._parameters_read += math.prod(weight.shape)
        self.progress(min(1.0, self._parameters_read / self._model.graph.parameters))

    def row_chunks(self, weight: Weight) -> Iterator[Array | Quantized]:
        stored = self.stored(weight)
        encoding = self.encoding(weight)
        columns = slice(None)
        if weight.columns:
            columns = slice(weight.columns.start, weight.columns.stop)
        for rows in _chunked_row_numbers(weight):
            if isinstance(stored, QuantizedMatrix):
                yield self._read_quantized(stored, weight, rows, columns, encoding)
            else:
                yield stored(rows, columns)
        self.count_as_read(weight)

    def floats(self, weight: Weight) -> Floats:
        values = np.empty(weight.shape, np.float32)
        order = self.order(weight)
        first_row = 0
        for row_chunk in self.row_chunks(weight):
            rows = row_chunk.values() if isinstance(row_chunk, Quantized) else widen(row_chunk)
            if order is not None:
                rows = rows[:, order.argsort()]
            values[first_row : first_row + len(rows)] = rows
            first_row += len(rows)
        return values

    def _read_quantized(
        self,
        stored: QuantizedMatrix,
        weight: Weight,
        rows: Array,
        columns: slice,
        encoding: Encoding,
    ) -> Array | Quantized:
        """Reads some rows, and converts them from the stored encoding to `encoding`."""
        codes, scales, zero_points = stored.read(rows, columns)
        scales = widen(scales)
        zero_points = np.broadcast_to(np.uint8(zero_points), scales.shape)

        group_index = self._scattered_group_index(weight)
        if group_index is None:
            group_index = np.arange(weight.stored_shape[1]) // stored.encoding.group
        elif encoding != DENSE:
            # Back ends need each group's inputs side by side.
            codes = codes[:, self.order(weight)]
            group_index = np.sort(group_index)

        # On the way to dense values, every input is a group of its own.
        group_size = 1 if encoding == DENSE else encoding.group
        stored_groups = group_index[columns][::group_size]
        row_chunk = Quantized(
            Encoding(stored.encoding.codec, group_size),
            codes,
            scales[:, stored_groups],
            zero_points[:, stored_groups],
            stored.tensor_scale,
        )
        return row_chunk.values() if encoding == DENSE else row_chunk

    def _scattered_group_index(self, weight: Weight) -> Array | None:
        """Returns each input's group, or None if the inputs of every group are neighbours."""
        if weight.name in self._in_natural_order:
            return None
        stored = self.stored(weight)
        if not isinstance(stored, QuantizedMatrix):
            return None
        group_index = stored.group_index()
        if group_index is None:
            self._in_natural_order.add(weight.name)
            return None
        in_order = np.arange(len(group_index)) // stored.encoding.group
        if np.array_equal(group_index, in_order):
            self._in_natural_order.add(weight.name)
            return None
        if not np.array_equal(np.sort(group_index), in_order):
            raise StartError(
                f"{weight.name}: its group index does not fit the config's group size."
            )
        if weight.columns and not stored.reordered:
            raise StartError(f"{weight.name} is in activation order, and the config denies that.")
        return group_index


def _chunked_row_numbers(weight: Weight) -> list[Array]:
    """Returns which rows of the stored tensor make up each row chunk."""
    numbers = row_numbers(weight)
    row_values = math.prod(weight.stored_shape[1:])
    chunk_rows = max(1, _ROW_CHUNK_VALUES // row_values // ROW_CHUNK_UNIT) * ROW_CHUNK_UNIT
    return np.split(numbers, range(chunk_rows, len(numbers), chunk_rows))
