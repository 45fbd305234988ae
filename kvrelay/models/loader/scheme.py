"""How a checkpoint's matrices are quantized, in the same terms for every method."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from kvrelay.errors import StartError
from kvrelay.graph.weights import Codec, Encoding, InputScaling
from kvrelay.models.loader.names import text_model_name

ALL_LINEAR = "Linear"  # In a list of modules, this stands for every projection.
REGEX_PREFIX = "re:"  # In a list of modules, this marks a regular expression.
NF4_BLOCK_SIZE = 64
_PROJECTION = re.compile(r"_proj\w*\.weight$")  # not embeddings, routers or the LM head


@dataclass(frozen=True)
class Rule:
    """How some matrices are quantized.

    A block of `outputs` rows by `inputs` columns shares one scale. A size of 0 stands for all of
    the matrix's rows, or all of its columns.
    """

    codec: Codec
    inputs: int = 0
    outputs: int = 1
    symmetric: bool = True
    targets: tuple[str, ...] = (ALL_LINEAR,)  # the modules that the rule is for
    input_scaling: InputScaling = InputScaling.NONE

    def encoding(self, matrix_inputs: int) -> Encoding:
        group_size = min(self.inputs or matrix_inputs, matrix_inputs)
        return Encoding(self.codec, group_size, input_scaling=self.input_scaling)


@dataclass(frozen=True)
class Scheme:
    """What a quantization config says, or what --quantization asks for."""

    method: str
    rules: tuple[Rule, ...]
    ignore: tuple[str, ...] = ()  # the modules that are not quantized
    reordered: bool = False  # activation order: a group's inputs need not be neighbours
    zero_offset: int = 0  # to add to a stored zero point
    kv_format: str | None = None  # of the cache that the checkpoint's KV scales were measured for

    def rule_for(self, tensor_name: str) -> Rule | None:
        """Returns how the scheme stores this tensor. A checkpoint's tensors may overrule that."""
        module = tensor_name.removesuffix(".weight")
        if not _PROJECTION.search(tensor_name) or module in self._ignored:
            return None
        for rule in self.rules:
            if module in _module_list(rule.targets):
                return rule
        return next((rule for rule in self.rules if ALL_LINEAR in rule.targets), None)

    def check_patterns(self) -> None:
        """Raises re.error if a list of modules has a bad regular expression."""
        for entries in (self.ignore, *(rule.targets for rule in self.rules)):
            _ModuleList(entries)

    @cached_property
    def _ignored(self) -> "_ModuleList":
        return _ModuleList(self.ignore)


class _ModuleList:
    """Modules by their names, by consecutive parts of their names, or by regular expressions.

    A published list may name thousands of modules, so the names are looked up in a set.
    """

    def __init__(self, entries: tuple[str, ...]) -> None:
        self._patterns: list[re.Pattern[str]] = []
        self._names: set[str] = set()
        for entry in entries:
            if entry.startswith(REGEX_PREFIX):
                self._patterns.append(re.compile(entry.removeprefix(REGEX_PREFIX)))
            elif entry != ALL_LINEAR:
                self._names.add(text_model_name(entry))
        self._first_parts = {name.partition(".")[0] for name in self._names}

    def __contains__(self, module: str) -> bool:
        # A multimodal checkpoint's patterns are written for the names that its tensors have.
        prefixed = f"language_model.{module}"
        if any(pattern.match(module) or pattern.match(prefixed) for pattern in self._patterns):
            return True
        return bool(self._names) and not self._names.isdisjoint(self._partial_names(module))

    def _partial_names(self, module: str) -> Iterator[str]:
        """Yields the runs of consecutive parts of a name that could be in the list."""
        parts = module.split(".")
        for first, part in enumerate(parts):
            if part in self._first_parts:
                for last in range(first, len(parts)):
                    yield ".".join(parts[first : last + 1])


_module_list = cache(_ModuleList)

_WHILE_LOADING = {
    "int8": Rule(Codec.INT8),
    "fp8": Rule(Codec.FP8),
    "bitsandbytes": Rule(Codec.NF4, inputs=NF4_BLOCK_SIZE),
}


def scheme_while_loading(
    stored: Scheme | None, asked: str | None, ignore: tuple[str, ...] = ()
) -> Scheme | None:
    """Returns how --quantization rounds a checkpoint that is stored this way, if it does."""
    if asked is None:
        return None
    if stored and asked.removesuffix("_marlin") == stored.method:
        return None  # The flag only repeats what the checkpoint says.
    if stored and stored.rules:
        raise StartError(
            f"--quantization {asked}: the checkpoint is already quantized with {stored.method}. "
            "Leave the flag out."
        )
    if asked not in _WHILE_LOADING:
        raise StartError(
            f"--quantization {asked} needs a checkpoint that was quantized that way. "
            f"A plain one can be quantized while loading with: {', '.join(_WHILE_LOADING)}."
        )
    return Scheme(asked, (_WHILE_LOADING[asked],), ignore)
