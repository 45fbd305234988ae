"""Reads each method's quantization config into a `Scheme`, and refuses what is not implemented."""

import fnmatch
import re
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError, model_validator

from kvrelay.errors import StartError
from kvrelay.graph.weights import Codec, InputScaling
from kvrelay.models.files import QUANTIZATION_FILES
from kvrelay.models.loader.scheme import ALL_LINEAR, NF4_BLOCK_SIZE, REGEX_PREFIX, Rule, Scheme
from kvrelay.models.reading import read_json
from kvrelay.models.unknown_keys import describe_key, keys_read_by, unknown_keys

_SUPPORTED = (
    "Supported: compressed-tensors (int4, int8, FP8), fp8, awq (4-bit GEMM), gptq (4- and 8-bit), "
    "bitsandbytes (8-bit, NF4), modelopt (FP8)."
)
_INTEGER_CODECS = {4: Codec.INT4, 8: Codec.INT8}
_MAX_QUOTED_CHARACTERS = 80


def read_scheme(raw: object, section: tuple[str, ...] = ("quantization_config",)) -> Scheme | None:
    """Reads a quantization config. `section` is where it lies in its file, for error messages."""
    if not raw:
        return None
    given = raw if isinstance(raw, dict) else {}
    fields = {key: value for key, value in given.items() if value is not None}
    method = str(fields.get("quant_method")).lower().replace("_", "-")
    if method not in _METHODS:
        raise StartError(f"it is quantized with the method {method!r}. {_SUPPORTED}")
    try:
        scheme = _METHODS[method].model_validate(fields).scheme()
        scheme.check_patterns()
    except ValidationError as error:
        raise StartError(f"{_describe_error(error, section)} {_SUPPORTED}") from None
    except re.error as error:
        raise StartError(f"quantization_config has the bad pattern {error.pattern!r}.") from None
    return scheme


def read_scheme_file(folder: Path) -> Scheme | None:
    """Reads the file in which some tools say what config.json does not: how they quantized."""
    for name, method in QUANTIZATION_FILES.items():
        content = read_json(folder / name, required=False)
        if not content:
            continue
        nested = content.get("quantization")  # ModelOpt puts its fields there.
        fields = nested if isinstance(nested, dict) else content
        try:
            return read_scheme({"quant_method": method} | fields, section=())
        except StartError as error:
            raise StartError(f"{folder / name} cannot be served: {error}") from None
    return None


def _describe_error(error: ValidationError, section: tuple[str, ...]) -> str:
    # Only unknown keys give a value_error. A value that is not supported comes first, because it
    # says more than the unknown keys that come with it.
    problem = min(error.errors(), key=lambda found: found["type"] == "value_error")
    key = ".".join(map(str, (*section, *problem["loc"])))
    if problem["type"] == "value_error":
        return (
            f"{key or 'it'} has keys that may change the weights, and are not implemented: "
            f"{problem['ctx']['error']}. If they are leftovers, remove them."
        )
    if problem["type"] == "missing":
        return f"{key} is missing."
    return f"{key} is {repr(problem['input'])[:_MAX_QUOTED_CHARACTERS]}."


def _group_inputs(group_size: int | None) -> int:
    """Converts a group size to `Rule.inputs`. Configs write -1 for a whole row."""
    return max(0, group_size or 0)


class _Section(BaseModel, extra="allow"):
    """A part of a quantization config. A key that is neither read nor harmless is refused."""

    # Keys that say how the weights were calibrated, what the tensors say too, or how another
    # library would run them.
    HARMLESS: ClassVar[str] = ""

    @model_validator(mode="after")
    def _refuse_unknown_keys(self) -> Self:
        extra = self.model_extra or {}
        known = {"quant_method", *keys_read_by(type(self)), *self.HARMLESS.split()}
        if unknown := unknown_keys(extra, known):
            raise ValueError("; ".join(describe_key(key, extra[key]) for key in unknown))
        return self


class _MethodConfig(_Section):
    """The whole quantization config of one `quant_method`."""

    @abstractmethod
    def scheme(self) -> Scheme: ...


