"""Follows the directory, so that a router decides from memory and never waits for Redis."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from kvrelay.directory import failures, schema
from kvrelay.directory.index import BlockIndex, Tier, TierIndex
from kvrelay.directory.tier_log import LogPosition
from kvrelay.engine.cache.block_hash import BLOCK_HASH_BYTES
from kvrelay.errors import StartError

_RETRY_S = 0.5
_STREAM_START = b"0"
_LOG_START = LogPosition(0, 0)
_LOG_ENTRIES_PER_READ = 32

logger = logging.getLogger(__name__)


class _LastEvent(NamedTuple):
    seq: int
    seen_at_s: float


class DirectoryView:
    """A router's copy of the directory. While Redis is down, it keeps what it last knew."""

    def __init__(self, redis: Any) -> None:
        self.members: dict[str, schema.Member] = {}
        self.blocks = BlockIndex()
        self.tiers = TierIndex()
        self.connected = False
        # This is called whenever a member was read afresh, as every new member is.
        self.on_join: Callable[[], None] = lambda: None
        # This is called with every update of a member's description.
        self.on_member: Callable[[schema.Member], None] = lambda member: None
        self._redis = redis
        self._cursor = _STREAM_START  # the id of the last entry that was read from the stream
        self._last_events: dict[str, _LastEvent] = {}  # by member
        # These two are by member and tier. They have the last entry that was read from each log,
        # and the last entry of each log that has more to read.
        self._log_cursors: dict[tuple[str, Tier], LogPosition] = {}
        self._unread_logs: dict[tuple[str, Tier], LogPosition] = {}

    async def load_at_start(self) -> None:
        """Redis may fail just after the connection to it was checked."""
        try:
            await self.load()
        except failures.expected() as error:
            cause = failures.explain(error)
            raise StartError(f"Cannot read the workers from Redis: {cause}") from None

    async def load(self) -> None:
        """Reads the members and their pools. `run` reads their tiers, which may take seconds."""
        # Taking the cursor first means that no event is missed. An event that the members' keys
        # already include is later skipped by its number.
        newest = await self._redis.xrevrange(schema.EVENTS, count=1)
        self._cursor = _STREAM_START
        if newest:
            self._cursor, _ = newest[0]
        for member in await _list_members(self._redis):
            await self._reload(member.id)
        self.connected = True

    async def run(self) -> None:
        """Follows events until it is cancelled. After any failure it loads everything anew."""
        last_failure: type[Exception] | None = None
        while True:
            failures.raise_if_cancelled()
            try:
                if not self.connected:
                    await self.load()
                await self._follow_events()
                await self._reload_silent_members()
                await self._read_tier_logs()
                for _ in self.tiers.sweep():
                    await asyncio.sleep(0)
                last_failure = None
            except Exception as error:
                if type(error) is not last_failure:  # An outage is logged once, not at each try.
                    is_expected = isinstance(error, failures.expected())
                    logger.warning("%s", failures.describe_for_log(error), exc_info=not is_expected)
                last_failure = type(error)
                self.connected = False
                await asyncio.sleep(_RETRY_S)

    async def _follow_events(self) -> None:
        block_ms = None if self._unread_logs else int(schema.HEARTBEAT_S * 1000)
        reply = await self._redis.xread({schema.EVENTS: self._cursor}, block=block_ms)
        for entry_id, event in _entries_in(reply, schema.EVENTS):
            self._cursor = entry_id
            await self._apply(event)

    async def _read_tier_logs(self) -> None:
        """Reads a piece of each log that has news, and lets requests go first after each entry."""
        for log, last in list(self._unread_logs.items()):
            key = schema.tier_key(*log)
            cursor = str(self._log_cursors.get(log, _LOG_START))
            reply = await self._redis.xread({key: cursor}, count=_LOG_ENTRIES_PER_READ)
            entries = _entries_in(reply, key)
            for entry_id, entry in entries:
                self._apply_log_entry(*log, LogPosition.parse(entry_id.decode()), entry)
                await asyncio.sleep(0)
            if not entries or self._log_cursors[log] >= last:
                del self._unread_logs[log]

    def _apply_log_entry(
        self, member_id: str, tier: Tier, position: LogPosition, entry: dict[bytes, bytes]
    ) -> None:
        if position.generation != self._log_cursors.get((member_id, tier), _LOG_START).generation:
            self.tiers.begin_listing(member_id, tier)
        self._log_cursors[member_id, tier] = position
        self.tiers.add(member_id, tier, entry[b"added"])
        self.tiers.remove(member_id, tier, entry[b"removed"])
        if int(entry[b"whole"]):
            self.tiers.end_listing(member_id, tier)

    async def _reload_silent_members(self) -> None:
        """Looks up the members whose keys should have expired, because expiry sends no event."""
        expired_before_s = time.monotonic() - schema.EXPIRY_S
        for member_id, last_event in list(self._last_events.items()):
            if last_event.seen_at_s < expired_before_s:
                await self._reload(member_id)

    async def _apply(self, event: dict[bytes, bytes]) -> None:
        member_id = event[b"id"].decode()
        seq = int(event[b"seq"])
        last_event = self._last_events.get(member_id)
        expected_seq = last_event.seq + 1 if last_event else 0
        if seq < expected_seq:
            return
        if seq > expected_seq:
            await self._reload(member_id)
        elif member := _parse_member(event[b"member"]):
            self.blocks.add(member_id, _split_hashes(event[b"added"]))
            self.blocks.remove(member_id, _split_hashes(event[b"removed"]))
            self._update_member(member, seq)

    async def _reload(self, member_id: str) -> None:
        """Replaces all that is known of a member with what its keys hold now."""
        transaction = self._redis.pipeline(transaction=True)
        transaction.hmget(schema.member_key(member_id), "seq", "member")
        transaction.smembers(schema.blocks_key(member_id))
        (seq, record), block_hashes = await transaction.execute()
        self.blocks.forget(member_id)
        member = _parse_member(record)
        if member is None:
            self._forget_member(member_id)
            return
        self.blocks.add(member_id, block_hashes)
        self._update_member(member, int(seq))
        self.on_join()

    def _update_member(self, member: schema.Member, seq: int) -> None:
        self.members[member.id] = member
        self._last_events[member.id] = _LastEvent(seq, seen_at_s=time.monotonic())
        for tier in Tier:
            last = LogPosition.parse(member.tiers[tier]) if tier in member.tiers else _LOG_START
            if last > self._log_cursors.get((member.id, tier), _LOG_START):
                self._unread_logs[member.id, tier] = last
        self.on_member(member)

    def _forget_member(self, member_id: str) -> None:
        self.members.pop(member_id, None)
        self._last_events.pop(member_id, None)
        self.tiers.forget(member_id)
        for tier in Tier:
            self._log_cursors.pop((member_id, tier), None)
            self._unread_logs.pop((member_id, tier), None)


