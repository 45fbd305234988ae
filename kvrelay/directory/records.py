"""Keeps records for gateways in Redis, for a limited time and within a limit on its memory.

A record is a hash. It is begun when its request arrives, and finished with the reply. Meanwhile its
gateway renews a lease on it, so that any other gateway can tell when that one has died. Each change
is one script, so a record leaves the state `running` exactly once, whoever races for it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from itertools import chain
from typing import Any, NamedTuple

from kvrelay.directory import failures, schema
from kvrelay.errors import StartError, UnavailableError

KEY_PREFIX = "kvrelay:response:"
LEASE_S = schema.EXPIRY_S
_RENEWAL_S = 0.5  # A gateway also learns this late that another has cancelled one of its records.
_TIMEOUT_S = 2.0
_RECOVERY_POLL_S = 0.1
_MAX_CONNECTIONS = 16
# Records leave the rest of Redis's `maxmemory` to the directory. So whatever the eviction policy
# is, they make Redis neither evict the directory's keys nor refuse its writes.
_SHARE_OF_MAXMEMORY = 0.75
_ACL_RULES = "+evalsha +script|load +info +time +pexpire"

logger = logging.getLogger(__name__)

# Only `_BEGIN` checks for room, so a record that was begun can always be finished, read or deleted.
# Leases use Redis's clock, because the gateways' clocks may differ.
_PRELUDE = f"""#!lua flags=allow-oom
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local ttl = tonumber(ARGV[1])

local function renew(key)
    redis.call('HSET', key, 'lease', now + {LEASE_S * 1000})
    redis.call('PEXPIRE', key, ttl + {LEASE_S * 1000})
end

local function is_running(key)
    return redis.call('HGET', key, 'state') == 'running'
end

local function stop(key, state)
    redis.call('HSET', key, 'state', state)
    redis.call('PEXPIRE', key, ttl)
end

-- A lost record keeps the expiry of its last renewal, however late the loss is noticed.
local function stop_if_lost(key)
    if is_running(key) and tonumber(redis.call('HGET', key, 'lease')) < now then
        redis.call('HSET', key, 'state', 'lost')
    end
end
"""
# Redis's figure for its memory includes this command, and so the record.
_BEGIN = f"""
local memory = redis.call('INFO', 'memory')
local used = tonumber(memory:match('used_memory:(%d+)'))
local maxmemory = tonumber(memory:match('\\nmaxmemory:(%d+)') or 0)
if maxmemory > 0 and used > {_SHARE_OF_MAXMEMORY} * maxmemory then
    return 'maxmemory'
end
if used > tonumber(ARGV[2]) then
    return 'limit'
end
redis.call('HSET', KEYS[1], 'state', 'running', unpack(ARGV, 3))
renew(KEYS[1])
return 'begun'
"""
_UPDATE = """
if is_running(KEYS[1]) then
    redis.call('HSET', KEYS[1], unpack(ARGV, 2))
end
"""
_FINISH = """
if is_running(KEYS[1]) then
    redis.call('HSET', KEYS[1], unpack(ARGV, 2))
    stop(KEYS[1], 'finished')
end
return redis.call('HGET', KEYS[1], 'state')
"""
_RENEW = """
local states = {}
for position, key in ipairs(KEYS) do
    if is_running(key) then
        renew(key)
    end
    states[position] = redis.call('HGET', key, 'state')
end
return states
"""
_READ = """
stop_if_lost(KEYS[1])
return redis.call('HMGET', KEYS[1], 'state', unpack(ARGV, 2))
"""
_CANCEL = """
if is_running(KEYS[1]) then
    stop(KEYS[1], 'cancelled')
