"""A router's indexes of which workers hold which blocks, in their pools and in their tiers."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from itertools import compress

# A tier's blocks are known by this much of their hashes. A false match only misleads a router.
SHORT_HASH_BYTES = 8

_FREE_BIT = ""
_SHRINK_FACTOR = 4
_DIGITS_TO_FLAGS = bytes.maketrans(b"01", b"\0\1")


class Tier(StrEnum):
    """The places in which a worker keeps blocks outside its pool, with the fastest first."""

    HOST = "host"
    DISK = "disk"


class BlockIndex:
    """Maps each block hash to the workers that hold that block in their pools.

    Each worker has a bit, and a block's holders are one integer of those bits. So a look-up costs
    the same for any number of workers, and the garbage collector has no set per block to visit.
    """

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}  # by block hash
        self._hashes_of: dict[str, set[bytes]] = {}  # by worker
        self._bit_of: dict[str, int] = {}  # by worker: a power of two
        self._worker_at: list[str] = []  # by bit position
        self._peak_size = 0  # of `_holders`, since it was last rebuilt

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, worker: str, block_hashes: Iterable[bytes]) -> None:
        if worker not in self._bit_of:
            self._assign_bit(worker)
        bit = self._bit_of[worker]
        held = self._hashes_of[worker]
        holders = self._holders
        for block_hash in block_hashes:
            held.add(block_hash)
            others = holders.get(block_hash)
            # Most blocks have one holder. Storing `bit` itself lets them share one integer object.
            holders[block_hash] = others | bit if others else bit

    def remove(self, worker: str, block_hashes: Iterable[bytes]) -> None:
        held = self._hashes_of.get(worker, set())
        holders = self._holders
        self._peak_size = max(self._peak_size, len(holders))
        for block_hash in held.intersection(block_hashes):
            held.remove(block_hash)
            others = holders[block_hash] ^ self._bit_of[worker]
            if others:
                holders[block_hash] = others
            else:
                del holders[block_hash]
        if len(holders) < self._peak_size // _SHRINK_FACTOR:
            self._rebuild_tables()

    def forget(self, worker: str) -> None:
        """Removes a worker with all its blocks, and frees its bit for another."""
        if worker not in self._bit_of:
            return
        self.remove(worker, self._hashes_of[worker])
        del self._hashes_of[worker]
        position = self._bit_of.pop(worker).bit_length() - 1
        self._worker_at[position] = _FREE_BIT

    def prefix_pages(self, block_hashes: Sequence[bytes]) -> dict[str, int]:
        """Returns how many of the leading blocks each worker holds, if it holds the first."""
        if not block_hashes:
            return {}
        lengths: dict[str, int] = {}
        matching = self._holders.get(block_hashes[0], 0)  # the workers with every block so far
        for matched, block_hash in enumerate(block_hashes):
            if not matching:
                break
            still_matching = matching & self._holders.get(block_hash, 0)
            if still_matching != matching:
                dropped_out = matching ^ still_matching
                lengths |= dict.fromkeys(self._workers_in(dropped_out), matched)
                matching = still_matching
        return lengths | dict.fromkeys(self._workers_in(matching), len(block_hashes))

    def _assign_bit(self, worker: str) -> None:
        if _FREE_BIT not in self._worker_at:
            self._worker_at.append(_FREE_BIT)
        position = self._worker_at.index(_FREE_BIT)
        self._worker_at[position] = worker
        self._bit_of[worker] = 1 << position
        self._hashes_of[worker] = set()

    def _rebuild_tables(self) -> None:
        """Frees memory. Python's dicts and sets do not shrink when their entries are removed."""
        self._holders = dict(self._holders.items())
        self._hashes_of = {worker: set(held) for worker, held in self._hashes_of.items()}
        self._peak_size = 0

    def _workers_in(self, bits: int) -> Iterable[str]:
        """Returns the workers whose bits are set, without a loop in Python over every worker."""
        lowest_digit_first = f"{bits:b}".encode()[::-1]
        return compress(self._worker_at, lowest_digit_first.translate(_DIGITS_TO_FLAGS))
