"""What the readers of all methods' quantization configs have in common."""

from abc import abstractmethod
from typing import ClassVar, Self

from pydantic import BaseModel, model_validator

from kvrelay.graph.weights import Codec
from kvrelay.models.loader.scheme import Scheme
from kvrelay.models.unknown_keys import describe_key, keys_read_by, unknown_keys

SUPPORTED = (
    "Supported: compressed-tensors (int4, int8, FP8, NVFP4, MXFP4), modelopt (FP8, NVFP4, MXFP4), "
    "fp8, mxfp4, awq (4-bit GEMM), gptq (4- and 8-bit), bitsandbytes (8-bit, NF4)."
)
INTEGER_CODECS = {4: Codec.INT4, 8: Codec.INT8}


def group_inputs(group_size: int | None) -> int:
    """Converts a group size to `Rule.inputs`. Configs write -1 for a whole row."""
    return max(0, group_size or 0)


class Section(BaseModel, extra="allow"):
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


class MethodConfig(Section):
    """The whole quantization config of one `quant_method`."""

    @abstractmethod
    def scheme(self) -> Scheme: ...


class KvCacheArgs(BaseModel):
    num_bits: int = 8
    type: str = "int"

    @property
    def format(self) -> str:
        prefix = "fp" if self.type == "float" else self.type
        return f"{prefix}{self.num_bits}"
