"""What the runner keeps of each running sequence, from its first step to its last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.engine.batch import Admission, ScheduledBatch
from kvrelay.engine.request import Sampling
from kvrelay.engine.sampling.metadata import SamplingMetadata
from kvrelay.kernels.step_arrays import StepArrays


@dataclass(eq=False)
class RunningSequence:
    slot: int
    sampling: Sampling
    prompt_length: int
    tokens: list[int]  # These grow as steps end, so they lag behind a step in flight.

    def next_metadata(self) -> SamplingMetadata:
        """Describes the token that follows `tokens`."""
        return SamplingMetadata(self.sampling, self.prompt_length, len(self.tokens), self.tokens)


class LogitSpan(NamedTuple):
    """A sequence's rows of a step's logits: those for prompt logprobs, then the sampled ones."""

    sequence: RunningSequence
    first_row: int
    logprob_targets: Sequence[int]
    samples: bool
    draft_tokens: Sequence[int]

    @property
    def sampled_rows(self) -> range:
        first = self.first_row + len(self.logprob_targets)
        return range(first, first + 1 + len(self.draft_tokens) if self.samples else first)


@dataclass(frozen=True)
class Step:
    """A batch, joined with what is kept of its sequences."""

    arrays: StepArrays
    admitted: Sequence[Admission]
    spans: Sequence[LogitSpan]
    num_rows: int  # of logits


class PersistentBatch:
    """The running sequences by batch slot. A step keeps its own, even if their slots pass on."""

    def __init__(self) -> None:
        self._by_slot: dict[int, RunningSequence] = {}

    def clear(self) -> None:
        self._by_slot.clear()

    def next_step(self, batch: ScheduledBatch) -> Step:
        """Must be given every batch, in order."""
        for slot in batch.vacated_slots:
            self._by_slot.pop(slot, None)
        for each in batch.admitted:
            self._by_slot[each.slot] = RunningSequence(
                each.slot, each.sampling, each.prompt_length, list(each.tokens)
            )
        spans = [
            LogitSpan(
                self._by_slot[scheduled.slot],
                scheduled.first_row,
                scheduled.logprob_targets,
                scheduled.samples,
                scheduled.draft_tokens,
            )
            for scheduled in batch
            if scheduled.samples or scheduled.logprob_targets
        ]
        return Step(batch.arrays(), batch.admitted, spans, batch.num_rows)
