"""A model's safetensors files: checked from their headers, then read a few rows at a time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from kvrelay.errors import CheckpointError
from kvrelay.graph import ops
from kvrelay.graph.floats import Array, Floats, widen
from kvrelay.models.loader.formats import Expected, candidate_formats
from kvrelay.models.loader.kv_scales import may_go_unused, read_kv_scales
from kvrelay.models.loader.mismatches import (
    MISSING,
    NOT_ZERO,
    UNEXPECTED,
    UNTIED,
    Mismatch,
    by_pattern,
    diagnosis,
)
from kvrelay.models.loader.names import FLOATS, with_experts_apart, with_text_names
from kvrelay.models.loader.quantized import QuantizedMatrix, QuantizedOnLoad, ReadRows
from kvrelay.models.loader.scheme import Scheme
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.loader.tensors import Tensor, digest_share, have_same_values, read_tensors
from kvrelay.models.registry import Model
from kvrelay.models.shard import UNSHARDED

_TABLE = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


@contextmanager
def _uncollected() -> Iterator[None]:
    """200,000 tensors make no garbage, yet the collector's passes over them double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Checkpoint(WeightLoader):
    """Raises StartError unless the files hold exactly the tensors that the model needs.

    Each matrix is read as its own tensors say, so the layers may differ. `rounding` quantizes the
    plain ones.
    """

    @_uncollected()
    def __init__(self, model: Model, rounding: Scheme | None = None) -> None:
        super().__init__(model)
        self._rounding = rounding
        self._files = with_text_names(read_tensors(model.folder))
        self._tensors = with_experts_apart(self._files, model.family.inputs_first)
        self._packed: dict[str, QuantizedMatrix] = {}
        self._used: set[str] = set()
        if problems := list(self._compare(model)):
            raise CheckpointError(
                f"The weights in {model.folder} do not match its config.json:",
                by_pattern(problems),
                diagnosis(problems, self._tensors, model.scheme),
            )
        if model.scheme and model.scheme.rules and not self._packed:
            self.remarks.append(
                f"The config says {model.scheme.method}, but no tensor is quantized. "
                "They are loaded as they are."
            )

    @property
    def dtype(self) -> str | None:
        is_float16 = self._tensors[_TABLE].dtype == "F16"
        return self._model.dtype or ("float16" if is_float16 else None)

    def kv_scales(self, where: ops.KvScales) -> Floats:
        return read_kv_scales(self._tensors, where)

    def stored(self, weight: ops.Weight) -> QuantizedMatrix | ReadRows:
        def plain(rows: Array, columns: slice) -> Array:
            values = self._tensors[weight.name].open()
            return values[rows, columns] if values.ndim > 1 else values[rows]

        if rule := self._rounding and self._rounding.rule_for(weight.name):
            return QuantizedOnLoad(plain, rule.encoding(weight.stored_shape[1]))
        return self._packed.get(weight.name, plain)

    def digest_share(self, part: int = 0, parts: int = 1) -> int:
        # A fused tensor is in the files, and only its parts are used.
        unused = self._tensors.keys() - self._used
        return digest_share({n: t for n, t in self._files.items() if n not in unused}, part, parts)

    def _compare(self, model: Model) -> Iterator[Mismatch]:
        graph = model.on_rank(UNSHARDED).graph
        tables = {node.table.name for node in graph.nodes if isinstance(node, ops.Embed)}
        needed = {weight.name for weight in graph.weights}
        for weight in graph.tensors:
            module, layouts = weight.name.removesuffix(".weight"), []
            if model.scheme and len(weight.shape) == 2 and weight.name not in tables:
                layouts = candidate_formats(self._tensors, module, weight.shape, model.scheme)
            if not layouts:
                self._used.add(weight.name)
                yield from self._faults({weight.name: Expected(weight.shape, FLOATS)})
                continue
            wanted = [{f"{module}.{k}": v for k, v in way.expected().items()} for way in layouts]
            faults = [list(self._faults(parts)) for parts in wanted]
            best = min(range(len(layouts)), key=lambda index: len(faults[index]))
            self._packed[weight.name] = layouts[best]
            self._used.update(wanted[best])
            yield from faults[best]
            for name, expected in wanted[best].items():
                is_spare = expected.zeros and name in self._tensors and name not in needed
                if is_spare and not faults[best] and widen(self._tensors[name].open()).any():
                    yield Mismatch(name, NOT_ZERO)
        layers = model.config.num_hidden_layers, model.config.num_nextn_predict_layers
        for name in sorted(self._tensors.keys() - self._used):
            if name == _HEAD and _HEAD not in needed and _TABLE in self._tensors:
                if not have_same_values(self._tensors[_HEAD], self._tensors[_TABLE]):
                    yield Mismatch(name, UNTIED)
            elif not may_go_unused(name, *layers):
                yield Mismatch(name, UNEXPECTED)

    def _faults(self, wanted: dict[str, Expected]) -> Iterator[Mismatch]:
        for name, expected in wanted.items():
            if (tensor := self._tensors.get(name)) is None:
                if expected.required:
                    yield Mismatch(name, MISSING)
            elif tensor.dtype not in expected.dtypes:
                unsaid = "" if self._model.scheme else ", and config.json names no quantization"
                wanted_type = "a float" if expected.dtypes == FLOATS else expected.dtypes[0]
                yield Mismatch(name, f"is stored as {tensor.dtype}, not as {wanted_type}{unsaid}")
            elif expected.shape is not None and not _fits(tensor, expected.shape):
                yield Mismatch(name, f"has shape {list(tensor.shape)}, not {list(expected.shape)}")


def _fits(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """A scale for each row, or for the whole tensor, may leave out its trailing dimensions of 1."""
    padding = (1,) * (len(shape) - len(tensor.shape))
    return tensor.shape + padding == shape
