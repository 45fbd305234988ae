"""Runs steps on a back end that computes on the host, in the thread that calls it."""

from collections.abc import Callable, Iterator

from kvrelay.engine.batch import NO_TOKEN
from kvrelay.engine.request import Token
from kvrelay.engine.runner.page_tables import HostPageTables
from kvrelay.engine.runner.persistent_batch import LogitSpan, Step
from kvrelay.engine.runner.runner import Runner, SampledRows
from kvrelay.engine.sampling.masks import Masks
from kvrelay.engine.sampling.sampler import sample, with_logprobs
from kvrelay.engine.spec_decode.proposer import Proposer
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import Backend
from kvrelay.kernels.step_arrays import StepArrays


class HostDriver:
    """A step has ended when its call returns, so there is nothing to wait for."""

    max_steps_in_flight = 1
    verifies_constrained_drafts = True

    def __init__(self, backend: Backend, masks: Masks | None) -> None:
        self.backend = backend
        self._masks = masks
        self._tables = HostPageTables(num_groups=len(backend.pools))

    def enter_thread(self) -> None:
        """Any thread can call a host's back end."""

    def launch(
        self, step: Step, wait_for_tokens: Callable[[], object]
    ) -> Callable[[], SampledRows]:
        logits = self.backend.forward(self._tables.segments(step.arrays))
        token_ids = [NO_TOKEN] * step.num_rows
        reported = {}
        for span in step.spans:
            reports_sampled_rows = span.sequence.sampling.logprobs is not None
            for row, token in enumerate(self._tokens_of(span, logits), start=span.first_row):
                if token is None:
                    continue
                token_ids[row] = token.id
                if reports_sampled_rows or row not in span.sampled_rows:
                    reported[row] = token
        return lambda: SampledRows(token_ids, reported)

    def follow(self, arrays: StepArrays) -> Callable[[], None]:
        self.backend.forward(self._tables.segments(arrays))
        return lambda: None

    def progress(self) -> None:
        return None

    def _tokens_of(self, span: LogitSpan, logits: Floats) -> Iterator[Token | None]:
        """Yields a token for each row, but for the rows after a rejected draft token."""
        sampling = span.sequence.sampling
        for row, target in enumerate(span.logprob_targets, start=span.first_row):
            yield with_logprobs(logits[row], target, sampling.prompt_logprobs or 0)

        metadata = span.sequence.next_metadata()
        draft_tokens = iter(span.draft_tokens)
        for row in span.sampled_rows:
            allowed = self._masks.allowed(metadata) if self._masks else None
            token = sample(logits[row], metadata, allowed)
            yield token
            is_draft_accepted = token is not None and token.id == next(draft_tokens, None)
            if token is None or not is_draft_accepted or token.id in sampling.stop_token_ids:
                return
            metadata = metadata.after(token.id)


def host_runner(
    backend: Backend, masks: Masks | None = None, proposer: Proposer | None = None
) -> Runner:
    return Runner(HostDriver(backend, masks), proposer)
