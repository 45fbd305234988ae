"""Gives a checkpoint's tensors the names that the graph uses, and says which may go unused."""

import re
from collections.abc import Mapping

from kvrelay.models.config import ModelConfig
from kvrelay.models.family import Family
from kvrelay.models.loader.tensors import Tensor, add_tensor

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
# How a multimodal checkpoint begins the names of its text model, and how the graph does.
_TEXT_MODEL_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.layers.": "model.layers.",  # as in early NVFP4 copies of Kimi-K2.5
    "language_model.": "",
}
# Tensors that any family's checkpoint may have. A family lists its own in `skipped_tensors`.
_SKIPPED = re.compile(
    r"""
    # Encoders for inputs that are refused, and what projects their results into the text model.
    (model\.)?(vision_model|vision_tower|vision_embedder|visual|audio_tower)\..*
    | (model\.)?(multi_modal_projector|mm_projector|embed_vision|embed_audio)\..*
    # Heads beside the one that gives the logits: for speculation, and from reward training.
    | (model\.)?(mtp|mtp_layers|medusa_head|v_head|value_head)\..*
    # Tables that the config implies. transformers does not load them either.
    | .*\.rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)
    # Scales for activations. Only a GPU that multiplies in FP8 reads those of the inputs.
    | .*\.((input|output)_(scale|zero_point)|activation_scale|input_global_scale)
    | .*\.self_attn\.(\w+\.)?(q_scale|q_zero_point|prob_scale)
    # Scales for an FP8 KV cache, which are read only when there is one.
    | .*\.self_attn\.((attn|k_proj|qkv_proj)\.)?(k_scale|kv_scale|k_zero_point)
    | .*\.self_attn\.((attn|v_proj|qkv_proj)\.)?(v_scale|v_zero_point)
    """,
    re.VERBOSE,
)


def text_model_name(name: str) -> str:
    """Removes the prefix under which a multimodal checkpoint keeps its text model."""
    for stored_prefix, graph_prefix in _TEXT_MODEL_PREFIXES.items():
        if name.startswith(stored_prefix):
            return graph_prefix + name.removeprefix(stored_prefix)
    return name


def multimodal_names(name: str) -> list[str]:
    """Returns the names that multimodal checkpoints give to a module of their text model."""
    return [
        stored_prefix + name.removeprefix(graph_prefix)
        for stored_prefix, graph_prefix in _TEXT_MODEL_PREFIXES.items()
        if name.startswith(graph_prefix)
    ]


def with_graph_names(tensors: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    renamed: dict[str, Tensor] = {}
    for stored_name, tensor in tensors.items():
        name = text_model_name(stored_name)
        for stored_part, graph_part in family.tensor_renames.items():
            name = name.replace(stored_part, graph_part)
        add_tensor(renamed, name, tensor)
    return renamed


def may_go_unused(name: str, config: ModelConfig, family: Family) -> bool:
    """Says whether the model gives the right text without this tensor.

    It does without a vision tower or a speculative head, but not without a bias or a layer.
    """
    if layer := _LAYER.match(name):
        layers_past_the_last = int(layer[1]) - config.num_hidden_layers
        is_speculative_head = 0 <= layers_past_the_last < config.num_nextn_predict_layers
        if is_speculative_head:
            return True
    if any(re.fullmatch(pattern, name) for pattern in family.skipped_tensors):
        return True
    return bool(_SKIPPED.fullmatch(name))
