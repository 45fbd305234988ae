"""A step pins its sequences: a page that one of them gives up is held until the step has ended."""

from collections import defaultdict
from collections.abc import Iterable

from kvrelay.engine.cache.pages import PagePool
from kvrelay.engine.sequence import Sequence


class StepPins:
    """Releases a sequence's pages as soon as no step in flight can touch them."""

    def __init__(self) -> None:
        self._last_ended_step = 0
        self._held_by_step: dict[int, list[tuple[PagePool, list[int]]]] = defaultdict(list)

    def release(self, sequence: Sequence, pool: PagePool, pages: Iterable[int]) -> None:
        if sequence.last_step > self._last_ended_step:
            self._held_by_step[sequence.last_step].append((pool, list(pages)))
        else:
            pool.release(pages)

    def step_ended(self, number: int) -> None:
        """Steps end in the order of their numbers."""
        self._last_ended_step = number
        for pool, pages in self._held_by_step.pop(number, ()):
            pool.release(pages)
