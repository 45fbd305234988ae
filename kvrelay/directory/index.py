"""A router's view of who holds which blocks."""

from collections.abc import Iterable, Sequence


class BlockIndex:
    def __init__(self) -> None:
        self._holders: dict[bytes, set[str]] = {}
        self._keys: dict[str, set[bytes]] = {}

    def add(self, worker: str, keys: Iterable[bytes]) -> None:
        held = self._keys.setdefault(worker, set())
        for key in keys:
            held.add(key)
            self._holders.setdefault(key, set()).add(worker)

    def remove(self, worker: str, keys: Iterable[bytes]) -> None:
        held = self._keys.get(worker, set())
        for key in held.intersection(keys):
            held.remove(key)
            self._holders[key].remove(worker)
            if not self._holders[key]:
                del self._holders[key]

    def forget(self, worker: str) -> None:
        self.remove(worker, self._keys.get(worker, ()))
        self._keys.pop(worker, None)

    def prefix_pages(self, keys: Sequence[bytes]) -> dict[str, int]:
        """For each worker that holds the first key, how many it holds in a row."""
        lengths: dict[str, int] = {}
        unbroken = self._holders.get(keys[0], set()) if keys else set()
        for count, key in enumerate(keys):
            holders = self._holders.get(key, set())
            lengths |= dict.fromkeys(unbroken - holders, count)
            if not (unbroken := unbroken & holders):
                break
        return lengths | dict.fromkeys(unbroken, len(keys))
