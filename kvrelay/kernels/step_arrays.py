"""A step's inputs as flat arrays, which is how they reach a GPU and a worker's other ranks.

Each running sequence has a batch slot, under which its page tables are kept from step to step. So
the size of a step's arrays does not depend on how long its sequences are.
"""

import struct
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Under overlap scheduling, this stands for the token that the step before is still sampling.
PLACEHOLDER = -1


class SegmentRecord(NamedTuple):
    """One sequence's share of a step."""

    slot: int
    # After a placeholder, this supposes that the step before accepts all of its draft tokens.
    start: int
    num_tokens: int
    num_prompt_rows: int  # the rows of logits that are wanted for prompt logprobs
    num_sampled_rows: int  # the rows after those: none, or one and one more for each draft token
    is_reply: int


class TableWrite(NamedTuple):
    """A change to one entry of a slot's page table."""

    slot: int
    group: int
    table_index: int
    page: int


_SEGMENT = struct.Struct(f"{len(SegmentRecord._fields)}i")
_TABLE_WRITE = struct.Struct(f"{len(TableWrite._fields)}i")
pack_segment = _SEGMENT.pack
pack_table_write = _TABLE_WRITE.pack


@dataclass(frozen=True)
class StepArrays:
    """What a forward pass needs to know of a step. All bytes are int32 values."""

    segments: bytes  # a SegmentRecord for each sequence
    tokens: bytes  # the segments' tokens, end to end
    new_slots: tuple[int, ...] = ()  # These begin with empty tables, before the writes.
    table_writes: bytes = b""  # No entry is written twice, and a table grows without gaps.

    def segment_records(self) -> Iterator[SegmentRecord]:
        return map(SegmentRecord._make, _SEGMENT.iter_unpack(self.segments))

    def table_write_records(self) -> Iterator[TableWrite]:
        return map(TableWrite._make, _TABLE_WRITE.iter_unpack(self.table_writes))

    def token_ids(self) -> Sequence[int]:
        return array("i", self.tokens)
