"""Tile sizes by architecture. They fit the GPUs' limits, but have not been tuned on a GPU."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TileConfig:
    """The tile that one program of a kernel works on, and how the program is compiled."""

    rows: int  # queries, or rows of a matmul's input
    columns: int  # keys, or a matmul's outputs
    warps: int
    stages: int


@dataclass(frozen=True)
class TileTable:
    """The tile configs of one architecture.

    Attention's are keyed by the largest head dim that they serve. A latent counts as 512.
    """

    prefill: dict[int, TileConfig]
    decode: dict[int, TileConfig]
    matmul_few_rows: TileConfig
    matmul_many_rows: TileConfig


_HOPPER = TileTable(
    prefill={
        128: TileConfig(rows=128, columns=64, warps=8, stages=3),
        256: TileConfig(rows=64, columns=32, warps=4, stages=2),
        512: TileConfig(rows=64, columns=32, warps=8, stages=2),
    },
    decode={
        128: TileConfig(rows=16, columns=64, warps=4, stages=3),
        256: TileConfig(rows=16, columns=32, warps=4, stages=3),
        512: TileConfig(rows=16, columns=32, warps=8, stages=2),
    },
    matmul_few_rows=TileConfig(rows=16, columns=64, warps=4, stages=4),
    matmul_many_rows=TileConfig(rows=128, columns=128, warps=8, stages=3),
)
# These need at most 99 KiB of shared memory, so they also serve every GPU that is not listed.
_AMPERE = TileTable(
    prefill={
        128: TileConfig(rows=128, columns=32, warps=8, stages=2),
        256: TileConfig(rows=64, columns=32, warps=8, stages=2),
        512: TileConfig(rows=32, columns=16, warps=8, stages=2),
    },
    decode={
        128: TileConfig(rows=16, columns=64, warps=4, stages=3),
        256: TileConfig(rows=16, columns=32, warps=4, stages=2),
        512: TileConfig(rows=16, columns=32, warps=8, stages=2),
    },
    matmul_few_rows=TileConfig(rows=16, columns=64, warps=4, stages=3),
    matmul_many_rows=TileConfig(rows=64, columns=128, warps=8, stages=3),
)
# Two of Hopper's configs would spill registers here.
_BLACKWELL = replace(
    _HOPPER,
    prefill=_HOPPER.prefill | {256: TileConfig(rows=64, columns=32, warps=8, stages=2)},
    matmul_many_rows=TileConfig(rows=64, columns=128, warps=8, stages=3),
)
# Exact float32 matmuls do not use the tensor cores. They are for checking, not for speed.
_FLOAT32 = TileTable(
    prefill={512: TileConfig(rows=16, columns=16, warps=8, stages=1)},
    decode={512: TileConfig(rows=16, columns=16, warps=8, stages=1)},
    matmul_few_rows=TileConfig(rows=16, columns=32, warps=8, stages=1),
    matmul_many_rows=TileConfig(rows=32, columns=32, warps=8, stages=1),
)
_BY_ARCH = {90: _HOPPER, 100: _BLACKWELL}

MIN_DOT_SIZE = 16  # tl.dot takes no operand with a shorter side


def tile_table(arch: int, dtype: str) -> TileTable:
    if dtype == "float32":
        return _FLOAT32
    return _BY_ARCH.get(arch, _AMPERE)


def config_for_head(configs: dict[int, TileConfig], head_dim: int) -> TileConfig:
    """Returns the first config that serves this head dim, or else the one for the widest heads."""
    large_enough = [limit for limit in configs if limit >= head_dim]
    return configs[min(large_enough, default=max(configs))]


# Triton has the next two as well, but its versions cost microseconds on each launch's path.
def next_power_of_2(size: int, at_least: int = 1) -> int:
    return max(at_least, 1 << (size - 1).bit_length())


def cdiv(size: int, divisor: int) -> int:
    """Divides, and rounds up."""
    return -(-size // divisor)
