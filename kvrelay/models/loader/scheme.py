"""What a config's quantization_config says, in the same terms for every method."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError, model_validator

from kvrelay.errors import StartError
from kvrelay.graph.weights import Codec, Encoding
from kvrelay.models.files import QUANTIZATION_FILES
from kvrelay.models.loader.names import text_name
from kvrelay.models.reading import read_json
from kvrelay.models.unknown_keys import describe_key, keys_of, unread_keys

SUPPORTED = (
    "Supported: compressed-tensors (int4, int8, FP8), fp8, awq (4-bit GEMM), gptq (4- and 8-bit), "
    "bitsandbytes (8-bit, NF4), modelopt (FP8)."
)
_INTEGERS = {4: Codec.INT4, 8: Codec.INT8}
_PROJECTION = re.compile(r"_proj\w*\.weight$")  # not embeddings, routers or the output layer


@dataclass(frozen=True)
class Rule:
    """Which weights share a scale. 0 stands for the whole extent."""

    codec: Codec
    inputs: int = 0
    outputs: int = 1
    symmetric: bool = True
    targets: tuple[str, ...] = ("Linear",)

    def encoding(self, inputs: int) -> Encoding:
        return Encoding(self.codec, min(self.inputs or inputs, inputs))


@dataclass(frozen=True)
class Scheme:
    method: str
    rules: tuple[Rule, ...]
    ignore: tuple[str, ...] = ()  # names of modules, parts of names, or "re:" and a pattern
    reordered: bool = False  # a group's inputs need not be neighbours
    zero_offset: int = 0  # to add to a stored zero point
    kv_format: str | None = None  # of the cache that the checkpoint's KV scales were measured for

    def rule_for(self, name: str) -> Rule | None:
        """How the config says that this tensor is stored, which the tensors may overrule."""
        module = name.removesuffix(".weight")
        if not _PROJECTION.search(name) or module in self._ignored:
            return None
        named = (rule for rule in self.rules if module in _modules(rule.targets))
        return next(named, None) or next((r for r in self.rules if "Linear" in r.targets), None)

    @cached_property
    def _ignored(self) -> "_Modules":
        return _Modules(self.ignore)


class _Modules:
    """A list of modules. A published one may name thousands, so it is not searched in turn."""

    def __init__(self, entries: tuple[str, ...]) -> None:
        self._patterns = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
        self._names = {text_name(e) for e in entries if e != "Linear" and not e.startswith("re:")}
        self._firsts = {name.partition(".")[0] for name in self._names}

    def __contains__(self, module: str) -> bool:
        parts, names = module.split("."), (module, f"language_model.{module}")
        starts = (index for index, part in enumerate(parts) if part in self._firsts)
        runs = (".".join(parts[a : b + 1]) for a in starts for b in range(a, len(parts)))
        return any(p.match(name) for p in self._patterns for name in names) or bool(
            self._names and not self._names.isdisjoint(runs)
        )


_modules = cache(_Modules)


# These layers are small, or are dequantized again to be absorbed.
_KEPT = ("in_proj_ba", "kv_b_proj")
WHILE_LOADING = {
    "int8": Scheme("int8", (Rule(Codec.INT8),), _KEPT),
    "fp8": Scheme("fp8", (Rule(Codec.FP8),), _KEPT),
    "bitsandbytes": Scheme("bitsandbytes", (Rule(Codec.NF4, 64),), _KEPT),
}


def scheme_while_loading(stored: Scheme | None, asked: str | None) -> Scheme | None:
    """What --quantization means for a checkpoint that is stored this way."""
    if asked is None or (stored and asked.removesuffix("_marlin") == stored.method):
        return None
    if stored and stored.rules:
        raise StartError(
            f"--quantization {asked}: the checkpoint is already quantized with {stored.method}. "
            "Leave the flag out."
        )
    if asked not in WHILE_LOADING:
        raise StartError(
            f"--quantization {asked} needs a checkpoint that was quantized that way. "
            f"A plain one can be quantized while loading with: {', '.join(WHILE_LOADING)}."
        )
    return WHILE_LOADING[asked]


class _Section(BaseModel, extra="allow"):
    """A part of a quantization config. A key that is neither read nor harmless is refused."""

    # Keys that say how the weights were calibrated, what the tensors say too, or how another
    # library would run them, such as with quantized activations.
    HARMLESS: ClassVar[str] = ""

    @model_validator(mode="after")
    def _refuse_unread(self) -> Self:
        extra = self.model_extra or {}
        known = {"quant_method", *keys_of(type(self)), *self.HARMLESS.split()}
        if unread := unread_keys(extra, known):
            raise ValueError("; ".join(describe_key(key, extra[key]) for key in unread))
        return self


class _WeightArgs(_Section):
    HARMLESS = "dynamic observer observer_kwargs scale_dtype zp_dtype"

    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None

    def rule(self, targets: tuple[str, ...]) -> Rule:
        if self.type == "float" and self.num_bits != 8:
            raise StartError(f"its weights are 4-bit floats. {SUPPORTED}")
        outputs, inputs = self.block_structure or (1, max(0, self.group_size or 0))
        if self.strategy == "tensor" or (self.strategy, self.group_size) == (None, None):
            outputs = inputs = 0
        codec = Codec.FP8 if self.type == "float" else _INTEGERS[self.num_bits]
        return Rule(codec, inputs, outputs, self.symmetric, targets)


class _KvCache(BaseModel):
    num_bits: int = 8
    type: str = "int"

    @property
    def format(self) -> str:
        return f"{'fp' if self.type == 'float' else self.type}{self.num_bits}"


_Format = Literal[
    "pack-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
]


class _Sparsity(BaseModel):
    """In the dense format, pruned weights are stored as zeros."""

    format: Literal["dense"] = "dense"


class _Group(_Section):
    HARMLESS = "input_activations output_activations"

    format: _Format | None = None
    targets: tuple[str, ...] = ("Linear",)
    weights: _WeightArgs | None = None


class _Compressed(_Section):
    HARMLESS = """
        version quantization_status global_compression_ratio run_compressed dequantize
        use_optimized_inference
    """

    format: _Format = "pack-quantized"
    kv_cache_scheme: _KvCache | None = None
    sparsity_config: _Sparsity | None = None
    config_groups: dict[str, _Group] = {}
    ignore: tuple[str, ...] = ()
    transform_config: dict[Literal["config_groups"], dict[None, None]] = {}  # rotations are not run

    def scheme(self) -> Scheme:
        groups = [(g.weights, g.targets) for g in self.config_groups.values() if g.weights]
        reordered = any(weights.actorder in (True, "group", "dynamic") for weights, _ in groups)
        rules = tuple(weights.rule(targets) for weights, targets in groups)
        kv_format = self.kv_cache_scheme.format if self.kv_cache_scheme else None
        return Scheme("compressed-tensors", rules, self.ignore, reordered, kv_format=kv_format)


class _Fp8(_Section):
    HARMLESS = "activation_scheme kv_cache_scheme scale_fmt dequantize modules_to_convert"

    fmt: Literal["e4m3"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    modules_to_not_convert: tuple[str, ...] = ()
    ignored_layers: tuple[str, ...] = ()

    def scheme(self) -> Scheme:
        outputs, inputs = self.weight_block_size or (0, 0)
        ignore = self.modules_to_not_convert + self.ignored_layers
        return Scheme("fp8", (Rule(Codec.FP8, inputs, outputs),), ignore)


class _ModelOpt(_Section):
    HARMLESS = "producer config_groups group_size"

    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN"] | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: _KvCache | str | None = None
    exclude_modules: tuple[str, ...] = ()  # shell patterns
    ignore: tuple[str, ...] = ()

    def scheme(self) -> Scheme:
        rule = Rule(Codec.FP8, outputs=0 if self.quant_algo == "FP8" else 1)
        ignore = tuple(
            f"re:{fnmatch.translate(entry)}" if "*" in entry else entry
            for entry in self.exclude_modules + self.ignore
        )
        cache = self.kv_cache_quant_algo or self.kv_cache_scheme
        kv_format = cache.format if isinstance(cache, _KvCache) else cache and cache.lower()
        return Scheme("modelopt", (rule,) if self.quant_algo else (), ignore, kv_format=kv_format)


# What AutoAWQ, AutoGPTQ, GPTQModel, AutoRound and transformers record of a calibration.
_CALIBRATION = """
    method meta sym dataset tokenizer pad_token_id batch_size model_seqlen max_input_length
    damp_percent damp_auto_increment true_sequential static_groups act_group_aware hyb_act mse
    lm_head block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize
    cache_block_outputs model_name_or_path model_file_base_name pack_dtype pack_impl
    use_cuda_fp16 use_exllama disable_exllama exllama_config do_fuse fuse_max_seq_len
    modules_to_fuse autoround_version provider data_type iters nsamples seqlen lr minmax_lr amp
    scale_dtype enable_quanted_input enable_minmax_tuning enable_norm_bias_tuning
    gradient_accumulate_steps low_gpu_mem_usage train_bs to_quant_block_names quant_block_list
