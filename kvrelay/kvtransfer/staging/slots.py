"""Shares the slots of a staging buffer among peers, so that those that stall starve no other."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

# With this many, a link can gather, write and scatter at once, and have one more fragment ready.
MAX_SLOTS_PER_PEER = 4
# The last slots that are free go only to peers that hold none.
_RESERVED_SLOTS = 4


@dataclass(eq=False)
class Claim:
    """A wish for one slot, and then the hold on it."""

    peer: Hashable
    on_granted: Callable[[int], None]
    slot: int | None = None


class Slots:
    """Grants each peer's claims in order. Among peers, the one that holds the fewest goes first."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._free = list(range(total))
        self._held_by_peer: Counter[Hashable] = Counter()
        self._waiting_by_peer: dict[Hashable, dict[Claim, None]] = {}  # as ordered sets

    @property
    def used(self) -> int:
        return self.total - len(self._free)

    def claim(self, peer: Hashable, on_granted: Callable[[int], None]) -> Claim:
        """Calls `on_granted` with a slot, now or during a later `release`."""
        claim = Claim(peer, on_granted)
        self._waiting_by_peer.setdefault(peer, {})[claim] = None
        self._grant_pending()
        return claim

    def release(self, claim: Claim) -> None:
        """Withdraws a claim, or frees its slot, which no copy or write may be able to touch."""
        if claim.slot is None:
            self._stop_waiting(claim)
            return
        self._free.append(claim.slot)
        self._held_by_peer -= Counter([claim.peer])  # This forgets a peer that holds none.
        self._grant_pending()

    def _grant_pending(self) -> None:
        while self._free and self._waiting_by_peer:
            peer = min(self._waiting_by_peer, key=lambda each: self._held_by_peer[each])
            held = self._held_by_peer[peer]
            may_take_another = held < MAX_SLOTS_PER_PEER and len(self._free) > _RESERVED_SLOTS
            if held and not may_take_another:
                return
            claim = next(iter(self._waiting_by_peer[peer]))
            self._stop_waiting(claim)
            # The peer goes to the back, so that peers with equally many slots take turns.
            if peer in self._waiting_by_peer:
                self._waiting_by_peer[peer] = self._waiting_by_peer.pop(peer)
            self._held_by_peer[peer] += 1
            claim.slot = self._free.pop()
            claim.on_granted(claim.slot)

    def _stop_waiting(self, claim: Claim) -> None:
        waiting = self._waiting_by_peer[claim.peer]
        del waiting[claim]
        if not waiting:
            del self._waiting_by_peer[claim.peer]
