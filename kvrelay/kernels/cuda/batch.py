"""A step's tokens, positions and page tables, at the fixed addresses that CUDA graphs need."""

import itertools
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup
from kvrelay.kernels.backend import Program, Segment
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.tiles import cdiv

SPAN_TOKENS = 128  # Attention cuts prefills into spans of at most this many tokens.
STATE_TABLE_PAGES = 2  # A state group's table has the page to read and the page to write.

# The host writes one step while the step before may still wait to be copied.
_HOST_BUFFERS = 2
# Padding uses this table for every group. It comes first among a step's tables.
_NULL_TABLE = (0,) * STATE_TABLE_PAGES
# Sections start at multiples of this, since Triton compiles a kernel again for another alignment.
_SECTION_ALIGNMENT = 32


class Prefill(NamedTuple):
    """A segment of prompt tokens."""

    first_row: int
    num_tokens: int
    start: int  # the position of its first token


@dataclass(frozen=True)
class DeviceBatch:
    """A step's inputs, as int32 tensors on the device. The host knows only their lengths."""

    tokens: Tensor  # [row]; -1 - i is a placeholder for the i-th token of the last step's samples
    positions: Tensor  # [row]
    segment_offsets: Tensor  # [row]: how many tokens of its segment come before it
    sampled_rows: Tensor  # the rows whose logits are wanted
    # Each of the next four is a flat list of (first row, token count) pairs.
    replies: Tensor  # the segments of reply tokens, whatever their length
    decodes: Tensor  # the replies again, with a pair for each row
    prefills: Tensor  # the segments of prompt tokens, whatever their length
    prefill_spans: Tensor  # the prefills again, cut to SPAN_TOKENS
    table_starts: tuple[Tensor, ...]  # for each cache group, [row]: its table's index in `tables`
    tables: Tensor  # all page tables, end to end
    # The host may read these, since no step with a prefill has its attention in a CUDA graph.
    host_prefills: tuple[Prefill, ...]


class _HostBatch:
    """Collects the fields of a DeviceBatch on the host."""

    def __init__(self, group_count: int) -> None:
        self.tokens = array("i")
        self.positions = array("i")
        self.segment_offsets = array("i")
        self.sampled_rows = array("i")
        self.replies = array("i")
        self.decodes = array("i")
        self.host_prefills: list[Prefill] = []
        self.prefills = array("i")
        self.prefill_spans = array("i")
        self.table_starts = [array("i") for _ in range(group_count)]
        self.tables = array("i", _NULL_TABLE)

    def add(self, segment: Segment) -> None:
        first_row = len(self.tokens)
        count = len(segment.tokens)
        end_row = first_row + count
        self.tokens.extend(segment.tokens)
        self.positions.extend(range(segment.start, segment.start + count))
        self.segment_offsets.extend(range(count))
        self.sampled_rows.extend(range(end_row - segment.wanted_rows, end_row))
        if segment.is_reply:
            self.replies.extend((first_row, count))
            for row in range(first_row, end_row):
                self.decodes.extend((row, 1))
        else:
            self.host_prefills.append(Prefill(first_row, count, segment.start))
            self.prefills.extend((first_row, count))
            # The last spans go first, because they have the most keys to read.
            for offset in reversed(range(0, count, SPAN_TOKENS)):
                self.prefill_spans.extend((first_row + offset, min(SPAN_TOKENS, count - offset)))
        for starts, table in zip(self.table_starts, segment.tables, strict=True):
            starts.extend([len(self.tables)] * count)
            self.tables.extend(table)

    def add_padding(self, count: int) -> None:
        """Adds decodes of token 0 at position 0, whose table is the null table."""
        first_row = len(self.tokens)
        for row in range(first_row, first_row + count):
            self.sampled_rows.append(row)
            self.replies.extend((row, 1))
            self.decodes.extend((row, 1))
        for section in (self.tokens, self.positions, self.segment_offsets, *self.table_starts):
            section.extend([0] * count)

    def sections(self) -> "list[array[int]]":
        """Returns the fields in the order of a DeviceBatch's."""
        return [
            self.tokens,
            self.positions,
            self.segment_offsets,
            self.sampled_rows,
            self.replies,
            self.decodes,
            self.prefills,
            self.prefill_spans,
            *self.table_starts,
            self.tables,
        ]