"""


class _Awq(_Section):
    HARMLESS = _CALIBRATION + "desc_act"

    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    format: Literal["gemm", "GEMM"] = "gemm"
    checkpoint_format: Literal["gemm", "GEMM"] = "gemm"
    backend: str = "auto"
    zero_point: Literal[True] = True
    version: Literal["gemm", "GEMM"] = "gemm"
    modules_to_not_convert: tuple[str, ...] = ()

    def scheme(self) -> Scheme:
        if self.backend == "llm-awq":
            raise StartError(f"backend is 'llm-awq', which has a layout of its own. {SUPPORTED}")
        rule = Rule(Codec.INT4, max(0, self.group_size), symmetric=False)
        return Scheme("awq", (rule,), self.modules_to_not_convert)


class _Override(_Section):
    HARMLESS = _CALIBRATION

    bits: Literal[4, 8] | None = None
    group_size: int | None = None
    desc_act: bool = False


class _Gptq(_Section):
    HARMLESS = _CALIBRATION + "backend"

    bits: Literal[4, 8]
    group_size: int = 128
    desc_act: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    dynamic: dict[str, _Override] = {}  # by a pattern of modules. One with "-:" is left plain

    def scheme(self) -> Scheme:
        def rule(given: _Override, target: str) -> Rule:
            codec, group = _INTEGERS[given.bits or self.bits], given.group_size or self.group_size
            return Rule(codec, max(0, group), symmetric=False, targets=(target,))

        plain = tuple(f"re:{key[2:]}" for key in self.dynamic if key.startswith("-:"))
        rules = [rule(_Override(), "Linear")]
        for key, given in self.dynamic.items():
            rules += [] if key.startswith("-:") else [rule(given, f"re:{key.removeprefix('+:')}")]
        reordered = self.desc_act or any(given.desc_act for given in self.dynamic.values())
        return Scheme("gptq", tuple(rules), plain, reordered, int(self.checkpoint_format == "gptq"))


class _BitsAndBytes(_Section):
    HARMLESS = """
        load_in_4bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage
        bnb_4bit_use_double_quant llm_int8_threshold llm_int8_has_fp16_weight
        llm_int8_enable_fp32_cpu_offload
    """

    load_in_8bit: bool = False
    bnb_4bit_quant_type: str = "fp4"
    llm_int8_skip_modules: tuple[str, ...] = ()

    def scheme(self) -> Scheme:
        if not self.load_in_8bit and self.bnb_4bit_quant_type != "nf4":
            raise StartError(f"bnb_4bit_quant_type is {self.bnb_4bit_quant_type!r}. {SUPPORTED}")
        rule = Rule(Codec.INT8) if self.load_in_8bit else Rule(Codec.NF4, 64)
        return Scheme("bitsandbytes", (rule,), self.llm_int8_skip_modules)


_READERS: dict[str, Callable[[Any], Scheme]] = {
    "compressed-tensors": lambda raw: _Compressed.model_validate(raw).scheme(),
    "fp8": lambda raw: _Fp8.model_validate(raw).scheme(),
    "modelopt": lambda raw: _ModelOpt.model_validate(raw).scheme(),
    "awq": lambda raw: _Awq.model_validate(raw).scheme(),
    "gptq": lambda raw: _Gptq.model_validate(raw).scheme(),
    "bitsandbytes": lambda raw: _BitsAndBytes.model_validate(raw).scheme(),
}


def read_scheme_file(folder: Path) -> Scheme | None:
    """For a checkpoint whose config.json does not say that it is quantized."""
    for name, method in QUANTIZATION_FILES.items():
        if raw := read_json(folder / name, required=False):
            nested = raw.get("quantization")  # ModelOpt's, beside the name of the producer
            fields = nested if isinstance(nested, dict) else raw
            try:
                return read_scheme({"quant_method": method} | fields, section=())
            except StartError as error:
                raise StartError(f"{folder / name} cannot be served: {error}") from None
    return None


def read_scheme(raw: object, section: tuple[str, ...] = ("quantization_config",)) -> Scheme | None:
    if not raw:
        return None
    fields = {k: v for k, v in raw.items() if v is not None} if isinstance(raw, dict) else {}
    method = str(fields.get("quant_method")).lower().replace("_", "-")
    if method not in _READERS:
        raise StartError(f"it is quantized with the method {method!r}. {SUPPORTED}")
    try:
        scheme = _READERS[method](fields)
        _Modules((*scheme.ignore, *(target for rule in scheme.rules for target in rule.targets)))
    except ValidationError as error:
        # A value that is not supported says more than the unknown keys that come with it.
        problem = min(error.errors(), key=lambda found: found["type"] == "value_error")
        where = ".".join(map(str, (*section, *problem["loc"])))
        if problem["type"] == "value_error":
            raise StartError(
                f"{where or 'it'} has keys that may change the weights, and are not implemented: "
                f"{problem['ctx']['error']}. If they are leftovers, remove them. {SUPPORTED}"
            ) from None
        found = "missing" if problem["type"] == "missing" else repr(problem["input"])[:80]
        raise StartError(f"{where} is {found}. {SUPPORTED}") from None
    except re.error as error:
        raise StartError(f"quantization_config has the bad pattern {error.pattern!r}.") from None
    return scheme
