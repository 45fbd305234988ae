"""What a tile is, and the arithmetic of its sizes. Each kernel keeps its own candidates."""

from dataclasses import dataclass

MIN_DOT_SIZE = 16  # tl.dot takes no operand with a shorter side


@dataclass(frozen=True)
class TileConfig:
    """The tile that one program of a kernel works on, and how the program is compiled."""

    rows: int  # queries, or rows of a matmul's input
    columns: int  # keys, or a matmul's outputs
    warps: int
    stages: int


# Triton has the next two as well, but its versions cost microseconds on each launch's path.
def next_power_of_2(size: int, at_least: int = 1) -> int:
    return max(at_least, 1 << (size - 1).bit_length())


def cdiv(size: int, divisor: int) -> int:
    """Divides, and rounds up."""
    return -(-size // divisor)
