"""Tiny models, built and saved by transformers, with weights large enough that position matters.

The functions import torch and transformers themselves. That takes seconds, and many users of this
module need neither.
"""

import json
import random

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
    "qwen3-next": (
        "qwen3_next",
        _EXPERTS
        | {
            "num_hidden_layers": 4,
            "num_experts": 10,
            "shared_expert_intermediate_size": 44,
            "head_dim": 32,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
            "linear_key_head_dim": 12,
            "linear_value_head_dim": 20,
        },
    ),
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
}
# One of each kind of layer and cache.
FAMILIES = ["deepseek-v2", "deepseek-v3", "glm4-moe", "qwen3-moe", "qwen3-next", "llama4-scout"]


def save_model(folder, variant, seed=0, **overrides):
    import torch
    import transformers

    model_type, fields = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | fields | overrides)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
            elif "A_log" in name:
                parameter.uniform_(-4, 0)  # The state then decays slowly enough to matter.
            else:
                inputs_first = model_type == "llama4_text" and parameter.dim() == 3
                fan_in = parameter.shape[-2 if inputs_first else -1]
                parameter.normal_(std=1.3 / fan_in**0.5)
        for name, buffer in model.named_buffers():
            if "e_score_correction_bias" in name:
                buffer.uniform_(0, 0.3)
    model.save_pretrained(folder, max_shard_size="300KB")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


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

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype or torch.float32, attn_implementation="eager"
    ).requires_grad_(False)


def edit_json(path, **changes):
    """Changes keys in a JSON file. A value of ... removes the key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def random_ids(count, seed):
    return random.Random(seed).choices(range(3, 256), k=count)
