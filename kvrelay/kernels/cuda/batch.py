"""A step's tokens, positions and page tables, at the fixed addresses that CUDA graphs need."""

import itertools
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup
from kvrelay.kernels.backend import Program, Segment
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.tiles import cdiv
from kvrelay.kernels.step_arrays import (
    PLACEHOLDER,
    SegmentRecord,
    StepArrays,
    TableWrite,
    pack_segment,
    pack_table_write,
)

SPAN_TOKENS = 128  # Attention cuts prefills into spans of at most this many tokens.
STATE_TABLE_PAGES = 2  # A state group's table has the page to read and the page to write.

# The host writes one step while the step before may still wait to be copied.
_HOST_BUFFERS = 2
# Sections start at multiples of this, since Triton compiles a kernel again for another alignment.
_SECTION_ALIGNMENT = 32
_SEGMENT_DTYPE = np.dtype([(name, np.int32) for name in SegmentRecord._fields])
_TABLE_WRITE_DTYPE = np.dtype([(name, np.int32) for name in TableWrite._fields])

_Integers = npt.NDArray[np.integer]
Segments = npt.NDArray[np.void]  # It has a field for each of a SegmentRecord's.


class Prefill(NamedTuple):
    """A segment of prompt tokens."""

    first_row: int
    num_tokens: int
    start: int  # the position of its first token


@dataclass(frozen=True)
class DeviceBatch:
    """A step's inputs, as int32 tensors on the device. The host knows only their lengths."""

    tokens: Tensor  # [row]; -1 - i is a placeholder for the last token that slot i has sampled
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


def segments_of(step: StepArrays) -> Segments:
    return np.frombuffer(step.segments, _SEGMENT_DTYPE)


def arrays_of(segments: Sequence[Segment]) -> StepArrays:
    """Returns a step that brings all its page tables along, and takes the first batch slots."""
    records = bytearray()
    tokens = array("i")
    table_writes = bytearray()
    for slot, segment in enumerate(segments):
        num_tokens = len(segment.tokens)
        records += pack_segment(
            slot, segment.start, num_tokens, 0, segment.wanted_rows, segment.is_reply
        )
        tokens.extend(segment.tokens)
        for group, table in enumerate(segment.tables):
            for table_index, page in enumerate(table):
                table_writes += pack_table_write(slot, group, table_index, page)
    new_slots = tuple(range(len(segments)))
    return StepArrays(bytes(records), tokens.tobytes(), new_slots, bytes(table_writes))


class PageTables:
    """Every batch slot's page tables. They stay on the device, and a step sends only its changes.

    The slot after the last is the null slot, for padding. Its tables have only the null page.
    """

    def __init__(self, program: Program, device: Device, num_slots: int) -> None:
        groups = program.layout.groups
        self._device = device
        self._max_positions = program.settings.max_positions
        self._num_groups = len(groups)
        self._kv_groups = [index for index, each in enumerate(groups) if isinstance(each, KvGroup)]
        self._table_pages = max(STATE_TABLE_PAGES, cdiv(self._max_positions, PAGE_TOKENS))
        self._lengths = np.zeros((num_slots, self._num_groups), np.int32)
        num_entries = (num_slots + 1) * self._num_groups * self._table_pages
        self.entries = device.zeros(num_entries, dtype=torch.int32)

    def starts(self, slots: _Integers, group: int | _Integers) -> _Integers:
        """Returns where these slots' tables begin among the entries."""
        return (slots * self._num_groups + group) * self._table_pages

    def update(self, step: StepArrays) -> None:
        if step.new_slots:
            self._lengths[list(step.new_slots)] = 0
        if not step.table_writes:
            return
        writes = np.frombuffer(step.table_writes, _TABLE_WRITE_DTYPE)
        writes = writes[writes["table_index"] < self._table_pages]  # No position reaches the rest.
        np.maximum.at(self._lengths, (writes["slot"], writes["group"]), writes["table_index"] + 1)
        indices = self.starts(writes["slot"], writes["group"]) + writes["table_index"]
        uploaded_indices, pages = self._device.upload(np.stack([indices, writes["page"]]))
        self.entries.index_copy_(0, uploaded_indices.long(), pages)

    def check_room(self, segments: Segments) -> None:
        """Refuses a token that has no page. A kernel would write it to another sequence's page."""
        ends = segments["start"] + segments["num_tokens"]
        is_beyond = ends > self._max_positions
        for group in self._kv_groups:
            is_beyond |= ends > self._lengths[segments["slot"], group] * PAGE_TOKENS
        if is_beyond.any():
            position = ends[is_beyond][0] - 1
            raise ValueError(f"position {position} lies beyond the page table or the model")


