"""What the scheduler asks of the runner in one step, and what the runner answers.

The runner keeps a row for each running sequence, so a batch carries only what has changed.
"""

from array import array
from collections import abc
from dataclasses import dataclass, field

from kvrelay.engine.request import Sampling, Token
from kvrelay.engine.sequence import Sequence
from kvrelay.kernels.step_arrays import PLACEHOLDER, StepArrays, pack_segment, pack_table_write

# A row has this in place of a token if its logits were not finite, or if no token was allowed.
NO_TOKEN = -1


@dataclass(frozen=True)
class Admission:
    """A sequence that takes a batch slot. This is all that the runner is ever told of it."""

    slot: int
    sampling: Sampling
    prompt_length: int
    tokens: tuple[int, ...]  # These are the prompt and the reply so far.


@dataclass(slots=True)
class ScheduledSequence:
    """The tokens of one sequence that a step computes, as the scheduler remembers them."""

    sequence: Sequence
    slot: int
    # These two suppose that a step in flight accepts all of the sequence's draft tokens.
    start: int
    end: int
    samples: bool  # The step reaches the sequence's last token, and so samples the next one.
    # For prompt logprobs, these are the prompt's tokens that follow each of the step's.
    logprob_targets: abc.Sequence[int] = ()
    draft_tokens: abc.Sequence[int] = ()  # They are the last of the step's tokens.
    written_states: abc.Sequence[int] = ()  # The step writes this page of each state group.
    first_row: int = 0  # This is where its rows begin among the step's logits.
    is_decode: bool = False  # It is one token of a reply, with no draft tokens.

    @property
    def request_id(self) -> str:
        return self.sequence.request_id


class ScheduledBatch:
    """A step. The scheduler adds its sequences, and nothing changes it after that."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.admitted: list[Admission] = []
        self.vacated_slots: list[int] = []  # The runner forgets these before it admits anyone.
        self.num_prompt_logprob_rows = 0
        self.num_rows = 0  # of logits
        self._scheduled: list[ScheduledSequence] = []
        self._segments = bytearray()
        self._tokens = array("i")
        self._table_writes = bytearray()

    def __len__(self) -> int:
        return len(self._scheduled)

    def __iter__(self) -> abc.Iterator[ScheduledSequence]:
        return iter(self._scheduled)

    def arrays(self) -> StepArrays:
        return StepArrays(
            segments=bytes(self._segments),
            tokens=self._tokens.tobytes(),
            new_slots=tuple(admission.slot for admission in self.admitted),
            table_writes=bytes(self._table_writes),
        )

    def admit(self, sequence: Sequence, slot: int) -> None:
        sequence.slot = slot
        request = sequence.request
        tokens = tuple(sequence.tokens)
        self.admitted.append(Admission(slot, request.sampling, len(request.prompt), tokens))

    def add(self, scheduled: ScheduledSequence) -> None:
        """Adds a sequence that has a slot, and takes the changes to its page tables."""
        sequence = scheduled.sequence
        start = scheduled.start
        num_prompt_rows = len(scheduled.logprob_targets)
        num_sampled_rows = 1 + len(scheduled.draft_tokens) if scheduled.samples else 0
        is_reply = start >= sequence.prompt_length
        num_tokens = scheduled.end - start
        self._segments += pack_segment(
            sequence.slot, start, num_tokens, num_prompt_rows, num_sampled_rows, is_reply
        )
        self._tokens.extend(sequence.tokens[start : scheduled.end] or (PLACEHOLDER,))
        self._tokens.extend(scheduled.draft_tokens)
        self.num_prompt_logprob_rows += num_prompt_rows
        self._take_table_writes(sequence)
        scheduled.first_row = self.num_rows
        self.num_rows += num_prompt_rows + num_sampled_rows
        self._scheduled.append(scheduled)

    def add_decode(self, sequence: Sequence, written_states: abc.Sequence[int]) -> None:
        """Does what `add` does, in less time, for the one token that `begin_decode` has taken."""
        slot = sequence.slot
        end = sequence.num_scheduled_tokens
        start = end - 1
        # The segment has one token, no prompt row and one sampled row, and belongs to a reply.
        self._segments += pack_segment(slot, start, 1, 0, 1, True)
        tokens = sequence.tokens
        self._tokens.append(tokens[start] if start < len(tokens) else PLACEHOLDER)
        if sequence.table_writes:
            self._take_table_writes(sequence)
        scheduled = ScheduledSequence(sequence, slot, start, end, samples=True)
        scheduled.written_states = written_states
        scheduled.first_row = self.num_rows
        scheduled.is_decode = True
        self.num_rows += 1
        self._scheduled.append(scheduled)

    def _take_table_writes(self, sequence: Sequence) -> None:
        for (group, table_index), page in sequence.table_writes.items():
            self._table_writes += pack_table_write(sequence.slot, group, table_index, page)
        sequence.table_writes.clear()


@dataclass(frozen=True)
class StepResults:
    """What a step gave."""

    # Each row of the logits has a token, or NO_TOKEN. A row after a rejected draft token is noise.
    token_ids: abc.Sequence[int]
    # These are the tokens of the rows that report logprobs, by row.
    with_logprobs: abc.Mapping[int, Token] = field(default_factory=dict)
    # These are the tokens that the proposer expects next, by batch slot.
    proposals: abc.Mapping[int, abc.Sequence[int]] = field(default_factory=dict)

    def token(self, row: int) -> Token | None:
        token_id = self.token_ids[row]
        if token_id == NO_TOKEN:
            return None
        return self.with_logprobs.get(row) or Token(token_id)
