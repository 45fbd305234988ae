"""What is kept in Redis, and how to connect to a server that can keep it.

Every key expires unless its member keeps writing it. So a member that dies disappears by itself,
and a Redis that loses its data is filled again by the members.

Each write also appends an event to one stream, which routers follow. A member numbers its events in
`seq`. A router that finds a gap in those numbers reads that member's keys afresh.
"""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from kvrelay.directory import failures
from kvrelay.directory.index import Tier
from kvrelay.errors import StartError

MEMBERS = "kvrelay:members"  # a set of member ids
EVENTS = "kvrelay:events"  # a stream with the fields id, seq, member, added and removed
HEARTBEAT_S = 3.0  # A member writes at least this often.
EXPIRY_S = 10


_CONNECT_TIMEOUT_S = 1
_START_WAIT_S = 3.0
_START_POLL_S = 0.05
_BAD_URL = (
    "--redis-url is not valid. It must look like redis://[[user]:password@]host[:port][/db], with "
    "rediss:// for TLS, or unix:///path. Percent-encode any / ? # @ [ ] in the password (/ is %2F)."
)
# These are the options of redis-py that change neither its replies nor its number of connections.
_URL_OPTIONS = (
    "db username password protocol client_name health_check_interval retry_on_timeout "
    "socket_timeout socket_connect_timeout socket_keepalive socket_read_size"
).split()
_TLS_URL_OPTIONS = (
    "ssl_ca_certs ssl_ca_data ssl_ca_path ssl_cert_reqs ssl_certfile ssl_check_hostname "
    "ssl_ciphers ssl_exclude_verify_flags ssl_include_verify_flags ssl_keyfile ssl_min_version "
    "ssl_password"
).split()


@dataclass(frozen=True)
class Member:
    """A router or a worker, as it describes itself."""

    id: str
    role: str
    address: str
    # By router id: open requests on a decode worker, and tokens to compute on a prefill worker.
    load: dict[str, int] = field(default_factory=dict)
    # By tier: the id of the last entry in that tier's log.
    tiers: dict[str, str] = field(default_factory=dict)


def member_key(member_id: str) -> str:
    """Names a hash of `seq`, the number of the member's last event, and `member`, its JSON."""
    return f"kvrelay:member:{member_id}"


def blocks_key(member_id: str) -> str:
    """Names the set of the block hashes that a worker holds in its pool."""
    return f"kvrelay:blocks:{member_id}"


def tier_key(member_id: str, tier: Tier) -> str:
    """Names the stream that lists the blocks of a worker's tier, as tier_log.py describes."""
    return f"kvrelay:{tier}:{member_id}"


def handoffs_key(member_id: str) -> str:
    """Names a hash from a decode worker's open handoffs to the workers that own their pages."""
    return f"kvrelay:handoffs:{member_id}"


class MemberKeys(NamedTuple):
    """The Redis keys that belong to any member. A worker also has a key for each of its tiers."""

    member: str
    blocks: str
    handoffs: str

    @classmethod
    def of(cls, member_id: str) -> "MemberKeys":
        return cls(member_key(member_id), blocks_key(member_id), handoffs_key(member_id))


async def connect(url: str) -> Any:
    """Returns a client, once the server has run every command that the directory will send.

    It waits a little for a server that is still starting.
    """
    client = _create_client(url)
    loop = asyncio.get_running_loop()
    deadline_s = loop.time() + _START_WAIT_S
    while True:
        try:
            await _try_every_command(client)
            return client
        except Exception as error:  # A wrong value of a URL option may raise anything.
            may_be_starting = failures.is_outage(error) and loop.time() <= deadline_s
            if not may_be_starting:
                await client.aclose()
                cause = failures.explain(error)
                raise StartError(f"Cannot use Redis at {without_password(url)}: {cause}") from None
        await asyncio.sleep(_START_POLL_S)


def without_password(url: str) -> str:
    """Returns the URL in a form that is safe to show, without its credentials and its options.

    It uses no URL parser, because an unescaped password would mislead one.
    """
    scheme, separator, location = url.partition("://")
    if not (separator and scheme.isalpha()):
        return "..."
    is_socket_path = scheme == "unix" and location.startswith("/")
    if not is_socket_path:
        credentials, _, location = location.rpartition("@")
        if "?" in credentials:  # The "@" may be in the middle of a ?password= option.
            location = "..."
    return f"{scheme}://{location.partition('?')[0]}"


def _create_client(url: str) -> Any:
    """Returns a client that fails fast and never retries. Its users retry in their own time."""
    from redis.asyncio import Redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff

    try:
        _check_password_is_whole(url)
        _check_options(url)
        return Redis.from_url(
            url,
            socket_timeout=2 * HEARTBEAT_S,
            socket_connect_timeout=_CONNECT_TIMEOUT_S,
            retry=Retry(NoBackoff(), retries=0),
        )
    except ValueError:  # Its text may quote the password, so it is not shown.
        raise StartError(_BAD_URL) from None


def _check_password_is_whole(url: str) -> None:
    """Raises ValueError if an unescaped /, ? or # has cut the password in two.

    The first half could pass for a port, and a failed connection's error would then quote it.
    """
    parts = urlsplit(url)
    first_option_name = parts.query.partition("=")[0]
    after_host = parts.path + first_option_name + parts.fragment
    if parts.netloc and "@" in after_host:
        raise ValueError


def _check_options(url: str) -> None:
    parts = urlsplit(url)
    allowed = _URL_OPTIONS + (_TLS_URL_OPTIONS if parts.scheme == "rediss" else [])
    follows_password = False
    for name, value in parse_qsl(parts.query):
        if name not in allowed:
            # An unescaped & would make the rest of a password look like an option.
            option = "an option after the password" if follows_password else f"the option {name!r}"
            raise StartError(
                f"--redis-url has {option}, which is not supported. "
                f"{parts.scheme}:// takes {', '.join(allowed)}."
            )
        if name == "socket_timeout" and not float(value) > HEARTBEAT_S:
            raise StartError(
                f"--redis-url's socket_timeout must be more than {HEARTBEAT_S:g}, "
                "because a router waits that many seconds for each event."
            )
        if name == "protocol" and value not in ("2", "3"):
            raise StartError("--redis-url's protocol must be 2 or 3.")
        if "password" in name:
            follows_password = True


async def _try_every_command(client: Any) -> None:
    """Acts as a member that joins and leaves in one transaction, so that no router lists it.

    A PING alone would pass on a replica, on a cluster's node and under too narrow an ACL.
    """
    await client.ping()
    await client.xrevrange(EVENTS, count=1)
    await client.xread({EVENTS: "$"})
    member_id = f"probe-{secrets.token_hex(6)}"
    keys = MemberKeys.of(member_id)
    transaction = client.pipeline(transaction=True)
    transaction.hset(keys.member, "seq", 0)
    transaction.hget(keys.member, "seq")
    transaction.hmget(keys.member, "seq")
    transaction.smembers(keys.blocks)
    tier_keys = [tier_key(member_id, tier) for tier in Tier]
    for key in tier_keys:
        transaction.xadd(key, {"whole": 1}, id="1-1")
    transaction.delete(*keys, *tier_keys)
    transaction.sadd(MEMBERS, member_id)
    transaction.srem(MEMBERS, member_id)
    transaction.xadd(EVENTS, {"id": member_id, "seq": 1}, nomkstream=True)
    transaction.expire(EVENTS, EXPIRY_S)
    await transaction.execute()
