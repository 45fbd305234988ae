"""What is wanted of each row of a step's logits, and the interface of the samplers that give it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from kvrelay.engine.batch import SamplingMetadata, ScheduledSequence
from kvrelay.engine.request import Token

Mask: TypeAlias = npt.NDArray[np.bool_]  # It is True for each token that may be sampled.


@dataclass(frozen=True)
class PromptRow:
    """A row whose next token is known from the prompt, so that only its logprobs are wanted."""

    token: int
    num_top_logprobs: int


Row: TypeAlias = PromptRow | SamplingMetadata


def rows_of(scheduled: ScheduledSequence) -> list[Row]:
    """Describes each wanted row. One after a draft token is sampled as if that were right."""
    num_top_logprobs = scheduled.num_top_prompt_logprobs
    rows: list[Row] = [PromptRow(token, num_top_logprobs) for token in scheduled.logprob_targets]
    if metadata := scheduled.sampling_metadata:
        rows.append(metadata)
        for draft_token in scheduled.draft_tokens:
            metadata = metadata.after(draft_token)
            rows.append(metadata)
    return rows


class MaskSource(Protocol):
    def allowed(self, metadata: SamplingMetadata) -> Mask | None:
        """Returns the tokens that may be sampled at this position. None allows every token."""


class SampledTokens(Protocol):
    def token(self, index: int) -> Token | None:
        """Returns a row's token, or None if its logits were not finite or no token was allowed."""


class Sampler(Protocol):
    """Turns a step's logits into tokens, where those logits are."""

    # A lazy sampler looks at a row only when its token is asked for. Only such a sampler can verify
    # draft tokens under a grammar, because a matcher must not be fed a token that is then rejected.
    is_lazy: bool

    def launch(self, logits: Any, rows: Sequence[Row]) -> SampledTokens:
        """Starts to sample. The tokens can be read once the step has ended."""
