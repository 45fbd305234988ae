"""The kernels that take each row by itself: embedding, RMSNorm and SwiGLU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2

ELEMENTS = 1024  # that one program takes


@triton.jit
def elements(rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """This program's part of [rows, WIDTH]: each element's row and column, and whether it is in."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = index // WIDTH
    return row, index % WIDTH, row < rows


@triton.jit
def sigmoid(x):
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1.0 + small)


@triton.jit(do_not_specialize=["rows", "first", "held"])
def _embed(out, table, tokens, drawn, rows, first, held, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, column, inside = elements(rows, WIDTH, BLOCK)
    token = tl.load(tokens + row, inside, 0)
    token = tl.where(token < 0, tl.load(drawn + (-1 - token), token < 0, 0), token) - first
    here = inside & (token >= 0) & (token < held)
    values = tl.load(table + token.to(tl.int64) * WIDTH + column, here, 0.0)
    tl.store(out + row * WIDTH + column, values, inside)


def embed(device: Device, table: Tensor, first: int, tokens: Tensor, drawn: Tensor) -> Tensor:
    """`table` holds the rows of the tokens from `first` on."""
    held, width = table.shape
    out = device.empty(len(tokens), width)
    arguments = (out, table, tokens, drawn, len(tokens), first, held)
    device.launch(_embed, (cdiv(out.numel(), ELEMENTS),), *arguments, width, ELEMENTS)
    return out


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    out, x, weight, rows, eps, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values *= tl.load(weight + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), inside)


def rms_norm(device: Device, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, (rows, width) = torch.empty_like(x), x.shape
    each = max(1, ELEMENTS // next_power_of_2(width))
    arguments = (out, x, weight, rows, float(eps), width, each, next_power_of_2(width))
    device.launch(_rms_norm, (cdiv(rows, each),), *arguments, num_warps=4 + 4 * (width > 2048))
    return out


@triton.jit(do_not_specialize=["rows"])
def _swiglu(out, x, factors, rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, column, inside = elements(rows, WIDTH, BLOCK)
    gate = tl.load(x + row * (2 * WIDTH) + column, inside, 0.0).to(tl.float32)
    up = tl.load(x + row * (2 * WIDTH) + WIDTH + column, inside, 0.0).to(tl.float32)
    if factors is not None:
        factor = tl.load(factors + row, inside, 0.0)
        gate *= factor
        up *= factor
    values = gate * sigmoid(gate) * up
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), inside)


def swiglu(device: Device, x: Tensor, factors: Tensor | None = None) -> Tensor:
    """x is [gate | up]. Each row is multiplied by its factor first."""
    out = device.empty(len(x), x.shape[1] // 2)
    grid = (cdiv(out.numel(), ELEMENTS),)
    device.launch(_swiglu, grid, out, x, factors, len(x), out.shape[1], ELEMENTS)
    return out
