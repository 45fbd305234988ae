"""Redis fails between a router's check of it and its first reading of the directory."""

import asyncio

import pytest

from kvrelay.directory import schema
from kvrelay.directory.view import DirectoryView
from kvrelay.errors import StartError
from support.processes import RedisServer


def test_a_router_that_loses_redis_as_it_starts_names_the_cause():
    async def start(server):
        client = await schema.connect(server.url)
        server.stop()
        try:
            await DirectoryView(client).load_at_start()
        finally:
            await client.aclose()
            server.start()  # Leaving the `with` block stops it.

    with RedisServer() as server, pytest.raises(StartError, match="Cannot read the workers from"):
        asyncio.run(start(server))
