"""Compiles single matmuls of real shapes, for each way that weights are stored."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import torch

from kvrelay.graph import ops
from kvrelay.graph.weights import DENSE, Codec, Encoding, InputScaling
from kvrelay.kernels.cuda.matmul import PicksByExpert, matmul
from kvrelay.kernels.cuda.stacked import allocate_stack

BY_ROW = 1 << 20  # a group that is cut to the whole row
ENCODINGS = {
    "int4/32": Encoding(Codec.INT4, 32),
    "int4/64": Encoding(Codec.INT4, 64),
    "int4/128": Encoding(Codec.INT4, 128),
    "int4/row": Encoding(Codec.INT4, BY_ROW),
    "fp8/128": Encoding(Codec.FP8, 128),
    "fp8/row": Encoding(Codec.FP8, BY_ROW),
    "w8a8/static": Encoding(Codec.FP8, BY_ROW, input_scaling=InputScaling.STATIC),
    "w8a8/token": Encoding(Codec.FP8, BY_ROW, input_scaling=InputScaling.PER_TOKEN),
    "w8a8/128": Encoding(Codec.FP8, 128, input_scaling=InputScaling.PER_GROUP),
    "int8/128": Encoding(Codec.INT8, 128),
    "int8/row": Encoding(Codec.INT8, BY_ROW),
    "nf4/64": Encoding(Codec.NF4, 64),
    "nvfp4": Encoding(Codec.NVFP4, 16),
    "mxfp4": Encoding(Codec.MXFP4, 32),
    "dense": DENSE,
}


@dataclass(frozen=True)
class Shape:
    outputs: int
    inputs: int
    experts: int = 0
    top_k: int = 1
    float32: bool = False
    reordered: bool = False


SHAPES = {
    "down": Shape(4096, 14336),  # of Llama-3.1-8B
    "gate_up": Shape(28672, 4096),  # of Llama-3.1-8B
    "experts": Shape(512, 7168, experts=384, top_k=8),  # Kimi-K2's gate and up, on one of 8 ranks
    "gpt-oss": Shape(5760, 2880, experts=128, top_k=4),  # gpt-oss-120b's gate and up
    "qwen3-235b": Shape(3072, 4096, experts=128, top_k=8),  # its gate and up
    "gemma-4": Shape(5376, 21504),  # Gemma 4 31B's down
}


def compile_matmul(device, encoding, shape, rows):
    """Launches one matmul on a CompilingDevice, and returns all that this has compiled so far."""
    source = SimpleNamespace(
        order=lambda _: np.arange(shape.inputs) if shape.reordered else None,
        input_scale=lambda _: 1.0,
    )
    weight = ops.Weight("w", (shape.outputs, shape.inputs), float32=shape.float32)
    encoding = replace(encoding, group=min(encoding.group, shape.inputs))
    stack = [(weight,)] * max(1, shape.experts)
    weights = allocate_stack(device, source, stack, encoding, offloaded=False)

    picks = rows * shape.top_k
    for_experts = {}
    if shape.experts:
        for_experts["expert_matrices"] = device.empty(shape.experts, dtype=torch.int32)
        for_experts["by_expert"] = PicksByExpert(
            counts=device.empty(shape.experts, dtype=torch.int32),
            picks=device.empty(shape.experts, rows, dtype=torch.int32),
            experts=device.empty(picks, dtype=torch.int32),
            mean_count=picks // shape.experts,
        )
    dtype = torch.float32 if shape.float32 else None
    out = device.empty(picks, shape.outputs, dtype=dtype)
    x = device.empty(rows, shape.inputs, dtype=dtype)
    matmul(device, out, x, weights, accumulate=not shape.experts, **for_experts)
    return device.cubins()


def weights_per_iteration(cubin):
    return cubin.constants["OUTPUT_BLOCK"] * cubin.constants["INPUT_BLOCK"]
