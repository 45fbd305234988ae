"""Tile sizes by architecture. They fit the cards, but were not tuned on one."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TileConfig:
    rows: int  # of queries, or of a product's input
    columns: int  # keys, or a product's outputs
    warps: int
    stages: int

    @property
    def launch(self) -> dict[str, int]:
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


@dataclass(frozen=True)
class TileTable:
    """Attention's tiles are by the largest head that they serve, and its latents count as 512."""

    prefill: dict[int, TileConfig]
    decode: dict[int, TileConfig]
    few_rows: TileConfig
    many_rows: TileConfig


_HOPPER = TileTable(
    prefill={
        128: TileConfig(128, 64, 8, 3),
        256: TileConfig(64, 32, 4, 2),
        512: TileConfig(64, 32, 8, 2),
    },
    decode={
        128: TileConfig(16, 64, 4, 3),
        256: TileConfig(16, 32, 4, 3),
        512: TileConfig(16, 32, 8, 2),
    },
    few_rows=TileConfig(16, 64, 4, 4),
    many_rows=TileConfig(128, 128, 8, 3),
)
# Also for every card that is not listed: these need at most 99 KiB of shared memory.
_AMPERE = TileTable(
    prefill={
        128: TileConfig(128, 32, 8, 2),
        256: TileConfig(64, 32, 8, 2),
        512: TileConfig(32, 16, 8, 2),
    },
    decode={
        128: TileConfig(16, 64, 4, 3),
        256: TileConfig(16, 32, 4, 2),
        512: TileConfig(16, 32, 8, 2),
    },
    few_rows=TileConfig(16, 64, 4, 3),
    many_rows=TileConfig(64, 128, 8, 3),
)
# Two of Hopper's tiles would spill registers here.
_BLACKWELL = replace(
    _HOPPER,
    prefill=_HOPPER.prefill | {256: TileConfig(64, 32, 8, 2)},
    many_rows=TileConfig(64, 128, 8, 3),
)
# Exact float32 products do not use the tensor cores. They are for checking, not for speed.
_SMALLEST = {512: TileConfig(16, 16, 8, 1)}
_FLOAT32 = TileTable(_SMALLEST, _SMALLEST, TileConfig(16, 32, 8, 1), TileConfig(32, 32, 8, 1))


def tiles_for(arch: int, dtype: str) -> TileTable:
    return _FLOAT32 if dtype == "float32" else {90: _HOPPER, 100: _BLACKWELL}.get(arch, _AMPERE)


def for_head(tiles: dict[int, TileConfig], dim: int) -> TileConfig:
    return tiles[min((size for size in tiles if size >= dim), default=max(tiles))]


def next_power_of_2(size: int, least: int = 1) -> int:
    """The power of two that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


def cdiv(size: int, each: int) -> int:
    return -(-size // each)
