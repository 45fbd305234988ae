"""How a checkpoint's matrices are quantized, in the same terms for every method."""

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from kvrelay.errors import StartError
from kvrelay.graph.weights import Codec, Encoding, InputScaling
from kvrelay.models.family import Family
from kvrelay.models.loader.names import multimodal_names, text_model_name

ALL_LINEAR = "Linear"  # In a list of modules, this stands for every projection.
REGEX_PREFIX = "re:"  # In a list of modules, this marks a regular expression.
LM_HEAD = "lm_head"  # It is quantized only by a rule that names it.
NF4_BLOCK_SIZE = 64
FP4_GROUP_SIZES = {Codec.NVFP4: 16, Codec.MXFP4: 32}
# The matrices that quantizers take. They leave embeddings and routers.
_PROJECTION = re.compile(
    r"""
    ( (?<!weights)_proj\w*(?<!norm)  # not the indexer's weights_proj, nor a projection's norm
    | \.(wq_b|wk|per_layer_input_gate)
    )\.weight$
    """,
    re.VERBOSE,
)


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
    # The modules that the rule is for. There may be too many of them to hash for every matrix.
    targets: tuple[str, ...] = field(default=(ALL_LINEAR,), hash=False)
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
    # `Family.tensor_renames`. The lists of modules have the checkpoint's names, not the graph's.
    renames: tuple[tuple[str, str], ...] = ()

    def for_family(self, family: Family) -> "Scheme":
        return replace(self, renames=tuple(family.tensor_renames.items()))

    def rule_for(self, tensor_name: str) -> Rule | None:
        """Returns how the scheme stores this tensor. A checkpoint's tensors may overrule that."""
        is_projection = _PROJECTION.search(tensor_name)
        if not is_projection and tensor_name != f"{LM_HEAD}.weight":
            return None
        names = self._module_names(tensor_name)
        if self._ignored.has_any(names):
            return None
        for rule, targets in zip(self.rules, self._targets, strict=True):
            if targets.has_any(names):
                return rule
        return self._rule_for_the_rest if is_projection else None

    def check_patterns(self) -> None:
        """Raises re.error if a list of modules has a bad regular expression."""
        for entries in (self.ignore, *(rule.targets for rule in self.rules)):
            _ModuleList(entries)

    def _module_names(self, tensor_name: str) -> set[str]:
        """Returns the graph's name for a tensor's module, and those that a checkpoint may have."""
        names = {tensor_name}
        for stored_part, graph_part in reversed(self.renames):
            if graph_part:
                names |= {name.replace(graph_part, stored_part) for name in names}
        return {name.removesuffix(".weight") for name in names}

    @cached_property
    def _ignored(self) -> "_ModuleList":
        return _ModuleList(self.ignore)

    @cached_property
    def _targets(self) -> list["_ModuleList"]:
        return [_ModuleList(rule.targets) for rule in self.rules]

    @cached_property
    def _rule_for_the_rest(self) -> Rule | None:
        return next((rule for rule in self.rules if ALL_LINEAR in rule.targets), None)


class _ModuleList:
    """Modules by their names or consecutive parts of them, by wildcards, or by patterns.

    A published list may name thousands of modules, so the names are looked up in a set.
    """

    def __init__(self, entries: tuple[str, ...]) -> None:
        self._patterns: list[re.Pattern[str]] = []
        self._names: set[str] = set()
        wildcards = []
        for entry in entries:
            if entry.startswith(REGEX_PREFIX):
                self._patterns.append(re.compile(entry.removeprefix(REGEX_PREFIX)))
            elif entry.endswith("*"):
                wildcards.append(entry)
            elif "*" in entry:
                wildcards += [entry, f"{entry}.*"]  # It also stands for the modules inside it.
            elif entry != ALL_LINEAR:
                self._names.add(text_model_name(entry))
        if wildcards:
            self._patterns.append(re.compile("|".join(map(fnmatch.translate, wildcards))))
        self._first_parts = {name.partition(".")[0] for name in self._names}

    def has_any(self, modules: set[str]) -> bool:
        return any(map(self._has, modules))

    def _has(self, module: str) -> bool:
        if self._names and not self._names.isdisjoint(self._partial_names(module)):
            return True
        if not self._patterns:
            return False
        # A multimodal checkpoint's patterns are written for the names that its tensors have.
        names = (module, *multimodal_names(module))
        return any(pattern.match(name) for pattern in self._patterns for name in names)

    def _partial_names(self, module: str) -> Iterator[str]:
        """Yields the runs of consecutive parts of a name that could be in the list."""
        parts = module.split(".")
        for first, part in enumerate(parts):
            if part in self._first_parts:
                for last in range(first, len(parts)):
                    yield ".".join(parts[first : last + 1])


# vLLM has several names for some methods. Each picks one of its kernels, or one kind of checkpoint.
_OTHER_NAMES = {
    "awq": ("awq_marlin", "moe_wna16"),
    "gptq": ("gptq_marlin", "moe_wna16"),
    "modelopt": ("modelopt_fp4", "modelopt_mixed"),
}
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
    if stored and asked in (stored.method, *_OTHER_NAMES.get(stored.method, ())):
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