class _WeightArgs(_Section):
    """How one of compressed-tensors' config groups quantizes its weights."""

    HARMLESS = "dynamic observer observer_kwargs scale_dtype zp_dtype"

    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None

    @property
    def is_reordered(self) -> bool:
        return self.actorder in (True, "group", "dynamic")

    def rule(self, targets: tuple[str, ...]) -> Rule:
        if self.type == "float" and self.num_bits != 8:
            raise StartError(f"its weights are 4-bit floats. {_SUPPORTED}")
        codec = Codec.FP8 if self.type == "float" else _INTEGER_CODECS[self.num_bits]
        outputs, inputs = self.block_structure or (1, _group_inputs(self.group_size))
        names_no_strategy = self.strategy is None and self.group_size is None
        if self.strategy == "tensor" or names_no_strategy:
            outputs = inputs = 0
        return Rule(codec, inputs, outputs, symmetric=self.symmetric, targets=targets)


class _InputArgs(BaseModel):
    """How one of compressed-tensors' config groups quantizes its matrices' inputs."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    dynamic: bool | str = False

    def scaling(self, weights: Rule) -> InputScaling:
        """Returns NONE for what is not implemented, so that such inputs are not rounded at all."""
        is_fp8 = self.type == "float" and self.num_bits == 8 and self.symmetric
        if not is_fp8 or weights.codec is not Codec.FP8:
            return InputScaling.NONE
        strategy = self.strategy or ("tensor" if self.group_size is None else "group")
        if not self.dynamic:
            return InputScaling.STATIC if strategy == "tensor" else InputScaling.NONE
        # A dynamic scale for the whole tensor would make a token's result depend on its batch.
        if strategy in ("tensor", "token"):
            return InputScaling.PER_TOKEN
        has_the_weights_groups = strategy == "group" and self.group_size == weights.inputs
        return InputScaling.PER_GROUP if has_the_weights_groups else InputScaling.NONE


class _KvCacheArgs(BaseModel):
    num_bits: int = 8
    type: str = "int"

    @property
    def format(self) -> str:
        prefix = "fp" if self.type == "float" else self.type
        return f"{prefix}{self.num_bits}"


_CompressionFormat = Literal[
    "pack-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
]


class _SparsityConfig(BaseModel):
    """Allows only the dense format, in which pruned weights are stored as zeros."""

    format: Literal["dense"] = "dense"


class _ConfigGroup(_Section):
    HARMLESS = "output_activations"

    format: _CompressionFormat | None = None
    targets: tuple[str, ...] = (ALL_LINEAR,)
    weights: _WeightArgs | None = None
    input_activations: _InputArgs | None = None


class _CompressedTensorsConfig(_MethodConfig):
    HARMLESS = """
        version quantization_status global_compression_ratio run_compressed dequantize
        use_optimized_inference
    """

    format: _CompressionFormat = "pack-quantized"
    kv_cache_scheme: _KvCacheArgs | None = None
    sparsity_config: _SparsityConfig | None = None
    config_groups: dict[str, _ConfigGroup] = {}
    ignore: tuple[str, ...] = ()
    # Rotations are not implemented, so this type allows only an empty set of them.
    transform_config: dict[Literal["config_groups"], dict[None, None]] = {}

    def scheme(self) -> Scheme:
        rules = []
        reordered = False
        for group in self.config_groups.values():
            if group.weights:
                rule = group.weights.rule(group.targets)
                if group.input_activations:
                    rule = replace(rule, input_scaling=group.input_activations.scaling(rule))
                rules.append(rule)
                reordered = reordered or group.weights.is_reordered
        return Scheme(
            "compressed-tensors",
            tuple(rules),
            ignore=self.ignore,
            reordered=reordered,
            kv_format=self.kv_cache_scheme.format if self.kv_cache_scheme else None,
        )


class _Fp8Config(_MethodConfig):
    HARMLESS = "kv_cache_scheme scale_fmt dequantize modules_to_convert"

    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: str = "dynamic"
    expert_dtype: Literal["fp8"] = "fp8"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    modules_to_not_convert: tuple[str, ...] = ()
    ignored_layers: tuple[str, ...] = ()

    def scheme(self) -> Scheme:
        outputs, inputs = self.weight_block_size or (0, 0)
        rule = Rule(Codec.FP8, inputs, outputs, input_scaling=self._input_scaling())
        return Scheme("fp8", (rule,), ignore=self.modules_to_not_convert + self.ignored_layers)

    def _input_scaling(self) -> InputScaling:
        match self.activation_scheme.lower():
            case "static":
                return InputScaling.STATIC
            case "dynamic":
                return InputScaling.PER_GROUP if self.weight_block_size else InputScaling.PER_TOKEN
            case _:
                return InputScaling.NONE


class _ModelOptConfig(_MethodConfig):
    HARMLESS = "producer config_groups group_size"

    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN"] | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: _KvCacheArgs | str | None = None
    exclude_modules: tuple[str, ...] = ()  # shell patterns
    ignore: tuple[str, ...] = ()

    def scheme(self) -> Scheme:
        if self.quant_algo == "FP8":
            rule = Rule(Codec.FP8, outputs=0, input_scaling=InputScaling.STATIC)
        else:
            rule = Rule(Codec.FP8, outputs=1, input_scaling=InputScaling.PER_TOKEN)
        ignore = tuple(
            REGEX_PREFIX + fnmatch.translate(entry) if "*" in entry else entry
            for entry in self.exclude_modules + self.ignore
        )
        rules = (rule,) if self.quant_algo else ()  # Without one, only the KV cache is quantized.
        return Scheme("modelopt", rules, ignore=ignore, kv_format=self._kv_format())

    def _kv_format(self) -> str | None:
        kv_cache = self.kv_cache_quant_algo or self.kv_cache_scheme
        if isinstance(kv_cache, _KvCacheArgs):
            return kv_cache.format
        return None if kv_cache is None else kv_cache.lower()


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


class _AwqConfig(_MethodConfig):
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
            raise StartError(f"backend is 'llm-awq', which has a layout of its own. {_SUPPORTED}")
        rule = Rule(Codec.INT4, _group_inputs(self.group_size), symmetric=False)
        return Scheme("awq", (rule,), ignore=self.modules_to_not_convert)


class _GptqOverride(_Section):
    """How some modules differ from the rest of a GPTQ checkpoint."""

    HARMLESS = _CALIBRATION

    bits: Literal[4, 8] | None = None
    group_size: int | None = None
    desc_act: bool = False


class _GptqConfig(_MethodConfig):
    HARMLESS = _CALIBRATION + "backend"

    bits: Literal[4, 8]
    group_size: int = 128
    desc_act: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    # The keys are regular expressions for modules. One that begins with "-:" leaves them plain.
    dynamic: dict[str, _GptqOverride] = {}

    def scheme(self) -> Scheme:
        rules = [self._rule(_GptqOverride(), ALL_LINEAR)]
        ignore = []
        for pattern, override in self.dynamic.items():
            if pattern.startswith("-:"):
                ignore.append(REGEX_PREFIX + pattern.removeprefix("-:"))
            else:
                rules.append(self._rule(override, REGEX_PREFIX + pattern.removeprefix("+:")))
        reordered = self.desc_act or any(override.desc_act for override in self.dynamic.values())
        # The first version of the format stores each zero point less one.
        zero_offset = 1 if self.checkpoint_format == "gptq" else 0
        return Scheme(
            "gptq", tuple(rules), ignore=tuple(ignore), reordered=reordered, zero_offset=zero_offset
        )

    def _rule(self, override: _GptqOverride, target: str) -> Rule:
        codec = _INTEGER_CODECS[override.bits or self.bits]
        inputs = _group_inputs(override.group_size or self.group_size)
        return Rule(codec, inputs, symmetric=False, targets=(target,))


class _BitsAndBytesConfig(_MethodConfig):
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
            raise StartError(f"bnb_4bit_quant_type is {self.bnb_4bit_quant_type!r}. {_SUPPORTED}")
        rule = Rule(Codec.INT8) if self.load_in_8bit else Rule(Codec.NF4, inputs=NF4_BLOCK_SIZE)
        return Scheme("bitsandbytes", (rule,), ignore=self.llm_int8_skip_modules)


_METHODS: dict[str, type[_MethodConfig]] = {
    "compressed-tensors": _CompressedTensorsConfig,
    "fp8": _Fp8Config,
    "modelopt": _ModelOptConfig,
    "awq": _AwqConfig,
    "gptq": _GptqConfig,
    "bitsandbytes": _BitsAndBytesConfig,
}
