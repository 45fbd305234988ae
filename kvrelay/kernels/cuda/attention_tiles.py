"""The tiles that a tuner may choose from for attention. The first of each list is the default.

The tiles of a list give the same bits. They have the same block of keys, and they share a row's
keys among threads in the same way, which fixes the order of the softmax's sum. That is why most
lists vary only the stages, and why rows and warps change only together.

A read through the page table takes two more stages for each block of keys that it fetches ahead.
"""

from kvrelay.kernels.cuda.attention_sizes import DECODE_HEAD_BLOCK
from kvrelay.kernels.cuda.tiles import TileConfig

Tiles = tuple[TileConfig, ...]

_A100 = 80
_HOPPER = 90
_BLACKWELL = 100
# These have 227 KiB of shared memory for a program. An A100 has 163, and the others 99.
_LARGE_GPUS = (_HOPPER, _BLACKWELL)
# Exact float32 products do not use the tensor cores. They are for checking, not for speed.
_FLOAT32 = (TileConfig(rows=16, columns=16, warps=8, stages=1),)
_FLOAT32_MATMUL = (TileConfig(rows=32, columns=64, warps=8, stages=1),)


def _by_stages(*, rows: int, columns: int, warps: int, stages: tuple[int, ...]) -> Tiles:
    return tuple(TileConfig(rows, columns, warps, count) for count in stages)


def prefill_tiles(arch: int, dtype: str, dim: int, *, is_fp8: bool, is_local: bool) -> Tiles:
    """Returns tiles of queries by keys. Local attention has a window, or chunks."""
    if dtype == "float32":
        return _FLOAT32
    if dim > 256:
        if arch in _LARGE_GPUS and not is_fp8:  # The results alone take half of the registers.
            return _by_stages(rows=64, columns=16, warps=8, stages=(3, 2))
        return _by_stages(rows=32, columns=32, warps=8, stages=(3, 2))
    if arch not in _LARGE_GPUS:
        if dim > 128:
            return _by_stages(rows=64, columns=32, warps=8, stages=(3, 2))
        if is_fp8:  # With more rows, every warp would convert all of a block's keys for itself.
            return _by_stages(rows=64, columns=64, warps=8, stages=(3, 5))
        return _by_stages(rows=128, columns=64, warps=8, stages=(3, 5))
    if dim > 128:
        keys = 64 if arch == _HOPPER and not is_local else 32
        return _by_stages(rows=128, columns=keys, warps=8, stages=(3, 2))
    # A block of 128 keys takes all the registers, and leaves none for more masks or conversions.
    if not (is_fp8 or is_local):
        return _by_stages(rows=128, columns=128, warps=8, stages=(3, 5))
    tiles = _by_stages(rows=128, columns=64, warps=8, stages=(3, 5))
    if arch == _HOPPER:
        tiles += (TileConfig(rows=64, columns=64, warps=4, stages=3),)
    return tiles


def expanded_tiles(arch: int, dtype: str, dim: int) -> Tiles:
    """Returns tiles of queries by keys, for latent attention in the expanded form."""
    if dtype == "float32":
        return _FLOAT32
    if dim > 128:
        return _by_stages(rows=64, columns=32, warps=8, stages=(2, 1))
    if arch not in _LARGE_GPUS:
        return _by_stages(rows=128, columns=32, warps=8, stages=(3, 2))
    tiles = _by_stages(rows=128, columns=64, warps=8, stages=(3, 2))
    if arch == _HOPPER:
        tiles += (TileConfig(rows=64, columns=64, warps=4, stages=2),)
    return tiles


def decode_tiles(arch: int, dtype: str, dim: int) -> Tiles:
    """Returns tiles of query heads by keys."""
    if dtype == "float32":
        return _FLOAT32
    if dim <= 128:
        return _by_stages(rows=DECODE_HEAD_BLOCK, columns=64, warps=4, stages=(5, 3))
    if dim <= 256:
        return _by_stages(rows=DECODE_HEAD_BLOCK, columns=32, warps=4, stages=(5, 3))
    # Two blocks of such keys and values take 128 KiB.
    has_room = arch in _LARGE_GPUS or arch == _A100
    return _by_stages(
        rows=DECODE_HEAD_BLOCK, columns=32, warps=8, stages=(5, 3) if has_room else (3, 2)
    )


def absorbed_tiles(arch: int, dtype: str, dim: int, *, is_fp8: bool, is_sparse: bool) -> Tiles:
    """Returns tiles of query heads by keys, for latent attention in the absorbed form."""
    if dtype == "float32" or dim <= 256:
        return decode_tiles(arch, dtype, dim)
    # Converting from FP8 takes registers.
    keys = 64 if arch in _LARGE_GPUS and not is_fp8 else 32
    # Sparse attention reads through its picks, and then through the page table.
    stages = (7, 4) if is_sparse else (5, 3)
    return _by_stages(rows=DECODE_HEAD_BLOCK, columns=keys, warps=8, stages=stages)


def indexer_tile(dtype: str) -> TileConfig:
    """Returns the tile of one row by keys. It is not tuned: tuning's contexts are below top_k."""
    if dtype == "float32":
        return TileConfig(rows=1, columns=32, warps=8, stages=1)
    return TileConfig(rows=1, columns=128, warps=4, stages=3)


def expansion_tiles(dtype: str) -> Tiles:
    """Returns tiles of keys by outputs, for the matmul that expands latents."""
    if dtype == "float32":
        return _FLOAT32_MATMUL
    return _by_stages(rows=128, columns=128, warps=8, stages=(3, 2))


def absorption_tiles(dtype: str) -> Tiles:
    """Returns tiles of reply rows by outputs, for the matmuls around absorbed latent attention."""
    if dtype == "float32":
        return _FLOAT32_MATMUL
    return _by_stages(rows=64, columns=64, warps=4, stages=(4, 2))