class InputBuffer:
    """One buffer on the device, with a section for each field of a batch. One copy fills it."""

    def __init__(self, program: Program, device: Device, max_sequences: int) -> None:
        self._device = device
        self._settings = program.settings
        self._groups = program.layout.groups
        self._max_sequences = max_sequences

        aligned = [
            cdiv(capacity, _SECTION_ALIGNMENT) * _SECTION_ALIGNMENT
            for capacity in self._section_capacities()
        ]
        *self._section_starts, size = itertools.accumulate(aligned, initial=0)
        self._memory = device.zeros(size, dtype=torch.int32)
        # Each host buffer comes with a call that waits until its last copy has ended.
        self._host_buffers = deque(
            (device.pinned(torch.zeros(size, dtype=torch.int32)), device.record_event())
            for _ in range(_HOST_BUFFERS)
        )

    def write(self, segments: Sequence[Segment], padding: int = 0) -> DeviceBatch:
        """Copies a step to the device, with `padding` more decodes that touch only null pages."""
        batch = _HostBatch(len(self._groups))
        for segment in segments:
            self._check_positions(segment)
            batch.add(segment)
        batch.add_padding(padding)

        too_many_tokens = len(batch.tokens) > self._settings.max_tokens
        too_many_sequences = len(segments) + padding > self._max_sequences
        if too_many_tokens or too_many_sequences:
            raise ValueError(
                f"{len(batch.tokens)} tokens of {len(segments)} sequences exceed a step"
            )

        sections = batch.sections()
        self._copy_to_device(sections)
        return self._device_batch(sections, batch.host_prefills)

    def _section_capacities(self) -> list[int]:
        rows = self._settings.max_tokens
        sequences = self._max_sequences
        table_pages = max(STATE_TABLE_PAGES, cdiv(self._settings.max_positions, PAGE_TOKENS))
        return [
            rows,  # tokens
            rows,  # positions
            rows,  # segment_offsets
            rows,  # sampled_rows
            2 * sequences,  # replies
            2 * rows,  # decodes
            2 * sequences,  # prefills
            2 * (sequences + rows // SPAN_TOKENS),  # prefill_spans
            *(rows for _ in self._groups),  # table_starts
            len(_NULL_TABLE) + len(self._groups) * sequences * table_pages,  # tables
        ]

    def _copy_to_device(self, sections: "list[array[int]]") -> None:
        host, wait_until_copied = self._host_buffers.popleft()
        wait_until_copied()
        values = host.numpy()
        for start, section in zip(self._section_starts, sections, strict=True):
            values[start : start + len(section)] = section
        used = self._section_starts[-1] + len(sections[-1])
        self._memory[:used].copy_(host[:used], non_blocking=True)
        self._host_buffers.append((host, self._device.record_event()))

    def _device_batch(self, sections: "list[array[int]]", prefills: list[Prefill]) -> DeviceBatch:
        views = (
            self._memory[start : start + len(section)]
            for start, section in zip(self._section_starts, sections, strict=True)
        )
        return DeviceBatch(
            tokens=next(views),
            positions=next(views),
            segment_offsets=next(views),
            sampled_rows=next(views),
            replies=next(views),
            decodes=next(views),
            prefills=next(views),
            prefill_spans=next(views),
            table_starts=tuple(next(views) for _ in self._groups),
            # This is the whole section, because a CUDA graph is replayed with tables of any length.
            tables=self._memory[self._section_starts[-1] :],
            host_prefills=tuple(prefills),
        )

    def _check_positions(self, segment: Segment) -> None:
        """Refuses a token that has no page. A kernel would write it to another sequence's page."""
        end = segment.start + len(segment.tokens)
        beyond_model = end > self._settings.max_positions
        beyond_table = any(
            isinstance(group, KvGroup) and end > len(table) * PAGE_TOKENS
            for group, table in zip(self._groups, segment.tables, strict=True)
        )
        if beyond_model or beyond_table:
            raise ValueError(f"position {end - 1} lies beyond the page table or the model")
