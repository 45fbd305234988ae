"""Cuts stored weights into the rows and columns that a graph asks for."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt

from kvrelay.errors import StartError
from kvrelay.graph.floats import Array, Floats, widen
from kvrelay.graph.ops import Attention, KvScales, LatentAttention, Weight
from kvrelay.graph.weights import DENSE, GROUP_UNIT, ROW_CHUNK_UNIT, Encoding, Quantized
from kvrelay.models.loader.quantized import QuantizedMatrix, ReadRows
from kvrelay.models.registry import Model
from kvrelay.models.shard import Shard

_ROW_CHUNK_WEIGHTS = 1 << 18  # so that the copies made on the way stay in the cache


class WeightLoader(ABC):
    """A `WeightSource`. `progress` hears what share of the model has been read."""

    def __init__(self, model: Model) -> None:
        self.progress: Callable[[float], None] = lambda _: None
        self.remarks = list(model.remarks)  # on what is odd, and still loads
        self._model, self._read = model, 0

    @abstractmethod
    def stored(self, weight: Weight) -> QuantizedMatrix | ReadRows: ...

    @abstractmethod
    def digest_share(self, part: int = 0, parts: int = 1) -> int:
        """The sum of all parts identifies the weights."""

    @property
    def dtype(self) -> str | None:
        """The type that the model was saved in, if that is known."""
        return self._model.dtype

    def kv_scales(self, where: KvScales) -> Floats:
        return np.ones((len(where.heads), 2), np.float32)

    def all_kv_scales(self) -> Floats:
        """Of every layer and head, on any rank. Raises StartError if they cannot be used."""
        if (scheme := self._model.scheme) and scheme.kv_format not in (None, "fp8"):
            raise StartError(
                f"--kv-cache-dtype fp8: this checkpoint's KV scales are for {scheme.kv_format}. "
                "Leave the flag out."
            )
        nodes = self._model.on_rank(Shard(sketch=True)).graph.nodes
        layers = [node for node in nodes if isinstance(node, Attention | LatentAttention)]
        return np.concatenate([self.kv_scales(n.kv_scales) for n in layers if n.kv_scales])

    def encoding(self, weight: Weight) -> Encoding:
        stored = self.stored(weight)
        if weight.float32 or not isinstance(stored, QuantizedMatrix):
            return DENSE
        columns, group = weight.columns or range(weight.stored_shape[1]), stored.encoding.group
        if weight.columns and stored.reordered:
            return DENSE  # what is left of each group has its own size
        if columns.start // group == (columns.stop - 1) // group:
            return Encoding(stored.encoding.codec, len(columns))
        group = math.gcd(group, columns.start)
        return (
            DENSE
            if group % GROUP_UNIT
            else Encoding(stored.encoding.codec, group, stored.reordered)
        )

    def order(self, weight: Weight) -> npt.NDArray[np.int32] | None:
        groups = None if self.encoding(weight) == DENSE else self._groups_of_inputs(weight)
        return None if groups is None else np.argsort(groups, kind="stable").astype(np.int32)

    def row_chunks(self, weight: Weight) -> Iterator[Array | Quantized]:
        stored, encoding = self.stored(weight), self.encoding(weight)
        numbers = np.concatenate(
            [np.arange(r.start, r.stop, r.step) for r in weight.rows or [range(weight.shape[0])]]
        )
        columns = (
            slice(weight.columns.start, weight.columns.stop) if weight.columns else slice(None)
        )
        width = math.prod(weight.stored_shape[1:])
        step = max(1, _ROW_CHUNK_WEIGHTS // width // ROW_CHUNK_UNIT) * ROW_CHUNK_UNIT
        for rows in np.split(numbers, range(step, len(numbers), step)):
            if isinstance(stored, QuantizedMatrix):
                yield self._cut(stored, weight, rows, columns, encoding)
            else:
                yield stored(rows, columns)
        self._read += math.prod(weight.shape)
        self.progress(min(1.0, self._read / self._model.graph.parameters))

    def floats(self, weight: Weight) -> Floats:
        values, row = np.empty(weight.shape, np.float32), 0
        order = self.order(weight)
        for row_chunk in self.row_chunks(weight):
            part = row_chunk.values() if isinstance(row_chunk, Quantized) else widen(row_chunk)
            values[row : row + len(part)] = part if order is None else part[:, order.argsort()]
            row += len(part)
        return values

    def _cut(
        self,
        stored: QuantizedMatrix,
        weight: Weight,
        rows: Array,
        columns: slice,
        encoding: Encoding,
    ) -> Array | Quantized:
        codes, scales, zeros = stored.read(rows, columns)
        scales, zeros = widen(scales), np.broadcast_to(np.uint8(zeros), scales.shape)
        groups = self._groups_of_inputs(weight)
        if groups is None:
            groups = np.arange(weight.stored_shape[1]) // stored.encoding.group
        elif encoding != DENSE:
            codes, groups = codes[:, self.order(weight)], np.sort(groups)
        kept = groups[columns][:: encoding.group or 1]
        cut = Encoding(stored.encoding.codec, encoding.group or 1)
        row_chunk = Quantized(cut, codes, scales[:, kept], zeros[:, kept])
        return row_chunk.values() if encoding == DENSE else row_chunk

    def _groups_of_inputs(self, weight: Weight) -> Array | None:
        """None if every group is a run of neighbours."""
        stored = self.stored(weight)
        if not isinstance(stored, QuantizedMatrix) or (groups := stored.groups_of_inputs()) is None:
            return None
        in_runs = np.arange(len(groups)) // stored.encoding.group
        if np.array_equal(groups, in_runs):
            return None
        if not np.array_equal(np.sort(groups), in_runs):
            raise StartError(
                f"{weight.name}: its group index does not fit the config's group size."
            )
        if weight.columns and not stored.reordered:
            raise StartError(f"{weight.name} is in activation order, and the config denies that.")
        return groups
