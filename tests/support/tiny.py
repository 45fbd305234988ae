"""Tiny models, built and saved by transformers, with weights large enough that position matters.

The functions import torch and transformers themselves. That takes seconds, and many users of this
module need neither.
"""

import copy
import json
import random
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 300
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "<|start|>assistant\n"
)
# No size is a multiple of a vector or of a panel.
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}


def _rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **fields}}


_EXPERTS = {"moe_intermediate_size": 40, "num_experts_per_tok": 3}
_SHARED = _EXPERTS | {"n_routed_experts": 12, "n_shared_experts": 2, "first_k_dense_replace": 1}
_GROUPED = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_LATENT = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
}
_LLAMA4 = {
    "num_hidden_layers": 4,
    "head_dim": 24,
    "intermediate_size": 40,
    "intermediate_size_mlp": 101,
    "num_local_experts": 5,
    "attention_chunk_size": 48,
    "floor_scale": 20,
    "attn_scale": 0.3,
}
_TRAINED = {"original_max_position_embeddings": 256}
_DELTA_NET = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_HYBRID_MOE = _DELTA_NET | _EXPERTS | {"num_experts": 10, "shared_expert_intermediate_size": 44}
_MIXTRAL = {"intermediate_size": 40, "num_local_experts": 7, "num_experts_per_tok": 3}
# With few heads, many scores would be exactly 0, and transformers breaks ties in no set order.
_INDEXER = {"q_lora_rank": 30, "index_n_heads": 20, "index_head_dim": 24, "index_topk": 40}
_SLIDING = "sliding_attention"
_FULL = "full_attention"
_GEMMA = {"head_dim": 24, "sliding_window": 37, "layer_types": [_SLIDING, _SLIDING, _FULL]}
_GEMMA4 = _GEMMA | {"global_head_dim": 40, "final_logit_softcapping": 3.0}
_KEYS_ARE_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-biased-tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama-3": (
        "llama",
        _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_TRAINED),
    ),
    "llama-linear": ("llama", _rope("linear", factor=4.0) | {"num_key_value_heads": 6}),
    "llama-dynamic": ("llama", _rope("dynamic", factor=2.0) | {"num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mistral-window": ("mistral", {"sliding_window": 37}),
    "qwen2": ("qwen2", {}),
    "qwen2-yarn": ("qwen2", _rope("yarn", factor=4.0, **_TRAINED)),
    "qwen2-some-windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3-yarn-wide": (
        "qwen3",
        _rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=0.7, truncate=False, **_TRAINED)
        | {"head_dim": 128, "attention_bias": True},
    ),
    "qwen3-moe": (
        "qwen3_moe",
        _EXPERTS
        | {"num_experts": 10, "head_dim": 24, "mlp_only_layers": [1], "norm_topk_prob": True},
    ),
    "qwen3-next": ("qwen3_next", _HYBRID_MOE),
    "qwen3.5": ("qwen3_5_text", _DELTA_NET),
    "qwen3.5-moe": ("qwen3_5_moe_text", _HYBRID_MOE),
    "deepseek-v2": (
        "deepseek_v2",
        _SHARED
        | _LATENT
        | _rope("yarn", factor=4.0, mscale=0.707, mscale_all_dim=0.707, **_TRAINED)
        | {"q_lora_rank": None},
    ),
    "deepseek-v2-grouped": (
        "deepseek_v2",
        _SHARED | _LATENT | _GROUPED | {"q_lora_rank": 30, "topk_method": "group_limited_greedy"},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        _SHARED
        | _LATENT
        | _GROUPED
        | _rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0, **_TRAINED)
        | {"q_lora_rank": 30, "attention_bias": True},
    ),
    "glm4-moe": (
        "glm4_moe",
        _SHARED | _GROUPED | {"head_dim": 24, "use_qk_norm": True, "attention_bias": True},
    ),
    "llama4-scout": ("llama4_text", _LLAMA4),
    "llama4-maverick": (
        "llama4_text",
        _LLAMA4
        | {"interleave_moe_layer_step": 2, "use_qk_norm": False, "num_experts_per_tok": 2}
        | {"attention_chunk_size": 41},
    ),
    "gpt-oss": (
        "gpt_oss",
        _MIXTRAL
        | _rope("yarn", factor=4.0, truncate=False, **_TRAINED)
        | {"head_dim": 24, "sliding_window": 37, "swiglu_limit": 1.5},
    ),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "query_pre_attn_scalar": 30,
            "rope_parameters": {
                _FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 50000.0},
                _SLIDING: {"rope_type": "default", "rope_theta": 500.0},
            },
        },
    ),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA4 | _KEYS_ARE_VALUES),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | _KEYS_ARE_VALUES
        | {"enable_moe_block": True, "num_experts": 10, "top_k_experts": 3}
        | {"moe_intermediate_size": 40, "hidden_size_per_layer_input": 0},
    ),
    "gemma4-small": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": VOCAB_SIZE},
    ),
    "deepseek-v3.2": (
        "deepseek_v32",
        _SHARED
        | _LATENT
        | _GROUPED
        | _INDEXER
        | _rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0, **_TRAINED),
    ),
    "glm5": (
        "glm_moe_dsa",
        _SHARED | _LATENT | _INDEXER | {"indexer_types": ["full", "full", "shared"]},
    ),
    "glm4.7-flash": (
        "glm4_moe_lite",
        _SHARED | _LATENT | {"q_lora_rank": 30, "v_head_dim": 28},
    ),
    "minimax-m2": (
        "minimax_m2",
        _MIXTRAL | _rope("default", partial_rotary_factor=0.5) | {"head_dim": 24},
    ),
    "mixtral": ("mixtral", _MIXTRAL),
    "ministral3": (
        "ministral3",
        _rope("yarn", factor=32.0, original_max_position_embeddings=32, llama_4_scaling_beta=0.3)
        | {"head_dim": 24},
    ),
    "phi3": ("phi3", {"sliding_window": 37}),
    # Every sequence of the tests is longer than this model's trained length.
    "phi4-mini": (
        "phi3",
        _rope(
            "longrope",
            partial_rotary_factor=0.5,
            short_factor=[1.0, 1.1, 1.3],
            long_factor=[1.5, 3.0, 7.0],
        )
        | {"original_max_position_embeddings": 2, "tie_word_embeddings": True},
    ),
}
# One of each family that has more than Llama's layers.
FAMILIES = [
    "deepseek-v2",
    "deepseek-v3",
    "deepseek-v3.2",
    "gemma3",
    "gemma4-moe",
    "gemma4-small",
    "glm4-moe",
    "glm4.7-flash",
    "glm5",
    "gpt-oss",
    "llama4-scout",
    "minimax-m2",
    "ministral3",
    "mixtral",
    "phi3",
    "qwen3-moe",
    "qwen3-next",
    "qwen3.5",
    "qwen3.5-moe",
]
# An indexer's pick may hang on the last bit of a score, and then differs between processors. With
# these seeds, no pick in the tests' sequences is that close.
SPARSE_SEEDS = {"deepseek-v3.2": 160, "glm5": 77}


