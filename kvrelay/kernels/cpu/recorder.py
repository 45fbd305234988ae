"""Turns a graph into lists of native ops, which are replayed at every step.

The recorder decides which buffer holds each result, and where one call into the library ends.
What each op of the graph becomes is up to its handler, in handlers.py.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import ITEM_BYTES, VECTOR_FLOATS, padded
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import Program, rope_table
from kvrelay.kernels.cpu import abi
from kvrelay.kernels.cpu.weights import PackedWeights
from kvrelay.kernels.memory import Pool, allocate


@dataclass(frozen=True, eq=False)
class Buffer:
    """Room for a step's rows of activations."""

    memory: Floats  # [row, column], with padding after `width` columns
    width: int

    def rows(self) -> abi.Rows:
        return self.columns(range(self.width))

    def columns(self, run: range) -> abi.Rows:
        """Returns every row's part in a run of columns."""
        address = self.memory.ctypes.data + run.start * self.memory.itemsize
        return abi.Rows(data=address, width=len(run), stride=self.memory.shape[1])


@dataclass(frozen=True)
class NativeCall:
    """Native ops that run in one call into the library."""

    then: ops.Collective | None  # what the ranks do together once the call has returned
    ops: ctypes.Array[abi.Op]
    bfloat16: bool  # whether their dense weights and their KV are bfloat16, and not float32


Handler = Callable[[Any, "Recorder"], Buffer]


class Recorder:
    """Records a program, and owns all the memory that the recorded ops point to."""

    def __init__(self, program: Program, pools: Sequence[Pool]) -> None:
        self.program = program
        self.weights = PackedWeights(program)
        self.calls: list[NativeCall] = []
        self.buffers: dict[ops.Node, Buffer] = {}  # where each node's result is
        self._pools = pools
        self._pending_ops: list[abi.Op] = []
        self._free_buffers: defaultdict[int, list[Buffer]] = defaultdict(list)  # by width
        self._pinned_buffers: set[Buffer] = set()
        self._rope_tables: dict[ops.Rope, Floats] = {}
        self._kept: list[object] = []

    def record(self, handlers: Mapping[type[ops.Op], Handler]) -> None:
        """Fills `calls` and `buffers`.

        A call ends at a collective, which Python runs, and wherever the number format changes.
        """
        graph = self.program.graph
        bfloat16 = self._runs_in_bfloat16(graph.nodes[0])
        for node in graph.nodes:
            if self._runs_in_bfloat16(node) != bfloat16:
                self._end_call(bfloat16)
                bfloat16 = not bfloat16
            result = handlers[type(node)](node, self)
            self.buffers[node] = result
            for spent in graph.spent_after(node):
                if self.buffers[spent] is not result:
                    self.release(self.buffers[spent])
            if isinstance(node, ops.Collective):
                self._end_call(bfloat16, then=node)
        self._end_call(bfloat16)

    def emit(
        self,
        node: ops.Node,
        kind: abi.Kind,
        inputs: Sequence[ops.Node | Buffer | None],
        params: Sequence[ctypes.Structure] = (),
        width: int | None = None,
    ) -> Buffer:
        """Records one native op on behalf of the node, and returns the buffer that it writes.

        csrc/abi.h lists each kind's inputs and parameters. An input of None is left unset. The
        result is as wide as the node's, unless `width` is given.
        """
        graph = self.program.graph
        out = self.acquire(graph.widths[node] if width is None else width)
        op = abi.Op(
            kind=kind,
            on_sampled_rows=node in graph.sampled,
            inputs=tuple(map(self._rows_of, inputs)),
            out=out.rows(),
            params=self.keep(params),
            num_params=len(params),
        )
        self._pending_ops.append(op)
        return out

    def acquire(self, width: int) -> Buffer:
        """Returns a buffer whose contents no later op needs."""
        if self._free_buffers[width]:
            return self._free_buffers[width].pop()
        return self.new_buffer(width)

    def new_buffer(self, width: int) -> Buffer:
        """Returns a buffer that no op has used so far."""
        # The extra vector lets a kernel read past the end of a row. It also keeps the stride from
        # being a power of two, which would put every row in the same cache sets.
        stride = padded(width) + VECTOR_FLOATS
        num_rows = self.program.settings.max_tokens
        memory = allocate(num_rows * stride * ITEM_BYTES["float32"])
        buffer = Buffer(memory.view(np.float32).reshape(num_rows, stride), width)
        self._kept.append(buffer)
        return buffer

    def release(self, buffer: Buffer) -> None:
        """Lets later ops write to the buffer, unless it is pinned."""
        if buffer not in self._pinned_buffers:
            self._free_buffers[buffer.width].append(buffer)

    def pin(self, buffer: Buffer) -> None:
        """Keeps the buffer's contents until the end of the step."""
        self._pinned_buffers.add(buffer)

    def may_overwrite(self, node: ops.Node, source: ops.Node) -> bool:
        """Returns whether the node is the last to need its input `source`."""
        is_spent = source in self.program.graph.spent_after(node)
        return is_spent and self.buffers[source] not in self._pinned_buffers

    def keep(self, structures: Sequence[ctypes.Structure]) -> int | None:
        """Returns the address of a lasting array of the structures, which are of one type."""
        if not structures:
            return None
        array = (type(structures[0]) * len(structures))(*structures)
        self._kept.append(array)
        return ctypes.addressof(array)

    def cache(self, node: ops.Cached) -> abi.Cache:
        """Returns where the node's layer lies in the pages of its cache group."""
        group_index, layer = self.program.layout.places[node]
        group = self.program.layout.groups[group_index]
        pool = self._pools[group_index]
        head_bytes = pool.page_bytes // group.heads
        layer_bytes = head_bytes // group.layers
        return abi.Cache(
            data=pool.address + layer * layer_bytes,
            group=group_index,
            page_stride_bytes=pool.page_bytes,
            head_stride_bytes=head_bytes,
        )

    def rope_table(self, rope: ops.Rope) -> int:
        """Returns the address of the table of cosines and sines, which layers share."""
        if rope not in self._rope_tables:
            self._rope_tables[rope] = rope_table(rope, self.program.settings.max_positions)
        return int(self._rope_tables[rope].ctypes.data)

    def _rows_of(self, source: ops.Node | Buffer | None) -> abi.Rows:
        if source is None:
            return abi.Rows()
        buffer = source if isinstance(source, Buffer) else self.buffers[source]
        return buffer.rows()

    def _runs_in_bfloat16(self, node: ops.Node) -> bool:
        if isinstance(node, ops.Linear) and node.float32:
            return False
        return self.program.settings.dtype == "bfloat16"

    def _end_call(self, bfloat16: bool, then: ops.Collective | None = None) -> None:
        if self._pending_ops or then:
            native_ops = (abi.Op * len(self._pending_ops))(*self._pending_ops)
            self.calls.append(NativeCall(ops=native_ops, bfloat16=bfloat16, then=then))
            self._pending_ops = []
