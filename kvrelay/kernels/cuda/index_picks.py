"""Picks exactly the best positions of each row, in one program and with no sort.

The first pass over a row's grades finds a floor that at least top_k of them reach. The second
lists the positions that reach it, which are seldom many more than top_k. The search for the
cut-off then reads only those. All of it is in integers, so the picks follow from the grades alone,
and are top_k different positions whatever the grades are.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2

_NO_GRADE = tl.constexpr(-(1 << 31))  # It is below every grade.
_MIN_BLOCK = 128
_LANES_PER_WARP = 256
_MAX_WARPS = 16


@triton.jit
def _load_listed(grades, listed, first, count, BLOCK: tl.constexpr):
    """Returns BLOCK of the listed positions, from the `first` on, and their grades."""
    entry = first + tl.arange(0, BLOCK)
    position = tl.load(listed + entry, entry < count, 0)
    return position, tl.load(grades + position, entry < count, _NO_GRADE)


@triton.jit
def _count_reaching(threshold, first_block, grades, listed, count, BLOCK: tl.constexpr):
    """Counts the listed grades at or above the threshold. Those of `first_block` are not read."""
    reaching = (first_block >= threshold).to(tl.int32)
    for first in range(BLOCK, count, BLOCK):
        _, block = _load_listed(grades, listed, first, count, BLOCK)
        reaching += (block >= threshold).to(tl.int32)
    return tl.sum(reaching, 0)


@triton.jit
def _find_cutoff(wanted, first_block, grades, listed, count, BLOCK: tl.constexpr):
    """Returns a grade that at least `wanted` reach, and at most that many exceed.

    It settles the bits from the highest down, and stops early if exactly `wanted` reach it.
    """
    cutoff = tl.full([], _NO_GRADE, tl.int32)
    bit = tl.full([], 31, tl.int32)
    while bit >= 0:
        higher = cutoff ^ (1 << bit)  # This clears the sign bit, and sets any other.
        reaching = _count_reaching(higher, first_block, grades, listed, count, BLOCK)
        cutoff = tl.where(reaching >= wanted, higher, cutoff)
        bit = tl.where(reaching == wanted, -1, bit - 1)
    return cutoff


@triton.jit
def _append(target, length, values, is_kept):
    """Stores the kept values after the first `length` at `target`, and returns the new length."""
    ones = is_kept.to(tl.int32)
    tl.store(target + length + tl.cumsum(ones, 0) - 1, values, is_kept)
    return length + tl.sum(ones, 0)


@triton.jit(do_not_specialize=["first_listed"])
def _pick_best(
    picks,
    grades,
    candidates,
    listed_rows,
    positions,
    first_listed,
    width,
    top_k,
    BLOCK: tl.constexpr,
):
    """Writes a row's best positions in ascending order. Among equals, the lower ones win.

    A row that has no more than `top_k` positions picks them all, and needs no grades.
    BLOCK is at least twice `top_k`.

    Grid: (rows of the slice,)
    picks: [row, top_k]
    grades, candidates: [row of the slice, width]. The second is scratch.
    listed_rows: [index, row | 1]. The slice begins at index `first_listed`.
    """
    row = tl.load(listed_rows + 2 * (first_listed + tl.program_id(0)))
    length = tl.load(positions + row) + 1
    picks += row.to(tl.int64) * top_k
    lane = tl.arange(0, BLOCK)
    if length <= top_k:
        tl.store(picks + lane, lane, lane < length)
        return
    grades += tl.program_id(0).to(tl.int64) * width
    candidates += tl.program_id(0).to(tl.int64) * width

    # Each lane's best is the grade of another position, so what top_k of them reach is a floor.
    # A lane's positions lie far apart, so a stretch of good ones does not make the floor loose.
    lane_best = tl.full([BLOCK], _NO_GRADE, tl.int32)
    for first in tl.range(0, length, BLOCK, num_stages=3):
        block = tl.load(grades + first + lane, first + lane < length, _NO_GRADE)
        lane_best = tl.maximum(lane_best, block)
    floor = _find_cutoff(top_k, lane_best, grades, candidates, 0, BLOCK)

    count = 0
    for first in tl.range(0, length, BLOCK, num_stages=3):
        block = tl.load(grades + first + lane, first + lane < length, _NO_GRADE)
        count = _append(candidates, count, first + lane, block >= floor)
    tl.debug_barrier()  # Each thread goes on to read what others have listed.

    _, first_block = _load_listed(grades, candidates, 0, count, BLOCK)
    cutoff = _find_cutoff(top_k, first_block, grades, candidates, count, BLOCK)
    reaching = _count_reaching(cutoff, first_block, grades, candidates, count, BLOCK)
    ties = 0
    for first in range(0, count, BLOCK):
        _, block = _load_listed(grades, candidates, first, count, BLOCK)
        ties += tl.sum((block == cutoff).to(tl.int32), 0)

    ties_wanted = top_k - (reaching - ties)
    picked = 0
    for first in range(0, count, BLOCK):
        position, block = _load_listed(grades, candidates, first, count, BLOCK)
        is_tie = (block == cutoff).to(tl.int32)
        wins_tie = (block == cutoff) & (tl.cumsum(is_tie, 0) <= ties_wanted)
        picked = _append(picks, picked, position, (block > cutoff) | wins_tie)
        ties_wanted -= tl.sum(is_tie, 0)


def pick_best(
    device: Device,
    picks: Tensor,
    *,
    grades: Tensor,
    candidates: Tensor,
    positions: Tensor,
    listed_rows: Tensor,
    listed: range,
) -> None:
    """Fills `picks` for the slice `listed` of the listed rows. The kernel describes the tensors."""
    top_k = picks.shape[1]
    block = next_power_of_2(2 * top_k, at_least=_MIN_BLOCK)
    device.launch(
        _pick_best,
        (len(listed),),
        picks=picks,
        grades=grades,
        candidates=candidates,
        listed_rows=listed_rows,
        positions=positions,
        first_listed=listed.start,
        width=grades.shape[1],
        top_k=top_k,
        BLOCK=block,
        num_warps=min(cdiv(block, _LANES_PER_WARP), _MAX_WARPS),
    )
