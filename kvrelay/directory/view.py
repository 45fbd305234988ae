"""Follows the directory, so that a router decides from memory and never waits for Redis."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from typing import Any

from kvrelay.directory import schema
from kvrelay.directory.index import BlockIndex
from kvrelay.engine.cache.block_hash import BLOCK_HASH_BYTES

_RETRY_S = 0.5

logger = logging.getLogger(__name__)


async def read_members(redis: Any) -> list[schema.Member]:
    ids = [raw.decode() for raw in await redis.smembers(schema.MEMBERS)]
    batch = redis.pipeline(transaction=False)
    for member_id in ids:
        batch.hget(schema.member_key(member_id), "member")
    records = dict(zip(ids, await batch.execute(), strict=True))
    if expired := [member_id for member_id in ids if records[member_id] is None]:
        await redis.srem(schema.MEMBERS, *expired)  # one that lives adds itself again
    return [member for member in map(_parse, records.values()) if member]


class DirectoryView:
    def __init__(self, redis: Any) -> None:
        self.members: dict[str, schema.Member] = {}
        self.blocks = BlockIndex()
        self.connected = False
        self.on_join: Callable[[], None] = lambda: None
        self.on_member: Callable[[schema.Member], None] = lambda member: None
        self._redis = redis
        self._cursor = b"0"
        self._heard: dict[str, tuple[int, float]] = {}  # each member's last event number and time

    async def load(self) -> None:
        # The cursor first: an event that the snapshots already include is skipped by its number.
        newest = await self._redis.xrevrange(schema.EVENTS, count=1)
        self._cursor = newest[0][0] if newest else b"0"
        for member in await read_members(self._redis):
            await self._reload(member.id)
        self.connected = True

    async def run(self) -> None:
        """Runs until it is cancelled. After any failure it says why, and loads everything anew."""
        last_failure = ""
        while True:
            schema.check_cancelled()
            try:
                if not self.connected:
                    await self.load()
                await self._follow()
                last_failure = ""
            except Exception as error:
                if type(error).__name__ != last_failure:
                    is_expected = isinstance(error, schema.FAILURES)
                    logger.warning("%s", schema.describe_failure(error), exc_info=not is_expected)
                last_failure = type(error).__name__
                self.connected = False
                await asyncio.sleep(_RETRY_S)

    async def _follow(self) -> None:
        block_ms = int(schema.HEARTBEAT_S * 1000)
        reply = await self._redis.xread({schema.EVENTS: self._cursor}, block=block_ms)
        for self._cursor, event in _events_in(reply):
            await self._apply(event)
        silent_since = time.monotonic() - schema.EXPIRY_S
        for member_id in [m for m, (_, at) in self._heard.items() if at < silent_since]:
            await self._reload(member_id)

    async def _apply(self, event: dict[bytes, bytes]) -> None:
        member_id, seq = event[b"id"].decode(), int(event[b"seq"])
        known_seq, _ = self._heard.get(member_id, (-1, 0.0))
        if seq > known_seq + 1:
            await self._reload(member_id)
        elif seq == known_seq + 1 and (member := _parse(event[b"member"])):
            self.blocks.add(member_id, _split(event[b"added"]))
            self.blocks.remove(member_id, _split(event[b"removed"]))
            self._note(member, seq)

    async def _reload(self, member_id: str) -> None:
        batch = self._redis.pipeline(transaction=True)
        batch.hmget(schema.member_key(member_id), "seq", "member")
        batch.smembers(schema.blocks_key(member_id))
        (seq, record), keys = await batch.execute()
        self.blocks.forget(member_id)
        if (member := _parse(record)) is None:
            self.members.pop(member_id, None)
            self._heard.pop(member_id, None)
            return
        self.blocks.add(member_id, keys)
        self._note(member, int(seq))
        self.on_join()

    def _note(self, member: schema.Member, seq: int) -> None:
        self.members[member.id] = member
        self._heard[member.id] = (seq, time.monotonic())
        self.on_member(member)


def _events_in(reply: Any) -> Any:
    """XREAD's reply for one stream, which redis-py shapes by the protocol."""
    if not reply:
        return []
    return reply[schema.EVENTS.encode()][0] if isinstance(reply, dict) else reply[0][1]


def _parse(record: bytes | None) -> schema.Member | None:
    """None if the member has expired, or if another program wrote its record."""
    if record is None:
        return None
    try:
        fields = json.loads(record)
        return schema.Member(fields["id"], fields["role"], fields["address"], fields["load"])
    except (ValueError, KeyError, TypeError):
        logger.warning("A member's record in Redis cannot be read, and is skipped.")
        return None


def _split(keys: bytes) -> list[bytes]:
    return [keys[at : at + BLOCK_HASH_BYTES] for at in range(0, len(keys), BLOCK_HASH_BYTES)]
