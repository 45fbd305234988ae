"""The quantization config of compressed-tensors, which llm-compressor writes."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field, PositiveInt

from kvrelay.errors import StartError
from kvrelay.graph.weights import Codec, InputScaling
from kvrelay.models.loader.config_sections import (
    INTEGER_CODECS,
    SUPPORTED,
    KvCacheArgs,
    MethodConfig,
    Section,
    group_inputs,
)
from kvrelay.models.loader.scheme import ALL_LINEAR, FP4_GROUP_SIZES, Rule, Scheme


class _WeightArgs(Section):
    """How one of compressed-tensors' config groups quantizes its weights."""

    HARMLESS = "dynamic observer observer_kwargs scale_dtype zp_dtype"

    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None

    @property
    def is_reordered(self) -> bool:
        return self.actorder in (True, "group", "dynamic")

    def rule(self, targets: tuple[str, ...]) -> Rule:
        if self.type == "float" and self.num_bits == 4:
            return self._fp4_rule(targets)
        codec = Codec.FP8 if self.type == "float" else INTEGER_CODECS[self.num_bits]
        outputs, inputs = self.block_structure or (1, group_inputs(self.group_size))
        names_no_strategy = self.strategy is None and self.group_size is None
        if self.strategy == "tensor" or names_no_strategy:
            outputs = inputs = 0
        return Rule(codec, inputs, outputs, symmetric=self.symmetric, targets=targets)

    def _fp4_rule(self, targets: tuple[str, ...]) -> Rule:
        if not self.symmetric or self.is_reordered:
            raise StartError(f"its 4-bit floats have zero points or an order. {SUPPORTED}")
        for codec, group_size in FP4_GROUP_SIZES.items():
            if self.group_size == group_size:
                return Rule(codec, group_size, targets=targets)
        raise StartError(
            f"its weights are 4-bit floats with a group_size of {self.group_size}. NVFP4 has 16, "
            f"and MXFP4 has 32. {SUPPORTED}"
        )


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


_CompressionFormat = Literal[
    "pack-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
]


class _SparsityConfig(BaseModel):
    """Allows only the dense format, in which pruned weights are stored as zeros."""

    format: Literal["dense"] = "dense"


class _ConfigGroup(Section):
    HARMLESS = "output_activations"

    format: _CompressionFormat | None = None
    targets: tuple[str, ...] = (ALL_LINEAR,)
    weights: _WeightArgs | None = None
    input_activations: _InputArgs | None = None


class CompressedTensorsConfig(MethodConfig):
    HARMLESS = """
        version quantization_status global_compression_ratio run_compressed dequantize
        use_optimized_inference
    """

    format: _CompressionFormat = "pack-quantized"
    kv_cache_scheme: KvCacheArgs | None = None
    sparsity_config: _SparsityConfig | None = None
    config_groups: dict[str, _ConfigGroup] = Field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    # Rotations are not implemented, so this type allows only an empty set of them.
    transform_config: dict[Literal["config_groups"], dict[None, None]] = Field(default_factory=dict)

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
