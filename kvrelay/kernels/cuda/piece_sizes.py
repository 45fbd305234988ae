"""The sizes of piecewise CUDA graphs."""

# A larger step keeps the GPU busy for longer than the host takes to launch it.
_PIECE_SIZES = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)


def piece_sizes_for(max_tokens: int) -> list[int]:
    """Returns the numbers of rows for which a step's pieces are captured, smallest first."""
    largest = min(max_tokens, _PIECE_SIZES[-1])
    return [*(size for size in _PIECE_SIZES if size < largest), largest]
