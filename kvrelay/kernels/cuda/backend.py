"""Runs a graph with Triton kernels and cuBLAS. Nothing in a step waits for the device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS, page_bytes
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import Program, Segment
from kvrelay.kernels.cuda import sizes
from kvrelay.kernels.cuda.batch import STATE_TABLE_PAGES, DeviceBatch, InputBuffer
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.layers import LAYER_BUILDERS, Layer, LayerContext, Results
from kvrelay.kernels.cuda.tiles import cdiv
from kvrelay.kernels.cuda.weights import DeviceWeights
from kvrelay.kernels.memory import Pool
from kvrelay.kernels.op_support import check_ops

OnLayer = Callable[[], object] | None


@dataclass(frozen=True)
class DummySegment:
    """A Segment that belongs to no request, for warming up and for probes."""

    start: int
    tokens: Sequence[int]
    tables: Sequence[Sequence[int]]
    wanted_rows: int
    is_reply: bool


class TritonBackend:
    """Holds a model's weights and KV pools on the device, and launches its steps."""

    def __init__(
        self, program: Program, device: Device, max_sequences: int, offload_bytes: int = 0
    ) -> None:
        check_ops(program.graph, "cuda")  # The planner takes the interpreter for a CPU back end.
        self.device = device
        self.max_sequences = min(max_sequences, program.settings.max_tokens)
        self.is_exact = False  # The start's self-check sets this, if it finds so.
        self._program = program
        self._cuda_graphs: dict[int, Callable[[], Tensor]] = {}  # by capture size

        pool_shapes = _pool_shapes(program)
        pool_bytes = sum(pages * size for pages, size in pool_shapes)
        needed_bytes = _resident_weight_bytes(program, offload_bytes) + pool_bytes
        with device.room_for("the weights and the KV pools", needed_bytes, exact=True):
            self.pages = [device.zeros(*shape, dtype=torch.uint8) for shape in pool_shapes]
            # The runner writes each step's sampled tokens here, for the next step's placeholders.
            self.last_sampled = device.zeros(self.max_sequences, dtype=torch.int32)
            self.inputs = InputBuffer(program, device, self.max_sequences)
            self._layers = self._build_layers(offload_bytes)

        no_host_memory = np.empty(0, np.uint8)
        self.pools = [
            Pool(memory.data_ptr(), size, pages, no_host_memory, gpu=device.index)
            for memory, (pages, size) in zip(self.pages, pool_shapes, strict=True)
        ]

    def _build_layers(self, offload_bytes: int) -> list[tuple[ops.Node, Layer, list[ops.Node]]]:
        """Returns each node in order, with its layer and the inputs that no later node reads."""
        graph = self._program.graph
        context = LayerContext(
            program=self._program,
            device=self.device,
            loader=DeviceWeights(self._program, self.device, offload_bytes),
            pages=self.pages,
            last_sampled=self.last_sampled,
        )
        return [
            (node, LAYER_BUILDERS[type(node)](node, context), graph.spent_after(node))
            for node in graph.nodes
        ]

    def warm_up(self) -> None:
        """Runs dummy steps on the null pages.

        The largest step shows a lack of memory at the start. The smaller ones compile the other
        kernels, so that no request has to wait for the compiler.
        """
        rows = self._program.settings.max_tokens
        with self.device.room_for("a step's activations", self.working_bytes()):
            while rows:
                self.launch(self._dummy_step(rows))
                rows //= 4
            self.device.synchronize()

    def capture_cuda_graphs(self) -> None:
        """Captures a decode step of each capture size as a CUDA graph."""
        with self.device.room_for("activations and CUDA graphs", self.working_bytes()):
            # The largest goes first, so that the others fit in the memory that it has freed.
            for size in reversed(sizes.capture_sizes(self.max_sequences)):
                batch = self.inputs.write([], padding=size)
                self._cuda_graphs[size] = self.device.capture(functools.partial(self.run, batch))

    def forward(self, batch: Sequence[Segment]) -> Floats:
        return self.launch(batch).float().cpu().numpy()

    def launch(self, segments: Sequence[Segment], on_layer: OnLayer = None) -> Tensor:
        """Launches a step, and returns its logits. They are valid until the next step's launch.

        `on_layer` is called after each layer that has a cache, unless a CUDA graph is replayed.
        """
        capture_size = self._capture_size_for(segments)
        if capture_size is None:
            return self.run(self.inputs.write(segments), on_layer)
        self.inputs.write(segments, padding=capture_size - len(segments))
        replay = self._cuda_graphs[capture_size]
        return replay()[: len(segments)]

    def run(self, batch: DeviceBatch, on_layer: OnLayer = None) -> Tensor:
        """Launches the layers one by one, and returns the logits."""
        graph = self._program.graph
        samples_nothing = len(batch.sampled_rows) == 0
        results: Results = {}
        for node, layer, spent_inputs in self._layers:
            if samples_nothing and node in graph.sampled:
                results[node] = self.device.empty(0, graph.widths[node])
            else:
                results[node] = layer(batch, results)
            for spent in spent_inputs:
                del results[spent]
            if on_layer and node in self._program.layout.places:
                on_layer()
        return results[graph.logits]

    def working_bytes(self) -> int:
        """Estimates what steps will still allocate. The CUDA context exists already."""
        settings = self._program.settings
        estimate = sizes.working_bytes(
            self._program.graph,
            settings.dtype,
            max_tokens=settings.max_tokens,
            max_sequences=self.max_sequences,
            max_positions=settings.max_positions,
        )
        return estimate - sizes.CONTEXT_BYTES

    def _capture_size_for(self, segments: Sequence[Segment]) -> int | None:
        """Returns the size of the smallest CUDA graph that can run this step, if any can."""
        only_decodes = all(
            segment.is_reply and len(segment.tokens) == segment.wanted_rows == 1
            for segment in segments
        )
        if not only_decodes:
            return None
        return min((size for size in self._cuda_graphs if size >= len(segments)), default=None)

    def _dummy_step(self, rows: int) -> list[DummySegment]:
        """Returns a step of up to this many rows: decodes in up to half of them, then prefills."""
        max_positions = self._program.settings.max_positions
        slots_for_prefills = cdiv(rows, max_positions)
        decodes = min(self.max_sequences - slots_for_prefills, rows // 2)
        lengths = [1] * decodes
        while sum(lengths) < rows and len(lengths) < self.max_sequences:
            lengths.append(min(max_positions, rows - sum(lengths)))
        return [self.dummy_segment(length) for length in lengths]

    def dummy_segment(self, length: int) -> DummySegment:
        """Returns the first tokens of a sequence whose pages are all the null page."""
        null_table = [0] * max(STATE_TABLE_PAGES, cdiv(length, PAGE_TOKENS))
        tables = [null_table] * len(self.pools)
        return DummySegment(
            start=0, tokens=[0] * length, tables=tables, wanted_rows=1, is_reply=length == 1
        )


def _pool_shapes(program: Program) -> list[tuple[int, int]]:
    """Returns each cache group's number of pages, with the null page, and its bytes in a page."""
    return [
        (pages + 1, page_bytes(group, program.settings.kv_dtype))
        for group, pages in zip(program.layout.groups, program.settings.pages, strict=True)
    ]


def _resident_weight_bytes(program: Program, offload_bytes: int) -> int:
    encoding_of = program.source.encoding
    dtype = program.settings.dtype
    offloadable_bytes = sizes.offloadable_bytes(program.graph, encoding_of, dtype)
    weight_bytes = sizes.weight_bytes(program.graph, encoding_of, dtype)
    return weight_bytes - min(offload_bytes, offloadable_bytes)
