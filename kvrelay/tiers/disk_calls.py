"""Keeps the deadlines of what the disk has been asked to do. Any such call may hang."""

import logging
import math
from collections import abc
from dataclasses import dataclass

from kvrelay.tiers.io import BufferedPage
from kvrelay.tiers.sizes import BATCH_BYTES, TierSizes

# A poll or a read is late after this long. A page larger than a batch gets more time.
TIMEOUT_S = 3.0
WRITE_TIMEOUT_S = 10.0  # A draining worker does not wait for a write that is older than this.
SLOW_S = 0.4  # A call that is this old no longer keeps requests from starting.

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class DiskCall:
    timeout_s: float
    is_awaited: bool  # Requests may have to wait for it.
    first_tick_s: float | None = None
    waited_s: float = 0.0

    @property
    def is_slow(self) -> bool:
        return self.waited_s >= SLOW_S

    @property
    def is_late(self) -> bool:
        return self.waited_s >= self.timeout_s


class DiskCalls:
    """The calls that have begun and have not ended. A late call stays here until it ends."""

    def __init__(self, sizes: TierSizes) -> None:
        # An awaited call has been late, and some have yet to end. Requests do without the disk.
        self.is_stalled = False
        self._sizes = sizes
        self._open: set[DiskCall] = set()
        self._has_logged_stall = False

    @property
    def has_slow_call(self) -> bool:
        return any(call.is_slow for call in self._open)

    @property
    def has_late_call(self) -> bool:
        return any(call.is_late for call in self._open)

    def begin(self, pages: abc.Sequence[BufferedPage] = (), *, is_awaited: bool) -> DiskCall:
        size_bytes = sum(self._sizes.page_bytes[page.key.group] for page in pages)
        batches = max(1, math.ceil(size_bytes / BATCH_BYTES))
        call = DiskCall(batches * (TIMEOUT_S if is_awaited else WRITE_TIMEOUT_S), is_awaited)
        self._open.add(call)
        return call

    def end(self, call: DiskCall) -> None:
        self._open.remove(call)
        if self.is_stalled:
            self.is_stalled = any(each.is_awaited for each in self._open)

    def tick(self, now_s: float) -> int:
        """Returns how many calls have become late since the last tick."""
        timely = [call for call in self._open if not call.is_late]
        for call in timely:
            if call.first_tick_s is None:
                call.first_tick_s = now_s
            call.waited_s = now_s - call.first_tick_s
            if call.is_late and call.is_awaited:
                self._stall(call)
        return sum(call.is_late for call in timely)

    def _stall(self, call: DiskCall) -> None:
        self.is_stalled = True
        if not self._has_logged_stall:
            self._has_logged_stall = True
            logger.warning(
                "The disk cache, or a rank that reads it, has not answered within %g s. "
                "Prompts are computed again whenever it is this slow.",
                call.timeout_s,
            )
