"""Runs a step's plan on a back end, and samples."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from kvrelay.engine.batch import ScheduledBatch, ScheduledSequence, StepResults
from kvrelay.engine.request import Token
from kvrelay.engine.sampling.sampler import sample, score
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import Backend

if TYPE_CHECKING:
    from kvrelay.engine.sampling.masks import Masks


class Runner:
    depth = 1  # how many steps may be submitted before the first is collected

    def __init__(self, backend: Backend, masks: "Masks | None" = None) -> None:
        self.backend, self.pools = backend, backend.pools
        self._masks = masks
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="step")
        self._clock = self._thread.submit(
            lambda: time.pthread_getcpuclockid(threading.get_ident())
        ).result()

    def submit(self, plan: ScheduledBatch) -> Future[StepResults]:
        """Steps end in the order of their submission."""
        return self._thread.submit(self._run, plan)

    def progress(self) -> int:
        """Grows while a step is being worked on, however long that step is."""
        return time.clock_gettime_ns(self._clock)

    def _run(self, plan: ScheduledBatch) -> StepResults:
        logits, results = self.backend.forward(plan), {}
        for chunk in plan:
            rows, logits = logits[: chunk.wanted_rows], logits[chunk.wanted_rows :]
            scored = zip(rows, chunk.scored, strict=False)
            tokens = [score(row, token, chunk.alternatives) for row, token in scored]
            results[chunk.request_id] = [*tokens, *self._draw(chunk, rows[len(tokens) :])]
        return results

    def _draw(self, chunk: ScheduledSequence, rows: Floats) -> Iterator[Token | None]:
        """The next token, and one more for each guess that turns out right."""
        draw, guesses = chunk.draw, iter(chunk.guesses)
        for row in rows:
            assert draw
            allowed = self._masks.allowed(chunk.request_id, draw) if self._masks else None
            yield (token := sample(row, draw, allowed))
            if (
                not token
                or token.id != next(guesses, None)
                or token.id in draw.sampling.stop_token_ids
            ):
                return
            draw = draw.after(token.id)
