"""Runs steps on a device that works by itself. One thread launches them, another collects them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch

from kvrelay.engine.batch import (
    PLACEHOLDER,
    SamplingMetadata,
    ScheduledBatch,
    ScheduledSequence,
    StepResults,
)
from kvrelay.engine.request import Sampling, Token
from kvrelay.engine.runner.runner import Runner
from kvrelay.engine.sampling.device_sampler import Row, Sampled
from kvrelay.kernels.cuda.backend import TritonBackend
from kvrelay.kernels.cuda.sizes import SAMPLED_TOGETHER

if TYPE_CHECKING:
    from kvrelay.engine.sampling.masks import Masks


@dataclass(frozen=True)
class _Launched:
    marks: list[Callable[[], None]]  # along the step, and at its end
    sampled: list[Sampled]


class DeviceRunner(Runner):
    """A step's future ends after the step's last event, so its pages can then be sent or reused."""

    depth = 2
    backend: TritonBackend

    def __init__(self, backend: TritonBackend, masks: "Masks | None" = None) -> None:
        super().__init__(backend, masks)
        self._device = backend.device
        self._thread.submit(self._device.enter).result()
        self._collector = ThreadPoolExecutor(1, "collect", initializer=self._device.enter)
        self._rows_drawn: dict[str, int] = {}  # by request: its place in `backend.drawn`
        self._layers_launched = self._marks_passed = 0
        self._between: deque[Future[object]] = deque()

    def submit(self, plan: ScheduledBatch) -> Future[StepResults]:
        return self._collector.submit(self._collect, plan, self._thread.submit(self._launch, plan))

    def progress(self) -> int:
        if self._device.where.type == "cpu":
            return super().progress()
        # Not a thread's time: CUDA spins while its queue is full, even behind a hung kernel.
        return self._layers_launched + self._marks_passed

    def warm_up(self) -> None:
        """Samples for a full batch in the costliest way, so that a lack of memory shows now."""
        sampling = Sampling(1, temperature=1.0, top_p=0.5, presence_penalty=1.0, logprobs=1)
        draw, tables = SamplingMetadata(sampling, 1, 1, (0,)), ((0, 0),) * len(self.pools)
        plan = (ScheduledSequence("", 0, (0,), tables, draw),) * self.backend.max_sequences
        with self._device.room_for("a step and its sampling", self.backend.working_bytes()):
            self.submit(plan).result()

    def between_steps(self, launch: Callable[[], object]) -> None:
        """What it launches comes after the steps submitted so far, and before all later ones."""
        self._between.append(self._thread.submit(launch))

    def _launch(self, plan: ScheduledBatch) -> _Launched:
        while self._between and self._between[0].done():
            self._between.popleft().result()  # no step may follow one that failed
        device, marks = self._device, []

        def on_layer() -> None:
            marks.append(device.mark())
            self._layers_launched += 1

        logits = self.backend.launch([self._fed(chunk) for chunk in plan], on_layer)
        rows, places, self._rows_drawn = list[Row](), list[int](), {}
        for chunk in plan:
            rows += [Row(token, chunk.alternatives) for token in chunk.scored]
            if draw := chunk.draw:
                self._rows_drawn[chunk.request_id] = len(places)
                places.append(len(rows))
                allowed = self._masks.allowed(chunk.request_id, draw) if self._masks else None
                rows.append(Row(draw, draw.sampling.logprobs, allowed))
                rows += _after_guesses(draw, chunk.guesses)
        parts = [slice(at, at + SAMPLED_TOGETHER) for at in range(0, len(rows), SAMPLED_TOGETHER)]
        sampled = [Sampled(device, logits[part], rows[part]) for part in parts]
        if places:
            self._keep_drawn(torch.cat([part.ids for part in sampled]), places)
        return _Launched([*marks, device.mark()], sampled)

    def _fed(self, chunk: ScheduledSequence) -> ScheduledSequence:
        if chunk.tokens != (PLACEHOLDER,):
            return chunk
        return replace(chunk, tokens=(-1 - self._rows_drawn[chunk.request_id],))

    def _keep_drawn(self, ids: torch.Tensor, places: Sequence[int]) -> None:
        if len(places) < len(ids):
            ids = ids[self._device.upload(np.array(places))]
        self.backend.drawn[: len(ids)].copy_(ids)

    def _collect(self, plan: ScheduledBatch, launching: Future[_Launched]) -> StepResults:
        launched = launching.result()
        for wait in launched.marks:
            wait()
            self._marks_passed += 1
        tokens = iter([token for part in launched.sampled for token in part.tokens()])
        return {c.request_id: _kept(c, list(islice(tokens, c.wanted_rows))) for c in plan}


def _after_guesses(draw: SamplingMetadata, guesses: Sequence[int]) -> Iterator[Row]:
    """Each is drawn as if the guesses before it were right."""
    for guess in guesses:
        draw = draw.after(guess)
        yield Row(draw, draw.sampling.logprobs)


def _kept(chunk: ScheduledSequence, tokens: list[Token | None]) -> list[Token | None]:
    if not (chunk.draw and chunk.drafted):
        return tokens
    if chunk.draw.sampling.constraint:  # only the first was masked: a grammar cannot go back
        return tokens[:1]
    for at, (token, guess) in enumerate(zip(tokens, chunk.guesses, strict=False)):
        if not token or token.id != guess:
            return tokens[: at + 1]
    return tokens
