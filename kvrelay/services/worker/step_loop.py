"""The loop that keeps a worker's engine stepping."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic

from kvrelay.engine.batch import ScheduledBatch, StepResults
from kvrelay.engine.request import StepOutputs
from kvrelay.services.telemetry.rates import ComputeRate
from kvrelay.services.telemetry.stopwatch import Stopwatch
from kvrelay.services.worker.load import Engine

Progress = tuple[int, int]


class StepLoop:
    """Schedules a step, has the runner run it on another thread, and completes it."""

    def __init__(
        self, engine: Engine, stopwatch: Stopwatch, on_outputs: Callable[[StepOutputs], None]
    ) -> None:
        """`on_outputs` is called after every step, even one that has no outputs."""
        self.prompt_rate = ComputeRate()
        self._scheduler = engine.scheduler
        self._runner = engine.runner
        self._stopwatch = stopwatch
        self._on_outputs = on_outputs
        self._in_flight: deque[tuple[ScheduledBatch, Future[StepResults]]] = deque()
        self._steps_done = 0
        self._oldest_began_at_s = 0.0  # A step that was submitted behind another begins at its end.
        self._may_have_work = asyncio.Event()

    def wake(self) -> None:
        self._may_have_work.set()

    def progress(self) -> Progress | None:
        """Returns a value that keeps changing while a step is worked on, or None if none is."""
        if not self._in_flight:
            return None
        return self._steps_done, self._runner.progress()

    async def run(self) -> None:
        while True:
            self._submit_steps()
            if self._in_flight:
                await self._complete_oldest_step()
                # Let the reports go out before the next step takes the core.
                await asyncio.sleep(0)
            else:
                if not self._scheduler.running:
                    self._runner.own.forget_sequences()
                self._may_have_work.clear()
                await self._may_have_work.wait()

    def _submit_steps(self) -> None:
        while len(self._in_flight) < self._runner.max_steps_in_flight:
            batch = self._scheduler.schedule()
            if not batch:
                return
            self._stopwatch.step_began(batch)
            if not self._in_flight:
                self._oldest_began_at_s = monotonic()
            self._in_flight.append((batch, self._runner.submit(batch)))

    async def _complete_oldest_step(self) -> None:
        batch, running = self._in_flight[0]
        results = await asyncio.wrap_future(running)
        self._in_flight.popleft()
        self._steps_done += 1
        self._stopwatch.step_ended(batch)
        self._measure(batch)
        self._on_outputs(self._scheduler.complete(batch, results))

    def _measure(self, batch: ScheduledBatch) -> None:
        now_s = monotonic()
        prompt_tokens = sum(
            scheduled.end - scheduled.start
            for scheduled in batch
            if not scheduled.is_decode and scheduled.start < scheduled.sequence.prompt_length
            if not scheduled.sequence.request.is_replay  # Its short steps would lower the rate.
        )
        self.prompt_rate.add(prompt_tokens, now_s - self._oldest_began_at_s)
        self._oldest_began_at_s = now_s
