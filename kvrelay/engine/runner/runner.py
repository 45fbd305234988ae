"""Runs steps: a forward pass, then sampling, then the verifying and proposing of draft tokens."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

from kvrelay.engine.batch import ScheduledBatch, ScheduledSequence, StepResults
from kvrelay.engine.request import Token
from kvrelay.engine.sampling.rows import SampledTokens, Sampler, rows_of
from kvrelay.engine.spec_decode.proposer import Proposer, verify
from kvrelay.kernels.backend import Backend


class ForwardPass(Protocol):
    """How a back end is driven: host.py calls one and waits, and device.py launches work on one."""

    # This many steps may be submitted before the first of them has ended.
    max_steps_in_flight: int

    @property
    def backend(self) -> Backend: ...

    def enter_thread(self) -> None:
        """Prepares one of the runner's threads to use the back end."""

    def launch(self, batch: ScheduledBatch) -> Any:
        """Starts a step. Returns its logits, in the form that the runner's sampler takes."""

    def end_launch(self, batch: ScheduledBatch, sampled: Any) -> Callable[[], None]:
        """Is called once sampling is launched too. Returns a function that waits for the step."""

    def progress(self) -> int | None:
        """Returns a count that grows while a step runs, or None if CPU time will do as one."""


@dataclass(frozen=True)
class _LaunchedStep:
    batch: ScheduledBatch
    sampled: SampledTokens
    wait: Callable[[], None]


class Runner:
    """Runs the scheduler's batches off the event loop, in the order of their submission.

    A step's future ends only after all of the step's work, so its pages can then be sent or reused.
    """

    def __init__(
        self, forward: ForwardPass, sampler: Sampler, proposer: Proposer | None = None
    ) -> None:
        self.backend = forward.backend
        self.pools = forward.backend.pools
        self.max_steps_in_flight = forward.max_steps_in_flight
        self._forward = forward
        self._sampler = sampler
        self._proposer = proposer
        self._step_thread = ThreadPoolExecutor(1, "step", initializer=forward.enter_thread)
        self._collect_thread = ThreadPoolExecutor(1, "collect", initializer=forward.enter_thread)
        self._step_thread_clock = self._step_thread.submit(_own_cpu_clock).result()
        self._between_steps: deque[Future[object]] = deque()

    def submit(self, batch: ScheduledBatch) -> Future[StepResults]:
        if self.max_steps_in_flight == 1:
            return self._step_thread.submit(lambda: self._collect(self._launch(batch)))
        # A second thread waits for this step, so that the first can launch the next one.
        launching = self._step_thread.submit(self._launch, batch)
        return self._collect_thread.submit(lambda: self._collect(launching.result()))

    def between_steps(self, launch: Callable[[], object]) -> None:
        """Calls `launch` after the steps submitted so far are launched, and before any other."""
        self._between_steps.append(self._step_thread.submit(launch))

    def progress(self) -> int:
        """Returns a count that grows while a step is being worked on, however long that step is."""
        count = self._forward.progress()
        return time.clock_gettime_ns(self._step_thread_clock) if count is None else count

    def _launch(self, batch: ScheduledBatch) -> _LaunchedStep:
        while self._between_steps and self._between_steps[0].done():
            self._between_steps.popleft().result()  # No step may follow a launch that failed.
        logits = self._forward.launch(batch)
        rows = [row for scheduled in batch for row in rows_of(scheduled)]
        sampled = self._sampler.launch(logits, rows)
        return _LaunchedStep(batch, sampled, wait=self._forward.end_launch(batch, sampled))

    def _collect(self, step: _LaunchedStep) -> StepResults:
        step.wait()
        tokens = {}
        proposals = {}
        first_row = 0
        for scheduled in step.batch:
            tokens[scheduled.request_id] = _read_tokens(scheduled, step.sampled, first_row)
            first_row += scheduled.wanted_rows
            if proposal := self._propose(scheduled, tokens[scheduled.request_id]):
                proposals[scheduled.request_id] = proposal
        return StepResults(tokens, proposals)

    def _propose(
        self, scheduled: ScheduledSequence, tokens: Sequence[Token | None]
    ) -> Sequence[int]:
        metadata = scheduled.sampling_metadata
        if self._proposer is None or scheduled.speculation is None or metadata is None:
            return ()
        if metadata.sampling.constraint and not self._sampler.is_lazy:
            return ()
        new_tokens = tokens[len(scheduled.logprob_targets) :]
        new_ids = [token.id for token in new_tokens if token]
        is_last_step = metadata.num_output_tokens + len(new_ids) >= metadata.sampling.max_tokens
        if is_last_step:
            return ()
        return self._proposer.propose(scheduled.speculation, new_ids)


def _read_tokens(
    scheduled: ScheduledSequence, sampled: SampledTokens, first_row: int
) -> list[Token | None]:
    """Returns a sequence's prompt logprobs, and then its accepted tokens."""
    rows = range(first_row, first_row + scheduled.wanted_rows)
    num_prompt_rows = len(scheduled.logprob_targets)
    tokens = [sampled.token(row) for row in rows[:num_prompt_rows]]
    if metadata := scheduled.sampling_metadata:
        candidates = map(sampled.token, rows[num_prompt_rows:])
        tokens += verify(scheduled.draft_tokens, candidates, metadata.sampling.stop_token_ids)
    return tokens


def _own_cpu_clock() -> int:
    return time.pthread_getcpuclockid(threading.get_ident())
