"""Sums the ranks' rows in the order of the ranks.

NCCL's all-reduce picks its order by the size of the message and by an element's place in it, so a
token's bits would depend on its batch. Here NCCL only moves the parts.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.backend import Ranks
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.tiles import cdiv

_BLOCK = 1024
# Up to this many bytes from all ranks together, one exchange beats two that move less. It is an
# estimate, and changes no bit.
_ONE_EXCHANGE_BYTES = 1 << 20


@triton.jit
def _add_in_order(out, parts, size, RANKS: tl.constexpr, BLOCK: tl.constexpr):
    """Adds the parts up in float32, from the first to the last.

    Grid: (blocks of `out`,)
    out: [size]
    parts: [RANKS, size]
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    part = parts + index
    for _ in tl.static_range(RANKS):
        total += tl.load(part, index < size, 0.0).to(tl.float32)
        part += size
    tl.store(out + index, total, index < size)


def all_reduce(device: Device, ranks: Ranks, rows: Tensor) -> Tensor:
    """Returns the sum of every rank's rows, with the same bits on every rank."""
    if rows.nbytes * ranks.size <= _ONE_EXCHANGE_BYTES:
        return sum_parts(device, ranks.stack(rows.flatten())).view_as(rows)
    # Each rank sums one share of the elements, and then gets the other ranks' sums.
    elements = rows.flatten()
    if padding := -len(elements) % ranks.size:
        elements = functional.pad(elements, (0, padding))
    own_share = sum_parts(device, ranks.all_to_all(elements.view(ranks.size, -1)))
    return ranks.stack(own_share).flatten()[: rows.numel()].view_as(rows)  # type: ignore[no-any-return]


def sum_parts(device: Device, parts: Tensor) -> Tensor:
    """Adds the rows of `parts` in their order."""
    num_ranks, size = parts.shape
    out = device.empty(size, dtype=parts.dtype)
    device.launch(
        _add_in_order,
        (cdiv(size, _BLOCK),),
        out=out,
        parts=parts,
        size=size,
        RANKS=num_ranks,
        BLOCK=_BLOCK,
    )
    return out
