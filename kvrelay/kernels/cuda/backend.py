"""Runs a graph with Triton kernels. Nothing in a step waits for the device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS, StateGroup, page_bytes
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import Program, Segment
from kvrelay.kernels.cuda import sizes
from kvrelay.kernels.cuda.batch import (
    STATE_TABLE_PAGES,
    DeviceBatch,
    InputBuffer,
    arrays_of,
    segments_of,
)
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.layers import LAYER_BUILDERS, Layer, LayerContext, Results
from kvrelay.kernels.cuda.pieces import PiecewiseGraphs
from kvrelay.kernels.cuda.tiles import cdiv
from kvrelay.kernels.cuda.weights import DeviceWeights
from kvrelay.kernels.memory import Pool
from kvrelay.kernels.op_support import check_ops
from kvrelay.kernels.step_arrays import StepArrays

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

    separates_replies = True

    def __init__(
        self, program: Program, device: Device, max_sequences: int, offload_bytes: int = 0
    ) -> None:
        check_ops(program.graph, "cuda")  # The planner takes the interpreter for a CPU back end.
        self.device = device
        self.max_sequences = min(max_sequences, program.settings.max_tokens)
        self.is_exact = False  # The start's self-check sets this, if it finds so.
        self._program = program
        self._cuda_graphs: dict[int, Callable[[], Tensor]] = {}  # by capture size
        self._pieces: PiecewiseGraphs | None = None
        self._has_state = any(isinstance(group, StateGroup) for group in program.layout.groups)
        self.vocab_size = program.graph.widths[program.graph.logits]

        pool_shapes = _pool_shapes(program)
        pool_bytes = sum(pages * size for pages, size in pool_shapes)
        needed_bytes = _resident_weight_bytes(program, offload_bytes) + pool_bytes
        with device.room_for("the weights and the KV pools", needed_bytes, exact=True):
            self.pages = [device.zeros(*shape, dtype=torch.uint8) for shape in pool_shapes]
            self.inputs = InputBuffer(program, device, self.max_sequences)
            self._layers = self._build_layers(offload_bytes)

        no_host_memory = np.empty(0, np.uint8)
        self.pools = [
            Pool(memory.data_ptr(), size, pages, no_host_memory, gpu=device.index)
            for memory, (pages, size) in zip(self.pages, pool_shapes, strict=True)
        ]

    def _build_layers(self, offload_bytes: int) -> dict[ops.Node, tuple[Layer, list[ops.Node]]]:
        """Returns each node's layer, and the node's inputs that no later node reads."""
        graph = self._program.graph
        context = LayerContext(
            program=self._program,
            device=self.device,
            loader=DeviceWeights(self._program, self.device, offload_bytes),
            pages=self.pages,
            last_sampled=self.inputs.last_sampled,
        )
        return {
            node: (LAYER_BUILDERS[type(node)](node, context), graph.spent_after(node))
            for node in graph.nodes
        }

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
            for segment in self._sparse_dummy_segments():
                self.launch([segment])
            self.device.synchronize()

    def capture_cuda_graphs(self) -> None:
        """Captures whole steps of reply tokens, and the pieces of steps that have a prompt."""
        with self.device.room_for("activations and CUDA graphs", self.working_bytes()):
            # The largest go first, so that the others fit in the memory that they have freed.
            piece_sizes = sizes.piece_sizes(self._program.settings.max_tokens)
            self._pieces = PiecewiseGraphs(
                self._program.graph,
                self.device,
                self._run_nodes,
                dtypes=self._result_dtypes(),
                max_rows=piece_sizes[-1],
            )
            for size in reversed(piece_sizes):
                self._pieces.capture(self.inputs.write([], padding=size))
            for size in reversed(sizes.capture_sizes(self.max_sequences)):
                batch = self.inputs.write([], padding=size)
                self._cuda_graphs[size] = self.device.capture(functools.partial(self.run, batch))

    def forward(self, batch: Sequence[Segment]) -> Floats:
        return self.launch(batch).float().cpu().numpy()

    def launch(self, segments: Sequence[Segment]) -> Tensor:
        """Launches a step whose segments have their own page tables, and returns its logits."""
        logits, _ = self.launch_step(arrays_of(segments))
        return logits

    def launch_step(self, step: StepArrays, on_layer: OnLayer = None) -> tuple[Tensor, DeviceBatch]:
        """Returns a step's logits and its inputs. Both are valid until the next step's launch.

        `on_layer` is called after each layer that has a cache, unless the step is one CUDA graph.
        """
        num_rows = len(step.token_ids())
        if size := self._whole_graph_for(step, num_rows):
            batch = self.inputs.write_step(step, padding=size - num_rows)
            return self._cuda_graphs[size]()[:num_rows], batch
        batch = self.inputs.write_step(step)
        if self._pieces and (size := self._pieces.size_for(num_rows)):
            return self._pieces.run(batch, size, on_layer), batch
        return self.run(batch, on_layer), batch

    def run(self, batch: DeviceBatch, on_layer: OnLayer = None) -> Tensor:
        """Launches the layers one by one, and returns the logits."""
        graph = self._program.graph
        results: Results = {}
        self._run_nodes(graph.nodes, batch, results, on_layer)
        return results[graph.logits]

    def share_sampled_tokens(self) -> None:
        """Gives every rank what rank 0 has sampled, for the next step's placeholders."""
        if self._program.ranks:
            self._program.ranks.broadcast(self.inputs.feedback)

    def _run_nodes(
        self,
        nodes: Sequence[ops.Node],
        batch: DeviceBatch,
        results: Results,
        on_layer: OnLayer = None,
    ) -> None:
        graph = self._program.graph
        samples_nothing = len(batch.sampled_rows) == 0
        for node in nodes:
            layer, spent_inputs = self._layers[node]
            if samples_nothing and node in graph.sampled:
                results[node] = self.device.empty(0, graph.widths[node])
            else:
                results[node] = layer(batch, results)
            for spent in spent_inputs:
                del results[spent]
            if on_layer and node in self._program.layout.places:
                on_layer()

    def _result_dtypes(self) -> dict[ops.Node, torch.dtype]:
        """Runs a step of one row on the null pages, to see what each node gives."""
        batch = self.inputs.write([], padding=1)
        results: Results = {}
        dtypes = {}
        for node in self._program.graph.nodes:
            self._run_nodes([node], batch, results)
            dtypes[node] = results[node].dtype
        return dtypes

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

    def _whole_graph_for(self, step: StepArrays, num_rows: int) -> int | None:
        """Returns the size of the smallest CUDA graph that can run all of this step, if any can."""
        segments = segments_of(step)
        samples_every_row = segments["num_sampled_rows"].sum() == num_rows
        # A graph was captured with a segment for each row. Only a recurrent layer minds that.
        suits_states = len(segments) == num_rows or not self._has_state
        if not (segments["is_reply"].all() and samples_every_row and suits_states):
            return None
        return min((size for size in self._cuda_graphs if size >= num_rows), default=None)

    def _dummy_step(self, rows: int) -> list[DummySegment]:
        """Returns a step of up to this many rows: decodes in up to half of them, then prefills."""
        max_positions = self._program.settings.max_positions
        slots_for_prefills = cdiv(rows, max_positions)
        decodes = min(self.max_sequences - slots_for_prefills, rows // 2)
        lengths = [1] * decodes
        while sum(lengths) < rows and len(lengths) < self.max_sequences:
            lengths.append(min(max_positions, rows - sum(lengths)))
        return [self.dummy_segment(length) for length in lengths]

    def _sparse_dummy_segments(self) -> list[DummySegment]:
        """Returns a prompt token just past each indexer's top_k, which no dummy step may reach."""
        nodes = self._program.graph.nodes
        top_ks = {node.top_k for node in nodes if isinstance(node, ops.Indexer)}
        return [
            replace(self.dummy_segment(top_k + 1), start=top_k, tokens=[0])
            for top_k in sorted(top_ks)
            if top_k < self._program.settings.max_positions
        ]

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
