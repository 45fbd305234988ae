"""Makes `tl.dot` in Triton's interpreter treat every row and column alike, as tensor cores do.

The interpreter calls NumPy's BLAS, whose order of summing depends on a tile's shape and on a row's
place in it. That would hide whether the kernels themselves keep a token's bits.
"""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from kvrelay.graph.floats import FP8_LEVELS, Array


def sum_dots_in_order() -> None:
    InterpreterBuilder.create_dot = _dot_in_order


def _dot_in_order(builder: Any, left: Any, right: Any, sums: Any, *options: object) -> Any:
    # Unlike matmul, einsum adds the products one by one. In float64 each product is exact.
    products = np.einsum("...ik,...kj->...ij", _as_float64(left), _as_float64(right))
    return TensorHandle((products + sums.data).astype(sums.data.dtype), sums.dtype.scalar)


def _as_float64(operand: Any) -> Array:
    is_fp8 = operand.dtype == tl.float8e4nv  # The interpreter holds these as their codes.
    values = FP8_LEVELS[operand.data] if is_fp8 else operand.data
    return np.ascontiguousarray(values, np.float64)
