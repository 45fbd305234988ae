"""Lets rank 0 use all ranks' runners as if they were one."""

from concurrent.futures import Future
from operator import itemgetter

from kvrelay.engine.batch import ScheduledBatch, StepResults
from kvrelay.engine.runner.runner import Runner
from kvrelay.services.worker.ranks.executor import Executor, all_of


class Runners:
    """Runs each step on every rank. Only rank 0 samples, so only it knows the requests."""

    def __init__(self, executor: Executor, runner: Runner) -> None:
        executor.add("runner", runner)
        self.own = runner
        self.max_steps_in_flight = runner.max_steps_in_flight
        self.progress = runner.progress
        self._executor = executor

    def submit(self, batch: ScheduledBatch) -> Future[StepResults]:
        """A step ends when it has on every rank. Only then may its pages be sent or reused."""
        if self._executor.shard.size == 1:
            return self.own.submit(batch)
        on_others = self._executor.call_others("runner", "follow", batch.arrays())
        return all_of([self.own.submit(batch), *on_others], itemgetter(0))
