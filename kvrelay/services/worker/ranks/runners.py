"""Lets rank 0 use all ranks' runners as if they were one."""

from concurrent.futures import Future
from dataclasses import replace
from operator import itemgetter

from kvrelay.engine.batch import SamplingMetadata, ScheduledBatch, ScheduledSequence, StepResults
from kvrelay.engine.request import Sampling
from kvrelay.engine.runner.runner import Runner
from kvrelay.services.worker.ranks.executor import Executor, all_of

# A rank that is given this samples as cheaply as it can, and its token is not used.
_GREEDY = SamplingMetadata(Sampling(max_tokens=1), prompt_length=0, position=0, history=())


class Runners:
    """Runs each step on every rank. Only rank 0's results count."""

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
        batch_for_others = tuple(map(self._for_other_ranks, batch))
        on_others = self._executor.call_others("runner", "submit", batch_for_others)
        return all_of([self.own.submit(batch), *on_others], itemgetter(0))

    def _for_other_ranks(self, scheduled: ScheduledSequence) -> ScheduledSequence:
        """Other ranks propose nothing, and their tokens matter only to fill placeholders."""
        if scheduled.speculation:
            scheduled = replace(scheduled, speculation=None)
        metadata = scheduled.sampling_metadata
        if metadata is None:
            return scheduled
        may_fill_placeholder = self.max_steps_in_flight > 1 and not metadata.sampling.needs_history
        return scheduled if may_fill_placeholder else replace(scheduled, sampling_metadata=_GREEDY)