end
"""
_DELETE = "return redis.call('DEL', KEYS[1])"

Fields = Mapping[str, bytes]


class State(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    CANCELLED = "cancelled"
    LOST = "lost"  # Its lease ran out.
    MISSING = "missing"  # It never existed, has expired or was deleted.

    @classmethod
    def parse(cls, stored: bytes | None) -> "State":
        return cls(stored.decode()) if stored else cls.MISSING


class Record(NamedTuple):
    state: bytes | None  # It is left unparsed, because a newer format may have other states.
    fields: Fields


class RecordStore:
    """A call raises UnavailableError, with a message for the client, if Redis fails it."""

    def __init__(self, redis: Any, ttl_s: float, limit_mib: int) -> None:
        self._redis = redis
        self._ttl_ms = round(ttl_s * 1000)
        self._limit_mib = limit_mib
        self._scripts = {
            body: redis.register_script(_PRELUDE + body)
            for body in (_BEGIN, _UPDATE, _FINISH, _RENEW, _READ, _CANCEL, _DELETE)
        }
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._leases: dict[str, Callable[[State], object]] = {}
        self._renewing: asyncio.Task[None] | None = None
        self._recovering: asyncio.Task[None] | None = None  # It runs while Redis is unreachable.
        self._discarded: set[str] = set()  # These are deleted as soon as Redis is back.
        self._last_warning = ""

    async def check(self) -> None:
        """Raises StartError unless Redis runs every command that the store sends."""
        probe = f"{_PRELUDE} redis.call('INFO', 'memory') redis.call('PEXPIRE', KEYS[1], 1)"
        try:
            await self._redis.register_script(probe)([KEY_PREFIX + "probe"], [0])
        except failures.expected() as error:
            raise StartError(
                f"--response-store-ttl cannot use this Redis: {str(error).rstrip('.')}. "
                f"It needs Redis 7.0 or later, and an ACL that also has {_ACL_RULES}."
            ) from None

    async def begin(self, name: str, fields: Fields, on_stop: Callable[[State], object]) -> None:
        """Writes a running record, and renews its lease until `release`.

        `on_stop` is called if the record is cancelled, lost or deleted meanwhile.
        """
        may_be_sent = not self._is_unreachable
        try:
            outcome = await self._run(_BEGIN, [name], self._limit_mib << 20, *_flat(fields))
        except UnavailableError:
            if may_be_sent:  # A Redis that was only slow will still run the command.
                await self.discard(name)
            raise
        if outcome != b"begun":
            limit = f"{self._limit_mib} MiB (--response-store-mib)"
            if outcome == b"maxmemory":
                limit = f"{_SHARE_OF_MAXMEMORY:.0%} of its maxmemory"
            raise self._failure(f"The response store is full: Redis would hold more than {limit}.")
        self._last_warning = ""
        self._leases[name] = on_stop
        if self._renewing is None or self._renewing.done():
            self._renewing = asyncio.create_task(self._renew_leases())

    async def update(self, name: str, fields: Fields) -> None:
        """Changes a record if it is still running."""
        await self._run(_UPDATE, [name], *_flat(fields))

    async def finish(self, name: str, fields: Fields) -> State:
        """Finishes a record if it is still running, and returns the state that it then has."""
        return State.parse(await self._run(_FINISH, [name], *_flat(fields)))

    def release(self, name: str) -> None:
        """Stops renewing the lease."""
        self._leases.pop(name, None)

    async def read(self, name: str, field_names: Sequence[str]) -> Record:
        """Returns those of the fields that exist, which for a missing record is none."""
        state, *values = await self._run(_READ, [name], *field_names)
        pairs = zip(field_names, values, strict=True)
        return Record(state, {field: value for field, value in pairs if value is not None})

    async def cancel(self, name: str) -> None:
        """Cancels a record if it is still running."""
        await self._run(_CANCEL, [name])

    async def delete(self, name: str) -> bool:
        """Returns whether the record existed."""
        return bool(await self._run(_DELETE, [name]))

    async def discard(self, name: str) -> None:
        """Deletes a record now, or after an outage. It never raises UnavailableError."""
        try:
            await self.delete(name)
        except UnavailableError:
            if self._is_unreachable:
                self._discarded.add(name)

    @property
    def _is_unreachable(self) -> bool:
        return self._recovering is not None and not self._recovering.done()

    async def _renew_leases(self) -> None:
        while True:
            await asyncio.sleep(_RENEWAL_S)
            names = list(self._leases)
            if not names:
                return
            with suppress(UnavailableError):
                states = map(State.parse, await self._run(_RENEW, names))
                for name, state in zip(names, states, strict=True):
                    was_stopped = state not in (State.RUNNING, State.FINISHED)
                    if was_stopped and (on_stop := self._leases.pop(name, None)):
                        on_stop(state)

    async def _run(self, script: str, names: Sequence[str], *arguments: bytes | str | int) -> Any:
        keys = [KEY_PREFIX + name for name in names]
        unreachable = "The response store is unavailable: Redis does not answer."
        async with self._connections:
            # During an outage, only the first calls wait for the timeout.
            if self._is_unreachable:
                raise UnavailableError(unreachable)
            try:
                return await _in_time(self._scripts[script](keys, [self._ttl_ms, *arguments]))
            except failures.expected() as error:
                if failures.is_read_only(error):
                    # After a failover, a new connection to the same name reaches the new primary.
                    with suppress(*failures.expected()):
                        await self._redis.connection_pool.disconnect(inuse_connections=False)
                if not failures.is_outage(error):
                    cause = failures.explain(error)
                    raise self._failure(f"The response store cannot use Redis: {cause}") from None
                if not self._is_unreachable:
                    self._recovering = asyncio.create_task(self._wait_for_redis())
                raise self._failure(unreachable, detail=str(error)) from None

    async def _wait_for_redis(self) -> None:
        while True:
            with suppress(*failures.expected()):
                await _in_time(self._redis.ping())
                while self._discarded:
                    await _in_time(self._redis.delete(KEY_PREFIX + self._discarded.pop()))
                return
            await asyncio.sleep(_RECOVERY_POLL_S)

    def _failure(self, message: str, detail: str = "") -> UnavailableError:
        """Also logs it, once while the trouble lasts. Only the log gets `detail`."""
        if message != self._last_warning:
            self._last_warning = message
            logger.warning("%s", f"{message} {detail}".rstrip())
        return UnavailableError(message)


async def _in_time(command: Awaitable[Any]) -> Any:
    """Raises TimeoutError if Redis is slow, which counts as an outage."""
    async with asyncio.timeout(_TIMEOUT_S):
        try:
            return await command
        finally:
            failures.raise_if_cancelled()


def _flat(fields: Fields) -> list[str | bytes]:
    return list(chain.from_iterable(fields.items()))
