"""What the scheduler asks of the runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from kvrelay.engine.request import Sampling, Token

# In place of a chunk's only token: the one that the step before draws for the same request.
PLACEHOLDER = -1


@dataclass(frozen=True)
class SamplingMetadata:
    """All that decides a token, besides the logits."""

    sampling: Sampling
    prompt_length: int
    position: int
    history: tuple[int, ...]  # every earlier token if the sampling needs them, else empty

    def after(self, token: int) -> "SamplingMetadata":
        history = self.history and (*self.history, token)
        return replace(self, position=self.position + 1, history=history)


@dataclass(frozen=True)
class ScheduledSequence:
    """The tokens of one request that a step computes."""

    request_id: str
    start: int
    tokens: tuple[int, ...]
    tables: tuple[tuple[int, ...], ...]  # for each cache group, the request's pages in order
    draw: SamplingMetadata | None  # set when the chunk reaches the request's last token
    # For prompt logprobs: the prompt token after each of `tokens`, and how many alternatives.
    scored: tuple[int, ...] = ()
    alternatives: int = 0
    drafted: int = 0  # how many of its last tokens are guesses; `draw` is for the first of them

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def guesses(self) -> tuple[int, ...]:
        return self.tokens[len(self.tokens) - self.drafted :]

    @property
    def samples(self) -> bool:
        return self.draw is not None

    @property
    def wanted_rows(self) -> int:
        """For how many of its last tokens the logits are needed."""
        return len(self.scored) + self.samples + self.drafted


ScheduledBatch: TypeAlias = tuple[ScheduledSequence, ...]
# By request: a token for each wanted row, or None where the logits were not numbers.
# Those after a wrong guess are left out.
StepResults: TypeAlias = Mapping[str, Sequence[Token | None]]
