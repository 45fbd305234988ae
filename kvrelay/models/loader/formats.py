"""How each quantization method stores one matrix in a checkpoint's tensors."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from kvrelay.errors import StartError
from kvrelay.graph.floats import Array, widen
from kvrelay.graph.ops import Weight
from kvrelay.graph.packing import Packing
from kvrelay.graph.weights import Codec, Encoding
from kvrelay.models.loader.fp4 import Mxfp4, Nvfp4
from kvrelay.models.loader.matrix_format import (
    ExpectedTensor,
    MatrixFormat,
    Table,
    Tables,
    TabularFormat,
    ceil_div,
)
from kvrelay.models.loader.quantized import INT8_MAX, INT8_ZERO_POINT, QuantizedRows
from kvrelay.models.loader.scheme import NF4_BLOCK_SIZE, Scheme
from kvrelay.models.loader.tensors import FLOAT_DTYPES, Tensor

_INDEX_DTYPES = ("I32", "I64")
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight outputs lies
_FP4_FORMATS: dict[Codec, type[MatrixFormat]] = {Codec.NVFP4: Nvfp4, Codec.MXFP4: Mxfp4}
_NF4_STATE = "weight.quant_state.bitsandbytes__nf4"
_NF4_DEFAULT_STATE = {"blocksize": NF4_BLOCK_SIZE, "nested_blocksize": 256, "nested_offset": 0.0}


class _OneBytePerWeight(TabularFormat):
    """FP8 or signed bytes, with scales by tensor, row, group or block."""

    @property
    def _scale_suffix(self) -> str:
        return "weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale"

    @property
    def _rows_per_scale(self) -> int:
        return self.rule.outputs or self.outputs

    @property
    def _scale_shape(self) -> tuple[int, int]:
        return ceil_div(self.outputs, self._rows_per_scale), self._groups

    def expected(self) -> dict[str, ExpectedTensor]:
        is_fp8 = self.rule.codec is Codec.FP8
        symmetric = is_fp8 or self.rule.symmetric
        scale_dtypes = (*FLOAT_DTYPES, "F8_E8M0") if is_fp8 else FLOAT_DTYPES
        return {
            "weight": ExpectedTensor((self.outputs, self.inputs), ("F8_E4M3" if is_fp8 else "I8",)),
            self._scale_suffix: ExpectedTensor(self._scale_shape, scale_dtypes),
            "weight_zero_point": ExpectedTensor(
                self._scale_shape, ("F8_E4M3", "I8"), required=not symmetric, must_be_zero=symmetric
            ),
        }

    def _tables(self) -> Tables:
        by_block = Packing(shared_rows=self._rows_per_scale)
        scales = Table(self._scale_suffix, by_block)
        if self.rule.codec is Codec.FP8:
            return Tables(Table("weight", Packing()), scales, zeros=0)
        codes = Table("weight", Packing(addend=INT8_ZERO_POINT))
        if self.rule.symmetric:
            return Tables(codes, scales, zeros=INT8_ZERO_POINT)
        zeros = Table("weight_zero_point", by_block._replace(addend=INT8_ZERO_POINT))
        return Tables(codes, scales, zeros)


class _PackQuantized(_OneBytePerWeight):
    """compressed-tensors' pack-quantized: the same scales, and unsigned codes in 32-bit words."""

    def expected(self) -> dict[str, ExpectedTensor]:
        packed_shape = (self.outputs, self._words_for(self.inputs))
        zero_point_shape = (self._words_for(self.outputs), self._groups)
        return {
            "weight_packed": ExpectedTensor(packed_shape, ("I32",)),
            "weight_scale": ExpectedTensor(self._scale_shape, FLOAT_DTYPES),
            "weight_zero_point": ExpectedTensor(
                zero_point_shape, ("I32",), required=not self.rule.symmetric
            ),
            "weight_g_idx": ExpectedTensor((self.inputs,), _INDEX_DTYPES, required=False),
            "weight_shape": ExpectedTensor((2,), _INDEX_DTYPES, required=False),
        }

    def _tables(self) -> Tables:
        bits = self.rule.codec.bits
        codes = Table("weight_packed", Packing(words_span="columns", bits=bits))
        scales = Table("weight_scale", Packing(shared_rows=self._rows_per_scale))
        if not self._has("weight_zero_point"):
            return Tables(codes, scales, zeros=1 << (bits - 1))
        zeros = Table("weight_zero_point", Packing(words_span="rows", bits=bits))
        return Tables(codes, scales, zeros)

    def group_index(self) -> Array | None:
        if not self._has("weight_g_idx"):
            return None
        group_index = self._open("weight_g_idx")
        was_never_filled_in = (group_index < 0).all()
        return None if was_never_filled_in else group_index


