"""A step's tokens, positions and page tables, at addresses that never change."""

from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup
from kvrelay.kernels.backend import Program, Segment
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.tiles import cdiv

SPAN_TOKENS = 128
_COPIES = 2  # on the host: one step is written while the one before is still to be copied
_NULL_TABLE = (0, 0)  # for padding. It comes first among the tables, and serves every group


@dataclass(frozen=True)
class DeviceBatch:
    """int32 tensors on the device. Their lengths are all that the host knows of a step."""

    tokens: Tensor  # [row]; -1 - i stands for the i-th token that the step before drew
    positions: Tensor  # [row]
    offsets: Tensor  # [row], within its segment
    wanted: Tensor  # the rows whose logits are wanted
    # Each of these is a run of (first row, count) pairs.
    decodes: Tensor  # the segments of one token
    prefills: Tensor  # the other segments
    spans: Tensor  # `prefills`, cut to SPAN_TOKENS
    table_starts: tuple[Tensor, ...]  # for each group, [row]: where in `tables` its table begins
    tables: Tensor


class InputBuffer:
    """One buffer on the device, with a section for each field of a Batch, filled by one copy."""

    def __init__(self, program: Program, device: Device, max_sequences: int) -> None:
        self._device, self._settings = device, program.settings
        self._groups = program.layout.groups
        rows, pages = self._settings.max_tokens, cdiv(self._settings.max_positions, PAGE_TOKENS)
        sizes = [rows] * 4 + [2 * max_sequences] * 2 + [2 * (max_sequences + rows // SPAN_TOKENS)]
        sizes += [rows] * len(self._groups)
        sizes += [len(_NULL_TABLE) + len(self._groups) * max_sequences * max(2, pages)]
        # Triton compiles a kernel again for a pointer of another alignment.
        self._starts = np.cumsum([0, *(cdiv(size, 32) * 32 for size in sizes)]).tolist()
        self._memory = device.zeros(self._starts[-1], dtype=torch.int32)
        self._hosts = deque(
            (device.pinned(torch.zeros(self._starts[-1], dtype=torch.int32)), device.mark())
            for _ in range(_COPIES)
        )
        self._max_sequences = max_sequences

    def write(self, segments: Sequence[Segment], padding: int = 0) -> DeviceBatch:
        """Appends `padding` segments of one token, which touch only the null pages."""
        sections = self._sections(segments, padding)
        host, wait_until_copied = self._hosts.popleft()
        wait_until_copied()
        values = host.numpy()
        for start, section in zip(self._starts, sections, strict=False):
            values[start : start + len(section)] = section
        used = self._starts[-2] + len(sections[-1])
        self._memory[:used].copy_(host[:used], non_blocking=True)
        self._hosts.append((host, self._device.mark()))
        tokens, positions, offsets, wanted, decodes, prefills, spans, *table_starts = (
            self._memory[start : start + len(section)]
            for start, section in zip(self._starts, sections[:-1], strict=False)
        )
        tables = self._memory[self._starts[-2] :]
        return DeviceBatch(
            tokens,
            positions,
            offsets,
            wanted,
            decodes,
            prefills,
            spans,
            tuple(table_starts),
            tables,
        )

    def _sections(self, segments: Sequence[Segment], padding: int) -> "list[array[int]]":
        tokens, positions, offsets, wanted, decodes, prefills, spans = (
            array("i") for _ in range(7)
        )
        table_starts, tables = [array("i") for _ in self._groups], array("i", _NULL_TABLE)
        for segment in segments:
            row, count = len(tokens), len(segment.tokens)
            self._check(segment)
            tokens.extend(segment.tokens)
            positions.extend(range(segment.start, segment.start + count))
            offsets.extend(range(count))
            wanted.extend(range(row + count - segment.wanted_rows, row + count))
            (decodes if count == 1 else prefills).extend((row, count))
            if count > 1:  # the last first, as they have the most keys to read
                for first in reversed(range(0, count, SPAN_TOKENS)):
                    spans.extend((row + first, min(SPAN_TOKENS, count - first)))
            for starts, table in zip(table_starts, segment.tables, strict=True):
                starts.extend([len(tables)] * count)
                tables.extend(table)
        for row in range(len(tokens), len(tokens) + padding):
            wanted.append(row)
            decodes.extend((row, 1))
            for section in (tokens, positions, offsets, *table_starts):
                section.append(0)
        if len(tokens) > self._settings.max_tokens or len(segments) + padding > self._max_sequences:
            raise ValueError(f"{len(tokens)} tokens of {len(segments)} sequences exceed a step")
        return [tokens, positions, offsets, wanted, decodes, prefills, spans, *table_starts, tables]

    def _check(self, segment: Segment) -> None:
        """A kernel would not notice, and would write to another sequence's page."""
        end = segment.start + len(segment.tokens)
        if end > self._settings.max_positions or any(
            isinstance(group, KvGroup) and end > len(table) * PAGE_TOKENS
            for group, table in zip(self._groups, segment.tables, strict=True)
        ):
            raise ValueError(f"position {end - 1} lies beyond the page table or the model")
