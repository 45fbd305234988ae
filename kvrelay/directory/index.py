"""A router's indexes of which workers hold which blocks, in their pools and in their tiers."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from itertools import compress, count
from typing import NamedTuple

# A tier's blocks are known by this much of their hashes. A false match only misleads a router.
SHORT_HASH_BYTES = 8

_FREE_BIT = ""
_SHRINK_FACTOR = 4
_SHARDS = 256
_SHARD_SHIFT = 56  # The highest byte of a short hash picks its shard.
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
                lengths |= dict.fromkeys(self.workers_in(dropped_out), matched)
                matching = still_matching
        return lengths | dict.fromkeys(self.workers_in(matching), len(block_hashes))

    def holder_bits(self, block_hash: bytes) -> int:
        """Returns a number that is equal for blocks with the same holders."""
        return self._holders.get(block_hash, 0)

    def workers_in(self, holder_bits: int) -> Iterable[str]:
        return compress(self._worker_at, _bit_flags(holder_bits))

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


class _Owner(NamedTuple):
    worker: str
    tier: Tier


class TierIndex:
    """Maps each block to the tiers that hold it. It may have millions of entries.

    Each listing of a tier has a bit, and a block's holders are one integer of those bits. Nothing
    else is kept for a listing, so workers that share a disk share their entries too. A listing is
    dropped by retiring its bit, which `sweep` later clears from the entries. These are in shards,
    so that neither a sweep nor the growth of a table ever takes long.
    """

    def __init__(self) -> None:
        self._shards: list[dict[int, int]] = [{} for _ in range(_SHARDS)]
        self._owner_at: list[_Owner | None] = []  # by bit position
        # An owner has several bits while it is listed anew. The last is that of the new listing.
        self._bits_of: dict[_Owner, list[int]] = {}
        self._live_bits = 0
        self._retired_bits = 0

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    @property
    def has_listings(self) -> bool:
        return bool(self._live_bits)

    def begin_listing(self, worker: str, tier: Tier) -> None:
        """Starts a tier's blocks afresh. The earlier ones count too, until `end_listing`."""
        taken = self._live_bits | self._retired_bits
        position = next(each for each in count() if not taken >> each & 1)
        if position == len(self._owner_at):
            self._owner_at.append(None)
        owner = _Owner(worker, tier)
        self._owner_at[position] = owner
        self._bits_of.setdefault(owner, []).append(1 << position)
        self._live_bits |= 1 << position

    def end_listing(self, worker: str, tier: Tier) -> None:
        bits = self._bits_of[_Owner(worker, tier)]
        self._retire(bits[:-1])
        del bits[:-1]

    def add(self, worker: str, tier: Tier, short_hashes: bytes) -> None:
        bit = self._bits_of[_Owner(worker, tier)][-1]
        shared: dict[int, int] = {}  # Entries with equal holders get one integer object.
        for key in _keys(short_hashes):
            shard = self._shards[key >> _SHARD_SHIFT]
            holders = shard.get(key, 0) | bit
            shard[key] = shared.setdefault(holders, holders)

    def remove(self, worker: str, tier: Tier, short_hashes: bytes) -> None:
        other_bits = ~sum(self._bits_of[_Owner(worker, tier)])
        for key in _keys(short_hashes):
            shard = self._shards[key >> _SHARD_SHIFT]
            if holders := shard.get(key, 0) & other_bits:
                shard[key] = holders
            else:
                shard.pop(key, None)

    def forget(self, worker: str) -> None:
        for tier in Tier:
            self._retire(self._bits_of.pop(_Owner(worker, tier), []))

    def sweep(self) -> Iterator[None]:
        """Frees the memory and the bits of dropped listings. It yields after each small step."""
        swept_bits = self._retired_bits
        if not swept_bits:
            return
        other_bits = ~swept_bits
        shared: dict[int, int] = {}
        for number in range(_SHARDS):
            self._shards[number] = {
                key: shared.setdefault(rest, rest)
                for key, holders in self._shards[number].items()
                if (rest := holders & other_bits)
            }
            yield
        self._retired_bits &= other_bits

    def holder_bits(self, block_hash: bytes) -> int:
        """Returns a number that is equal for blocks with the same holders."""
        key = int.from_bytes(block_hash[:SHORT_HASH_BYTES], "little")
        return self._shards[key >> _SHARD_SHIFT].get(key, 0) & self._live_bits

    def fastest_tiers(self, holder_bits: int) -> dict[str, Tier]:
        """Returns each of those holders, with the fastest of its tiers among them."""
        tiers: dict[str, Tier] = {}
        for worker, tier in filter(None, compress(self._owner_at, _bit_flags(holder_bits))):
            if tier is Tier.HOST or worker not in tiers:
                tiers[worker] = tier
        return tiers

    def _retire(self, bits: Iterable[int]) -> None:
        for bit in bits:
            self._owner_at[bit.bit_length() - 1] = None
            self._live_bits ^= bit
            self._retired_bits |= bit


def _bit_flags(bits: int) -> bytes:
    """Returns a byte for each bit, lowest first, without a loop in Python."""
    return f"{bits:b}".encode()[::-1].translate(_DIGITS_TO_FLAGS)


def _keys(short_hashes: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(short_hashes) // SHORT_HASH_BYTES}Q", short_hashes)
