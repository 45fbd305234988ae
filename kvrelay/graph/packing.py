"""Where a matrix lies in a checkpoint's files, and how it is packed there.

With this, a back end can move the files' bytes as they are, and unpack them on its own device.
"""

from pathlib import Path
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from kvrelay.errors import StartError
from kvrelay.graph.floats import Array
from kvrelay.graph.ops import Weight
from kvrelay.graph.weights import WeightSource

WORD_BITS = 32


class Packing(NamedTuple):
    """How a stored tensor holds a table of [row, column].

    The table has a row for each of a matrix's outputs. It has a column for each input if it holds
    codes or dense values, and for each group if it holds scales or zero points.
    """

    transposed: bool = False  # whether the tensor is [column, row]
    # Several rows, or several columns, may share a word. The first has its lowest bits.
    words_span: Literal["rows", "columns"] | None = None
    bits: int = 8  # of an integer
    row_places: tuple[int, ...] | None = None  # where each of a word's rows lies, if not in order
    shared_rows: int = 1  # how many neighbouring rows are stored as one, as a block's scale is
    addend: int = 0  # This is added to each integer, and the sum is cut to `bits`.
    word_bits: int = WORD_BITS  # FP4 codes are stored two in a byte.
    # The table may be a part of a larger one, as an expert's up_proj is of its gate_up_proj. Its
    # row r is then the larger one's row first_row + r * row_step.
    first_row: int = 0
    row_step: int = 1

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1

    @property
    def rows_per_item(self) -> int:
        return self.word_bits // self.bits if self.words_span == "rows" else 1

    @property
    def columns_per_item(self) -> int:
        return self.word_bits // self.bits if self.words_span == "columns" else 1

    def row_positions(self, rows: Array) -> Array:
        """Returns where these rows are, once each word has been split from its lowest bits up."""
        rows = np.asarray(self.first_row + rows * self.row_step)
        if self.row_places is None:
            return rows if self.shared_rows == 1 else rows // self.shared_rows
        places = rows % self.rows_per_item
        return np.asarray(rows - places + np.take(self.row_places, places))


class FileTable(NamedTuple):
    """A stored tensor of two dimensions. A line is what one index of the first dimension holds."""

    path: Path
    start: int  # in the file, in bytes
    line_stride: int  # in bytes
    # As torch names it. Codes are "uint8", or "int32" if they share such words. Scales have a float
    # type, which may be "float8_e4m3fn" or "float8_e8m0fnu".
    dtype: str
    packing: Packing

    def of_rows(self, rows: range) -> "FileTable":
        """Returns the table that has only these of this whole table's rows."""
        packing = self.packing
        is_a_line_a_row = packing.rows_per_item == packing.shared_rows == 1
        if packing.transposed or not is_a_line_a_row:
            return self._replace(packing=packing._replace(first_row=rows.start, row_step=rows.step))
        # This way, a reader skips the lines in between.
        start = self.start + rows.start * self.line_stride
        return self._replace(start=start, line_stride=self.line_stride * rows.step)


class PackedMatrix(NamedTuple):
    """The tensors of a whole matrix."""

    codes: FileTable  # the values themselves, if the matrix is dense
    scales: FileTable | None = None
    zeros: FileTable | int = 0  # A number is the zero point of every group.
    group: int = 0  # how many inputs share a stored scale
    tensor_scale: float = 1.0  # as in `Quantized`

    def of_rows(self, rows: range) -> "PackedMatrix":
        """Returns the matrix that has only these of this whole matrix's rows."""
        return self._replace(
            codes=self.codes.of_rows(rows),
            scales=self.scales.of_rows(rows) if self.scales else None,
            zeros=self.zeros if isinstance(self.zeros, int) else self.zeros.of_rows(rows),
        )


@runtime_checkable
class PackedSource(WeightSource, Protocol):
    """A source whose files a back end may read itself, in place of `row_chunks`."""

    def packed(self, weight: Weight) -> PackedMatrix | None:
        """Returns the matrix that this weight is a part of, or None if it has to be converted.

        Its codes are in the inputs' natural order. `order` says how row chunks permute them.
        """

    def count_as_read(self, weight: Weight) -> None:
        """Counts a weight that the back end has read itself, for the reports of progress."""


def row_numbers(weight: Weight) -> Array:
    """Returns the rows of the stored tensor that a weight has, in the weight's order."""
    row_ranges = weight.rows or [range(weight.stored_shape[0])]
    return np.concatenate([np.arange(rows.start, rows.stop, rows.step) for rows in row_ranges])


def file_shrank(path: Path) -> StartError:
    return StartError(
        f"{path} was truncated while the weights were being read. Download it again, and do not "
        "change a model's files while a worker starts."
    )


def file_unreadable(path: Path, error: OSError) -> StartError:
    return StartError(f"The weights in {path} cannot be read: {error.strerror}.")
