"""A service's tasks, and the calls that arrive while it stops."""

import asyncio

from kvrelay.services.runtime.tasks import ServiceTasks


def test_a_call_that_arrives_while_the_service_stops_is_cancelled_without_an_error():
    async def scenario():
        tasks = ServiceTasks()
        is_stopping = asyncio.Event()

        async def end_slowly():
            try:
                await asyncio.Event().wait()
            finally:
                is_stopping.set()
                await asyncio.sleep(0.05)

        async def serve():
            async with tasks:
                tasks.create_task(end_slowly())

        async def handle_call():
            await is_stopping.wait()
            tasks.create_task(asyncio.sleep(0))

        service = asyncio.create_task(serve())
        call = asyncio.create_task(handle_call())
        await asyncio.sleep(0.01)
        service.cancel()
        await asyncio.wait([service, call])
        return call.cancelled()

    assert asyncio.run(scenario())