class InputBuffer:
    """One buffer on the device, with a section for each field of a batch. One copy fills it."""

    def __init__(self, program: Program, device: Device, max_sequences: int) -> None:
        self._device = device
        self._max_tokens = program.settings.max_tokens
        self._num_groups = len(program.layout.groups)
        self._null_slot = max_sequences
        self._tables = PageTables(program, device, num_slots=max_sequences)

        # The sampler writes these two for each slot, and the next step's placeholders read them.
        self.feedback = device.zeros(2, _aligned(max_sequences + 1), dtype=torch.int32)
        self.last_sampled, self.num_rejected = self.feedback[:, :max_sequences]

        capacities = self._section_capacities()
        *starts, size = itertools.accumulate(map(_aligned, capacities.values()), initial=0)
        self._section_starts = dict(zip(capacities, starts, strict=True))
        self._memory = device.zeros(size, dtype=torch.int32)
        # Each host buffer comes with a call that waits until its last copy has ended.
        self._host_buffers = deque(
            (device.pinned(torch.zeros(size, dtype=torch.int32)), device.record_event())
            for _ in range(_HOST_BUFFERS)
        )

    def write(self, segments: Sequence[Segment], padding: int = 0) -> DeviceBatch:
        """Copies a step whose segments have their own page tables."""
        return self.write_step(arrays_of(segments), padding)

    def write_step(self, step: StepArrays, padding: int = 0) -> DeviceBatch:
        """Copies a step to the device, with `padding` more decodes that touch only null pages."""
        segments = segments_of(step)
        tokens = np.frombuffer(step.tokens, np.int32)
        if len(tokens) + padding > self._max_tokens or len(segments) > self._null_slot:
            raise ValueError(f"{len(tokens)} tokens of {len(segments)} sequences exceed a step")
        self._tables.update(step)
        self._tables.check_room(segments)
        if padding:
            null_decode = pack_segment(self._null_slot, 0, 1, 0, 1, True)
            segments = np.frombuffer(step.segments + null_decode * padding, _SEGMENT_DTYPE)
            tokens = np.concatenate([tokens, np.zeros(padding, np.int32)])

        prefills = _prefills(segments)
        on_device = self._copy_to_device(self._sections(segments, tokens, prefills))
        positions = on_device["positions"]
        if (tokens == PLACEHOLDER).any():
            _, num_rejected = self.feedback
            positions -= num_rejected.index_select(0, on_device["followed_slots"])
        return DeviceBatch(
            tokens=on_device["tokens"],
            positions=positions,
            segment_offsets=on_device["segment_offsets"],
            sampled_rows=on_device["sampled_rows"],
            replies=on_device["replies"],
            decodes=on_device["decodes"],
            prefills=on_device["prefills"],
            prefill_spans=on_device["prefill_spans"],
            table_starts=tuple(on_device[_starts_of(group)] for group in range(self._num_groups)),
            tables=self._tables.entries,
            host_prefills=prefills,
        )

    def _section_capacities(self) -> dict[str, int]:
        rows = self._max_tokens
        sequences = self._null_slot
        return {
            "tokens": rows,
            "positions": rows,
            "followed_slots": rows,
            "segment_offsets": rows,
            "sampled_rows": rows,
            "replies": 2 * rows,
            "decodes": 2 * rows,
            "prefills": 2 * sequences,
            "prefill_spans": 2 * (sequences + rows // SPAN_TOKENS),
            **{_starts_of(group): rows for group in range(self._num_groups)},
        }

    def _sections(
        self, segments: Segments, tokens: _Integers, prefills: Sequence[Prefill]
    ) -> dict[str, npt.ArrayLike]:
        counts = segments["num_tokens"]
        first_rows = counts.cumsum() - counts
        rows = np.arange(len(tokens))
        by_row = segments.repeat(counts)
        offsets = rows - first_rows.repeat(counts)
        slots = by_row["slot"]

        unwanted_rows = (
            by_row["num_tokens"] - by_row["num_prompt_rows"] - by_row["num_sampled_rows"]
        )
        is_reply = segments["is_reply"] != 0
        reply_rows = rows[by_row["is_reply"] != 0]
        # The rows of a segment that begins with a placeholder move back by as many positions as
        # the step before rejects draft tokens. The null slot never rejects any.
        follows_step = (tokens[first_rows] == PLACEHOLDER).repeat(counts)
        return {
            "tokens": np.where(tokens == PLACEHOLDER, -1 - slots, tokens),
            "positions": by_row["start"] + offsets,
            "followed_slots": np.where(follows_step, slots, self._null_slot),
            "segment_offsets": offsets,
            "sampled_rows": rows[offsets >= unwanted_rows],
            "replies": _pairs(first_rows[is_reply], counts[is_reply]),
            "decodes": _pairs(reply_rows, 1),
            "prefills": [(prefill.first_row, prefill.num_tokens) for prefill in prefills],
            "prefill_spans": _spans(prefills),
            **{
                _starts_of(group): self._tables.starts(slots, group)
                for group in range(self._num_groups)
            },
        }

    def _copy_to_device(self, sections: dict[str, npt.ArrayLike]) -> dict[str, Tensor]:
        host, wait_until_copied = self._host_buffers.popleft()
        wait_until_copied()
        values = host.numpy()
        on_device = {}
        for name, section in sections.items():
            flat = np.ravel(section)
            start = self._section_starts[name]
            values[start : start + len(flat)] = flat
            on_device[name] = self._memory[start : start + len(flat)]
        self._memory.copy_(host, non_blocking=True)
        self._host_buffers.append((host, self._device.record_event()))
        return on_device


def _aligned(size: int) -> int:
    return cdiv(size, _SECTION_ALIGNMENT) * _SECTION_ALIGNMENT


def _starts_of(group: int) -> str:
    return f"table_starts {group}"


def _pairs(first_rows: _Integers, counts: _Integers | int) -> _Integers:
    pairs = np.empty((len(first_rows), 2), np.int32)
    pairs[:, 0] = first_rows
    pairs[:, 1] = counts
    return pairs


def _prefills(segments: Segments) -> tuple[Prefill, ...]:
    is_prefill = segments["is_reply"] == 0
    counts = segments["num_tokens"]
    first_rows = counts.cumsum() - counts
    columns = (first_rows[is_prefill], counts[is_prefill], segments["start"][is_prefill])
    return tuple(map(Prefill, *(column.tolist() for column in columns)))


def _spans(prefills: Sequence[Prefill]) -> list[tuple[int, int]]:
    """A prefill's last spans go first, because they have the most keys to read."""
    return [
        (prefill.first_row + offset, min(SPAN_TOKENS, prefill.num_tokens - offset))
        for prefill in prefills
        for offset in reversed(range(0, prefill.num_tokens, SPAN_TOKENS))
    ]
