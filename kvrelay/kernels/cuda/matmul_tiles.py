"""How a matmul is divided among programs: its tiles, which change no bit, and its splits.

In every tile of 16-bit or FP8 operands, four warps share at least 64 outputs. That makes Triton
use one kind of tensor core instruction for all of them: wgmma on sm_90 and tcgen05 on sm_100.
"""

import functools
from enum import Enum

from kvrelay.kernels.cuda.tiles import TileConfig, cdiv


class Operands(Enum):
    """What a program multiplies, which decides what it needs of registers and shared memory."""

    DENSE = "dense"
    FLOAT32 = "float32"  # a float32 matrix in a 16-bit model, such as a router's
    CHECKING = "checking"  # any matrix of a float32 model, which does without the tensor cores
    W8A8 = "w8a8"
    FAST_CODES = "fast codes"  # dequantized by PTX
    PLAIN_CODES = "plain codes"


# The most rows of each class but the last. A class's tiles are tuned together.
ROW_CLASSES = (16, 128, 512)
# These have wgmma or tcgen05, and 227 KiB of shared memory. All others' tiles fit in 99 KiB.
ARCHS_WITH_WIDE_MMA = (90, 100)
_MIN_SPLIT_INPUTS = 512
_MAX_SPLITS = 16
# How many sums one row should have, over all splits. Half of an H100's SMs are meant to draw its
# bandwidth where the tensor cores read the weights as they are. Dequantizing needs all of them.
_STREAMING_SUMS = 64 * 64  # programs, times the outputs of each
_DEQUANTIZING_SUMS = 256 * 128

# For each class of rows, the candidates as (rows, outputs, warps, stages).
_Table = tuple[list[tuple[int, int, int, int]], ...]

_LARGE_MEMORY: dict[Operands, _Table] = {
    Operands.DENSE: (
        [(16, 64, 4, 8), (16, 128, 4, 5)],
        [(64, 64, 4, 6), (32, 64, 4, 8), (64, 128, 4, 4)],
        [(64, 128, 4, 4), (128, 128, 8, 4)],
        [(256, 128, 8, 4), (128, 128, 8, 3)],
    ),
    Operands.W8A8: (
        [(16, 64, 4, 8), (16, 128, 4, 5)],
        [(64, 64, 4, 6), (32, 64, 4, 8)],
        [(64, 128, 8, 4), (128, 128, 8, 4)],
        [(128, 128, 8, 4), (64, 128, 8, 4)],
    ),
    Operands.FAST_CODES: (
        [(16, 128, 4, 4), (16, 64, 4, 5)],
        [(64, 128, 8, 4), (32, 128, 4, 4)],
        [(64, 128, 8, 4), (128, 128, 8, 3)],
        [(128, 128, 8, 3), (64, 128, 8, 4)],
    ),
}
_SMALL_MEMORY: dict[Operands, _Table] = {
    Operands.DENSE: (
        [(16, 64, 4, 6), (16, 128, 4, 4)],
        [(64, 64, 4, 4), (32, 64, 4, 6)],
        [(64, 128, 4, 4), (128, 128, 8, 3)],
        [(128, 128, 8, 3), (64, 128, 4, 4)],
    ),
    Operands.W8A8: (
        [(16, 64, 4, 6), (16, 128, 4, 4)],
        [(64, 64, 4, 4), (32, 64, 4, 6)],
        [(64, 128, 8, 3), (64, 64, 4, 4)],
        [(64, 128, 8, 3), (64, 128, 8, 4)],
    ),
    Operands.FAST_CODES: (
        [(16, 128, 4, 4), (16, 64, 4, 4)],
        [(32, 64, 4, 4), (64, 128, 8, 3)],
        [(64, 128, 8, 3), (32, 128, 8, 3)],
        [(64, 128, 8, 3), (32, 128, 8, 3)],
    ),
}
_ANY_MEMORY: dict[Operands, _Table] = {
    Operands.FLOAT32: ([(16, 64, 4, 4)], *[[(32, 64, 4, 3)]] * 3),
    Operands.CHECKING: ([(16, 16, 8, 1)],) * 4,
    Operands.PLAIN_CODES: ([(16, 64, 4, 4)], *[[(64, 128, 8, 3)]] * 3),
}
# The interpreter's time goes by the number of programs, and hardly by their size.
_INTERPRETER: _Table = ([(16, 128, 4, 1)], *[[(64, 128, 4, 1)]] * 3)
_MOST_REGISTERS = 255  # that a thread can have
_MAX_SUMS_PER_THREAD = 128  # registers for running sums. More of them would spill.


def register_limit(arch: int) -> int | None:
    """Without a limit, ptxas spills a few registers on sm_100 so that more programs fit an SM."""
    return _MOST_REGISTERS if arch == 100 else None


def row_class(rows: int) -> int:
    return sum(1 for limit in ROW_CLASSES if rows > limit)


@functools.cache
def candidates(
    operands: Operands, arch: int, rows_class: int, sum_sets: int, *, interpreted: bool
) -> list[TileConfig]:
    """Returns the tiles for a program that keeps this many running sums for each result."""
    if interpreted:
        return [TileConfig(*tile) for tile in _INTERPRETER[rows_class]]
    tables = _ANY_MEMORY | (_LARGE_MEMORY if arch in ARCHS_WITH_WIDE_MMA else _SMALL_MEMORY)
    tiles = [TileConfig(*tile) for tile in tables[operands][rows_class]]
    return [
        tile
        for tile in tiles
        if sum_sets * tile.rows * tile.columns <= _MAX_SUMS_PER_THREAD * 32 * tile.warps
    ]


def split_count(operands: Operands, outputs_per_row: int, inputs: int) -> int:
    """Returns in how many parts the inputs are summed, so that one row has enough programs.

    This changes bits. So it depends on the matrix alone, and not on the rows or the card.
    """
    dequantizes = operands in (Operands.FAST_CODES, Operands.PLAIN_CODES)
    wanted_splits = cdiv(_DEQUANTIZING_SUMS if dequantizes else _STREAMING_SUMS, outputs_per_row)
    return max(1, min(wanted_splits, inputs // _MIN_SPLIT_INPUTS, _MAX_SPLITS))