async def read_members(redis: Any) -> list[schema.Member]:
    """Returns the members once, for a caller that keeps no view. Returns none if Redis fails."""
    try:
        return await _list_members(redis)
    except failures.expected():
        return []


async def _list_members(redis: Any) -> list[schema.Member]:
    member_ids = [raw_id.decode() for raw_id in await redis.smembers(schema.MEMBERS)]
    pipeline = redis.pipeline(transaction=False)
    for member_id in member_ids:
        pipeline.hget(schema.member_key(member_id), "member")
    records = dict(zip(member_ids, await pipeline.execute(), strict=True))
    expired = [member_id for member_id, record in records.items() if record is None]
    if expired:
        await redis.srem(schema.MEMBERS, *expired)  # A member that is alive adds itself again.
    members = (_parse_member(record) for record in records.values())
    return [member for member in members if member]


def _entries_in(reply: Any, key: str) -> Any:
    """Returns the (id, fields) pairs in XREAD's reply, which differs between RESP2 and RESP3."""
    if not reply:
        return []
    if isinstance(reply, dict):  # RESP3
        return reply[key.encode()][0]
    _stream_name, entries = reply[0]
    return entries


def _parse_member(record: bytes | None) -> schema.Member | None:
    """Returns None if the member has expired, or if another program wrote its record."""
    if record is None:
        return None
    try:
        fields = json.loads(record)
        return schema.Member(
            fields["id"], fields["role"], fields["address"], fields["load"], fields.get("tiers", {})
        )
    except (ValueError, KeyError, TypeError):
        logger.warning("A member's record in Redis cannot be read, and is skipped.")
        return None


def _split_hashes(joined: bytes) -> list[bytes]:
    starts = range(0, len(joined), BLOCK_HASH_BYTES)
    return [joined[start : start + BLOCK_HASH_BYTES] for start in starts]
