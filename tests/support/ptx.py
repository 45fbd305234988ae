"""Emulates the few PTX instructions that the kernels' inline assembly uses."""

import re
from types import SimpleNamespace

import numpy as np
import torch

_PAIR_TYPES = {"fma.rn.f16x2": torch.float16, "fma.rn.bf16x2": torch.bfloat16}


def run(assembly, outputs, inputs):
    """Returns the output operands, which are 16-bit. The inputs are arrays of 32-bit words."""
    registers = {
        f"${outputs + i}": np.asarray(words).view(np.uint32) for i, words in enumerate(inputs)
    }

    def read(operand):
        return np.uint32(int(operand, 0)) if operand[0].isdigit() else registers[operand]

    for statement in assembly.strip("{}").split(";")[:-1]:
        opcode, *operands = re.findall(r"[^\s,{}]+", statement)
        if opcode == ".reg":
            continue
        if statement.endswith("}"):
            assert opcode == "mov.b32"
            word, low, high = operands
            registers[word] = read(low).astype(np.uint32) | read(high).astype(np.uint32) << 16
        elif "{" in statement:
            assert opcode == "mov.b32"
            low, high, word = operands
            registers[low], registers[high] = _halves(read(word))
        else:
            target, *sources = operands
            registers[target] = _execute(opcode, *np.broadcast_arrays(*map(read, sources)))
    return [registers[f"${index}"] for index in range(outputs)]


def as_floats(bits, dtype):
    return torch.from_numpy(np.array(bits, np.uint16).view(np.int16)).view(dtype)


def _halves(words):
    return words.astype(np.uint16), (words >> 16).astype(np.uint16)


def _execute(opcode, *sources):
    if opcode in _PAIR_TYPES:
        low, high = (
            _fma(_PAIR_TYPES[opcode], *half) for half in zip(*map(_halves, sources), strict=True)
        )
        return low | high << 16
    return _BIT_OPERATIONS[opcode](*sources)


def _fma(dtype, *operands):
    a, b, c = (as_floats(bits, dtype).double() for bits in operands)
    return (a * b + c).to(dtype).view(torch.int16).numpy().view(np.uint16).astype(np.uint32)


def _lop3(a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        matches = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result |= matches * (table >> row & 1)
    return result


def _prmt(a, b, selector):
    result = np.zeros_like(a)
    for place in range(4):
        digit = selector >> 4 * place
        byte = np.where(digit & 4, b, a) >> 8 * (digit & 3) & 0xFF
        result |= np.where(digit & 8, 0xFF * (byte >> 7), byte) << 8 * place
    return result


_BIT_OPERATIONS = {
    "mov.b32": np.copy,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "shf.l.wrap.b32": lambda low, high, count: high << count | low >> (32 - count),
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
}


def teach_interpreter():
    """Lets Triton's interpreter run inline assembly that gives float16 numbers."""
    from triton.runtime import interpreter

    def create_inline_asm(assembly, constraints, values, types, is_pure, pack):
        assert pack == 1
        assert constraints.split(",") == ["=h"] * len(types) + ["r"] * len(values)
        results = run(assembly, len(types), [value.data for value in values])
        return SimpleNamespace(
            get_result=lambda i: interpreter.TensorHandle(
                results[i].view(np.float16), types[i].scalar
            )
        )

    interpreter.interpreter_builder.create_inline_asm = create_inline_asm
