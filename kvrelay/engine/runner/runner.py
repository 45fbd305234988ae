"""Runs steps: a forward pass, then sampling, then the verifying and proposing of draft tokens."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol, TypeVar

from kvrelay.engine.batch import NO_TOKEN, ScheduledBatch, StepResults
from kvrelay.engine.request import Token
from kvrelay.engine.runner.persistent_batch import PersistentBatch, RunningSequence, Step
from kvrelay.engine.spec_decode.proposer import Proposer, verify
from kvrelay.kernels.backend import Backend
from kvrelay.kernels.step_arrays import StepArrays

_Result = TypeVar("_Result")


class SampledRows(NamedTuple):
    """The first two fields of a step's `StepResults`."""

    token_ids: Sequence[int]
    with_logprobs: Mapping[int, Token]


class Driver(Protocol):
    """Drives a back end and a sampler: host.py calls them and waits, device.py launches work."""

    # This many steps may be submitted before the first of them has ended.
    max_steps_in_flight: int
    # A grammar's matcher must not be fed a draft token that is then rejected, so only a driver
    # that samples row by row can verify draft tokens under a constraint.
    verifies_constrained_drafts: bool

    @property
    def backend(self) -> Backend: ...

    def enter_thread(self) -> None:
        """Prepares one of the runner's threads to use the back end."""

    def launch(
        self, step: Step, wait_for_tokens: Callable[[], object]
    ) -> Callable[[], SampledRows]:
        """Starts a step. Returns a function that waits for it, and gives its tokens.

        Once `wait_for_tokens` has returned, the step's sequences have all their earlier tokens.
        """

    def follow(self, arrays: StepArrays) -> Callable[[], None]:
        """Starts a step that another rank samples. Returns a function that waits for it."""

    def progress(self) -> int | None:
        """Returns a count that grows while a step runs, or None if CPU time will do as one."""


class Runner:
    """Runs the scheduler's batches off the event loop, in the order of their submission.

    A step's future ends only after all of the step's work, so its pages can then be sent or reused.
    """

    def __init__(self, driver: Driver, proposer: Proposer | None = None) -> None:
        self.backend = driver.backend
        self.pools = driver.backend.pools
        self.max_steps_in_flight = driver.max_steps_in_flight
        self.max_draft_tokens = proposer.max_draft_tokens if proposer else 0
        self.driver = driver
        self._proposer = proposer
        self._sequences = PersistentBatch()  # Only the step thread uses this.
        self._step_thread = ThreadPoolExecutor(1, "step", initializer=driver.enter_thread)
        self._collect_thread = ThreadPoolExecutor(1, "collect", initializer=driver.enter_thread)
        self._step_thread_clock = self._step_thread.submit(_own_cpu_clock).result()
        self._last_step: Future[StepResults] | None = None

    def submit(self, batch: ScheduledBatch) -> Future[StepResults]:
        step_before = self._last_step

        def launch() -> Callable[[], StepResults]:
            step = self._sequences.next_step(batch)
            wait = self.driver.launch(step, step_before.result if step_before else lambda: None)
            return lambda: self._results(step, wait())

        self._last_step = self._start(launch)
        return self._last_step

    def follow(self, arrays: StepArrays) -> Future[None]:
        """Runs this rank's share of a step that rank 0 has scheduled, and will sample."""
        return self._start(lambda: self.driver.follow(arrays))

    def forget_sequences(self) -> None:
        """Is called when no sequence has a batch slot, so that none outlives its request."""
        self._step_thread.submit(self._sequences.clear)

    def progress(self) -> int:
        """Returns a count that grows while a step is being worked on, however long that step is."""
        count = self.driver.progress()
        return time.clock_gettime_ns(self._step_thread_clock) if count is None else count

    def _start(self, launch: Callable[[], Callable[[], _Result]]) -> Future[_Result]:
        """Runs `launch` on the step thread, and then the function that it returns."""
        if self.max_steps_in_flight == 1:
            return self._step_thread.submit(lambda: launch()())
        # A second thread waits for this step, so that the first can launch the next one.
        launching = self._step_thread.submit(launch)
        return self._collect_thread.submit(lambda: launching.result()())

    def _results(self, step: Step, sampled: SampledRows) -> StepResults:
        """Gives each sequence its new tokens, and asks the proposer what may follow them."""
        proposals = {}
        for sequence, first_row, logprob_targets, samples, draft_tokens in step.spans:
            if not samples:
                continue
            row = first_row + len(logprob_targets)
            new_tokens = sampled.token_ids[row : row + 1 + len(draft_tokens)]
            if draft_tokens:
                new_tokens = verify(draft_tokens, new_tokens, sequence.sampling.stop_token_ids)
            if new_tokens[-1] == NO_TOKEN:
                continue  # The request ends here.
            sequence.tokens += new_tokens
            if self._proposer and (proposal := self._propose(self._proposer, sequence)):
                proposals[sequence.slot] = proposal
        return StepResults(sampled.token_ids, sampled.with_logprobs, proposals)

    def _propose(self, proposer: Proposer, sequence: RunningSequence) -> Sequence[int]:
        sampling = sequence.sampling
        if sampling.constraint and not self.driver.verifies_constrained_drafts:
            return ()
        if len(sequence.tokens) - sequence.prompt_length >= sampling.max_tokens:
            return ()
        # A step that is in flight already may give all its draft tokens and one more.
        tokens_in_flight = (self.max_steps_in_flight - 1) * (self.max_draft_tokens + 1)
        return proposer.propose(sequence, tokens_in_flight + self.max_draft_tokens)


def _own_cpu_clock() -> int:
    return time.pthread_getcpuclockid(threading.get_ident())