def tiny_config(variant, **overrides):
    import transformers

    model_type, fields = VARIANTS[variant]
    # Config classes change the sections that they are given.
    fields = copy.deepcopy(SHAPE | fields | overrides)
    return transformers.AutoConfig.for_model(model_type, **fields)


def save_model(folder, variant, seed=None, **overrides):
    import torch
    import transformers

    config = tiny_config(variant, **overrides)
    torch.manual_seed(SPARSE_SEEDS.get(variant, 0) if seed is None else seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return save_randomized(model, folder)


def save_randomized(model, folder):
    """Gives a model of transformers random weights, and saves it with a tokenizer."""
    import torch

    model_type = model.config.get_text_config().model_type
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            _randomize(name, parameter, model_type)
        for name, buffer in model.named_buffers():
            if "e_score_correction_bias" in name:
                buffer.uniform_(0, 0.3)
            elif "layer_scalar" in name:
                buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size="300KB")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _randomize(name, parameter, model_type):
    is_qk_norm = "q_norm" in name or "k_norm" in name
    if is_qk_norm and model_type.startswith("gemma4"):
        parameter.uniform_(0.3, 0.7)  # Its scores are not divided by the root of the head size.
    elif "norm" in name and model_type == "gemma3_text":
        parameter.uniform_(-0.5, 0.5)  # Its norms add 1.
    elif "norm" in name or name.endswith("per_expert_scale"):
        parameter.uniform_(0.5, 1.5)
    elif name.endswith("router.scale"):
        parameter.uniform_(5, 12)  # The router's input is divided by the root of its width.
    elif "A_log" in name:
        parameter.uniform_(-4, 0)  # The state then decays slowly enough to matter.
    elif "sinks" in name:
        parameter.uniform_(0, 4)
    else:
        inputs_first = model_type in ("llama4_text", "gpt_oss") and parameter.dim() == 3
        fan_in = parameter.shape[-2 if inputs_first else -1] if parameter.dim() else 1
        parameter.normal_(std=1.3 / fan_in**0.5)


def byte_tokenizer():
    """Returns a tokenizer with one token a byte, so that random output has broken characters."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    return tokenizer


def load_oracle(folder, dtype=None):
    """Returns transformers' own model, in float32 unless another dtype is given."""
    import torch
    import transformers

    config = json.loads((Path(folder) / "config.json").read_text())
    is_multimodal = "text_config" in config
    model_class = (
        transformers.AutoModelForImageTextToText
        if is_multimodal
        else transformers.AutoModelForCausalLM
    )
    return model_class.from_pretrained(
        folder, dtype=dtype or torch.float32, attn_implementation="eager"
    ).requires_grad_(False)


def edit_json(path, **changes):
    """Changes keys in a JSON file. A value of ... removes the key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def random_ids(count, seed):
    return random.Random(seed).choices(range(3, 256), k=count)
