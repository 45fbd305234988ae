"""Finds the score at which a row's best tokens reach a count or a mass, in one program.

The groups' summaries give a floor that the cut-off cannot lie below. The groups that reach that
floor are listed, and a search over their tokens gives the exact cut-off. For a model that is sure
of itself, the list is one tile. For a flat distribution it is the whole row.

Both searches are over keys, which are integers in the same order as the float32 scores.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from kvrelay.kernels.cuda.sampling.summarize import GROUP_TOKENS, INFINITY, weigh

ROW_WARPS = 16  # of a program that takes a whole row

# A floor need not be tight, so its search leaves out this many of a key's lowest bits.
_FLOOR_SPARE_BITS = tl.constexpr(16)


@triton.jit
def _to_key(score):
    magnitude = tl.abs(score).to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(score < 0, -magnitude, magnitude)


@triton.jit
def _to_score(key):
    magnitude = tl.abs(key).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def find_floor(maxima, masses, wanted, peak, scale):
    """Returns a score such that the tokens at or above it surely reach `wanted`, or else -inf.

    `wanted` is a mass, or a count if `masses` is None.
    """
    low = _to_key(tl.full([], -INFINITY, tl.float32)) >> _FLOOR_SPARE_BITS
    high = _to_key(peak) >> _FLOOR_SPARE_BITS
    while low < high:
        middle = (low + high + 1) >> 1
        floor = _to_score(middle << _FLOOR_SPARE_BITS)
        if masses is None:
            at_least = 1.0
        else:
            # A group's best token counts. Each of its others counts, or weighs less than the floor.
            most_lost = (GROUP_TOKENS - 1) * weigh(floor, peak, scale)
            at_least = tl.maximum(weigh(maxima, peak, scale), masses - most_lost)
        is_reached = tl.sum(tl.where(maxima >= floor, at_least, 0.0), 0) >= wanted
        low = tl.where(is_reached, middle, low)
        high = tl.where(is_reached, high, middle - 1)
    return _to_score(low << _FLOOR_SPARE_BITS)


@triton.jit
def list_groups(listed, is_wanted, GROUPS: tl.constexpr):
    """Stores the wanted groups' numbers at `listed`, in order, and returns how many they are."""
    ones = is_wanted.to(tl.int32)
    tl.debug_barrier()  # Other warps may still be reading an earlier list.
    tl.store(listed + tl.cumsum(ones, 0) - 1, tl.arange(0, GROUPS).to(tl.float32), is_wanted)
    tl.debug_barrier()
    return tl.sum(ones, 0)


@triton.jit
def load_tile(row_scores, listed, first, num_listed, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """Returns TILE listed groups' numbers and scores, from the `first` on. The rest is -inf."""
    entry = first + tl.arange(0, TILE)
    group = tl.load(listed + entry, entry < num_listed, VOCAB // GROUP_TOKENS + 1).to(tl.int32)
    token = group[:, None] * GROUP_TOKENS + tl.arange(0, GROUP_TOKENS)[None, :]
    return group, tl.load(row_scores + token, token < VOCAB, -INFINITY).to(tl.float32)


@triton.jit
def find_cutoff(
    row_scores,
    listed,
    num_listed,
    wanted,
    floor,
    peak,
    scale,
    spare_bits,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
):
    """Returns the highest score such that the tokens at or above it reach `wanted`.

    `wanted` is a mass, or a count if `scale` is None. The result is never below `floor`, and every
    group that reaches `floor` must be listed. Each pass over the list quarters the range of keys.
    """
    low = -((-_to_key(floor)) >> spare_bits)  # This rounds up.
    high = _to_key(peak) >> spare_bits
    while low < high:
        step = (high - low + 4) >> 2
        lower = low + step
        middle = tl.minimum(lower + step, high)
        upper = tl.minimum(middle + step, high)
        lower_score = _to_score(lower << spare_bits)
        middle_score = _to_score(middle << spare_bits)
        upper_score = _to_score(upper << spare_bits)

        from_lower = tl.zeros([TILE, GROUP_TOKENS], tl.float32)
        from_middle = tl.zeros([TILE, GROUP_TOKENS], tl.float32)
        from_upper = tl.zeros([TILE, GROUP_TOKENS], tl.float32)
        for first in range(0, num_listed, TILE):
            _, scores = load_tile(row_scores, listed, first, num_listed, VOCAB, TILE)
            amounts = 1.0 if scale is None else weigh(scores, peak, scale)
            from_lower = tl.where(scores >= lower_score, from_lower + amounts, from_lower)
            from_middle = tl.where(scores >= middle_score, from_middle + amounts, from_middle)
            from_upper = tl.where(scores >= upper_score, from_upper + amounts, from_upper)

        if tl.sum(from_middle) >= wanted:
            is_reached = tl.sum(from_upper) >= wanted
            low = tl.where(is_reached, upper, middle)
            high = tl.where(is_reached, high, upper - 1)
        else:
            is_reached = tl.sum(from_lower) >= wanted
            low = tl.where(is_reached, lower, low)
            high = tl.where(is_reached, middle, lower) - 1
    return _to_score(low << spare_bits)
