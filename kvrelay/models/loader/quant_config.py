"""Reads each method's quantization config into a `Scheme`, and refuses what is not implemented."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveInt, ValidationError

from kvrelay.errors import StartError
from kvrelay.graph.weights import Codec, InputScaling
from kvrelay.models.files import QUANTIZATION_FILES
from kvrelay.models.loader.compressed_tensors_config import CompressedTensorsConfig
from kvrelay.models.loader.config_sections import (
    INTEGER_CODECS,
    SUPPORTED,
    MethodConfig,
    Section,
    group_inputs,
)
from kvrelay.models.loader.modelopt_config import ModelOptConfig
from kvrelay.models.loader.scheme import (
    ALL_LINEAR,
    FP4_GROUP_SIZES,
    LM_HEAD,
    NF4_BLOCK_SIZE,
    REGEX_PREFIX,
    Rule,
    Scheme,
)
from kvrelay.models.reading import read_json

_MAX_QUOTED_CHARACTERS = 80


def read_scheme(raw: object, section: tuple[str, ...] = ("quantization_config",)) -> Scheme | None:
    """Reads a quantization config. `section` is where it lies in its file, for error messages."""
    if not raw:
        return None
    fields = _given_fields(raw if isinstance(raw, dict) else {})
    method = _method(fields)
    if method not in _METHODS:
        raise StartError(f"it is quantized with the method {method!r}. {SUPPORTED}")
    try:
        scheme = _METHODS[method].model_validate(fields).scheme()
        scheme.check_patterns()
    except ValidationError as error:
        raise StartError(f"{_describe_error(error, section)} {SUPPORTED}") from None
    except re.error as error:
        raise StartError(f"quantization_config has the bad pattern {error.pattern!r}.") from None
    return scheme


def read_scheme_file(folder: Path) -> Scheme | None:
    """Reads the file in which some tools say what config.json does not: how they quantized."""
    for name, method in QUANTIZATION_FILES.items():
        content = read_json(folder / name, required=False)
        if not content:
            continue
        try:
            return read_scheme({"quant_method": method} | content, section=())
        except StartError as error:
            raise StartError(f"{folder / name} cannot be served: {error}") from None
    return None


def _given_fields(section: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that are not null. ModelOpt may keep them under `quantization`."""
    if isinstance(nested := section.get("quantization"), dict):
        section = section | {"quantization": None} | nested
    return {key: value for key, value in section.items() if value is not None}


def _method(fields: dict[str, Any]) -> str:
    if "quant_method" not in fields and "quant_algo" in fields:
        return "modelopt"  # Its early versions do not give a method.
    method = str(fields.get("quant_method")).lower().replace("_", "-")
    return "modelopt" if method.startswith("modelopt") else method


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


class _Fp8Config(MethodConfig):
    HARMLESS = "kv_cache_scheme scale_fmt dequantize modules_to_convert"

    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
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


class _Mxfp4Config(MethodConfig):
    """gpt-oss's method, which quantizes only the routed experts."""

    HARMLESS = "dequantize"

    modules_to_not_convert: tuple[str, ...] = ()

    def scheme(self) -> Scheme:
        rule = Rule(Codec.MXFP4, FP4_GROUP_SIZES[Codec.MXFP4], targets=("experts",))
        return Scheme("mxfp4", (rule,), ignore=self.modules_to_not_convert)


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


class _AwqConfig(MethodConfig):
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
        rule = Rule(Codec.INT4, group_inputs(self.group_size), symmetric=False)
        return Scheme("awq", (rule,), ignore=self.modules_to_not_convert)


class _GptqOverride(Section):
    """How some modules differ from the rest of a GPTQ checkpoint."""

    HARMLESS = _CALIBRATION

    bits: Literal[4, 8] | None = None
    group_size: int | None = None
    desc_act: bool = False


class _GptqConfig(MethodConfig):
    HARMLESS = _CALIBRATION + "backend"

    bits: Literal[4, 8]
    group_size: int = 128
    desc_act: bool = False
    lm_head: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    # The keys are regular expressions for modules. One that begins with "-:" leaves them plain.
    dynamic: dict[str, _GptqOverride] = Field(default_factory=dict)

    def scheme(self) -> Scheme:
        rules = [self._rule(_GptqOverride(), ALL_LINEAR)]
        if self.lm_head:
            rules.append(self._rule(_GptqOverride(), LM_HEAD))
        ignore = [] if self.lm_head else [LM_HEAD]  # `dynamic` may name a head that stays plain.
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
        codec = INTEGER_CODECS[override.bits or self.bits]
        inputs = group_inputs(override.group_size or self.group_size)
        return Rule(codec, inputs, symmetric=False, targets=(target,))


class _BitsAndBytesConfig(MethodConfig):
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
        rule = Rule(Codec.INT8) if self.load_in_8bit else Rule(Codec.NF4, inputs=NF4_BLOCK_SIZE)
        return Scheme("bitsandbytes", (rule,), ignore=self.llm_int8_skip_modules)


_METHODS: dict[str, type[MethodConfig]] = {
    "compressed-tensors": CompressedTensorsConfig,
    "fp8": _Fp8Config,
    "modelopt": ModelOptConfig,
    "mxfp4": _Mxfp4Config,
    "awq": _AwqConfig,
    "gptq": _GptqConfig,
    "bitsandbytes": _BitsAndBytesConfig,
}
