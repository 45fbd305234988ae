"""A model's safetensors files: checked from their headers, then read a few rows at a time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvrelay.errors import CheckpointError, StartError
from kvrelay.graph import ops
from kvrelay.graph.floats import Array, Floats, widen
from kvrelay.graph.graph import Graph
from kvrelay.graph.packing import PackedMatrix, Packing, file_unreadable
from kvrelay.graph.weights import DENSE, InputScaling
from kvrelay.models.loader.formats import candidate_formats
from kvrelay.models.loader.fused_experts import Part, part_of_gate_up, with_experts_unfused
from kvrelay.models.loader.input_scales import find_input_scale, read_input_scale
from kvrelay.models.loader.kv_scales import read_kv_scales
from kvrelay.models.loader.matrix_format import ExpectedTensor, MatrixFormat
from kvrelay.models.loader.mismatches import (
    MISSING,
    NOT_ZERO,
    UNEXPECTED,
    UNTIED,
    Mismatch,
    diagnose,
    summarize,
)
from kvrelay.models.loader.names import may_go_unused, with_graph_names
from kvrelay.models.loader.quantized import QuantizedMatrix, QuantizedOnLoad, ReadRows, SomeRows
from kvrelay.models.loader.scheme import Scheme
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.loader.tensors import (
    FLOAT_DTYPES,
    Tensor,
    digest_share,
    have_same_values,
    read_tensors,
)
from kvrelay.models.registry import Model
from kvrelay.models.shard import UNSHARDED

# These are the graph's names. `Family.tensor_renames` maps a checkpoint's other names to them.
_EMBEDDING = "model.embed_tokens.weight"
_LM_HEAD = "lm_head.weight"


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Listing 200,000 tensors makes no garbage, yet the collector's passes double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Checkpoint(WeightLoader):
    """The weights in a model's folder.

    Opening it raises StartError unless the files hold exactly the tensors that the model needs.
    Each matrix is read as its own tensors say, so plain and quantized layers may be mixed.
    `load_scheme` quantizes the plain ones as they are read.
    """

    @_garbage_collector_paused()
    def __init__(self, model: Model, load_scheme: Scheme | None = None) -> None:
        super().__init__(model)
        self._load_scheme = load_scheme
        self._saved_tensors = with_graph_names(read_tensors(model.folder), model.family)
        paths = {tensor.path for tensor in self._saved_tensors.values()}
        self._modification_times = {path: _modification_time(path) for path in paths}
        graph = model.on_rank(UNSHARDED).graph
        graph_tensors = graph.tensors  # Listing them walks every weight, so it is done once.
        shapes = {weight.name: weight.shape for weight in graph_tensors}
        self._tensors = with_experts_unfused(self._saved_tensors, shapes, model.family)
        has_head = any(name.startswith("lm_head.") for name in self._tensors)
        if model.head_may_be_tied and not has_head and _EMBEDDING in self._tensors:
            self._tensors[_LM_HEAD] = self._tensors[_EMBEDDING]
        self._parts: dict[str, Part] = {}  # by the name of the graph's weight
        self._quantized: dict[str, QuantizedMatrix] = {}  # by the name of the stored weight
        self._used_names: set[str] = set()

        if mismatches := self._match_with_graph(graph, graph_tensors):
            raise CheckpointError(
                f"The weights in {model.folder} do not match its config.json:",
                summarize(mismatches),
                diagnose(mismatches, self._tensors, model.scheme),
            )
        if model.scheme and model.scheme.rules and not self._quantized:
            self.remarks.append(
                f"The config says {model.scheme.method}, but no tensor is quantized. "
                "They are loaded as they are."
            )

    @property
    def dtype(self) -> str | None:
        is_float16 = self._tensors[_EMBEDDING].dtype == "F16"
        return self._model.dtype or ("float16" if is_float16 else None)

    def kv_scales(self, where: ops.KvScales) -> Floats:
        return read_kv_scales(self._tensors, where)

    def input_scale(self, weight: ops.Weight) -> float:
        part = self._parts.get(weight.name)
        return read_input_scale(self._tensors, part.whole if part else weight)

    def stored(self, weight: ops.Weight) -> QuantizedMatrix | ReadRows:
        part = self._parts.get(weight.name)
        name = part.whole.name if part else weight.name

        def read_plain(rows: Array, columns: slice) -> Array:
            values = self._tensors[name].open()
            if part:
                values = values[part.rows.start : part.rows.stop : part.rows.step]
            return values[rows, columns] if values.ndim > 1 else values[rows]

        rule = self._load_scheme.rule_for(weight.name) if self._load_scheme else None
        if rule:
            return QuantizedOnLoad(read_plain, rule.encoding(weight.stored_shape[1]))
        if quantized := self._quantized.get(name):
            return SomeRows(quantized, part.rows) if part else quantized
        return read_plain

    def packed(self, weight: ops.Weight) -> PackedMatrix | None:
        stored = self.stored(weight)
        if isinstance(stored, QuantizedMatrix):
            is_dequantized = self.encoding(weight) == DENSE
            return None if is_dequantized else stored.packed()
        if part := self._parts.get(weight.name):
            table = self._tensors[part.whole.name].as_table(Packing())
            return PackedMatrix(table.of_rows(part.rows))
        return PackedMatrix(self._tensors[weight.name].as_table(Packing()))

    def digest_share(self, part: int = 0, parts: int = 1) -> int:
        # Fused experts count as used, although the graph names only the views of them.
        unused = self._tensors.keys() - self._used_names
        used = {name: tensor for name, tensor in self._saved_tensors.items() if name not in unused}
        digest = digest_share(used, part, parts)
        # Otherwise the KV of the weights that were loaded would be stored under the new ones' hash.
        for path, time_when_opened in self._modification_times.items():
            if _modification_time(path) != time_when_opened:
                raise StartError(f"{path} changed while the model was loading. Start again.")
        return digest

    def _match_with_graph(self, graph: Graph, graph_tensors: list[ops.Weight]) -> list[Mismatch]:
        """Finds the tensors of each of the whole model's weights, and returns what does not fit."""
        scheme = self._scheme
        embeddings = {node.table.name for node in graph.nodes if isinstance(node, ops.Embed)}
        stored_weights: dict[str, ops.Weight] = {}
        for weight in graph_tensors:
            if part := part_of_gate_up(weight, self._tensors, self._model.family):
                self._parts[weight.name] = part
            stored_weight = part.whole if part else weight
            stored_weights[stored_weight.name] = stored_weight
        graph_names = set(stored_weights)
        mismatches: list[Mismatch] = []
        for weight in stored_weights.values():
            formats = []
            if scheme and len(weight.shape) == 2 and weight.name not in embeddings:
                formats = candidate_formats(self._tensors, weight, scheme)
            if formats:
                mismatches += self._match_quantized(weight, formats, graph_names)
            else:
                self._used_names.add(weight.name)
                expected = {weight.name: ExpectedTensor(weight.shape, FLOAT_DTYPES)}
                mismatches += self._compare(expected)
        mismatches += self._check_unused()
        return mismatches

    def _match_quantized(
        self, weight: ops.Weight, formats: list[MatrixFormat], graph_names: set[str]
    ) -> list[Mismatch]:
        """Takes the format that fits the matrix's tensors best, and returns what still does not."""
        expectations = [matrix_format.expected_by_name() for matrix_format in formats]
        mismatches = [list(self._compare(expected)) for expected in expectations]
        best = min(range(len(formats)), key=lambda index: len(mismatches[index]))
        self._quantized[weight.name] = formats[best]
        self._used_names.update(expectations[best])
        has_static_scale = formats[best].rule.input_scaling is InputScaling.STATIC
        if has_static_scale and (input_scale := find_input_scale(self._tensors, weight)):
            self._used_names.add(input_scale)
        if mismatches[best]:
            return mismatches[best]
        # The graph itself may use a tensor that the format has no use for, such as a bias.
        ignored = [
            name
            for name, expected in expectations[best].items()
            if expected.must_be_zero and name in self._tensors and name not in graph_names
        ]
        return [Mismatch(name, NOT_ZERO) for name in ignored if not self._is_zero(name)]

    def _is_zero(self, name: str) -> bool:
        return not widen(self._tensors[name].open()).any()

    def _check_unused(self) -> Iterator[Mismatch]:
        config = self._model.config
        for name in sorted(self._tensors.keys() - self._used_names):
            is_tied_head = name == _LM_HEAD and config.tie_word_embeddings
            if is_tied_head and _EMBEDDING in self._tensors:
                if not have_same_values(self._tensors[_LM_HEAD], self._tensors[_EMBEDDING]):
                    yield Mismatch(name, UNTIED)
            elif not may_go_unused(name, config, self._model.family):
                yield Mismatch(name, UNEXPECTED)

    def _compare(self, expected_tensors: dict[str, ExpectedTensor]) -> Iterator[Mismatch]:
        for name, expected in expected_tensors.items():
            tensor = self._tensors.get(name)
            if tensor is None:
                if expected.required:
                    yield Mismatch(name, MISSING)
            elif tensor.dtype not in expected.dtypes:
                wanted = "a float" if expected.dtypes[0] in FLOAT_DTYPES else expected.dtypes[0]
                hint = "" if self._model.scheme else ", and config.json names no quantization"
                yield Mismatch(name, f"is stored as {tensor.dtype}, not as {wanted}{hint}")
            elif expected.shape is not None and not _has_shape(tensor, expected.shape):
                yield Mismatch(name, f"has shape {list(tensor.shape)}, not {list(expected.shape)}")


def _modification_time(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError as error:
        raise file_unreadable(path, error) from None


def _has_shape(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Compares shapes. A scale for each row or for a whole tensor may leave out trailing 1s."""
    stored_shape = tensor.shape
    is_modelopt_block_scale = len(shape) == 2 and stored_shape[1::2] == (1, 1)
    if is_modelopt_block_scale:
        stored_shape = stored_shape[::2]
    padding = (1,) * (len(shape) - len(stored_shape))
    return stored_shape + padding == shape
