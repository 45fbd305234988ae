"""How the choices of one request share a worker with other requests.

A request with `n` above 1, or with a list of prompts, is many sequences with one parent id. Alone,
it may fill the batch. Beside other requests, only one of its sequences has a full claim to a batch
slot, to pages and to a row in each step. The rest are its further choices, and they give way.
An audit's replay gives way even before those.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from operator import attrgetter

from kvrelay.engine.sequence import Sequence

# One request may always have this many rows of a step. A step of so few rows is bound by reading
# the weights, so it takes little longer than a step of one. The GPU's figure is an estimate.
CPU_SHARE = 3
GPU_SHARE = 64
# A share stays for this many steps after its cause has gone. The other client's next request often
# comes at once, and would otherwise wait behind a step of every choice.
_LINGERING_STEPS = 8

_parent_id = attrgetter("parent_id")


def count_choices(sequences: Iterable[Sequence]) -> Counter[str]:
    """Counts the sequences of each request that has several choices."""
    return Counter(filter(None, map(_parent_id, sequences)))


def youngest_replay(running: Collection[Sequence]) -> Sequence | None:
    replays = [sequence for sequence in running if sequence.request.is_replay]
    return replays[-1] if replays else None


def choice_to_preempt(running: Collection[Sequence]) -> Sequence | None:
    """Returns a replay, or the youngest choice of the request that runs the most, if it has two."""
    if replay := youngest_replay(running):
        return replay
    for parent_id, count in count_choices(running).most_common(1):
        if count > 1:
            return [sequence for sequence in running if sequence.parent_id == parent_id][-1]
    return None


class StepShares:
    """Limits a request's rows in a step, since every stream waits for the whole step.

    A request gets as many rows as the smallest request has, or as there are requests, or
    `least_share`, whichever is the most. Its choices take turns.
    """

    def __init__(self, least_share: int) -> None:
        self._least_share = least_share
        self._last_share = least_share
        self._lingering_steps = 0

    def select(self, ready: list[Sequence]) -> list[Sequence]:
        """Leaves out the choices that exceed their request's share of the next step."""
        is_lingering = self._lingering_steps > 0
        if is_lingering:
            self._lingering_steps -= 1
        if not any(map(_parent_id, ready)):
            return ready

        by_request: dict[str, list[Sequence]] = defaultdict(list)
        for sequence in ready:
            if not sequence.request.is_replay:
                by_request[sequence.parent_id or sequence.request_id].append(sequence)
        sizes = [len(choices) for choices in by_request.values()]
        share = max(min(sizes), len(sizes), self._least_share)
        if is_lingering and share > self._last_share:
            share = self._last_share
        elif share < max(sizes):
            self._last_share = share
            self._lingering_steps = _LINGERING_STEPS

        resting: set[Sequence] = set()
        for choices in by_request.values():
            choices.sort(key=lambda sequence: sequence.last_step)
            resting.update(choices[share:])
        return [sequence for sequence in ready if sequence not in resting]
