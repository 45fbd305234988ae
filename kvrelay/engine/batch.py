"""What the scheduler asks of the runner in one step, and what the runner answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from kvrelay.engine.request import Sampling, Token
from kvrelay.engine.spec_decode.proposer import Speculation

# Under overlap scheduling, this stands for the token that the step before is still sampling.
PLACEHOLDER = -1


@dataclass(frozen=True)
class SamplingMetadata:
    """Everything that decides a token, besides the logits."""

    sampling: Sampling
    prompt_length: int
    position: int  # This is where the new token will stand in the sequence.
    history: tuple[int, ...]  # It has every earlier token, or none if the sampling needs none.

    @property
    def num_output_tokens(self) -> int:
        return self.position - self.prompt_length

    @property
    def must_not_stop(self) -> bool:
        return self.num_output_tokens < self.sampling.min_tokens

    def after(self, token: int) -> "SamplingMetadata":
        """Returns the metadata of the next position, if this one gets `token`."""
        history = (*self.history, token) if self.history else ()
        return replace(self, position=self.position + 1, history=history)


@dataclass(frozen=True)
class ScheduledSequence:
    """The tokens of one sequence that a step computes."""

    request_id: str
    start: int  # This is the position of the first of `tokens`.
    tokens: tuple[int, ...]
    tables: tuple[tuple[int, ...], ...]  # There is a page table for each cache group.
    # This is set if the step reaches the sequence's last token, and so samples the next one.
    sampling_metadata: SamplingMetadata | None
    # For prompt logprobs, these are the prompt's tokens that follow each of `tokens`.
    logprob_targets: tuple[int, ...] = ()
    num_top_prompt_logprobs: int = 0
    num_draft_tokens: int = 0  # Draft tokens are the last of `tokens`.
    speculation: Speculation | None = None  # This is set if the worker speculates.
    is_reply: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def draft_tokens(self) -> tuple[int, ...]:
        return self.tokens[len(self.tokens) - self.num_draft_tokens :]

    @property
    def samples(self) -> bool:
        return self.sampling_metadata is not None

    @property
    def wanted_rows(self) -> int:
        """Says after how many of its last tokens the logits are needed."""
        sampled_rows = 1 + self.num_draft_tokens if self.samples else 0
        return len(self.logprob_targets) + sampled_rows


ScheduledBatch: TypeAlias = tuple[ScheduledSequence, ...]


@dataclass(frozen=True)
class StepResults:
    """What a step gave, by request id."""

    # Each wanted row has a token, or None if its logits were not finite. The rows after a rejected
    # draft token are left out.
    tokens: Mapping[str, Sequence[Token | None]]
    # These are the proposer's draft tokens for the next step.
    proposals: Mapping[str, Sequence[int]] = field(default_factory=dict)
