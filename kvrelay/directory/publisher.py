"""Keeps one member's entries in Redis up to date, off the path of any request."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from kvrelay.directory import failures, schema
from kvrelay.directory.index import Tier
from kvrelay.directory.tier_log import TierLog

_BATCH_S = 0.1  # Changes are collected for this long, and sent together.
_BACKLOG_PAUSE_S = 0.02  # This lies between the pieces of a tier's snapshot.
_RETRY_S = 0.5
_WITHDRAW_TIMEOUT_S = 0.5
_EVENTS_KEPT = 2048
_SEQ_GAP = 2  # Skipping an event number tells routers to read this member's keys afresh.

logger = logging.getLogger(__name__)


class Publisher:
    """Sends a member's changes to Redis, or a whole snapshot if Redis may have missed something.

    `member`, `blocks` and `handoffs` return the member's present state: its description, the hashes
    of its pool's blocks, and the owner of each open handoff's pages.
    """

    def __init__(
        self,
        redis: Any,
        member: Callable[[], schema.Member],
        blocks: Callable[[], Iterable[bytes]] = tuple,
        handoffs: Callable[[], dict[str, str]] = dict,
    ) -> None:
        self._redis = redis
        self._get_member = member
        self._get_blocks = blocks
        self._get_handoffs = handoffs
        self._block_changes: dict[bytes, bool] = {}  # by block hash: whether it is present now
        self._tier_logs: dict[Tier, TierLog] = {}
        self._changed = asyncio.Event()
        self._seq = 0  # the number of the last event that was sent
        self._in_sync = False  # whether Redis is known to hold everything up to that event

    def add_tier(self, tier: Tier, blocks: Callable[[], Iterable[bytes]]) -> TierLog:
        """Lists a tier too. `blocks` returns all its hashes, and the log is told of changes."""
        self._tier_logs[tier] = TierLog(blocks, on_change=self.touch)
        return self._tier_logs[tier]

    def block_changed(self, block_hash: bytes, present: bool) -> None:
        self._block_changes[block_hash] = present
        self._changed.set()

    def touch(self) -> None:
        """Notes that the member's load or handoffs have changed."""
        self._changed.set()

    async def run(self) -> None:
        """Publishes until it is cancelled, and then removes the member from the directory."""
        reachable = True
        try:
            while True:
                await self._wait_for_next_update(reachable=reachable)
                failure = await self.publish()
                failures.raise_if_cancelled()
                if failure and reachable:
                    logger.warning("%s", failures.describe_for_log(failure))
                reachable = failure is None
        finally:
            with suppress(*failures.expected()):
                async with asyncio.timeout(_WITHDRAW_TIMEOUT_S):
                    await self._withdraw()

    async def publish(self) -> Exception | None:
        """Sends one update, and returns the error if Redis did not take it."""
        is_snapshot = not self._in_sync
        previous_seq = self._seq
        self._seq += _SEQ_GAP if is_snapshot else 1
        transaction = self._prepare_update(is_snapshot=is_snapshot)
        self._in_sync = False
        try:
            stored_seq, *_ = await transaction.execute()
        except failures.expected() as error:
            if failures.is_read_only(error):
                # After a failover, a new connection to the same name reaches the new primary.
                with suppress(*failures.expected()):
                    await self._redis.connection_pool.disconnect(inuse_connections=False)
            return error
        # Any other stored number means that Redis has lost data, so a snapshot must follow.
        self._in_sync = is_snapshot or int(stored_seq or 0) == previous_seq
        return None

    async def _wait_for_next_update(self, *, reachable: bool) -> None:
        if not self._in_sync:
            await asyncio.sleep(_BATCH_S if reachable else _RETRY_S)
        elif any(log.has_backlog for log in self._tier_logs.values()):
            await asyncio.sleep(_BACKLOG_PAUSE_S)
        else:
            await asyncio.sleep(_BATCH_S)
            await self._wait_for_change_or_heartbeat()

    async def _wait_for_change_or_heartbeat(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(schema.HEARTBEAT_S):
                await self._changed.wait()

    def _prepare_update(self, *, is_snapshot: bool) -> Any:
        """Returns a transaction whose first result is the event number that Redis held before."""
        member = self._get_member()
        keys = schema.MemberKeys.of(member.id)
        added, removed = self._take_block_changes()
        event_blocks = {"added": b"".join(added), "removed": b"".join(removed)}

        transaction = self._redis.pipeline(transaction=True)
        transaction.hget(keys.member, "seq")
        if is_snapshot:
            transaction.delete(keys.blocks)
            added = list(self._get_blocks())
            removed = []
            event_blocks = {"added": b"", "removed": b""}  # Routers will read the whole set.
        if added:
            transaction.sadd(keys.blocks, *added)
        if removed:
            transaction.srem(keys.blocks, *removed)

        transaction.delete(keys.handoffs)
        if owners := self._get_handoffs():
            transaction.hset(keys.handoffs, mapping=owners)

        tier_positions = self._write_tier_logs(transaction, member.id, is_snapshot=is_snapshot)
        member = replace(member, tiers=tier_positions)
        record = {"seq": self._seq, "member": json.dumps(asdict(member))}
        transaction.hset(keys.member, mapping=record)
        transaction.sadd(schema.MEMBERS, member.id)
        event = {"id": member.id, **record, **event_blocks}
        transaction.xadd(schema.EVENTS, event, maxlen=_EVENTS_KEPT)
        for key in (*keys, schema.MEMBERS, schema.EVENTS):
            transaction.expire(key, schema.EXPIRY_S)
        return transaction

    def _write_tier_logs(
        self, transaction: Any, member_id: str, *, is_snapshot: bool
    ) -> dict[str, str]:
        """Returns the id of each log's last entry."""
        for tier, log in self._tier_logs.items():
            key = schema.tier_key(member_id, tier)
            if is_snapshot:
                log.relist()
            if log.has_backlog:
                self.touch()  # Changes may be waiting behind the backlog.
            log.write(transaction, key)
            transaction.expire(key, schema.EXPIRY_S)
        return {tier: str(log.position) for tier, log in self._tier_logs.items()}

    def _take_block_changes(self) -> tuple[list[bytes], list[bytes]]:
        """Returns the hashes that were added, and those that were removed, since the last call."""
        changes = self._block_changes
        self._block_changes = {}
        self._changed.clear()
        added = [block_hash for block_hash, present in changes.items() if present]
        removed = [block_hash for block_hash, present in changes.items() if not present]
        return added, removed

    async def _withdraw(self) -> None:
        member_id = self._get_member().id
        transaction = self._redis.pipeline(transaction=True)
        tier_keys = [schema.tier_key(member_id, tier) for tier in self._tier_logs]
        transaction.delete(*schema.MemberKeys.of(member_id), *tier_keys)
        transaction.srem(schema.MEMBERS, member_id)
        # The gap makes routers look the member up, and so find at once that it has gone.
        event = {"id": member_id, "seq": self._seq + _SEQ_GAP}
        transaction.xadd(schema.EVENTS, event, nomkstream=True)
        await transaction.execute()
