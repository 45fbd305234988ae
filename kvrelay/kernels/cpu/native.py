"""The native back end, which replays a recorded graph with as few calls into C++ as it can."""

import ctypes
import weakref
from array import array
from collections.abc import Sequence

import numpy as np

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import NO_INPUTS, NamedRows, Program, Segment, check_inputs
from kvrelay.kernels.cpu import abi
from kvrelay.kernels.cpu.core_sharing import read_core_sharing
from kvrelay.kernels.cpu.handlers import HANDLERS
from kvrelay.kernels.cpu.recorder import Recorder
from kvrelay.kernels.op_support import check_ops


class StepArrays:
    """A batch, laid out in the int32 arrays that `Step` in csrc/abi.h points to."""

    def __init__(self) -> None:
        self.token_ids = array("i")
        self.sampled_rows = array("i")
        self._page_spans = array("i")
        self._sequences = array("i")
        self._tables = array("i")

    def add(self, segment: Segment) -> None:
        tokens = segment.tokens
        wanted_rows = segment.wanted_rows
        position = segment.start
        end = position + len(tokens)
        first_sampled = end - wanted_rows
        row = len(self.token_ids)
        tables_at = self._add_tables(segment.tables)

        # The fields of a Span: row, position, number of tokens, page tables, has sampled rows.
        self._sequences.extend((row, position, len(tokens), tables_at, wanted_rows > 0))
        while position < end:
            count = min(end - position, PAGE_TOKENS - position % PAGE_TOKENS)
            has_sampled_rows = position + count > first_sampled
            self._page_spans.extend((row, position, count, tables_at, has_sampled_rows))
            row += count
            position += count
        self.token_ids.extend(tokens)
        self.sampled_rows.extend(range(row - wanted_rows, row))

    def as_step(self) -> abi.Step:
        """Returns a structure that points into these arrays, and so must not outlive them."""
        return abi.Step(
            num_tokens=len(self.token_ids),
            num_sampled=len(self.sampled_rows),
            num_page_spans=len(self._page_spans) // abi.SPAN_FIELDS,
            num_sequences=len(self._sequences) // abi.SPAN_FIELDS,
            token_ids=_address(self.token_ids),
            sampled_rows=_address(self.sampled_rows),
            page_spans=_address(self._page_spans),
            sequences=_address(self._sequences),
            tables=_address(self._tables),
        )

    def _add_tables(self, tables: Sequence[Sequence[int]]) -> int:
        """Appends where each table starts, and then the tables. Returns where all that starts."""
        start = len(self._tables)
        table_start = start + len(tables)
        for table in tables:
            self._tables.append(table_start)
            table_start += len(table)
        for table in tables:
            self._tables.extend(table)
        return start


class NativeBackend:
    """Runs a graph on the CPU with the kernels of one native library."""

    is_exact = True  # Each sum has a fixed order.
    separates_replies = False

    def __init__(self, program: Program, library_path: str) -> None:
        check_ops(program.graph, "native")
        self._program = program
        self._library = abi.open_library(library_path)
        self.pools = program.host_pools()
        self._recorder = Recorder(program, self.pools)
        self._recorder.record(HANDLERS)
        self.weight_bytes = self._recorder.weights.size_bytes
        self._has_kv = any(isinstance(group, KvGroup) for group in program.layout.groups)
        self._step = StepArrays()  # the latest

        # The thread pool points into this structure's memory for as long as it lives.
        self._core_sharing = read_core_sharing()
        self._threads = self._library.kvrelay_open(program.settings.threads, self._core_sharing)
        closer = weakref.finalize(self, self._library.kvrelay_close, self._threads)
        # As the interpreter exits, a step may still be running on another thread.
        closer.atexit = False

    def forward(self, batch: Sequence[Segment], inputs: NamedRows = NO_INPUTS) -> Floats:
        graph = self._program.graph
        self._step = self._lay_out(batch)
        check_inputs(graph, inputs, num_tokens=len(self._step.token_ids))
        for name, rows in inputs.items():
            self._result(graph.inputs[name])[:] = rows

        step = ctypes.byref(self._step.as_step())
        for call in self._recorder.calls:
            self._library.kvrelay_run(self._threads, call.bfloat16, call.ops, len(call.ops), step)
            if isinstance(call.then, ops.AllReduce):
                self._all_reduce(call.then)
            elif isinstance(call.then, ops.AllGather):
                gathered = self._all_gather(call.then)
                if call.then is graph.logits and not graph.outputs:
                    return gathered  # Logits are wide, and nothing here needs a copy of them.
                self._result(call.then)[:] = gathered
        return self._result(graph.logits)

    def output(self, name: str) -> Floats:
        return self._result(self._program.graph.outputs[name])

    def _lay_out(self, batch: Sequence[Segment]) -> StepArrays:
        """Raises ValueError for a batch that would make the kernels run past their memory."""
        settings = self._program.settings
        arrays = StepArrays()
        for segment in batch:
            end = segment.start + len(segment.tokens)
            # If there are KV groups, the first group is one of them.
            is_beyond_pages = self._has_kv and end > len(segment.tables[0]) * PAGE_TOKENS
            if is_beyond_pages or end > settings.max_positions:
                raise ValueError(f"position {end - 1} lies beyond the page table or the model")
            arrays.add(segment)
        num_tokens = len(arrays.token_ids)
        if num_tokens > settings.max_tokens:
            raise ValueError(f"a step of {num_tokens} tokens exceeds {settings.max_tokens}")
        return arrays

    def _all_reduce(self, node: ops.AllReduce) -> None:
        assert self._program.ranks
        self._program.ranks.all_reduce(self._padded_result(node))

    def _all_gather(self, node: ops.AllGather) -> Floats:
        assert self._program.ranks
        return np.asarray(self._program.ranks.all_gather(self._result(node.x), node.widths))

    def _result(self, node: ops.Node) -> Floats:
        return self._padded_result(node)[:, : self._program.graph.widths[node]]

    def _padded_result(self, node: ops.Node) -> Floats:
        """Returns this step's rows of the node's buffer. With their padding they are contiguous."""
        is_sampled = node in self._program.graph.sampled
        num_rows = len(self._step.sampled_rows if is_sampled else self._step.token_ids)
        return self._recorder.buffers[node].memory[:num_rows]


def _address(values: "array[int]") -> int:
    address, _ = values.buffer_info()
    return address
