"""How each quantization format lays out one matrix."""

import json
import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvrelay.errors import StartError
from kvrelay.graph.floats import Array, widen
from kvrelay.graph.weights import Codec, Encoding
from kvrelay.models.loader.names import FLOATS
from kvrelay.models.loader.quantized import QuantizedMatrix, QuantizedRows
from kvrelay.models.loader.scheme import Rule, Scheme
from kvrelay.models.loader.tensors import Tensor

_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where each of a word's eight outputs lies
_NF4_STATE = "weight.quant_state.bitsandbytes__nf4"


class Expected(NamedTuple):
    shape: tuple[int, ...] | None  # None: any
    dtypes: tuple[str, ...]
    required: bool = True
    zeros: bool = False  # the layout has no use for it, so it may hold nothing else


@dataclass(frozen=True)
class MatrixFormat(QuantizedMatrix):
    tensors: Mapping[str, Tensor]  # the whole checkpoint's
    module: str
    outputs: int
    inputs: int
    scheme: Scheme
    rule: Rule

    @abstractmethod
    def expected(self) -> dict[str, Expected]:
        """By the last part of each tensor's name."""

    @property
    def encoding(self) -> Encoding:  # type: ignore[override]
        return self.rule.encoding(self.inputs)

    @property
    def reordered(self) -> bool:  # type: ignore[override]
        return self.scheme.reordered

    @property
    def _groups(self) -> int:
        return self.encoding.groups(self.inputs)

    def _words(self, codes: int) -> int:
        return -(-codes * self.rule.codec.bits // 32)

    def _has(self, part: str) -> bool:
        return f"{self.module}.{part}" in self.tensors

    def _open(self, part: str) -> Array:
        return self.tensors[f"{self.module}.{part}"].open()

    def _pick(self, words: Array, numbers: Array) -> Array:
        """Rows of codes, from words that each hold several rows, the first in their lowest bits."""
        bits = self.rule.codec.bits
        shifts = (numbers % (32 // bits) * bits).astype(np.uint32)[:, None]
        picked = words.view(np.uint32)[numbers // (32 // bits)] >> shifts
        return np.asarray(picked & ((1 << bits) - 1), np.uint8)


class _Scaled(MatrixFormat):
    """A byte for each weight, FP8 or signed, and scales by tensor, row, group or block."""

    @property
    def _scale(self) -> str:
        return "weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale"

    @property
    def _scale_shape(self) -> tuple[int, int]:
        return -(-self.outputs // (self.rule.outputs or self.outputs)), self._groups

    def expected(self) -> dict[str, Expected]:
        fp8 = self.rule.codec is Codec.FP8
        centered = fp8 or self.rule.symmetric
        return {
            "weight": Expected((self.outputs, self.inputs), ("F8_E4M3" if fp8 else "I8",)),
            self._scale: Expected(self._scale_shape, FLOATS),
            "weight_zero_point": Expected(
                self._scale_shape, ("F8_E4M3", "I8"), required=not centered, zeros=centered
            ),
        }

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        codes, scales = (
            self._open("weight")[rows, columns].view(np.uint8),
            self._by_row(self._scale, rows),
        )
        if self.rule.codec is Codec.FP8:
            return QuantizedRows(codes, scales)
        if self.rule.symmetric:
            return QuantizedRows(codes ^ 0x80, scales, 128)
        return QuantizedRows(
            codes ^ 0x80, scales, self._by_row("weight_zero_point", rows).view(np.uint8) ^ 0x80
        )

    def _by_row(self, part: str, rows: Array) -> Array:
        values = self._open(part).reshape(self._scale_shape)
        return np.asarray(values[rows // (self.rule.outputs or self.outputs)])


class _Compressed(_Scaled):
    """compressed-tensors' pack-quantized: unsigned codes along each row, in 32-bit words."""

    def expected(self) -> dict[str, Expected]:
        zeros = (self._words(self.outputs), self._groups)
        return {
            "weight_packed": Expected((self.outputs, self._words(self.inputs)), ("I32",)),
            "weight_scale": Expected(self._scale_shape, FLOATS),
            "weight_zero_point": Expected(zeros, ("I32",), required=not self.rule.symmetric),
            "weight_g_idx": Expected((self.inputs,), ("I32", "I64"), required=False),
            "weight_shape": Expected((2,), ("I32", "I64"), required=False),
        }

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        (start, stop, _), bits = columns.indices(self.inputs), self.rule.codec.bits
        packed = self._open("weight_packed").view(np.uint8)
        codes = packed[rows, start * bits // 8 : -(-stop * bits // 8)]
        if bits == 4:
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(rows), -1)[:, start % 2 :]
        zeros: Array | int = 1 << (bits - 1)
        if self._has("weight_zero_point"):
            zeros = self._pick(self._open("weight_zero_point"), rows)
        return QuantizedRows(codes[:, : stop - start], self._by_row("weight_scale", rows), zeros)

    def groups_of_inputs(self) -> Array | None:
        groups = self._open("weight_g_idx") if self._has("weight_g_idx") else None
        return None if groups is None or (groups < 0).all() else groups


class _Awq(MatrixFormat):
    """Inputs first, with eight outputs shuffled into each word."""

    def expected(self) -> dict[str, Expected]:
        return {
            "qweight": Expected((self.inputs, self._words(self.outputs)), ("I32",)),
            "qzeros": Expected((self._groups, self._words(self.outputs)), ("I32",)),
            "scales": Expected((self._groups, self.outputs), FLOATS),
        }

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        places = rows - rows % 8 + _AWQ_NIBBLES[rows % 8]
        return QuantizedRows(
            self._pick(self._open("qweight")[columns].T, places),
            self._open("scales").T[rows],
            self._pick(self._open("qzeros").T, places),
        )


class _Gptq(MatrixFormat):
    """Inputs first, with neighbouring inputs in each word."""

    def expected(self) -> dict[str, Expected]:
        return {
            "qweight": Expected((self._words(self.inputs), self.outputs), ("I32",)),
            "qzeros": Expected((self._groups, self._words(self.outputs)), ("I32",)),
            "scales": Expected((self._groups, self.outputs), FLOATS),
            "g_idx": Expected((self.inputs,), ("I32", "I64"), required=self.reordered),
            # Old packers add one to every matrix.
            "bias": Expected((self.outputs,), FLOATS, required=False, zeros=True),
        }

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        (start, stop, _), per_word = columns.indices(self.inputs), 32 // self.rule.codec.bits
        words = self._open("qweight")[start // per_word : -(-stop // per_word), rows]
        codes = self._pick(words, np.arange(stop - start) + start % per_word).T
        zeros = self._pick(self._open("qzeros").T, rows) + np.uint8(self.scheme.zero_offset)
        return QuantizedRows(
            codes, self._open("scales").T[rows], zeros & ((1 << self.rule.codec.bits) - 1)
        )

    def groups_of_inputs(self) -> Array | None:
        return self._open("g_idx") if self._has("g_idx") else None


class _Bnb8(MatrixFormat):
    """Signed bytes, and each row's largest magnitude."""

    def expected(self) -> dict[str, Expected]:
        return {
            "weight": Expected((self.outputs, self.inputs), ("I8",)),
            "SCB": Expected((self.outputs,), FLOATS),
            "weight_format": Expected(None, ("U8", "I8", "I32", "I64"), required=False),
        }

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        if self._has("weight_format") and self._open("weight_format").any():
            raise StartError(
                f"{self.module} is in a tiled layout. Save it with a newer bitsandbytes."
            )
        scales = widen(self._open("SCB")[rows, None]) / 127
        return QuantizedRows(self._open("weight")[rows, columns].view(np.uint8) ^ 0x80, scales, 128)


class _Nf4(MatrixFormat):
    """Blocks run over the flattened matrix, and their scales may be quantized in turn."""

    @cached_property
    def _state(self) -> dict[str, float]:
        try:
            state = json.loads(self._open(_NF4_STATE).tobytes()) if self._has(_NF4_STATE) else {}
            return {"blocksize": 64, "nested_blocksize": 256, "nested_offset": 0.0, **state}
        except (ValueError, TypeError):
            raise StartError(f"{self.module}.{_NF4_STATE} is damaged.") from None

    @property
    def encoding(self) -> Encoding:  # type: ignore[override]
        return Encoding(Codec.NF4, math.gcd(int(self._state["blocksize"]), self.inputs))

    def expected(self) -> dict[str, Expected]:
        count, nested = self.outputs * self.inputs, self._has("weight.nested_absmax")
        blocks, stored = (
            -(-count // int(self._state["blocksize"])),
            self.tensors.get(f"{self.module}.weight"),
        )
        item_bytes = stored.item_bytes if stored and stored.dtype in FLOATS else 1
        return {
            "weight": Expected((-(-count // 2) // item_bytes, 1), ("U8", *FLOATS)),
            "weight.absmax": Expected((blocks,), ("U8",) if nested else FLOATS),
            "weight.quant_map": Expected((16,), FLOATS),
            _NF4_STATE: Expected(None, ("U8",)),
            "weight.nested_absmax": Expected(
                (-(-blocks // int(self._state["nested_blocksize"])),), FLOATS, nested
            ),
            "weight.nested_quant_map": Expected((256,), FLOATS, nested),
        }

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        state, first = self._state, rows[:, None] * self.inputs
        flat = first + np.arange(self.inputs)[columns]
        pairs = self._open("weight").reshape(-1).view(np.uint8)[flat >> 1]
        blocks = (first + np.arange(0, self.inputs, self.encoding.group)) // int(state["blocksize"])
        scales = self._open("weight.absmax")[blocks]
        if self._has("weight.nested_absmax"):
            outer = self._open("weight.nested_absmax")[blocks // int(state["nested_blocksize"])]
            levels = widen(self._open("weight.nested_quant_map"))
            scales = levels[scales] * widen(outer) + state["nested_offset"]
        return QuantizedRows(np.where(flat & 1, pairs & 15, pairs >> 4), scales)


def candidate_formats(
    tensors: Mapping[str, Tensor], module: str, shape: tuple[int, ...], scheme: Scheme
) -> list[MatrixFormat]:
    """The layouts that the scheme allows for this matrix. None, if its tensors are plain."""
    weight = tensors.get(f"{module}.weight")
    kind: type[MatrixFormat] | None = None
    if scheme.method in ("awq", "gptq"):
        if any(f"{module}.{part}" in tensors for part in ("qweight", "qzeros", "scales")):
            kind = _Awq if scheme.method == "awq" else _Gptq
    elif scheme.method == "bitsandbytes":
        if f"{module}.weight.absmax" in tensors or (weight and weight.dtype not in FLOATS):
            kind = _Nf4 if scheme.rules[0].codec is Codec.NF4 else _Bnb8
    elif f"{module}.weight_packed" in tensors or (
        not weight and f"{module}.weight_scale" in tensors
    ):
        kind = _Compressed
    elif weight and weight.dtype not in FLOATS:
        kind = _Scaled
    if kind is None:
        return []
    rules = dict.fromkeys(filter(None, [scheme.rule_for(f"{module}.weight"), *scheme.rules]))
    if kind is _Scaled and scheme.method == "fp8" and not scheme.rules[0].inputs:
        rules[replace(scheme.rules[0], outputs=1)] = None  # the config does not say which
    return [kind(tensors, module, shape[0], shape[1], scheme, rule) for rule in rules]
