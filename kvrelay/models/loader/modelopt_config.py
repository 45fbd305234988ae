"""The quantization config of NVIDIA's ModelOpt, from config.json or from hf_quant_config.json."""

from collections import defaultdict
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from kvrelay.errors import StartError
from kvrelay.graph.weights import Codec, InputScaling
from kvrelay.models.loader.config_sections import (
    SUPPORTED,
    KvCacheArgs,
    MethodConfig,
    Section,
    group_inputs,
)
from kvrelay.models.loader.scheme import ALL_LINEAR, FP4_GROUP_SIZES, LM_HEAD, Rule, Scheme

_MIXED = "MIXED_PRECISION"
_NVFP4 = Rule(Codec.NVFP4, FP4_GROUP_SIZES[Codec.NVFP4])
_MXFP4 = Rule(Codec.MXFP4, FP4_GROUP_SIZES[Codec.MXFP4])
# The rule of each `quant_algo`. The inputs of FP4 matrices are never quantized, so the algorithms
# that differ only in that are the same here.
_RULES = {
    "FP8": Rule(Codec.FP8, outputs=0, input_scaling=InputScaling.STATIC),
    "W8A16_FP8": Rule(Codec.FP8, outputs=0),
    "FP8_PER_CHANNEL_PER_TOKEN": Rule(Codec.FP8, outputs=1, input_scaling=InputScaling.PER_TOKEN),
    "FP8_PB_WO": Rule(Codec.FP8, 128, 128, input_scaling=InputScaling.PER_GROUP),
    "FP8_BLOCK_SCALES": Rule(Codec.FP8, 128, 128, input_scaling=InputScaling.PER_GROUP),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "MXFP4": _MXFP4,
    "W4A16_MXFP4": _MXFP4,
    "W4A8_MXFP4_FP8": _MXFP4,
}

_Algorithm = Annotated[
    str, BeforeValidator(lambda name: name.upper() if isinstance(name, str) else name)
]


class _LayerConfig(Section):
    """How one module of a mixed checkpoint is quantized."""

    quant_algo: _Algorithm | None = None
    group_size: int | None = None
    has_zero_point: Literal[False] = False
    pre_quant_scale: bool = False

    def rule(self) -> Rule | None:
        if self.quant_algo is None:
            return None
        if self.pre_quant_scale:
            raise StartError(
                f"its {self.quant_algo} matrices have a pre_quant_scale for their inputs, which is "
                f"not implemented. Use a checkpoint that was calibrated without AWQ. {SUPPORTED}"
            )
        rule = _RULES.get(self.quant_algo)
        if rule is None:
            raise StartError(f"quant_algo is {self.quant_algo!r}. {SUPPORTED}")
        group_size = group_inputs(self.group_size)
        if not rule.inputs or group_size in (0, rule.inputs):
            return rule
        if rule.codec is Codec.FP8:
            return replace(rule, inputs=group_size, outputs=group_size)
        raise StartError(
            f"group_size is {group_size}, and {rule.codec.name} has groups of {rule.inputs}. "
            f"{SUPPORTED}"
        )


class ModelOptConfig(_LayerConfig, MethodConfig):
    # config_groups repeats quant_algo or quantized_layers, in the terms of compressed-tensors.
    HARMLESS = """
        producer quant_library config_groups kv_cache_quantized_layers kv_cache_schema_version
        kv_cache_deployment_supported
    """

    # A mixed checkpoint lists the modules that are quantized. The rest are plain.
    quantized_layers: dict[str, _LayerConfig] = Field(default_factory=dict)
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: KvCacheArgs | str | None = None
    exclude_modules: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()

    def scheme(self) -> Scheme:
        ignore = self.exclude_modules + self.ignore
        if self.quant_algo == _MIXED:
            rules = self._mixed_rules()
        elif rule := self.rule():
            # The earliest versions list no exclusions, and leave the LM head plain all the same.
            rules = (replace(rule, targets=(ALL_LINEAR, LM_HEAD)) if ignore else rule,)
        else:
            rules = ()  # Only the KV cache is quantized.
        return Scheme("modelopt", rules, ignore=ignore, kv_format=self._kv_format())

    def _mixed_rules(self) -> tuple[Rule, ...]:
        modules_by_rule: dict[Rule, list[str]] = defaultdict(list)
        for module, layer in self.quantized_layers.items():
            if rule := layer.rule():
                modules_by_rule[rule].append(module)
        if not modules_by_rule:
            raise StartError(f"quant_algo is {_MIXED}, and quantized_layers is missing or empty.")
        return tuple(
            replace(rule, targets=tuple(modules)) for rule, modules in modules_by_rule.items()
        )

    def _kv_format(self) -> str | None:
        kv_cache = self.kv_cache_quant_algo or self.kv_cache_scheme
        if isinstance(kv_cache, KvCacheArgs):
            return kv_cache.format
        return None if kv_cache is None else kv_cache.lower()
