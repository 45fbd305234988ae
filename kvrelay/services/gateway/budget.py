"""Shares a fixed amount of memory among requests.

Memory is counted as it fills, because the most that a request could need is a poor estimate. When
it runs out, a stalled request or else the largest is evicted, so greedy requests never lock small
ones out.
"""

from collections.abc import Callable
from enum import IntEnum

SMALL_BYTES = 16 << 10  # A request or a reply of up to this size counts as small.
# Small claims may overdraw the budget by this factor, so large ones can never take all the room.
_SMALL_CLAIMS_OVERDRAFT = 1.25


class ClaimState(IntEnum):
    """Claims are evicted from the highest state down, and the largest first among equals."""

    PROTECTED = 0  # The gateway will soon be done with it, so it is never evicted.
    ACTIVE = 1
    STALLED = 2  # Its client keeps the gateway waiting.


class MemoryBudget:
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self.claims: set[MemoryClaim] = set()


class MemoryClaim:
    """One request's part of a budget."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.size_bytes = 0
        self.state = ClaimState.ACTIVE
        # This is called when another claim's growth evicts this one, and must free the memory.
        self.on_eviction: Callable[[], object] | None = None
        self._budget = budget

    def grow(self, more_bytes: int) -> bool:
        """Evicts other claims as needed. If this one must go, releases it and returns False."""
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
