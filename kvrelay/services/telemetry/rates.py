"""Measures how fast a worker gets a prompt's KV, by computing it and by transferring it.

Routers compare these rates. A rate of 0 means that it is not known, and routers then fetch.
"""

from collections import deque
from time import monotonic
from typing import NamedTuple

_COMPUTE_SAMPLES = 64
_FEWEST_COMPUTED_TOKENS = 256
_TRANSFER_SAMPLES = 8
_FEWEST_TRANSFERS = 3  # The first ones also pay for opening a link or a file.
_SMALLEST_TRANSFER_TOKENS = 256  # A smaller transfer shows the latency, and not the rate.
_TRANSFER_MEMORY_S = 30.0


class _Sample(NamedTuple):
    tokens: int
    seconds: float
    ended_at_s: float


class ComputeRate:
    """The mean rate of the latest steps that computed a prompt's tokens."""

    def __init__(self) -> None:
        self._samples = deque[_Sample](maxlen=_COMPUTE_SAMPLES)

    def add(self, tokens: int, seconds: float) -> None:
        if tokens and seconds > 0:
            self._samples.append(_Sample(tokens, seconds, monotonic()))

    def per_second(self) -> float:
        tokens = sum(sample.tokens for sample in self._samples)
        if tokens < _FEWEST_COMPUTED_TOKENS:
            return 0.0
        return tokens / sum(sample.seconds for sample in self._samples)


class TransferRate:
    """The best rate of the latest large transfers, since the others may have waited in a queue.

    A bad rate stops routers from asking for transfers, so no new sample would ever correct it.
    Samples therefore expire, and the rate is then measured afresh.
    """

    def __init__(self) -> None:
        self._samples = deque[_Sample](maxlen=_TRANSFER_SAMPLES)

    def add(self, tokens: int, seconds: float) -> None:
        if tokens >= _SMALLEST_TRANSFER_TOKENS and seconds > 0:
            self._samples.append(_Sample(tokens, seconds, monotonic()))

    def per_second(self) -> float:
        expired_before_s = monotonic() - _TRANSFER_MEMORY_S
        fresh = [sample for sample in self._samples if sample.ended_at_s >= expired_before_s]
        if len(fresh) < _FEWEST_TRANSFERS:
            return 0.0
        return max(sample.tokens / sample.seconds for sample in fresh)
