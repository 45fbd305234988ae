"""All that decides a token besides its logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvrelay.engine.request import Sampling


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    sampling: Sampling
    prompt_length: int
    position: int  # This is where the new token will stand in the sequence.
    history: Sequence[int]  # It has every earlier token, unless the sampling needs none.

    @property
    def num_output_tokens(self) -> int:
        return self.position - self.prompt_length

    @property
    def must_not_stop(self) -> bool:
        return self.num_output_tokens < self.sampling.min_tokens

    def after(self, token: int) -> "SamplingMetadata":
        """Returns the metadata of the next position, if this one gets `token`."""
        history = (*self.history, token) if self.sampling.needs_history else ()
        return replace(self, position=self.position + 1, history=history)
