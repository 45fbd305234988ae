"""What the flash attention kernels share: the cache's layout, a query's reach, and the softmax.

A query's bits depend only on its keys, and on where the blocks of keys begin. Those begin at
multiples of their size, counted from position 0. A block with no key that a query sees changes
none of its bits, so it does not matter which other queries share its tile.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup

PAGE_SLOTS = tl.constexpr(PAGE_TOKENS)  # A kernel can read only globals of this type.
# The running maximum starts finite, because a block may hold no key that some query sees.
LOWEST_SCORE = tl.constexpr(-1e30)


@dataclass(frozen=True)
class PagedKv:
    """One layer's part of a KV pool."""

    cache: Tensor  # [page, head, plane, slot, dim]
    group: KvGroup
    group_index: int
    scales: Tensor | None  # of an FP8 cache: [head, key | value]

    @property
    def description(self) -> str:
        """All about this cache that a kernel's best tile depends on."""
        group = self.group
        reach = f"the last {group.history_tokens}" if group.window or group.chunk else "all"
        return f"{group.heads} of {group.head_dim} in {self.cache.dtype}, {reach} tokens"


def base_2_scale(scale: float) -> float:
    """Returns the factor on the scores for a softmax that takes powers of 2."""
    return scale / math.log(2)


@triton.jit
def slot_offsets(table, position, mask, PAGE_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr):
    """Returns where the cache holds these positions, counted from the start of page 0."""
    page = tl.load(table + position // PAGE_SLOTS, mask, 0).to(tl.int64)
    return page * PAGE_STRIDE + (position % PAGE_SLOTS) * SLOT_STRIDE


@triton.jit
def block_pointers(
    cache,
    table,
    block_start,
    mask,
    dim,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Returns [key, dim] pointers to a block of keys that starts a page. The mask may be None.

    All but the page is the same for every block, so a loop computes it only once.
    """
    key = tl.arange(0, KEY_BLOCK)
    entries = table + block_start // PAGE_SLOTS + key // PAGE_SLOTS
    page = tl.load(entries) if mask is None else tl.load(entries, mask, 0)
    in_first_page = cache + ((key % PAGE_SLOTS)[:, None] * SLOT_STRIDE + dim)
    return in_first_page + page.to(tl.int64)[:, None] * PAGE_STRIDE


@triton.jit
def first_key(position, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
    """Returns the earliest position that the query at this position attends to."""
    if CHUNK > 0:
        first = position - position % CHUNK
    elif WINDOW > 0:
        first = tl.maximum(position - WINDOW + 1, 0)
    else:
        first = position * 0
    return first


@triton.jit
def round_down(position, MULTIPLE: tl.constexpr):
    return position // MULTIPLE * MULTIPLE


@triton.jit
def round_up(position, MULTIPLE: tl.constexpr):
    return (position + MULTIPLE - 1) // MULTIPLE * MULTIPLE


@triton.jit
def softmax_step(scores, scale, max_score, weight_sum, value_sum):
    """Adds a block of unscaled scores to an online softmax. `scale` is positive, and for base 2.

    It returns the block's weights and the three running values. The caller adds the weighted
    values to `value_sum`.

    Every product that is added to something is an explicit fma. The compiler then has no choice
    of what to fuse, so a loop with masks and a loop without them round alike.
    """
    new_max = tl.maximum(max_score, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_max[:, None]))
    rescale = tl.exp2(max_score - new_max)
    weight_sum = tl.fma(weight_sum, rescale, tl.sum(weights, 1))
    return weights, new_max, weight_sum, value_sum * rescale[:, None]
