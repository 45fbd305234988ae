"""The running sequences' page tables in host memory, for a back end that computes there."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.kernels.step_arrays import StepArrays


class HostSegment(NamedTuple):
    """A `Segment` of kernels/backend.py. Its tables are valid until the next step."""

    start: int
    tokens: Sequence[int]
    tables: Sequence[Sequence[int]]
    wanted_rows: int
    is_reply: bool


class HostPageTables:
    def __init__(self, num_groups: int) -> None:
        self._num_groups = num_groups
        self._by_slot: dict[int, list[array[int]]] = {}

    def segments(self, step: StepArrays) -> list[HostSegment]:
        """Applies a step's changes to the tables, and returns its segments."""
        for slot in step.new_slots:
            self._by_slot[slot] = [array("i") for _ in range(self._num_groups)]
        for write in step.table_write_records():
            table = self._by_slot[write.slot][write.group]
            if write.table_index == len(table):
                table.append(write.page)
            else:
                table[write.table_index] = write.page

        tokens = step.token_ids()
        segments = []
        first_token = 0
        for record in step.segment_records():
            end_token = first_token + record.num_tokens
            segment = HostSegment(
                start=record.start,
                tokens=tokens[first_token:end_token],
                tables=self._by_slot[record.slot],
                wanted_rows=record.num_prompt_rows + record.num_sampled_rows,
                is_reply=bool(record.is_reply),
            )
            segments.append(segment)
            first_token = end_token
        return segments
