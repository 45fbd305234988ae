"""The parts of speculative decoding that are the same for every way of proposing.

After a step, the runner's proposer offers draft tokens. The scheduler adds to the next step as many
of them as are likely to pay, and the runner verifies those. A draft token is accepted only if it
is the very token that the sampler picks, so speculation never changes a reply.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

_DECAY = 0.8  # Each draft token that is judged leaves the earlier ones this much of their weight.
_FREE_ROWS = 8  # A step's fixed cost is about that of this many further rows.
_LEAST_ROW_COST = 0.2


class Speculation:
    """One sequence's proposed draft tokens, and how often its earlier ones were right."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens  # This is the sequence's own list.
        self.last_drafted: Sequence[int] = ()  # These are the draft tokens of its latest step.
        self._proposal: Sequence[int] = ()
        self._proposal_start = 0
        self._right = 0.5
        self._judged = 1.0

    def replace_proposal(self, draft_tokens: Sequence[int]) -> None:
        """Judges the last proposal by the tokens that followed, whether or not it was verified."""
        actual_tokens = self._tokens[self._proposal_start :] if self._proposal else ()
        for proposed, actual in zip(self._proposal, actual_tokens, strict=False):
            is_right = proposed == actual
            self._right = self._right * _DECAY + (1 if is_right else 0)
            self._judged = self._judged * _DECAY + 1
            if not is_right:
                break
        self._proposal = draft_tokens
        self._proposal_start = len(self._tokens)

    def worth_verifying(self, batch_size: int, *, follows_step: bool) -> list[int]:
        """Returns the draft tokens whose chance of acceptance exceeds the cost of their rows.

        A row's cost is a share of what an ordinary token costs. It grows with the batch, because
        more sequences then share the fixed cost of a step.

        `follows_step` says that a step of the sequence is in flight. The draft tokens then go on
        from where that step will end, if the proposal is right.
        """
        num_in_flight = self._expected_of_last_step() if follows_step else 0
        acceptance_rate = self._right / self._judged
        row_cost = max(_LEAST_ROW_COST, batch_size / (batch_size + _FREE_ROWS))
        return [
            token
            for depth, token in enumerate(self._proposal[num_in_flight:], start=num_in_flight + 1)
            if acceptance_rate**depth > row_cost
        ]

    def _expected_of_last_step(self) -> int:
        """Returns how many tokens the latest step will give, if the proposal is right."""
        count = 1
        for drafted, proposed in zip(self.last_drafted, self._proposal, strict=False):
            if drafted != proposed:
                break
            count += 1
        return count


class History(Protocol):
    """A sequence's tokens so far. A proposer can keep its state under this as a weak key."""

    @property
    def tokens(self) -> Sequence[int]: ...


class Proposer(Protocol):
    """Offers draft tokens. The runner calls it for each sequence that a step has sampled for."""

    max_draft_tokens: int  # in one step of a sequence

    def propose(self, history: History, count: int) -> Sequence[int]:
        """Returns up to `count` tokens that may follow."""


def verify(
    draft_tokens: Sequence[int], sampled: Iterable[int], stop_token_ids: frozenset[int]
) -> list[int]:
    """Returns the accepted draft tokens, and the token that was sampled after them.

    `sampled` has a token for each position, picked as if every draft token before it were right.
    It is read no further than needed, so a lazy sampler does no work for rejected positions.
    """
    accepted = []
    drafts = iter(draft_tokens)
    for token in sampled:
        accepted.append(token)
        if token != next(drafts, None) or token in stop_token_ids:
            break
    return accepted
