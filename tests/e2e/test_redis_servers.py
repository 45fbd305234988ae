"""Each kind of Redis server and URL either carries the directory, or is refused at the start."""

import asyncio
import re
from contextlib import contextmanager

import pytest
import redis

from kvrelay.directory import schema
from kvrelay.directory.publisher import Publisher
from kvrelay.directory.view import DirectoryView
from kvrelay.engine.cache.block_hash import BLOCK_HASH_BYTES
from kvrelay.errors import StartError
from kvrelay.launch.host import find_redis_server
from support.front import eventually
from support.processes import Process, free_port

BLOCK = bytes(BLOCK_HASH_BYTES)


@contextmanager
def started(folder, *settings):
    port = free_port()
    place = ["--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", ""]
    with Process([find_redis_server(), *place, *settings]) as server:
        server.expect("Ready to accept")
        yield f"127.0.0.1:{port}", redis.Redis("127.0.0.1", port)


@pytest.fixture
def server(tmp_path):
    with started(tmp_path) as place_and_client:
        yield place_and_client


def refusal(url):
    with pytest.raises(StartError) as raised:
        asyncio.run(schema.connect(url))
    return str(raised.value)


async def until(condition):
    await asyncio.to_thread(eventually, condition)


async def follow_a_worker(url, meanwhile=None):
    """A router's view sees a worker join, gain a block and leave."""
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
        publisher.block_changed(BLOCK, True)
        await until(lambda: view.blocks.prefix_pages([BLOCK]) == {"w": 1})
        publishing.cancel()
        await until(lambda: not view.members)
        following.cancel()
    await client.aclose()


@pytest.mark.parametrize("options", ["", "?protocol=2", "/3?protocol=3&client_name=kvrelay"])
def test_the_directory_works_over_either_protocol(server, options, caplog):
    asyncio.run(follow_a_worker(f"redis://{server[0]}{options}"))
    assert caplog.text == ""


def test_an_acl_needs_exactly_the_rules_that_the_refusal_lists(server, caplog):
    place, admin = server
    url = f"redis://app:secret@{place}"

    def allow(*rules):
        admin.execute_command("ACL", "SETUSER", "app", "reset", "on", ">secret", *rules)

    allow("~other:*", "+@all")
    keys, *commands = re.search(r"Its ACL needs (.*)\.$", refusal(url))[1].split()
    for missing in commands:
        allow(keys, *(command for command in commands if command != missing))
        assert "Its ACL needs" in refusal(url), missing
    for kind in ("members", "events", "member:*", "blocks:*", "handoffs:*"):
        others = {"members", "events", "member:*", "blocks:*", "handoffs:*"} - {kind}
        allow(*(f"~kvrelay:{other}" for other in others), *commands)
        assert "Its ACL needs" in refusal(url), kind
    allow(keys, *commands)
    asyncio.run(follow_a_worker(url))
    assert caplog.text == ""


def test_a_replica_is_refused(server):
    place, admin = server
    admin.replicaof("127.0.0.1", free_port())
    assert "it is a read-only replica" in refusal(f"redis://{place}")
    admin.config_set("replica-serve-stale-data", "no")
    assert "it is a read-only replica" in refusal(f"redis://{place}")


def test_a_cluster_node_is_refused(tmp_path):
    settings = ["--cluster-enabled", "yes", "--cluster-port", free_port()]
    with started(tmp_path, *settings) as (place, admin):
        assert "Redis Cluster" in refusal(f"redis://{place}")
        admin.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        eventually(lambda: admin.cluster("info")["cluster_state"] == "ok")
        assert "Redis Cluster" in refusal(f"redis://{place}")
        assert "Redis Cluster" in refusal(f"redis://{place}/1")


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
    said = refusal(f"redis://127.0.0.1:1?{options}")
    assert cause in said
    assert "hunter2" not in said


def test_foreign_data_is_reported_and_the_directory_goes_on(server, caplog):
    place, admin = server

    async def write_nonsense():
        admin.sadd(schema.MEMBERS, "stranger")
        admin.hset(schema.member_key("stranger"), mapping={"seq": 1, "member": "[]"})
        admin.xadd(schema.EVENTS, {"other": "fields"})
        await until(lambda: "is skipped" in caplog.text)

    asyncio.run(follow_a_worker(f"redis://{place}", write_nonsense))
    assert "Redis cannot be used, and serving goes on" in caplog.text