class _Awq(TabularFormat):
    """[input, output], with eight outputs shuffled into each word."""

    def expected(self) -> dict[str, ExpectedTensor]:
        output_words = self._words_for(self.outputs)
        return {
            "qweight": ExpectedTensor((self.inputs, output_words), ("I32",)),
            "qzeros": ExpectedTensor((self._groups, output_words), ("I32",)),
            "scales": ExpectedTensor((self._groups, self.outputs), FLOAT_DTYPES),
        }

    def _tables(self) -> Tables:
        shuffled = Packing(transposed=True, words_span="rows", bits=4, row_places=_AWQ_NIBBLES)
        return Tables(
            codes=Table("qweight", shuffled),
            scales=Table("scales", Packing(transposed=True)),
            zeros=Table("qzeros", shuffled),
        )


class _Gptq(TabularFormat):
    """[input, output], with neighbouring inputs in each word."""

    def expected(self) -> dict[str, ExpectedTensor]:
        return {
            "qweight": ExpectedTensor((self._words_for(self.inputs), self.outputs), ("I32",)),
            "qzeros": ExpectedTensor((self._groups, self._words_for(self.outputs)), ("I32",)),
            "scales": ExpectedTensor((self._groups, self.outputs), FLOAT_DTYPES),
            "g_idx": ExpectedTensor((self.inputs,), _INDEX_DTYPES, required=self.reordered),
            # Old quantizers give every matrix a bias, even where the model has none.
            "bias": ExpectedTensor(
                (self.outputs,), FLOAT_DTYPES, required=False, must_be_zero=True
            ),
        }

    def _tables(self) -> Tables:
        bits = self.rule.codec.bits
        addend = self.scheme.zero_offset
        return Tables(
            codes=Table("qweight", Packing(transposed=True, words_span="columns", bits=bits)),
            scales=Table("scales", Packing(transposed=True)),
            zeros=Table(
                "qzeros", Packing(transposed=True, words_span="rows", bits=bits, addend=addend)
            ),
        )

    def group_index(self) -> Array | None:
        return self._open("g_idx") if self._has("g_idx") else None


class _BitsAndBytesInt8(MatrixFormat):
    """Signed bytes, with each row's largest magnitude in SCB."""

    def expected(self) -> dict[str, ExpectedTensor]:
        return {
            "weight": ExpectedTensor((self.outputs, self.inputs), ("I8",)),
            "SCB": ExpectedTensor((self.outputs,), FLOAT_DTYPES),
            "weight_format": ExpectedTensor(None, ("U8", "I8", "I32", "I64"), required=False),
        }

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        if self._has("weight_format") and self._open("weight_format").any():
            raise StartError(
                f"{self.module} is in a tiled layout. Save it with a newer bitsandbytes."
            )
        codes = _to_unsigned(self._open("weight")[rows, columns])
        scales = widen(self._open("SCB")[rows, None]) / INT8_MAX
        return QuantizedRows(codes, scales, INT8_ZERO_POINT)


