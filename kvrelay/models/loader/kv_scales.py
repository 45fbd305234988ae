"""Tensors that a checkpoint may hold although the model's graph does not name them."""

import re
from collections.abc import Mapping

import numpy as np

from kvrelay.errors import StartError
from kvrelay.graph.floats import Floats, widen
from kvrelay.graph.ops import KvScales
from kvrelay.models.loader.names import FLOATS
from kvrelay.models.loader.tensors import Tensor

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_HARMLESS = re.compile(
    r"""
    # Encoders for inputs that are refused.
    (model\.)?(vision_model|vision_tower|visual|audio_tower|multi_modal_projector|mm_projector)\..*
    # Heads beside the one that gives the logits: for speculation, and from reward training.
    | (model\.)?(mtp|mtp_layers|medusa_head|v_head|value_head)\..*
    # Tables that the config implies. transformers does not load them either.
    | .*\.rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)
    # For quantizing activations, which stay in the model's dtype here.
    | .*\.(input|output)_(scale|zero_point)
    | .*\.self_attn\.(\w+\.)?(q_scale|q_zero_point|prob_scale)
    # For an FP8 cache. read_kv_scales reads them when there is one.
    | .*\.self_attn\.((attn|k_proj)\.)?(k_scale|kv_scale|k_zero_point)
    | .*\.self_attn\.((attn|v_proj)\.)?(v_scale|v_zero_point)
    """,
    re.VERBOSE,
)


def may_go_unused(name: str, layers: int, speculative_layers: int) -> bool:
    """An unused bias or layer means wrong text. A vision tower or a speculative head does not."""
    layer = _LAYER.match(name)
    if layer and layers <= int(layer[1]) < layers + speculative_layers:
        return True
    return bool(_HARMLESS.fullmatch(name))


def read_kv_scales(tensors: Mapping[str, Tensor], where: KvScales) -> Floats:
    """[KV head, key | value]. As in vLLM, a layer's only scale serves for keys and values."""

    def find(part: str) -> str | None:
        holders = (where.module, f"{where.module}.attn", f"{where.module}.{part[0]}_proj")
        return next((name for holder in holders if (name := f"{holder}.{part}") in tensors), None)

    for name in filter(None, map(find, ("k_zero_point", "v_zero_point"))):
        if tensors[name].open().any():
            raise _refusal(f"{name} is not zero, and an FP8 cache has no zero points")
    key_name = find("k_scale") or find("kv_scale") or find("v_scale")
    scales = np.ones((where.all_heads, 2), np.float32)
    if key_name:
        for column, name in enumerate((key_name, find("v_scale") or key_name)):
            scales[:, column] = _scale_values(name, tensors[name], where.all_heads)
    return scales[where.heads.start : where.heads.stop]


def _scale_values(name: str, tensor: Tensor, heads: int) -> Floats:
    if tensor.dtype not in FLOATS:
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
