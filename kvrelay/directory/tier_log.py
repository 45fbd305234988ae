"""Lists the blocks of a worker's host or disk tier in Redis, a small piece at a time.

A tier can hold millions of blocks, so no single command may write, read or copy them all. Each tier
therefore has a stream of its own, its log. A log begins with a snapshot, in as many entries as that
takes, and goes on with changes. When the changes outweigh the snapshot, a new generation of the log
replaces the old one. An entry's id is its `LogPosition`.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kvrelay.directory.index import SHORT_HASH_BYTES

_ENTRY_HASHES = 4096
_ENTRY_OVERHEAD_HASHES = 64  # However few hashes an entry has, reading it costs as much as these.
_FEWEST_CHANGES_PER_GENERATION = 65536


class LogPosition(NamedTuple):
    generation: int
    number: int

    @classmethod
    def parse(cls, entry_id: str) -> "LogPosition":
        generation, number = entry_id.split("-")
        return cls(int(generation), int(number))

    def __str__(self) -> str:
        return f"{self.generation}-{self.number}"


class TierLog:
    """The writing end of one tier's log. `blocks` returns every block hash that the tier holds."""

    def __init__(
        self, blocks: Callable[[], Iterable[bytes]], on_change: Callable[[], None]
    ) -> None:
        self.position = LogPosition(0, 0)  # that of the last entry
        self._get_blocks = blocks
        self._on_change = on_change
        self._starts_over = True
        self._needs_snapshot = False
        self._has_sent_changes = False
        self._room_for_changes = 0  # in this generation, counted in hashes
        self._changes: dict[bytes, bool] = {}  # by block hash: whether it is present now
        # These are sent before any later change. No hash is in both.
        self._unsent_added: list[bytes] = []
        self._unsent_removed: list[bytes] = []

    @property
    def has_backlog(self) -> bool:
        """Whether the last entry has left something for the next."""
        return self._needs_snapshot or bool(self._unsent_added or self._unsent_removed)

    def block_changed(self, block_hash: bytes, present: bool) -> None:
        """Only a tier's first blocks call for an update. Later changes go with the next one.

        That is soon enough, because a block that leaves the pool causes an update itself.
        """
        self._changes[block_hash] = present
        if not self._has_sent_changes:
            self._on_change()

    def relist(self) -> None:
        """Has all blocks listed anew, as is needed after they have changed wholesale."""
        self._starts_over = True
        self._on_change()

    def write(self, transaction: Any, key: str) -> None:
        """Adds at most one entry to a transaction. Call `relist` if the transaction fails."""
        if self._starts_over or self._room_for_changes < 0:
            self._start_generation(transaction, key)
            return
        if self._needs_snapshot:
            self._take_snapshot()
        elif not self.has_backlog:
            if not self._changes:
                return
            self._take_changes()
        entry = {
            "added": _pop_piece(self._unsent_added),
            "removed": _pop_piece(self._unsent_removed),
            "whole": int(not self.has_backlog),  # The first such entry ends the snapshot.
        }
        self.position = LogPosition(self.position.generation, self.position.number + 1)
        transaction.xadd(key, entry, id=str(self.position))

    def _start_generation(self, transaction: Any, key: str) -> None:
        """The snapshot waits for the next update, so that none is made while Redis is down."""
        transaction.delete(key)
        self.position = LogPosition(self.position.generation + 1, 0)
        self._starts_over = False
        self._needs_snapshot = True
        self._room_for_changes = 0
        self._changes = {}

    def _take_snapshot(self) -> None:
        self._needs_snapshot = False
        self._changes = {}
        self._unsent_added = list(self._get_blocks())
        self._unsent_removed = []
        self._room_for_changes = max(len(self._unsent_added), _FEWEST_CHANGES_PER_GENERATION)

    def _take_changes(self) -> None:
        self._has_sent_changes = True
        changes = self._changes
        self._changes = {}
        self._unsent_added = [block_hash for block_hash, present in changes.items() if present]
        self._unsent_removed = [
            block_hash for block_hash, present in changes.items() if not present
        ]
        self._room_for_changes -= len(changes) + _ENTRY_OVERHEAD_HASHES


def _pop_piece(block_hashes: list[bytes]) -> bytes:
    """Removes as many hashes as an entry holds, and returns their short forms, joined."""
    piece = block_hashes[-_ENTRY_HASHES:]
    del block_hashes[-_ENTRY_HASHES:]
    return b"".join(block_hash[:SHORT_HASH_BYTES] for block_hash in piece)