class _BitsAndBytesNf4(MatrixFormat):
    """NF4 in blocks that run over the flattened matrix. Nested scales are quantized in turn."""

    @cached_property
    def _state(self) -> dict[str, float]:
        try:
            state = json.loads(self._open(_NF4_STATE).tobytes()) if self._has(_NF4_STATE) else {}
            return {**_NF4_DEFAULT_STATE, **state}
        except (ValueError, TypeError):
            raise StartError(f"{self.module}.{_NF4_STATE} is damaged.") from None

    @property
    def _block_size(self) -> int:
        return int(self._state["blocksize"])

    @property
    def _nested_block_size(self) -> int:
        return int(self._state["nested_blocksize"])

    @property
    def encoding(self) -> Encoding:  # type: ignore[override]
        # A block may run on into the next row. Groups of this size never straddle two blocks.
        return Encoding(Codec.NF4, math.gcd(self._block_size, self.inputs))

    def expected(self) -> dict[str, ExpectedTensor]:
        codes = self.outputs * self.inputs
        blocks = ceil_div(codes, self._block_size)
        nested_blocks = ceil_div(blocks, self._nested_block_size)
        is_nested = self._has("weight.nested_absmax")
        # With bnb_4bit_quant_storage, the same bytes are labelled as floats.
        stored = self.tensors.get(f"{self.module}.weight")
        item_bytes = stored.item_bytes if stored and stored.dtype in FLOAT_DTYPES else 1
        items = ceil_div(codes, 2) // item_bytes
        return {
            "weight": ExpectedTensor((items, 1), ("U8", *FLOAT_DTYPES)),
            "weight.absmax": ExpectedTensor((blocks,), ("U8",) if is_nested else FLOAT_DTYPES),
            "weight.quant_map": ExpectedTensor((16,), FLOAT_DTYPES),
            _NF4_STATE: ExpectedTensor(None, ("U8",)),
            "weight.nested_absmax": ExpectedTensor(
                (nested_blocks,), FLOAT_DTYPES, required=is_nested
            ),
            "weight.nested_quant_map": ExpectedTensor((256,), FLOAT_DTYPES, required=is_nested),
        }

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        row_starts = rows[:, None] * self.inputs
        flat_indices = row_starts + np.arange(self.inputs)[columns]
        # A byte holds two codes, the first in its high bits.
        pairs = self._open("weight").reshape(-1).view(np.uint8)[flat_indices >> 1]
        codes = np.where(flat_indices & 1, pairs & 0x0F, pairs >> 4)
        group_starts = row_starts + np.arange(0, self.inputs, self.encoding.group)
        return QuantizedRows(codes, self._scales_of(group_starts // self._block_size))

    def _scales_of(self, blocks: Array) -> Array:
        scales: Array = self._open("weight.absmax")[blocks]
        if self._has("weight.nested_absmax"):
            levels = widen(self._open("weight.nested_quant_map"))
            outer_scales = self._open("weight.nested_absmax")[blocks // self._nested_block_size]
            scales = levels[scales] * widen(outer_scales) + self._state["nested_offset"]
        return scales


def candidate_formats(
    tensors: Mapping[str, Tensor], weight: Weight, scheme: Scheme
) -> list[MatrixFormat]:
    """Returns the formats that this matrix may be in, the likeliest first, or none if it is plain.

    A config's lists of modules are often wrong, so every rule of the scheme is a candidate.
    """
    module = weight.name.removesuffix(".weight")
    format_class = _format_class(tensors, module, scheme)
    if format_class is None:
        return []
    declared_rule = scheme.rule_for(f"{module}.weight")
    rules = [declared_rule, *scheme.rules] if declared_rule else list(scheme.rules)
    if scheme.method in ("fp8", "modelopt"):
        # Without blocks, these may have a scale for the tensor or for each row, whatever they say.
        whole_rows = [rule for rule in rules if rule.codec is Codec.FP8 and not rule.inputs]
        rules += [replace(rule, outputs=outputs) for rule in whole_rows for outputs in (0, 1)]
    outputs, inputs = weight.shape
    return [
        _FP4_FORMATS.get(rule.codec, format_class)(tensors, module, outputs, inputs, scheme, rule)
        for rule in dict.fromkeys(rules)
    ]


def _format_class(
    tensors: Mapping[str, Tensor], module: str, scheme: Scheme
) -> type[MatrixFormat] | None:
    """Tells the format from the module's tensors, even if some of them are missing.

    FP4's tensors have the names of other formats', so it is a rule's codec that picks FP4.
    """

    def has(suffix: str) -> bool:
        return f"{module}.{suffix}" in tensors

    weight = tensors.get(f"{module}.weight")
    weight_holds_codes = weight is not None and weight.dtype not in FLOAT_DTYPES
    if scheme.method in ("awq", "gptq"):
        if has("qweight") or has("qzeros") or has("scales"):
            return _Awq if scheme.method == "awq" else _Gptq
    elif scheme.method == "bitsandbytes":
        if has("weight.absmax") or weight_holds_codes:
            return _BitsAndBytesNf4 if scheme.rules[0].codec is Codec.NF4 else _BitsAndBytesInt8
    elif has("weight_packed") or (weight is None and has("weight_scale")):
        return _PackQuantized
    elif weight_holds_codes:
        return _OneBytePerWeight
    return None


def _to_unsigned(signed_bytes: Array) -> Array:
    """Adds 128 to each, by flipping its sign bit."""
    return signed_bytes.view(np.uint8) ^ INT8_ZERO_POINT
