"""The ops that cut rows into runs of columns: Concat, and the norms of sharded vectors."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.weights import norm_weight
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.rowwise import norm_warps, vectors_per_program
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2
from kvrelay.kernels.cuda.weights import DeviceWeights


def concat(device: Device, parts: Sequence[tuple[Tensor, range]]) -> Tensor:
    """Copies runs of columns side by side. The result is float32 only if all of them are."""
    runs = [x[:, columns.start : columns.stop] for x, columns in parts]
    if len({run.dtype for run in runs}) > 1:
        runs = [run.to(device.dtype) for run in runs]
    return torch.cat(runs, dim=1)


@triton.jit(do_not_specialize=["rows"])
def _sum_squares(
    out,
    x,
    rows,
    EDGES: tl.constexpr,
    SECTIONS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Sums the squares of each section. Section i is from column EDGES[i] up to EDGES[i + 1].

    Grid: (blocks of ROW_BLOCK rows,)
    out: [rows, SECTIONS], in float32
    x: [rows, WIDTH]
    """
    row = tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < EDGES[SECTIONS])
    values = tl.load(x + row * WIDTH + column, mask, 0.0).to(tl.float32)
    squares = values * values
    for section in tl.static_range(SECTIONS):
        is_inside = (column >= EDGES[section]) & (column < EDGES[section + 1])
        total = tl.sum(tl.where(is_inside, squares, 0.0), 1)[:, None]
        tl.store(out + row * SECTIONS + section, total, row < rows)


def sum_squares(device: Device, x: Tensor, sections: Sequence[int]) -> Tensor:
    rows, width = x.shape
    edges = _edges(sections)
    out = device.empty(rows, len(sections), dtype=torch.float32)
    row_block = vectors_per_program(edges[-1])
    device.launch(
        _sum_squares,
        (cdiv(rows, row_block),),
        out=out,
        x=x,
        rows=rows,
        EDGES=edges,
        SECTIONS=len(sections),
        WIDTH=width,
        ROW_BLOCK=row_block,
        BLOCK=next_power_of_2(edges[-1]),
        num_warps=norm_warps(edges[-1]),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _section_norm(
    out,
    x,
    sums,
    weight,
    eps,
    rows,
    EDGES: tl.constexpr,
    SECTIONS: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Applies RMSNorm to each section, and copies the columns after the last one.

    Grid: (blocks of ROW_BLOCK rows,)
    out, x: [rows, WIDTH]
    sums: [rows, SECTIONS]: the sums of squares, over all RANKS ranks
    weight: [EDGES[SECTIONS]]: the sections' weights, side by side
    eps: [SECTIONS]
    """
    row = tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, mask, 0.0).to(tl.float32)
    for section in tl.static_range(SECTIONS):
        total = tl.load(sums + row * SECTIONS + section, row < rows, 0.0).to(tl.float32)
        mean_square = total / (RANKS * (EDGES[section + 1] - EDGES[section]))
        factor = tl.rsqrt(mean_square + tl.load(eps + section))
        is_inside = (column >= EDGES[section]) & (column < EDGES[section + 1])
        values = tl.where(is_inside, values * factor, values)
    values *= tl.load(weight + column, column < EDGES[SECTIONS], 1.0)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), mask)


class SectionNorm:
    """Norms the sections of each row, given the sums of their squares over all ranks."""

    def __init__(self, node: ops.SectionNorm, loader: DeviceWeights) -> None:
        self._device = loader.device
        self._edges = _edges(node.sections)
        self._ranks = node.ranks
        weights = [
            norm_weight(loader.source, norm, width)
            for norm, width in zip(node.norms, node.sections, strict=True)
        ]
        self._weight = self._device.constant(np.concatenate(weights))
        self._eps = self._device.constant(np.array([norm.eps for norm in node.norms], np.float32))

    def __call__(self, x: Tensor, sums: Tensor) -> Tensor:
        rows, width = x.shape
        out = torch.empty_like(x)
        row_block = vectors_per_program(width)
        self._device.launch(
            _section_norm,
            (cdiv(rows, row_block),),
            out=out,
            x=x,
            sums=sums,
            weight=self._weight,
            eps=self._eps,
            rows=rows,
            EDGES=self._edges,
            SECTIONS=len(self._eps),
            RANKS=self._ranks,
            WIDTH=width,
            ROW_BLOCK=row_block,
            BLOCK=next_power_of_2(width),
            num_warps=norm_warps(width),
        )
        return out


def _edges(sections: Sequence[int]) -> tuple[int, ...]:
    """Returns each section's first column, and then the end of the last section."""
    return tuple(itertools.accumulate(sections, initial=0))
