"""Reads the scales that a checkpoint may have for an FP8 KV cache."""

from collections.abc import Mapping

import numpy as np

from kvrelay.errors import StartError
from kvrelay.graph.floats import Floats, widen
from kvrelay.graph.ops import KvScales
from kvrelay.models.loader.tensors import FLOAT_DTYPES, Tensor


def read_kv_scales(tensors: Mapping[str, Tensor], where: KvScales) -> Floats:
    """Returns one layer's scales as [KV head, key | value], or ones if it has none.

    As in vLLM, a layer's only scale serves for both keys and values.
    """

    def find(suffix: str) -> str | None:
        """Returns the tensor's name. Quantizers keep it in any of four modules."""
        projection = "k_proj" if suffix.startswith("k") else "v_proj"
        parts = ("", ".attn", f".{projection}", ".qkv_proj")
        names = (f"{where.module}{part}.{suffix}" for part in parts)
        return next((name for name in names if name in tensors), None)

    for zero_point in (find("k_zero_point"), find("v_zero_point")):
        if zero_point and tensors[zero_point].open().any():
            raise _refusal(f"{zero_point} is not zero, and an FP8 cache has no zero points")
    scales = np.ones((where.all_heads, 2), np.float32)
    key_scale = find("k_scale") or find("kv_scale") or find("v_scale")
    if key_scale:
        value_scale = find("v_scale") or key_scale
        scales[:, 0] = _read_scale(key_scale, tensors[key_scale], where.all_heads)
        scales[:, 1] = _read_scale(value_scale, tensors[value_scale], where.all_heads)
    return scales[where.heads.start : where.heads.stop]


def _read_scale(name: str, tensor: Tensor, heads: int) -> Floats:
    """Returns one value for the layer, or one for each head."""
    if tensor.dtype not in FLOAT_DTYPES:
        raise _refusal(f"{name} is stored as {tensor.dtype}, not as a float")
    values = widen(tensor.open().reshape(-1))
    if len(values) not in (1, heads):
        raise _refusal(f"{name} has {len(values)} values, for {heads} KV head(s)")
    if not (np.isfinite(values) & (values > 0)).all():
        raise _refusal(f"{name} is not a positive number")
    return values


def _refusal(cause: str) -> StartError:
    return StartError(
        f"--kv-cache-dtype fp8 cannot use this checkpoint's KV scales: {cause}. Leave the flag out."
    )
