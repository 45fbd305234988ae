"""What all formats have in common: the tensors that they expect, and the reading of tables."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvrelay.errors import StartError
from kvrelay.graph.floats import E8M0_LEVELS, FP8_LEVELS, Array
from kvrelay.graph.packing import WORD_BITS, FileTable, PackedMatrix, Packing
from kvrelay.graph.weights import Encoding
from kvrelay.models.loader.quantized import QuantizedMatrix, QuantizedRows
from kvrelay.models.loader.scheme import Rule, Scheme
from kvrelay.models.loader.tensors import Tensor


class _ByteScale(NamedTuple):
    """A float type of one byte, in which scales may be stored."""

    torch_name: str
    levels: Array
    nan_code: int  # The codes above it, if there are any, are negative numbers.


_E8M0 = _ByteScale("float8_e8m0fnu", E8M0_LEVELS, nan_code=0xFF)
_BYTE_SCALES = {
    "F8_E4M3": _ByteScale("float8_e4m3fn", FP8_LEVELS, nan_code=0x7F),
    "F8_E8M0": _E8M0,
    "U8": _E8M0,  # Most quantizers label E8M0 as plain bytes.
}


class ExpectedTensor(NamedTuple):
    shape: tuple[int, ...] | None  # None allows any.
    dtypes: tuple[str, ...]
    required: bool = True
    must_be_zero: bool = False  # The format does not read it, so any other value would be lost.


@dataclass(frozen=True)
class MatrixFormat(QuantizedMatrix):
    """One module's matrix, of `outputs` by `inputs` values, read in one format.

    A suffix is what follows the module's name in the name of one of its tensors.
    """

    tensors: Mapping[str, Tensor]  # the whole checkpoint's
    module: str
    outputs: int
    inputs: int
    scheme: Scheme
    rule: Rule

    @abstractmethod
    def expected(self) -> dict[str, ExpectedTensor]:
        """Returns the tensors that this format has, by their suffixes."""

    def expected_by_name(self) -> dict[str, ExpectedTensor]:
        return {f"{self.module}.{suffix}": tensor for suffix, tensor in self.expected().items()}

    @property
    def encoding(self) -> Encoding:  # type: ignore[override]
        return self.rule.encoding(self.inputs)

    @property
    def reordered(self) -> bool:  # type: ignore[override]
        return self.scheme.reordered

    @property
    def _groups(self) -> int:
        return self.encoding.groups(self.inputs)

    @property
    def _codes_per_word(self) -> int:
        return WORD_BITS // self.rule.codec.bits

    def _words_for(self, codes: int) -> int:
        return ceil_div(codes, self._codes_per_word)

    def _tensor(self, suffix: str) -> Tensor:
        return self.tensors[f"{self.module}.{suffix}"]

    def _has(self, suffix: str) -> bool:
        return f"{self.module}.{suffix}" in self.tensors

    def _open(self, suffix: str) -> Array:
        return self._tensor(suffix).open()

    def _damaged(self, suffix: str, problem: str) -> StartError:
        return StartError(
            f"{self.module}.{suffix} in {self._tensor(suffix).path} {problem}. Download the model "
            "again. If you quantized it yourself, check that its calibration did not overflow."
        )


class Table(NamedTuple):
    suffix: str
    packing: Packing


class Tables(NamedTuple):
    codes: Table
    scales: Table
    zeros: Table | int  # A number is the zero point of every group.


class TabularFormat(MatrixFormat):
    """A format that only says how its tables are packed. The host or a device can unpack them."""

    @abstractmethod
    def _tables(self) -> Tables: ...

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        codes, scales, zeros = self._tables()
        inputs = range(self.inputs)[columns]
        groups = range(self._groups)
        stored_scales = self._unpack(scales, rows, groups)
        if byte_scale := self._byte_scale(scales):
            self._check_scale_codes(scales, stored_scales)
            stored_scales = byte_scale.levels.take(stored_scales)
        return QuantizedRows(
            codes=self._unpack(codes, rows, inputs),
            scales=stored_scales,
            zero_points=zeros if isinstance(zeros, int) else self._unpack(zeros, rows, groups),
        )

    def packed(self) -> PackedMatrix:
        codes, scales, zeros = self._tables()
        scale_table = self._locate(scales)
        if byte_scale := self._byte_scale(scales):
            self._check_scale_codes(scales, self._open(scales.suffix))
            scale_table = scale_table._replace(dtype=byte_scale.torch_name)
        return PackedMatrix(
            codes=self._locate(codes),
            scales=scale_table,
            zeros=zeros if isinstance(zeros, int) else self._locate(zeros),
            group=self.encoding.group,
            tensor_scale=self.tensor_scale,
        )

    def _byte_scale(self, scales: Table) -> _ByteScale | None:
        return _BYTE_SCALES.get(self._tensor(scales.suffix).dtype)

    def _check_scale_codes(self, scales: Table, codes: Array) -> None:
        if codes.max() >= _BYTE_SCALES[self._tensor(scales.suffix).dtype].nan_code:
            raise self._damaged(scales.suffix, "has scales that are NaN or negative")

    def _unpack(self, table: Table, rows: Array, columns: range) -> Array:
        return _unpack(self._open(table.suffix), table.packing, rows, columns)

    def _locate(self, table: Table) -> FileTable:
        return self._tensor(table.suffix).as_table(table.packing)


def _unpack(stored: Array, packing: Packing, rows: Array, columns: range) -> Array:
    """Returns some of a table as [row, column], with an integer in each byte."""
    if stored.ndim != 2:  # Scales may leave out dimensions of 1, or have more of them.
        stored = stored.reshape(len(stored) if stored.ndim else 1, -1)
    if packing.transposed:
        stored = stored.T
    row_items = packing.row_positions(rows)
    if packing.words_span == "rows":
        row_items, places = np.divmod(row_items, packing.rows_per_item)
    first_item, skipped_columns = divmod(columns.start, packing.columns_per_item)
    end_item = ceil_div(columns.stop, packing.columns_per_item)
    values: Array = stored[row_items, first_item:end_item]  # a copy, so it may be changed

    if packing.words_span == "rows":
        words = values.view(np.uint32)
        words >>= (places * packing.bits).astype(np.uint32)[:, None]
        values = words.astype(np.uint8)
        values &= packing.mask
    elif packing.words_span == "columns":
        values = np.ascontiguousarray(values).view(np.uint8)
        if packing.bits == 4:
            values = np.stack([values & packing.mask, values >> 4], axis=-1).reshape(len(rows), -1)
        values = values[:, skipped_columns : skipped_columns + len(columns)]

    if packing.addend:
        values = values.view(np.uint8)
        values += np.uint8(packing.addend)
        if packing.bits == 4:
            values &= packing.mask
    return values


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
