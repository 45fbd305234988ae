"""The kernels that take each row by itself: embedding, RMSNorm and the elementwise ops."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.graph.ops import SWIGLU, ActivationKind, Glu
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2

PROGRAM_ELEMENTS = 1024  # how many elements one program takes
_WIDEST_NORM_FOR_4_WARPS = 2048


def elementwise_grid(tensor: Tensor) -> tuple[int]:
    """Returns the grid of a kernel that finds its share of the tensor with `program_elements`."""
    return (cdiv(tensor.numel(), PROGRAM_ELEMENTS),)


def vectors_per_program(width: int) -> int:
    """Returns how many vectors of this width one program takes, if it needs each one whole."""
    return max(1, PROGRAM_ELEMENTS // next_power_of_2(width))


def norm_warps(width: int) -> int:
    """Returns how many warps share the vectors of one program of a norm."""
    return 4 if width <= _WIDEST_NORM_FOR_4_WARPS else 8


@triton.jit
def program_elements(rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the rows, columns and mask of this program's BLOCK elements of [rows, WIDTH]."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = index // WIDTH
    return row, index % WIDTH, row < rows


@triton.jit
def sigmoid(x):
    """Computes the sigmoid in a form whose exponential cannot overflow."""
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1.0 + small)


@triton.jit
def _gelu_tanh(z):
    """Computes GELU's tanh approximation, with (1 + tanh(y)) / 2 written as sigmoid(2 * y)."""
    SQRT_2_OVER_PI: tl.constexpr = 0.7978845608028654
    return z * sigmoid(2.0 * (z + 0.044715 * z * z * z) * SQRT_2_OVER_PI)


@triton.jit(do_not_specialize=["rows", "first_token", "table_rows"])
def _embed(
    out,
    table,
    tokens,
    last_sampled,
    rows,
    first_token,
    table_rows,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Looks up each row's token. A token that another rank holds gives zeros.

    Grid: (blocks of `out`,)
    out: [rows, WIDTH]
    table: [table_rows, WIDTH], for the tokens from `first_token` on
    tokens: [rows], where -1 - i is a placeholder for last_sampled[i]
    last_sampled: [sequence]
    """
    row, column, mask = program_elements(rows, WIDTH, BLOCK)
    token = tl.load(tokens + row, mask, 0)
    is_placeholder = token < 0
    token = tl.where(is_placeholder, tl.load(last_sampled + (-1 - token), is_placeholder, 0), token)
    table_row = token - first_token
    in_table = mask & (table_row >= 0) & (table_row < table_rows)
    values = tl.load(table + table_row.to(tl.int64) * WIDTH + column, in_table, 0.0)
    tl.store(out + row * WIDTH + column, values, mask)


def embed(
    device: Device, table: Tensor, first_token: int, tokens: Tensor, last_sampled: Tensor
) -> Tensor:
    table_rows, width = table.shape
    out = device.empty(len(tokens), width)
    device.launch(
        _embed,
        elementwise_grid(out),
        out=out,
        table=table,
        tokens=tokens,
        last_sampled=last_sampled,
        rows=len(tokens),
        first_token=first_token,
        table_rows=table_rows,
        WIDTH=width,
        BLOCK=PROGRAM_ELEMENTS,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    out, x, weight, rows, eps, WIDTH: tl.constexpr, ROW_BLOCK: tl.constexpr, BLOCK: tl.constexpr
):
    """Applies RMSNorm to each row.

    Grid: (blocks of ROW_BLOCK rows,)
    out, x: [rows, WIDTH]
    weight: [WIDTH]
    """
    row = tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, mask, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values *= tl.load(weight + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), mask)


def rms_norm(device: Device, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    row_block = vectors_per_program(width)
    device.launch(
        _rms_norm,
        (cdiv(rows, row_block),),
        out=out,
        x=x,
        weight=weight,
        rows=rows,
        eps=float(eps),
        WIDTH=width,
        ROW_BLOCK=row_block,
        BLOCK=next_power_of_2(width),
        num_warps=norm_warps(width),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _swiglu(
    out,
    x,
    row_scales,
    biases,
    row_experts,
    rows,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Computes silu(gate) * up, or another `ops.Glu` of the two.

    Grid: (blocks of `out`,)
    out: [rows, WIDTH]
    x: [rows, gate | up, WIDTH]
    row_scales: [rows] or None. They multiply both gate and up first.
    biases: [expert, gate | up, WIDTH] or None. They are added after `row_scales`.
    row_experts: [rows]: whose biases each row gets, or -1. It is None if `biases` is.
    """
    row, column, mask = program_elements(rows, WIDTH, BLOCK)
    gate = tl.load(x + row * (2 * WIDTH) + column, mask, 0.0).to(tl.float32)
    up = tl.load(x + row * (2 * WIDTH) + WIDTH + column, mask, 0.0).to(tl.float32)
    if row_scales is not None:
        row_scale = tl.load(row_scales + row, mask, 0.0)
        gate *= row_scale
        up *= row_scale
    if biases is not None:
        expert = tl.load(row_experts + row, mask, -1)
        gate += tl.load(biases + expert * (2 * WIDTH) + column, expert >= 0, 0.0)
        up += tl.load(biases + expert * (2 * WIDTH) + WIDTH + column, expert >= 0, 0.0)

    if KIND == "silu":
        values = gate * sigmoid(gate) * up
    elif KIND == "gelu_tanh":
        values = _gelu_tanh(gate) * up
    else:
        tl.static_assert(KIND == "clamped", "there is no kernel for this gated linear unit")
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        values = gate * sigmoid(ALPHA * gate) * (up + 1.0)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), mask)


