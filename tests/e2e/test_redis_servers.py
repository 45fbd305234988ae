"""Each kind of Redis server and URL either carries the directory, or is refused at the start."""

import asyncio
import re
from contextlib import contextmanager

import pytest
import redis

from kvrelay.directory import schema
from kvrelay.directory.publisher import Publisher
from kvrelay.directory.view import DirectoryView, read_members
from kvrelay.engine.cache.block_hash import BLOCK_HASH_BYTES
from kvrelay.errors import StartError
from kvrelay.launch.host import find_redis_server
from support.front import eventually
from support.processes import Process, free_port

BLOCK_HASH = bytes(BLOCK_HASH_BYTES)


@contextmanager
def redis_server(folder, *settings):
    """Yields the address of a new server, and a client that may administer it."""
    port = free_port()
    basics = ["--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", ""]
    with Process([find_redis_server(), *basics, *settings]) as server:
        server.expect("Ready to accept")
        yield f"127.0.0.1:{port}", redis.Redis("127.0.0.1", port)


@pytest.fixture
def server(tmp_path):
    with redis_server(tmp_path) as address_and_admin:
        yield address_and_admin


def refusal(url):
    """Returns the message with which a service would refuse to start."""
    with pytest.raises(StartError) as raised:
        asyncio.run(schema.connect(url))
    return str(raised.value)


async def until(condition):
    await asyncio.to_thread(eventually, condition)


async def follow_a_worker(url, meanwhile=None):
    """Checks that a router's view sees a worker join, gain a block and leave."""
    client = await schema.connect(url)
    view = DirectoryView(client)
    publisher = Publisher(client, lambda: schema.Member("w", "decode", "127.0.0.1:1"))
    await view.load()
    async with asyncio.TaskGroup() as tasks:
        following = tasks.create_task(view.run())
        publishing = tasks.create_task(publisher.run())
        await until(lambda: list(view.members) == ["w"])
        if meanwhile:
            await meanwhile()
        publisher.block_changed(BLOCK_HASH, present=True)
        await until(lambda: view.blocks.prefix_pages([BLOCK_HASH]) == {"w": 1})
        publishing.cancel()
        await until(lambda: not view.members)
        following.cancel()
    await client.aclose()


@pytest.mark.parametrize("options", ["", "?protocol=2", "/3?protocol=3&client_name=kvrelay"])
def test_the_directory_works_over_either_protocol(server, options, caplog):
    address, _ = server
    asyncio.run(follow_a_worker(f"redis://{address}{options}"))
    assert caplog.text == ""


def test_an_acl_needs_exactly_the_rules_that_the_refusal_lists(server, caplog):
    address, admin = server
    url = f"redis://app:secret@{address}"

    def allow(*rules):
        admin.execute_command("ACL", "SETUSER", "app", "reset", "on", ">secret", *rules)

    allow("~other:*", "+@all")
    keys, *commands = re.search(r"Its ACL needs (.*)\.$", refusal(url))[1].split()
    for missing in commands:
        allow(keys, *(command for command in commands if command != missing))
        assert "Its ACL needs" in refusal(url), missing
    patterns = {"members", "events", "member:*", "blocks:*", "host:*", "disk:*", "handoffs:*"}
    for missing in sorted(patterns):
        allow(*(f"~kvrelay:{pattern}" for pattern in patterns - {missing}), *commands)
        assert "Its ACL needs" in refusal(url), missing
    allow(keys, *commands)
    asyncio.run(follow_a_worker(url))
    assert caplog.text == ""


def test_a_replica_is_refused(server):
    address, admin = server
    admin.replicaof("127.0.0.1", free_port())
    assert "it is a read-only replica" in refusal(f"redis://{address}")
    admin.config_set("replica-serve-stale-data", "no")
    assert "it is a read-only replica" in refusal(f"redis://{address}")


def test_a_reader_without_a_view_gets_no_members_when_redis_fails(server):
    address, admin = server
    router = schema.Member("r", "router", "127.0.0.1:1")

    async def read_before_and_after_a_refusal():
        client = await schema.connect(f"redis://{address}")
        await Publisher(client, lambda: router).publish()
        assert await read_members(client) == [router]
        admin.execute_command("ACL", "SETUSER", "default", "-smembers")
        assert await read_members(client) == []
        await client.aclose()

    asyncio.run(read_before_and_after_a_refusal())


def test_a_cluster_node_is_refused(tmp_path):
    settings = ["--cluster-enabled", "yes", "--cluster-port", free_port()]
    with redis_server(tmp_path, *settings) as (address, admin):
        assert "Redis Cluster" in refusal(f"redis://{address}")
        admin.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        eventually(lambda: admin.cluster("info")["cluster_state"] == "ok")
        assert "Redis Cluster" in refusal(f"redis://{address}")
        assert "Redis Cluster" in refusal(f"redis://{address}/1")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("nonsense=1", "the option 'nonsense'"),
        ("decode_responses=true", "the option 'decode_responses'"),
        ("ssl_ca_certs=ca.pem", "the option 'ssl_ca_certs'"),
        ("socket_timeout=1", "socket_timeout must be more than 3"),
        ("protocol=4", "protocol must be 2 or 3"),
        ("password=a&hunter2=b", "an option after the password"),
    ],
)
def test_an_option_that_would_not_work_is_named(options, cause):
    message = refusal(f"redis://127.0.0.1:1?{options}")
    assert cause in message
    assert "hunter2" not in message


def test_foreign_data_is_reported_and_the_directory_goes_on(server, caplog):
    address, admin = server

    async def write_nonsense():
        admin.sadd(schema.MEMBERS, "stranger")
        admin.hset(schema.member_key("stranger"), mapping={"seq": 1, "member": "[]"})
        admin.xadd(schema.EVENTS, {"other": "fields"})
        await until(lambda: "is skipped" in caplog.text)

    asyncio.run(follow_a_worker(f"redis://{address}", write_nonsense))
    assert "Redis cannot be used, and serving goes on" in caplog.text
