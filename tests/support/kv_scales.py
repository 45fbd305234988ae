"""Checkpoints that have scales for an FP8 KV cache, and need them."""

import torch

from support.quantize import load_tensors, save_tensors

_LAYER = "model.layers.0.self_attn"


def with_kv_scales(plain, folder, scales):
    """Saves a copy of a model with these scales, which are named as within its first attention.

    That layer's keys and values grow far past FP8's range, and the weights that read them shrink to
    match. So the model computes the same as before, unless its cache saturates.
    """
    tensors = load_tensors(plain)
    if f"{_LAYER}.kv_b_proj.weight" in tensors:
        factors = {"kv_a_layernorm": 1000, "kv_b_proj": 1 / 1000}
    else:
        factors = {"k_proj": 1000, "q_proj": 1 / 1000, "v_proj": 3000, "o_proj": 1 / 3000}
    for module, factor in factors.items():
        tensors[f"{_LAYER}.{module}.weight"] *= factor
    for name, value in scales.items():
        tensors[f"{_LAYER}.{name}"] = torch.tensor(value)
    return save_tensors(folder, tensors, plain)