def swiglu(
    device: Device,
    x: Tensor,
    glu: Glu = SWIGLU,
    *,
    row_scales: Tensor | None = None,
    biases: Tensor | None = None,
    row_experts: Tensor | None = None,
) -> Tensor:
    rows = len(x)
    width = x.shape[1] // 2
    out = device.empty(rows, width)
    device.launch(
        _swiglu,
        elementwise_grid(out),
        out=out,
        x=x,
        row_scales=row_scales,
        biases=biases,
        row_experts=None if biases is None else row_experts,
        rows=rows,
        KIND=glu.kind,
        ALPHA=float(glu.alpha),
        LIMIT=float(glu.limit),
        WIDTH=width,
        BLOCK=PROGRAM_ELEMENTS,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _binary(out, x, y, rows, MULTIPLY: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Computes x * y, or x + y.

    Grid: (blocks of `out`,)
    out, x, y: [rows, WIDTH]
    """
    row, column, mask = program_elements(rows, WIDTH, BLOCK)
    index = row * WIDTH + column
    left = tl.load(x + index, mask, 0.0).to(tl.float32)
    right = tl.load(y + index, mask, 0.0).to(tl.float32)
    values = left * right if MULTIPLY else left + right
    tl.store(out + index, values.to(out.dtype.element_ty), mask)


def add(device: Device, x: Tensor, y: Tensor) -> Tensor:
    return _launch_binary(device, x, y, is_multiply=False)


def multiply(device: Device, x: Tensor, y: Tensor) -> Tensor:
    return _launch_binary(device, x, y, is_multiply=True)


def _launch_binary(device: Device, x: Tensor, y: Tensor, *, is_multiply: bool) -> Tensor:
    rows, width = x.shape
    # A float32 Linear's result stays in float32 until it meets one in the model's dtype.
    out = device.empty(rows, width, dtype=x.dtype if x.dtype == y.dtype else device.dtype)
    device.launch(
        _binary,
        elementwise_grid(out),
        out=out,
        x=x,
        y=y,
        rows=rows,
        MULTIPLY=is_multiply,
        WIDTH=width,
        BLOCK=PROGRAM_ELEMENTS,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _gate(out, x, gates, rows, GATE_WIDTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Computes x * sigmoid(gates).

    Grid: (blocks of `out`,)
    out, x: [rows, WIDTH]
    gates: [rows, GATE_WIDTH], which is WIDTH or 1
    """
    row, column, mask = program_elements(rows, WIDTH, BLOCK)
    index = row * WIDTH + column
    values = tl.load(x + index, mask, 0.0).to(tl.float32)
    logits = tl.load(gates + row * GATE_WIDTH + column % GATE_WIDTH, mask, 0.0).to(tl.float32)
    tl.store(out + index, (values * sigmoid(logits)).to(out.dtype.element_ty), mask)


def gate(device: Device, x: Tensor, gates: Tensor) -> Tensor:
    rows, width = x.shape
    out = device.empty(rows, width, dtype=x.dtype)
    device.launch(
        _gate,
        elementwise_grid(out),
        out=out,
        x=x,
        gates=gates,
        rows=rows,
        GATE_WIDTH=gates.shape[1],
        WIDTH=width,
        BLOCK=PROGRAM_ELEMENTS,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _scale(out, x, rows, factor, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Computes x * factor.

    Grid: (blocks of `out`,)
    out, x: [rows, WIDTH]
    """
    row, column, mask = program_elements(rows, WIDTH, BLOCK)
    index = row * WIDTH + column
    values = tl.load(x + index, mask, 0.0).to(tl.float32) * factor
    tl.store(out + index, values.to(out.dtype.element_ty), mask)


def scale(device: Device, x: Tensor, factor: float) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    device.launch(
        _scale,
        elementwise_grid(out),
        out=out,
        x=x,
        rows=rows,
        factor=float(factor),
        WIDTH=width,
        BLOCK=PROGRAM_ELEMENTS,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _soft_cap(out, x, rows, cap, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Computes cap * tanh(x / cap), to nearly the full precision of float32.

    Near zero, the exponential form of tanh subtracts nearly equal numbers. Its series serves there.

    Grid: (blocks of `out`,)
    out, x: [rows, WIDTH]
    """
    SERIES_REACH: tl.constexpr = 0.25  # Up to here, the terms that are left out are below 1e-8.
    row, column, mask = program_elements(rows, WIDTH, BLOCK)
    index = row * WIDTH + column
    values = tl.load(x + index, mask, 0.0).to(tl.float32)
    z = tl.abs(values) / cap
    z2 = z * z
    near_zero = values * (1.0 - z2 * (1 / 3 - z2 * (2 / 15 - z2 * (17 / 315 - z2 * (62 / 2835)))))
    small = tl.exp(-2.0 * z)
    far_from_zero = tl.where(values < 0, -cap, cap) * ((1.0 - small) / (1.0 + small))
    values = tl.where(z < SERIES_REACH, near_zero, far_from_zero)
    tl.store(out + index, values.to(out.dtype.element_ty), mask)


def soft_cap(device: Device, x: Tensor, cap: float) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    device.launch(
        _soft_cap,
        elementwise_grid(out),
        out=out,
        x=x,
        rows=rows,
        cap=float(cap),
        WIDTH=width,
        BLOCK=PROGRAM_ELEMENTS,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _activation(out, x, rows, KIND: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Applies one of `ops.ACTIVATION_KINDS` to each element.

    Triton's interpreter has no tanh, so it is written as tanh(z) = 2 * sigmoid(2 * z) - 1.

    Grid: (blocks of `out`,)
    out, x: [rows, WIDTH]
    """
    SQRT_HALF: tl.constexpr = 0.7071067811865476
    row, column, mask = program_elements(rows, WIDTH, BLOCK)
    index = row * WIDTH + column
    z = tl.load(x + index, mask, 0.0).to(tl.float32)
    if KIND == "silu":
        values = z * sigmoid(z)
    elif KIND == "gelu":
        values = 0.5 * z * (1.0 + tl.erf(z * SQRT_HALF))
    elif KIND == "gelu_tanh":
        values = _gelu_tanh(z)
    elif KIND == "tanh":
        values = 2.0 * sigmoid(2.0 * z) - 1.0
    else:
        tl.static_assert(KIND == "sigmoid", "there is no kernel for this activation")
        values = sigmoid(z)
    tl.store(out + index, values.to(out.dtype.element_ty), mask)


def activation(device: Device, x: Tensor, kind: ActivationKind) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    device.launch(
        _activation,
        elementwise_grid(out),
        out=out,
        x=x,
        rows=rows,
        KIND=kind,
        WIDTH=width,
        BLOCK=PROGRAM_ELEMENTS,
    )
    return out
