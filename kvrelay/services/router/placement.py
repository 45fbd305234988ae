"""Chooses a request's workers. Costs are counted in prompt tokens."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

_STREAM_COST_TOKENS = 256  # what one more open stream on a decode worker is worth avoiding
_KEEP_LIMIT_TOKENS = 128  # the most that decode computes for itself, which bounds its streams' gap
_REMEMBERED_PAGES = 100_000


@dataclass(frozen=True)
class Candidate:
    id: str
    held_tokens: int  # of this prompt
    load: int  # open requests on a decode worker, their prompt tokens on a prefill worker
    last_chosen: int  # breaks ties, so that equal workers take turns


def place(
    prompt_tokens: int,
    decoders: Sequence[Candidate],
    prefillers: Sequence[Candidate],
    *,
    always_disaggregate: bool,
) -> tuple[str, str | None]:
    """The decode worker, and the prefill worker unless decode is to compute the prompt."""
    decode = min(
        decoders, key=lambda c: (c.load * _STREAM_COST_TOKENS - c.held_tokens, c.last_chosen)
    )
    missing = prompt_tokens - decode.held_tokens
    mostly_held = missing <= min(decode.held_tokens, _KEEP_LIMIT_TOKENS)
    if not prefillers or (mostly_held and not always_disaggregate):
        return decode.id, None
    return decode.id, min(prefillers, key=lambda c: (c.load - c.held_tokens, c.last_chosen)).id


class RecentPlacements:
    """Where this router last sent each page. The directory lags, or there may be none."""

    def __init__(self) -> None:
        self._placed: OrderedDict[bytes, tuple[str, float]] = OrderedDict()

    def note(self, worker: str, keys: Sequence[bytes], now_s: float) -> None:
        for key in reversed(keys):
            self._placed[key] = (worker, now_s)
            self._placed.move_to_end(key)
        while len(self._placed) > _REMEMBERED_PAGES:
            self._placed.popitem(last=False)

    def prefix_pages(self, keys: Sequence[bytes], since_s: float) -> dict[str, int]:
        lengths = {}
        for count, key in enumerate(keys, start=1):
            placed = self._placed.get(key)
            if placed is None or placed[1] < since_s:
                break
            lengths[placed[0]] = count  # a key stands for every page before it too
        return lengths
