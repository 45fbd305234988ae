"""Tiny multimodal models around the text models of support.tiny, as transformers saves them."""

import copy

from support.tiny import SHAPE, VARIANTS, save_randomized

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2}
_QWEN = {
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    | {"patch_size": 2, "out_hidden_size": 72, "num_position_embeddings": 4}
}
_QWEN_VL = {"vision_config": _QWEN["vision_config"] | {"deepstack_visual_indexes": [0]}}
_PIXTRAL = {"vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 28}}
_GEMMA4 = {
    "vision_config": _TOWER
    | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4},
    "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    | {"output_proj_dims": 16},
}
_UNIFIED = {
    "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4}
    | {"output_proj_dims": 16},
    "audio_config": {"audio_embed_dim": 16},
}
_KIMI = {
    "vision_config": _TOWER | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
    "projection_hidden_size": 16,
    "tie_word_embeddings": False,
}
# Each has a model_type, the variant inside it, and the rest of its config.
MULTIMODAL = {
    "qwen3.5": ("qwen3_5", "qwen3.5", _QWEN),
    "qwen3.5-moe": ("qwen3_5_moe", "qwen3.5-moe", _QWEN),
    "qwen3-vl": ("qwen3_vl", "qwen3", _QWEN_VL | {"tie_word_embeddings": True}),
    "qwen3-vl-moe": ("qwen3_vl_moe", "qwen3-moe", _QWEN_VL),
    "kimi-k2.5": ("kimi_k25", "deepseek-v3", _KIMI),
    # transformers ties this one's head, although its text_config says otherwise.
    "mistral-small-3": ("mistral3", "mistral", _PIXTRAL),
    "ministral3": ("mistral3", "ministral3", _PIXTRAL | {"tie_word_embeddings": False}),
    "gemma3": (
        "gemma3",
        "gemma3",
        {"vision_config": _TOWER | {"image_size": 28, "patch_size": 14}},
    ),
    "gemma4-moe": ("gemma4", "gemma4-moe", _GEMMA4),
    "gemma4-small": ("gemma4", "gemma4-small", _GEMMA4),
    "gemma4-unified": ("gemma4_unified", "gemma4-unified", _UNIFIED),
}
# The three axes of an image share RoPE's frequencies.
_MROPE = {"rope_type": "default", "rope_theta": 5000.0, "mrope_interleaved": True}
_MROPE |= {"mrope_section": [4, 4, 4]}


def save_multimodal(folder, name):
    import torch
    import transformers

    model_type, variant, outer_fields = MULTIMODAL[name]
    text_type, text_fields = VARIANTS[variant]
    text_config = SHAPE | text_fields | {"model_type": text_type}
    if model_type.startswith("qwen3_vl"):
        text_config |= {"model_type": f"{model_type}_text", "rope_parameters": _MROPE}
    if model_type.startswith("gemma4"):
        text_config["pad_token_id"] = 0  # It stands in for an image's tokens.
    fields = copy.deepcopy(outer_fields | {"text_config": text_config})
    config = transformers.AutoConfig.for_model(model_type, **fields)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    return save_randomized(model, folder)
