"""The native back end: a step is one call into the library for each stretch of operations."""

import ctypes
import weakref
from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import Program, Segment
from kvrelay.kernels.cpu.abi import Step, open_library
from kvrelay.kernels.cpu.lending import join_ring
from kvrelay.kernels.cpu.recorder import Recorder

_SPAN_FIELDS = 5


class NativeBackend:
    def __init__(self, program: Program, library_path: str) -> None:
        self._program = program
        self._library = open_library(library_path)
        self.pools = program.host_pools()
        self._recorded = Recorder(program, self.pools)
        self.weight_bytes = self._recorded.weights.size_bytes
        self._lending = join_ring()
        self._team = self._library.kvrelay_open(program.settings.threads, self._lending)
        # Not at exit: a step may still be running on another thread then.
        weakref.finalize(self, self._library.kvrelay_close, self._team).atexit = False

    def forward(self, batch: Sequence[Segment]) -> Floats:
        tokens, sampled, spans, *_ = parts = self._lay_out(batch)
        counts = len(tokens), len(sampled), len(spans) // _SPAN_FIELDS, len(batch)
        step = ctypes.byref(Step(*counts, *(part.buffer_info()[0] for part in parts)))
        ranks = self._program.ranks
        for stretch in self._recorded.stretches:
            calls = stretch.calls
            self._library.kvrelay_run(self._team, stretch.bfloat16, calls, len(calls), step)
            rows = stretch.result.memory[: len(sampled if stretch.sampled else tokens)]
            if ranks and isinstance(stretch.then, ops.AllReduce):
                ranks.sum(rows)
        logits = rows[:, : stretch.result.width]
        if ranks and isinstance(stretch.then, ops.AllGather):
            return np.asarray(ranks.join(logits, stretch.then.widths))
        return logits

    def _lay_out(self, batch: Sequence[Segment]) -> tuple["array[int]", ...]:
        """The arrays of a Step."""
        settings = self._program.settings
        tokens, sampled, spans, sequences, tables = parts = tuple(array("i") for _ in range(5))
        for segment in batch:
            position, end = segment.start, segment.start + len(segment.tokens)
            if end > min(settings.max_positions, len(segment.tables[0]) * PAGE_TOKENS):
                raise ValueError(f"position {end - 1} lies beyond the page table or the model")
            row, wanted, listed = len(tokens), segment.wanted_rows, len(tables)
            sequences.extend((row, position, end - position, listed, wanted > 0))
            while position < end:
                count = min(end - position, PAGE_TOKENS - position % PAGE_TOKENS)
                spans.extend((row, position, count, listed, position + count > end - wanted))
                row, position = row + count, position + count
            tokens.extend(segment.tokens)
            sampled.extend(range(row - wanted, row))
            first = listed + len(segment.tables)
            tables.extend(accumulate(map(len, segment.tables[:-1]), initial=first))
            for table in segment.tables:
                tables.extend(table)
        if len(tokens) > settings.max_tokens:
            raise ValueError(f"a step of {len(tokens)} tokens exceeds {settings.max_tokens}")
        return parts
