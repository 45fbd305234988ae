"""Workers' host and disk tiers reach a router's view through a real Redis server."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from kvrelay.directory import schema, tier_log
from kvrelay.directory.index import Tier
from kvrelay.directory.publisher import Publisher
from kvrelay.directory.view import DirectoryView
from kvrelay.engine.cache.block_hash import BLOCK_HASH_BYTES
from support.processes import RedisServer

# This is the ACL that docs/running.md gives.
COMMANDS = "ping multi exec hget hmget hset sadd srem smembers del expire xadd xread xrevrange"
POLL_S = 0.02


@pytest.fixture
def server():
    with RedisServer("127.0.0.1") as server:
        rules = [f"+{command}" for command in COMMANDS.split()]
        server.client.execute_command(
            "ACL", "SETUSER", "app", "on", ">secret", "~kvrelay:*", *rules
        )
        yield server


def new_hashes(rng, count):
    return [rng.randbytes(BLOCK_HASH_BYTES) for _ in range(count)]


@asynccontextmanager
async def running(server, make):
    """Runs what `make` makes of a client, which is a publisher or a view."""
    client = await schema.connect(f"redis://app:secret@{server.url.rpartition('/')[2]}")
    part = make(client)
    task = asyncio.create_task(part.run())
    try:
        yield part
    finally:
        task.cancel()
        await asyncio.wait([task])
        await client.aclose()


class Worker:
    """Has the blocks of a disk tier, and tells its publisher of each change."""

    def __init__(self, name, blocks):
        self.name = name
        self.blocks = set(blocks)

    def publisher(self, client):
        publisher = Publisher(client, lambda: schema.Member(self.name, "decode", "127.0.0.1:1"))
        self.log = publisher.add_tier(Tier.DISK, lambda: self.blocks)
        return publisher

    def flip(self, block_hashes):
        for block_hash in block_hashes:
            self.blocks ^= {block_hash}
            self.log.block_changed(block_hash, block_hash in self.blocks)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)


async def until_listed(view, worker, block_hashes):
    """Waits until the view has exactly those of the hashes for the worker that it holds."""

    def is_right(block_hash):
        holders = view.tiers.fastest_tiers(view.tiers.holder_bits(block_hash))
        return (holders.get(worker.name) is Tier.DISK) == (block_hash in worker.blocks)

    await until(lambda: all(map(is_right, block_hashes)))


def test_a_large_shared_disk_is_listed_in_small_pieces_and_indexed_once(server, caplog):
    block_hashes = new_hashes(random.Random(0), 50_000)
    first = Worker("first", block_hashes)
    second = Worker("second", block_hashes)

    async def scenario():
        async with running(server, first.publisher), running(server, DirectoryView) as view:
            async with running(server, second.publisher):
                await until(lambda: len(view.tiers) == len(block_hashes))
                await until_listed(view, first, block_hashes)
                await until_listed(view, second, block_hashes)
                assert len(view.tiers) == len(block_hashes)
                entries = server.client.xrange("kvrelay:disk:second")
                assert max(len(entry[b"added"]) for _, entry in entries) <= 64 * 1024
            assert not server.client.exists("kvrelay:disk:second")
            first.blocks.clear()
            first.log.relist()
            await until(lambda: len(view.tiers) == 0)

    asyncio.run(scenario())
    assert caplog.text == ""


def test_views_follow_changes_through_new_generations_and_the_loss_of_redis_data(
    server, monkeypatch
):
    monkeypatch.setattr(tier_log, "_ENTRY_HASHES", 50)
    monkeypatch.setattr(tier_log, "_FEWEST_CHANGES_PER_GENERATION", 0)
    rng = random.Random(1)
    block_hashes = new_hashes(rng, 400)
    worker = Worker("worker", block_hashes[:200])

    async def scenario():
        async with running(server, worker.publisher), running(server, DirectoryView) as view:
            for turn in range(6):
                for _ in range(5):  # Some of these fall in the middle of a snapshot.
                    worker.flip(rng.sample(block_hashes, 20))
                    await asyncio.sleep(POLL_S)
                if turn == 3:
                    server.client.flushall()
                    worker.flip(block_hashes[:1])
                await until_listed(view, worker, block_hashes)
            assert worker.log.position.generation > 2  # The flush accounts for only one.
            assert server.client.xlen("kvrelay:disk:worker") < 20
            async with running(server, DirectoryView) as late_view:
                await until_listed(late_view, worker, block_hashes)

    asyncio.run(scenario())
