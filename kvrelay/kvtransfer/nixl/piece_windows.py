"""The fence that gives a holder its pages back from a fetcher that has stalled.

A write to a stalled worker stays pending, and may read its source pages whenever that worker wakes.
So each piece of a fetch is read through a window, which is a further mapping of the holder's pools.
Once scratch memory is mapped over that window, the write can read only zeros. Its fetch has been
given up by then, so the fetcher never uses them. `endpoint.py` says where a fence is sound.
"""

from collections.abc import Sequence
from dataclasses import replace

from kvrelay.kernels import mappings
from kvrelay.kernels.memory import Pool
from kvrelay.kvtransfer.nixl.agent import Agent, Region


class PieceWindows:
    """Has a window for each piece in flight, and reuses them. Only the agent's thread calls it."""

    def __init__(self, agent: Agent, pools: Sequence[Pool]) -> None:
        """A window can be taken only if every pool lies in a memfd."""
        self._agent = agent
        self._regions = [Region.of(pool) for pool in pools]
        self._memfds = [pool.fd for pool in pools if pool.fd is not None]
        self._free: list[list[Region]] = []
        self._taken: dict[str, list[Region]] = {}  # by fetch id
        self._fenced: set[str] = set()

    def take(self, fetch_id: str) -> list[Region]:
        self._taken[fetch_id] = self._free.pop() if self._free else self._map_window()
        return self._taken[fetch_id]

    def fence(self, fetch_id: str) -> None:
        """Does nothing if the fetch's write has ended meanwhile."""
        for region in self._taken.get(fetch_id, ()):
            mappings.cover(region.address, region.size_bytes)
            self._fenced.add(fetch_id)

    def give_back(self, fetch_id: str) -> None:
        """Is told that a write has ended, whether or not it had a window."""
        window = self._taken.pop(fetch_id, None)
        if window is None:
            return
        if fetch_id in self._fenced:
            self._fenced.remove(fetch_id)
            for region, memfd in zip(window, self._memfds, strict=True):
                mappings.uncover(region.address, region.size_bytes, memfd)
        self._free.append(window)

    def _map_window(self) -> list[Region]:
        window = [
            replace(region, address=mappings.map_file(memfd, region.size_bytes))
            for region, memfd in zip(self._regions, self._memfds, strict=True)
        ]
        self._agent.register(window)
        return window
