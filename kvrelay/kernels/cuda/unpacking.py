"""Fills stacked weights from a checkpoint's bytes, which the device unpacks a batch at a time.

A batch is the same rows of several matrices that are packed alike, or some rows of a large one.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph.floats import Array
from kvrelay.graph.ops import Weight
from kvrelay.graph.packing import FileTable, PackedMatrix, PackedSource, row_numbers
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.file_reader import BUFFER_BYTES, FileReader, Read
from kvrelay.kernels.cuda.stacked import StackedWeights, write_dense, write_quantized

_ALIGNMENT = 256  # of each table in a buffer, so that it can be viewed as any type
_MAX_SKIPPED_ROWS = 256  # A weight's rows that lie further apart are read separately.


class PlacedWeight(NamedTuple):
    """A weight, where it comes from, and where it goes in a stack."""

    weight: Weight
    packed: PackedMatrix
    matrix: int
    first_row: int


class _Span(NamedTuple):
    """The stored items that hold some of a table's rows, or some of its columns."""

    items: range
    picks: slice | Array  # of the values that those items unpack to

    @classmethod
    def of(cls, positions: Array, per_item: int) -> "_Span":
        items = range(int(positions.min()) // per_item, int(positions.max()) // per_item + 1)
        picks = positions - items.start * per_item
        are_consecutive = (np.diff(picks) == 1).all()
        if are_consecutive:
            return cls(items, slice(int(picks[0]), int(picks[-1]) + 1))
        return cls(items, picks)


class _TableWindow:
    """Some rows and columns of any table that is stored like the given one."""

    def __init__(self, table: FileTable, rows: Array, columns: Array) -> None:
        packing = table.packing
        self._packing = packing
        self._dtype: torch.dtype = getattr(torch, table.dtype)
        self._rows = _Span.of(packing.row_positions(rows), packing.rows_per_item)
        self._columns = _Span.of(columns, packing.columns_per_item)
        self._lines = self._columns.items if packing.transposed else self._rows.items
        self._items = self._rows.items if packing.transposed else self._columns.items  # of a line
        self._line_bytes = len(self._items) * self._dtype.itemsize
        self.size_bytes = len(self._lines) * self._line_bytes

    def read(self, table: FileTable, target: int) -> Read:
        first_line = table.start + self._lines.start * table.line_stride
        return Read(
            path=table.path,
            start=first_line + self._items.start * self._dtype.itemsize,
            lines=len(self._lines),
            line_bytes=self._line_bytes,
            line_stride=table.line_stride,
            target=target,
        )

    def unpack(self, device: Device, stored: Tensor) -> Tensor:
        """Turns the bytes of several tables into [table, row, column], an integer in each byte."""
        packing = self._packing
        if packing.words_span is None:
            stored = stored.view(self._dtype)
        elif packing.bits == 4:
            stored = torch.stack([stored & packing.mask, stored >> 4], dim=-1)
        values_per_item = packing.rows_per_item * packing.columns_per_item
        values = stored.view(-1, len(self._lines), len(self._items), values_per_item)

        # This makes it [table, row's item, column's item, place in the item].
        if packing.transposed:
            values = values.transpose(1, 2)
        if packing.words_span == "rows":
            values = values.transpose(2, 3).flatten(1, 2)
        else:
            values = values.flatten(2)

        values = _pick(device, values, 1, self._rows.picks)
        values = _pick(device, values, 2, self._columns.picks)
        return (values + packing.addend) & packing.mask if packing.addend else values


def _pick(device: Device, values: Tensor, dim: int, picks: slice | Array) -> Tensor:
    if isinstance(picks, slice):
        return values.narrow(dim, picks.start, picks.stop - picks.start)
    return values.index_select(dim, device.upload(picks))


class _Window:
    """Some rows of a weight, in each table of its matrix."""

    def __init__(self, placed: PlacedWeight, group: int, rows: Array, first_row: int) -> None:
        """`rows` are the stored matrix's. `group` and `first_row` are the stack's."""
        self.rows = rows
        self.first_row = first_row
        weight = placed.weight
        columns = weight.columns or range(weight.stored_shape[1])
        inputs = np.arange(columns.start, columns.stop)
        codes, *by_group = _tables(placed.packed)
        self.tables = [_TableWindow(codes, rows, inputs)]
        for table in by_group:
            stored_groups = inputs[::group] // placed.packed.group
            self.tables.append(_TableWindow(table, rows, stored_groups))
        self.size_bytes = sum(_aligned(table.size_bytes) for table in self.tables)


@dataclass(frozen=True)
class _Batch:
    """One window of consecutive matrices. The buffer has all their codes, then all their scales."""

    window: _Window
    weights: Sequence[PlacedWeight]
    ends_weights: bool  # whether the window has their last rows

    @property
    def size_bytes(self) -> int:
        return self.window.size_bytes * len(self.weights)

    @cached_property
    def regions(self) -> list[slice]:
        """The part of the buffer that each of the window's tables has."""
        regions = []
        start = 0
        for table in self.window.tables:
            size_bytes = table.size_bytes * len(self.weights)
            regions.append(slice(start, start + size_bytes))
            start += _aligned(size_bytes)
        return regions

    @property
    def reads(self) -> list[Read]:
        reads = []
        for number, placed in enumerate(self.weights):
            parts = zip(_tables(placed.packed), self.window.tables, self.regions, strict=True)
            for table, window, region in parts:
                reads.append(window.read(table, region.start + number * window.size_bytes))
        return reads


class Unpacker:
    """Loads weights in host and device memory that is bounded by the size of a buffer."""

    def __init__(
        self, device: Device, source: PackedSource, buffer_bytes: int = BUFFER_BYTES
    ) -> None:
        self._device = device
        self.source = source
        self._reader = FileReader(device, buffer_bytes)

    def load(self, stacked: StackedWeights, weights: Sequence[PlacedWeight]) -> None:
        batches = self._batches(weights, stacked.encoding.group)
        with closing(self._reader.stream(batches)) as stream:
            for batch, stored in stream:
                self._write(stacked, batch, stored)
                if batch.ends_weights:
                    for placed in batch.weights:
                        self.source.count_as_read(placed.weight)

    def _batches(self, weights: Sequence[PlacedWeight], group: int) -> Iterator[_Batch]:
        for alike in _runs_of_alike(weights):
            windows = list(self._windows(alike[0], group))
            for window in windows:
                count = self._reader.buffer_bytes // window.size_bytes
                for first in range(0, len(alike), count):
                    yield _Batch(window, alike[first : first + count], window is windows[-1])

    def _windows(self, placed: PlacedWeight, group: int) -> Iterator[_Window]:
        """Cuts a weight's rows into windows that each fit a buffer."""
        buffer_bytes = self._reader.buffer_bytes

        def fitting(parts: list[Array], first_row: int) -> Iterator[_Window]:
            for rows in parts:
                window = _Window(placed, group, rows, first_row)
                if window.size_bytes <= buffer_bytes:
                    yield window
                else:
                    assert len(rows) > 1, "A buffer is much larger than any model's row."
                    count = min(len(rows), window.size_bytes // buffer_bytes + 1)
                    yield from fitting(np.array_split(rows, count), first_row)
                first_row += len(rows)

        rows = row_numbers(placed.weight)
        jumps = np.flatnonzero(np.abs(np.diff(rows)) > _MAX_SKIPPED_ROWS)
        return fitting(np.split(rows, jumps + 1), placed.first_row)

    def _write(self, stacked: StackedWeights, batch: _Batch, stored: Tensor) -> None:
        window = batch.window
        first = batch.weights[0]
        matrices = slice(first.matrix, first.matrix + len(batch.weights))
        rows = slice(window.first_row, window.first_row + len(window.rows))
        codes, *by_group = (
            table.unpack(self._device, stored[region])
            for table, region in zip(window.tables, batch.regions, strict=True)
        )
        if not by_group:
            write_dense(stacked, matrices, rows, codes)
            return

        scales = by_group[0].float()
        if isinstance(first.packed.zeros, int):
            zeros = codes.new_full(scales.shape, first.packed.zeros)
        else:
            zeros = by_group[1]
        codes = self._in_stack_order(codes, batch.weights)
        tensor_scales = [placed.packed.tensor_scale for placed in batch.weights]
        write_quantized(
            stacked,
            matrices,
            rows,
            codes.contiguous(),
            scales.contiguous(),
            zeros.contiguous(),
            tensor_scales=self._device.upload(np.array(tensor_scales, np.float32)),
        )

    def _in_stack_order(self, codes: Tensor, weights: Sequence[PlacedWeight]) -> Tensor:
        """Puts each group's inputs side by side. A stack's matrices all need that, or none does."""
        orders = [self.source.order(placed.weight) for placed in weights]
        given = [order for order in orders if order is not None]
        if not given:
            return codes
        inputs = self._device.upload(np.stack(given, dtype=np.int64))
        return codes.gather(2, inputs[:, None].expand_as(codes))


def _runs_of_alike(weights: Sequence[PlacedWeight]) -> Iterator[list[PlacedWeight]]:
    """Yields weights that are cut and packed alike, and fill the same rows of adjacent matrices."""

    def likeness(numbered: tuple[int, PlacedWeight]) -> Hashable:
        number, (weight, packed, matrix, first_row) = numbered
        cut = (weight.stored_shape, weight.rows, weight.columns)
        formats = tuple((table.dtype, table.packing) for table in _tables(packed))
        common_zero = packed.zeros if isinstance(packed.zeros, int) else None
        # Along adjacent matrices, the difference of the last two stays the same.
        return cut, formats, common_zero, packed.group, first_row, matrix - number

    by_row = sorted(weights, key=lambda placed: (placed.first_row, placed.matrix))
    for _, run in itertools.groupby(enumerate(by_row), likeness):
        yield [placed for _, placed in run]


def _tables(packed: PackedMatrix) -> list[FileTable]:
    parts = (packed.codes, packed.scales, packed.zeros)
    return [part for part in parts if isinstance(part, FileTable)]


def _aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _ALIGNMENT
