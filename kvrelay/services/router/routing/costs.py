"""Weighs loading and fetching a prompt's pages against computing them, by measured rates."""

from dataclasses import dataclass
from functools import cached_property

# A page that must be moved never counts as cheaper than this share of computing it. However fast
# the move is, it takes a second place in some cache, and pushes another page out.
_LEAST_HOST_COST = 0.03
_LEAST_DISK_COST = 0.06
_LEAST_PEER_COST = 0.25
# Computing also takes the processor from other requests, so a fetch may take this much longer.
_FETCH_PREFERENCE = 2
# A fetch that is this short is always made. Its time is mostly latency, which no rate predicts.
_SHORT_FETCH_S = 0.1


@dataclass(frozen=True)
class Rates:
    """How many prompt tokens a second a worker gets in each way. An unknown rate is 0.

    A cost is the time that a token takes in that way, as a share of the time to compute it. While
    either rate is unknown, the move counts as fast.
    """

    computed: float = 0.0
    from_host: float = 0.0
    from_disk: float = 0.0
    from_peers: float = 0.0

    @cached_property
    def host_cost(self) -> float:
        return self._cost(self.from_host, _LEAST_HOST_COST)

    @cached_property
    def disk_cost(self) -> float:
        return self._cost(self.from_disk, _LEAST_DISK_COST)

    @cached_property
    def peer_cost(self) -> float:
        return self._cost(self.from_peers, _LEAST_PEER_COST)

    def _cost(self, rate: float, least: float) -> float:
        return min(max(self.computed * _seconds(1, rate), least), 1.0)


def is_worth_fetching(tokens: int, tokens_on_disk: int, fetcher: Rates, holder: Rates) -> bool:
    """`tokens_on_disk` are those among `tokens` that the holder must read from its disk first."""
    if not fetcher.computed:
        return True
    fetch_s = _seconds(tokens, fetcher.from_peers) + _seconds(tokens_on_disk, holder.from_disk)
    return fetch_s <= max(_SHORT_FETCH_S, _FETCH_PREFERENCE * tokens / fetcher.computed)


def _seconds(tokens: int, rate: float) -> float:
    return tokens / rate if rate else 0.0
