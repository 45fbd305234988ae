"""Shares a fixed amount of memory among requests.

Memory is counted as it fills, since what a request might come to need says little. When it runs
out, the request that is most to blame loses its share, so greedy ones never lock small ones out.
"""

import ctypes
from collections.abc import Callable
from enum import IntEnum

SMALL_BYTES = 16 << 10
_SMALL_CLAIMS_OVERDRAFT = 1.25  # room that large claims cannot fill, even protected ones
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def return_freed_memory() -> None:
    """glibc otherwise learns to keep blocks of up to 32 MiB, apart for each thread. What a budget
    had freed would then go on counting against the process.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 512 << 10)
    libc.mallopt(_M_TRIM_THRESHOLD, 4 << 20)


class ClaimState(IntEnum):
    """Claims are evicted from the highest down, and the largest first among equals."""

    PROTECTED = 0  # the gateway is about to be done with it
    ACTIVE = 1
    STALLED = 2  # its client keeps the gateway waiting


class MemoryBudget:
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self.claims: set[Claim] = set()


class Claim:
    """One request's part of a budget."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.size_bytes = 0
        self.state = ClaimState.ACTIVE
        # Must free the memory. It is called when another claim's growth evicts this one.
        self.on_eviction: Callable[[], object] | None = None
        self._budget = budget

    def grow(self, more_bytes: int) -> bool:
        """Returns False, and releases the claim, if it is this one that must go."""
        budget = self._budget
        budget.claims.add(self)
        budget.used_bytes += more_bytes
        self.size_bytes += more_bytes
        overdraft = _SMALL_CLAIMS_OVERDRAFT if self.size_bytes <= SMALL_BYTES else 1
        while budget.used_bytes > overdraft * budget.capacity_bytes:
            victim = max(budget.claims, key=lambda claim: (claim.state, claim.size_bytes))
            if victim is self or victim.state is ClaimState.PROTECTED:
                self.release()
                return False
            victim.release()
            if victim.on_eviction:
                victim.on_eviction()
        return True

    def release(self) -> None:
        self._budget.claims.discard(self)
        self._budget.used_bytes -= self.size_bytes
        self.size_bytes = 0
