"""A task group to which the handlers of gRPC calls can add tasks."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


class ServiceTasks(asyncio.TaskGroup):
    """Cancels a caller that comes while the service stops, since its server still takes calls."""

    def create_task(  # type: ignore[override]
        self, coroutine: Coroutine[Any, Any, Result]
    ) -> asyncio.Task[Result]:
        try:
            return super().create_task(coroutine)
        except RuntimeError:
            coroutine.close()
            raise asyncio.CancelledError from None
